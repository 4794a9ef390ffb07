/** A run or a comparison, from the server. It reads the run's folder, so it needs no kernel. */

import { poll } from "../bridge";
import { Dashboard } from "../dashboard/dashboard";
import { h } from "../dom";
import type { Routes } from "./routes";

export class RunPage {
  readonly node: HTMLElement;
  readonly title: string;
  private readonly dashboard: Dashboard;
  private readonly stopPolling: () => void;
  private version = "";
  private running = true;

  constructor(
    private readonly paths: string[],
    private readonly routes: Routes,
  ) {
    this.title = paths.length > 1 ? `${paths.length} runs` : paths[0]!.split("/").at(-1)!;
    const host = h("div.nbtrain-live");
    this.node = h("div", host);
    this.node.style.cssText = "height: 100%; padding: 8px; box-sizing: border-box; overflow: auto";
    this.dashboard = new Dashboard(host, {
      canQuery: true,
      steering: "sure",
      query: async (query) => (await routes.snapshot(paths, query))[1]!,
      order: (run, order) => routes.order(run, order),
      explain: (run, step) => routes.explain(run.id, step),
    });
    this.stopPolling = poll(
      () => this.refresh(),
      () => (this.running ? 500 : 2000),
    );
  }

  destroy(): void {
    this.stopPolling();
    this.dashboard.destroy();
  }

  private async refresh(): Promise<void> {
    if (this.version && !this.node.clientWidth) return;
    try {
      const [version, snapshot] = await this.routes.snapshot(this.paths, {}, this.version);
      this.version = version;
      this.dashboard.lost = "";
      if (snapshot) {
        this.running = snapshot.runs.some((run) => run.status === "running");
        this.dashboard.update(snapshot);
      }
    } catch (error) {
      this.running = false;
      this.version = "";
      this.dashboard.lose((error as Error).message);
    }
  }
}
