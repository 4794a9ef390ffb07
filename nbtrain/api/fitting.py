"""A fit's course from start to end, with the replays that follow when it goes wrong."""

from typing import Any

from nbtrain._checks import notice, warn
from nbtrain.engine import hosts
from nbtrain.fit.loop import Events
from nbtrain.fit.status import Divergence
from nbtrain.replay import recovery
from nbtrain.replay.past import Past
from nbtrain.session.runners import ending
from nbtrain.session.runners.runner import Runner
from nbtrain.session.session import Session
from nbtrain.session.variables import name_of
from nbtrain.views.hosts import environment


def course(session: Session, runner: Runner, trainer: Any, *, tells: bool = True) -> Events:
    """All the events of a fit that has begun. A sweep `tells` of its members by itself."""
    status = runner.status
    with runner:
        yield from runner.train()
        if status.device_failed and not session.live.mesh.several_hosts:
            with status:
                _recover(session, runner)
        end = runner.end()
        if tells and name_of(trainer):
            ending.note_the_way_on(runner)
        if tells and status.divergence and not status.device_failed:
            runner.hooks.draw(urgent=True)
            _warn_of(status.divergence, session, name_of(trainer))
    if tells:
        ending.tell(runner, name_of(trainer))
    is_a_script = environment.kernel() is None and hosts.is_first()
    if tells and is_a_script and (found := status.divergence):  # warnings may be filtered
        name = session.handle.open().name
        notice(f"{name!r} has diverged at step {found.at.step:,}: {found.cause}.")
    yield end


def _recover(session: Session, runner: Runner) -> None:
    hooks, status = runner.hooks, runner.status
    hooks.before_recovery()
    if recovery.bring_back(Past(session), hooks.recorded_step, is_urgent=bool(status.signal)):
        status.device_failed = False
        if runner.options.saving.at_end and status.may_save:
            hooks.save()


def _warn_of(found: Divergence, session: Session, trainer_name: str | None) -> None:
    from nbtrain.explain import divergence  # it brings pandas

    message = f"Training diverged at step {found.at.step}: {found.cause}. Nothing was saved."
    if not found.is_fatal:
        message += (
            f" The weights, of step {session.live.value.counts.step}, are still finite: to train "
            "through such steps, pass stop_on_nan=False."
        )
    warn(f"{message}\n{divergence.advice(Past.checked(session), trainer_name)}")
