"""What gives a loader's pass its order: the epoch that it is told, or PyTorch's generators."""

import base64
import contextlib
import inspect
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from nbtrain._checks import warn
from nbtrain._optional import is_instance

_HOLDERS = ("sampler", "batch_sampler", "dataset")
# On the user's object, which a later Trainer may get too.
_LAST_SET, _ENDED = "_nbtrain_epoch", "_nbtrain_epochs_ended"


def set_epoch(iterable: Any, number: int | None) -> int | None:
    """Call each `set_epoch` in a loader, except where the user's code has moved that epoch.

    Returns the epoch that it then has, if it has one. Without a number, that is all it does.
    """
    epochs = []
    for target in _targets(iterable):
        now, ours = _epoch_of(target), getattr(target, _LAST_SET, 0)
        if number is not None and now in (None, ours):
            target.set_epoch(now := number)
            with contextlib.suppress(AttributeError):
                setattr(target, _LAST_SET, number)
        epochs.append(now)
    return epochs[0] if epochs else None


def end_epoch(loader: Any) -> None:
    """Call a loader's `on_epoch_end`, in which one of Keras's kind reshuffles."""
    if callable(getattr(loader, "on_epoch_end", None)):
        loader.on_epoch_end()
        setattr(loader, _ENDED, getattr(loader, _ENDED, 0) + 1)


def catch_up(loader: Any, number: int) -> None:
    """Bring a Keras-style loader to pass `number`, as one needs after a resume, and begin that."""
    if callable(getattr(loader, "on_epoch_end", None)):
        begin = getattr(loader, "on_epoch_begin", lambda: None)
        if (ended := getattr(loader, _ENDED, 0)) > number > 0:
            warn(
                f"The run is in pass {number + 1}, and this loader has ended {ended} already, so "
                "its order may be another than the run had. For that order, pass a new loader."
            )
        for _ in range(ended, number):
            begin()
            end_epoch(loader)
        begin()


def random_states(iterable: Any) -> list[str] | None:
    """The states of the generators from which a PyTorch `DataLoader` is about to draw its order."""
    states = [zlib.compress(one.get_state().numpy().tobytes()) for one in _generators(iterable)]
    return [base64.b64encode(state).decode() for state in states] or None


def set_random_states(iterable: Any, states: list[str], number: int) -> None:
    """Make a loader give pass `number` the order that it gave it with these states."""
    if len(generators := _generators(iterable)) != len(states):
        return
    if number and iterable.persistent_workers and iterable._iterator is None:
        iter(iterable)  # only the pass that starts the workers draws their seed
    torch = sys.modules["torch"]
    for generator, state in zip(generators, states, strict=True):
        raw = bytearray(zlib.decompress(base64.b64decode(state)))
        generator.set_state(torch.frombuffer(raw, dtype=torch.uint8))


@contextlib.contextmanager
def preserved(data: Any) -> Iterator[None]:
    """A context after which a loader's epochs and generators are as before."""
    generators = [(one, one.get_state()) for one in _generators(data)]
    targets = [(one, _epoch_of(one), getattr(one, _LAST_SET, 0)) for one in _targets(data)]
    try:
        yield
    finally:
        for generator, state in generators:
            generator.set_state(state)
        for target, epoch, ours in (one for one in targets if one[1] is not None):
            target.set_epoch(epoch)
            with contextlib.suppress(AttributeError):
                setattr(target, _LAST_SET, ours)


def _generators(iterable: Any) -> list[Any]:
    if not is_instance(iterable, "torch.DataLoader"):
        return []
    torch = sys.modules["torch"]
    found = [one.generator for one in parts(iterable) if hasattr(one, "generator")]
    found = [torch.default_generator if one is None else one for one in found]
    return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())


def _targets(iterable: Any) -> list[Any]:
    return [one for one in parts(iterable) if callable(getattr(one, "set_epoch", None))]


def parts(iterable: Any) -> list[Any]:
    if inspect.isgenerator(iterable):  # such as `dataset.iter(batch_size)`, before its first batch
        iterable = inspect.getgeneratorlocals(iterable).get("self")
    found = [iterable]
    for holder in found:  # it grows
        for inner in (getattr(holder, name, None) for name in _HOLDERS):
            if inner is not None and len(found) < 16 and not any(inner is x for x in found):
                found.append(inner)
    return found


def _epoch_of(target: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError):
        return int(getattr(target, "epoch", getattr(target, "_epoch", None)))  # type: ignore[arg-type]
    return None
