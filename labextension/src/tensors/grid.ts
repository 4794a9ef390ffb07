/** A tensor's values as a table of rows and columns, over any two of its axes and the steps. No DOM. */

import type { Picture, Range } from "../snapshot";

/** What is shown. The steps count as one more axis, after the tensor's own. */
export interface Slice {
  /** Without rows, it is a bar chart. */
  rows: number | null;
  columns: number;
  /** For each axis that is not shown. */
  index: number[];
  /** For each axis that is shown: a start and a stop. */
  ranges: Map<number, Range>;
  normalised: boolean;
}

export interface Cell {
  /** Undefined if the page does not hold it. */
  value: number | undefined;
  step: number;
  /** For each of the tensor's axes, the entries that the value stands for. */
  ranges: Range[];
}

export class Grid {
  readonly rows: Range;
  readonly columns: Range;
  private readonly sums = new Map<number, number>();

  /** `pictures` are those of one shape. `detail` is a closer look at the one that is chosen. */
  constructor(
    private readonly pictures: Picture[],
    private readonly chosen: Picture,
    private readonly detail: Picture | null,
    private readonly slice: Slice,
  ) {
    this.rows = slice.rows === null ? [0, 1] : this.range(slice.rows);
    this.columns = this.range(slice.columns);
  }

  size(axis: number): number {
    return this.chosen.shape[axis] ?? this.pictures.length;
  }

  cell(row: number, column: number): Cell {
    const [picture, index] = this.locate(row, column);
    const ranges = index.map((at, axis): Range => {
      const [[start, stop], block] = [span(picture, axis), picture.blocks[axis] ?? 1];
      const first = at - ((at - start) % block);
      return at < start || at >= stop ? [at, at + 1] : [first, Math.min(stop, first + block)];
    });
    return { value: read(picture, index), step: picture.step, ranges };
  }

  /** As it is drawn: perhaps as a share of its row. */
  shown(row: number, column: number): number | undefined {
    const value = read(...this.locate(row, column));
    if (!this.slice.normalised || value === undefined) return value;
    if (!this.sums.has(row)) {
      let sum = 0;
      for (let c = 0; c < this.size(this.slice.columns); c++)
        sum += read(...this.locate(row, c)) ?? NaN;
      this.sums.set(row, sum);
    }
    const sum = this.sums.get(row)!;
    return value && (sum === 0 ? undefined : value / sum);
  }

  /** The part of the chosen step's tensor that is shown. */
  window(): Range[] {
    const { rows, columns, index } = this.slice;
    return this.chosen.shape.map((_, axis) =>
      axis === rows || axis === columns ? this.range(axis) : [index[axis]!, index[axis]! + 1],
    );
  }

  private range(axis: number): Range {
    const [start, stop] = this.slice.ranges.get(axis) ?? [0, Infinity];
    return [Math.min(start, this.size(axis) - 1), Math.min(stop, this.size(axis))];
  }

  private locate(row: number, column: number): [Picture, number[]] {
    const { rows, columns } = this.slice;
    const rank = this.chosen.shape.length;
    const index = this.slice.index.slice(0, rank);
    if (rows !== null && rows < rank) index[rows] = row;
    if (columns < rank) index[columns] = column;
    const picture =
      this.pictures[rows === rank ? row : columns === rank ? column : -1] ?? this.chosen;
    const closer = this.detail?.step === picture.step && read(this.detail, index) !== undefined;
    return [closer ? this.detail! : picture, index];
  }
}

/** Whether each value is that of one cell, and all of this window is there. */
export function holds(picture: Picture, window: Range[]): boolean {
  return window.every(([start, stop], axis) => {
    const [first, last] = span(picture, axis);
    return first <= start && stop <= last && (picture.blocks[axis] ?? 1) === 1;
  });
}

export function read(picture: Picture, index: number[]): number | undefined {
  let offset = 0;
  for (let axis = 0; axis < index.length; axis++) {
    const [start, stop] = span(picture, axis);
    const block = picture.blocks[axis] ?? 1;
    if (index[axis]! < start || index[axis]! >= stop) return undefined;
    offset =
      offset * Math.ceil((stop - start) / block) + Math.floor((index[axis]! - start) / block);
  }
  return picture.values[offset];
}

function span(picture: Picture, axis: number): Range {
  return picture.window?.[axis] ?? [0, picture.shape[axis]!];
}
