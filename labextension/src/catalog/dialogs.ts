/** Tagging, renaming, annotating and deleting the selected runs. */

import { button, h, set, write } from "../dom";
import { whole } from "../format";
import type { Entry, Routes } from "./routes";

const NAMED = 8;

/** If it returns a string, the reader is told that. */
type Work = (entry: Entry) => Promise<unknown>;

export class Dialogs {
  readonly node = h("dialog");
  /** The runs that are no longer at their paths. */
  private gone: Entry[] = [];

  constructor(
    private readonly routes: Routes,
    private readonly onChange: (gone: Entry[]) => Promise<void>,
  ) {
    this.node.toggleAttribute("data-lm-suppress-shortcuts", true);
  }

  tag(entries: Entry[]): void {
    const shared = entries[0]!.tags.filter((tag) => entries.every((one) => one.tags.includes(tag)));
    const input = Object.assign(h("input"), { value: shared.join(", ") });
    const others = entries.length > 1 && h("p", "Tags that only some of them have stay.");
    const fields = [h("label", "Tags, with commas between them", input), others];
    this.ask(`Tag ${what(entries)}`, fields, "Save", entries, async (entry) => {
      const add = input.value.split(",").flatMap((tag) => tag.trim() || []);
      const remove = shared.filter((tag) => !add.includes(tag));
      await this.routes.change("tag", entry, { add, remove });
    });
  }

  async edit(entry: Entry): Promise<void> {
    const title = `Edit ${entry.label}`;
    const before = await this.routes.marks(entry).catch((error: Error) => error);
    if (before instanceof Error)
      return this.ask(title, [h("p", before.message)], "Close", [], async () => {});
    const name = Object.assign(h("input"), { value: before.name, disabled: entry.foreign });
    const notes = Object.assign(h("textarea"), { value: before.notes, rows: 6 });
    const shown = { name: name.value, notes: notes.value }; // as the fields have normalized them
    const fields = [h("label", "Name", name), h("label", "Notes", notes)];
    this.ask(title, fields, "Save", [entry], async () => {
      const after = {
        name: name.value === shown.name ? before.name : name.value,
        notes: notes.value === shown.notes ? before.notes : notes.value,
      };
      await this.routes.change("edit", entry, { before, after });
      if (after.name !== before.name) this.gone.push(entry);
    });
  }

  delete(entries: Entry[], hidden: Entry[]): void {
    const names = [...new Set([...hidden, ...entries])].map(
      (one) => one.label + (hidden.includes(one) ? " (hidden by the filter)" : ""),
    );
    const fields = [
      h("p", some(names)),
      h("p", "Metrics and checkpoints are removed for good. Files of your own stay."),
    ];
    this.ask(`Delete ${what(entries)}?`, fields, "Delete", entries, async (entry) => {
      const { left } = await this.routes.change<{ left: string[] }>("delete", entry);
      this.gone.push(entry);
      if (left.length) return `${entry.path} stays, with ${left.slice(0, NAMED).join(", ")}.`;
    });
  }

  private ask(
    title: string,
    fields: (HTMLElement | false)[],
    verb: string,
    entries: Entry[],
    work: Work,
  ): void {
    const report = set(h("p"), { role: "alert" });
    const cancel = button("Cancel", () => this.node.close());
    const confirm = h("button", verb);
    const form = h("form", h("h3", title), ...fields, report, h("div", cancel, confirm));
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      confirm.disabled = true;
      const said: string[] = [];
      for (const [i, entry] of entries.entries()) {
        if (!this.node.open || !form.isConnected) break;
        if (entries.length > NAMED) write(report, `${whole(i)} of ${whole(entries.length)}`);
        said.push(`${(await work(entry).catch((error: Error) => error.message)) ?? ""}`);
      }
      await this.onChange(this.gone.splice(0));
      write(report, some(said.filter(Boolean)));
      write(cancel, "Close");
      confirm.disabled = verb === "Delete";
      if (!report.textContent && form.isConnected) this.node.close();
    });
    this.node.replaceChildren(form);
    this.node.ariaLabel = title;
    this.node.showModal();
  }
}

function what(entries: Entry[]): string {
  return entries.length > 1 ? `${whole(entries.length)} runs` : entries[0]!.label;
}

function some(lines: string[]): string {
  const more = lines.length > NAMED ? [`and ${whole(lines.length - NAMED)} more`] : [];
  return [...lines.slice(0, NAMED), ...more].join("\n");
}
