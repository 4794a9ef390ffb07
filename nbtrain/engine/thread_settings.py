"""JAX's settings belong to a thread. This carries them to another."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from nbtrain.engine import jax_internals
from nbtrain.engine.models import kinds


def captured() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context in which another thread has the mesh and the settings that this one has now."""
    public = list(vars(jax).values())  # not enough alone: an older JAX has no public `enable_x64`
    values = [(one, one.value) for one in jax_internals.settings()]
    mesh, rules = jax_internals.context_mesh(), kinds.axis_rules()

    @contextlib.contextmanager
    def applied() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for setting, value in values:
                if setting.value != value or any(setting is one for one in public):
                    stack.enter_context(setting(value))
            stack.enter_context(jax.set_mesh(mesh))
            stack.enter_context(rules())
            yield

    return applied
