/** The lines of the list of runs. They are changed in place, so that no click is lost. */

import { button, h, set, write } from "../dom";
import { statusSign, whole } from "../format";
import type { Brief, Entry } from "./routes";
import type { SweepView } from "../snapshot";

class Row {
  protected readonly box = set(h("input"), { type: "checkbox" });
  protected readonly state = h("span");
  protected readonly settings = h("span");
  protected readonly tags = h("div");
  protected readonly node: HTMLElement;
  private readonly name = h("b");
  private readonly time = h("time");
  private readonly bar = h("i");

  constructor(open: () => void) {
    const link = button("", open);
    link.append(h("div", this.name, this.time), this.state, this.settings, this.tags, this.bar);
    this.node = h("li", this.box, link);
  }

  protected show(label: string, created: number, share: number): HTMLElement {
    this.box.ariaLabel = `Select ${label}`;
    // A line breaks between two settings, and never inside a number such as 1e-05.
    const parts = label.split(/(?<=[,/_ ])|(?<=\D\D-)/);
    if (this.name.textContent !== label)
      this.name.replaceChildren(...parts.map((x) => h("span", x)));
    write(this.time, date(created));
    this.bar.style.width = `${100 * share}%`;
    return this.node;
  }
}

export class RunRow extends Row {
  constructor(open: () => void, tick: (event: MouseEvent) => void) {
    super(open);
    this.box.addEventListener("click", tick);
  }

  update(entry: Entry, { step, total }: Brief, isTicked: boolean, isMember: boolean): HTMLElement {
    const { path, status, foreign } = entry;
    const isRunning = status === "running";
    const sign = `${statusSign(status)} ${status}`;
    const steps = `step ${whole(step)}` + (total && isRunning ? ` / ${whole(total)}` : "");
    const facts = foreign ? [status !== "finished" && sign, "TensorBoard files"] : [sign, steps];
    this.box.checked = isTicked;
    this.node.title = [path, entry.settings, entry.notes].filter(Boolean).join("\n");
    this.node.classList.toggle("nbtrain-member", isMember);
    write(this.state, facts.filter(Boolean).join(" · "));
    write(this.settings, entry.settings);
    if (`${[...this.tags.children].map((tag) => tag.textContent)}` !== `${entry.tags}`)
      this.tags.replaceChildren(...entry.tags.map((tag) => h("mark", tag)));
    return this.show(entry.label, entry.created, isRunning && total ? step / total : 0);
  }
}

export interface SweepListener {
  open(): void;
  tick(members: Entry[], on: boolean): void;
  change(): void;
  stop(member: Entry): Promise<unknown>;
}

export class SweepRow extends Row {
  isOpen = false;
  private readonly opener: HTMLElement;
  private readonly stop: HTMLButtonElement;
  private members: Entry[] = [];

  constructor(
    private readonly path: string,
    listener: SweepListener,
  ) {
    super(listener.open);
    this.box.addEventListener("change", () => listener.tick(this.members, this.box.checked));
    this.opener = button("", () => {
      this.isOpen = !this.isOpen;
      listener.change();
    });
    this.stop = button("Stop the sweep", () => {
      write(this.settings, "Stopping…");
      listener.stop(this.members[0]!).catch((error: Error) => write(this.settings, error.message));
    });
    set(this.stop, { class: "nbtrain-stop" });
    this.node.append(set(this.opener, { class: "nbtrain-opener" }), this.stop);
    this.node.title = path;
  }

  update(members: Entry[], progress: SweepView | null, ticked: number): HTMLElement {
    const label = this.path.split("/").at(-1)!;
    const statuses = [...new Set(members.map(({ status }) => status))];
    const counted = statuses.map((status) => {
      return `${whole(members.filter((one) => one.status === status).length)} ${status}`;
    });
    const ended = progress && `● ${whole(progress.ended)} of ${whole(progress.count)} have ended`;
    this.members = members;
    this.box.checked = ticked === members.length;
    this.box.indeterminate = ticked > 0 && ticked < members.length;
    this.stop.hidden = !progress;
    write(this.state, ended ?? `sweep · ${counted.join(", ")}`);
    if (!progress) write(this.settings, "");
    write(this.opener, this.isOpen ? "▾" : "▸");
    set(this.opener, { "aria-label": `Runs of ${label}`, "aria-expanded": `${this.isOpen}` });
    const created = Math.min(...members.map((one) => one.created));
    return this.show(label, created, progress ? progress.ended / progress.count : 0);
  }
}

const DAY = { month: "short", day: "numeric" } as const;
const THIS_YEAR = new Intl.DateTimeFormat([], { ...DAY, hour: "numeric", minute: "numeric" });
const EARLIER = new Intl.DateTimeFormat([], { ...DAY, year: "numeric" });

function date(seconds: number): string {
  const when = new Date(1000 * seconds);
  if (!seconds || Number.isNaN(+when)) return "";
  return (when.getFullYear() === new Date().getFullYear() ? THIS_YEAR : EARLIER).format(when);
}
