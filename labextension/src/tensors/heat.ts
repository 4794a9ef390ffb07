/** Draws a grid as a heat map or as bars, and tells which cell lies at a point. */

import { inCell } from "../format";
import type { Grid } from "./grid";
import { ALARM, style } from "../palette";
import type { Range } from "../snapshot";
import { type Box, type Surface, scaleOf, strength } from "./surface";

export interface Edge {
  title: string;
  name(index: number): string;
}

export type Place = [row: number, column: number];

const BAR = 64; // the room for the colour bar and its values
const MAX_HEIGHT = 300;

export class Heat {
  readonly box: Box;
  /** Whether some pixel stands for several cells. */
  readonly crowded: boolean;
  private readonly strides: Place;
  /** For each patch of `strides` cells, the one that is drawn: the largest, or one not finite. */
  private readonly patches: { place: Place; value: number }[] = [];
  private readonly low: number = Infinity;
  private readonly high: number = -Infinity;
  private readonly foot: number;

  constructor(
    private readonly surface: Surface,
    private readonly grid: Grid,
    private readonly rows: Edge | null,
    private readonly columns: Edge,
    private readonly width: number,
  ) {
    const [down, across] = [count(grid.rows), count(grid.columns)];
    const longest = (edge: Edge, range: Range) =>
      Math.max(...every(range, count(range) / 30).map((i) => surface.width(cut(edge.name(i)))));
    const left = Math.ceil(rows ? 6 + longest(rows, grid.rows) + (rows.title ? 14 : 0) : 48);
    const inner = Math.floor(Math.min(width - left - (rows ? BAR : 10), across * 56));
    const square = Math.min(24, Math.max(inner / across, 90 / down, down <= 25 ? 12 : 0)) * down;
    this.box = {
      left,
      top: 6,
      width: inner,
      height: Math.round(rows ? Math.min(MAX_HEIGHT, square) : 120),
    };
    const name = longest(columns, grid.columns);
    const turned = /[^\d,]/.test(columns.name(grid.columns[0])) && name + 4 > inner / across;
    this.foot = turned ? 8 + 0.72 * name : 16;
    this.strides = [Math.ceil(down / this.box.height), Math.ceil(across / inner)];
    this.crowded = Math.max(...this.strides) > 1;
    for (let r = grid.rows[0]; r < grid.rows[1]; r += this.strides[0]) {
      for (let c = grid.columns[0]; c < grid.columns[1]; c += this.strides[1]) {
        const patch = this.strongest(r, c);
        if (patch) this.patches.push(patch);
        if (!patch || !Number.isFinite(patch.value)) continue;
        [this.low, this.high] = [Math.min(this.low, patch.value), Math.max(this.high, patch.value)];
      }
    }
    [this.low, this.high] = scaleOf(this.low, this.high);
  }

  get isEmpty(): boolean {
    return !this.patches.length;
  }

  /** The cell at a point, or in a crowded patch the one that is drawn. */
  at(x: number, y: number, exactly = false): Place {
    const { box, grid, strides } = this;
    const along = (share: number, range: Range) =>
      Math.max(range[0], Math.min(range[1] - 1, range[0] + Math.floor(share * count(range))));
    const place: Place = [
      along((y - box.top) / box.height, grid.rows),
      along((x - box.left) / box.width, grid.columns),
    ];
    const [r, c] = [grid.rows, grid.columns].map(
      ([start], i) => place[i]! - ((place[i]! - start) % strides[i]!),
    );
    return (!exactly && this.strongest(r!, c!)?.place) || place;
  }

  draw(marked: [Place, Place] | null): void {
    const { surface, box, low, high, columns } = this;
    surface.begin(this.width, box.top + box.height + this.foot + (columns.title ? 14 : 0));
    if (this.rows) this.drawCells(this.rows);
    else this.drawBars(low, high === low ? 1 : high);
    const across = count(this.grid.columns);
    const turned = this.foot > 16;
    const room = turned ? 12 : 10 + surface.width(columns.name(this.grid.columns[1] - 1));
    const bottom = box.top + box.height;
    for (const c of every(this.grid.columns, (across * room) / box.width)) {
      const { left, width } = this.area([0, c], [1, 1]);
      const x = left + width / 2;
      if (turned) surface.text(cut(columns.name(c)), x + 3, bottom + 6, "right", -Math.PI / 4);
      else surface.text(cut(columns.name(c)), x, bottom + 9, "center");
    }
    surface.text(columns.title, box.left + box.width / 2, bottom + this.foot + 6, "center");
    if (marked) {
      const [from, to] = marked;
      const corner = from.map((at, i) => Math.min(at, to[i]!)) as Place;
      surface.outline(
        this.area(corner, from.map((at, i) => Math.abs(at - to[i]!) + 1) as Place),
        1,
      );
    }
  }

  private drawCells(rows: Edge): void {
    const { surface, box, low, high, grid } = this;
    const isNarrow = low > 0 || high < 0;
    const decimals = Math.min(20, Math.max(0, 1 - Math.floor(Math.log10(high - low))));
    const texts = (value: number) => (isNarrow ? [value.toFixed(decimals)] : inCell(value));
    const { width, height } = this.area([0, 0], [1, 1]);
    const fits = (text: string) => surface.width(text) <= width - (width > 24 ? 4 : 1);
    for (const { place, value } of this.patches) {
      const area = this.patch(place);
      surface.shade(area, value, [low, high]);
      const text = height >= 11 && width >= 11 ? (texts(value).find(fits) ?? "") : "";
      const colour = strength(value, [low, high]) < 0.67 ? "" : "#fff";
      if (text)
        surface.text(text, area.left + width / 2, area.top + height / 2 + 0.5, "center", 0, colour);
    }
    surface.outline(box, 0.25);
    surface.colourBar(box, low, high);
    for (const r of every(grid.rows, (count(grid.rows) * 11) / box.height)) {
      surface.text(
        cut(rows.name(r)),
        box.left - 4,
        this.area([r, 0], [1, 1]).top + height / 2,
        "right",
      );
    }
    surface.text(rows.title, 6, box.top + box.height / 2, "center", -Math.PI / 2);
  }

  private drawBars(low: number, high: number): void {
    const { surface, box } = this;
    const y = (value: number) => box.top + (box.height * (high - value)) / (high - low);
    surface.valueAxis(box, low, high);
    for (const { place, value } of this.patches) {
      const area = this.patch(place);
      const width = area.width > 3 ? area.width - 1 : area.width;
      const height = Math.max(value ? 1 : 0, Math.abs(y(value) - y(0)));
      if (!Number.isFinite(value)) surface.fill({ ...area, width }, ALARM, 0.6);
      // A bar would start far outside of the axis, so only its end is drawn.
      else if (low > 0 || high < 0)
        surface.fill({ ...area, width, top: y(value) - 1, height: 2 }, style(+(value < 0)).colour);
      else
        surface.fill(
          { ...area, width, height, top: value > 0 ? y(0) - height : y(0) },
          style(Number(value < 0)).colour,
        );
    }
  }

  private patch(place: Place): Box {
    const { grid, strides } = this;
    const first = [grid.rows, grid.columns].map(
      ([start], i) => place[i]! - ((place[i]! - start) % strides[i]!),
    );
    return this.area(first as Place, strides);
  }

  /** On whole device pixels, so that neighbours neither overlap nor leave a seam. */
  private area([row, column]: Place, [down, across]: Place): Box {
    const { box, grid } = this;
    const edge = (at: number, range: Range, length: number) =>
      Math.round(Math.min(1, (at - range[0]) / count(range)) * length * devicePixelRatio) /
      devicePixelRatio;
    const inside = (at: number, [start, stop]: Range) => Math.max(start, Math.min(stop - 1, at));
    const [r, c] = [inside(row, grid.rows), inside(column, grid.columns)];
    const [top, left] = [edge(r, grid.rows, box.height), edge(c, grid.columns, box.width)];
    return {
      left: box.left + left,
      top: box.top + top,
      width: edge(c + across, grid.columns, box.width) - left,
      height: edge(r + down, grid.rows, box.height) - top,
    };
  }

  private strongest(row: number, column: number): { place: Place; value: number } | null {
    const { grid, strides } = this;
    let best: { place: Place; value: number } | null = null;
    for (let r = row; r < Math.min(grid.rows[1], row + strides[0]); r++) {
      for (let c = column; c < Math.min(grid.columns[1], column + strides[1]); c++) {
        const value = grid.shown(r, c);
        if (
          value === undefined ||
          (best && (Number.isNaN(best.value) || Math.abs(value) <= Math.abs(best.value)))
        )
          continue;
        best = { place: [r, c], value };
      }
    }
    return best;
  }
}

function count([start, stop]: Range): number {
  return stop - start;
}

/** Round indices in a range, at least `gap` apart. */
function every([start, stop]: Range, gap: number): number[] {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, gap)));
  const stride = power * ([1, 2, 5].find((factor) => factor * power >= gap) ?? 10);
  const first = Math.ceil(start / stride) * stride;
  const found = Array.from(
    { length: Math.ceil((stop - first) / stride) },
    (_, i) => first + i * stride,
  );
  return found.length ? found : [start];
}

/** Names often differ only at their ends. */
function cut(name: string): string {
  return name.length > 17 ? `${name.slice(0, 7)}…${name.slice(-9)}` : name;
}
