/** The norms of `watch="layers"`, as one heat map of parameters by steps. */

import { roundTicks } from "../charts/axis";
import { nearest } from "../charts/curves";
import { button, h, set, write } from "../dom";
import { exact, number, whole } from "../format";
import { ALARM, style } from "../palette";
import type { LayersView, Range } from "../snapshot";
import { type Box, Surface } from "./surface";

const MAX_HEIGHT = 360;
const DECADES = 6;

export class Layers {
  readonly node: HTMLElement;
  private readonly surface = new Surface();
  private readonly frame = set(h("div.cells", this.surface.canvas), { tabindex: 0, role: "img" });
  private readonly kind = set(h("select"), { "aria-label": "Kind of norm" });
  private readonly relative = set(
    button("Relative to each one's median", () => {
      this.relative.ariaPressed = `${this.relative.ariaPressed !== "true"}`;
      this.draw();
    }),
    { "aria-pressed": "true" },
  );
  private readonly readout = set(h("p.readout"), { role: "status" });
  private readonly note = h("p.note");
  private view: LayersView | null = null;
  private box: Box = { left: 0, top: 4, width: 0, height: 0 };
  private pointed: [column: number, row: number] = [0, 0];

  constructor(choose: (step: number) => void) {
    const { frame } = this;
    const title = h("div.axes", h("b", "Layers"), this.kind, this.relative);
    this.node = h("section.layers", title, frame, this.readout, this.note);
    const explain = () => choose(this.view!.steps[this.pointed[0]]!);
    frame.ariaLabel = "Norms by parameter and step. Arrows move, and Enter explains a step.";
    this.kind.addEventListener("change", () => this.draw());
    for (const name of ["pointerdown", "pointermove"] as const)
      frame.addEventListener(name, (event) => this.onMove(event));
    frame.addEventListener("pointerup", ({ pointerType }) => pointerType === "touch" || explain());
    frame.addEventListener("keydown", (event) => {
      const moves = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };
      const move = moves[event.key as keyof typeof moves];
      if (move) this.point(this.pointed[0] + move[0]!, this.pointed[1] + move[1]!);
      else if (event.key === "Enter" && !event.shiftKey) explain();
      else return;
      event.preventDefault();
      event.stopPropagation();
    });
    new ResizeObserver(() => this.draw()).observe(frame);
  }

  update(view: LayersView | null): void {
    if (view && `${view.kinds}` !== `${this.view?.kinds}`)
      this.kind.replaceChildren(...view.kinds.map((kind) => new Option(`${kind} norm`)));
    this.view = view;
    this.draw();
  }

  private get range(): Range {
    const { steps } = this.view!;
    return [steps[0]! - 0.5, steps.at(-1)! + 0.5];
  }

  private value(column: number, row: number): number {
    const { kinds, names, values } = this.view!;
    return values[(column * kinds.length + this.kind.selectedIndex) * names.length + row]!;
  }

  private draw(): void {
    const { view, surface, frame } = this;
    const width = frame.clientWidth;
    if (!view || !width) return;
    const { names, steps } = view;
    const isRelative = this.relative.ariaPressed === "true";
    const rows = names.map((_, row) => {
      const own = Array.from(steps, (_, column) => this.value(column, row));
      const sorted = own.filter((value) => value > 0 && value < Infinity).sort((a, b) => a - b);
      const median = (isRelative && sorted[sorted.length >> 1]) || 1;
      return own.map((value) => Math.log10(value / median));
    });
    const finite = rows.flat().filter(Number.isFinite);
    const high = finite.reduce((a, b) => Math.max(a, b), isRelative ? 1 : (finite[0] ?? 0));
    const least = finite.reduce((a, b) => Math.min(a, b), high - 1);
    const low = isRelative ? -high : Math.max(least, high - DECADES);
    const shade = (area: Box, level: number) => {
      const share = isRelative ? Math.abs(level) / high : (level - low) / (high - low);
      const { colour } = style(Number(isRelative && level < 0));
      if (Number.isNaN(level) || level === Infinity) surface.fill(area, ALARM);
      else if (level > -Infinity)
        surface.fill(area, colour, 0.04 + 0.96 * Math.min(1, Math.max(0, share)));
    };

    const room = Math.floor(width / 22);
    const cut = (name: string) => (name.length > room ? `…${name.slice(1 - room)}` : name);
    const each = Math.max(1, Math.min(14, Math.floor(MAX_HEIGHT / names.length)));
    surface.begin(width, each * names.length + 24);
    const left = Math.ceil(Math.max(...names.map((name) => surface.width(cut(name))))) + 8;
    const box = (this.box = {
      left,
      top: 4,
      width: width - left - 68,
      height: each * names.length,
    });
    frame.dataset.box = JSON.stringify(box);
    const [first, last] = this.range;
    const x = (step: number) => Math.round(left + ((step - first) / (last - first)) * box.width);
    const middles = Array.from(steps.subarray(1), (step, i) => x((step + steps[i]!) / 2));
    const edges = [left, ...middles, left + box.width];
    rows.forEach((levels, row) => {
      const top = box.top + row * each;
      // Of the steps in one pixel the highest shows, so that no jump is lost.
      let level = -Infinity;
      levels.forEach((own, i) => {
        level = Math.max(level, own);
        if (edges[i + 1] === edges[i]) return;
        shade({ left: edges[i]!, top, width: edges[i + 1]! - edges[i]!, height: each }, level);
        level = -Infinity;
      });
      if (row % Math.ceil(11 / each) === 0)
        surface.text(cut(names[row]!), left - 5, top + each / 2, "right");
    });
    surface.outline(box, 0.25);
    for (const step of roundTicks(first, last, box.width / 110).filter(Number.isInteger))
      surface.text(whole(step), x(step), box.top + box.height + 10, "center");
    const bar = { ...box, left: left + box.width + 8, width: 8 };
    for (let y = 0; y < bar.height; y++)
      shade({ ...bar, top: bar.top + y, height: 1 }, high - ((high - low) * y) / bar.height);
    const label = (level: number) =>
      `${isRelative ? "× " : ""}${number(Number((10 ** level).toPrecision(2)), 2)}`;
    surface.text(label(high), bar.left + 12, bar.top + 4, "left");
    surface.text(label(low), bar.left + 12, bar.top + bar.height - 4, "left");
    const some = `${whole(steps.length)} of ${whole(view.count)} steps are here: each has the largest ${view.kinds[0]} of those around it. Zoom a chart for more.`;
    write(
      this.note,
      `The colours are on a log scale, and red is not finite. ${steps.length < view.count ? some : ""}`,
    );
  }

  private onMove({ clientX, clientY }: PointerEvent): void {
    const { box, view } = this;
    const { left, top } = this.surface.canvas.getBoundingClientRect();
    const [first, last] = this.range;
    const step = first + ((clientX - left - box.left) / box.width) * (last - first);
    const row = Math.floor(((clientY - top - box.top) / box.height) * view!.names.length);
    this.point(nearest(view!.steps, step), row);
  }

  private point(column: number, row: number): void {
    const { steps, names, kinds } = this.view!;
    const inside = (at: number, length: number) => Math.max(0, Math.min(length - 1, at));
    [column, row] = this.pointed = [inside(column, steps.length), inside(row, names.length)];
    const what = `${kinds[this.kind.selectedIndex]} norm of ${names[row]}`;
    write(
      this.readout,
      `step ${whole(steps[column]!)}: ${what} = ${exact(this.value(column, row))}`,
    );
  }
}
