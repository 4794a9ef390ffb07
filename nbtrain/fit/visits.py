"""From a chunk's losses for each place in a batch to the rows of the `Arrays` that were there."""

import functools
from collections.abc import Iterable

from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.sources import NoData
from nbtrain.engine.execute.results import Dispatch
from nbtrain.engine.row_losses import RowLosses, Totals, Visits
from nbtrain.engine.step.probes import ROW_LOSSES

Place = tuple[int, int]  # a pass, and the number of a batch in it


class VisitCounter:
    """Serves one fit on an `Arrays`."""

    def __init__(self, data: Arrays) -> None:
        self._data, self._order = data, functools.lru_cache(1)(data._order)

    def added(
        self, known: RowLosses | None, sent: Iterable[tuple[Dispatch, Place]], steps: range
    ) -> RowLosses:
        """`known`, with those of the `steps` that it lacks. The rows of other data are others, so
        they start anew."""
        data, step, found = self._data, steps.start, []
        if known is None or known.data != data._contents.digest:
            known = RowLosses(str(data._contents.digest), Totals.empty(data._rows))
        for dispatch, (number, index) in sent:
            first, stop = max(step, known.last + 1), min(step + dispatch.count, steps.stop)
            if first < stop:
                values = dispatch.tensors[ROW_LOSSES][first - step : stop - step]
                values = values.reshape(-1, values.shape[-1])
                begin = (index + first - step) * data._batch_size
                rows = self._order(number)[begin : begin + len(values)]
                counted = values[:, 1] != 0 if values.shape[1] > 1 else slice(None)
                found.append(Visits(first, stop - 1, rows[counted], values[counted, 0]))
            step += dispatch.count
        return known.after(found)


def check_has_rows(data: object) -> None:
    if isinstance(data, NoData):
        raise ValueError('watch="examples" follows the rows of the data, and there is no data.')
    if not isinstance(data, Arrays):
        raise TypeError(
            'watch="examples" needs nbtrain.Arrays, whose rows have numbers, and this data is a '
            f"{type(data).__name__}. For a loader, trainer.examples(data) gives each row's loss "
            "now."
        )
