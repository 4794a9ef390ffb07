"""The runs that a view shows, and snapshots of them at any size."""

import json
import threading
import zlib
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from nbtrain.tracking.format import annotations, records
from nbtrain.tracking.format.config import flatten
from nbtrain.tracking.format.explanations import Summary
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import diffs, groups, recipes, ways
from nbtrain.tracking.read.groups import AUTO
from nbtrain.tracking.read.reader import Reader
from nbtrain.views.model import compared, curves, unlearned
from nbtrain.views.model import diffs as diff_views
from nbtrain.views.model.downsampled import BUCKETS, DownsampledRun
from nbtrain.views.model.follower import Follower
from nbtrain.views.model.pictures import draw
from nbtrain.views.model.snapshot import (
    Band,
    Points,
    Query,
    RunView,
    Series,
    Snapshot,
    SpikesView,
    SweepView,
    TensorView,
    Window,
)

LIVE_BYTES = 160_000
MAX_COMPARED_RUNS = 1000
_COMPARED_BYTES = 3  # times those of one run
_LISTED_RUN_BYTES = 300
_LEAST_BUCKETS = 128
_MAX_CHANGES = 48
_MAX_SPIKES = 8
_ENLARGED = 5  # times a frame's bytes, for an image that is asked for alone
_OVERVIEW = Query()


class ViewModel:
    """The run, or the runs under comparison, that a view shows.

    Where threads share one, each holds its `lock` while it updates it or takes a snapshot. With
    `code` it shows each run's source and without it none; by default one run's, or two runs' diff.
    """

    def __init__(
        self,
        sources: list[RunSource],
        *,
        compare: bool,
        buckets: int = BUCKETS,
        group_by: Any = AUTO,
        code: bool | None = None,
        with_diff: bool = True,
    ) -> None:
        self._code, self._with_diff = code, with_diff
        self._diff: tuple[Any, diffs.Difference] | None = None  # and the runs' state then
        self.compare, self._buckets, self._group_by = compare, buckets, group_by
        self.lock = threading.RLock()
        self.notes: list[str] = []
        self.followers: list[Follower] = []
        self.sweep: SweepView | None = None
        self.moving: set[str] | None = None  # if it is known which runs alone can have changed
        self.follow(sources)

    def follow(self, sources: list[RunSource]) -> None:
        """Show these runs from now on. What was read of any of them stays."""
        known = {id(one.source): one for one in self.followers}
        self._unlisted = max(0, len(sources) - MAX_COMPARED_RUNS)
        buckets = self._buckets if len(sources) <= 32 else max(_LEAST_BUCKETS, self._buckets // 4)
        self.followers = [
            known.get(id(source)) or Follower(source, buckets, compared=self.compare)
            for source in sources[self._unlisted :]
        ]

    def update(self) -> list[object]:
        """Take in what is new. Returns something that differs whenever a snapshot would."""
        for one in self.followers:
            if self.moving is None or not one.version or one.source.folder.location in self.moving:
                one.update()
        return [*self.notes, self.sweep, *(one.version for one in self.followers)]

    def snapshot(
        self, budget: int = LIVE_BYTES, query: Query = _OVERVIEW, *, paths: bool = True
    ) -> Snapshot:
        """The runs as last updated, in about `budget` bytes, however long they are."""
        if query.tensor is not None:
            return Snapshot([_tensor(one, query) for one in self.followers[:1]], False, 0)
        if self.compare:
            return self._comparison(_COMPARED_BYTES * budget, query, paths)
        (follower,) = self.followers
        run = follower.between(*query.steps) if query.steps else follower.downsampled
        view = _header(follower, paths, max(8, budget // 100))
        if self._code is not False:
            view = replace(view, code=diff_views.listing(follower.downsampled.code, budget // 8))
        view = view if query.steps else _with_findings(view, follower, budget // 6)
        manifest = follower.manifest
        view = replace(view, way=ways.going_on(manifest), asking=ways.asking_why(manifest))
        view = replace(view, stopping=ways.stopping(manifest))
        cards = []
        if run.unlearned and query.filter.lower() in unlearned.KEY:
            # A report is for passing on, so it has none of the data that was not logged.
            cards = follower.unlearned(budget // 2, with_data=self._code is None)
        room = budget - min(budget // 2, sum(card.pictures[0].size for card in cards))
        view, left_out = _fill(view, run, room, query)
        view = replace(view, tensors=cards + view.tensors)
        tags, notes = follower.marks
        notes = notes if len(notes) <= budget // 20 else f"{notes[: budget // 20]}… (see run.notes)"
        view = replace(view, clock=_clock(run, BUCKETS), tags=tags, notes=notes)
        view = _with_changes(view, follower, budget)
        return Snapshot([view], False, left_out, self._notes() + follower.remarks)

    def _notes(self) -> list[str]:
        gone = ", ".join([x.manifest.name for x in self.followers if x.source.is_gone][:5])
        return self.notes + [f"The folder of {gone} was moved, renamed or deleted."] * bool(gone)

    def _comparison(self, budget: int, query: Query, paths: bool) -> Snapshot:
        followers = self.followers[-max(2, budget // _LISTED_RUN_BYTES) :]
        whole, manifests = [x.downsampled for x in followers], [x.manifest for x in followers]
        runs = [one.between(*query.steps) for one in followers] if query.steps else whole
        words = [word.strip() for word in query.filter.lower().split("+")]
        metrics = [
            x for x in compared.metrics(runs) if any(word in x.title.lower() for word in words)
        ]
        series, count = compared.curves(runs, metrics, budget)
        series = compared.with_epochs_apart(series, [x.source == "tensorboard" for x in manifests])
        abandoned = [one.source.is_abandoned() for one in followers]
        counted = [one for one, aside in zip(manifests, abandoned, strict=True) if not aside]
        group_by = groups.keys_of(self._group_by, counted)
        settings = groups.settings(manifests, group_by or ())
        first = [*(group_by or ()), *groups.differing(settings)]
        locations = [one.source.folder.location for one in followers]
        names = compared.distinct([one.name for one in manifests], locations)
        share, views = budget // max(1, len(followers)), []
        for i, follower in enumerate(followers):
            parent, own = follower.manifest.parent, follower.manifest.summary
            config = {key: settings[i][key] for key in first if key in settings[i]} | settings[i]
            view = replace(
                _header(follower, paths, max(16, share // 300), config),
                name=names[i],
                code=diff_views.listing(whole[i].code, share // 8) if self._code else "",
                series=[one for one in series[i] if parent is None or one.key in own],
                clock=_clock(runs[i], 8 + share // 1000),
                diverged=groups.has_diverged(follower.manifest),
                abandoned=abandoned[i],
                extremes=compared.extremes(whole[i], follower.manifest, metrics[:count]),
            )
            views.append(_as_a_branch(_with_changes(view, follower, share), follower, followers))
        notes = self._notes()
        if hiding := [name for name, one in zip(names, followers, strict=True) if one.remarks]:
            notes.append(
                f"In {', '.join(hiding[:5])}{' and others' * (len(hiding) > 5)}, some values share "
                "a step, and only the last is shown. The run's own dashboard names them."
            )
        if unlisted := self._unlisted + len(self.followers) - len(followers):
            notes.append(f"The {unlisted:,} oldest runs are left out. runs.table() has them all.")
        shown, diff = metrics[:count], None
        if len(self.followers) == 2 and self._with_diff and self.sweep is None:
            room = 0 if self._code is False else budget // 16
            diff = diff_views.view(self._difference(names), room)
        return Snapshot(views, True, len(metrics) - count, notes, shown, group_by, self.sweep, diff)

    def _difference(self, names: list[str]) -> diffs.Difference:
        """Two runs' difference. Once they have parted, further steps change nothing in it."""

        def state(has_parted: bool) -> Any:
            own = (one.manifest for one in self.followers)
            facts = [(x.id, x.config, x.recipe, has_parted or x.step) for x in own]
            return repr([names, facts, [(x.restarts, x.downsampled.code) for x in self.followers]])

        if self._diff is None or self._diff[0] != state(self._diff[1].first_step is not None):
            pairs = zip(names, self.followers, strict=True)
            found = diffs.between(*(diffs.Side(k, x.manifest, x.source.reader()) for k, x in pairs))
            self._diff = state(found.first_step is not None), found
        return self._diff[1]


def _with_changes(view: RunView, follower: Follower, budget: int) -> RunView:
    limit = min(_MAX_CHANGES, max(4, budget // 1000))
    changes, more = follower.downsampled.changes.chosen(follower.manifest, limit)
    return replace(view, changes=changes, more_changes=more) if follower.downsampled.lines else view


def _clock(run: DownsampledRun, limit: int) -> Band | None:
    clock = run.clock.thinned(limit)[0]
    return Band(clock.high_step, clock.high, clock.high) if len(clock.high) else None


def _header(
    follower: Follower, paths: bool, room: int, settings: dict[str, Any] | None = None
) -> RunView:
    """A run's view without its data. A comparison gives the `settings` that stand for the config
    and the recipe."""
    manifest = follower.manifest
    controls = manifest.progress.controls if follower.source.is_within_reach() else []

    def texts(values: dict[str, Any]) -> dict[str, str]:
        flat = list(flatten(values).items())[:room]
        shown = {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in flat}
        return {key: text if len(text) <= 200 else _cut(text) for key, text in shown.items()}

    provenance = dict(manifest.provenance)
    if devices := provenance.get("devices"):
        provenance["devices"] = ", ".join(f"{n} x {kind}" for kind, n in Counter(devices).items())
    return RunView(
        name=manifest.name,
        base_name=manifest.base_name,
        id=manifest.id,
        path=follower.source.folder.location if paths else "",
        source=manifest.source,
        status=manifest.status,
        step=manifest.step,
        progress=replace(manifest.progress, controls=controls),
        parent=(manifest.parent["name"], manifest.parent["step"]) if manifest.parent else None,
        config=texts(manifest.config if settings is None else settings),
        recipe=texts(manifest.recipe if settings is None else {}),
        kind=recipes.kind(manifest.recipe),
        version=f"{zlib.crc32(repr(follower.version).encode(errors='replace')):x}",
        history=f"{manifest.id} {follower.restarts}",
        provenance=texts({key: value for key, value in provenance.items() if value}),
    )


def _cut(text: str) -> str:
    """A text's beginning and its checksum, so that texts that differ still do."""
    return f"{text[:190]}… {zlib.crc32(text.encode(errors='replace')):08x}"


def _as_a_branch(view: RunView, own: Follower, followers: list[Follower]) -> RunView:
    """The view of a fork beside its parent: its curves begin where it left that."""
    parent = own.manifest.parent
    drawn = (one.manifest.id for one in followers if one.downsampled.lines)
    if not parent or parent["id"] not in drawn:
        return view
    step = parent["step"]

    def later(points: Any) -> Any:
        if points is None:
            return None
        start = max(0, np.searchsorted(points.steps, step, "right") - 1)
        return replace(points, steps=points.steps[start:], values=points.values[start:])

    series = [replace(later(x), means=later(x.means), sample=later(x.sample)) for x in view.series]
    return replace(view, series=series, changes=[x for x in view.changes if x.step >= step])


def _with_findings(view: RunView, follower: Follower, budget: int) -> RunView:
    """The view with the run's spikes, and the newest explanations that fit."""
    spikes, run = None, follower.downsampled
    for key, finder in run.spikes.items():
        steps, values = finder.spikes()
        largest = Points(steps[:_MAX_SPIKES], values[:_MAX_SPIKES])
        spikes = SpikesView(key, len(steps) + finder.left_out, largest) if len(steps) else None
    shown, more = explanations(list(run.explanations.values()), follower.manifest, budget)
    return replace(view, spikes=spikes, explanations=shown, more_explanations=more)


def explanations(notes: list[str], run: Manifest, budget: int) -> tuple[list[Summary], int]:
    """The newest of a run's explanations that fit, and how many are left out."""
    texts = notes[::-1]
    count = max(1, int(np.searchsorted(np.cumsum(list(map(len, texts))), budget)))
    shown = filter(None, map(Summary.loads, texts[:count]))
    return [ways.as_of_now(one, run) for one in shown], len(texts[count:])


def _fill(view: RunView, run: DownsampledRun, budget: int, query: Query) -> tuple[RunView, int]:
    """The view with its curves and tensors, and how many keys are left out. Tensors get a third of
    the budget, and what the curves leave."""

    def matching(keys: Any) -> list[str]:
        return [key for key in keys if query.filter.lower() in key.lower()]

    lines = matching(run.lines)
    stored = matching(key for key, history in run.histories.items() if history.count)
    if run.layers.count and matching([records.LAYERS]):
        view, budget = replace(view, layers=run.layers.view(budget // 3)), budget * 2 // 3
    found = curves.within(run, lines, budget * 2 // 3 if stored else budget)
    tensors, left = list[TensorView](), budget - found.nbytes
    for i, key in enumerate(stored):
        tensor = run.histories[key].view(key, max(0, left) // (len(stored) - i))
        left -= sum(picture.size for picture in tensor.pictures)
        if left < -budget // 4 and tensors:
            break
        tensors.append(tensor)
    view = replace(view, series=found.series, replicas=found.replicas, tensors=tensors)
    return view, len(lines) - len(found.series) + len(stored) - len(tensors)


def _tensor(follower: Follower, query: Query) -> RunView:
    """The answer to a query of a tensor, from the run itself."""
    view, key = _header(follower, False, 0), str(query.tensor)
    with follower.source.reader().pinned() as reader:
        if query.steps is not None:
            return replace(view, tensors=_tensor_between(reader, key, *query.steps))
        if query.step is None:
            return replace(view, series=_cell_curve(reader, key, query.window or ()))
        history = follower.downsampled.histories.get(key)
        as_mask = history is not None and history.are_masks
        return replace(view, tensors=_tensor_at(reader, key, query.step, query.window, as_mask))


def _tensor_between(reader: Reader, key: str, first: float, last: float) -> list[TensorView]:
    some = DownsampledRun(BUCKETS)
    some.add(filter(None, [reader.series(records.NOTE, annotations.LABELS + key)]))
    some.add(reader.tensors_in_order(records.TENSOR, key, first, last))
    return [one.view(key, 4 * LIVE_BYTES) for one in some.histories.values() if one.count]


def _cell_curve(reader: Reader, key: str, window: Window) -> list[Series]:
    index, cell = [start for start, _ in window], DownsampledRun(BUCKETS)
    at: Any = (slice(None), *index)
    cell.add(
        records.Record(records.SCALAR, key, one.steps, records.widen(one.values[at]))
        for one in reader.tensors_in_order(records.TENSOR, key)
        if one.values.ndim == len(index) + 1
        if all(0 <= i < size for i, size in zip(index, one.values.shape[1:], strict=True))
    )
    return curves.within(cell, list(cell.lines), LIVE_BYTES).series


def _tensor_at(
    reader: Reader, key: str, step: int, window: Window | None, as_mask: bool
) -> list[TensorView]:
    if (kind := reader.kinds(key).get(step)) is None:
        return []
    room = LIVE_BYTES * (_ENLARGED if kind == records.IMAGE else 1)
    picture = draw(reader.record_at(kind, key, step), room, window, as_mask=as_mask)
    caption = reader.notes(annotations.CAPTION + key).get(step, "")
    labels = annotations.labels_at(reader.notes(annotations.LABELS + key), step)
    picture = replace(picture, caption=caption, labels=annotations.read_labels(labels))
    return [TensorView(key, 1, np.array([step]), [picture])]
