/** A row per replica and a column per metric, at the latest step or the one under the cursor. */

import { bisect } from "../charts/curves";
import { arrange, h, set, write } from "../dom";
import { aligned, exact, whole } from "../format";
import type { ReplicaColumn, RunView } from "../snapshot";

type Reason = "high" | "low" | "not finite" | "far";

const SIGNS = { high: "▲", low: "▼", "not finite": "!", far: "▲" };
const WORDS = {
  high: "stays above the others",
  low: "stays below the others",
  "not finite": "is not finite",
  far: "is far from the others",
};
const ROWS_IN_VIEW = 10;
const NEIGHBOURS = 32;
const LATELY = 64; // steps

interface Values {
  replicas: number[];
  overall: number;
  /** Why some replicas stand out at this step. */
  reasons: Map<number, Reason>;
}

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

  /** `read` is the run around that step, where the snapshot has left it out. */
  update(run: RunView, filter: string, step: number | null, read?: RunView): void {
    const columns = run.replicas.filter((column) => column.key.toLowerCase().includes(filter));
    const { devices, memory } = run.progress;
    const scalarsOnly = !run.replicas.length && run.series.length > 0 && devices.length > 1;
    const isAlone = run.replicas.every((column) => width(column) === 1) && !memory.length;
    this.node.hidden = (!columns.length || isAlone) && !scalarsOnly;
    this.frame.hidden = !columns.length;
    if (!columns.length) {
      return write(
        this.note,
        "For values per replica, return one value per example from loss_fn, not the mean.",
      );
    }
    const steps = columns.map((column) => step ?? column.steps.at(-1)!);
    const cells = columns.map((column, c) => {
      const more = read?.replicas.find((one) => one.key === column.key);
      return (
        valuesAt(column, steps[c]!, step !== null) ?? (more && valuesAt(more, steps[c]!, false, []))
      );
    });
    const count = Math.max(...columns.map(width));
    const stray = new Set(cells.flatMap((cell) => [...(cell?.reasons.keys() ?? [])]));
    const formats = cells.map((cell) => aligned(cell ? [...cell.replicas, cell.overall] : []));
    const largest = cells.map((cell) =>
      Math.max(...(cell?.replicas ?? []).map(Math.abs).filter(Number.isFinite)),
    );
    const extra = memory.length ? ["memory"] : [];

    const titles = columns.map((column, c) => `${column.key}\nstep ${whole(steps[c]!)}`);
    fill(this.head, "th", ["replica", "device", ...titles, ...extra]);
    const order = [...Array(count).keys()];
    const first = new Set([...stray, ...columns.flatMap((x) => x.strays.map((s) => s.replica))]);
    if (count > ROWS_IN_VIEW) order.sort((a, b) => Number(first.has(b)) - Number(first.has(a)));
    const rows = order.map((r) => {
      const row = (this.rows[r] ??= h("tr"));
      const texts = cells.map((cell, c) => {
        const [value, reason] = [cell?.replicas[r] ?? NaN, cell?.reasons.get(r)];
        return reason
          ? `${SIGNS[reason]} ${formats[c]!(value)}`
          : Number.isNaN(value)
            ? "–"
            : formats[c]!(value);
      });
      fill(row, "td", [
        `${r}`,
        devices[r] ?? "",
        ...texts,
        ...extra.map(() => gibibytes(memory[r])),
      ]);
      cells.forEach((cell, c) => {
        const element = row.children[c + 2] as HTMLElement;
        const value = cell?.replicas[r];
        const share = Math.abs(value ?? 0) / largest[c]!;
        element.style.setProperty("--share", `${Number.isFinite(share) ? 100 * share : 0}%`);
        element.className = cell?.reasons.has(r) ? "meter stray" : "meter";
        element.title = value === undefined ? "" : exact(value);
      });
      row.className = stray.has(r) ? "stray" : "";
      return row;
    });
    arrange(this.body, rows);
    const all = cells.map((cell, c) => (cell ? formats[c]!(cell.overall) : "–"));
    fill(this.foot, "td", ["all", "", ...all, ...extra.map(() => "")]);

    const notes = cells
      .flatMap((cell, c) =>
        [...(cell?.reasons ?? [])].map(
          ([r, why]) => `${SIGNS[why]} Replica ${r} ${WORDS[why]} in ${columns[c]!.key}.`,
        ),
      )
      .slice(0, 2);
    if (count > ROWS_IN_VIEW) {
      notes.push(
        `${count} replicas${first.size ? `; ${first.size} standing out, listed first` : ""}.`,
      );
    }
    const thinned = (key: string) => run.series.some((one) => one.key === key && one.means);
    if (!read && columns.some(({ key }, c) => !cells[c] && thinned(key))) {
      notes.push("A dash may be a value that was thinned out.");
    }
    write(this.note, notes.join("\n"));
  }
}

function width(column: ReplicaColumn): number {
  return column.values.length / column.steps.length;
}

/** What a replica has done lately is said only of those steps. */
function valuesAt(
  column: ReplicaColumn,
  step: number,
  pointed: boolean,
  strays = column.strays,
): Values | undefined {
  const { steps, values } = column;
  const [i, size] = [bisect(steps, step), width(column)];
  if (steps[i] !== step) return undefined;
  const [replicas, overall] = [[...values.subarray(i * size, (i + 1) * size)], column.overall[i]!];
  const reasons = new Map<number, Reason>(
    step > steps.at(-1)! - LATELY ? strays.map((x) => [x.replica, x.reason]) : [],
  );
  replicas.forEach((value, r) => {
    // A NaN is a replica without rows, unless it has reached the global value.
    if (Number.isNaN(value) ? Number.isNaN(overall) : !Number.isFinite(value))
      reasons.set(r, "not finite");
  });
  if (pointed && size > 2 && column.group === "train") {
    const around = values.subarray(Math.max(0, i - NEIGHBOURS) * size, (i + NEIGHBOURS + 1) * size);
    const ranked = (all: ArrayLike<number>) =>
      Float64Array.from(all, (x) => Math.abs(x) || 0)
        .sort()
        .reverse();
    const [[first, second], [, next]] = [ranked(replicas), ranked(around)];
    const r = replicas.findIndex((value) => Math.abs(value) === first);
    if (first! > 5 * second! && first! > 2 * next! && !reasons.has(r)) reasons.set(r, "far");
  }
  return { replicas, overall, reasons };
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
