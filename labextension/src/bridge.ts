/**
 * A kernel that is busy with a fit reads no widget message, and a reopened notebook has no kernel
 * behind its outputs. So the JupyterLab plugin offers its way to the server to the whole page.
 */

import {
  type Advice,
  type Answer,
  FORMAT,
  type Order,
  type Query,
  type RunView,
  type Snapshot,
} from "./snapshot";

export interface Bridge {
  /** The snapshot is null if the version is still `seen`. */
  snapshot(run: { id: string }, query?: Query, seen?: string): Promise<[string, Snapshot | null]>;
  advice(id: string, seen: string): Promise<Advice>;
  order(run: RunView, order: Order): Promise<string>;
  explain(id: string, step: number): Promise<Answer>;
}

const KEY = Symbol.for(`nbtrain.bridge.${FORMAT}`);
const page = globalThis as { [KEY]?: Bridge };

export function offer(own: Bridge): void {
  page[KEY] = own;
}

export function bridge(): Bridge | undefined {
  return page[KEY];
}

/** Calls `work` again and again, never two at once, and not while the page is hidden. */
export function poll(work: () => Promise<void>, pause: () => number): () => void {
  let timer: ReturnType<typeof setTimeout> | undefined;
  let ended = false;
  const round = async () => {
    if (!document.hidden) await work();
    if (!ended) timer = setTimeout(round, pause());
  };
  void round();
  return () => {
    ended = true;
    clearTimeout(timer);
  };
}
