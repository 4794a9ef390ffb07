/** A run or a comparison, from the server. It reads the run's folder, so it needs no kernel. */

import { poll } from "../bridge";
import { Dashboard } from "../dashboard/dashboard";
import { h } from "../dom";
import type { Routes } from "./routes";
import type { Snapshot } from "../snapshot";

export class RunPage {
  readonly node: HTMLElement;
  /** The runs' paths, and once they are known their ids, by which a rename is followed. */
  private places: Snapshot["places"];
  private readonly dashboard: Dashboard;
  private readonly stopPolling: () => void;
  private version = "";
  private running = true;

  constructor(
    paths: string[],
    private readonly routes: Routes,
    private readonly onMove: () => void,
  ) {
    this.places = paths.map((path) => [path, ""]);
    const host = h("div.nbtrain-live");
    this.node = h("div", host);
    this.node.style.cssText = "height: 100%; padding: 8px; box-sizing: border-box; overflow: auto";
    this.dashboard = new Dashboard(host, {
      canQuery: true,
      steering: "sure",
      query: async (query) => (await routes.snapshot(this.places, query))[1]!,
      order: (run, order) => routes.order(run, order),
      explain: (run, step) => routes.explain(run.id, step),
    });
    this.stopPolling = poll(
      () => this.refresh(),
      () => (this.running ? 500 : 2000),
    );
  }

  get paths(): string[] {
    return this.places.map(([path]) => path);
  }

  get title(): string {
    const { paths } = this;
    return paths.length > 1 ? `${paths.length} runs` : paths[0]!.split("/").at(-1)!;
  }

  destroy(): void {
    this.stopPolling();
    this.dashboard.destroy();
  }

  private async refresh(): Promise<void> {
    if (this.version && !this.node.clientWidth) return;
    try {
      const [version, snapshot] = await this.routes.snapshot(this.places, {}, this.version);
      this.version = version;
      this.dashboard.lost = "";
      if (snapshot) {
        const before = `${this.paths}`;
        this.places = snapshot.places.map(([path, id], i) => [path, id || this.places[i]![1]]);
        if (`${this.paths}` !== before) this.onMove();
        this.running = !!snapshot.sweep || snapshot.runs.some((run) => run.status === "running");
        this.dashboard.update(snapshot);
      }
    } catch (error) {
      this.running = false;
      this.version = "";
      this.dashboard.lose((error as Error).message);
    }
  }
}
