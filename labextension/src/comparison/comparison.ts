/** Runs side by side: how they are grouped and coloured, and what each view of them gets. */

import type { Line } from "../charts/chart";
import { BY_EPOCH } from "../charts/charts";
import { arrange, button, h, set, write } from "../dom";
import { Effects } from "./effects";
import { whole } from "../format";
import { type Group, compare, differing, groupsOf, idOf, meanOf } from "./groups";
import { type Style, ramp, style } from "../palette";
import { type Row, RunTable } from "./run-table";
import type { Metric, RunView, Snapshot, Source } from "../snapshot";

export interface Listener {
  change(): void;
  /** A row, a curve or a dot is pointed at. */
  light(id: string | null): void;
}

export class Comparison {
  readonly title: HTMLElement;
  readonly node: HTMLElement;
  readonly effects: Effects;
  private readonly table: RunTable;
  private readonly count = h("b");
  private readonly note = set(h("span.note"), { role: "status" });
  private readonly stop = button("Stop the sweep", () => void this.stopSweep());
  private readonly tools = h("div.tools.grouping");
  /** Undefined until the reader has chosen. */
  private groupBy: string[] | null | undefined;
  private colourBy = "";
  private result = "";
  private readonly flipped = new Set<string>();
  /** The groups whose curves are off, and the groups' members whose own curves are on. */
  private readonly toggled = new Set<string>();
  private snapshot!: Snapshot;
  private stopping = "";
  private drawn = "";

  constructor(
    private readonly source: Source,
    private readonly listener: Listener,
  ) {
    const toggle = (id: string) => {
      if (!this.toggled.delete(id)) this.toggled.add(id);
      listener.change();
    };
    this.table = new RunTable(source, { ...listener, toggle });
    this.effects = new Effects(listener.light);
    this.title = h("div.title", this.count, this.note, this.stop);
    this.node = h("section", this.tools, this.table.node);
  }

  update(snapshot: Snapshot, filter: string): void {
    this.snapshot = snapshot;
    const { runs, sweep } = snapshot;
    const { steering, interrupt } = this.source;
    const groups = groupsOf(runs, this.keys);
    const abandoned = this.keys ? runs.filter((run) => run.abandoned).length : 0;
    const diverged = runs.filter((run) => run.diverged && !(abandoned && run.abandoned)).length;
    const grouped = this.keys ? ` in ${plural(groups.length, "group")}` : "";
    write(this.count, plural(runs.length, "run") + grouped);
    const notes = [
      sweep && `${whole(sweep.ended)} of ${whole(sweep.count)} members have ended.`,
      sweep &&
        (steering === "blocked" && !interrupt ? "Interrupt (■) stops the sweep." : this.stopping),
      this.keys && "Means ± one standard deviation.",
      diverged > 0 && `${whole(diverged)} diverged${this.keys ? ", and not averaged in" : ""}.`,
      abandoned > 0 && `${whole(abandoned)} abandoned, and in no group.`,
    ];
    write(this.note, notes.filter(Boolean).join(" "));
    this.stop.hidden = !sweep || (steering !== "sure" && !interrupt);

    const metrics = this.metrics;
    const result = metrics.find(({ title }) => title === this.result) ?? metrics[0];
    const styles = this.styles(groups);
    const members = (group: Group) => {
      const keys = differing(group.members.map((index) => runs[index]!));
      return group.members.map((index) => alone(runs, index, keys));
    };
    const row = (group: Group, own: Style, isMember = false): Row => ({
      id: group.id,
      name: group.name,
      runs: group.members.map((index) => runs[index]!),
      style: own,
      shown: this.toggled.has(group.id) === isMember,
      members: this.keys && !isMember ? members(group).map((one) => row(one, own, true)) : null,
    });
    const rows = groups.map((group, i) => row(group, styles[i]!));
    const shown = matching(metrics, filter);
    const isAtRest = !sweep && runs.every((run) => run.status !== "running");
    this.table.update(rows, shown, result, isAtRest);
    this.effects.update(rows, result);
    this.layOutTools(result);
  }

  light(id: string | null): void {
    this.table.light(id);
    this.effects.light(id);
  }

  /** A chart for each metric. A run that has diverged is drawn beside its group's mean. */
  lines({ runs, metrics }: Snapshot, filter: string): Map<string, Line[]> {
    const joined = filter.includes("+") ? filter : null;
    const titles = metrics.flatMap(({ title }) => [joined ?? title, (joined ?? title) + BY_EPOCH]);
    const charts = new Map<string, Line[]>(titles.map((title) => [title, []]));
    const kinds = matching(metrics, filter).flatMap(({ title }) =>
      [false, true].map((byEpoch) => ({ title, byEpoch })),
    );
    const groups = groupsOf(runs, this.keys);
    const styles = this.styles(groups);
    groups.forEach((group, place) => {
      for (const { title, byEpoch } of kinds) {
        const lines = charts.get((joined ?? title) + (byEpoch ? BY_EPOCH : ""))!;
        const suffix = joined ? ` (${title})` : "";
        const own = group.members.flatMap((index): Line[] => {
          const run = runs[index]!;
          const series = run.series.find(
            (one) => one.chart === title && !!one.by_epoch === byEpoch,
          );
          const { clock, changes, diverged } = run;
          const line = {
            id: idOf(run),
            label: run.name + suffix,
            style: styles[place]!,
            run: index,
          };
          return series ? [{ ...line, series, clock, changes, diverged }] : [];
        });
        const isOn = !this.toggled.has(group.id);
        const sound = own.filter((line) => !line.diverged);
        if (this.keys && isOn && sound.length) {
          const mean = meanOf(sound.map(({ series }) => series));
          lines.push({
            ...sound[0]!,
            ...mean,
            id: group.id,
            label: group.name + suffix,
            run: -1,
            changes: [],
            members: sound.length > 1 ? sound : [],
          });
        }
        const singles = own.filter((line) =>
          this.keys ? this.toggled.has(line.id!) || (isOn && line.diverged) : isOn,
        );
        lines.push(...singles.map((line) => ({ ...line, thin: !!this.keys })));
      }
    });
    return new Map([...charts].filter(([, lines]) => lines.length));
  }

  private get keys(): string[] | null {
    return this.groupBy === undefined ? this.snapshot.group_by : this.groupBy;
  }

  private get metrics(): Metric[] {
    return this.snapshot.metrics.map((metric) =>
      this.flipped.has(metric.title)
        ? { ...metric, lower_is_better: !metric.lower_is_better }
        : metric,
    );
  }

  private styles(groups: Group[]): Style[] {
    const { runs } = this.snapshot;
    if (!this.colourBy) return groups.map((_, index) => style(index, groups.length));
    const own = groups.map(({ members }) => runs[members[0]!]?.config.get(this.colourBy));
    const values = [...new Set(own)].sort(compare);
    const isOrdered = values.length > 2 && values.every((value) => Number.isFinite(Number(value)));
    return own.map((value) => {
      const index = values.indexOf(value);
      return isOrdered ? ramp(index / (values.length - 1)) : { ...style(index), dash: [] };
    });
  }

  private layOutTools(result: Metric | undefined): void {
    const { keys, metrics, listener } = this;
    const settings = [...new Set([...(keys ?? []), ...differing(this.snapshot.runs)])].slice(0, 24);
    const identity = JSON.stringify([settings, keys, metrics, result]);
    if (identity === this.drawn) return;
    this.drawn = identity;
    const chip = (label: string, isOn: boolean, next: string[] | null) => {
      const element = button(label, () => {
        this.groupBy = next;
        if (next && !next.includes(this.colourBy)) this.colourBy = "";
        this.toggled.clear();
        listener.change();
        this.tools.querySelectorAll("button")[chips.indexOf(element)]?.focus();
      });
      return set(element, { "aria-pressed": `${isOn}` });
    };
    const chips = settings.map((key) => {
      const isOn = !!keys?.includes(key);
      const next = isOn ? keys!.filter((one) => one !== key) : [...(keys ?? []), key];
      return chip(key, isOn, next.length ? next : null);
    });
    chips.push(chip("Each run", !keys, null));
    const choice = (label: string, options: string[], value: string, take: (x: string) => void) => {
      const select = h("select", ...options.map((one) => new Option(one || "each its own", one)));
      Object.assign(select, { value, ariaLabel: label });
      select.addEventListener("change", () => (take(select.value), listener.change()));
      return select;
    };
    const colour = choice(
      "Colour",
      ["", ...(keys ?? settings)],
      this.colourBy,
      (x) => (this.colourBy = x),
    );
    const parts = [h("span.note", "Group by"), ...chips, h("label", "Colour", colour)];
    if (result) {
      const titles = metrics.map(({ title }) => title);
      const flip = () => this.flipped.delete(result.title) || this.flipped.add(result.title);
      const way = choice(
        "Best is",
        ["lowest", "highest"],
        result.lower_is_better ? "lowest" : "highest",
        flip,
      );
      parts.push(
        h(
          "label",
          "Result",
          way,
          choice("Result", titles, result.title, (x) => (this.result = x)),
        ),
      );
    }
    arrange(this.tools, settings.length ? parts : parts.slice(3));
  }

  private async stopSweep(): Promise<void> {
    this.stopping = "Stopping…";
    if (this.source.interrupt) return this.source.interrupt();
    await this.source
      .order(this.snapshot.runs[0]!, { action: "stop-sweep" })
      .catch((error: Error) => (this.stopping = error.message));
    this.listener.change();
  }
}

/** Beside a `+`, a word that is a key means that key alone. */
function matching(metrics: Metric[], filter: string): Metric[] {
  const found = filter.split("+").flatMap((part) => {
    const word = part.trim();
    const named = metrics.filter(({ keys }) => keys.some((key) => key.toLowerCase() === word));
    const like = metrics.filter(({ title }) => title.toLowerCase().includes(word));
    return filter.includes("+") && (named.length || !word) ? named : like;
  });
  return metrics.filter((metric) => found.includes(metric));
}

/** A group's member, with the settings that tell it from the others unless its name does. */
function alone(runs: RunView[], index: number, keys: string[]): Group {
  const { name, config } = runs[index]!;
  const own = keys.filter((key) => config.has(key) && !name.includes(`${key}=`)).slice(0, 3);
  const settings = own.map((key) => `${key}=${config.get(key)}`).join(", ");
  return {
    id: idOf(runs[index]!),
    name: settings ? `${name} (${settings})` : name,
    members: [index],
  };
}

function plural(count: number, noun: string): string {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}
