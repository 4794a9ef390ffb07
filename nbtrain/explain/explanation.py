"""What `Trainer.explain` does, and what it returns."""

import contextlib
import functools
import linecache
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from nbtrain.checkpoints.parking import Held
from nbtrain.engine import hosts
from nbtrain.engine.batch_nodes import as_given
from nbtrain.engine.mesh import MeshConfig
from nbtrain.explain import remedy
from nbtrain.explain.inspection import Inspection
from nbtrain.explain.origin import Origin
from nbtrain.explain.probing import Prober
from nbtrain.replay import locating
from nbtrain.replay.past import Past
from nbtrain.replay.replayer import Attempt, Replay, most_exact
from nbtrain.replay.rereading import Rereader
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.format.explanations import Summary
from nbtrain.tracking.read import ways
from nbtrain.views.model.table_pictures import thumbnail
from nbtrain.views.render import explanation as view
from nbtrain.views.render.plain import number

_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_CHARACTERS = 5, 9, 80
_OVERFLOW = (
    "the scaled gradient overflowed float16 at step {:,}, so that step was skipped and the loss "
    "scale halved. Now and then, that is how the scale is found."
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation:
    """The result of `Trainer.explain`. As text, or as a cell's value, it says what was found.

    Attributes:
        exact: Whether the replay gave the recorded values, bit for bit, on the same devices.
        equal_to_rounding: Whether it is not exact only as a GPU's is not, without two flags. Then
            its findings hold all the same.
        batch: The step's batch, as numpy arrays. It is None without data.
        examples: Its rows, the worst first: `row` (the index in the `Arrays`, else in the batch),
            `replica`, `loss`, the other metrics, and the batch's columns of single values.
        layers: For each trained parameter `weight_norm`, `grad_norm` and `update_norm`, and each
            as a multiple of the step before's: `weight_ratio`, `grad_ratio` and `update_ratio`.
        origin: None, or where a value that is not finite began: `file`, `line`, `operation` and
            `backward`, or the batch's `column`.
    """

    step: int
    exact: bool
    equal_to_rounding: bool
    batch: Any
    examples: pd.DataFrame
    layers: pd.DataFrame
    origin: Origin | None
    _before: tuple[Held, MeshConfig] = field(repr=False)
    _summary: Summary = field(repr=False)

    @functools.cached_property
    def model(self) -> Any:
        """The model just before the step. A large one comes to the devices only when it is read."""
        held, mesh = self._before
        state = held.state()
        with jax.set_mesh(mesh.jax_mesh):
            return state.graph.adapter(mesh.for_the_user(state.leaves)).model

    def __repr__(self) -> str:
        return view.text(self._summary)

    def _repr_html_(self) -> str:
        return view.html(self._summary)


def explain(
    past: Past, data: Rereader, step: Any, trainer_name: str | None, *, is_asked_for: bool = True
) -> Explanation:
    """Explain a step. Unless the user has asked, the run gets nothing of the data or source."""
    history, sign = past.history, None
    if hosts.several():
        raise RuntimeError(
            "explain needs the whole batch in one process. Start one alone, "
            f"{ways.rebuilding(history.manifest)}, and call trainer.explain({step or ''}"
            f"{', ' * bool(step)}data=...) with all processes' rows. fork and skip work here."
        )
    if step is None:
        sign = locating.first_sign_of_failure(past)
        step = sign or history.first_non_finite(skipped=True) or history.largest_spike()
        if step is None:
            raise ValueError(
                "Every step was finite, and the loss has no spike. Name a step: trainer.explain"
                f"({history.last})."
                if history.last
                else "There is no step to explain yet. Fit first."
            )
    step = locating.check_step(past, step, 1)

    def reach(replay: Replay) -> tuple[Attempt | None, Attempt]:
        before, attempt = (locating.first_failure if sign else locating.approach)(replay, step)
        replay.confirm(attempt.step)
        replay.park()
        return before, attempt

    with past.replaying(is_making_room=True):
        replay, (before, attempt) = most_exact(past, data, reach)
        exact, is_faithful, caveat = replay.is_exact, replay.is_faithful, replay.caveat()
        compiling = history.manifest.progress.other_seconds.get("compiling", 0)
        past.progress.say(f"looking into step {attempt.step:,}", expected=compiling)
        prober, lines = Prober(past.live.mesh), remedy.Lines(past, data, trainer_name)
        seen = Inspection(before, attempt, prober, history, shows_data=is_asked_for)
        layers = seen.layers
        way = remedy.Remedy()
        if history.skips.get(attempt.step) == changes.OVERFLOW:
            way = remedy.Remedy(cause=_OVERFLOW.format(attempt.step))
        elif is_faithful:
            way = remedy.find(seen, replay, prober, lines)
        replay.park()
    examples = seen.examples.table(seen.order, attempt.rows.each)
    summary = _summary(seen, examples, is_faithful, caveat, way, lines)
    _store(past, summary if is_asked_for else replace(summary, code=""))
    columns = attempt.batch.columns
    return Explanation(
        step=attempt.step,
        exact=exact,
        equal_to_rounding=is_faithful and not exact,
        batch=as_given(columns.treedef.unflatten(columns.arrays), attempt.state.columns),
        examples=examples.reset_index(drop=True),
        layers=layers,
        origin=seen.finding.origin if seen.finding and seen.finding.origin != Origin() else None,
        _before=(attempt.held, past.live.mesh),
        _summary=summary,
    )


def _summary(
    seen: Inspection,
    examples: pd.DataFrame,
    exact: bool,
    caveat: str,
    way: remedy.Remedy,
    lines: remedy.Lines,
) -> Summary:
    sentence, notes = way.cause or seen.sentence(), [caveat, seen.note.strip()]
    if way.cause:
        notes.append(_capital(seen.sentence()))
    if not exact:
        sentence = f"this replay is not exact, so it may not be what happened. In it, {sentence}"
    shown, found = examples.iloc[:_SHOWN_ROWS, :_SHOWN_COLUMNS], seen.examples.pictures()
    origin = seen.finding.origin if seen.finding else Origin()
    cells = [list(map(_cell, row)) for row in shown.itertuples(index=False)]
    return Summary(
        step=seen.attempt.step,
        exact=exact,
        sentence=_capital(sentence),
        notes=list(filter(None, notes)),
        examples=[list(shown), *cells] if cells else [],
        pictures=[] if found is None else [thumbnail(found[row]) for row in shown.index],
        layers=_jumps(seen.layers, "grad" if seen.attempt.train.needs_loss else "update"),
        place=seen.place(),
        code=linecache.getline(origin.file or "", origin.line or 0).strip()[:200],
        advice=lines.prefaced(way.advice) if way.lines else way.advice,
        lines=[line.now for line in way.lines],
        variable=lines.variable,
        later=[way.advice, *filter(None, (line.later for line in way.lines))] * bool(way.lines),
    )


def _jumps(layers: pd.DataFrame, kind: str) -> list[list[str]]:
    """The parameters whose gradients have grown most, or under `from_step` whose updates have."""
    norms, ratios = layers[f"{kind}_norm"], layers[f"{kind}_ratio"]
    # One that is next to nothing, as a bias's before a normalisation, jumps by rounding alone.
    jumps = ratios.where(norms > 1e-4 * norms.max(), 0).fillna(0).where(np.isfinite(norms), np.inf)
    order = np.lexsort((-norms.fillna(np.inf), -jumps))[:_SHOWN_ROWS]
    names = ["grad_norm"] * (kind == "grad") + ["update_norm", "weight_norm"]
    rows = [
        [
            str(name),
            _cell(row[names[0]]),
            _factor(row[f"{kind}_ratio"]),
            *(_cell(row[x]) for x in names[1:]),
        ]
        for name, row in layers.iloc[order].iterrows()
    ]
    return [["parameter", names[0], "vs. step before", *names[1:]], *rows] if rows else []


def _store(past: Past, summary: Summary) -> None:
    with contextlib.suppress(OSError):  # a read-only run can be explained too
        past.handle.claim()
        past.handle.writer.add(records.NOTE, records.EXPLANATION, summary.step, summary.dumps())
        past.handle.writer.settle()


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return number(float(value))
    text = str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 1] + "…"


def _factor(ratio: float) -> str:
    return f"× {number(ratio, 3)}" if np.isfinite(ratio) else "–"


def _capital(sentence: str) -> str:
    """A sentence may begin with a parameter's name, which stays as it is."""
    first = sentence.partition(" ")[0]
    return (
        sentence[0].upper() + sentence[1:]
        if first in ("row", "rows", "the", "there", "this", "no")
        else sentence
    )
