"""What to do about a step: a bad batch, a rate that is too high and faulty code differ in that."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbtrain.checkpoints import contents
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.errors import UnreachableError
from nbtrain.engine.step import scaling
from nbtrain.engine.step.steps import CustomStep
from nbtrain.explain.inspection import Inspection
from nbtrain.explain.probing import Prober
from nbtrain.fit.options import skips
from nbtrain.replay import locating
from nbtrain.replay.past import Past
from nbtrain.replay.replayer import Replay
from nbtrain.replay.rereading import Rereader
from nbtrain.session.variables import name_of
from nbtrain.tracking.format import changes
from nbtrain.tracking.read import ways
from nbtrain.views.hosts import environment

_MAX_LISTED = 50
_TRIAL_STEPS = 100
_TRIAL_SECONDS = 10.0
_LOWEST_RATE = 6  # as a negative power of ten
_CLEAR_SHARE = 0.9
_SUDDEN = 10  # steps before a failure that came without warning, from which rates are tried


class Line(NamedTuple):
    """What to type now, and what in a new process, with a Trainer that has resumed the run."""

    now: str
    later: str


class Remedy(NamedTuple):
    """Advice, and the lines to type. A `cause` from before the step replaces its sentence."""

    advice: str = ""
    lines: Sequence[Line] = ()
    cause: str = ""


class Lines:
    """Lines that work as they are, with the notebook's names. A script's are for a new process."""

    def __init__(self, past: Past, data: Rereader, own_name: str | None) -> None:
        self._past, self.variable = past, own_name or ""
        spare = "new_data" if "data" in environment.variables() else "data"
        self._data = "" if past.has_no_data else name_of(data.data) or spare
        self._is_fresh = isinstance(data.data, Iterator)
        is_known = own_name is not None and past.last_fit is not None
        self._takes_the_fit_up = is_known and not data.is_given and data.may_read

    def prefaced(self, advice: str) -> str:
        run = self._past.history.manifest
        fresh = f"Make `{self._data}` anew, from its beginning, before explain and before fork."
        resuming = f"In a new process, first {ways.rebuilding(run)}."
        return " ".join([fresh] * self._is_fresh + [resuming] * (not self.variable) + [advice])

    def explain(self, step: int | None) -> Line:
        def line(trainer: str, is_new: bool) -> str:
            return f"why = {trainer}.explain({self._arguments(step, is_new)})"

        return self._both(line)

    def branch(
        self, step: int | None, change: str = "", skip: Sequence[int | str] = (), more: str = ""
    ) -> list[Line]:
        """A fork, its fit, and in a notebook the comparison of both runs."""
        past, fork = self._past, "branch" if self.variable == "fixed" else "fixed"
        listed, guard = skips(past.last_fit.skip if past.last_fit else ())
        own = [k for k in (*listed, *skip) if isinstance(k, int) and k > (step or 0)]
        wanted = [*sorted(set(own)), *[changes.NON_FINITE] * (guard or changes.NON_FINITE in skip)]
        value = changes.NON_FINITE if wanted == [changes.NON_FINITE] else wanted

        def forking(trainer: str, is_new: bool) -> str:
            return f"{fork} = {trainer}.fork({self._arguments(step, is_new, change)})"

        def fitting(trainer: str, is_new: bool) -> str:
            arguments = self._fit_anew(step) if is_new else []
            arguments += [f"skip={json.dumps(value)}" * bool(skip), more]
            call = f"fit({', '.join(filter(None, arguments))})"
            return ways.line(fork, [call], assigns=environment.may_assign_again())

        both = Line(f"nbtrain.Runs([{self.variable}.run, {fork}.run])", "")
        return [self._both(forking), self._both(fitting), *[both] * bool(self.variable)]

    def _both(self, line: Callable[[str, bool], str]) -> Line:
        now = line(self.variable or "trainer", not self._takes_the_fit_up)
        return Line(now, line("trainer", True))

    def _fit_anew(self, step: int | None) -> list[str]:
        history = self._past.history
        progress, stretch = history.manifest.progress, history.stretch_after(step or history.last)
        steps = progress.total_steps or history.last  # it may have had only a time limit
        length = stretch and stretch.steps_per_epoch
        budget = ways.budget(progress.total_epochs, steps)
        return [self._data, budget, f"steps_per_epoch={length}" * bool(length)]

    def _arguments(self, step: int | None, is_new: bool, change: str = "") -> str:
        data = f"data={self._data}" if is_new and self._data else ""
        return ", ".join(filter(None, ["" if step is None else str(step), data, change]))


def find(seen: Inspection, replay: Replay, prober: Prober, lines: Lines) -> Remedy:
    """The remedy for a step. Finding it may move the replay."""
    step, history, finding = seen.attempt.step, replay.past.history, seen.finding
    onset, is_finite = history.onset(step), seen.attempt.is_finite
    has_given_up = step == history.first_of_too_many_skips()
    if step in history.skips and not has_given_up:
        return Remedy("The run has skipped this step, so it made no update.")
    is_input = finding is not None and finding.origin.column
    if not is_input and (edit := history.harmful_edit(step)) is not None:
        return after_an_edit(edit, lines)
    may_be_the_rate = not is_input and (not is_finite or onset is not None)
    raised = history.raised_rate(onset or step) if may_be_the_rate else None
    if raised is not None and (undone := _with_the_earlier_rate(seen, *raised, replay, lines)):
        return undone
    if finding is not None and (is_input or (len(seen.blamed) and onset is None)):
        if any(k < step and k not in history.skips for k in _steps_with_the_rows(seen, replay)):
            return _without_the_rows(seen, replay, lines)
        if has_given_up:
            return Remedy(
                "Too many batches are like this one to skip them. Mend the data or the code."
            )
        advice = "To go on without such batches, or after mending the data:"
        if not seen.attempt.has_data:
            advice = "To go on without such steps, if you do not mend that line:"
        elif not is_input:
            advice = "To go on without such batches, if you do not mend that line:"
        return Remedy(advice, lines.branch(step - 1, skip=[changes.NON_FINITE]))
    if onset is not None:
        return _after_a_runaway(seen, onset, replay, prober, lines)
    if is_finite:
        is_harmful = len(seen.blamed) and (seen.outlier or history.usual_if_high(step) is not None)
        return _without_the_rows(seen, replay, lines) if is_harmful else Remedy()
    in_update = finding is not None and finding.victim == "update"
    if step > 1 or in_update:
        start = max(0, step - _SUDDEN)
        scale, last = _try_rates(seen, replay, start)
        if scale is not None and last is not None:
            advice = (
                "No single row is to blame, and the rate may be too high. At this lower one, a "
                f"trial stayed calm through step {last:,}:"
            )
            return Remedy(advice, lines.branch(start, f"lr_scale={scale:.3g}"))
    if in_update and not isinstance(seen.attempt.train, CustomStep):
        advice = "It began in the optimizer or its schedule. Make a mended `optimizer`, and then:"
        return Remedy(advice, lines.branch(step - 1, "optimizer=optimizer"))
    advice = "No single row is to blame. Mend the code, and then:"
    return Remedy(advice, lines.branch(step - 1, _new_function(seen)))


def after_an_edit(step: int, lines: Lines) -> Remedy:
    cause = (
        f"the loss jumped right after step {step:,}, where a callback or a cell changed the model "
        "or the optimizer."
    )
    return Remedy(
        "To go on without that change, and any callbacks:",
        lines.branch(step - 1, more="callbacks=[]"),
        cause,
    )


def _with_the_earlier_rate(
    seen: Inspection, start: int, scale: float, replay: Replay, lines: Lines
) -> Remedy | None:
    """The remedy of going back to the rate before a raise, or None if a trial fails there too."""
    found, last = _try_rates(seen, replay, start, [scale])
    if found is None:
        return None
    now = replay.past.history.lr_scale_after(start)
    cause = (
        f"the loss ran away after step {start:,}, where lr_scale rose from {scale:g} to {now:g}."
    )
    advice = "To go on from there at the earlier rate:"
    if last is not None:
        advice = f"At the earlier rate, a trial stayed calm through step {last:,}:"
    return Remedy(advice, lines.branch(start, f"lr_scale={scale!r}"), cause)


def _new_function(seen: Inspection) -> str:
    function = seen.attempt.train.function
    return f"loss_fn={name_of(function.fn) or function.role}"


def _after_a_runaway(
    seen: Inspection, onset: int, replay: Replay, prober: Prober, lines: Lines
) -> Remedy:
    began = f"the loss has run away since step {onset:,}"
    if not replay.data.can_be_read_again:
        return Remedy(f"The cause lies earlier: {began}. Ask there:", [lines.explain(onset)])
    try:
        attempts = locating.approach(replay, onset)
        first = Inspection(*attempts, prober, replay.past.history, shows_data=seen.shows_data)
    except UnreachableError:
        return Remedy(f"The cause lies earlier: {began}.")
    share = first.examples.share(first.blamed) or 0
    if replay.is_faithful and (first.outlier or share > _CLEAR_SHARE):
        remedy = _without_the_rows(first, replay, lines)
        return remedy._replace(cause=f"{first.sentence()} From there the loss ran away.")
    return _lower_rate(seen, onset, began, replay, lines)


def _without_the_rows(seen: Inspection, replay: Replay, lines: Lines) -> Remedy:
    """A fork from before the rows' first update, which may have done harm unseen."""
    step, skips = seen.attempt.step, replay.past.history.skips
    steps = sorted({step, *_steps_with_the_rows(seen, replay)})
    first = min(k for k in steps if k == step or k not in skips)
    steps = [k for k in steps if k >= first]
    advice = "To go on without that batch, and the later ones with such a row:"
    if not seen.attempt.has_data:
        advice = "To go on without that step:"
    elif not isinstance(replay.data.data, Arrays) or len(steps) > _MAX_LISTED:
        advice = (
            "A row comes again in each pass, so best mend the data. To go on without this batch:"
        )
        if first < step:
            advice = f"That row has been trained on since step {first:,}. Mend the data, and then:"
        steps = [step] * (first == step)
    elif first < step:
        advice = f"Such a row was first trained on at step {first:,}. To go on without its batches:"
    elif len(steps) == 1:
        advice = "To go on without that batch:"
    guard = [changes.NON_FINITE] * (not seen.attempt.is_finite)
    return Remedy(advice, lines.branch(first - 1, skip=[*steps, *guard]))


def _steps_with_the_rows(seen: Inspection, replay: Replay) -> Iterator[int]:
    """In order, the steps whose batches hold a blamed row of an `Arrays`, up to a few too many."""
    history, batch, feed = replay.past.history, seen.attempt.batch, replay.data.feed
    if feed is None or (data := feed.arrays) is None:
        return
    end = max(history.manifest.progress.total_steps or 0, seen.attempt.step)
    starts = [(x.step, contents.position_of(x.position), x.data) for x in history.stretches]
    starts = starts or [(seen.attempt.step - 1, batch.position, None)]
    found = 0
    for (step, at, digest), (last, *_) in itertools.pairwise([*starts, (end, None, None)]):
        if at is None or at.arrays != batch.position.arrays or digest not in (None, feed.digest):
            continue
        for number, before in enumerate(range(step - at.batch, last, len(data)), at.passes):
            places = np.isin(data._order(number), batch.rows[seen.blamed]).nonzero()[0]
            batches = np.unique(places // data._batch_size)
            steps = before + 1 + batches[batches < len(data)]
            own = steps[(step < steps) & (steps <= last)].tolist()
            yield from own
            if (found := found + len(own)) > 2 * _MAX_LISTED:
                return


def _lower_rate(seen: Inspection, onset: int, sign: str, replay: Replay, lines: Lines) -> Remedy:
    """A fork at a lower rate. It goes back by two, as a loss shows the update before it."""
    start = max(0, onset - 2)
    cause = f"{sign}, and no row stands out there: the learning rate is likely too high."
    if isinstance(seen.attempt.train, CustomStep):
        advice = "Lower the rate in step_fn, or in the fork's own optimizer, before its fit:"
        return Remedy(advice, lines.branch(start, _new_function(seen)), cause)
    if not _has_a_scale(seen, replay):
        advice = "Make the `optimizer` again with a lower rate, and then:"
        return Remedy(advice, lines.branch(start, "optimizer=optimizer"), cause)
    scale, last = _try_rates(seen, replay, start)
    if scale is None:
        advice = "No row stands out there, and no lower rate has helped. Mend the code, and then:"
        return Remedy(advice, lines.branch(start, _new_function(seen)), f"{sign}.")
    advice = "To go on from before that, at a lower rate that was not tried:"
    if last is not None:
        advice = f"At this lower rate, a trial stayed calm through step {last:,}:"
    return Remedy(advice, lines.branch(start, f"lr_scale={scale:.3g}"), cause)


def _try_rates(
    seen: Inspection, replay: Replay, start: int, scales: Sequence[float] = ()
) -> tuple[float | None, int | None]:
    """The first lower `lr_scale` that has not failed, if any, and up to which step it was tried."""
    history, deadline = replay.past.history, time.monotonic() + _TRIAL_SECONDS
    now = history.lr_scale_after(start)
    scales = scales or [now * 10.0**-power for power in range(1, _LOWEST_RATE + 1)]
    failed, level = seen.attempt.step, history.calm_level(start + 2)
    last = failed + max(_TRIAL_STEPS, failed - start)
    affordable = (last - start) * history.seconds_per_step < _TRIAL_SECONDS
    if not (replay.data.can_be_read_again and affordable and _has_a_scale(seen, replay)):
        return scales[0], None
    try:
        replay.go_to(start)
        for scale in scales:
            if time.monotonic() > deadline:
                return scale, None
            losses = np.concatenate([chunk.metrics["loss"] for chunk in replay.trial(scale, last)])
            if np.isfinite(losses).all() and np.median(losses[-10:]) <= level:
                return scale, last
    except UnreachableError:
        return scales[0], None
    return None, None


def _has_a_scale(seen: Inspection, replay: Replay) -> bool:
    if isinstance(seen.attempt.train, CustomStep):
        return False
    return not scaling.tracks_the_weights(seen.attempt.state.graph, replay.past.live.mesh)
