"""The settings that a Trainer was built with, and what a resume does where they have changed."""

from typing import Any

import numpy as np

from nbtrain._checks import notice
from nbtrain.engine import hosts
from nbtrain.engine.mesh import put
from nbtrain.engine.models.shadows import is_half
from nbtrain.engine.state import TrainState


class Settings:
    """The settings that a Trainer was built with.

    `inject_hyperparams` keeps its values in the optimizer's state, so a checkpoint would undo an
    edit. Comparing the values that the two Trainers were built with tells the user's edits from a
    callback's.
    """

    def __init__(self, state: TrainState, seed: int, accumulate: int | None) -> None:
        """An `accumulate` of None is "auto", and stands for 1 until it is chosen."""
        self.seed, self.accumulate, self.is_unsized = seed, accumulate or 1, accumulate is None
        self._shadows = state.graph.shadows
        self.take_optimizer(state)

    @property
    def _plain(self) -> dict[str, Any]:
        shadows = {"master_weights": self._shadows.masters, "ema": self._shadows.ema}
        return {"seed": self.seed, "accumulate": self.accumulate} | shadows

    def take_optimizer(self, state: TrainState, *, is_new: bool = False) -> None:
        """Note this state's hyperparameters as the user's own. A new optimizer's are so even if it
        has taken over a count."""
        self._given: dict[str, np.ndarray] = {}
        self._first: dict[str, str] = {}  # of the optimizers that had made no update yet
        arrays = state.arrays()
        for i, owner, _, scheduled in state.graph.hyperparams():
            name = state.graph.names[i]
            if not scheduled and hasattr(arrays[name], "addressable_shards"):
                self._given[name] = np.array(hosts.to_numpy(arrays[name]))
                if is_new or not np.any(arrays.get(f"{owner}.count", 0)):
                    self._first[name] = _text(self._given[name])

    def to_store(self) -> dict[str, Any]:
        return {**self._plain, "hyperparams": dict(self._first)}

    def applied(self, stored: dict[str, Any], state: TrainState) -> TrainState:
        """A checkpoint's state with the user's edits. It tells the user what differs."""
        found = state.arrays()
        if self.is_unsized and "accumulate" in stored:
            self.accumulate, self.is_unsized = stored["accumulate"], False
        stored = {"master_weights": False, "ema": None} | stored
        if not any(map(is_half, state.graph.structs)):
            del stored["master_weights"]
        for name, now in self._plain.items():
            if (before := stored.get(name, now)) != now:
                notice(
                    f"{name} was {before} up to this checkpoint, and is {now} from here on. To go "
                    f"on as an undisturbed run would, pass {name}={before}."
                )
                state = state.with_change(name, now)
        edits, first = {}, stored.get("hyperparams", {})
        for name, given in ((k, x) for k, x in self._given.items() if k in found):
            saved, label = hosts.to_numpy(found[name]), name.rpartition(".")[2]
            is_known = name in first and name in self._first
            edited = is_known and first[name] != self._first[name]
            if not is_known:  # a used optimizer's values are not the user's own
                if name in first:
                    self._first[name] = first[name]
                elif _text(saved) != _text(given):
                    notice(
                        f"{label} stays {_text(saved)}, as in the checkpoint. To train with "
                        f"{_text(given)}, assign that to hyperparams[{label!r}] in "
                        "trainer.optimizer.opt_state."
                    )
            if edited and _text(saved) != _text(given):
                notice(f"{label} was {_text(saved)}, and is {_text(given)} from here on.")
                edits[name] = put(given, found[name].sharding)
                state = state.with_change(label, _shortest(given))
        return state.with_arrays(edits)._replace(edited=state.edited or bool(edits))


def _shortest(value: np.ndarray) -> Any:
    """A value in its shortest form: 0.1, where `float` would give 0.10000000149."""
    return float(_text(value)) if value.size == 1 and value.dtype.kind == "f" else _text(value)


def _text(value: np.ndarray) -> str:
    """The shortest digits that tell each number from its neighbours."""
    return " ".join(map(str, value.flat))
