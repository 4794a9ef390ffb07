/** Tensors, images, histograms, tables and text, each in a card with a slider over its steps. */

import { ArrayViewer } from "./arrays";
import { nearest } from "../charts/curves";
import { arrange, button, h, remember, set, write } from "../dom";
import { number, whole } from "../format";
import { HistogramViewer } from "./histograms";
import { ImageViewer } from "./images";
import type { Picture, Source, TensorView } from "../snapshot";
import { TableViewer } from "./tables";

const FIRST_CARDS = 8;

export class Tensors {
  private readonly cards = new Map<string, Card>();
  private readonly more = button("", () => {
    this.limit = Infinity;
    this.onChange();
  });
  private limit = FIRST_CARDS;

  constructor(
    private readonly source: Source,
    private readonly onChange: () => void,
  ) {}

  /** The run is another, or has other values. */
  forget(): void {
    this.cards.clear();
  }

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
  private readonly caption = h("p.caption");
  private readonly stats = h("p.note.stats");
  private readonly step = h("span.note");
  private readonly slider = set(h("input"), { type: "range" });
  private readonly text = set(h("pre"), { tabindex: 0 });
  private image?: ImageViewer;
  private array?: ArrayViewer;
  private histogram?: HistogramViewer;
  private table?: TableViewer;
  private tensor!: TensorView;
  private steps: number[] = [];
  private chosen: Picture | null = null; // null follows the newest
  private wanted = 0;
  private drawn = "";

  constructor(
    key: string,
    private readonly source: Source,
  ) {
    this.slider.ariaLabel = `Step of ${key}`;
    this.slider.addEventListener(
      "input",
      () => void this.choose(this.steps[this.slider.valueAsNumber]!),
    );
    const title = h("h3", set(h("span", key), { title: key }), this.type);
    const steps = h("div.steps", this.step, this.slider);
    this.node = h("section.tensor", title, steps, this.body, this.caption, this.stats);
  }

  update(tensor: TensorView): void {
    this.tensor = tensor;
    const held = tensor.pictures.map((picture) => picture.step);
    const known = new Set([...held, ...(this.source.canQuery ? tensor.steps : [])]);
    this.steps = [...known].sort((a, b) => a - b);
    this.slider.max = `${this.steps.length - 1}`;
    this.slider.hidden = this.steps.length < 2;
    if (this.chosen && this.chosen.step >= held.at(-1)!) this.chosen = null;
    this.show(this.chosen ?? tensor.pictures.at(-1)!);
  }

  private async choose(step: number): Promise<void> {
    const { key, pictures } = this.tensor;
    this.wanted = step;
    let picture = pictures.find((known) => known.step === step);
    if (!picture) {
      const answer = await this.source.query({ tensor: key, step }).catch(() => null);
      picture = this.wanted === step ? answer?.runs[0]?.tensors[0]?.pictures[0] : undefined;
    }
    if (!picture) {
      if (this.wanted === step)
        write(this.step, `${this.step.dataset.shown}; ${whole(step)} is out of reach`);
      this.drawn = "";
      return;
    }
    this.chosen = picture === pictures.at(-1) ? null : picture;
    this.show(picture);
  }

  private show(picture: Picture): void {
    const { tensor, steps } = this;
    const { form, step, stats, text, caption, note, window } = picture;
    const theme = getComputedStyle(this.node).color;
    const identity = [
      step,
      text,
      caption,
      window,
      ...stats.values(),
      tensor.labels,
      tensor.count,
      steps.length,
      theme,
    ];
    if (this.drawn === `${identity}`) return;
    this.drawn = `${identity}`;
    this.slider.value = `${nearest(steps, step)}`;
    write(this.step, (this.step.dataset.shown = `step ${whole(step)}`));
    write(this.type, picture.dtype && `${picture.dtype}[${picture.shape.join(", ")}]`);
    write(this.caption, caption);
    const some =
      steps.length < tensor.count &&
      `${whole(steps.length)} of ${whole(tensor.count)} steps are here`;
    const figures = [...stats].map(([name, value]) => `${name} ${number(value)}`);
    write(this.stats, [...figures, note, some].filter(Boolean).join(" · "));
    this.node.classList.toggle("wide", form === "table");
    if (form !== "image") this.node.classList.remove("figure", "enlarged");
    if (form === "table") {
      write(this.type, picture.shape.map(whole).join(" × "));
      arrange(this.body, [(this.table ??= new TableViewer()).node]);
      this.table.update(picture);
    } else if (form === "text") {
      write(this.text, text);
      this.text.classList.toggle("columns", /\t|\S {2}|\|/.test(text));
      arrange(this.body, [this.text]);
    } else if (form === "image") {
      arrange(this.body, [(this.image ??= new ImageViewer(this.node, this.source)).node]);
      this.image.update(tensor.key, picture);
    } else {
      const viewer =
        form === "array"
          ? (this.array ??= new ArrayViewer(this.source))
          : (this.histogram ??= new HistogramViewer((at) => void this.choose(at)));
      arrange(this.body, [viewer.node]);
      viewer.update(tensor, picture);
    }
  }
}
