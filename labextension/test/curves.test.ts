import assert from "node:assert/strict";
import { test } from "node:test";

import { Axis } from "../src/charts/axis";
import { interpolate, nearest, smooth, valueRange, withoutRunaways } from "../src/charts/curves";
import { duration, exact, inCell, number, short } from "../src/format";
import { pick } from "../src/charts/pointing";
import type { Points } from "../src/snapshot";
import runaways from "./runaways.json";

function series(values: number[]): Points {
  return { steps: Float64Array.from(values, (_, i) => i + 1), values: Float64Array.from(values) };
}

test("smoothing a constant gives the constant from the first point, and leaves the raw series", () => {
  for (const amount of [0, 0.3, 1]) {
    const raw = series(Array(500).fill(7));
    for (const value of Array.from(smooth(raw, amount, 500).values)) {
      assert.ok(Math.abs(value - 7) < 1e-12);
    }
    assert.deepEqual(Array.from(raw.values), Array(500).fill(7));
  }
});

test("smoothing does not lag, and shows no jump before it came", () => {
  const ramp = smooth(series([...Array(1001).keys()]), 0.5, 1001);
  assert.ok(Math.abs(ramp.values[500]! - 500) < 1e-3);
  const diverging = series([...Array(600).keys()].map((i) => (i < 500 ? 1 + (i % 2) / 10 : 1e30)));
  for (const log of [false, true]) {
    assert.ok(Math.max(...Array.from(smooth(diverging, 1, 600, log).values).slice(0, 500)) < 1.15);
  }
});

test("an axis has ticks for any range, and a value has the digits that its zoom shows", () => {
  assert.deepEqual(new Axis([0, 3.3e38], false).ticks(), [0, 1e38, 2e38, 3e38]);
  assert.ok(new Axis([0.1, 1e300], true).ticks().length > 3);
  const close = new Axis([0.99992, 0.99994], false);
  assert.ok(close.ticks().includes(0.999925));
  assert.equal(number(0.9999253, close.digits(0.9999253)), "0.9999253");
  assert.equal(number(Math.fround(0.1), 15), "0.1000");
  assert.equal(exact(Math.fround(0.1)), "0.1");
});

test("a cell's text is never another number", () => {
  assert.deepEqual(inCell(1342), ["1342", "1.34k", "1.3k"]);
  assert.deepEqual(inCell(0.00123), [".00123", ".0012", ".001", "1e-3"]);
});

test("the pointer finds a spike, a drop and a lone dot among many points", () => {
  const heights = new Map([
    [300, 5],
    [600, 170],
  ]);
  const steps = [...Array(1000).keys()];
  const dense = {
    steps,
    x: (i: number) => i / 4,
    y: (i: number) => heights.get(i) ?? 100,
    stepAt: (x: number) => 4 * x,
  };
  const dot = { ...dense, steps: [450], x: () => 112.5, y: () => 98 };
  const at = (x: number, y: number) => pick([dense, dot], x, y);
  assert.deepEqual(
    [at(76, 60), at(149, 120), at(114, 99)],
    [
      [0, 300],
      [0, 600],
      [1, 0],
    ],
  );
});

test("the axis spans the visible finite values", () => {
  assert.deepEqual(
    valueRange([series([0, NaN, 10, Infinity, 500])], [[1, 4]], false),
    [-0.5, 10.5],
  );
  assert.ok(valueRange([series([-1, 0, 1, 100])], [[1, 4]], true)[0] > 0);
  assert.deepEqual(valueRange([series([2, 2])], [[1, 2]], false), [1, 3]);
});

test("look-ups", () => {
  assert.deepEqual(
    [0, 14, 16, 99].map((x) => nearest([1, 10, 20], x)),
    [0, 1, 2, 2],
  );
  const [xs, ys] = [Float64Array.of(10, 20), Float64Array.of(1, 3)];
  assert.deepEqual(
    [5, 15, 30].map((x) => interpolate(xs, ys, x)),
    [0.5, 2, 3],
  );
});

test("figures", () => {
  const values = [0.25, 1234.5, 1e-7, NaN, -Infinity];
  assert.deepEqual(
    values.map((x) => number(x)),
    ["0.2500", "1,235", "1.000e-7", "NaN", "-inf"],
  );
  assert.deepEqual([0, 999, 999.9, 15500, 2e9].map(short), ["0", "999", "1k", "15.5k", "2G"]);
  assert.deepEqual([1.23, 59.9, 3700].map(duration), ["1.2 s", "1 min 0 s", "1 h 1 min"]);
});

test("an axis spans the same curves as in a still picture", () => {
  for (const { name, curves, diverged, spanned } of runaways) {
    const lines = curves.map((values, i) => ({
      series: series(values),
      diverged: diverged.some((n) => n === i),
    }));
    assert.deepEqual(
      withoutRunaways(lines).map((line) => lines.indexOf(line)),
      spanned,
      name,
    );
  }
});
