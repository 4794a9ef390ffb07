/** One metric's chart. uPlot gives the frame, the axis of steps and the drag to zoom. */

import uPlot from "uplot";

import { Axis } from "./axis";
import {
  bisect,
  finite,
  interpolate,
  nearest,
  smooth,
  valueAt,
  valueRange,
  within,
  withoutRunaways,
} from "./curves";
import { arrange, button, h, set, write } from "../dom";
import { downloadCsv, downloadSvg } from "./download";
import type { Moments } from "../comparison/groups";
import { duration, exact, number, short, tick, whole } from "../format";
import * as paint from "./painting";
import { type Style, swatch } from "../palette";
import { pick } from "./pointing";
import type { Band, Change, Range, Series } from "../snapshot";

export interface Line {
  label: string;
  series: Series;
  style: Style;
  /** Its run's place in the snapshot, its clock and its changes. */
  run: number;
  clock: Band | null;
  changes: Change[];
  /** In a comparison: its row's id, and for a group's mean what lies behind each value. */
  id?: string;
  moments?: Moments[];
  /** The lines behind a mean, which would hide their spikes. */
  members?: Line[];
  diverged?: boolean;
  thin?: boolean;
}

export interface View {
  /** In steps, or in seconds if `time` is set. */
  range: Range;
  time: boolean;
  compare: boolean;
  log: boolean;
  smoothing: number;
  /** Short series stay raw until the reader has moved the slider. */
  smoothAll: boolean;
  /** The id of the lines that stand out. */
  lit?: string | null;
}

/** A recorded step that is pointed at, on some line. */
export interface Cursor {
  step: number;
  line: Line;
  /** Values that the snapshot has left out, once the run itself has been read. */
  read?: (line: Line) => number | undefined;
}

export interface Listener {
  point(cursor: Cursor | null): void;
  zoom(range: Range | null): void;
  /** A step was clicked. */
  choose?: (step: number) => void;
}

const HEIGHT = 180;
const DOUBLE_CLICK = 400; // milliseconds
const LEGEND_ENTRIES = 4;
const WHOLE_STEPS = [...Array(19).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n));
const SECONDS = [0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800].concat(
  WHOLE_STEPS.map((hours) => hours * 3600),
);

export function toX({ clock }: Line, step: number, time: boolean): number {
  return !time ? step : clock ? interpolate(clock.steps, clock.high, step) : 0;
}

export function toStep({ clock }: Line, x: number, time: boolean): number {
  if (!time || !clock) return x;
  return x > clock.high.at(-1)! ? clock.steps.at(-1)! + 1 : interpolate(clock.high, clock.steps, x);
}

export class Chart {
  readonly node: HTMLElement;
  private readonly legend = h("span.legend");
  private readonly at = h("span.at");
  private readonly area = set(h("div.plot"), { tabindex: 0, role: "img" });
  private readonly beyond = h("p.note.beyond");
  private readonly rule = h("div.rule");
  private plot: uPlot | null = null;
  private lines: Line[] = [];
  private view!: View;
  private cursor: Cursor | null = null;
  private axis = new Axis([0, 1], false);

  constructor(
    title: string,
    private readonly listener: Listener,
  ) {
    const name = set(h("b", title), { title });
    const steps = () => this.stepsOf(this.lines[0]!);
    const files = [
      button("SVG", () => downloadSvg(title, this.lines, this.axis, steps())),
      button("CSV", () => downloadCsv(title, this.lines)),
    ].map((one) => set(one, { "aria-label": `Download ${title} as ${one.textContent}` }));
    const caption = h("figcaption", name, this.at, this.legend);
    this.node = h("figure.chart", caption, this.area, h("span.files", ...files), this.beyond);
    this.area.ariaLabel = `Chart of ${title}. Arrows move the cursor, + and - zoom, 0 resets.`;
    this.area.addEventListener("keydown", (event) => this.onKey(event));
    this.area.addEventListener("blur", () => listener.point(null));
    new ResizeObserver(() => this.draw()).observe(this.area);
  }

  update(lines: Line[], view: View): void {
    [this.lines, this.view] = [lines, view];
    this.draw();
  }

  /** Shows each line's value at exactly that step, or a dash. Without a cursor, the last ones. */
  point(cursor: Cursor | null): void {
    this.cursor = cursor;
    this.rule.hidden = !cursor;
    if (cursor && this.plot) {
      const x = toX(cursor.line, cursor.step, this.view.time);
      this.rule.style.left = `${this.plot.valToPos(x, "x")}px`;
    }
    write(this.at, cursor ? `step ${whole(cursor.step)}` : "");
    const crowded = this.lines.length > (this.view?.compare ? 1 : LEGEND_ENTRIES);
    const entries = this.lines.filter(
      (line) =>
        !crowded || line.label === cursor?.line.label || (!!line.id && line.id === this.view.lit),
    );
    const named = crowded || (entries.length <= 3 && entries.every((x) => x.label.length <= 10));
    arrange(
      this.legend,
      entries.map((line) => {
        const { series } = line;
        const value = cursor ? (valueAt(series, cursor.step) ?? cursor.read?.(line)) : series.last;
        const label = named && (line.label !== "train" || entries.length > 1) ? line.label : "";
        const text = value === undefined ? "–" : number(value, this.axis.digits(value));
        const missing = series.means ? "none here, or thinned out" : "none at this step";
        const own =
          cursor && value !== undefined && line.moments?.[bisect(series.steps, cursor.step)];
        const spread = (write: typeof exact) =>
          own && own.count > 1 ? ` ± ${write(own.spread)}` : "";
        const full = value === undefined ? missing : exact(value) + spread(exact);
        const title = `${line.label}: ${full}${own ? `, of ${own.count}` : ""}`;
        const figure = h("b", text + spread((x) => number(x, 2)));
        const entry = h("span", swatch(line.style), h("span", label), figure);
        return set(entry, { title, "data-key": series.key });
      }),
    );
  }

  destroy(): void {
    this.plot?.destroy();
    this.plot = null;
  }

  private draw(): void {
    const width = this.area.clientWidth;
    // Off the page, a plot would be kept alive by its listeners on the window.
    if (!width || !this.view) return this.destroy();
    const { range, log } = this.view;
    const drawn = this.lines.flatMap((line) => [line, ...(line.members ?? [])]);
    const spanned = this.view.compare ? withoutRunaways(drawn) : drawn;
    const parts = spanned.flatMap((line) => {
      const band = line.moments && !log ? line.series.band : null;
      const edges = band
        ? [band.low, band.high].map((values) => ({ steps: band.steps, values }))
        : [];
      return [line.series, ...edges].map((points) => ({ points, steps: this.stepsOf(line) }));
    });
    const [series, steps] = [parts.map((x) => x.points), parts.map((x) => x.steps)];
    this.axis = new Axis(valueRange(series, steps, log), log);
    const [low, high] = this.axis.range;
    const leaves = (value: number) => Number.isFinite(value) && (value > high || value < low);
    const gone = drawn.filter((x) => !spanned.includes(x) && x.series.values.some(leaves));
    const names = gone.length > 2 ? `${gone.length} curves` : gone.map((x) => x.label).join(", ");
    write(this.beyond, gone.length ? `▲ beyond the axis: ${names}` : "");
    this.plot ??= this.create(width);
    const { plot } = this;
    plot.batch(() => {
      if (plot.width !== width) plot.setSize({ width, height: HEIGHT });
      plot.setData([range, [0, 1]]);
      plot.redraw(false, true); // to uPlot the scale is the same, but its ticks are not
    });
    this.point(this.cursor);
  }

  private stepsOf(line: Line): Range {
    return this.view.range.map((x) => toStep(line, x, this.view.time)) as Range;
  }

  private create(width: number): uPlot {
    const axis = {
      stroke: () => getComputedStyle(this.at).color,
      font: `11px ${getComputedStyle(this.at).fontFamily}`,
      ticks: { show: false },
      grid: { stroke: "#8882", width: 1 },
      gap: 4,
    };
    const labels = () => this.axis.ticks().map((value) => tick(value, 15));
    const plot = new uPlot(
      {
        width,
        height: HEIGHT,
        padding: [6, 14, 0, 0],
        legend: { show: false },
        cursor: { x: false, y: false, points: { show: false }, drag: { setScale: false, dist: 4 } },
        scales: { x: { time: false, range: () => this.view.range }, y: { range: () => [0, 1] } },
        axes: [
          {
            ...axis,
            size: 22,
            space: 70,
            incrs: () => (this.view.time ? SECONDS : WHOLE_STEPS),
            values: (_, ticks) => this.labels(ticks),
          },
          {
            ...axis,
            size: () => Math.max(50, 8 + 7 * Math.max(...labels().map((label) => label.length))),
            splits: () => this.axis.ticks().map((value) => this.axis.place(value)),
            values: () => {
              this.area.dataset.ticks = labels().join(" ");
              return labels();
            },
          },
        ],
        series: [{}, { paths: () => null, points: { show: false } }],
        hooks: { draw: [(plot) => this.paint(plot)], setSelect: [(plot) => this.onSelect(plot)] },
      },
      [[], []],
      this.area,
    );
    plot.over.append(this.rule);
    for (const name of ["pointerdown", "pointermove"] as const) {
      plot.over.addEventListener(name, (event) => this.onMove(plot, event));
    }
    // A finger leaves as soon as it is lifted.
    plot.over.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType !== "touch") this.listener.point(null);
    });
    // A drag zooms, a double click zooms out, and a tap only reads.
    let [pressed, timer] = [NaN, 0];
    plot.over.addEventListener("pointerdown", ({ clientX, pointerType }) => {
      clearTimeout(timer);
      pressed = pointerType === "touch" ? NaN : clientX;
    });
    plot.over.addEventListener("pointerup", ({ clientX, button }) => {
      const step = this.cursor?.step;
      if (step !== undefined && !button && Math.abs(clientX - pressed) < 4)
        timer = window.setTimeout(() => this.listener.choose?.(step), DOUBLE_CLICK);
    });
    plot.over.addEventListener("dblclick", () => {
      clearTimeout(timer);
      this.listener.zoom(null);
    });
    return plot;
  }

  private labels(ticks: number[]): string[] {
    if (this.view.time)
      return ticks.map((x) => (x < 60 ? `${tick(x)} s` : duration(x).replace(/ 0 \w+$/, "")));
    const brief = ticks.map(short);
    return ticks.every((x) => Number(x.toPrecision(3)) === x) ? brief : ticks.map(whole);
  }

  private paint(plot: uPlot): void {
    const { ctx: context, bbox } = plot;
    const { time, compare, log, smoothing, smoothAll } = this.view;
    const { color, fontFamily } = getComputedStyle(this.at);
    const font = `${10 * devicePixelRatio}px ${fontFamily}`;
    const bottom = bbox.top + bbox.height;
    context.save();
    context.beginPath();
    context.rect(bbox.left - 4, bbox.top, bbox.width + 8, bbox.height);
    context.clip();
    const isLit = (line: Line) => !!line.id && line.id === this.view.lit;
    const anyLit = this.lines.length > 1 && this.lines.some(isLit);
    for (const line of [...this.lines].sort((a, b) => Number(isLit(a)) - Number(isLit(b)))) {
      const { series, style } = line;
      const width = isLit(line) ? 2.4 : line.thin || this.lines.length > 12 ? 1.1 : 1.8;
      const canvas: paint.Canvas = {
        context,
        strength: anyLit && !isLit(line) ? 0.22 : 1,
        steps: this.stepsOf(line),
        x: (step) => plot.valToPos(toX(line, step, time), "x", true),
        y: (value) => bottom - bbox.height * Math.max(-10, Math.min(10, this.axis.place(value))),
        top: bbox.top,
        bottom,
      };
      const points = finite(series);
      const [start, stop] = within(points.steps, canvas.steps);
      const count = stop - start;
      const solid = { ...style, dash: [] };
      if (compare) paint.changes(canvas, line.changes, style.colour);
      else if (line === this.lines[0])
        paint.changes(canvas, line.changes, color, { font, curve: points });
      if (series.band) paint.band(canvas, series.band, style);
      for (const member of line.members ?? []) {
        const own = {
          ...canvas,
          x: (step: number) => plot.valToPos(toX(member, step, time), "x", true),
        };
        paint.line(own, finite(member.series), solid, 1, line.members!.length > 4 ? 0.16 : 0.26);
        paint.exit(own, finite(member.series), style);
      }
      if (smoothing && (smoothAll || count > 150)) {
        const raw = series.means ?? points;
        const [from, to] = within(raw.steps, canvas.steps);
        paint.line(
          canvas,
          points,
          solid,
          1,
          this.lines.length > 12 ? 0.1 : this.lines.length > 3 ? 0.25 : 0.42,
        );
        paint.line(canvas, smooth(raw, smoothing, to - from, log), style, width);
      } else {
        paint.line(canvas, points, count > 150 ? solid : style, count > 150 ? 1 : width);
      }
      if (count <= (this.lines.length > 8 ? 1 : 40)) paint.dots(canvas, points, style);
      if (compare) paint.exit(canvas, points, style);
      paint.marks(canvas, series);
    }
    context.restore();
  }

  private onMove(plot: uPlot, event: PointerEvent): void {
    const { left, top, height } = plot.over.getBoundingClientRect();
    const { time } = this.view;
    const traces = this.lines.map((line) => {
      const { steps, values } = line.series;
      const place = (value: number) =>
        Number.isFinite(value) ? this.axis.place(value) : value < 0 ? -0.01 : 1.01;
      return {
        steps,
        x: (i: number) => plot.valToPos(toX(line, steps[i]!, time), "x"),
        y: (i: number) => height * (1 - Math.max(-0.01, Math.min(1.01, place(values[i]!)))),
        stepAt: (x: number) => toStep(line, plot.posToVal(x, "x"), time),
      };
    });
    const found = pick(traces, event.clientX - left, event.clientY - top);
    const line = found && this.lines[found[0]]!;
    if (line) this.listener.point({ step: line.series.steps[found[1]]!, line });
  }

  private onSelect(plot: uPlot): void {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (width > 3) this.listener.zoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  private onKey(event: KeyboardEvent): void {
    const { range, time } = this.view;
    const { cursor, lines } = this;
    const line = lines.find((one) => one.label === cursor?.line.label) ?? lines[0];
    const centre = cursor ? toX(cursor.line, cursor.step, time) : (range[0] + range[1]) / 2;
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (factor) {
      this.listener.zoom(range.map((x) => centre + (x - centre) * factor) as Range);
    } else if (direction && line?.series.steps.length) {
      const { steps } = line.series;
      const from = cursor?.step ?? steps[nearest(steps, toStep(line, range[1], time))]!;
      const beyond = direction > 0 ? bisect(steps, from + 1) : bisect(steps, from) - 1;
      const index = beyond + (event.shiftKey ? 19 * direction : 0);
      this.listener.point({ step: steps[Math.max(0, Math.min(steps.length - 1, index))]!, line });
    } else if (event.key === "Enter" && !event.shiftKey && cursor) {
      this.listener.choose?.(cursor.step);
    } else if (event.key === "0" || event.key === "Escape") {
      this.listener.zoom(null);
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }
}
