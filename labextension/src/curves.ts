/** The arithmetic behind the charts. No DOM. */

import type { Numbers, Range, Series } from "./snapshot";

export interface Points {
  steps: ArrayLike<number>;
  values: ArrayLike<number>;
}

/** The first index whose value is not below `target`. */
export function bisect(sorted: ArrayLike<number>, target: number): number {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle]! < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function nearest(sorted: ArrayLike<number>, target: number): number {
  const i = Math.min(bisect(sorted, target), sorted.length - 1);
  return i > 0 && target - sorted[i - 1]! <= sorted[i]! - target ? i - 1 : i;
}

/** The indices within a range, and one more on each side, so that a line reaches the edges. */
export function within(steps: ArrayLike<number>, [first, last]: Range): Range {
  return [Math.max(0, bisect(steps, first) - 1), Math.min(steps.length, bisect(steps, last) + 1)];
}

/** Linear between the known points, and from the origin before the first. */
export function interpolate(xs: Numbers, ys: Numbers, x: number): number {
  const i = bisect(xs, x);
  if (i === xs.length) return ys[i - 1] ?? 0;
  const [x0, y0] = i ? [xs[i - 1]!, ys[i - 1]!] : [0, 0];
  return xs[i] === x0 ? ys[i]! : y0 + ((ys[i]! - y0) * (x - x0)) / (xs[i]! - x0);
}

/**
 * A moving average that is true from the first point. It runs both ways, so it does not lag.
 * `amount`, from 0 to 1, sets its reach as a share of the `visible` points.
 */
export function smooth(series: Series, amount: number, visible: number): Points {
  const { means } = series;
  const raw = means ?? series.values;
  const steps = means
    ? Float64Array.from(means, (_, i) => (series.steps[2 * i]! + series.steps[2 * i + 1]!) / 2)
    : series.steps;
  const reach = amount ** 2 * Math.max(5, (means ? visible / 2 : visible) / 25);
  const decay = reach / (1 + reach);
  const [sums, weights] = [new Float64Array(raw.length), new Float64Array(raw.length)];
  for (const backwards of [false, true]) {
    let [sum, weight] = [0, 0];
    for (let k = 0; k < raw.length; k++) {
      const i = backwards ? raw.length - 1 - k : k;
      sums[i]! += sum = sum * decay + raw[i]!;
      weights[i]! += weight = weight * decay + 1;
    }
  }
  return { steps, values: sums.map((sum, i) => sum / weights[i]!) };
}

/** The range of the finite values that show, with a margin. */
export function valueRange(lines: Points[], ranges: Range[], log: boolean): Range {
  let [low, high] = [Infinity, -Infinity];
  lines.forEach(({ steps, values }, n) => {
    const [first, last] = ranges[n]!;
    const inside: Range = [bisect(steps, first), bisect(steps, last + 1e-6)];
    const [start, stop] = inside[1] - inside[0] > 1 ? inside : within(steps, [first, last]);
    for (let i = start; i < stop; i++) {
      const value = values[i]!;
      if (Number.isFinite(value) && (!log || value > 0)) {
        [low, high] = [Math.min(low, value), Math.max(high, value)];
      }
    }
  });
  if (low > high) return log ? [0.1, 10] : [0, 1];
  if (log) {
    const factor = Math.max((high / low) ** 0.05, high / low < 1.001 ? 2 : 1);
    return [Math.max(low / factor, 1e-300), Math.min(high * factor, 1e300)];
  }
  [low, high] = [Math.max(low, -1e300), Math.min(high, 1e300)];
  const flat = high - low <= Math.abs(high) * 1e-9;
  const margin = flat ? Math.abs(high) / 2 || 1 : (high - low) * 0.05;
  return [low - margin, high + margin];
}
