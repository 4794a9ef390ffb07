"""A run's changes in each view: as marks on the charts, and as a list."""

import base64
import re

import nbtrain
from nbtrain.views.model.follower import Listener
from nbtrain.views.model.snapshot import Query
from nbtrain.views.model.view_model import ViewModel
from nbtrain.views.render import page as html
from nbtrain.views.render import text
from tests.browser import HOSTILE
from tests.jobs import counter_trainer, numbered


def changed_run():
    trainer = counter_trainer()
    for update in {"lr_scale": 0.5}, {"config": {HOSTILE: HOSTILE}}, {"lr_scale": 0.1}, {}:
        trainer.fit(numbered(100), steps=25, save_every=False)
        trainer.update(**update)
    return trainer.run


def shown(view_model, steps=None):
    view_model.update()
    (run,) = view_model.snapshot(query=Query(steps)).runs
    return [(one.step, one.name, one.value) for one in run.changes], run.more_changes


def test_a_view_follows_the_changes_and_a_restore():
    trainer = counter_trainer()
    run = trainer.fit(numbered(9), steps=2)
    view_model = ViewModel([nbtrain.Run(run.path)._source], compare=False)
    before = view_model.update()
    trainer.update(lr_scale=0.5)
    assert view_model.update() != before
    assert shown(view_model) == ([(2, "lr_scale", "0.5")], 0)  # before any step is made with it
    trainer.fit(numbered(9), steps=2, save_every=False)
    assert shown(view_model) == shown(view_model, (1, 3)) == ([(2, "lr_scale", "0.5")], 0)
    trainer.restore(2)
    assert shown(view_model) == ([], 0)


def test_of_many_changes_the_rare_one_is_kept_and_the_rest_are_counted():
    trainer = counter_trainer()
    run = trainer.fit(numbered(200), steps=1)
    trainer.update(config={"note": "x" * 10_000})
    view_model = ViewModel([], compare=False)
    view_model.followers = [listener := Listener(run._source)]
    listener.start()
    decay = nbtrain.Every(1, lambda trainer: trainer.update(lr_scale=1 / trainer.step))
    trainer.fit(numbered(200), max_steps=100, callbacks=[decay])
    listener.stop()
    for source in view_model, ViewModel([nbtrain.Run(run.path)._source], compare=False):
        (first, *rest), more = shown(source)
        assert first == (1, "config.note", "x" * 80 + "…")
        assert rest == [
            (step, "lr_scale", f"{1 / step:.6g}") for step in [*range(2, 99, 8), 99, 100]
        ]
        assert 1 + len(rest) + more == len(run.changes()) == 100
        assert f"{more} more are left out" in text.full(source.snapshot())


def test_a_page_without_scripts_has_the_marks():
    view_model = ViewModel([changed_run()._source], compare=False)
    view_model.update()
    static = html.within(view_model, 200_000, report=False).html.partition("<script")[0]
    chart = base64.b64decode(re.search('base64,([^"]+)', static)[1]).decode()
    marks = [int(x) for x in re.findall(r'"M(\d+) \d+V\d+"[^>]*dasharray', chart)]
    assert marks == [round(60 + 326 * (step - 1) / 99) for step in (25, 50, 75)]
    assert ">lr_scale<" in static and HOSTILE not in static


def test_the_dashboard_draws_each_mark_at_its_step_and_lists_it(page, show, expect):
    show(changed_run())
    expect(page.locator(".changes tbody td")).to_have_text(
        ["25", "lr_scale", "0.5", "50", f"config.{HOSTILE}", HOSTILE, "75", "lr_scale", "0.1"]
    )
    columns = page.locator("canvas").evaluate(
        """canvas => {
            const {data} = canvas.getContext("2d").getImageData(0, 30, canvas.width, 120);
            const dark = Array(canvas.width).fill(0);
            for (let i = 0; i < data.length; i += 4)
                dark[i / 4 % canvas.width] += data[i + 3] > 100 && data[i + 2] - data[i] < 20;
            return dark.flatMap((count, x) => count > 45 ? [x] : []);
        }"""
    )
    plot, canvas = (page.locator(name).bounding_box() for name in (".u-over", "canvas"))
    steps = [100 * (x + canvas["x"] - plot["x"]) / plot["width"] for x in columns]
    assert list(map(round, steps)) == [25, 50, 75]
