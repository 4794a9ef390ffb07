"""Loading weights from a run, a checkpoint or a safetensors file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from nbtrain._runs import Run
from nbtrain._saving import wait_for_saves
from nbtrain.engine import checkpoints, weights
from nbtrain.tracking import folder as folders
from nbtrain.tracking.shelf import NOTE, Shelf, read_note


def load(
    model: nnx.Module,
    source: Run | str | os.PathLike[str],
    *,
    only: Any = None,
    convert: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    which: str | int = "last",
) -> None:
    """Load weights into `model`, in place. Unless every name and shape fits, nothing changes.

    Args:
        source: A `Run`, a run's folder, a checkpoint's folder, or a `.safetensors` file.
        only: An NNX filter. Only these variables are loaded, and the source may hold others.
        convert: Turns the source's `{name: array}` into the model's, whose names are like
            `blocks.0.kernel`.
        which: For a run: `"last"`, `"best"` or a step.
    """
    found = _open(source, which)
    weights.load(model, found if convert is None else weights.converted(found, convert), only)


def _open(source: Any, which: str | int) -> weights.Source:
    if not isinstance(source, Run | str | os.PathLike):
        raise TypeError(
            f"source is a Run, a folder or a .safetensors file, not a {type(source).__name__}."
        )
    wait_for_saves()
    folder = source._store.folder if isinstance(source, Run) else folders.at(source)
    parent = folders.at(folder.location.rpartition("/")[0] or "/")
    if folder.listing("state") or isinstance(source, Run):
        shelf = Shelf(folder)
        return _from_checkpoint(*shelf.fetch(shelf.choose(which)), keep_alive=folder)
    if parent.listing().get(folder.name) is not None:
        return weights.from_safetensors(parent.fetch(folder.name))
    if (note := read_note(folder)) is not None:
        if note["frozen"]:
            parent.fetch(note["frozen"])
        return _from_checkpoint(parent.fetch(folder.name), note, keep_alive=parent)
    raise FileNotFoundError(
        f"There are no weights in {folder.location}. Looked for a .safetensors file of that name, "
        f"a run with checkpoints in state/, and a checkpoint with {NOTE}."
    )


def _from_checkpoint(path: Path, note: dict[str, Any], keep_alive: object) -> weights.Source:
    """`keep_alive` is the folder whose temporary copy holds `path`, if the source is remote."""

    def read(wanted: dict[str, Any], _: object = keep_alive) -> dict[str, Any]:
        found = checkpoints.read(path, note, {f"model.{k}": v for k, v in wanted.items()})
        return {name: found[f"model.{name}"] for name in wanted}

    shapes = {
        name.removeprefix("model."): tuple(entry["shape"])
        for name, entry in note["arrays"].items()
        if entry["weight"]
    }
    return weights.Source(f"The checkpoint {path}", shapes, read)
