/** Which recorded point a pointer means. No DOM. */

import { bisect, nearest } from "./curves";

/** A line in pixels. A value that is not finite has its mark's height. */
export interface Trace {
  steps: ArrayLike<number>;
  x(index: number): number;
  y(index: number): number;
  stepAt(x: number): number;
}

const COLUMN = 2.5;
const DOT = 7;

/**
 * A dot under the pointer; else, in the pointer's column, the point that reaches furthest towards
 * it, so that a spike or a drop of one step is easy to hit; else the point that is nearest sideways.
 */
export function pick(traces: Trace[], x: number, y: number): [line: number, index: number] | null {
  let best: { at: [number, number]; cost: number } | null = null;
  for (const [line, trace] of traces.entries()) {
    if (!trace.steps.length) continue;
    const [start, stop] = [x - COLUMN, x + COLUMN].map((at) =>
      bisect(trace.steps, trace.stepAt(at)),
    );
    let index = nearest(trace.steps, trace.stepAt(x));
    let distance = Math.abs(trace.y(index) - y);
    const dense = stop! - start! > 1;
    if (dense) {
      const column = Array.from({ length: stop! - start! }, (_, i) => start! + i);
      column.sort((a, b) => trace.y(a) - trace.y(b));
      const [top, middle, bottom] = [column[0]!, column[column.length >> 1]!, column.at(-1)!];
      index =
        y < (column.length > 2 ? trace.y(middle) : (trace.y(top) + trace.y(bottom)) / 2)
          ? top
          : bottom;
      distance = Math.max(0, trace.y(top) - y, y - trace.y(bottom));
    }
    const aside = Math.abs(trace.x(index) - x);
    const onDot = !dense && Math.hypot(aside, distance) < DOT;
    const cost = onDot
      ? Math.hypot(aside, distance) - DOT
      : distance + 1000 * Math.max(0, aside - DOT);
    if (!best || cost < best.cost) best = { at: [line, index], cost };
  }
  return best?.at ?? null;
}
