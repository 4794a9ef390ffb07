/** All charts, with the controls and the cursor and zoom that they share. */

import { Chart, type Cursor, type Line, type View, toStep, toX } from "./chart";
import { arrange, button, h, remember, set, write } from "../dom";
import { whole } from "../format";
import { style } from "../palette";
import type { Range, Snapshot, Source } from "../snapshot";

export interface Listener {
  /** The zoom or the filter has changed. */
  refocus(): void;
  point(cursor: Cursor | null): void;
  choose(step: number): void;
}

const FIRST_CHARTS = 12;
const MORE_CHARTS = 48;
// Keras counts batches in the former, and epochs in all others. Each has an axis of its own.
export const BY_EPOCH = " (by epoch)";
const APART = /_vs_iterations$| \(by epoch\)$/;

export class Charts {
  readonly node: HTMLElement;
  private readonly grid = h("div.charts");
  private readonly note = set(h("span.note"), { role: "status" });
  private readonly search = set(h("input"), {
    type: "search",
    placeholder: "Filter metrics",
    "aria-label": "Filter metrics",
  });
  private readonly slider = set(h("input"), { type: "range", max: 1, step: 0.05, value: 0.5 });
  private readonly reset = button("Reset zoom", () => this.zoom(null));
  private readonly more = button("", () => this.change({}, this.limit + MORE_CHARTS));
  private readonly charts = new Map<string, Chart>();
  private lines: Line[] = [];
  private view: Omit<View, "range" | "compare"> = {
    time: false,
    log: false,
    smoothing: 0.5,
    smoothAll: false,
  };
  private zoomed: Range | null = null;
  private readonly zoomedApart = new Map<string, Range | null>();
  private full: Range = [0, 1];
  private limit = FIRST_CHARTS;
  private redraw = () => {};

  constructor(
    private readonly listener: Listener,
    private readonly source: Source,
  ) {
    const toggle = (label: string, name: "log" | "time") => {
      const element = button(label, () => {
        element.ariaPressed = `${!this.view[name]}`;
        if (name === "time") this.zoom(null);
        this.change({ [name]: !this.view[name] });
      });
      return set(element, { "aria-pressed": "false" });
    };
    this.search.addEventListener("input", () => listener.refocus());
    this.slider.addEventListener("input", () =>
      this.change({ smoothing: this.slider.valueAsNumber, smoothAll: true }),
    );
    const smoothing = h("label", "Smoothing", this.slider);
    const toggles = [toggle("Log scale", "log"), toggle("Time axis", "time")];
    const tools = h("div.tools", this.search, smoothing, ...toggles, this.reset);
    this.node = h("section", tools, this.grid, h("div.foot", this.note, this.more));
  }

  get filter(): string {
    return this.search.value.trim().toLowerCase();
  }

  /** The zoomed range in steps, wide enough for every run. */
  get steps(): Range | null {
    const { zoomed, lines, view } = this;
    if (!zoomed || !lines.length) return null;
    const steps = (x: number) => lines.map((line) => toStep(line, x, view.time));
    return [Math.floor(Math.min(...steps(zoomed[0]))), Math.ceil(Math.max(...steps(zoomed[1])))];
  }

  /** `group` gives each chart's lines. */
  update(snapshot: Snapshot, detail: Snapshot, group = ofOneRun): void {
    const groups = group(detail, this.filter);
    const all = detail === snapshot ? groups : group(snapshot, "");
    const together = (own: typeof all) =>
      [...own].flatMap(([title, lines]) => (this.isApart(title) ? [] : lines));
    this.lines = together(groups);
    this.full = extent(together(all), this.view.time);
    this.redraw = () => this.update(snapshot, detail, group);
    const matching = [...groups];
    const shown = new Map(matching.slice(0, this.limit));
    for (const [title, chart] of this.charts) {
      if (!shown.has(title) && this.charts.delete(title)) chart.destroy();
    }
    const charts = [...shown.keys()].map((title) => this.chart(title));
    arrange(
      this.grid,
      charts.map((chart) => chart.node),
    );
    const view = { ...this.view, range: this.zoomed ?? this.full, compare: snapshot.compare };
    for (const [title, lines] of shown) {
      const own = this.isApart(title) && (all.get(title) ?? lines);
      const range = own ? (this.zoomedApart.get(title) ?? extent(own, false)) : view.range;
      this.chart(title).update(own || lines, { ...view, range });
    }

    this.reset.disabled = !this.zoomed && ![...this.zoomedApart.values()].some(Boolean);
    this.more.hidden = matching.length <= this.limit;
    write(this.more, `Show more (${whole(matching.length - shown.size)} left)`);
    write(this.note, this.explain(detail, shown.size));
  }

  point(cursor: Cursor | null): void {
    const { key = "", by_epoch = false } = cursor?.line.series ?? {};
    const isApart = this.isApart(by_epoch ? BY_EPOCH : key);
    for (const [title, chart] of this.charts) {
      chart.point(this.isApart(title) === isApart ? cursor : null);
    }
  }

  light(lit: string | null): void {
    if (lit !== (this.view.lit ?? null)) this.change({ lit });
  }

  destroy(): void {
    for (const chart of this.charts.values()) chart.destroy();
  }

  private explain(detail: Snapshot, shown: number): string {
    const none = detail.runs.some((run) => run.tensors.length) ? "No curves." : "No values yet.";
    if (!shown) return this.filter ? "No metric matches the filter." : none;
    const canExplain = !detail.compare && detail.runs[0]?.source === "trainer";
    const thinned = this.lines.some((line) => line.series.means);
    const way = this.source.canQuery
      ? "Zoom further for single steps."
      : "This zoom stays within the thinned data: run.history() has every step.";
    const notes = [
      !detail.compare && this.lines.some((line) => line.series.band) && "Bands span the replicas.",
      this.lines.some((line) => !line.series.values.every(Number.isFinite)) &&
        "✕ is NaN, △ and ▽ are infinite.",
      this.lines.some((line) => line.changes.length) && "Upright dashes mark changes.",
      [...this.charts.keys()].some((title) => this.isApart(title)) &&
        "Charts by iterations or by epoch have their own axes.",
      this.lines.some((line) => line.members?.length) && "Faint lines are a group's runs.",
      thinned &&
        (this.lines.some((line) => line.moments)
          ? "Long curves are thinned: a mean is exact at the steps that it has."
          : "Long curves are thinned, and keep every extreme."),
      !this.zoomed ? "Drag to zoom." : thinned ? way : "Every step is shown.",
      canExplain && "Click a step to ask why.",
      detail.left_out > 0 && `${whole(detail.left_out)} more are left out for their size.`,
    ];
    return notes.filter(Boolean).join(" ");
  }

  private chart(title: string): Chart {
    const point = (cursor: Cursor | null) => this.listener.point(cursor);
    const zoom = (range: Range | null) => {
      if (!this.isApart(title)) return this.zoom(range);
      this.zoomedApart.set(title, range);
      this.redraw();
    };
    const { choose } = this.listener;
    return remember(this.charts, title, () => new Chart(title, { point, zoom, choose }));
  }

  private isApart(title: string): boolean {
    return !this.view.time && APART.test(title);
  }

  private change(view: Partial<View>, limit = this.limit): void {
    [this.view, this.limit] = [{ ...this.view, ...view }, limit];
    this.redraw();
  }

  private zoom(range: Range | null): void {
    const [first, last] = this.full;
    if (!range) this.zoomedApart.clear();
    if (range && (range[0] > first || range[1] < last)) {
      const pad = Math.max(0, (this.view.time ? 1e-3 : 4) - (range[1] - range[0])) / 2;
      this.zoomed = [Math.max(first, range[0] - pad), Math.min(last, range[1] + pad)];
    } else {
      this.zoomed = null;
    }
    this.listener.refocus();
  }
}

/** A chart for each metric, with a line for each set. */
function ofOneRun({ runs: [run] }: Snapshot, filter: string): Map<string, Line[]> {
  const groups = new Map<string, Line[]>();
  const sets = new Map([["train", 0]]);
  for (const series of run?.series ?? []) {
    const own = style(remember(sets, series.label, () => sets.size));
    const line = { series, label: series.label, style: own, run: 0 };
    remember(groups, series.chart, () => []).push({
      ...line,
      clock: run!.clock,
      changes: run!.changes,
    });
  }
  const matches = (line: Line) => line.series.key.toLowerCase().includes(filter);
  return new Map([...groups].filter(([, lines]) => lines.some(matches)));
}

function extent(lines: Line[], time: boolean): Range {
  let [first, last] = [Infinity, -Infinity];
  for (const line of lines) {
    const { steps } = line.series;
    if (steps.length) {
      first = Math.min(first, toX(line, steps[0]!, time));
      last = Math.max(last, toX(line, steps.at(-1)!, time));
    }
  }
  if (first > last) return [0, 1];
  return [first <= (last - first) / 4 || first === last ? 0 : first, Math.max(last, 1e-3)];
}
