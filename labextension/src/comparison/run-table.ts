/** A comparison's sortable table: the settings that differ, and each metric's best and last value. */

import { arrange, button, h, remember, set, write } from "../dom";
import { exact, number, statusSign, whole } from "../format";
import { compare, differing, moments } from "./groups";
import { type Style, swatch } from "../palette";
import type { Metric, RunView, Source } from "../snapshot";

export interface Row {
  id: string;
  name: string;
  runs: RunView[];
  style: Style;
  shown: boolean;
  /** Only a group has them. */
  members: Row[] | null;
}

export interface Listener {
  change(): void;
  light(id: string | null): void;
  toggle(id: string): void;
}

interface Cell {
  value: string | number | undefined;
  text: string;
  tip?: string;
}

interface Column {
  title: string;
  kind: "label" | "config" | "figure";
  cell(row: Row): Cell;
}

/** A row's elements, and the run that its Stop is for. */
interface Line {
  node: HTMLElement;
  box: HTMLInputElement;
  opener: HTMLElement;
  stop: HTMLElement;
  label: HTMLElement;
  run?: RunView;
}

export class RunTable {
  readonly node: HTMLElement;
  private readonly head = h("tr");
  private readonly body = h("tbody");
  /** Rows and headings are changed in place, so that no click is lost while runs go on. */
  private lines = new Map<string, Line>();
  private readonly headings = new Map<string, HTMLElement>();
  /** The rows' order, which stays while they are pointed at. */
  private ids: string[] = [];
  private isPointedAt = false;
  private readonly open = new Set<string>();
  private readonly stopped = new Map<string, string>();
  private order: { title: string; sign: number } | null = null;
  private lit: string | null = null;

  constructor(
    private readonly source: Source,
    private readonly listener: Listener,
  ) {
    const table = set(h("table", h("thead", this.head), this.body), { "aria-label": "Runs" });
    this.node = set(h("div.scroll.runs", table), { tabindex: 0 });
    this.node.addEventListener("pointerleave", () => listener.light(null));
    this.body.addEventListener("pointerenter", () => (this.isPointedAt = true));
    this.body.addEventListener("pointerleave", () => (this.isPointedAt = false));
  }

  /** Until the reader sorts it, the best result leads, unless the rows would keep moving. */
  update(rows: Row[], metrics: Metric[], result: Metric | undefined, isAtRest: boolean): void {
    const runs = rows.flatMap((row) => row.runs);
    const grouped = rows.some((row) => row.members);
    const leading = [...metrics].sort((a, b) => Number(b === result) - Number(a === result));
    const columns = columnsOf(grouped ? [] : differing(runs), leading);
    const best = result && { title: `best ${result.title}`, sign: result.lower_is_better ? 1 : -1 };
    const order = this.order ?? (isAtRest ? best : null);
    const sorter = columnsOf(differing(runs), [...leading, ...(result ? [result] : [])]).find(
      ({ title }) => title === order?.title,
    );
    const places = new Map(this.isPointedAt ? this.ids.map((id, i) => [id, i]) : []);
    const place = (row: Row) => places.get(row.id) ?? places.size;
    const sorted = (some: Row[]) =>
      some
        .map((row) => ({ row, value: sorter?.cell(row).value }))
        .sort((a, b) => place(a.row) - place(b.row) || compare(a.value, b.value, order?.sign))
        .map(({ row }) => row);
    const listed = sorted(rows).flatMap((row) => [
      row,
      ...(this.open.has(row.id) ? sorted(row.members ?? []) : []),
    ]);
    this.ids = listed.map(({ id }) => id);
    this.lines = new Map(this.ids.map((id) => [id, this.lines.get(id) ?? this.line(id)]));
    this.node.classList.toggle("live", !isAtRest && this.source.steering === "sure");
    for (const row of listed) this.fill(this.lines.get(row.id)!, row, columns, grouped);
    arrange(
      this.head,
      columns.map((column) => this.heading(column, order)),
    );
    arrange(
      this.body,
      [...this.lines.values()].map(({ node }) => node),
    );
    this.light(this.lit);
  }

  light(id: string | null): void {
    this.lit = id;
    for (const row of this.node.querySelectorAll<HTMLElement>("[data-row]"))
      row.classList.toggle("lit", row.dataset.row === id);
  }

  private line(id: string): Line {
    const box = set(h("input"), { type: "checkbox" });
    box.addEventListener("change", () => this.listener.toggle(id));
    const opener = button("", () => {
      if (!this.open.delete(id)) this.open.add(id);
      this.listener.change();
    });
    const stop = set(
      button("Stop", () => void this.stop(line.run!)),
      { class: "stop" },
    );
    const label = h("label", box, h("i"), h("span"));
    const node = set(h("tr", h("td.label", h("div", stop, opener, label))), { "data-row": id });
    node.addEventListener("pointerenter", () => this.listener.light(id));
    const line: Line = { node, box, opener, stop, label };
    return line;
  }

  private fill(line: Line, row: Row, columns: Column[], grouped: boolean): void {
    const { id, name, members } = row;
    const { node, box, opener, stop, label } = line;
    const running = row.runs.filter(({ status, progress }) => {
      return status === "running" && progress.controls.includes("stop");
    });
    const run = (line.run = members ? undefined : running[0]);
    const fate = run && this.stopped.get(run.progress.fit);
    stop.hidden = !run || !!fate || this.source.steering !== "sure";
    stop.ariaLabel = `Stop ${name}`;
    opener.hidden = !members;
    write(opener, members ? (this.open.has(id) ? "▾" : "▸") : "");
    set(opener, { "aria-label": `Runs of ${name}`, "aria-expanded": `${this.open.has(id)}` });
    box.checked = row.shown;
    const { className, style } = swatch(row.style);
    set(label.children[1]!, { class: className, style: style.cssText });
    write(label.lastElementChild!, name);
    node.classList.toggle("member", grouped && !members);
    const cells = columns.map((column, c) => {
      const { text, tip } = column.cell(row);
      const cell = set(node.children[c] ?? h("td"), { class: column.kind, title: tip ?? text });
      if (c) write(cell, c === 1 && fate ? `${text} (${fate})` : text);
      return cell;
    });
    arrange(node, cells);
  }

  private async stop(run: RunView): Promise<void> {
    const { fit } = run.progress;
    this.stopped.set(fit, "stopping");
    this.listener.change();
    await this.source
      .order(run, { action: "stop" })
      .catch((error: Error) => this.stopped.set(fit, error.message));
    this.listener.change();
  }

  private heading({ title, kind }: Column, order: typeof this.order | undefined): HTMLElement {
    const heading = remember(this.headings, `${kind} ${title}`, () => {
      const sort = button("", () => {
        this.order = { title, sign: heading.ariaSort === "ascending" ? -1 : 1 };
        this.listener.change();
      });
      return h(`th.${kind}`, sort);
    }) as HTMLElement;
    const sign = order?.title === title ? order.sign : 0;
    write(heading.firstElementChild!, title + (sign ? (sign > 0 ? " ↑" : " ↓") : ""));
    heading.ariaSort = sign ? (sign > 0 ? "ascending" : "descending") : "none";
    return heading;
  }
}

/** A run's best value, and its step. */
export function bestOf(run: RunView, { title, lower_is_better }: Metric): number[] | undefined {
  return run.extremes.get(title)?.slice(lower_is_better ? 0 : 2);
}

function columnsOf(settings: string[], metrics: Metric[]): Column[] {
  const plain = (value: string | number | undefined, text = `${value ?? ""}`) => ({ value, text });
  const steps = ({ runs }: Row) => {
    const sound = runs.filter((run) => !run.diverged);
    const own = (sound.length ? sound : runs).map((run) => run.step);
    const ends = new Set([Math.min(...own), Math.max(...own)]);
    return plain(Math.max(...own), [...ends].map(whole).join("–"));
  };
  return [
    { title: "run", kind: "label", cell: (row) => plain(row.name) },
    { title: "status", kind: "label", cell: (row) => plain(status(row)) },
    ...settings.map((key): Column => {
      return { title: key, kind: "config", cell: ({ runs }) => plain(runs[0]!.config.get(key)) };
    }),
    { title: "step", kind: "figure", cell: steps },
    ...metrics.flatMap((metric): Column[] => {
      const last = (run: RunView) =>
        run.series.filter(({ chart }) => chart === metric.title).map((series) => series.last);
      return [
        {
          title: `best ${metric.title}`,
          kind: "figure",
          cell: (row) => figure(row, (run) => bestOf(run, metric)),
        },
        { title: `last ${metric.title}`, kind: "figure", cell: (row) => figure(row, last) },
      ];
    }),
  ];
}

function status({ runs, members }: Row): string {
  const fates = runs.map((run) => run.status);
  const count = (fate: string) => (members ? `${fates.filter((one) => one === fate).length} ` : "");
  const kinds = new Set(runs.map((run) => run.kind).filter(Boolean)).size;
  const said = [...new Set(fates)].map((fate) => `${statusSign(fate)} ${count(fate)}${fate}`);
  return said.join(", ") + (kinds > 1 ? `; mixes ${kinds} recipes` : "");
}

function figure({ runs, members }: Row, of: (run: RunView) => number[] | undefined): Cell {
  const found = runs.filter((run) => !(members && run.diverged)).map((run) => of(run) ?? []);
  const values = found.flatMap((own) => own.slice(0, 1));
  if (!values.length) return { value: undefined, text: "" };
  if (!members) {
    const [value, step] = found[0]!;
    const at = step === undefined ? "" : ` at step ${whole(step)}`;
    return { value, text: number(value!), tip: exact(value!) + at };
  }
  const { mean, spread, count } = moments(values);
  const text = (write: typeof exact) => (count > 1 ? ` ± ${write(spread)}` : "");
  const tip = `${exact(mean)}${text(exact)}, of ${count}`;
  return { value: mean, text: number(mean) + text((value) => number(value, 2)), tip };
}
