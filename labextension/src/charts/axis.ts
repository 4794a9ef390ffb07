/** A value axis. uPlot's own has no ticks for very large or very close values. No DOM. */

import type { Range } from "../snapshot";

export class Axis {
  private readonly ends: Range;

  constructor(
    readonly range: Range,
    readonly log: boolean,
  ) {
    this.ends = (log ? range.map(Math.log10) : range) as Range;
  }

  /** From 0 at the bottom to 1 at the top. */
  place(value: number): number {
    const [low, high] = this.ends;
    return this.log && value <= 0
      ? -10
      : ((this.log ? Math.log10(value) : value) - low) / (high - low);
  }

  ticks(count = 5): number[] {
    const [low, high] = this.range;
    const decades = this.ends[1] - this.ends[0];
    if (!this.log || decades < 0.7) return roundTicks(low, high, count);
    const ticks: number[] = [];
    const stride = Math.ceil(decades / (count + 1));
    for (
      let power = Math.floor(this.ends[0] / stride) * stride;
      power <= this.ends[1];
      power += stride
    ) {
      ticks.push(...(decades > 2 ? [1] : [1, 2, 5]).map((factor) => Number(`${factor}e${power}`)));
    }
    return ticks.filter((value) => value >= low && value <= high);
  }

  /** The digits that tell a value from one that lies a pixel away. */
  digits(value: number): number {
    const [low, high] = this.range;
    const span = this.log ? Math.min(high - low, Math.abs(value) * 3) : high - low;
    return Math.max(4, 3 + Math.ceil(Math.log10(Math.abs(value) / span)) || 0);
  }
}

export function roundTicks(low: number, high: number, count: number): number[] {
  const power = Math.floor(Math.log10((high - low) / count));
  const factor = [1, 2, 5, 10].find((m) => (high - low) / (m * 10 ** power) <= count + 0.5) ?? 10;
  const first = Math.ceil(low / (factor * 10 ** power));
  const all = Array.from({ length: count + 2 }, (_, i) =>
    Number(`${(first + i) * factor}e${power}`),
  );
  return all.filter((value) => value <= high);
}
