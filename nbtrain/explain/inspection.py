"""All that can be seen in one step, and the sentence that says it."""

import functools
import os
from typing import Any

import jax
import numpy as np
import pandas as pd

from nbtrain.engine import errors
from nbtrain.explain import origin
from nbtrain.explain.blame import Blamer
from nbtrain.explain.examples import Examples
from nbtrain.explain.probing import Prober
from nbtrain.replay.history import History
from nbtrain.replay.replayer import Attempt
from nbtrain.views.hosts import environment
from nbtrain.views.render.plain import number

_KINDS = {"weight": "weight", "gradient": "grad", "update": "update"}
_NAMED_ROWS = 3


class Inspection:
    """What one step shows. `blamed` are the places in the batch of any rows that stand out."""

    def __init__(
        self,
        before: Attempt | None,
        attempt: Attempt,
        prober: Prober,
        history: History,
        *,
        shows_data: bool,
    ) -> None:
        self.shows_data = shows_data
        self.attempt, self._before, self._prober = attempt, before, prober
        self._readings = readings = prober.read(attempt)
        examples = Examples(attempt.batch, readings.by_row, self._loss(), shows_data)
        self.finding, self.note = None, ""
        try:
            self.finding = None if attempt.is_finite else origin.find(attempt, prober)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not errors.is_out_of_memory(error):
                raise
            self.note = "The device has too little memory to find the line where it began."
        blamer = Blamer(attempt, prober, readings)
        blame = blamer.find(examples, self.finding, history.usual_if_high(attempt.step))
        self.blamed, self.outlier = blame.rows, blame.outlier
        is_unconfirmed = len(examples.dominant()) and not len(blame.rows)
        worst = examples.order(blame.rows[:0])[:1]
        if (is_unconfirmed and attempt.has_data) or (
            blame.searched and set(blame.rows) != set(worst)
        ):
            examples = Examples(attempt.batch, {}, None, shows_data)
            self.note += " The loss does not follow the batch's rows, so they have no values here."
        self.examples, self.order = examples, examples.order(self.blamed)

    @functools.cached_property
    def layers(self) -> pd.DataFrame:
        def norms(readings: Any) -> pd.DataFrame:
            columns = {name: readings.norms.get(kind, np.nan) for kind, name in _KINDS.items()}
            return pd.DataFrame(columns, pd.Index(readings.parameters, name="parameter"))

        now = norms(self._readings)
        before = norms(self._prober.read(self._before)) if self._before else now * np.nan
        ratios = (now / before.reindex(now.index)).add_suffix("_ratio")
        return pd.concat([now.add_suffix("_norm"), ratios], axis=1)

    def rows(self) -> str:
        """The blamed rows in words, such as "row 777 (id a41)"."""
        blamed = self.order[: len(self.blamed)]
        names = [self.examples.name(row) for row in blamed[:_NAMED_ROWS]]
        names += [f"{len(blamed) - _NAMED_ROWS:,} more"] * (len(blamed) > _NAMED_ROWS)
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        is_of_a_loader = self.attempt.has_data and self.attempt.batch.position.arrays is None
        inside = " of the batch" if is_of_a_loader else ""
        return f"{'rows' if len(blamed) > 1 else 'row'} {listed}{inside}"

    def place(self) -> str:
        """The line of code, as a traceback would name it, but without its folder."""
        found = self.finding.origin if self.finding else None
        if found is None or found.file is None:
            return ""
        name = environment.cell_name(found.file) or os.path.basename(found.file)
        return f"{name}, line {found.line}"

    def sentence(self) -> str:
        """What happened at the step, as a sentence that begins in lower case."""
        at, examples, finding = f"at step {self.attempt.step:,}", self.examples, self.finding
        has, share = "has" if len(self.blamed) == 1 else "have", examples.share(self.blamed)
        if not self.attempt.is_finite:
            if finding is None or not (finding.origin.column or finding.origin.operation):
                if bad := (finding and finding.weight) or next(iter(self.attempt.bad_weights), ""):
                    return f"{bad} was not finite already before step {self.attempt.step:,}."
                return f"the loss or the update was not finite {at}."
            result = f"the {finding.victim} not finite {at}"
            if column := finding.origin.column:
                subject = f"{self.rows()} {has}" if len(self.blamed) else "there is"
                return f"{subject} NaN or infinity in {column}, which made {result}."
            cause = f"the operation {finding.origin.operation}"
            cause += f" ({self.place()})" if self.place() else ""
            rows = f", for {self.rows()}" if len(self.blamed) else ""
            remark = " The loss was finite." if finding.origin.backward else ""
            return f"{cause} made {result}{rows}.{remark}"
        if self.outlier is not None:
            factor = number(float(f"{self.outlier.factor:.2g}"), 2)
            part = f", and gave {_percent(share)} of the loss" if share and share > 0.5 else ""
            return (
                f"{self.rows()} {has} values {factor} times the size of the other rows' in "
                f"{self.outlier.column}{part} {at}."
            )
        if len(self.blamed) and share:
            return f"{self.rows()} gave {_percent(share)} of the loss {at}."
        if len(self.blamed):
            return f"{self.rows()} caused the jump {at}: without it, the loss is as before."
        if not examples.count:
            return f"the loss {at} is one number, so there are no rows to tell apart."
        if examples.loss is None:
            return f"no single row was found to be behind the loss {at}."
        if worst := examples.share(self.order[:1]):
            part = f"the worst of {examples.count:,} gave {_percent(worst)} of the loss"
            return f"no row stands out {at}: {part}."
        return f"no row stands out {at}."

    def _loss(self) -> str | None:
        names = list(filter(self.attempt.train.is_loss, self._readings.by_row))
        return "loss" if "loss" in names else next(iter(names), None)


def _percent(share: float) -> str:
    return "over 99%" if 0.995 <= share < 1 else "under 1%" if share < 0.005 else f"{share:.0%}"
