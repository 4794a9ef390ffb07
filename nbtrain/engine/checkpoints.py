"""A checkpoint's contents: the arrays, through Orbax, and a note with all else that resumes."""

from __future__ import annotations

import math
import urllib.parse
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from nbtrain.engine import weights
from nbtrain.engine.core import Engine
from nbtrain.engine.layout import is_key, put
from nbtrain.engine.plan import Counts
from nbtrain.engine.readout import Tally


class Checkpoints:
    """Frozen parameters lie in a folder of their own, which checkpoints share until one of them
    is replaced."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._orbax: Any = None
        self._frozen_folder: str | None = None
        self._frozen: dict[str, weakref.ref[Any]] = {}

    def begin(self, draft: Path, frozen_draft: Path, frozen_folder: str) -> dict[str, Any]:
        """Copy the state to the host and start to write it. Returns the checkpoint's note.

        Its "frozen" is `frozen_folder` if that was written too, to `frozen_draft`.
        """
        engine, graph = self._engine, self._engine.state.graph
        arrays = dict(zip(graph.names, engine.state.leaves, strict=True))
        changing = {*graph.trainable, *engine.compiler.written}
        frozen = {
            graph.names[i] for i in graph.params if i not in changing and graph.structs[i].size
        }
        same = frozen == set(self._frozen) and all(self._frozen[k]() is arrays[k] for k in frozen)
        if not same:
            self._remember(frozen_folder if frozen else None, {k: arrays[k] for k in frozen})
            if frozen:
                self._write(frozen_draft, {name: arrays[name] for name in frozen})
        arrays |= {f"tally.{name}": value for name, value in engine.tally.tensors.items()}
        self._write(draft, {name: value for name, value in arrays.items() if name not in frozen})
        own = {f"model.{name}" for name in weights.names(engine.state.root["model"])}
        return {
            **engine.counts._asdict(),
            "position": engine.feeds.position(),
            "means": {
                name: list(map(float.hex, pair)) for name, pair in engine.tally.means.items()
            },
            "tensor_rows": dict(engine.tally.rows),
            "frozen": self._frozen_folder,
            "arrays": {
                name: {
                    "shape": x.shape,
                    "dtype": str(x.dtype),
                    "weight": name in own,
                    "frozen": name in frozen,
                }
                for name, x in arrays.items()
            },
        }

    def wait(self) -> None:
        if self._orbax is not None:
            self._orbax.wait_until_finished()

    def forget(self) -> None:
        """After a failed save: the frozen folder may be missing, and Orbax would raise again."""
        self._orbax = None
        self._remember(None, {})

    def _check(self, path: Path, note: dict[str, Any]) -> None:
        graph = self._engine.state.graph
        stored = {k: v for k, v in note["arrays"].items() if not k.startswith("tally.")}
        shapes = {
            name: struct.shape for name, struct in zip(graph.names, graph.structs, strict=True)
        }
        problems = weights.mismatches(shapes, {k: tuple(v["shape"]) for k, v in stored.items()})
        for i in graph.trainable:
            name, dtype = graph.names[i], str(graph.structs[i].dtype)
            if name in stored and stored[name]["dtype"] != dtype:
                problems.append(f"{name}: {dtype} here, {stored[name]['dtype']} in the source")
        if problems:
            raise ValueError(
                f"The checkpoint {path} is of another model or optimizer:{weights.listed(problems)}"
                "Build them as before, or pick another name and pass warm_start= for the weights."
            )

    def restore(self, path: Path, note: dict[str, Any]) -> None:
        engine, state = self._engine, self._engine.state
        self._check(path, note)
        graph = state.graph
        wanted = {name: s.sharding for name, s in zip(graph.names, graph.structs, strict=True)}
        partial = [name for name in note["arrays"] if name.startswith("tally.")]
        found = read(path, note, wanted | dict.fromkeys(partial))
        for name, old in zip(graph.names, state.leaves, strict=True):
            if is_key(old):
                keys = jax.random.wrap_key_data(found[name], impl=jax.random.key_impl(old))
                found[name] = put(keys, wanted[name])
        state.assign({i: found[name] for i, name in enumerate(graph.names)})
        engine.counts = Counts(note["step"], note["epoch"], note["epoch_step"])
        engine.feeds.restore(note["position"])
        engine.tally = Tally(
            {name: list(map(float.fromhex, pair)) for name, pair in note["means"].items()},
            {name.removeprefix("tally."): found[name] for name in partial},
            dict(note["tensor_rows"]),
        )
        frozen = {name: found[name] for name, entry in note["arrays"].items() if entry["frozen"]}
        self._remember(note["frozen"], frozen)

    def _remember(self, folder: str | None, frozen: dict[str, Any]) -> None:
        self._frozen_folder = folder
        self._frozen = {name: weakref.ref(array) for name, array in frozen.items()}

    def _write(self, path: Path, arrays: dict[str, Any]) -> None:
        tree = {
            _key(name): jax.random.key_data(x) if is_key(x) else x
            for name, x in arrays.items()
            if x.size  # Orbax refuses empty arrays, and the note has their shapes
        }
        self._orbax = self._orbax or ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
        self._orbax.save(path, args=ocp.args.PyTreeSave(tree), force=True)


def read(path: Path, note: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Arrays by name, each straight into its sharding, or as numpy where that is None."""
    found: dict[str, Any] = {}
    groups: dict[Path, dict[str, Any]] = {}
    for name, sharding in wanted.items():
        entry = note["arrays"][name]
        if not math.prod(entry["shape"]):
            empty = np.zeros(entry["shape"], entry["dtype"])
            found[name] = empty if sharding is None else put(empty, sharding)
            continue
        how = ocp.RestoreArgs(restore_type=np.ndarray)
        if sharding is not None:
            how = ocp.ArrayRestoreArgs(sharding=sharding)
        groups.setdefault(path.parent / note["frozen"] if entry["frozen"] else path, {})[name] = how
    for folder, group in groups.items():
        hows = {_key(name): how for name, how in group.items()}
        args = ocp.args.PyTreeRestore(dict.fromkeys(hows, 0), hows, partial_restore=True)
        try:
            tree = ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).restore(folder, args=args)
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise OSError(
                f"The checkpoint {folder} cannot be read: {str(error)[:300]}\n"
                "If it is damaged, delete that folder, and the one before it is used."
            ) from error
        found |= {name: tree[_key(name)] for name in group}
    return found


def _key(name: str) -> str:
    return urllib.parse.quote(name, safe="")
