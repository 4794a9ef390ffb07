/**
 * A dashboard in a cell. It takes frames from the kernel while that sends them, through the widget
 * or through scripts, and else from the server. It outlasts the replacement of its output, so that
 * the zoom stays. The other half is nbtrain/views/hosts/outputs.py.
 */

import { bridge, poll } from "../bridge";
import { Dashboard } from "./dashboard";
import { h } from "../dom";
import {
  type Answer,
  FORMAT,
  type Order,
  type Query,
  type RunView,
  type Snapshot,
  type Source,
  unpack,
} from "../snapshot";

export interface Kernel {
  /** It reads no message until the fit is over. */
  blocking: boolean;
  /** When it was last heard. Never, if the page does not get its heartbeat. */
  heard: number;
  frame: Snapshot;
  query(query: Query): Promise<Snapshot>;
  order(id: string, order: Order): Promise<string>;
  explain(id: string, step: number): Promise<Answer>;
}

/** All that belongs to one widget. Each output runs its own copy of this code, and they share it. */
interface Channel {
  kernel?: Kernel;
  outputs: Set<Output>;
}

const SILENCE = 6000;
const PROBING = 60_000;
const MARIMO_STOP = '[data-testid="interrupt-button"]';
const KEY = Symbol.for(`nbtrain.channels.${FORMAT}`);
const channels = ((globalThis as { [KEY]?: Map<string, Channel> })[KEY] ??= new Map());

export function channel(name: string): Channel {
  if (!channels.has(name)) channels.set(name, { outputs: new Set() });
  return name ? channels.get(name)! : { outputs: new Set() };
}

/** The dashboard whose element has just been replaced, if there is one. */
export function orphan(name: string): Output | undefined {
  return [...channel(name).outputs].find((output) => !output.host.isConnected);
}

export class Output implements Source {
  readonly host = h("div.nbtrain-live");
  private readonly dashboard: Dashboard;
  private readonly channel: Channel;
  private readonly born = Date.now();
  private snapshot!: Snapshot;
  private version = "";
  /** Null until it has been asked. */
  private serverKnowsIt: boolean | null = null;
  private stopWatching: (() => void) | null = null;
  /** When a script has last carried a frame, or a sign of life. */
  private carried = 0;
  private advised = "";
  private missing = 0;
  private readonly isReport: boolean;
  private readonly follows: boolean;

  constructor(
    private readonly name: string,
    first: Snapshot,
    { isReport = false, follows = false },
  ) {
    [this.isReport, this.follows] = [isReport, follows];
    this.channel = channel(name);
    this.channel.outputs.add(this);
    this.dashboard = new Dashboard(this.host, this, { isReport });
    const isLive = isRunning(first) || follows;
    if (name && isLive) addEventListener(`nbtrain-${name}`, this.carry);
    this.show(isLive ? (this.channel.kernel?.frame ?? first) : first);
  }

  /** marimo's own button interrupts its kernel, which reads no message meanwhile. */
  get interrupt(): Source["interrupt"] {
    const button = document.querySelector<HTMLElement>(MARIMO_STOP);
    return button && this.kernel?.blocking ? () => button.click() : undefined;
  }

  get canQuery(): boolean {
    return this.kernel?.blocking === false || this.hasServer;
  }

  get steering(): Source["steering"] {
    if (this.kernel?.blocking === false || (this.serverKnowsIt && bridge())) return "sure";
    return this.isHeard && (this.serverKnowsIt === false || !bridge()) ? "blocked" : null;
  }

  /** The server goes first, since a kernel that was free may be busy with a cell now. */
  async query(query: Query): Promise<Snapshot> {
    const kernel = this.kernel?.blocking === false ? this.kernel : null;
    if (kernel && !(this.hasServer && this.serverKnowsIt)) return kernel.query(query);
    return (await this.askServer(query, ""))[1]!;
  }

  async order(run: RunView, order: Order): Promise<string> {
    const { kernel } = this;
    if (kernel && !(this.serverKnowsIt && run.path)) return kernel.order(run.id, order);
    return bridge()!.order(run, order);
  }

  async explain({ id }: RunView, step: number): Promise<Answer> {
    const way = this.kernel?.blocking === false ? this.kernel : bridge();
    return (await way?.explain(id, step)) ?? {};
  }

  show(snapshot: Snapshot): void {
    this.snapshot = snapshot;
    this.dashboard.lost = "";
    this.dashboard.update(snapshot);
    if (!this.isReport || isRunning(snapshot))
      this.stopWatching ??= poll(this.watch, () => (isRunning(this.snapshot) ? 1000 : 2500));
  }

  /** The HTML has been replaced. While the run goes on, the kernel's frames are newer. */
  saved(snapshot: Snapshot): void {
    const isOver = !isRunning(snapshot) && !this.follows;
    if (isOver || !this.isHeard) this.show(snapshot);
    if (isOver) this.leave();
  }

  destroy(): void {
    this.dashboard.destroy();
    this.stopWatching?.();
    removeEventListener(`nbtrain-${this.name}`, this.carry);
  }

  private leave(): void {
    channels.delete(this.name);
    removeEventListener(`nbtrain-${this.name}`, this.carry);
    this.carried = -1;
  }

  private get isHeard(): boolean {
    return !!this.kernel || Date.now() - this.carried < SILENCE;
  }

  private readonly carry = async (event: Event): Promise<void> => {
    const { detail } = event as CustomEvent<string>;
    const frame = detail && !this.kernel ? await unpack(detail) : null;
    if (this.carried < 0) return;
    this.carried = Date.now();
    if (!this.kernel && (frame || this.dashboard.lost)) this.show(frame ?? this.snapshot);
  };

  /** A run that has ended stays as it was in its cell, but for its explanations and its lines. */
  private async advise(): Promise<void> {
    const { top, bottom } = this.host.getBoundingClientRect();
    const isLive = this.follows && this.kernel;
    if (isLive || !this.hasServer || bottom <= 0 || top > innerHeight) return;
    const { id, source } = this.snapshot.runs[0]!;
    const news =
      source === "trainer" &&
      (await bridge()!
        .advice(id, this.advised)
        .catch(() => null));
    const run = this.snapshot.runs[0]!;
    if (!news || !news.way || isRunning(this.snapshot)) return;
    this.advised = news.version;
    const { asking, explanations } = news;
    const hasMoved = news.step !== run.step || news.status !== run.status;
    const way = hasMoved ? { advice: "", lines: [], later: "" } : news.way;
    const runs = [{ ...run, way, asking: asking!, explanations: explanations! }];
    this.show({ ...this.snapshot, runs });
  }

  private get kernel(): Kernel | undefined {
    const { kernel } = this.channel;
    return kernel && Date.now() - kernel.heard < SILENCE ? kernel : undefined;
  }

  private get hasServer(): boolean {
    const single = !this.snapshot.compare && !!this.snapshot.runs[0]?.id;
    return single && this.serverKnowsIt !== false && !!bridge();
  }

  private async askServer(query: Query, seen: string): Promise<[string, Snapshot | null]> {
    try {
      const answer = await bridge()!.snapshot({ id: this.snapshot.runs[0]!.id }, query, seen);
      this.serverKnowsIt = true;
      return answer;
    } catch (error) {
      this.serverKnowsIt = false;
      throw error;
    }
  }

  /** Whether the server can reach the run. It may not have found a new one's folder yet. */
  private async probe(): Promise<void> {
    const isLate = Date.now() - this.born > PROBING && this.serverKnowsIt !== null;
    if (this.serverKnowsIt || isLate || !bridge() || !this.snapshot.runs[0]?.id) return;
    await this.askServer({ tensor: "", step: -1 }, "").catch(() => null);
    if (!this.serverKnowsIt && Date.now() - this.born < 3000) this.serverKnowsIt = null;
    this.dashboard.update(this.snapshot);
  }

  /** An output that has left the page ends its watch, unless a notebook has only scrolled it off. */
  private wait(): void {
    if (isRunning(this.snapshot) || ++this.missing < 2) return;
    this.stopWatching?.();
    this.stopWatching = null;
    const observer = new IntersectionObserver(([entry]) => {
      if (!entry?.isIntersecting) return;
      observer.disconnect();
      this.show(this.snapshot);
    });
    observer.observe(this.host);
  }

  private readonly watch = async (): Promise<void> => {
    if (!this.host.isConnected) return this.wait();
    this.missing = 0;
    if (!isRunning(this.snapshot)) return this.advise();
    if (this.isHeard) return this.probe();
    const patience = this.isReport ? 0 : bridge() ? 1500 : SILENCE; // a frame may be on its way
    if (Date.now() - this.born < patience) return;
    let why = "To see it as it is now, show the run in a cell.";
    if (bridge() && !this.snapshot.compare) {
      try {
        const [version, snapshot] = await this.askServer({}, this.version);
        this.version = version;
        if (!this.kernel && (snapshot || this.dashboard.lost)) this.show(snapshot ?? this.snapshot);
        return;
      } catch (error) {
        why = (error as Error).message;
      }
    }
    this.version = "";
    this.dashboard.lose(`This is the run as it was last seen. ${why}`);
  };
}

function isRunning({ runs, sweep }: Snapshot): boolean {
  return !!sweep || runs.some((run) => run.status === "running");
}
