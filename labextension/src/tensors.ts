/** Tensors, images, histograms and text, each with a slider over its steps. */

import { arrange, button, h, remember, set, write } from "./dom";
import { number, short, whole } from "./format";
import { style } from "./palette";
import type { Picture, Source, TensorView } from "./snapshot";

const FIRST_CARDS = 8;
const LABELLED_CELLS = 16;

export class Tensors {
  readonly cards = new Map<string, Card>();
  private readonly more = button("", () => {
    this.limit = Infinity;
    this.onChange();
  });
  private limit = FIRST_CARDS;

  constructor(
    private readonly source: Source,
    private readonly onChange: () => void,
  ) {}

  update(tensors: TensorView[], filter: string): HTMLElement[] {
    const matching = tensors.filter((tensor) => tensor.key.toLowerCase().includes(filter));
    const nodes = matching.slice(0, this.limit).map((tensor) => {
      const card = remember(this.cards, tensor.key, () => new Card(tensor.key, this.source));
      card.update(tensor);
      return card.node;
    });
    write(this.more, `Show all ${matching.length} tensors`);
    return nodes.length < matching.length ? [...nodes, this.more] : nodes;
  }
}

class Card {
  readonly node: HTMLElement;
  private readonly type = h("span.note");
  private readonly body = h("div.picture");
  private readonly stats = h("p.note");
  private readonly step = h("span.note");
  private readonly slider = set(h("input"), { type: "range" });
  private tensor!: TensorView;
  private steps: number[] = [];
  private chosen: number | null = null; // null follows the newest

  constructor(
    key: string,
    private readonly source: Source,
  ) {
    this.slider.ariaLabel = `Step of ${key}`;
    this.slider.addEventListener("input", () => void this.choose(this.slider.valueAsNumber));
    const title = h("h3", set(h("span", key), { title: key }), this.type);
    this.node = h(
      "section.tensor",
      title,
      this.body,
      h("div.steps", this.step, this.slider),
      this.stats,
    );
  }

  update(tensor: TensorView): void {
    this.tensor = tensor;
    this.steps = this.source.query ? tensor.steps : tensor.pictures.map((picture) => picture.step);
    this.slider.max = `${this.steps.length - 1}`;
    this.slider.hidden = this.steps.length < 2;
    if (this.chosen === null) {
      this.slider.value = this.slider.max;
      this.show(tensor.pictures.at(-1)!);
    }
  }

  private async choose(index: number): Promise<void> {
    const step = this.steps[index]!;
    this.chosen = index === this.steps.length - 1 ? null : step;
    let picture = this.tensor.pictures.find((known) => known.step === step);
    if (!picture) {
      const answer = await this.source.query!({ tensor: [this.tensor.key, step] }).catch(
        () => null,
      );
      picture = this.chosen === step ? answer?.runs[0]?.tensors[0]?.pictures[0] : undefined;
    }
    if (picture) this.show(picture);
  }

  private show(picture: Picture): void {
    const label = `step ${whole(picture.step)}`;
    const identity = [label, picture.text.length, ...picture.stats.values()].join();
    if (this.body.dataset.shows === identity) return;
    this.body.dataset.shows = identity;
    write(this.step, label);
    write(this.type, picture.dtype && `${picture.dtype}[${picture.shape.join(", ")}]`);
    const stats = [...picture.stats].map(([name, value]) => `${name} ${number(value, 3)}`);
    write(
      this.stats,
      [...stats, ...(picture.form === "heat" && picture.text ? [picture.text] : [])].join(" · "),
    );
    arrange(this.body, [draw(picture, this.tensor.key)]);
  }
}

function draw(picture: Picture, key: string): HTMLElement {
  if (picture.form === "text") return set(h("pre", picture.text), { tabindex: 0 });
  if (picture.form === "image") return set(h("img"), { src: picture.text, alt: key });
  const values = Array.from(picture.values);
  const finite = values.filter(Number.isFinite);
  const [low, high] = [Math.min(0, ...finite), Math.max(0, ...finite)];
  return picture.form === "heat"
    ? heat(values, picture.columns, Math.max(high, -low) || 1)
    : bars(picture, values, low, high);
}

function heat(values: number[], columns: number, largest: number): HTMLElement {
  const rows = values.length / columns;
  const labelled = Math.max(rows, columns) <= LABELLED_CELLS;
  const grid = h(labelled ? "div.heat.labelled" : "div.heat");
  grid.style.gridTemplateColumns = `${labelled ? "auto " : ""}repeat(${columns}, 1fr)`;
  if (labelled) grid.append(h("i"), ...values.slice(0, columns).map((_, c) => h("i", `${c}`)));
  values.forEach((value, i) => {
    const [row, column] = [Math.floor(i / columns), i % columns];
    if (labelled && !column) grid.append(h("i", `${row}`));
    const text =
      Number.isInteger(value) || Math.abs(value) >= 10
        ? short(Math.abs(value) < 1000 ? value : Number(value.toPrecision(2)))
        : number(Number(value.toFixed(2)), 2);
    const cell = h("span", labelled || !Number.isFinite(value) ? text : "");
    const strength = Math.sqrt(Math.abs(value) / largest) * (labelled ? 62 : 100);
    cell.style.background = `color-mix(in srgb, ${style(Number(value < 0)).colour} ${strength}%, #8881)`;
    cell.className = !Number.isFinite(value) ? "stray" : value ? "" : "zero";
    grid.append(set(cell, { title: `[${row}, ${column}] = ${number(value)}` }));
  });
  return grid;
}

function bars(picture: Picture, values: number[], low: number, high: number): HTMLElement {
  const span = high - low || 1;
  const [min = 0, max = 0] = [picture.stats.get("min"), picture.stats.get("max")];
  const edge = (i: number) => number(min + ((max - min) * i) / values.length, 3);
  const histogram = picture.form === "histogram";
  const columns = values.map((value, i) => {
    const bar = h(Number.isFinite(value) ? "i" : "i.stray");
    const finite = Number.isFinite(value) ? value : high;
    bar.style.height = `${(100 * Math.abs(finite)) / span}%`;
    bar.style.bottom = `${(100 * (Math.min(0, finite) - low)) / span}%`;
    const where = histogram ? `${edge(i)} to ${edge(i + 1)}` : `[${i}]`;
    return set(h("span", bar), { title: `${where}: ${number(value)}` });
  });
  const ends = histogram ? [edge(0), edge(values.length)] : ["0", `${values.length - 1}`];
  return h(
    "div",
    h("div.bars", ...columns),
    h("div.ends.note", ...ends.map((end) => h("span", end))),
  );
}
