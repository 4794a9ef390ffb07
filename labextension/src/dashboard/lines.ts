/** A sentence, and the lines to type. Their words all come from nbtrain/tracking/read/ways.py. */

import { h, write } from "../dom";
import type { Way } from "../snapshot";

export class Lines {
  private readonly advice = h("span.note");
  private readonly code = h("code");
  private readonly later = h("span.note");
  readonly node = h("div.way", this.advice, this.code, this.later);

  constructor() {
    this.show(null);
  }

  show(way: Way | null): void {
    this.node.hidden = !way?.advice;
    this.code.hidden = !way?.lines.length;
    write(this.advice, way?.advice ?? "");
    write(this.code, way?.lines.join("\n") ?? "");
    write(this.later, way?.later ?? "");
  }
}
