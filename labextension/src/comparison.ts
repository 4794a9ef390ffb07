/** Runs side by side: a sortable table of the config values that differ, and the last metrics. */

import { arrange, button, h, set } from "./dom";
import { number, statusSign, whole } from "./format";
import { style, swatch } from "./palette";
import type { RunView } from "./snapshot";

interface Column {
  title: string;
  kind: "label" | "config" | "figure";
  value: (run: RunView) => string | number | undefined;
  text?: (run: RunView) => string;
}

export class Comparison {
  readonly node = set(h("div.scroll.runs"), { tabindex: 0 });
  /** The positions of the runs whose curves are off. */
  readonly hidden = new Set<string>();
  private order: { column: number; sign: number } | null = null;
  private drawn = "";

  constructor(private readonly onChange: () => void) {}

  update(runs: RunView[], filter: string): void {
    const columns = columnsOf(runs, filter);
    const rows = runs.map((run, index) => ({ run, index }));
    const sorter = this.order && columns[this.order.column];
    if (sorter)
      rows.sort((a, b) => compare(sorter.value(a.run), sorter.value(b.run), this.order!.sign));
    const texts = rows.map(({ run }) =>
      columns.map((c) => c.text?.(run) ?? `${c.value(run) ?? ""}`),
    );
    const identity = JSON.stringify([texts, this.order]);
    if (identity === this.drawn) return;
    this.drawn = identity;

    const body = rows.map(({ run, index }, r) => {
      const cells = texts[r]!.map((text, c) =>
        set(h(`td.${columns[c]!.kind}`, text), { title: text }),
      );
      cells[0]!.replaceChildren(
        h("label", this.checkbox(run, index), swatch(style(index)), run.name),
      );
      return h("tr", ...cells);
    });
    const head = h("thead", h("tr", ...columns.map((column, c) => this.heading(column, c))));
    const focused = this.node.querySelector<HTMLElement>(":focus")?.dataset.id;
    arrange(this.node, [set(h("table", head, h("tbody", ...body)), { "aria-label": "Runs" })]);
    if (focused) this.node.querySelector<HTMLElement>(`[data-id="${focused}"]`)?.focus();
  }

  private heading({ title, kind }: Column, column: number): HTMLElement {
    const sign = this.order?.column === column ? this.order.sign : 0;
    const sort = button(title + (sign ? (sign > 0 ? " ↑" : " ↓") : ""), () => {
      this.order = { column, sign: sign > 0 ? -1 : 1 };
      this.onChange();
    });
    const direction = sign ? (sign > 0 ? "ascending" : "descending") : "none";
    return set(h(`th.${kind}`, set(sort, { "data-id": `c${column}` })), { "aria-sort": direction });
  }

  private checkbox(run: RunView, index: number): HTMLElement {
    const box = set(h("input"), { type: "checkbox", "data-id": `r${index}` });
    box.disabled = !run.series.length;
    box.checked = !box.disabled && !this.hidden.has(`${index}`);
    box.addEventListener("change", () => {
      if (!this.hidden.delete(`${index}`)) this.hidden.add(`${index}`);
      this.onChange();
    });
    return box;
  }
}

function columnsOf(runs: RunView[], filter: string): Column[] {
  const keys = (of: (run: RunView) => Map<string, unknown>) => [
    ...new Set(runs.flatMap((run) => [...of(run).keys()])),
  ];
  const differs = (key: string) => new Set(runs.map((run) => run.config.get(key))).size > 1;
  const status = (run: RunView) => `${statusSign(run.status)} ${run.status}`;
  return [
    { title: "run", kind: "label", value: (run) => run.name },
    { title: "status", kind: "label", value: (run) => run.status, text: status },
    ...keys((run) => run.config)
      .filter(differs)
      .map((key): Column => ({ title: key, kind: "config", value: (run) => run.config.get(key) })),
    { title: "step", kind: "figure", value: (run) => run.step, text: (run) => whole(run.step) },
    ...keys((run) => run.summary)
      .filter((key) => key.toLowerCase().includes(filter))
      .slice(0, 24)
      .map((key): Column => ({
        title: key,
        kind: "figure",
        value: (run) => run.summary.get(key),
        text: (run) => (run.summary.has(key) ? number(run.summary.get(key)!) : ""),
      })),
  ];
}

/** Numbers by their size, also in text. What is missing goes last in both directions. */
function compare(a: string | number | undefined, b: typeof a, sign: number): number {
  const missing = (value: typeof a) => Number(value === undefined || Number.isNaN(value));
  if (missing(a) || missing(b)) return missing(a) - missing(b);
  const difference = Number(a) - Number(b);
  return (
    sign *
    (Number.isNaN(difference) ? `${a}`.localeCompare(`${b}`, "en", { numeric: true }) : difference)
  );
}
