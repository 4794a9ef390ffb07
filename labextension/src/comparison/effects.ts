/** The result against each setting that differs. Those that explain most of it come first. */

import { Axis } from "../charts/axis";
import { valueRange } from "../charts/curves";
import { h, remember, set, svg } from "../dom";
import { exact, tick } from "../format";
import { compare, differing, moments } from "./groups";
import { type Row, bestOf } from "./run-table";
import type { Metric, RunView } from "../snapshot";

interface Dot {
  row: Row;
  run: RunView;
  value: number;
}

const [WIDTH, HEIGHT, LEFT, BOTTOM] = [250, 150, 52, 130];
const MAX_PLOTS = 6;

export class Effects {
  readonly node = h("section.effects");
  private drawn = "";

  constructor(private readonly onLight: (id: string | null) => void) {}

  update(rows: Row[], result: Metric | undefined): void {
    const dots = rows.flatMap((row) =>
      row.runs.flatMap((run): Dot[] => {
        const value = result && row.shown && !run.diverged ? bestOf(run, result)?.[0] : undefined;
        return value === undefined ? [] : [{ row, run, value }];
      }),
    );
    const keys = dots.length > 2 ? differing(dots.map(({ run }) => run)) : [];
    const identity = JSON.stringify([
      keys,
      result,
      dots.map(({ row, value }) => [row.id, row.style, value]),
    ]);
    if (identity === this.drawn) return;
    this.drawn = identity;
    const plots = keys
      .map((key) => ({ key, columns: columnsOf(dots, key) }))
      .map((plot) => ({
        ...plot,
        share: explained(
          plot.columns.map(([, own]) => own),
          isLog(dots),
        ),
      }))
      .sort((a, b) => compare(a.share, b.share, -1));
    const more = plots.length > MAX_PLOTS ? `, for ${MAX_PLOTS} of ${plots.length} settings` : "";
    const title = h(
      "h3",
      `The best ${result?.title} of each run`,
      h("span.note", `against each setting${more}`),
    );
    const figures = plots.slice(0, MAX_PLOTS).map(({ key, columns, share }) => {
      const note = Number.isNaN(share)
        ? ""
        : `explains ${Math.round(100 * share)}% of the variance${isLog(dots) ? ", in logs" : ""}`;
      return h(
        "figure",
        h("figcaption", h("b", key), h("span.note", note)),
        this.plot(key, columns, dots),
      );
    });
    this.node.hidden = !figures.length;
    this.node.replaceChildren(title, h("div.cards", ...figures));
  }

  light(id: string | null): void {
    for (const dot of this.node.querySelectorAll<SVGElement>("circle"))
      dot.classList.toggle("dim", id !== null && dot.dataset.row !== id);
  }

  private plot(key: string, columns: [string, Dot[]][], dots: Dot[]): SVGElement {
    const values = dots.map(({ value }) => value).sort((a, b) => a - b);
    const log = isLog(dots);
    const axis = new Axis(
      valueRange([{ steps: values.map((_, i) => i), values }], [[0, Infinity]], log),
      log,
    );
    const y = (value: number) => BOTTOM - (BOTTOM - 6) * axis.place(value);
    const room = (WIDTH - LEFT) / columns.length;
    const parts = axis
      .ticks(4)
      .flatMap((value) => [
        svg("path", { d: `M${LEFT} ${y(value)}H${WIDTH}`, stroke: "#8883" }),
        svg("text", { x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, tick(value, 6)),
      ]);
    const every = Math.ceil(40 / room);
    columns.forEach(([setting, own], i) => {
      const x = LEFT + (i + 0.5) * room;
      const number = Number(setting);
      const label =
        setting && Number.isFinite(number)
          ? tick(number, 3)
          : setting.slice(0, Math.max(6, (every * room) / 6));
      if (i % every === 0)
        parts.push(svg("text", { x, y: HEIGHT - 5, "text-anchor": "middle" }, label));
      const { mean, count } = moments(own.map(({ value }) => value));
      const reach = Math.min(14, room / 2.5);
      if (count > 1)
        parts.push(
          svg("path", { d: `M${x - reach} ${y(mean)}h${2 * reach}`, stroke: "currentColor" }),
        );
      own.forEach(({ row, run, value }, n) => {
        const cx = x + (count > 1 ? (n / (count - 1) - 0.5) * reach : 0);
        const attributes = { cx, cy: y(value), r: 3, fill: row.style.colour, "data-row": row.id };
        const dot = svg("circle", attributes, svg("title", {}, `${run.name}: ${exact(value)}`));
        dot.addEventListener("pointerenter", () => this.onLight(row.id));
        dot.addEventListener("pointerleave", () => this.onLight(null));
        parts.push(dot);
      });
    });
    const size = { width: WIDTH, height: HEIGHT, viewBox: `0 0 ${WIDTH} ${HEIGHT}` };
    return set(svg("svg", size, ...parts), {
      role: "img",
      "aria-label": `The result against ${key}`,
    });
  }
}

function isLog(dots: Dot[]): boolean {
  const values = dots.map(({ value }) => value);
  return Math.min(...values) > 0 && Math.max(...values) > 20 * Math.min(...values);
}

function columnsOf(dots: Dot[], key: string): [string, Dot[]][] {
  const columns = new Map<string, Dot[]>();
  for (const dot of dots) remember(columns, dot.run.config.get(key) ?? "–", () => []).push(dot);
  return [...columns].sort(([a], [b]) => compare(a, b));
}

/** The share of the variance that lies between the columns. With few runs in each it says nothing. */
function explained(columns: Dot[][], log: boolean): number {
  const squares = (dots: Dot[]) => {
    const values = dots.map(({ value }) => (log ? Math.log(value) : value));
    const { mean } = moments(values);
    return values.reduce((sum, value) => sum + (value - mean) ** 2, 0);
  };
  const all = columns.flat();
  const within = columns.reduce((sum, own) => sum + squares(own), 0);
  return all.length < 2 * columns.length ? NaN : 1 - within / squares(all);
}
