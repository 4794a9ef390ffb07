/** The buttons that steer a running fit, and what came of the last order. */

import { button, h, set, write } from "../dom";
import { exact, whole } from "../format";
import type { Action, Order, RunView, Source } from "../snapshot";

const OWN_LOOP = "This is a loop of your own, and can be stopped only where it runs.";
// nbtrain/tracking/format/orders.py has these too.
const DONE = { pause: "Paused", unpause: "Went on", save: "Saved", evaluate: "Evaluated" };

export class Controls {
  readonly node: HTMLElement;
  private readonly buttons = new Map<Action, HTMLButtonElement>();
  private readonly scale = set(h("input"), { type: "number", min: 0, step: "any", required: "" });
  private readonly form: HTMLElement;
  private readonly note = set(h("span.note"), { role: "status" });
  private run!: RunView;
  private sent: { action: Order["action"]; fit: string; id?: string; error?: string } | null = null;
  private shownScale = NaN;

  constructor(
    private readonly source: Source,
    private readonly onChange: () => void,
  ) {
    const labels = { pause: "Pause", unpause: "Go on", save: "Save now", evaluate: "Evaluate now" };
    for (const [action, label] of Object.entries({ ...labels, stop: "Stop" }) as [Action, string][])
      this.buttons.set(
        action,
        button(label, () => void this.send({ action })),
      );
    const apply = () =>
      this.scale.reportValidity() &&
      void this.send({ action: "lr-scale", value: this.scale.valueAsNumber });
    this.scale.addEventListener("keydown", ({ key }) => key === "Enter" && apply());
    this.form = h("span.scale", h("label", "Learning rate ×", this.scale), button("Apply", apply));
    const [stop, ...others] = [...this.buttons.values()].reverse();
    this.node = h("div.controls", ...others.reverse(), this.form, this.note, stop!);
  }

  get isStopping(): boolean {
    const { sent, run } = this;
    return (
      sent?.action === "stop" &&
      !sent.error &&
      run.status === "running" &&
      sent.fit === run.progress.fit
    );
  }

  update(run: RunView): void {
    this.run = run;
    const answered = run.progress.receipts.some((one) => one.get("id") === this.sent?.id);
    if (answered || (run.progress.fit && run.progress.fit !== this.sent?.fit)) this.sent = null;
    const { steering, interrupt } = this.source;
    const { controls, phase, fit, lr_scale: scale } = run.progress;
    const running = run.status === "running";
    const older: Action[] = fit ? [] : ["stop"]; // all that the first release's fits take
    const able = running && run.source === "trainer" && steering === "sure";
    const offered = new Set(able ? [...controls, ...older] : []);
    if (running && interrupt) offered.add("stop");
    offered.delete(phase === "paused" ? "pause" : "unpause");
    for (const [action, element] of this.buttons) {
      element.hidden = !offered.has(action);
      element.disabled = this.isStopping;
    }
    this.form.hidden = !offered.has("lr-scale");
    if (scale !== this.shownScale) this.scale.value = `${(this.shownScale = scale)}`;
    const blocked = steering === "blocked" && !interrupt;
    const hint =
      run.source === "track"
        ? steering && OWN_LOOP
        : blocked && `No control can reach this fit. ${run.stopping}`;
    write(this.note, (running && hint) || this.outcome());
    this.node.hidden = !offered.size && !this.note.textContent;
  }

  /** Of this page's last order, else of the fit's last, which may have come from elsewhere. */
  private outcome(): string {
    const { sent } = this;
    const { receipts, fit } = this.run.progress;
    if (sent?.error) return `${sent.action} was not applied: ${sent.error}`;
    if (sent && sent.action !== "stop")
      return sent.fit === fit
        ? sent.id
          ? "Waiting for the fit…"
          : "Sending. A busy kernel reads this after its cell…"
        : `${sent.action} was not applied: the fit has ended.`;
    const last = receipts.at(-1);
    if (!last || this.run.status !== "running") return "";
    const action = last.get("action") as keyof typeof DONE;
    if (last.get("error")) return `${action} was not applied: ${last.get("error")}`;
    const said = DONE[action] ?? `Set lr_scale to ${exact(last.get("value") as number)}`;
    return `${said} at step ${whole(last.get("step") as number)}.`;
  }

  private async send(order: Order): Promise<void> {
    const sent: typeof this.sent = { action: order.action, fit: this.run.progress.fit };
    this.sent = sent;
    this.onChange();
    try {
      if (this.source.interrupt) this.source.interrupt();
      else sent.id = await this.source.order(this.run, order);
    } catch (error) {
      sent.error = (error as Error).message;
    }
    this.onChange();
  }
}
