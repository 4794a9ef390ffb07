"""The user's iterable, opened once for each pass, at any position."""

import base64
import enum
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbtrain._checks import warn
from nbtrain._optional import is_instance
from nbtrain.engine.data import epochs
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.batches import is_empty, is_frame
from nbtrain.engine.data.held import HeldBatches

# Grain's iterators, and torchdata's.
_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class NoData(enum.Enum):
    """What stands for the data of a job that has none. Its value is the length of a pass."""

    TRAINING = None
    EVALUATION = 1


def check(data: Any, what: str) -> None:
    """Refuse what is surely not a source of batches, without reading from it."""
    columns = isinstance(data, tuple) and len({getattr(x, "shape", ())[1:] for x in data}) > 1
    one_array = hasattr(data, "dtype") and hasattr(data, "shape")
    if columns or one_array or is_frame(data) or isinstance(data, Mapping):
        raise TypeError(
            f"{what} is a {type(data).__name__} of examples, and batches are needed. "
            "Wrap it: nbtrain.Arrays(data, batch_size)."
        )
    if isinstance(data, str | bytes) or not (_is_iterable(data) or callable(data)):
        raise TypeError(
            f"{what} must be nbtrain.Arrays, an iterable of batches, or a function that returns "
            f"one, not {type(data).__name__}."
        )
    features = getattr(data, "features", None) if hasattr(data, "with_format") else None
    if features and any(type(f).__name__ in ("Value", "ClassLabel") for f in features.values()):
        raise TypeError(
            f"{what} is a Hugging Face dataset, which yields single examples. Pass "
            'lambda: dataset.with_format("numpy").iter(batch_size), or dataset.batch(batch_size).'
        )


def bears_rereading(data: Any) -> bool:
    """Whether this kind of data is known to stay as it is when another reader goes through it."""
    if is_instance(data, "torch.DataLoader"):  # so PyTorch is fully imported
        return not isinstance(data.dataset, sys.modules["torch"].utils.data.IterableDataset)
    of_grain = type(data).__module__.startswith("grain.") and not isinstance(data, Iterator)
    return of_grain or isinstance(data, Arrays | NoData) or type(data) in (list, tuple)


def length(data: Any) -> int | None:
    try:
        return len(data) if not isinstance(data, Iterator) else None
    except (TypeError, OverflowError):
        return None


def iterable_of(data: Any) -> Any:
    """What one pass reads."""
    if _is_iterable(data):
        return data
    check(iterable := data(), "What the data function returned")
    return iterable


def open_pass(iterable: Any, number: int, index: int, iterator_state: Any) -> Iterator[Any]:
    """An iterator that stands before batch `index`, counted without the empty ones. The state is
    of an earlier index."""
    if isinstance(iterable, Arrays | HeldBatches):
        return iterable._batches(number, index)
    # Python would go on asking for items until an IndexError, which a slice never raises.
    count = None if isinstance(iterable, Iterable) else length(iterable)
    iterator = iter(iterable) if count is None else map(iterable.__getitem__, range(count))
    setter = next((set for _, set in _STATE_METHODS if hasattr(iterator, set)), None)
    if iterator_state is not None and setter is not None and not _is_shuffled_stream(iterable):
        encoded = iterator_state.get("bytes")
        state = iterator_state["state"] if encoded is None else base64.b64decode(encoded)
        getattr(iterator, setter)(state)
        index -= iterator_state["index"]
    used = itertools.islice(itertools.filterfalse(is_empty, iterator), index)
    if (skipped := sum(1 for _ in used)) < index:
        warn(
            f"The data ended after {skipped} batches, while skipping the {index} that this pass "
            "had used. It is not the data that the checkpoint was trained on."
        )
    return iterator


def state_of(iterator: Any, index: int) -> dict[str, Any] | None:
    """The iterator's state, if it has one that JSON keeps unchanged. Nothing is pickled."""
    getter = next((get for get, _ in _STATE_METHODS if hasattr(iterator, get)), None)
    try:
        state = None if getter is None else getattr(iterator, getter)()
        if isinstance(state, bytes):
            return {"index": index, "bytes": base64.b64encode(state).decode()}
        kept = json.loads(json.dumps(state))
    except (TypeError, ValueError, NotImplementedError):
        return None
    return {"index": index, "state": kept} if state is not None and kept == state else None


def _is_shuffled_stream(iterable: Any) -> bool:
    """Whether it reads a Hugging Face stream through a shuffle buffer, which no state holds."""
    waiting = [
        vars(one).get("_ex_iterable") for one in epochs.parts(iterable) if hasattr(one, "__dict__")
    ]
    for stage in waiting:  # it grows
        if "BufferShuffled" in type(stage).__name__:
            return True
        inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
        waiting += [one for one in inner if one is not None]
    return False


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")
