/** A comparison's sortable table: the settings that differ, and each metric's best and last value. */

import { arrange, button, h, set } from "../dom";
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

export class RunTable {
  readonly node = set(h("div.scroll.runs"), { tabindex: 0 });
  private readonly open = new Set<string>();
  private readonly stopped = new Map<string, string>();
  private order: { title: string; sign: number } | null = null;
  private lit: string | null = null;
  private drawn = "";

  constructor(
    private readonly source: Source,
    private readonly listener: Listener,
  ) {
    this.node.addEventListener("pointerleave", () => listener.light(null));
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
    const sorted = (some: Row[]) =>
      sorter
        ? some
            .map((row) => ({ row, value: sorter.cell(row).value }))
            .sort((a, b) => compare(a.value, b.value, order!.sign))
            .map(({ row }) => row)
        : some;
    const listed = sorted(rows).flatMap((row) => [
      row,
      ...(this.open.has(row.id) ? sorted(row.members ?? []) : []),
    ]);
    const cells = listed.map((row) => columns.map((column) => column.cell(row)));
    const states = listed.map(({ shown, style }) => [shown, style]);
    const titles = columns.map(({ title }) => title);
    const identity = JSON.stringify([
      cells,
      states,
      titles,
      order,
      this.source.steering,
      [...this.stopped],
    ]);
    if (identity === this.drawn) return;
    this.drawn = identity;

    const body = listed.map((row, r) => {
      const own = cells[r]!.map(({ text, tip }, c) =>
        set(h(`td.${columns[c]!.kind}`, text), { title: tip ?? text }),
      );
      own[0]!.replaceChildren(this.name(row));
      own[1]!.append(...this.stopper(row));
      const element = h("tr", ...own);
      element.classList.toggle("member", grouped && !row.members);
      element.addEventListener("pointerenter", () => this.listener.light(row.id));
      return set(element, { "data-row": row.id });
    });
    const head = h("thead", h("tr", ...columns.map((column) => this.heading(column, order))));
    const focused = this.node.querySelector<HTMLElement>(":focus")?.dataset.id;
    arrange(this.node, [set(h("table", head, h("tbody", ...body)), { "aria-label": "Runs" })]);
    if (focused)
      this.node.querySelector<HTMLElement>(`[data-id="${CSS.escape(focused)}"]`)?.focus();
    this.light(this.lit);
  }

  light(id: string | null): void {
    this.lit = id;
    for (const row of this.node.querySelectorAll<HTMLElement>("[data-row]"))
      row.classList.toggle("lit", row.dataset.row === id);
  }

  private name({ id, name, style, shown, members }: Row): HTMLElement {
    const box = set(h("input"), { type: "checkbox", "data-id": `show ${id}` });
    box.checked = shown;
    box.addEventListener("change", () => this.listener.toggle(id));
    const label = h("label", box, swatch(style), h("span", name));
    if (!members) return h("div", label);
    const isOpen = this.open.has(id);
    const opener = button(isOpen ? "▾" : "▸", () => {
      if (!this.open.delete(id)) this.open.add(id);
      this.listener.change();
    });
    const attributes = { "aria-label": `Runs of ${name}`, "aria-expanded": `${isOpen}` };
    return h("div", set(opener, { ...attributes, "data-id": `open ${id}` }), label);
  }

  private stopper({ id, name, runs: [run], members }: Row): (HTMLElement | string)[] {
    const can = run!.status === "running" && run!.progress.controls.includes("stop");
    if (members || !can || this.source.steering !== "sure") return [];
    if (this.stopped.has(id)) return [` (${this.stopped.get(id)})`];
    const stop = button("Stop", async () => {
      this.stopped.set(id, "stopping");
      await this.source
        .order(run!, { action: "stop" })
        .catch((error: Error) => this.stopped.set(id, error.message));
      this.listener.change();
    });
    return [set(stop, { class: "stop", "aria-label": `Stop ${name}`, "data-id": `stop ${id}` })];
  }

  private heading({ title, kind }: Column, order: typeof this.order | undefined): HTMLElement {
    const sign = order?.title === title ? order.sign : 0;
    const sort = button(title + (sign ? (sign > 0 ? " ↑" : " ↓") : ""), () => {
      this.order = { title, sign: sign > 0 ? -1 : 1 };
      this.listener.change();
    });
    const direction = sign ? (sign > 0 ? "ascending" : "descending") : "none";
    return set(h(`th.${kind}`, set(sort, { "data-id": `sort ${title}` })), {
      "aria-sort": direction,
    });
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
  const fates = runs.map((run) => (run.diverged ? "diverged" : run.status));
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
