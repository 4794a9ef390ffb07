/** A run's spikes, and the explanations of its steps. See nbtrain/views/render/explanation.py. */

import { Lines } from "./lines";
import { button, h, set, textTable, write } from "../dom";
import { exact, number, whole } from "../format";
import type { RunView, Source, Summary, Way } from "../snapshot";

export class Explanations {
  readonly node: HTMLElement;
  private readonly spikes = h("div.spikes");
  private readonly question = new Lines();
  private readonly list = h("div");
  private readonly more = h("p.note");
  private run!: RunView;
  /** Those that were asked for here, the newest first. A saved output gets no new snapshot. */
  private answers: Summary[] = [];
  private asked = 0;
  private isWaiting = false;
  private unanswered: [step: number, error: string | undefined] | null = null;
  private drawn = ["", ""];

  constructor(private readonly source: Source) {
    set(this.question.node, { role: "status", class: "way question" });
    this.node = h("section.why", this.spikes, this.question.node, this.list, this.more);
  }

  update(run: RunView): void {
    if (run.history !== this.run?.history) [this.answers, this.unanswered] = [[], null];
    this.run = run;
    const drawn = [
      JSON.stringify(run.spikes),
      JSON.stringify(this.summaries.map(({ step, sentence, lines }) => [step, sentence, lines])),
    ];
    if (drawn[0] !== this.drawn[0]) this.spikes.replaceChildren(...this.chips());
    if (drawn[1] !== this.drawn[1]) this.list.replaceChildren(...this.summaries.map(card));
    this.drawn = drawn;
    if (!this.isWaiting) this.question.show(this.unanswered && asking(run, ...this.unanswered));
    const more = run.more_explanations;
    write(this.more, more ? `${whole(more)} earlier explanations are left out.` : "");
  }

  async ask(step: number): Promise<void> {
    const { run } = this;
    if (run.source !== "trainer" || step < 1) return;
    const number = ++this.asked;
    const known = this.summaries.find((one) => one.step === step);
    this.isWaiting = true;
    this.question.show({ advice: `Replaying step ${whole(step)}…`, lines: [], later: "" });
    reveal(this.question.node);
    const { summary, error } = known?.exact
      ? { summary: known }
      : await this.source.explain(run, step).catch(() => ({ summary: known, error: undefined }));
    if (summary) this.answers = [summary, ...this.answers];
    if (number !== this.asked) return this.update(this.run);
    [this.isWaiting, this.unanswered] = [
      false,
      (summary ?? known) && !error ? null : [step, error],
    ];
    this.update(this.run);
    reveal(this.unanswered ? this.question.node : this.list.firstElementChild);
  }

  private get summaries(): Summary[] {
    // The run's own copy has the lines as they are now.
    const stored = (one: Summary) =>
      this.run.explanations.find((x) => x.step === one.step && x.sentence === one.sentence) ?? one;
    const all = [...this.answers.map(stored), ...this.run.explanations];
    return all.filter(
      ({ step }, i) => step <= this.run.step && all.findIndex((one) => one.step === step) === i,
    );
  }

  private chips(): HTMLElement[] {
    const { spikes, source } = this.run;
    if (!spikes) return [];
    const { steps, values } = spikes.largest;
    const chips = [...steps].map((step, i) => {
      const chip = button(
        `${number(values[i]!)} at step ${whole(step)}`,
        () => void this.ask(step),
      );
      chip.disabled = source !== "trainer";
      return set(chip, {
        title: `${exact(values[i]!)}${chip.disabled ? "" : ". Click to explain"}`,
      });
    });
    const more = spikes.count - steps.length;
    const rest = more ? [h("span.note", `and ${whole(more)} more in run.spikes()`)] : [];
    return [h("b", `Spikes of ${spikes.key}`), ...chips, ...rest];
  }
}

function asking(run: RunView, step: number, error?: string): Way {
  const { advice, lines, later } = run.asking;
  const filled = (text: string) => text.replace("{step}", `${step}`);
  return { advice: error ?? filled(advice), lines: lines.map(filled), later };
}

/** On a small screen the answer lies far below the click. */
function reveal(element: Element | null): void {
  element?.scrollIntoView({ block: "nearest" });
}

function card(summary: Summary, index: number): HTMLElement {
  const { sentence, notes, place, code, advice, lines } = summary;
  const tables = [textTable(summary.examples, 0, summary.pictures), textTable(summary.layers, 1)];
  const element = h(
    "details.explanation",
    h("summary", sentence),
    ...notes.map((note) => h("p.note", note)),
    h("div.cards", ...tables),
    ...(code ? [h("p.note", place), h("pre", code)] : []),
    h("p.note", advice),
    lines.length > 0 && h("pre", lines.join("\n")),
  );
  element.open = index === 0;
  element.classList.toggle("inexact", !summary.exact);
  return element;
}
