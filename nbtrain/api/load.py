"""Loading weights from a run, a checkpoint or a safetensors file."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flax import nnx

from nbtrain.api.run import Run
from nbtrain.api.tracebacks import public
from nbtrain.checkpoints import contents, weights
from nbtrain.checkpoints.directory import CheckpointDirectory, Stored, fetch
from nbtrain.checkpoints.pending_save import wait_for_saves
from nbtrain.engine.models.adapter import ModelAdapter
from nbtrain.engine.models.kinds import adapter_for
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

    An `nnx.Module` is changed in place. For a pytree this returns the loaded one, and with `state`
    the pair of both.

    Args:
        source: A `Run`, a run's folder, a checkpoint's folder, or a `.safetensors` file.
        only: A filter, as for a Trainer's `trainable`. The source may hold other arrays.
        convert: Turns the source's `{name: array}` into the model's, whose names are like
            `blocks.0.kernel`.
        which: For a run: `"last"`, `"best"` or a step.
    """
    adapter = adapter_for(model, state)
    trained = (whole for whole in models_on_the_move() if isinstance(whole, nnx.Module))
    if not adapter.is_immutable and any(
        part is model for whole in trained for _, part in nnx.iter_graph(whole)
    ):
        raise RuntimeError(
            "A fit in the background is training this model, and would overwrite what is loaded. "
            "Call trainer.pause() before, and trainer.unpause() after."
        )
    found = _open(source, which)
    weights.load(adapter, found if convert is None else weights.converted(found, convert), only)
    if not adapter.is_immutable:
        return None
    return adapter.model if state is None else (adapter.model, adapter.state)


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
        path, offer = directory.fetch(stored, _hint), directory.offering(stored, _hint)
        return _from_checkpoint(path, stored, which == "best", offer, folder)
    if parent.listing().get(folder.name) is not None:
        found = weights.from_safetensors(parent.fetch(folder.name), folder.location)
        return replace(found, keep_alive=parent)
    where = folder.path(metadata.FILE)
    if (known := metadata.loads(data := folder.read(metadata.FILE), where)) is not None:
        stored = Stored(folder.name, known)
        path = fetch(parent, "", stored)
        return _from_checkpoint(path, stored, False, contextlib.nullcontext(), parent)
    if data is not None:
        raise OSError(
            f"{where} is damaged. Load the run's folder, for its newest sound checkpoint."
        )
    raise FileNotFoundError(
        f"There are no weights in {folder.location}. Looked for a .safetensors file of that name, "
        f"a run with checkpoints in state/, and a checkpoint with {metadata.FILE}."
    )


def _hint(step: int, later: list[int]) -> str:
    return f"Pass which={step}."


def _from_checkpoint(
    path: Path, stored: Stored, best: bool, offer: Any, folder: Folder
) -> weights.Source:
    def read(wanted: dict[str, Any]) -> dict[str, Any]:
        with offer:
            named = {f"model.{name}": sharding for name, sharding in wanted.items()}
            found = contents.read_arrays(path, stored.metadata, named, evaluated=best)
        return {name: found[f"model.{name}"] for name in wanted}

    entries = stored.metadata.arrays | (stored.metadata.evaluated if best else {})
    own = {k.removeprefix("model."): v for k, v in entries.items() if k.startswith("model.")}
    shapes = {name: tuple(entry["shape"]) for name, entry in own.items()}
    chosen = {name: shape for name, shape in shapes.items() if own[name]["weight"]}
    return weights.Source(f"The checkpoint {path}", chosen, read, folder, shapes)
