"""Each training row's losses, and the gallery of any data's rows, against plain loops."""

import html
import io
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.engine.row_losses import RowLosses, Totals, Visits
from nbtrain.explain import gallery
from nbtrain.tracking.format.examples import Unlearned
from nbtrain.views.model import table_pictures
from nbtrain.views.model.view_model import ViewModel
from tests import jobs

ROWS = jobs.rows(44)
LINE = jobs.line_data()
PICTURES = np.random.default_rng(0).random((64, 6, 6), np.float32)
NAMES = np.array([f"<b>{i}</b>" for i in range(64)])


def line(**options):
    return jobs.line_trainer(**{"name": "job", "resume": True, "watch": "examples"} | options)


@pytest.mark.parametrize(
    ("devices", "accumulate", "options"), [(1, 1, {"drop_remainder": True}), (8, 2, {})]
)
@pytest.mark.first_case
def test_the_values_equal_a_plain_loops_across_a_resume(devices, accumulate, options):
    data = nbtrain.Arrays(ROWS | {"id": np.arange(44)}, 20, shuffle=True, **options)
    batches = [batch for i in range(3) for batch in data._batches(i, 0)]
    losses = jobs.plain_loop(jobs.Net(), jobs.sgd(), jobs.classify, batches)
    visits = pd.Series(np.concatenate(losses), np.concatenate([x["id"] for x in batches]))
    wanted = visits.groupby(level=0).agg(["mean", "last", "count"]).reindex(range(44))
    for budget in {"steps": 4}, {"epochs": 3}:
        trainer = jobs.net_trainer(devices, accumulate=accumulate, watch="examples", resume=True)
        run = trainer.fit(data, **budget)
    found = nbtrain.Run(run.path).examples()
    assert list(found) == ["loss", "last", "visits"] and found.index.name == "row"
    np.testing.assert_allclose(found.sort_index(), wanted.fillna({"count": 0}), rtol=1e-4)
    assert found["loss"].dropna().is_monotonic_decreasing and run.tensors().empty


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(0, 9))
def test_a_curve_has_true_values_in_bounded_room(passes, seed):
    random = np.random.default_rng(seed)
    losses, own = random.random((passes, 5), np.float32), RowLosses("", Totals.empty(5))
    for i, values in enumerate(losses):
        order = random.permutation(5)
        own = own.after([Visits(i + 1, i + 1, order, values[order])])
        own = RowLosses.of(own.arrays()) if random.random() < 0.2 else own
    kept = losses[:: own.totals.stride]
    assert own.totals.curve.shape == (16, 5) and len(kept) > min(8, passes - 1)
    np.testing.assert_array_equal(own.totals.curve[: len(kept)], kept)
    found = Unlearned.loads(Unlearned.of(own.arrays()).dumps())
    for row, (at, curve) in zip(found.rows, found.curves, strict=True):
        assert curve == losses[np.array(at) - 1, row].tolist() and min(curve) > losses[-1].mean()


def test_they_follow_the_run_back_and_into_a_fork():
    (trainer := line()).fit(LINE, epochs=3, save_every=8, keep=None)
    whole, run = trainer.run.examples(), nbtrain.Run(trainer.run.path)
    twin = line(name="twin").fit(LINE, steps=12).examples()
    assert nbtrain.Run(trainer.fork(12).run.path).examples().equals(twin)
    trainer.restore(8)
    assert set(run.examples()["visits"]) == {1}
    trainer.restore(24)
    assert run.examples().equals(whole)
    trainer.restore(8)
    trainer.fit(
        LINE, steps=4, callbacks=nbtrain.Every(12, lambda x: {"n": x.run.examples().visits.sum()})
    )
    assert run.examples().equals(twin) and run.summary["n"] == 96
    assert len(list(run.path.glob("*.npz"))) == 1
    run.delete()
    assert not run.path.exists()


def test_a_record_in_part_says_so_and_a_backfill_completes_it(capsys):
    run = line(watch=()).fit(LINE, epochs=1)
    with pytest.raises(ValueError, match=r'trainer\.backfill\(data, watch="examples"\)'):
        run.examples()
    (trainer := line()).fit(LINE, epochs=2)
    assert set(run.examples()["visits"]) == {1}
    assert "from 8 of the run's 16 steps, between 9 and 16" in capsys.readouterr().out
    trainer.backfill(watch="examples")
    line().fit(LINE, epochs=3)
    assert run.examples().equals(line(name="twin").fit(LINE, epochs=3).examples())
    line().fit(jobs.line_data(-jobs.X), steps=1)
    assert "starts anew" in capsys.readouterr().out and run.examples()["visits"].sum() == 8
    (run.path / "nbtrain-examples.npz").write_bytes(b"PK")
    with pytest.raises(ValueError, match="has no losses"):
        run.examples()


def test_they_reach_a_store():
    run = line(dir="memory://examples/runs").fit(LINE, epochs=1, save_every=False)
    assert len(nbtrain.Run(run.path).examples()) == 64
    run.delete()


def test_weights_and_nan():
    def loss_fn(params, batch):
        return nbtrain.Weighted(batch["x"] + 0 * params["w"], batch["weight"])

    x, weight = jobs.X.copy(), np.tile(np.float32([1, 3, 0, 0]), (64, 1))
    x[:, 3], x[20, 0], weight[7] = np.nan, np.nan, 0
    data = jobs.line_data(x, weight=weight)
    run = (trainer := line(loss_fn=loss_fn)).fit(data, epochs=1, skip="non-finite")
    for found in run.examples(), trainer.examples(data):
        assert (found.index[0], found.index[-1]) == (20, 7)
        wanted = np.where(np.arange(64) == 7, np.nan, x[:, :2] @ [0.25, 0.75])
        np.testing.assert_allclose(found["loss"].sort_index(), wanted, 1e-5, 1e-6)


def test_what_cannot_be_watched_is_refused_before_a_run_is_made():
    with pytest.raises(TypeError, match="needs nbtrain.Arrays"):
        line().fit(list(LINE), steps=1)
    with pytest.raises(ValueError, match=r"Leave its last \.mean\(\) out"):
        line(loss_fn=lambda *given: jobs.squared_error(*given).mean()).fit(LINE, steps=1)
    assert not nbtrain.runs()


def test_a_dashboard_has_the_rows_themselves_only_where_the_kernel_has_them():
    def card(run, **options):
        (view := ViewModel([run._source], compare=False, **options)).update()
        return table_pictures.rows(view.snapshot().runs[0].tensors[0].pictures[0])

    x = jobs.X.copy()
    x[42] *= -3
    run = line().fit(jobs.line_data(x, image=PICTURES, name=NAMES), epochs=20)
    head, first, *_ = card(run)
    assert head == ["row", "image", "name", "y", "mean loss", "last", "loss over the passes"]
    assert first[0] == 42 and first[2] == "<b>42</b>" and "pass 20: " in first[-1]["title"]
    assert first[4:6] == pytest.approx(list(run.examples().iloc[0, :2]))
    assert card(nbtrain.Run(run.path))[0] == card(run, code=False)[0] == [head[0], *head[4:]]
    assert "42&lt;/b" not in run.report("run.html").read_text()


def scored(params, batch):
    guess = (batch["x"] @ params["w"] > 0).astype(jnp.int32)
    return jobs.squared_error(params, batch), {"guess": guess, "size": params["w"].sum()}


@pytest.mark.parametrize("kind", ["arrays", "loader", "averaged", "metrics alone"])
def test_the_gallery_has_each_rows_values_the_worst_first(kind):
    columns = {"x": jobs.X, "y": jobs.X.sum(1), "image": PICTURES, "name": NAMES}
    data = nbtrain.Arrays(columns, 24, shuffle=True, drop_remainder=True)
    scoring = {
        "averaged": lambda *given: (
            scored(*given)[0].mean(),
            {"guess": scored(*given)[1]["guess"]},
        ),
        "metrics alone": lambda *given: {},
    }
    trainer = nbtrain.Trainer(
        {"w": jnp.ones(4) / 2}, optax.sgd(0.01), scored, watch="examples", eval_fn=scoring.get(kind)
    )
    run = trainer.fit(data, epochs=2)
    found = trainer.examples(
        (lambda: iter(nbtrain.Arrays(columns, 24))) if kind == "loader" else data
    )
    mean = ["mean_loss"] * (kind != "loader")
    assert list(found) == ["image", "loss", *mean, "guess", "name", "y"]
    losses, metrics = scored(trainer.model, columns)
    assert list(found.index) == list(np.argsort(-losses))
    rows = found.sort_index()
    np.testing.assert_allclose(rows["loss"], losses, 1e-4, 1e-7)
    np.testing.assert_array_equal(rows["guess"].to_numpy(), metrics["guess"], strict=True)
    np.testing.assert_array_equal([x.array for x in rows["image"]], PICTURES)
    assert list(rows["name"]) == list(NAMES)
    if mean:
        np.testing.assert_array_equal(rows["mean_loss"], run.examples()["loss"].sort_index())


def test_a_loss_that_is_not_one_of_rows_is_told():
    with pytest.warns(UserWarning, match="for each row alone"):
        line(loss_fn=lambda params, batch: batch["y"].var()).examples(LINE)
    with pytest.raises(ValueError, match="Keep the rows as its first axis"):
        line(loss_fn=lambda params, batch: batch["x"].ravel()).examples(LINE)


def test_a_gallery_keeps_its_pictures_when_sliced_and_logged():
    trainer = line(loss_fn=scored)
    found = trainer.examples(jobs.line_data(image=PICTURES, name=NAMES))
    some = found[found["y"] > 0].sort_values("y").head(3).reset_index()
    page, row = some._repr_html_(), some["row"][0]
    assert page.count("<img") == 3 and table_pictures.thumbnail(PICTURES[row]) in page
    assert "<b>" not in page and html.escape(NAMES[row]) in page
    assert "<Image 6 × 6>" in repr(some) and not nbtrain.runs()
    trainer.run.log({"worst": some, "rows": [[nbtrain.Image(PICTURES[0], range=(-1, 1)), 0.5]]})
    stored = trainer.run.tensor("worst")
    np.testing.assert_array_equal(stored["image"][0].array, PICTURES[row], strict=True)
    assert stored.drop(columns="image").equals(pd.DataFrame(some).drop(columns="image"))
    assert trainer.run.tensor("rows")[0][0].range == (-1, 1)
    assert table_pictures.thumbnail(PICTURES[row]) in trainer.run.report("run.html").read_text()


def test_of_a_loader_only_the_worst_pictures_are_held(monkeypatch):
    def reusing():
        batch = {"x": np.zeros((8, 4), np.float32), "y": np.zeros(8, np.float32)}
        batch["image"] = np.zeros((8, 6, 6), np.float32)
        for i in range(0, 64, 8):
            batch["y"][:], batch["image"][:] = jobs.X[i : i + 8, 0], PICTURES[i : i + 8]
            yield batch

    monkeypatch.setattr(gallery, "_PICTURE_BYTES", 5 * PICTURES[0].nbytes)
    found = line().examples(reusing())
    assert found["image"].notna().tolist() == [True] * 5 + [False] * 59
    np.testing.assert_array_equal([x.array for x in found["image"][:5]], PICTURES[found.index[:5]])
    np.testing.assert_array_equal(found["y"], jobs.X[found.index, 0])


def test_a_range_fixes_an_images_scale_and_a_batch_has_captions():
    import base64

    import PIL.Image

    grey = np.zeros((2, 4, 4, 1), np.float32)
    with nbtrain.track("job") as run:
        run.log({"x": nbtrain.Image(grey, caption=["cat", "dog"], range=(-1, 1))})
        run.log({"x": nbtrain.Image(grey)})
        run.log({"x": nbtrain.Image(jnp.asarray(grey) + 9, range=[0, 2])})
    shutil.copytree(run.path, "copy")
    (view := ViewModel([nbtrain.Run("copy")._source], compare=False)).update()
    shown = view.snapshot().runs[0].tensors[0].pictures
    files = (io.BytesIO(base64.b64decode(one.text.partition(",")[2])) for one in shown)
    assert [np.asarray(PIL.Image.open(file))[0, 0] for file in files] == [128, 0, 255]
    assert shown[0].caption == "cat | dog" and (run.tensor("x", 1) == grey).all()
    for options, message in [
        ({"range": (1, 1)}, "a low and a high"),
        ({"caption": ["a"]}, "2 pic"),
    ]:
        with pytest.raises(ValueError, match=message):
            nbtrain.Image(grey, **options)


@pytest.mark.slow
def test_the_worst_rows_are_those_with_changed_labels(fashion_mnist):
    from benchmarks.workloads import loss_fn, mlp

    random, train = np.random.default_rng(0), fashion_mnist[0]
    rows = {
        "image": train["image"][:20_000].reshape(-1, 784),
        "label": train["label"][:20_000].copy(),
    }
    changed = random.choice(20_000, 1000, replace=False)
    rows["label"][changed] = (rows["label"][changed] + random.integers(1, 10, 1000)) % 10
    data = nbtrain.Arrays(rows | {"id": np.arange(20_000)}, 128, shuffle=True)
    batches = [batch for i in range(10) for batch in data._batches(i, 0)]
    model, losses, forward = mlp(784, 128), [], nnx.jit(loss_fn)

    def look_ahead(trainer):
        """At the run's own weights: two programs drift apart over so many steps of ReLUs."""
        losses.extend(forward(model, x)[0] for x in batches[trainer.step : trainer.step + 1])

    options = {"watch": "examples", "mesh": jobs.mesh(1)}
    look_ahead(trainer := nbtrain.Trainer(model, optax.adam(1e-3), loss_fn, **options))
    found = trainer.fit(data, epochs=10, callbacks=[nbtrain.Every(1, look_ahead)]).examples()
    assert found.index[:1000].isin(changed).mean() >= 0.8
    visits = pd.Series(np.concatenate(losses), np.concatenate([x["id"] for x in batches]))
    wanted = visits.groupby(level=0).agg(["mean", "last", "count"])
    np.testing.assert_allclose(found.sort_index(), wanted, 1e-4, 1e-5)
