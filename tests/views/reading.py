"""Pointing at a dashboard in a browser, and comparing each number that it shows with the run's."""

import json
import re

import numpy as np

import nbtrain
from nbtrain.tracking.format import records

SHAPES = ("short", "long", "sparse", "broken")
SPIKE = 2718
CUBE = np.arange(4 * 6 * 7).reshape(4, 6, 7)
READ = """root => {
    const all = (node, selector) => [...node.querySelectorAll(selector)];
    const legend = node => all(node, "[data-key]").map(x => [x.dataset.key, x.lastChild.innerText]);
    const at = node => node.querySelector(".at").textContent;
    return {
        charts: all(root, ".charts figcaption").map(node => [at(node), legend(node)]),
        table: all(root, ".replicas tr").map(row => [...row.children].map(x => x.textContent)),
    };
}"""


def write(writer, shape, seed=0):
    """Four replicas, a spike in the loss and a drop in the accuracy, evaluations and a tensor."""
    random = np.random.default_rng(seed)
    count = {"short": 60, "long": 400_000, "sparse": 20_000, "broken": 5000}[shape]
    steps = range(1, count + 1)
    writer.report(devices=[f"cpu:{r}" for r in range(4)])
    loss, accuracy = (random.random((count, 4), np.float32) * 0.2 + x for x in (0.1, 0.75))
    loss[SPIKE % count - 1, 2], accuracy[count // 3 - 1] = 200, 0.1
    if shape == "broken":
        loss[[999, 3999], 1], loss[4499, 3] = np.nan, np.inf
    every = {"short": 23, "long": 9973, "sparse": 7, "broken": 500}[shape]
    for part in np.array_split(np.arange(count), 1 + count // 4000):
        own = steps[part[0] : part[-1] + 1]
        keys = {"loss": (own, loss[part]), "accuracy": (own, accuracy[part])}
        if shape == "sparse" and part[0]:
            del keys["accuracy"]  # it ends early
        if evaluated := own[-own.start % every :: every]:
            keys["eval/loss"] = evaluated, random.random((len(evaluated), 4)) + 0.4
        for key, (at, rows) in keys.items():
            writer.add(records.SCALAR, key, at, rows.mean(1))
            writer.add(records.REPLICAS, key, at, rows)
        writer.flush()
    for step in range(1, 6):
        writer.add(records.TENSOR, "cube", step * count // 5, (CUBE * step / 7000).astype("f4"))


def stored(shape, **options):
    with nbtrain.track(shape, display="none", **options) as run:
        write(run._source.writer, shape)
    return run


def assert_shows(text, value):
    """The text is the value, rounded to the digits that it has."""
    text = text.lstrip("▲▼! ").replace(",", "")
    if not np.isfinite(value):
        assert text == {"nan": "NaN"}.get(str(value), str(value))
        return
    digits, _, power = text.partition("e")
    unit = 10.0 ** (int(power or 0) - len(digits.partition(".")[2]))
    assert abs(float(text) - value) <= 0.5001 * unit + 1e-7 * abs(value), (text, value)


class Reader:
    def __init__(self, page, dashboard, run):
        self.page, self.dashboard, self.run = page, dashboard, run
        keys = list(run.history())
        self.values = {key: run._source.reader().series(records.SCALAR, key) for key in keys}
        self.replicas = {key: run.replicas(key) for key in keys}
        self.numbers = self.dashes = 0

    def point(self, chart, x, y):
        """At shares of a chart's width and height. Checks all, and returns the step and all."""
        area = self.dashboard.locator(".charts .u-over").nth(chart)
        area.scroll_into_view_if_needed()
        box = area.bounding_box()
        self.page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        found = self.dashboard.evaluate(READ)
        (label,) = {at for at, _ in found["charts"]}
        step = int(label.removeprefix("step ").replace(",", ""))
        assert any(text != "–" for _, text in found["charts"][chart][1])
        for key, text in (entry for _, legend in found["charts"] for entry in legend):
            self._check(text, key, step)
        (_, _, *heads), *rows = found["table"]
        for column, head in enumerate(heads, 2):
            key, _, at = head.partition("\n")
            assert at == label
            for row in rows:
                self._check(row[column], key, step, None if row[0] == "all" else int(row[0]))
        return step, found

    def sweep(self, count, seed=0):
        for chart, x, y in np.random.default_rng(seed).uniform(0.01, 0.99, (count, 3)):
            _, found = self.point(int(2 * chart), x, y)
            own = [key for key, text in found["charts"][int(2 * chart)][1] if text != "–"]
            heads = [head.partition("\n")[0] for head in found["table"][0]]
            assert any(found["table"][-1][heads.index(key)] != "–" for key in own)
        assert self.numbers > 6 * count

    def tensor(self, key, count, seed=0):
        card = self.dashboard.locator(".tensor", has_text=key)
        card.scroll_into_view_if_needed()
        seen = set()
        for slide, x, y in np.random.default_rng(seed).random((count, 3)):
            slider = card.get_by_label(f"Step of {key}")
            slider.fill(str(round(slide * int(slider.get_attribute("max")))))
            step, index, text = point_at_cell(self.page, card, x, y)
            assert_shows(text, self.run.tensor(key, step)[index])
            seen.add((step, index))
        assert len(seen) > count // 2

    def _check(self, text, key, step, replica=None):
        series = self.values[key]
        if text == "–":
            self.dashes += step in series.steps
            return
        (value,) = series.values[series.steps == step]
        assert_shows(text, value if replica is None else self.replicas[key].loc[step, replica])
        self.numbers += 1


def cell_position(card, x, y):
    frame = card.locator(".cells")
    frame.scroll_into_view_if_needed()
    outer, box = frame.bounding_box(), json.loads(frame.get_attribute("data-box"))
    return outer["x"] + box["left"] + x * box["width"], outer["y"] + box["top"] + y * box["height"]


def point_at_cell(page, card, x, y):
    """The step, the index and the value's text."""
    page.mouse.move(*cell_position(card, x, y))
    step, index, text = re.match(
        r"step ([\d,]+): \[(.*)\] = (\S+)", card.locator(".readout").inner_text()
    ).groups()
    return int(step.replace(",", "")), tuple(int(x.split()[0]) for x in index.split(", ")), text
