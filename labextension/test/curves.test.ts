import assert from "node:assert/strict";
import { test } from "node:test";

import { interpolate, nearest, smooth, valueRange } from "../src/curves";
import { duration, number, short } from "../src/format";
import type { Series } from "../src/snapshot";

function series(values: number[], means: number[] | null = null): Series {
  const steps = Float64Array.from(values, (_, i) => i + 1);
  return {
    steps,
    values: Float64Array.from(values),
    means: means && Float64Array.from(means),
  } as Series;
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

test("smoothing does not lag, and follows the means of a thinned series", () => {
  const ramp = smooth(series([...Array(1001).keys()]), 0.5, 1001);
  assert.ok(Math.abs(ramp.values[500]! - 500) < 1e-6);
  assert.deepEqual(Array.from(smooth(series([0, 100, 0, 100], [1, 1]), 1, 4).values), [1, 1]);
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
