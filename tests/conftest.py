import gc
import os
import signal
import threading

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_itemcollected(item):
    if "browser" in getattr(item, "fixturenames", ()):
        item.add_marker("browser")
    if item.get_closest_marker("first_case") and any(item.callspec.indices.values()):
        item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """JAX's caches grow to millions of objects, which each full collection would go through."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell's background job ignores SIGINT, and so would a fit, and the processes of a test."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles from an empty cache, as JAX reports them."""
    import jax.monitoring

    from nbtrain.engine.execute import cache, program_set

    for thread in threading.enumerate():  # a fit that was stopped may have left one under way
        if thread.name.startswith(program_set.THREAD):
            thread.join(60)
    cache.clear()
    names = []

    def listen(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration") and listening:
            names.append(fun_name)

    listening = True
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    listening = False


@pytest.fixture
def drive(monkeypatch, tmp_path):
    """A plain folder, ./drive, that nbtrain takes for a mounted Drive."""
    from nbtrain.tracking.storage import remote

    monkeypatch.setattr(remote, "DRIVE_MOUNTS", (str(tmp_path / "drive"),))
    (tmp_path / "drive/MyDrive").mkdir(parents=True)
    return tmp_path / "drive"


@pytest.fixture
def fashion_mnist():
    from nbtrain.datasets import _fashion, fashion_mnist
    from tests.support import need

    need(os.path.exists(_fashion.DEBIAN), "Debian's dataset-fashion-mnist")
    return fashion_mnist()


@pytest.fixture(scope="module")
def browser():
    from tests.browser import launch

    with launch(os.environ.get("TEST_BROWSER", "chromium")) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails its test if a user's text has run as a script."""
    context = browser.new_context(viewport={"width": 1300, "height": 1100})
    context.set_default_timeout(90_000)
    context.expose_function("f", lambda: ran.append(True))
    ran = []
    yield context.new_page()
    context.close()
    assert not ran
