"""What a run has recorded, as a replay asks for it."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from nbtrain.fit.pending import SKIP_WINDOW
from nbtrain.session.journal import Stretch
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import spikes

_BLOCK = 32
_RUNAWAY = 10
_ROUNDING, _ONE_ROUNDING = 0.01, 1e-5


class History:
    """A run's losses, changes and journal, with the steps that a restore has hidden."""

    def __init__(self, source: RunSource, is_loss: Callable[[str], bool]) -> None:
        self.reader, self.manifest = source.whole_reader(), source.manifest()
        notes = self.reader.notes
        self.stretches = list(filter(None, map(Stretch.loads, notes(records.JOURNAL).values())))
        self.changes = changes.listed(changes.by_step(notes(records.CHANGES)))
        self.skips: dict[int, str] = notes(records.SKIPS)
        self.digests: dict[int, str] = notes(records.DIGEST)
        self.edited: dict[int, str] = notes(records.EDITED)
        self._programs = [
            (step, *text.partition(" ")[::2]) for step, text in notes(records.PROGRAMS).items()
        ]
        keys = filter(is_loss, self.reader.keys(records.SCALAR))
        found = [x for key in keys if (x := self.reader.series(records.SCALAR, key)) is not None]
        longest = max((len(one.steps) for one in found), default=0)
        # An evaluation's losses have fewer steps.
        self.losses = sorted((x for x in found if len(x.steps) == longest), key=_is_secondary)
        clock = notes(records.CLOCK)
        self.last = max([0, *(int(one.steps[-1]) for one in self.losses), *clock])
        self.seconds_per_step = self.manifest.progress.device_seconds / max(1, self.last)
        self._firsts = [one.step for one in self.stretches]

    def stretch_after(self, step: int) -> Stretch | None:
        """The stretch of the next step. The first release has recorded none."""
        i = bisect.bisect(self._firsts, step)
        return self.stretches[i - 1] if i else None

    def next_stop(self, step: int) -> float:
        """The next step with a digest, or after which a stretch begins or `lr_scale` changes."""
        later = (x.step for x in self.changes if x.step > step and x.name == "lr_scale")
        digested = min((k for k in self.digests if k > step), default=math.inf)
        return min(next(later, math.inf), digested, self.next_stretch(step))

    def next_stretch(self, step: int) -> float:
        """The first later step after which a stretch begins."""
        i = bisect.bisect(self._firsts, step)
        return self._firsts[i] if i < len(self._firsts) else math.inf

    def ends(self) -> set[int]:
        """The steps at which a fit is known to have ended with an evaluation, or would have."""
        return {*self.reader.notes(records.FINISHED), *self.reader.notes(records.UNSCHEDULED)}

    def evaluated(self, name: str, *, backfilled: bool) -> set[int]:
        """The steps at which a set of this name has values, with or without a backfill's."""
        found = set[int]()
        for key in (x for x in self.reader.keys(records.SCALAR) if x.startswith(f"{name}/")):
            if (series := self.reader.series(records.SCALAR, key)) is not None:
                added = {} if backfilled else self.reader.notes(records.ADDED + key)
                found |= set(series.steps.tolist()) - added.keys()
        return found

    def next_digest(self, step: int) -> int | None:
        """The first step from this one on that has a digest, unless an edit lies between."""
        found = min((k for k in self.digests if k >= step), default=-1)
        is_edited = any(one.edited and step < one.step < found for one in self.stretches)
        return None if found < 0 or is_edited else found

    def has_trained_with(
        self, programs: Iterable[tuple[str, str]], first: int, last: int
    ) -> bool | None:
        """Whether these steps were made with these programs, by the digests of their batches'
        shapes and their own. None if the run has recorded no program for them."""
        if not any(step <= first for step, *_ in self._programs):
            return None
        verdicts = []
        for spec, digest in programs:
            own = [(step, other) for step, its_spec, other in self._programs if its_spec == spec]
            before = [other for step, other in own if step <= first][-1:]
            verdicts += [x == digest for x in (*before, *(x for k, x in own if first < k <= last))]
        return bool(verdicts) and all(verdicts)

    def lr_scale_after(self, step: int) -> float:
        made = [x.value for x in self.changes if x.step <= step and x.name == "lr_scale"]
        return float(made[-1]) if made else 1.0

    def first_difference(
        self, last: int, metrics: Mapping[str, np.ndarray], replicas: Mapping[str, np.ndarray]
    ) -> int | None:
        """Among some steps that end with `last`, the first with other values than the recorded."""
        differing = []
        for kind, values_by_key in (records.SCALAR, metrics), (records.REPLICAS, replicas):
            for steps, now, then in self._beside_the_record(kind, last, values_by_key):
                differs = (now != then) & ~(np.isnan(now) & np.isnan(then))
                differing += steps[np.nonzero(differs)[0][:1]].tolist()
        return min(differing, default=None)

    @np.errstate(all="ignore")
    def first_departure(self, last: int, metrics: Mapping[str, np.ndarray]) -> int | None:
        """As `first_difference`, for one that is more than a single step's rounding."""
        departing = []
        for steps, now, then in self._beside_the_record(records.SCALAR, last, metrics):
            departing += steps[~np.isclose(now, then, _ONE_ROUNDING, 0, True)][:1].tolist()
        return min(departing, default=None)

    @np.errstate(all="ignore")
    def are_close(self, last: int, metrics: Mapping[str, np.ndarray]) -> bool:
        """Whether the losses are the recorded ones as far as rounding, over many steps, allows."""
        losses = {one.key: metrics[one.key] for one in self.losses if one.key in metrics}
        pairs = [x[1:] for x in self._beside_the_record(records.SCALAR, last, losses)]
        return bool(pairs) and all(np.allclose(*x, _ROUNDING, equal_nan=True) for x in pairs)

    def _beside_the_record(
        self, kind: str, last: int, values_by_key: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each key that is recorded, those steps, the given values and the recorded ones."""
        for key, values in values_by_key.items():
            if (series := self.reader.series(kind, key)) is not None:
                first = last - len(values) + 1
                series = series.where(slice(*np.searchsorted(series.steps, [first, last + 1])))
                now = values[series.steps - first].astype(float)
                then = records.as_floats(series.values)
                if kind == records.REPLICAS:
                    width = max(now.shape[1], then.shape[1])
                    now, then = (records.pad_replicas(x, width) for x in (now, then))
                yield series.steps, now, then

    def first_non_finite(self, *, skipped: bool) -> int | None:
        """The first step that was not finite, among the skipped ones or among the others."""
        bad = {k for k, why in self.skips.items() if why == changes.NON_FINITE}
        for series in self.losses:
            bad.update(series.steps[~np.isfinite(records.as_floats(series.values))].tolist())
        return min((k for k in bad if (k in self.skips) == skipped), default=None)

    def first_of_too_many_skips(self) -> int | None:
        """If the run has diverged by skipping too many steps, the first of those."""
        skipped = [k for k, why in self.skips.items() if why == changes.NON_FINITE]
        spans = zip(skipped, skipped[SKIP_WINDOW // 2 :], strict=False)
        first = next((a for a, b in spans if b - a < SKIP_WINDOW), None)
        return first if self.manifest.status == "diverged" else None

    def largest_spike(self) -> int | None:
        finder = spikes.SpikeFinder()
        for series in self.losses[:1]:
            finder.add(series.steps, records.as_floats(series.values))
        return next(iter(finder.spikes()[0].tolist()), None)

    def usual_if_high(self, step: int) -> float | None:
        """The median loss of the steps before, if this step's lies far above it."""
        values = self._losses_before(step + 1)[1][-_BLOCK - 1 :]
        if len(values) < _BLOCK // 4:
            return None
        median, level = spikes.usual(values[:-1])
        return float(median) if values[-1] > level else None

    def harmful_edit(self, step: int) -> int | None:
        """A change from outside, soon before this step, at which the loss has jumped. One of a
        series, such as a callback makes in each chunk, is no more to blame than the others."""
        edits = [one.step for one in self.stretches if one.edited and one.step < step][-2:]
        if not edits or step - edits[-1] > _BLOCK or 0 < edits[-1] - edits[0] < _BLOCK // 4:
            return None
        failed = self.first_non_finite(skipped=False) == edits[-1] + 1
        return edits[-1] if failed or self.usual_if_high(edits[-1] + 1) is not None else None

    def raised_rate(self, step: int) -> tuple[int, float] | None:
        """After which step, soon before this one, `lr_scale` went up, and what it had been."""
        made = [x.step for x in self.changes if x.name == "lr_scale" and x.step < step][-1:]
        if not made or step - made[0] > 4 * _BLOCK or not made[0]:
            return None
        before = self.lr_scale_after(made[0] - 1)
        return (made[0], before) if self.lr_scale_after(made[0]) > before > 0 else None

    def calm_level(self, step: int) -> float:
        """A level that the loss stayed under where it was calmest, before this step."""
        values = self._losses_before(step)[1]
        if not len(values):
            return math.inf
        blocks = values[: len(values) - len(values) % _BLOCK].reshape(-1, _BLOCK)
        first = values[np.argmax(values != 0)]
        return float(np.min(spikes.usual(blocks)[1], initial=first + abs(first)))

    def onset(self, step: int) -> int | None:
        """If the loss had run away before this step, the step at which that began."""
        (steps, values), level = self._losses_before(step), self.calm_level(step)
        if not len(values) or values[-1] - level <= _RUNAWAY * abs(level):
            return None
        return int(steps[np.flatnonzero(values <= level)[-1] + 1])

    def _losses_before(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        if not self.losses:
            return np.zeros(0), np.zeros(0)
        steps, values = self.losses[0].steps, records.as_floats(self.losses[0].values)
        chosen = (steps < step) & np.isfinite(values) & ~np.isin(steps, list(self.skips))
        return steps[chosen], values[chosen]


def _is_secondary(series: records.Record) -> bool:
    return series.key != "loss"
