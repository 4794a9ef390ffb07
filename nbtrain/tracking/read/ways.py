"""The lines that a user is told to type. Each names a run by its id, or by its Trainer's variable.

A variable counts only while the kernel that has it is alive, and that kernel keeps it true.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nbtrain.tracking.format.explanations import Summary
from nbtrain.tracking.format.manifest import Manifest, is_alive

ID = re.compile(r"[0-9a-f]{16}")  # what `resume=` takes
STEP = "{step}"  # in a line, where a view fills in the step


@dataclass(frozen=True)
class Way:
    """A sentence, the lines that it leads to, and what to do instead once the kernel is gone."""

    advice: str = ""
    lines: list[str] = field(default_factory=list)
    later: str = ""


def variable(run: Manifest) -> str:
    """The variable that holds the run's Trainer now, if there is one."""
    return run.progress.variable if run.progress.variable and is_alive(run.writer) else ""


def resuming(run: Manifest) -> str:
    """The Trainer's argument that goes on with this very run, whatever namesakes it has."""
    return f'resume="{run.id}"' if ID.fullmatch(run.id) else f"name={run.name!r}, resume=True"


def rebuilding(run: Manifest) -> str:
    return f"build the Trainer as it was, with {resuming(run)}"


def budget(epochs: int | None, steps: int | None) -> str:
    if epochs is None and steps is None:
        return "a new max_time"
    return f"max_steps={steps}" if epochs is None else f"epochs={epochs}"


def line(trainer: str, calls: Sequence[str], *, assigns: bool = True) -> str:
    """Calls of a Trainer, of which the last returns the run."""
    *before, last = (f"{trainer}.{call}" for call in calls)
    return "; ".join([*before, f"run = {last}" if assigns else last])


def going_on(run: Manifest) -> Way:
    """What comes next for a Trainer's run that has not met its budget."""
    progress, trainer = run.progress, variable(run)
    if run.source != "trainer" or run.status in ("running", "created", "finished"):
        return Way()
    if run.status == "diverged":
        return replace(asking_why(run, ""), later="")
    lead = "Fix the cause. Then" if run.status == "failed" else "To go on,"
    fit = f"fit with {budget(progress.total_epochs, progress.total_steps)}"
    start = "" if progress.checkpoint else " It has no checkpoint, so that starts from step 0."
    if trainer and run.status != "crashed":
        later = f"After a restart, {rebuilding(run)}, and {fit}." if progress.checkpoint else ""
        return Way(f"{lead} run this in its notebook:", [line(trainer, progress.calls)], later)
    return Way(f"{lead} give its Trainer this argument, and {fit}.{start}", [resuming(run)])


def asking_why(run: Manifest, step: str = STEP) -> Way:
    if run.source != "trainer":
        return Way()
    lead = f"To explain step {step}" if step else "To see why"
    if trainer := variable(run):
        later = f"After a restart, first {rebuilding(run)}."
        return Way(f"{lead}, run this in its notebook:", [f"{trainer}.explain({step})"], later)
    arguments = ", ".join(filter(None, [step, "data=data" * run.progress.has_data]))
    return Way(f"{lead}, {rebuilding(run)}, and run:", [f"trainer.explain({arguments})"])


def stopping(run: Manifest) -> str:
    """How to stop a fit that no control reaches."""
    if not run.progress.in_background:
        return "Use Interrupt (■): it stops cleanly and saves."
    trainer = variable(run)
    return f"To stop it, run {trainer}.stop()." if trainer else "Call its Trainer's stop()."


def as_of_now(summary: Summary, run: Manifest) -> Summary:
    """A stored explanation, with lines for the variable that holds the Trainer now, or for none."""
    trainer = variable(run)
    if not summary.later or (trainer and trainer == summary.variable):
        return summary
    if trainer and summary.variable:
        earlier = re.compile(rf"(?<![\w.]){re.escape(summary.variable)}(?=\.(explain|fork|run)\b)")
        return replace(summary, lines=[earlier.sub(trainer, one) for one in summary.lines])
    advice, *lines = summary.later
    return replace(summary, advice=f"First {rebuilding(run)}. {advice}", lines=lines)
