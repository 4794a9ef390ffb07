/** The routes of nbtrain/server/routes.py. */

import type { Bridge } from "../bridge";
import {
  type Advice,
  type Order,
  type Query,
  type RunView,
  type Snapshot,
  type SweepView,
  decode,
} from "../snapshot";

export interface Brief {
  path: string;
  name: string;
  status: string;
  step: number;
  total: number | null;
  foreign: boolean;
}

export interface Entry extends Brief {
  id: string;
  /** The name, with as many folders as tell it from its namesakes. */
  label: string;
  created: number;
  tags: string[];
  notes: string;
  settings: string;
}

export interface Listing {
  version: string;
  /** Those that match the filter, or null if the version is still the one that was seen. */
  runs: Entry[] | null;
  count: number;
  /** A sweep has `progress` while it runs. */
  sweeps: { path: string; progress: SweepView | null }[];
  running: Brief[];
  note: string;
}

export interface Marks {
  name: string;
  notes: string;
}

/** A host's way to its server. It is given the address after `nbtrain/`. */
export type Send = (address: string, init: RequestInit) => Promise<Response>;

export class Routes implements Bridge {
  constructor(
    private readonly host: string,
    private readonly send: Send,
    readonly explain: Bridge["explain"] = async () => ({}),
  ) {}

  async list(filter: string, seen: string): Promise<Listing> {
    return (await this.request("list", { filter, seen })).json();
  }

  async snapshot(
    runs: Snapshot["places"] | { id: string },
    query: Query = {},
    seen = "",
  ): Promise<[string, Snapshot | null]> {
    const named =
      "id" in runs ? runs : { run: runs.map(([path]) => path), ids: runs.map(([, id]) => id) };
    const body = { ...named, query: JSON.stringify(query), seen };
    const response = await this.request("snapshot", {}, body);
    const data = new DataView(await response.arrayBuffer());
    return [response.headers.get("X-Nbtrain-Version") ?? "", data.byteLength ? decode(data) : null];
  }

  async advice(id: string, seen: string): Promise<Advice> {
    return (await this.request("advice", { id, seen })).json();
  }

  /** As they are now. The list may have an earlier state, and has only the start of long notes. */
  async marks({ path, id }: Entry): Promise<Marks> {
    return (await this.request("marks", { path, id })).json();
  }

  async order(run: Entry | RunView, order: Order): Promise<string> {
    return (await this.change<{ order: string }>("order", run, order)).order;
  }

  async change<T>(route: string, { path, id }: Entry | RunView, more = {}): Promise<T> {
    return (await this.request(route, {}, { path, id, ...more })).json();
  }

  private async request(route: string, parameters: object, body?: object): Promise<Response> {
    // Polling must not keep an idle Jupyter server from shutting down.
    const query = new URLSearchParams({ ...parameters, no_track_activity: "1" });
    const init = body ? { method: "POST", body: JSON.stringify(body) } : {};
    const response = await this.send(`${route}?${query}`, init).catch(() => null);
    if (!response || response.status > 500) throw new Error(`${this.host} does not answer.`);
    if (!response.ok) {
      const unknown = "The server lacks nbtrain's routes. Is nbtrain installed where Jupyter runs?";
      const { message } = await response.json().catch(() => ({}));
      throw new Error(message || (response.status === 404 ? unknown : response.statusText));
    }
    return response;
  }
}
