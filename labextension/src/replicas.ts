/** A row per replica and a column per metric, at the latest step or the one under the cursor. */

import { nearest } from "./curves";
import { arrange, h, set, write } from "./dom";
import { aligned, whole } from "./format";
import type { ReplicaColumn, RunView } from "./snapshot";

const SIGNS = { high: "▲", low: "▼", "not finite": "!" };
const WORDS = { high: "stays above the others", low: "stays below the others" };
const ROWS_IN_VIEW = 10;

export class Replicas {
  readonly node: HTMLElement;
  private readonly head = h("tr");
  private readonly body = h("tbody");
  private readonly foot = h("tr");
  private readonly note = h("p.note");
  private readonly frame: HTMLElement;
  private readonly rows: HTMLElement[] = [];

  constructor() {
    const table = h("table", h("thead", this.head), this.body, h("tfoot", this.foot));
    table.ariaLabel = "Replicas";
    this.frame = set(h("div.scroll", table), { tabindex: 0 });
    this.node = h("section.replicas", h("h3", "Replicas"), this.frame, this.note);
  }

  update(run: RunView, filter: string, step: number | null, pointedKey?: string): void {
    const columns = run.replicas.filter((column) => column.key.toLowerCase().includes(filter));
    const { devices, memory } = run.progress;
    const scalarsOnly = !run.replicas.length && run.series.length > 0 && devices.length > 1;
    this.node.hidden = !columns.length && !scalarsOnly;
    this.frame.hidden = !columns.length;
    if (!columns.length) {
      return write(
        this.note,
        "For values per replica, return one value per example from loss_fn, not the mean.",
      );
    }
    const steps = chooseSteps(columns, step, pointedKey);
    const cells = columns.map((column, c) => values(column, steps[c]!));
    const count = Math.max(...columns.map(width));
    const strays = columns.flatMap((column) =>
      column.strays.map((stray) => ({ ...stray, column })),
    );
    const stray = new Set(strays.map(({ replica }) => replica));
    const extra = memory.length ? ["memory"] : [];

    fill(this.head, "th", [
      "replica",
      "device",
      ...columns.map((c, i) => `${c.key}\nstep ${whole(steps[i]!)}`),
      ...extra,
    ]);
    const order = [...Array(count).keys()];
    if (count > ROWS_IN_VIEW) order.sort((a, b) => Number(stray.has(b)) - Number(stray.has(a)));
    const rows = order.map((r) => {
      const row = (this.rows[r] ??= h("tr"));
      const reasons = columns.map((column) => column.strays.find((s) => s.replica === r)?.reason);
      const texts = cells.map((cell, c) => {
        const value = cell?.replicas[r] ?? NaN;
        const broken =
          !!cell && !Number.isFinite(value) && (!Number.isNaN(value) || Number.isNaN(cell.overall));
        if (broken || reasons[c] === "not finite") reasons[c] = broken ? "not finite" : undefined;
        if (!cell || (Number.isNaN(value) && !broken)) return cell ? "–" : "·";
        return (reasons[c] ? `${SIGNS[reasons[c]]} ` : "") + cell.format(value);
      });
      fill(row, "td", [
        `${r}`,
        devices[r] ?? "",
        ...texts,
        ...extra.map(() => gibibytes(memory[r])),
      ]);
      cells.forEach((cell, c) => {
        const element = row.children[c + 2] as HTMLElement;
        const share = cell ? Math.abs(cell.replicas[r] ?? 0) / cell.largest : 0;
        element.style.setProperty("--share", `${Number.isFinite(share) ? 100 * share : 0}%`);
        element.className = reasons[c] ? "meter stray" : "meter";
      });
      row.className = reasons.some(Boolean) ? "stray" : "";
      return row;
    });
    arrange(this.body, rows);
    fill(this.foot, "td", [
      "all",
      "",
      ...cells.map((cell) => (cell ? cell.format(cell.overall) : "·")),
      ...extra.map(() => ""),
    ]);

    const notes = strays.slice(0, 2).map(({ replica, reason, column }) => {
      const what = reason === "not finite" ? "is not finite" : WORDS[reason];
      return `${SIGNS[reason]} Replica ${replica} ${what} in ${column.key}.`;
    });
    if (count > ROWS_IN_VIEW)
      notes.push(
        `${count} replicas${stray.size ? `; ${stray.size} standing out, listed first` : ""}.`,
      );
    if (cells.includes(null)) notes.push("· was thinned out here.");
    write(this.note, notes.join("\n"));
  }
}

function width(column: ReplicaColumn): number {
  return column.values.length / column.steps.length;
}

/** The columns of one set show one step: the kept one that is nearest to the cursor. */
function chooseSteps(columns: ReplicaColumn[], step: number | null, key?: string): number[] {
  const pointed = columns.find((column) => column.key === key);
  return columns.map((column) => {
    if (step === null) return column.steps.at(-1)!;
    const { steps } = pointed?.group === column.group ? pointed : column;
    return steps[nearest(steps, step)]!;
  });
}

function values(column: ReplicaColumn, step: number) {
  const i = nearest(column.steps, step);
  if (column.steps[i] !== step) return null;
  const replicas = column.values.subarray(i * width(column), (i + 1) * width(column));
  const largest = Math.max(...Array.from(replicas, Math.abs).filter(Number.isFinite));
  const overall = column.overall[i]!;
  return { replicas, largest, overall, format: aligned([...replicas, overall]) };
}

function fill(row: HTMLElement, tag: "th" | "td", texts: string[]): void {
  const cells = texts.map((text, i) => {
    const cell = row.children[i] ?? h(tag);
    write(cell, text);
    return cell;
  });
  arrange(row, cells);
}

function gibibytes([peak, limit]: [number, number] = [0, 0]): string {
  const amounts = (limit ? [peak, limit] : [peak]).map((bytes) => (bytes / 2 ** 30).toFixed(1));
  return peak ? `${amounts.join(" / ")} GiB` : "–";
}
