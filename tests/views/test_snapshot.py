import json
import os
import pty

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.tracking.format import records
from nbtrain.views.model import curves, wire
from nbtrain.views.model.downsampled import DownsampledRun
from nbtrain.views.model.snapshot import Query
from nbtrain.views.model.thinning import EveryNth, Line
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import page, svg, tables, text
from tests.support import ROOT, script
from tests.views.runs import SPIKES, spiky, synthetic


def snapshot_of(run, *arguments, **options):
    compare = isinstance(run, list)
    view_model = ViewModel([one._source for one in (run if compare else [run])], compare=compare)
    view_model.update()
    return view_model.snapshot(*arguments, **options)


@given(
    st.lists(st.floats(width=32), min_size=1, max_size=300), st.integers(1, 50), st.integers(4, 40)
)
def test_thinning_keeps_extremes_however_the_values_arrive(values, piece, limit):
    values, steps = np.array(values), 3 * np.arange(len(values))
    whole, pieces = Line(limit), Line(limit)
    whole.add(steps, values, values)
    for i in range(0, len(values), piece):
        pieces.add(steps[i : i + piece], values[i : i + piece], values[i : i + piece])
    np.testing.assert_equal(pieces.buckets[:4], whole.buckets[:4])
    finite, buckets = values[np.isfinite(values)], pieces.buckets
    assert len(buckets.low) <= limit and buckets.size.sum() == len(finite)
    assert (values[buckets.high_step // 3] == buckets.high).all()
    assert buckets.high.max(initial=-np.inf) == finite.max(initial=-np.inf)
    assert set(pieces.marks[:, 1]) == set(np.sign(np.nan_to_num(values[~np.isfinite(values)])))


def test_twenty_spikes_in_a_million_steps():
    run = spiky()
    view_model = ViewModel([run._source], compare=False)
    view_model.update()
    saved = page.within(view_model, page.MAX_OUTPUT_BYTES, report=False)[1]
    for snapshot in (view_model.snapshot(), saved):
        (series,) = snapshot.runs[0].series
        assert series.steps[series.values > 5].tolist() == SPIKES.tolist()
    (zoomed,) = view_model.snapshot(query=Query((SPIKES[3] - 50, SPIKES[3] + 50))).runs[0].series
    assert zoomed.means is None and (np.diff(zoomed.steps) == 1).all() and len(zoomed.steps) > 100


def test_a_frame_does_not_grow_with_the_run():
    sizes = [len(wire.encode(snapshot_of(synthetic(steps=n)))) for n in (10_000, 1_000_000)]
    assert sizes[1] < 1.1 * sizes[0] and max(sizes) < 170_000


@pytest.mark.parametrize("shape", [{"replicas": 256}, {"metrics": 600, "replicas": 2}, {}])
@pytest.mark.first_case
def test_a_saved_output_stays_under_500_kb(shape):
    run = synthetic(steps=3000, **shape)
    with nbtrain.track(run.name, resume=True) as run:
        noise = np.random.default_rng(0).random((512, 512, 3))
        run.log({f"image {i}": nbtrain.Image(noise) for i in range(6)} | {"text": "é" * 10**5})
    view_model = ViewModel([run._source], compare=False)
    view_model.update()
    assert len(json.dumps(page.lasting(view_model))) < 500_000


def test_only_a_replica_that_stays_away_stands_out():
    for replicas in (8, 256):
        healthy, odd = (snapshot_of(synthetic(replicas=replicas, odd=r)).runs[0] for r in (None, 5))
        assert [column.strays for column in healthy.replicas] == [[], []]
        assert [(s.replica, s.reason) for s in odd.replicas[0].strays] == [(5, "high")]
    assert any(row[0] == "5" and row[2].startswith("▲") for row in tables.replicas(odd).rows)


def test_the_row_of_a_spike_survives_thinning():
    run = synthetic(steps=100_000, spike=(77_777, 3))
    column = snapshot_of(run).runs[0].replicas[0]
    (row,) = column.values[column.steps == 77_777]
    assert row.argmax() == 3
    assert column.overall[column.steps == 77_777] == run.history()["loss"][77_777]


def test_a_follower_drops_abandoned_and_replaced_steps():
    with nbtrain.track("a") as run:
        view_model = ViewModel([nbtrain.Run(run.path)._source], compare=False)
        for step, value in ((1, 1), (2, 2), (3, 3), (2, 20)):
            run.log({"x": value}, step=step)
            view_model.update()
    assert view_model.snapshot().runs[0].series[0].values.tolist() == [1, 20, 3]
    with nbtrain.track("a", resume=True) as run:
        run.rewind(1)
        run.log({"x": 7})
    view_model.update()
    assert view_model.snapshot().runs[0].series[0].values.tolist() == [1, 7]


@settings(max_examples=25)
@given(
    st.integers(0, 2**31), st.integers(1, 30_000), st.integers(1, 6), st.sampled_from([1, 8, 64])
)
def test_every_point_of_a_snapshot_is_a_recorded_one(seed, steps, keys, replicas):
    random, run, stored = np.random.default_rng(seed), DownsampledRun(64), {}
    at = np.arange(1, steps + 1)
    for key in map(str, range(keys)):
        rows = random.random((steps, replicas), np.float32)
        rows[random.integers(steps), 0] = 1e4
        rows[random.integers(steps), -1] = random.choice([np.nan, np.inf, 0.5])
        stored[key] = rows.mean(1), rows
    for part in np.array_split(np.arange(steps), min(steps, 7)):
        run.add(
            records.Record(kind, key, at[part], values[part])
            for key, pair in stored.items()
            for kind, values in zip((records.SCALAR, records.REPLICAS), pair, strict=True)
        )
    found = curves.within(run, list(stored), 60_000)
    for series, column in zip(found.series, found.replicas, strict=True):
        values, rows = stored[series.key]
        np.testing.assert_equal(series.values, values[series.steps - 1])
        np.testing.assert_equal(column.values, rows[column.steps - 1])
        np.testing.assert_equal(column.overall, values[column.steps - 1])
        assert np.nan_to_num(values, posinf=0).argmax() + 1 in series.steps


def test_at_a_spike_every_metric_and_replica_is_kept_and_a_chart_shares_its_steps():
    run = synthetic(steps=100_000, metrics=7, spike=(77_777, 3))
    view = snapshot_of(run).runs[0]
    assert all(77_777 in one.steps for one in (*view.series, *view.replicas))
    view = snapshot_of(synthetic(steps=100_000)).runs[0]
    assert len({one.steps.tobytes() for one in (*view.series, *view.replicas)}) == 1


def test_a_run_that_fits_is_saved_whole():
    view_model = ViewModel([synthetic(steps=5000, metrics=1)._source], compare=False)
    view_model.update()
    (run,) = page.within(view_model, page.MAX_OUTPUT_BYTES, report=False).snapshot.runs
    assert len(run.series[0].steps) == len(run.replicas[0].steps) == 5000


def test_an_evaluations_replicas_do_not_stray():
    rows = np.ones((30, 8), np.float32) + 5 * (np.arange(8) == 6)
    with nbtrain.track() as run:
        for key in "loss", "eval/loss":
            run._source.writer.add(records.SCALAR, key, range(1, 31), rows.mean(1))
            run._source.writer.add(records.REPLICAS, key, range(1, 31), rows)
    assert [len(column.strays) for column in snapshot_of(run).runs[0].replicas] == [1, 0]


def test_scalar_metrics_say_how_to_get_replicas():
    run = synthetic(kinds=[records.SCALAR])
    assert "one value per example" in text.full(snapshot_of(run))


def test_a_terminal_gets_a_bar_and_a_final_table():
    code = """
        import time, nbtrain
        with nbtrain.track("job", display="auto") as run:
            for step in range(4):
                run.log({"loss": 0.5})
                time.sleep(0.3)
    """
    reading, writing = pty.openpty()
    with script(code, stdout=writing, env={"NBTRAIN_DISPLAY": "auto", "TERM": "xterm"}) as child:
        assert child.wait(60) == 0
    shown = os.read(reading, 10**6).decode()
    assert "━" in shown and "job: finished | step 4" in shown


@pytest.mark.slow
def test_a_large_comparison_keeps_the_config_that_differs_and_its_size():
    for lr in range(150):
        with nbtrain.track(config={f"key {i}": i for i in range(100)} | {"lr": lr}) as run:
            run.log({"loss": 1 / (lr + 1)})
    view_model = ViewModel(nbtrain.runs()._sources(), compare=True)
    view_model.update()
    head = tables.comparison(view_model.snapshot()).head
    assert head == ["run", "status", "lr", "step", "best loss", "loss"]
    assert len(json.dumps(page.lasting(view_model))) < 500_000


def test_odd_keys_steps_and_values_all_show():
    with nbtrain.track(display="summary") as run:
        for step in (5, 5, 2):
            run.log(
                {"loss": 1, "train/loss": 2, "tiny": 1e-323, "bars": np.full(2, step)}, step=step
            )
            run.history()
    view = snapshot_of(run).runs[0]
    assert tables.latest(view).rows[:2] == [["loss", "1"], ["train/loss", "2"]]
    assert view.tensors[0].steps.tolist() == [2, 5]
    assert run.report("odd.html").exists()


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.integers(2, 24))
def test_every_nth_item_and_the_newest_stay_however_they_arrive(pieces, limit):
    kept = EveryNth()
    for size in pieces:
        kept.add(size, range(kept.count, kept.count + size).__getitem__, limit)
    count, stride = sum(pieces), 1
    while len(range(0, count, stride)) > limit:
        stride *= 2
    assert list(kept) == sorted({*range(0, count, stride), count - 1})


def test_a_still_picture_spans_the_same_curves_as_the_dashboard():
    for case in json.loads((ROOT / "labextension/test/runaways.json").read_text()):
        lines = [
            svg.Curve(i, np.arange(len(x)), np.array(x, float), diverged=i in case["diverged"])
            for i, x in enumerate(case["curves"])
        ]
        expected = [value for i in case["spanned"] for value in case["curves"][i]]
        assert svg._span(lines).tolist() == expected, case["name"]
