"""The point at which a fork leaves its parent, and what it takes along."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from nbtrain._checks import warn
from nbtrain.checkpoints.parking import Held
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.state import TrainState
from nbtrain.engine.step.steps import Steps
from nbtrain.replay import locating
from nbtrain.replay.past import Past
from nbtrain.replay.replayer import Replay, most_exact
from nbtrain.replay.rereading import Rereader, rereading
from nbtrain.session.journal import Setup
from nbtrain.session.last_fit import LastFit
from nbtrain.session.session import Session
from nbtrain.session.updates import Update
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.format.config import changed, merged
from nbtrain.tracking.read import catalog
from nbtrain.tracking.read.reader import Cursor


class Branch(NamedTuple):
    """`feed` has read a one-shot iterator up to the state's position."""

    state: TrainState
    setup: Setup
    config: dict[str, Any]
    feed: Feed | None = None
    caveat: str = ""


def fork(parent: Session, step: Any, name: str | None, data: Any, update: Update) -> Session:
    """A new session, as its parent was after a step, with the update made."""
    past = Past.checked(parent)
    if name is None:
        name = f"{parent.handle.open().manifest(recount=False).name[:900]}-fork"
    name = catalog.check_name(name)
    with rereading(past, data) as reader, past.replaying(is_making_room=False):
        branch = _find(past, reader, step)
    position = branch.state.position and branch.state.position._replace(restored=True)
    state = branch.state._replace(position=position, best=None, evaluated={}, unevaluated=())
    session = Session(
        LiveState.of(state, past.live.mesh),
        replace(parent.options, steps=Steps(branch.setup.train, branch.setup.eval)),
        parent.handle.spec._replace(name=name, config=branch.config),
        copy.copy(branch.setup.settings),
    )
    session.updater.check(update)
    _inherit(past, branch, session)
    session.recipes.inherit(parent.recipes, branch.state.counts.step)
    session.last_fit = LastFit(past.history.manifest.last_fit, is_own=False)
    session.handle.writer.set_fields(last_fit=past.history.manifest.last_fit)
    if data is not None:
        session.journal.data = data
    session.update(update)
    if session.journal.lasting and not non_finite_weights(session.live.value):
        session.save()
    return session


def _find(past: Past, data: Rereader, step: Any) -> Branch:
    history, state = past.history, past.live.value
    sign = locating.first_sign_of_failure(past)
    if step is not None:
        step = locating.check_step(past, step, 0)
    is_current = state.counts.step == (state.counts.step if step is None else step)
    if is_current and (sign is None or (step is not None and step < sign)):
        past.live.lend()
        return Branch(state, past.journal.setup(), past.handle.config())

    def reach(replay: Replay) -> tuple[Held, Branch]:
        if step is None:
            held = locating.first_failure(replay, sign or 1)[1].held
        else:
            replay.go_to(step)
            held = replay.park()
        at, settings = held.outline.counts.step, copy.copy(replay.setup.settings)
        settings.seed, settings.accumulate = replay.seed, getattr(replay.train, "microbatches", 1)
        settings.is_unsized = False
        made = tuple((x.name, x.value) for x in history.changes if x.step == at)
        stretch = history.stretch_after(at)
        edited = stretch is not None and stretch.step == at and stretch.edited
        setup = replay.setup._replace(train=replay.train, settings=settings)
        replay.confirm(at)
        return held, Branch(
            held.outline._replace(changes=made, edited=edited),
            setup,
            _config_after(past, at),
            None if data.can_be_read_again else data.feed,
            replay.caveat(),
        )

    held, branch = most_exact(past, data, reach)[1]
    return branch._replace(state=branch.state._replace(leaves=held.state().leaves))


def _inherit(past: Past, branch: Branch, session: Session) -> None:
    """Begin the fork's run with a copy of its parent's history."""
    parent, step = past.history.manifest, branch.state.counts.step
    live, handle, journal = session.live, session.handle, session.journal
    if branch.caveat:
        warn(
            f"The fork may not start from the state that the run had at step {step:,}: the "
            f"replay is not exact. {branch.caveat}"
        )
    if branch.feed is not None:
        handle.feeds.adopt(branch.feed)
    handle.take_up()
    clock = [x for k, x in past.history.reader.notes(records.CLOCK).items() if k <= step][-1:]
    seconds, writer = float(sum(clock)), handle.writer
    writer.report(step=step, epoch=branch.state.counts.epoch, examples=branch.state.examples)
    writer.report(
        seconds=seconds, other_seconds={"in the parent": seconds}, devices=parent.progress.devices
    )
    writer.set_fields(keep=parent.keep, columns=parent.columns)
    with past.history.reader.pinned():
        writer.inherit({"name": parent.name, "id": parent.id, "step": step}, _records(past, step))
    live.note(changes.FORK, parent.name + " (not exact)" * bool(branch.caveat))
    handle.note_changes()
    handle.publish_rows()
    journal.setups, journal.lasting = dict(past.journal.setups), past.journal.lasting
    journal.built_with, journal.data = past.journal.built_with, past.journal.data
    journal.states.inherit(past.journal.states, step, lasting=journal.lasting)


def _records(past: Past, step: int) -> Iterator[records.Record]:
    for record in past.history.reader.since(Cursor(), records.OF_A_HISTORY):
        if (earlier := record.steps <= step).any():
            yield record.where(earlier)


def _config_after(past: Past, step: int) -> dict[str, Any]:
    manifest = past.history.manifest
    made = [one for one in past.history.changes if one.name.startswith(changes.CONFIG)]
    own = {x.name.removeprefix(changes.CONFIG): x.value for x in made if x.step <= step}
    if manifest.first_config is None or len(own) == len(made):
        return manifest.config
    of_a_step = {one.name.removeprefix(changes.CONFIG) for one in made}
    assigned = changed(manifest.first_config, manifest.config).items()
    return merged(manifest.first_config, {k: x for k, x in assigned if k not in of_a_step} | own)
