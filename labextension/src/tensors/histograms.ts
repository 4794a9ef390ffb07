/** A histogram at all steps at once, each as a column of shades, and the chosen step's as bars. */

import { bisect, withoutRunaways } from "../charts/curves";
import { h, set, write } from "../dom";
import { number, whole } from "../format";
import { ALARM, style } from "../palette";
import type { Picture, Range, TensorView } from "../snapshot";
import { type Box, Surface } from "./surface";

const [LEFT, BARS, HEIGHT] = [48, 84, 150];

type Bucket = [left: number, right: number, count: number];

export class HistogramViewer {
  readonly node: HTMLElement;
  private readonly surface = new Surface();
  private readonly frame = set(h("div.cells", this.surface.canvas), { role: "img" });
  private readonly readout = set(h("p.readout"), { role: "status" });
  private pictures: Picture[] = [];
  private chosen!: Picture;
  private box!: Box;
  private readonly note = h("p.note");
  /** Of the columns, and of the chosen step's bars. They differ if that step has run away. */
  private range: Range = [0, 1];
  private own: Range = [0, 1];

  constructor(choose: (step: number) => void) {
    this.node = h("div", this.frame, this.readout, this.note);
    this.frame.addEventListener("pointermove", (event) => this.point(event));
    this.frame.addEventListener("pointerdown", (event) => choose(this.point(event).step));
    this.frame.addEventListener(
      "pointerleave",
      ({ pointerType }) => pointerType === "touch" || write(this.readout, ""),
    );
    new ResizeObserver(() => this.chosen && this.draw()).observe(this.frame);
  }

  update(tensor: TensorView, chosen: Picture): void {
    this.frame.ariaLabel = `Histograms of ${tensor.key} over the steps`;
    this.pictures = tensor.pictures.filter((one) => one.form === "histogram");
    this.chosen = chosen;
    this.draw();
  }

  private draw(): void {
    const { surface, pictures, chosen, frame } = this;
    if (!frame.clientWidth) return;
    const box = (this.box = {
      left: LEFT,
      top: 6,
      width: frame.clientWidth - LEFT - BARS,
      height: HEIGHT,
    });
    const spans = [...pictures, chosen].map((picture) => {
      const values = [picture.stats.get("min")!, picture.stats.get("max")!];
      return { picture, series: { steps: [0, 1], values } };
    });
    const calm = withoutRunaways(spans);
    const isBeyond = (picture: Picture) => !calm.some((one) => one.picture === picture);
    this.range = rangeOf(calm.map(({ picture }) => picture));
    this.own = isBeyond(chosen) ? rangeOf([chosen]) : this.range;
    const x = (column: number) => Math.round(box.left + (box.width * column) / pictures.length);
    surface.begin(frame.clientWidth, HEIGHT + 24);
    surface.valueAxis(box, ...this.range);
    const each = (
      picture: Picture,
      [low, high]: Range,
      paint: (top: number, height: number, share: number) => void,
    ) => {
      const place = (value: number) => Math.max(0, Math.min(1, (high - value) / (high - low)));
      const y = (value: number) => Math.round(box.top + HEIGHT * place(value));
      const all = buckets(picture);
      const density = ([left, right, count]: Bucket) => count / (right - left || 1);
      const densest = Math.max(...all.map(density));
      for (const one of all.filter(([left, right]) => right >= low && left <= high))
        paint(y(one[1]), Math.max(1, y(one[0]) - y(one[1])), density(one) / densest);
    };
    pictures.forEach((picture, i) => {
      const column = { left: x(i), width: Math.max(1, x(i + 1) - x(i)) };
      each(picture, this.range, (top, height, share) =>
        surface.shade({ ...column, top, height }, isBeyond(picture) ? share / 50 : share, [0, 1]),
      );
      if (isBeyond(picture)) surface.fill({ ...column, top: box.top - 5, height: 4 }, ALARM);
      if (picture.step === chosen.step) surface.outline({ ...box, ...column }, 0.7);
    });
    const left = box.left + box.width + 8;
    const bars: number[][] = [];
    each(chosen, this.own, (top, height, share) => {
      const width = share && Math.max(1, share * (BARS - 10));
      surface.fill({ left, top, height, width }, style(0).colour);
      bars.push([top, height, share]);
    });
    frame.dataset.bars = JSON.stringify({ box, range: this.own, bars });
    if (this.own !== this.range) {
      surface.text(number(this.own[1], 3), left + BARS - 10, box.top + 4, "right");
      surface.text(number(this.own[0], 3), left + BARS - 10, box.top + HEIGHT - 4, "right");
    }
    const beyond = pictures.filter(isBeyond).map(({ step }) => whole(step));
    const named = beyond.length > 3 ? `${beyond.length} steps` : `step ${beyond.join(", ")}`;
    write(this.note, beyond.length ? `Red marks what reaches beyond the axis: ${named}.` : "");
    const below = box.top + HEIGHT + 10;
    if (pictures.length) surface.text(`step ${whole(pictures[0]!.step)}`, box.left, below, "left");
    if (pictures.length > 1)
      surface.text(whole(pictures.at(-1)!.step), box.left + box.width, below, "right");
    surface.text(`step ${whole(chosen.step)}`, left, below, "left");
  }

  private point({ clientX, clientY }: PointerEvent): Picture {
    const { box, pictures } = this;
    const { left, top } = this.surface.canvas.getBoundingClientRect();
    const column = Math.floor(((clientX - left - box.left) / box.width) * pictures.length);
    const picture = pictures[Math.max(0, column)] ?? this.chosen;
    const range = column < pictures.length ? this.range : this.own;
    const value = range[1] - ((clientY - top - box.top) / HEIGHT) * (range[1] - range[0]);
    const all = buckets(picture);
    const [from, to, count] =
      all[
        Math.min(
          all.length - 1,
          bisect(
            all.map((one) => one[1]),
            value,
          ),
        )
      ]!;
    const digits = Math.max(4, 2 + Math.ceil(Math.log10(Math.abs(to) / (to - from || 1))) || 0);
    write(
      this.readout,
      `step ${whole(picture.step)}: ${number(count)} from ${number(from, digits)} to ${number(to, digits)}`,
    );
    return picture;
  }
}

function rangeOf(pictures: Picture[]): Range {
  const ends = pictures.flatMap(({ stats }) => [stats.get("min")!, stats.get("max")!]);
  const [least, most] = [Math.min(...ends), Math.max(...ends)];
  const margin = most > least ? 0 : Math.abs(most) / 2 || 1;
  return [least - margin, most + margin];
}

function buckets({ values }: Picture): Bucket[] {
  return Array.from(
    { length: values.length / 3 },
    (_, i) => [...values.subarray(3 * i, 3 * i + 3)] as Bucket,
  );
}
