/** The changes in the course of the runs, which the charts mark with a dashed line. */

import { h, set, write } from "../dom";
import { whole } from "../format";
import type { RunView } from "../snapshot";

export class Changes {
  readonly node: HTMLElement;
  private readonly table = set(h("table"), { "aria-label": "Changes" });
  private readonly note = h("p.note");
  private shown = "";

  constructor() {
    const frame = set(h("div.scroll", this.table), { tabindex: 0 });
    this.node = h("section.changes", h("h3", "Changes"), frame, this.note);
  }

  update(runs: RunView[], compare: boolean): void {
    const rows = runs.flatMap((run) =>
      run.changes.map(({ step, name, value }) => [run.name, whole(step), name, value]),
    );
    const more = runs.reduce((sum, run) => sum + run.more_changes, 0);
    this.node.hidden = !rows.length;
    write(this.note, more ? `${whole(more)} more are left out. See run.changes().` : "");
    // An unchanged table keeps its selection and its scroll position.
    const key = JSON.stringify(rows);
    if (key === this.shown) return;
    this.shown = key;
    const row = (tag: "th" | "td", texts: string[]) => {
      const cells = texts.map((text, i) => (i === 1 ? h(tag, text) : h(`${tag}.label`, text)));
      return h("tr", ...cells.slice(compare ? 0 : 1));
    };
    this.table.replaceChildren(
      h("thead", row("th", ["run", "after step", "change", "value"])),
      h("tbody", ...rows.map((texts) => row("td", texts))),
    );
  }
}
