/** The one dashboard: in a widget, a saved output, a report, and a JupyterLab tab. */

import plotStyles from "uplot/dist/uPlot.min.css";

import { Changes } from "./changes";
import type { Cursor } from "../charts/chart";
import { Charts } from "../charts/charts";
import { Comparison } from "../comparison/comparison";
import { valueAt } from "../charts/curves";
import { Diff } from "../comparison/diff";
import { arrange, h, set, write } from "../dom";
import { Explanations } from "./explanations";
import { Header } from "./header";
import { Layers } from "../tensors/layers";
import { Replicas } from "./replicas";
import type { RunView, Snapshot, Source } from "../snapshot";
import styles from "./style.css";
import { Tensors } from "../tensors/tensors";

const READ_AFTER = 80; // milliseconds for which the cursor rests

export class Dashboard {
  /** Why the run is no longer followed, if it is not. */
  lost = "";
  private readonly problem = set(h("p.problem"), { role: "alert" });
  private readonly root = h("div.dashboard");
  private readonly header: Header;
  private readonly charts: Charts;
  private readonly replicas = new Replicas();
  private readonly changes = new Changes();
  private readonly tensors: Tensors;
  private readonly explanations: Explanations;
  private readonly layers: Layers;
  private readonly comparison: Comparison;
  private readonly diff = new Diff();
  private readonly cards = h("div.cards");
  private readonly settings = h("div.settings");
  private readonly details = h(
    "details",
    h("summary", "Config, recipe and provenance"),
    this.settings,
  );
  private snapshot!: Snapshot;
  /** The answer to the zoom and the filter, where the source can give more than the snapshot. */
  private detail: Snapshot | null = null;
  private asked = 0;
  private waiting = false;
  /** Since it was asked for, the detail's runs have changed. */
  private isStale = false;
  /** Why the last query has failed, if it has. */
  private failure = "";
  private readonly source: Source;
  private cursor: Cursor | null = null;
  /** The runs around the cursor's step, from the source. */
  private read: Snapshot | null = null;

  constructor(host: HTMLElement, given: Source, { isReport = false } = {}) {
    const source: Source = (this.source = {
      get canQuery() {
        return given.canQuery;
      },
      get steering() {
        return given.steering;
      },
      get interrupt() {
        return given.interrupt;
      },
      query: (query) => this.telling(given.query(query)),
      order: (run, order) => given.order(run, order),
      explain: (run, step) => given.explain(run, step),
    });
    this.header = new Header(source, isReport);
    this.explanations = new Explanations(source);
    const choose = (step: number) => this.snapshot.compare || void this.explanations.ask(step);
    this.layers = new Layers(choose);
    this.tensors = new Tensors(source, () => this.render());
    const point = (cursor: Cursor | null) => void this.point(cursor);
    this.charts = new Charts({ refocus: () => void this.refocus(), point, choose }, source);
    const light = (id: string | null) => this.light(id);
    this.comparison = new Comparison(source, { change: () => this.render(), light });
    this.details.open = isReport;
    // A canvas does not follow the theme. A change of it ends a transition of the root's colour.
    this.root.addEventListener(
      "transitionend",
      ({ target }) => target === this.root && this.render(),
    );
    // JupyterLab's one-key commands must not run while one types here, but Ctrl+S must.
    const onKey = ({ ctrlKey, metaKey, shiftKey, key }: KeyboardEvent) => {
      const isCommand = ctrlKey || metaKey || (shiftKey && key === "Enter");
      const typing =
        host.shadowRoot!.activeElement?.matches("[type=search], [type=number]") && key !== "s";
      host.toggleAttribute("data-lm-suppress-shortcuts", !isCommand || !!typing);
    };
    host.addEventListener("focusin", () => addEventListener("keydown", onKey, true));
    host.addEventListener("focusout", () => removeEventListener("keydown", onKey, true));
    host.attachShadow({ mode: "open" }).append(h("style", plotStyles + styles), this.root);
  }

  update(snapshot: Snapshot): void {
    const before = this.snapshot as Snapshot | undefined;
    const isOther = !before || histories(before) !== histories(snapshot);
    this.snapshot = snapshot;
    if (isOther) {
      [this.detail, this.read, this.cursor] = [null, null, null];
      this.tensors.forget();
      return void this.refocus();
    }
    const end = this.charts.steps?.[1] ?? Infinity;
    this.isStale ||= snapshot.runs.some((run, i) => mayChange(before.runs[i]!, run, end));
    if (this.isStale && !this.waiting) void this.refocus();
    else this.render();
  }

  lose(why: string): void {
    if (why === this.lost) return;
    this.lost = why;
    if (this.snapshot) this.render();
    else write(this.root.appendChild(this.problem), why);
  }

  destroy(): void {
    this.charts.destroy();
  }

  /** A part whose query fails does without the answer, and the dashboard says why. */
  private async telling(answer: Promise<Snapshot>): Promise<Snapshot> {
    try {
      this.failure = "";
      return await answer;
    } catch (error) {
      this.failure = `The details could not be read: ${(error as Error).message}`;
      throw error;
    } finally {
      this.renderProblems();
    }
  }

  private renderProblems(): void {
    write(this.problem, [this.lost || this.failure, ...this.snapshot.notes].join(" ").trim());
  }

  private async refocus(): Promise<void> {
    const { steps, filter } = this.charts;
    const number = ++this.asked;
    const needed = this.source.canQuery && (steps || (filter && this.snapshot.left_out));
    [this.isStale, this.waiting] = [false, !!needed];
    if (!needed) this.detail = null;
    this.render();
    if (!needed) return;
    const answer = await this.source.query({ steps, filter }).catch(() => null);
    if (number !== this.asked) return;
    // The answer may be of runs that the next snapshot will bring.
    const runs = (own: Snapshot) => `${own.runs.map(({ id, name }) => [id, name])}`;
    [this.waiting, this.detail] = [
      false,
      answer && runs(answer) === runs(this.snapshot) ? answer : null,
    ];
    if (this.isStale) void this.refocus();
    else this.render();
  }

  private async point(cursor: Cursor | null): Promise<void> {
    if (
      cursor &&
      cursor.step === this.cursor?.step &&
      cursor.line.label === this.cursor.line.label &&
      cursor.line.series.key === this.cursor.line.series.key
    )
      return;
    [this.cursor, this.read] = [cursor, null];
    if (this.snapshot.compare) this.light(cursor?.line.id ?? null);
    this.renderCursor();
    const { runs } = this.detail ?? this.snapshot;
    if (
      !cursor ||
      !this.source.canQuery ||
      this.snapshot.compare ||
      !runs.some((run) => run.series.some((one) => one.means))
    )
      return;
    await new Promise((resolve) => setTimeout(resolve, READ_AFTER));
    if (cursor !== this.cursor) return;
    const { step, line } = cursor;
    const read = await this.source
      .query({ steps: [step, step], filter: this.charts.filter })
      .catch(() => null);
    const lookUp = ({ run, series: { key } }: Cursor["line"]) => {
      const series = read?.runs[run]?.series.find((one) => one.key === key);
      return series && valueAt(series, step);
    };
    // The run may have gone back since, and then has other values at this step.
    if (cursor !== this.cursor || !Object.is(lookUp(line), valueAt(line.series, step))) return;
    [cursor.read, this.read] = [lookUp, read];
    this.renderCursor();
  }

  private light(id: string | null): void {
    this.comparison.light(id);
    this.charts.light(id);
  }

  private render(): void {
    const { snapshot, charts } = this;
    const run = snapshot.runs[0];
    const shown = this.detail ?? snapshot;
    this.renderProblems();
    this.changes.update(snapshot.runs, snapshot.compare);
    if (snapshot.compare || !run) {
      const { comparison, problem, changes, details } = this;
      comparison.update(snapshot.left_out ? shown : snapshot, charts.filter);
      this.diff.update(snapshot.diff);
      const middle = [comparison.node, this.diff.node, charts.node, comparison.effects.node];
      arrange(this.root, [comparison.title, problem, ...middle, changes.node, details]);
      charts.update(snapshot, shown, (own, filter) => comparison.lines(own, filter));
    } else {
      this.header.update(run, !!this.lost);
      const tensors = this.tensors.update(
        (snapshot.left_out ? shown : snapshot).runs[0]!.tensors,
        charts.filter,
      );
      arrange(this.cards, [this.replicas.node, this.changes.node, ...tensors]);
      this.explanations.update(run);
      const layers = shown.runs[0]?.layers ?? null;
      const middle = [
        charts.node,
        this.explanations.node,
        ...(layers ? [this.layers.node] : []),
        this.cards,
      ];
      arrange(this.root, [this.header.node, this.problem, ...middle, this.details]);
      this.layers.update(layers);
      charts.update(snapshot, shown);
    }
    this.renderCursor();
    const sections = settings(snapshot);
    if (sections.map((one) => one.textContent).join("") !== this.settings.textContent) {
      this.settings.replaceChildren(...sections);
    }
    this.details.hidden = !this.settings.children.length;
  }

  private renderCursor(): void {
    const { cursor, charts } = this;
    const { runs, compare } =
      ((cursor || this.snapshot.left_out > 0) && this.detail) || this.snapshot;
    charts.point(cursor);
    if (!compare && runs[0])
      this.replicas.update(runs[0], charts.filter, cursor?.step ?? null, this.read?.runs[0]);
  }
}

function histories({ runs }: Snapshot): string {
  return JSON.stringify(runs.map(({ history, name }) => [history, name]));
}

/** Whether a run may have new values up to a step. A fit that has gone past it has none. */
function mayChange(before: RunView, now: RunView, step: number): boolean {
  return before.version !== now.version && (before.step <= step || now.step <= before.step);
}

/** In a comparison, what all runs share stands once. */
function settings({ runs, compare }: Snapshot): HTMLElement[] {
  type Pair = [string, string];
  const own = (run: RunView): Pair[] => [...run.config, ...run.provenance];
  const isShared = ([key, value]: Pair) =>
    runs.every((run) => (run.config.get(key) ?? run.provenance.get(key)) === value);
  const groups = runs.slice(-24).flatMap((run, i): [string, Pair[]][] =>
    compare
      ? [
          ["All runs", i ? [] : own(run).filter(isShared)],
          [run.name, own(run).filter((pair) => !isShared(pair))],
        ]
      : [
          ["Config", [...run.config]],
          ["Recipe", [...run.recipe]],
          ["Provenance", [...run.provenance]],
        ],
  );
  const sections = groups
    .filter(([, pairs]) => pairs.length)
    .map(([title, pairs]) => {
      const items = pairs.flatMap(([key, value]) => [h("dt", key), h("dd", value)]);
      return h("section", h("h3", title), h("dl", ...items));
    });
  const listings = runs
    .filter((run) => run.code)
    .slice(-24)
    .map((run) => {
      const title = h("h3", compare ? `Code of ${run.name}` : "Code");
      return h("section.code", title, set(h("pre", run.code), { tabindex: 0 }));
    });
  return [...sections, ...listings];
}
