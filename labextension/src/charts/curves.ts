/** The arithmetic behind the charts. No DOM. */

import type { Numbers, Points, Range } from "../snapshot";

/** A curve has run away if it leaves the median curve by this many times that one's size. */
const RUNAWAY = 10;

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

export function valueAt({ steps, values }: Points, step: number): number | undefined {
  const i = bisect(steps, step);
  return steps[i] === step ? values[i] : undefined;
}

export function finite({ steps, values }: Points, positive = false): Points {
  const kept: number[] = [];
  for (let i = 0; i < steps.length; i++) {
    if (Number.isFinite(values[i]) && !(positive && values[i]! <= 0)) kept.push(i);
  }
  if (kept.length === steps.length) return { steps, values };
  return { steps: kept.map((i) => steps[i]!), values: kept.map((i) => values[i]!) };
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
 * A moving average that is true from the first point. It runs both ways, so it does not lag. But
 * what lies ahead counts only as far as it is like the recent past, so no jump shows before it
 * came. `amount`, from 0 to 1, sets its reach as a share of the `visible` points.
 */
export function smooth(points: Points, amount: number, visible: number, log = false): Points {
  const { steps, values } = finite(points, log);
  const raw = Float64Array.from(values, (value) => (log ? Math.log(value) : value));
  const reach = amount ** 2 * Math.max(5, visible / 25);
  const decay = reach / (1 + reach);
  const [sums, weights, lows, highs] = [raw.slice(), raw.slice(), raw.slice(), raw.slice()];
  let [sum, weight, low, high] = [0, 0, raw[0]!, raw[0]!];
  raw.forEach((value, i) => {
    [sums[i], weights[i]] = [(sum = sum * decay + value), (weight = weight * decay + 1)];
    low = Math.min(value, low * decay + value * (1 - decay));
    high = Math.max(value, high * decay + value * (1 - decay));
    [lows[i], highs[i]] = [2 * low - high, 2 * high - low];
  });
  let mean = (weight = 0);
  for (let i = raw.length - 1; i >= 0; i--) {
    mean = (mean * weight * decay + raw[i]!) / (weight = weight * decay + 1);
    mean = Math.max(lows[i]!, Math.min(highs[i]!, mean));
    sums[i] = (sums[i]! + mean * weight) / (weights[i]! + weight);
  }
  return { steps, values: log ? sums.map(Math.exp) : sums };
}

/** The lowest and the highest finite value that shows. If none does, the first is the larger. */
function extent(lines: Points[], ranges: Range[], log: boolean): Range {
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
  return [low, high];
}

/** The range of the finite values that show, with a margin. */
export function valueRange(lines: Points[], ranges: Range[], log: boolean): Range {
  let [low, high] = extent(lines, ranges, log);
  if (low > high) return log ? [0.1, 10] : [0, 1];
  if (log) {
    const factor = high / low < 1 + 1e-9 ? 2 : high ** 0.05 / low ** 0.05;
    return [Math.max(low / factor, 1e-300), Math.min(high * factor, 1e300)];
  }
  [low, high] = [Math.max(low, -1e300), Math.min(high, 1e300)];
  const flat = high - low <= Math.abs(high) * 1e-9;
  const margin = flat ? Math.abs(high) / 2 || 1 : (high - low) * 0.05;
  return [low - margin, high + margin];
}

/**
 * The lines that an axis should span: not those that have diverged, or left the others far behind.
 * Python has the same rule for still pictures. test/runaways.json holds both to the same answers.
 */
export function withoutRunaways<T extends { series: Points; diverged?: boolean }>(all: T[]): T[] {
  const drawn = all
    .map((line) => ({ line, ends: extent([line.series], [[-Infinity, Infinity]], false) }))
    .filter(({ ends }) => ends[0] <= ends[1]);
  const sound = drawn.filter(({ line }) => !line.diverged);
  const lines = sound.length ? sound : drawn;
  if (lines.length < 3) return lines.map(({ line }) => line);
  const middle = (side: 0 | 1) =>
    lines.map((one) => one.ends[side]).sort((a, b) => a - b)[(lines.length - 1) >> 1]!;
  const [low, high] = [middle(0), middle(1)];
  const reach = RUNAWAY * Math.max(high - low, Math.abs(high));
  const kept = lines.filter(({ ends }) => ends[0] >= low - reach && ends[1] <= high + reach);
  return kept.map(({ line }) => line);
}
