/** The page of `nbtrain ui`. Its address holds the token, and the runs that are open. */

import { poll } from "../bridge";
import { h } from "../dom";
import { RunList } from "./list";
import { RunPage } from "./page";
import { Routes } from "./routes";
import styles from "./ui.css";

const headers = { Authorization: `token ${new URLSearchParams(location.search).get("token")}` };
const routes = new Routes("nbtrain ui", (address, init) =>
  fetch(`nbtrain/${address}`, { ...init, headers }),
);
const hashOf = (paths: string[]) => `#${new URLSearchParams(paths.map((path) => ["run", path]))}`;
const list = new RunList(routes, (paths) => (location.hash = hashOf(paths)));
const main = h("main");
let page: RunPage | null = null;

function show(): void {
  const paths = new URLSearchParams(location.hash.slice(1)).getAll("run");
  page?.destroy();
  const onMove = () => history.replaceState(null, "", hashOf(page!.paths));
  page = paths.length ? new RunPage(paths, routes, onMove) : null;
  main.replaceChildren(page?.node ?? h("p", "Click a run, or select several and compare them."));
}

document.body.append(h("style", styles), list.node, main);
addEventListener("hashchange", show);
show();
poll(
  () => list.refresh(),
  () => 1000,
);
