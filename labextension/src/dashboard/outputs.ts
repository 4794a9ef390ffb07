/**
 * A dashboard in a cell. It takes frames from the kernel while that sends them, else from the
 * server, and it outlasts the replacement of its output, so that the zoom stays.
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

  constructor(
    private readonly name: string,
    first: Snapshot,
    private readonly isReport = false,
  ) {
    this.channel = channel(name);
    this.channel.outputs.add(this);
    this.dashboard = new Dashboard(this.host, this, { isReport });
    this.show(isRunning(first) ? (this.channel.kernel?.frame ?? first) : first);
  }

  get canQuery(): boolean {
    return this.kernel?.blocking === false || this.hasServer;
  }

  get steering(): Source["steering"] {
    if (this.kernel?.blocking === false || (this.serverKnowsIt && bridge())) return "sure";
    return this.kernel && (this.serverKnowsIt === false || !bridge()) ? "blocked" : null;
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
    if (isRunning(snapshot)) {
      this.stopWatching ??= poll(this.watch, () => 1000);
    } else {
      this.stopWatching?.();
      this.stopWatching = null;
    }
  }

  /** The HTML has been replaced. While the run goes on, the kernel's frames are newer. */
  saved(snapshot: Snapshot): void {
    if (!isRunning(snapshot) || !this.kernel) this.show(snapshot);
    if (!isRunning(snapshot)) channels.delete(this.name);
  }

  destroy(): void {
    this.dashboard.destroy();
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

  private readonly watch = async (): Promise<void> => {
    if (!this.host.isConnected) return;
    if (this.kernel) return this.probe();
    if (!this.isReport && Date.now() - this.born < 1500) return; // the widget may be on its way
    let why = "Run(path).widget() follows it, as does the JupyterLab extension.";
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
