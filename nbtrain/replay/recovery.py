"""Bringing a Trainer's state back after an error of the device has taken it."""

import contextlib

from nbtrain.checkpoints.parking import Held
from nbtrain.engine.state import TrainState
from nbtrain.replay.past import Past
from nbtrain.replay.replayer import Replay, most_exact
from nbtrain.replay.rereading import rereading


def bring_back(past: Past, step: int, *, is_urgent: bool) -> bool:
    """The state after `step` by a replay, or else the latest that is stored. False if there
    is none that fits the Trainer."""
    live, own = past.live, past.live.value
    for goal in dict.fromkeys([step][is_urgent:] + [x.step for x in past.starts if x.step <= step]):
        # The device may fail again. Whatever happens here, the user must get the first error.
        with contextlib.suppress(Exception, KeyboardInterrupt):
            state = _replayed(past, goal)
            if state is not None and state.graph.names == own.graph.names:
                live.assign(_in_place_of(own, state, is_current=goal == step))
                return True
    return False


def _replayed(past: Past, step: int) -> TrainState | None:
    def reach(replay: Replay) -> Held | None:
        replay.go_to(step)
        held = replay.park()
        replay.confirm(step)
        return held if replay.is_faithful else None

    with rereading(past, None) as data, past.replaying(is_making_room=False):
        held = most_exact(past, data, reach)[1]
    return None if held is None else held.state()


def _in_place_of(own: TrainState, state: TrainState, *, is_current: bool) -> TrainState:
    best = own.best if own.best and own.best.step <= state.counts.step else state.best
    return own.with_arrays(state.arrays())._replace(
        counts=state.counts,
        examples=state.examples,
        sums=state.sums,
        row_losses=state.row_losses,
        position=state.position and state.position._replace(restored=True),
        latecomers=state.latecomers,
        lr_scale=own.lr_scale if is_current else state.lr_scale,
        best=best,
    )
