"""Telling the user what has ended a fit early, and raising it."""

import signal

from nbtrain._checks import notice
from nbtrain.engine import hosts
from nbtrain.session.advice import Advice
from nbtrain.session.runners import signals
from nbtrain.session.runners.runner import Runner
from nbtrain.views.hosts import environment

INTERRUPT = signal.SIGINT


def tell(runner: Runner, trainer_name: str | None) -> None:
    status, handle, outcome = runner.status, runner.hooks.handle, runner.outcome
    if not (status.signal or status.error or runner.stopped_from_outside or status.is_out_of_time):
        return
    advice = Advice(trainer_name, runner.options, handle.open().known)
    saved = _is_saved(runner)
    stopped = f"at step {runner.live.value.counts.step:,}" + (", and saved." if saved else ".")
    if outcome == "stopped" and (runner.options.saving.at_end or trainer_name):
        stopped += f" To go on, {advice.go_on()}"
    interrupted = status.signal == signal.SIGINT and not runner.has_raised_interrupt
    interrupted &= environment.marimo() is None  # there an error would replace the dashboard
    if interrupted and status.error is None and environment.kernel() is not None:
        raise signals.Interrupted(f"Interrupted {stopped}")
    if outcome == "stopped" and hosts.is_first():
        notice(
            f"{'max_time is up, so the fit has ' if status.is_out_of_time else ''}stopped {stopped}"
        )
    if status.signal == signal.SIGTERM and not runner.options.background:
        signal.raise_signal(signal.SIGTERM)
    if (error := status.error) is not None:
        if outcome != "failed":
            note = f"nbtrain: this came after the fit, which is {outcome} {stopped}"
        else:
            note = _way_on(runner, advice, error, saved=saved)
        if note:
            environment.add_note(error, note)
        raise error
    if interrupted:
        raise KeyboardInterrupt


def note_the_way_on(runner: Runner) -> None:
    """Keep the calls that follow a failure in the run. The cell's message may not last."""
    if runner.outcome == "failed" and (error := runner.status.error) is not None:
        handle = runner.hooks.handle
        advice = Advice("trainer", runner.options, handle.open().known)
        _way_on(runner, advice, error, saved=_is_saved(runner))
        if advice.calls:
            handle.writer.amend(calls=advice.calls)


def tell_of_a_sweep(number: int, way_on: str) -> None:
    """A sweep was stopped, by the signal of this number or else by an order."""
    if number == signal.SIGINT and environment.kernel() is not None:
        raise signals.Interrupted(f"The sweep was interrupted. {way_on}")
    notice(f"the sweep has stopped. {way_on}")
    if number and not (number == signal.SIGINT and environment.marimo()):
        signal.raise_signal(number)


def _is_saved(runner: Runner) -> bool:
    may_be = runner.options.saving.at_end and runner.status.may_save
    return may_be and not runner.hooks.handle.save_is_overdue()


def _way_on(runner: Runner, advice: Advice, error: BaseException, *, saved: bool) -> str:
    hooks, state = runner.hooks, runner.live.value
    if runner.status.device_failed:
        return advice.after_lost_state(hooks.handle.writer.progress().checkpoint)
    if hooks.was_lost:
        return advice.after_recovery(hooks.recorded_step, state.counts.step, saved=saved)
    if state.counts.step or advice.trainer:
        return advice.after_failure(error, state, runner.callbacks, saved=saved)
    return ""
