/** Where two runs part, and why. See nbtrain/views/render/diff.py. */

import { h, set, textTable } from "../dom";
import type { DiffView } from "../snapshot";

export class Diff {
  readonly node = h("details.diff");
  private drawn = "";

  constructor() {
    this.node.open = true;
  }

  update(diff: DiffView | null): void {
    this.node.hidden = !diff;
    const identity = JSON.stringify(diff);
    if (!diff || identity === this.drawn) return;
    this.drawn = identity;
    const lines = diff.code.split(/(?<=\n)/).map((line) => {
      const kind = { "+": "added", "-": "removed" }[line[0] ?? ""];
      return kind ? h(`span.${kind}`, line) : line;
    });
    const parts = [
      diff.settings.length > 1 && textTable(diff.settings, 3),
      diff.code !== "" && set(h("pre", ...lines), { tabindex: 0 }),
    ];
    this.node.replaceChildren(
      h("summary", diff.sentence),
      ...diff.notes.map((note) => h("p.note", note)),
      h("div.cards", ...parts),
    );
  }
}
