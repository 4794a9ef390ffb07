"""Loading weights from a run, a checkpoint or a safetensors file."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flax import nnx

from nbtrain.api.run import Run
from nbtrain.api.tracebacks import public
from nbtrain.checkpoints import contents, shards, weights
from nbtrain.checkpoints.directory import CheckpointDirectory, Stored, fetch
from nbtrain.checkpoints.pending_save import wait_for_saves
from nbtrain.engine.live import LiveState
from nbtrain.engine.models.adapter import ModelAdapter
from nbtrain.engine.models.kinds import adapter_for
from nbtrain.engine.models.shadows import AVERAGE, MASTER
from nbtrain.session import session
from nbtrain.session.runners.background import models_on_the_move
from nbtrain.tracking.format import metadata
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder


@public
def load(
    model: Any,
    source: Run | str | os.PathLike[str],
    *,
    only: Any = None,
    convert: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    which: str | int = "last",
    state: Any = None,
) -> Any:
    """Load weights into a model. Unless every name and shape fits, nothing changes.

    An `nnx.Module` or a Keras model is changed in place. For a pytree this returns the loaded one,
    and with `state` the pair of both.

    Args:
        source: A `Run`, a run's folder, a checkpoint's folder, a `.safetensors` file, or a folder
            of shards or their index. Of a run with `ema`, it takes the average.
        only: A filter, as for a Trainer's `trainable`. The source may hold other arrays.
        convert: Turns the source's `{name: array}` into the model's, whose names are like
            `blocks.0.kernel`.
        which: For a run: `"last"`, `"best"` or a step.
    """
    adapter = adapter_for(model, state)
    if not adapter.is_immutable and any(_holds(whole, model) for whole in models_on_the_move()):
        raise RuntimeError(
            "A fit in the background is training this model, and would overwrite what is loaded. "
            "Call trainer.pause() before, and trainer.unpause() after."
        )
    found = _open(source, which)
    found = found if convert is None else weights.converted(found, convert)
    if adapter.is_immutable:
        weights.load(adapter, found, only)
        return adapter.model if state is None else (adapter.model, adapter.state)
    owners = [one for one in list(session.everyone) if _holds(one.live.adapter.model, model)]
    if len(owners) == 1 and owners[0].live.value.best is None:
        owners[0].mailbox.call("load", lambda: _load_under(owners[0].live, adapter, found, only))
    else:
        weights.load(adapter, found, only)
    return None


def _load_under(live: LiveState, adapter: ModelAdapter, source: weights.Source, only: Any) -> None:
    """Load into a Trainer's model, without the Trainer holding the old weights meanwhile."""
    try:
        weights.load(adapter, source, only, live.let_go)
    finally:
        live.pull()


def _holds(whole: Any, model: Any) -> bool:
    parts = nnx.iter_graph(whole) if isinstance(whole, nnx.Module) else [((), whole)]
    return any(part is model for _, part in parts)


def warm_start(adapter: ModelAdapter, source: Any) -> None:
    weights.load(adapter, _open(source, "last"), None)


def _open(source: Any, which: str | int) -> weights.Source:
    if not isinstance(source, Run | str | os.PathLike):
        raise TypeError(
            f"source is a Run, a folder or a .safetensors file, not a {type(source).__name__}."
        )
    wait_for_saves()
    folder = source._source.folder if isinstance(source, Run) else locations.at(source)
    parent = locations.parent(folder)
    if folder.listing("state") or isinstance(source, Run):
        directory = CheckpointDirectory(folder)
        stored = directory.choose(which)
        path = directory.fetch(stored, _hint)
        offer = functools.partial(directory.offering, stored, _hint)
        return _from_checkpoint(path, stored, which == "best", offer, folder)
    if parent.listing().get(folder.name) is not None:
        found = weights.from_safetensors(shards.readers(parent, [folder.name]), folder.location)
        return replace(found, keep_alive=parent)
    where = folder.path(metadata.FILE)
    if (known := metadata.loads(data := folder.read(metadata.FILE), where)) is not None:
        stored = Stored(folder.name, known)
        path = fetch(parent, "", stored)
        return _from_checkpoint(path, stored, False, contextlib.nullcontext, parent)
    if data is not None:
        raise OSError(
            f"{where} is damaged. Load the run's folder, for its newest sound checkpoint."
        )
    if names := shards.chosen_in(folder):
        found = weights.from_safetensors(shards.readers(folder, names), folder.location)
        return replace(found, keep_alive=folder)
    raise FileNotFoundError(
        f"There are no weights in {folder.location}. Looked for safetensors files, "
        f"a run with checkpoints in state/, and a checkpoint with {metadata.FILE}."
    )


def _hint(step: int, later: list[int]) -> str:
    return f"Pass which={step}."


def _from_checkpoint(
    path: Path, stored: Stored, best: bool, offer: Any, folder: Folder
) -> weights.Source:
    def read(wanted: dict[str, Any]) -> dict[str, Any]:
        with offer():
            named = {stored_as(name): sharding for name, sharding in wanted.items()}
            found = contents.read_arrays(path, stored.metadata, named, evaluated=best)
        return {name: found[stored_as(name)] for name in wanted}

    def stored_as(name: str) -> str:
        return next(k + name for k in (AVERAGE, MASTER, "model.") if k + name in entries)

    entries = stored.metadata.arrays | (stored.metadata.evaluated if best else {})
    own = {k.removeprefix("model."): v for k, v in entries.items() if k.startswith("model.")}
    shapes = {name: tuple(entry["shape"]) for name, entry in own.items()}
    chosen = {name: shape for name, shape in shapes.items() if own[name]["weight"]}
    unchanged = functools.partial(contents.unchanged, own)
    return weights.Source(f"The checkpoint {path}", chosen, read, folder, shapes, unchanged)
