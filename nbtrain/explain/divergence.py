"""What to tell the user whose fit has diverged."""

import contextlib

from nbtrain.checkpoints import kept_states
from nbtrain.engine import hosts
from nbtrain.explain.explanation import explain
from nbtrain.explain.remedy import Lines, after_an_edit
from nbtrain.replay import locating
from nbtrain.replay.past import Past
from nbtrain.replay.rereading import Rereader, rereading
from nbtrain.tracking.format import changes
from nbtrain.tracking.read import ways

QUICK_SECONDS = 20.0


def advice(past: Past, trainer_name: str | None) -> str:
    """The cause, where a quick replay finds it, and the lines to type next."""
    with rereading(past, None) as data:
        lines, sign = Lines(past, data, trainer_name), locating.first_sign_of_failure(past) or 1
        starts = [one.step for one in past.starts if one.step < sign]
        if not starts:
            return (
                "No earlier state was kept. To ask why, build the model as it was at the start, "
                f"and a Trainer with {ways.resuming(past.history.manifest)}, and call "
                f"explain({'' if past.has_no_data else 'data=...'}). Next time, fit with "
                "save_every=."
            )
        # Whatever goes wrong here, the user must hear of the divergence. explain raises it again.
        with contextlib.suppress(Exception, KeyboardInterrupt):
            if _is_quick(past, data, sign - starts[0]):
                found = explain(past, data, None, trainer_name, is_asked_for=False)._summary
                if found.lines:
                    is_named = bool(found.code) and found.place in found.sentence
                    said = [found.sentence, *[f"  {found.code}"] * is_named, found.advice]
                    return _joined(said, [lines.explain(found.step).now, *found.lines])
        if (edit := past.history.harmful_edit(sign)) is not None:
            way_on = after_an_edit(edit, lines)
            lead = lines.prefaced(way_on.advice)
            return _joined([f"T{way_on.cause[1:]}", lead], [line.now for line in way_on.lines])
        if past.history.first_of_too_many_skips():
            return _joined([lines.prefaced("To see why they began:")], [lines.explain(sign).now])
        lead = "To see why, and to go on without the steps that are not finite:"
        asking = [] if hosts.several() else [lines.explain(None)]
        way = [*asking, *lines.branch(None, skip=[changes.NON_FINITE])]
        return _joined([lines.prefaced(lead)], [line.now for line in way])


def _is_quick(past: Past, data: Rereader, steps: int) -> bool:
    """The probes compile about twice what a fit does, and a loader may have to be read again."""
    position, progress = past.live.value.position, past.history.manifest.progress
    seeks = data.is_checked or not data.may_read
    reading = 0 if seeks or not position else position.batch
    seconds = (steps + reading) * past.history.seconds_per_step
    seconds += 2 * progress.other_seconds.get("compiling", 0)
    is_small = kept_states.size(past.live.value) <= kept_states.MAX_BYTES
    return data.is_at_hand and is_small and seconds < QUICK_SECONDS and not hosts.several()


def _joined(said: list[str], lines: list[str]) -> str:
    """The text, closed by a sentence, since Python prints the caller's line below a warning."""
    return "\n".join([*said, *(f"  {line}" for line in lines), "This run stays as it is."])
