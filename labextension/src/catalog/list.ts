/** The list of runs: JupyterLab's side panel, and the side of `nbtrain ui`. */

import { arrange, button, h, remember, set, write } from "../dom";
import { whole } from "../format";
import { Dialogs } from "./dialogs";
import styles from "./list.css";
import type { Brief, Entry, Listing, Routes } from "./routes";
import { RunRow, SweepRow } from "./rows";

const ROWS = 200;
const HELP = "Words, a status, tag:best, width=256 or lr<0.01. A minus excludes.";

export class RunList {
  readonly node = set(h("div"), { id: "nbtrain-runs" });
  running: Brief[] = [];
  private readonly search = set(h("input"), {
    type: "search",
    placeholder: "Filter: lr<0.01 running tag:best",
    title: HELP,
    "aria-label": "Filter runs",
  });
  private readonly all = set(h("input"), { type: "checkbox", "aria-label": "Select all" });
  private readonly count = set(h("span"), { role: "status" });
  private readonly clear = button("Clear", () => this.tick([...this.chosen.values()], false));
  private readonly actions: [HTMLButtonElement, (count: number) => boolean][];
  private readonly list = h("ul");
  private readonly more = button("", () => this.show(this.limit + ROWS));
  private readonly note = h("p");
  private readonly chosen = new Map<string, Entry>();
  private rows = new Map<string, RunRow>();
  private readonly sweepRows = new Map<string, SweepRow>();
  private sweeps: Listing["sweeps"] = [];
  private entries: Entry[] = [];
  private total = 0;
  private limit = ROWS;
  private version = "";
  private asked = 0;
  /** Where a range starts. */
  private anchor = "";

  constructor(
    private readonly routes: Routes,
    private readonly open: (paths: string[]) => void,
  ) {
    const dialogs = new Dialogs(routes, (gone) => {
      this.tick(gone, false);
      return this.refresh();
    });
    const chosen = () => [...this.chosen.values()];
    this.actions = [
      [button("Compare", () => open([...this.chosen.keys()])), (count) => count > 1],
      [button("Tag", () => dialogs.tag(chosen())), Boolean],
      [button("Edit", () => void dialogs.edit(chosen()[0]!)), (count) => count === 1],
      [button("Delete", () => dialogs.delete(chosen(), this.hidden())), Boolean],
    ];
    this.search.addEventListener("input", () => {
      this.limit = ROWS;
      void this.refresh();
    });
    this.all.addEventListener("change", () => this.tick(this.entries, this.all.checked));
    this.node.append(
      h("style", styles),
      h("h2", "Runs"),
      h("div.nbtrain-tools", this.search),
      h("div.nbtrain-tools", ...this.actions.map(([element]) => element)),
      h("div.nbtrain-count", this.all, this.count, this.clear),
      h("div.nbtrain-rows", this.list, this.more),
      this.note,
      dialogs.node,
    );
    this.show();
  }

  async refresh(): Promise<void> {
    const number = ++this.asked;
    try {
      const listing = await this.routes.list(this.search.value, this.version);
      if (number !== this.asked) return;
      [this.version, this.running, this.total] = [listing.version, listing.running, listing.count];
      this.sweeps = listing.sweeps;
      if (listing.runs) this.take(listing.runs);
      const empty = listing.count ? `No run matches. ${HELP}` : "No runs yet in this folder.";
      write(this.note, [!this.entries.length && empty, listing.note].filter(Boolean).join(" "));
    } catch (error) {
      write(this.note, `Cannot list the runs. ${(error as Error).message}`);
      this.running = [];
    }
    this.show();
  }

  private take(entries: Entry[]): void {
    this.entries = entries;
    const known = new Map(entries.map((entry) => [entry.path, entry]));
    for (const [path, { id }] of this.chosen) {
      const entry = known.get(path);
      if (entry?.id === id) this.chosen.set(path, entry);
      else if (entry || entries.length === this.total) this.chosen.delete(path);
    }
    this.rows = new Map([...this.rows].filter(([path]) => known.has(path)));
  }

  private hidden(): Entry[] {
    const shown = new Set(this.entries.map((entry) => entry.path));
    return [...this.chosen.values()].filter((entry) => !shown.has(entry.path));
  }

  private tick(entries: Entry[], on: boolean): void {
    for (const entry of entries) {
      if (on) this.chosen.set(entry.path, entry);
      else this.chosen.delete(entry.path);
    }
    this.show();
  }

  private show(limit = this.limit): void {
    const { entries, chosen, total } = this;
    this.limit = limit;
    const lines = this.lines();
    arrange(
      this.list,
      lines.slice(0, limit).map((line) => line()),
    );
    this.more.hidden = lines.length <= limit;
    write(this.more, `Show more (${whole(lines.length - limit)} left)`);
    const hidden = this.hidden().length;
    const ticked = chosen.size - hidden;
    this.all.checked = ticked > 0 && ticked === entries.length;
    this.all.indeterminate = ticked > 0 && ticked < entries.length;
    this.clear.hidden = !chosen.size;
    const some = entries.length < total ? `${whole(entries.length)} of ` : "";
    const parts = [
      `${some}${whole(total)} run${total === 1 ? "" : "s"}`,
      chosen.size && `${whole(chosen.size)} selected`,
      hidden && `${whole(hidden)} of them hidden by the filter`,
    ];
    write(this.count, parts.filter(Boolean).join(", "));
    for (const [element, isEnabled] of this.actions) element.disabled = !isEnabled(chosen.size);
  }

  private onTick(path: string, { shiftKey, target }: MouseEvent): void {
    const at = (own: string) => this.entries.findIndex((entry) => entry.path === own);
    const ends = [at(path), at(shiftKey && at(this.anchor) >= 0 ? this.anchor : path)];
    this.anchor = path;
    const range = this.entries.slice(Math.min(...ends), Math.max(...ends) + 1);
    this.tick(range, (target as HTMLInputElement).checked);
  }

  /** What draws each line. A sweep is one, unless it is opened or the reader is searching. */
  private lines(): (() => HTMLElement)[] {
    const sweeps = new Map(this.search.value.trim() ? [] : this.sweeps.map((x) => [x.path, x]));
    const groups = new Map<string, Entry[]>();
    for (const entry of this.entries) {
      const folder = entry.path.slice(0, entry.path.lastIndexOf("/"));
      remember(groups, sweeps.has(folder) ? folder : entry.path, () => []).push(entry);
    }
    return [...groups].flatMap(([path, members]) => {
      const own = members.map((entry) => () => this.row(entry, sweeps.has(path)));
      if (!sweeps.has(path)) return own;
      const row = remember(this.sweepRows, path, () => this.sweepRow(path));
      const ticked = members.filter((entry) => this.chosen.has(entry.path)).length;
      const head = () => row.update(members, sweeps.get(path)!.progress, ticked);
      return row.isOpen ? [head, ...own] : [head];
    });
  }

  private sweepRow(path: string): SweepRow {
    return new SweepRow(path, {
      open: () => this.open([path]),
      tick: (members, on) => this.tick(members, on),
      change: () => this.show(),
      stop: (member) => this.routes.order(member, { action: "stop-sweep" }),
    });
  }

  private row(entry: Entry, isMember: boolean): HTMLElement {
    const { path } = entry;
    const row = remember(this.rows, path, () => {
      return new RunRow(
        () => this.open([path]),
        (event) => this.onTick(path, event),
      );
    });
    const now = this.running.find((one) => one.path === path) ?? entry;
    return row.update(entry, now, this.chosen.has(path), isMember);
  }
}
