"""Which step a question is about, and the way to it."""

from nbtrain._checks import check_int
from nbtrain.engine.errors import UnreachableError
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.replay.past import Past
from nbtrain.replay.replayer import Attempt, Replay

_DETOUR_SECONDS = 5.0  # that a look at the steps before may take


def check_step(past: Past, step: object, least: int) -> int:
    number, last = check_int("step", step, least), last_step(past)
    if number > last:
        raise ValueError(f"The run has no step {number:,}: its last is {last:,}.")
    return number


def last_step(past: Past) -> int:
    """The run's last step. After a divergence, the Trainer may have counted further."""
    history = past.history
    own = 0 if history.manifest.status == "diverged" else past.live.value.counts.step
    return max(history.last, own)


def first_sign_of_failure(past: Past) -> int | None:
    """A step by which a loss or a weight was not finite. The cause may lie earlier."""
    history = past.history
    if step := history.first_non_finite(skipped=False) or history.first_of_too_many_skips():
        return step
    failed = history.manifest.status == "diverged" or non_finite_weights(past.live.value)
    return history.last if failed and history.last else None


def approach(replay: Replay, step: int) -> tuple[Attempt | None, Attempt]:
    """The step before, if that is within reach, and the step."""
    before = _on_the_way(replay, step - 1, step)
    replay.go_to(step - 1)
    return before, replay.attempt()


def first_failure(replay: Replay, sign: int) -> tuple[Attempt | None, Attempt]:
    """As `approach`, for the first step whose loss or whose new weights were not finite."""
    before = None
    for step in sign - 2, sign - 1:
        attempt = _on_the_way(replay, step, sign)
        if not replay.is_faithful:  # its failures need not be the run's
            break
        if attempt and attempt.bad_weights and step > 1:
            return first_failure(replay, _first_with_bad_weights(replay, step - 1))
        if attempt and not attempt.is_finite and step not in replay.past.history.skips:
            return before, attempt
        before = attempt
    replay.go_to(sign - 1)
    return before, replay.attempt()


def _on_the_way(replay: Replay, step: int, goal: int) -> Attempt | None:
    if step < 1 or replay.seconds_to(step - 1) > replay.seconds_to(goal - 1) + _DETOUR_SECONDS:
        return None
    try:
        replay.go_to(step - 1)
        return replay.attempt()
    except UnreachableError:
        return None


def _first_with_bad_weights(replay: Replay, bad: int) -> int:
    """A weight that no loss has read for a while, such as a rare token's, can be bad for long."""
    good = max((one.step for one in replay.past.starts if one.step < bad), default=0)
    while bad - good > 1:
        replay.go_to(middle := (good + bad) // 2)
        good, bad = (good, middle) if non_finite_weights(replay.state) else (middle, bad)
    return bad
