/** The plugin for JupyterLab 4 and Notebook 7: the Runs panel, its tabs, and the status item. */

import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette, WidgetTracker } from "@jupyterlab/apputils";
import { URLExt } from "@jupyterlab/coreutils";
import { ServerConnection } from "@jupyterlab/services";
import { IStatusBar } from "@jupyterlab/statusbar";
import { LabIcon } from "@jupyterlab/ui-components";
import { Widget } from "@lumino/widgets";

import { offer, poll } from "../bridge";
import { button, write } from "../dom";
import { whole } from "../format";
import { RunList } from "../catalog/list";
import { type Brief, Routes } from "../catalog/routes";
import { explain } from "./kernels";
import { Tab } from "./tab";

const OPEN = "nbtrain:open";
const SHOW_RUNS = "nbtrain:show-runs";

const icon = new LabIcon({
  name: "nbtrain:runs",
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24"><path class="jp-icon3" ' +
    'fill="none" stroke="#616161" stroke-width="2" stroke-linecap="round" stroke-linejoin="round" ' +
    'style="fill:none" d="M3 3v18h18M7 5l3 9 3-4 3 6 5 1"/></svg>',
});

function activate(
  app: JupyterFrontEnd,
  restorer: ILayoutRestorer | null,
  statusBar: IStatusBar | null,
  palette: ICommandPalette | null,
): void {
  const settings = app.serviceManager.serverSettings;
  const base = URLExt.join(settings.baseUrl, "nbtrain");
  const routes = new Routes(
    "The Jupyter server",
    (address, init) => ServerConnection.makeRequest(`${base}/${address}`, init, settings),
    (id, step) => explain(app, id, step),
  );
  const open = (paths: string[]) => void app.commands.execute(OPEN, { paths });
  const list = new RunList(routes, open);
  const panel = new Widget({ node: list.node });
  Object.assign(panel.title, { icon, caption: "Runs" });
  app.shell.add(panel, "left", { rank: 250 });
  restorer?.add(panel, panel.id);
  addTabs(app, routes, restorer);
  app.commands.addCommand(SHOW_RUNS, {
    label: "Show Runs",
    execute: () => app.shell.activateById(panel.id),
  });
  palette?.addItem({ command: SHOW_RUNS, category: "nbtrain" });

  const status = button("", () =>
    list.running.length === 1 ? open([list.running[0]!.path]) : app.shell.activateById(panel.id),
  );
  status.className = "nbtrain-status";
  statusBar?.registerStatusItem("nbtrain:status", {
    item: new Widget({ node: status }),
    align: "left",
    rank: 100,
  });

  const refresh = async () => {
    await list.refresh();
    write(status, describe(list.running));
    status.style.display = list.running.length ? "" : "none";
  };
  poll(refresh, () => (panel.isVisible || list.running.length ? 1000 : 3000));
  offer(routes);
}

function addTabs(app: JupyterFrontEnd, routes: Routes, restorer: ILayoutRestorer | null): void {
  const tabs = new WidgetTracker<Tab>({ namespace: "nbtrain" });
  const nameOf = (paths: string[]) => encodeURIComponent(paths.join("\n"));
  // Notebook 7's main area holds one document, so there a run opens beside it.
  const area = app.name === "Jupyter Notebook" ? "right" : "main";
  app.commands.addCommand(OPEN, {
    label: "Open Runs",
    execute: (args) => {
      const paths = args.paths as string[];
      let tab = tabs.find((known) => nameOf(known.paths) === nameOf(paths));
      if (!tab) {
        tab = new Tab(paths, routes, () => {
          tab!.id = `nbtrain-${nameOf(tab!.paths)}`;
          void tabs.save(tab!);
        });
        tab.id = `nbtrain-${nameOf(paths)}`;
        tab.title.icon = icon;
        void tabs.add(tab);
        app.shell.add(tab, area);
      }
      app.shell.activateById(tab.id);
    },
  });
  void restorer?.restore(tabs, {
    command: OPEN,
    args: ({ paths }) => ({ paths }),
    name: ({ paths }) => nameOf(paths),
  });
}

function describe(running: Brief[]): string {
  const [first] = running;
  if (!first || running.length > 1) return `● ${running.length} runs`;
  const { name, step, total } = first;
  return `● ${name.slice(0, 30)} ${total ? `${Math.floor((100 * step) / total)}%` : `step ${whole(step)}`}`;
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "nbtrain:plugin",
  description: "Lists, shows and stops nbtrain runs.",
  autoStart: true,
  optional: [ILayoutRestorer, IStatusBar, ICommandPalette],
  activate,
};

export default plugin;
