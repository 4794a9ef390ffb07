"""These fail when a private name that tracking needs has moved. Each lives in the module named."""

import inspect
import multiprocessing.util
import threading

import jax
import jax.monitoring
import jax.numpy as jnp
import tensorboardX

from nbtrain._optional import is_instance
from nbtrain.engine import user_code
from nbtrain.tracking.write import provenance


def test_provenance_sees_the_devices_that_jax_has_started():
    from jax._src import xla_bridge

    kinds = [device.device_kind for device in jax.devices()]
    assert xla_bridge.backends_are_initialized() and xla_bridge.devices() == jax.devices()
    assert provenance.collect([])["devices"] == kinds


def test_the_log_queue_knows_jaxs_classes_by_their_names():
    traced = []
    jax.eval_shape(lambda x: traced.append(is_instance(x, "jax.Tracer")), 1.0)
    assert traced == [True] and not is_instance(jnp.ones(1), "jax.Tracer")
    assert is_instance(jnp.ones(1), "jax.Array") and is_instance(jax.random.key(0), "jax.Array")


def test_shutdown_can_run_before_python_ends_its_threads():
    inspect.signature(threading._register_atexit).bind(print)
    assert "_threading_atexits" in threading._shutdown.__code__.co_names


def test_shutdown_can_run_at_the_end_of_a_worker():
    assert "exitpriority" in inspect.signature(multiprocessing.util.Finalize).parameters


def test_summary_writer_can_stand_in_for_tensorboardxs_file_writer(tmp_path):
    with tensorboardX.SummaryWriter(str(tmp_path)) as writer:
        assert writer._get_file_writer()._default_metadata == {}


def test_user_code_knows_the_module_that_calls_jaxs_listeners():
    assert jax.monitoring.record_event_duration_secs.__module__ in user_code._LISTENED_TO
