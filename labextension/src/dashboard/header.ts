/** How far along a run is, how fast it goes, and its controls. */

import { Controls } from "./controls";
import { arrange, h, remember, set, write } from "../dom";
import { duration, short, statusSign, whole } from "../format";
import { Lines } from "./lines";
import type { Progress, RunView, Source } from "../snapshot";

export class Header {
  readonly node: HTMLElement;
  private readonly name = h("b.name");
  private readonly status = set(h("span.status"), { role: "status" });
  private readonly tags = h("span.tags");
  private readonly notes = h("p.note.notes");
  private readonly controls: Controls;
  private readonly error = h("p.problem.error");
  private readonly fill = h("div");
  private readonly bar = set(h("div.bar", this.fill), {
    role: "progressbar",
    "aria-label": "Steps",
  });
  private readonly percent = h("span.percent");
  private readonly list = h("dl.facts");
  private readonly way = new Lines();
  private readonly facts = new Map<string, HTMLElement>();
  private run!: RunView;

  constructor(
    source: Source,
    private readonly isReport: boolean,
  ) {
    this.controls = new Controls(source, () => this.update(this.run));
    const top = [
      h("div.title", this.name, this.status, this.tags),
      this.notes,
      h("div.progress", this.bar, this.percent),
    ];
    this.node = h("header", ...top, this.list, this.controls.node, this.error, this.way.node);
  }

  /** A run that is `lost` is shown as it was last seen. */
  update(run: RunView, lost = false): void {
    this.run = run = lost ? { ...run, status: "out of reach" } : run;
    const running = run.status === "running";
    const { phase, total_steps: total, error } = run.progress;
    this.controls.update(run);
    write(this.name, run.name);
    write(this.notes, run.notes);
    this.tags.replaceChildren(...run.tags.map((tag) => h("span", tag)));
    const state = this.controls.isStopping ? "stopping" : (running && phase) || run.status;
    write(this.status, `${state === "paused" ? "‖" : statusSign(run.status)} ${state}`);
    this.node.dataset.status = state === "paused" ? state : run.status;
    write(this.error, error);
    const isExplained = run.status === "diverged" && run.explanations.some((x) => x.lines.length);
    this.way.show(this.isReport || isExplained ? null : run.way);

    const percent = total ? Math.min(100, (100 * run.step) / total) : null;
    this.bar.parentElement!.hidden = percent === null;
    this.fill.style.width = `${percent}%`;
    this.bar.ariaValueNow = `${Math.floor(percent ?? 0)}`;
    write(this.percent, `${Math.floor(percent ?? 0)}%`);
    const shown = facts(run).map(([label, value]) => {
      const fact = remember(this.facts, label, () => h("div", h("dt", label), h("dd")));
      write(fact.lastElementChild!, value);
      fact.dataset.fact = label;
      return fact;
    });
    arrange(this.list, shown);
  }
}

/** A Trainer's run always has the same facts, so that nothing jumps while it runs. */
function facts({ step, progress: p, status, source, parent }: RunView): [string, string][] {
  const outOf = (done: number, total: number | null) =>
    whole(done) + (total ? ` / ${whole(total)}` : "");
  const rate = (value: number | null) => (value ? short(value) : "–");
  const toEnd = p.total_steps && p.steps_per_second && (p.total_steps - step) / p.steps_per_second;
  const left = Math.min(toEnd || Infinity, p.seconds_left ?? Infinity);
  const steps: [string, string] = ["Step", outOf(step, p.total_steps)];
  const elapsed: [string, string] = ["Elapsed", duration(p.seconds)];
  if (source === "tensorboard") return [steps];
  if (source === "track") return [steps, ["Steps/s", rate(p.steps_per_second)], elapsed];
  const kinds = new Set(p.devices.map((device) => device.split(":")[0]!.toUpperCase()));
  const devices = p.devices.reduce((sum, name) => sum + 1 + Number(name.split(" +")[1] ?? 0), 0);
  const epoch: [string, string] = ["Epoch", outOf(p.epoch, p.total_epochs)];
  const examples: [string, string][] = [
    ["Examples", p.examples < 1e7 ? whole(p.examples) : short(p.examples)],
    ["Examples/s", rate(p.examples_per_second)],
  ];
  const share =
    p.flops_per_second && p.peak_flops
      ? `${((100 * p.flops_per_second) / p.peak_flops).toFixed(1)}%`
      : "–";
  return [
    steps,
    ...(p.has_data || p.total_epochs || p.epoch ? [epoch] : []),
    ...(p.has_data ? examples : []),
    ["Steps/s", rate(p.steps_per_second)],
    ["FLOP/s", rate(p.flops_per_second)],
    ...(p.peak_flops ? [["Of peak", share] as [string, string]] : []),
    status === "running"
      ? ["Time left", left < Infinity ? duration(Math.max(0, left)) : "–"]
      : elapsed,
    ["Devices", devices ? `${devices} × ${[...kinds].join(", ")}` : "–"],
    ["Checkpoint", p.checkpoint === null ? "none" : `step ${whole(p.checkpoint)}`],
    ...(parent
      ? [["Forked from", `${parent[0]}, step ${whole(parent[1])}`] as [string, string]]
      : []),
    ["Time spent", shares(p)],
  ];
}

function shares({ seconds, device_seconds, data_seconds, other_seconds }: Progress): string {
  const parts = [
    ...new Map([["device", device_seconds], ["data", data_seconds], ...other_seconds]),
  ];
  const total = Math.max(
    seconds,
    parts.reduce((sum, [, own]) => sum + own, 0),
  );
  const shown = parts
    .map(([name, own]) => [name, Math.round((100 * own) / total)] as const)
    .filter(([name, percent]) => percent > 0 || name === "device");
  const rest = shown.reduce((left, [, percent]) => left - percent, 100);
  const texts = [...shown, ...(rest > 1 ? [["other", rest]] : [])].map(
    ([name, percent]) => `${name}\u00a0${percent}%`,
  );
  return total ? texts.join(" · ") : "–";
}
