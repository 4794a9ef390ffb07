/** The one bundle: anywidget imports it, and a saved output or a report runs it inline. */

import { Output, orphan } from "./dashboard/outputs";
import { FORMAT, unpack } from "./snapshot";
import widget from "./dashboard/widget";

// The version keeps one release's code away from the outputs that another has saved.
const SAVED = `.nbtrain-output[data-format="${FORMAT}"]:not([data-upgraded])`;

/** Replaces the tables and images of nbtrain/views/render/static.py. If that fails, they stay. */
async function upgrade(element: HTMLElement): Promise<void> {
  const { channel = "" } = element.dataset;
  const data = element.querySelector("script")?.textContent;
  if (!data) return;
  element.dataset.upgraded = "";
  const earlier = orphan(channel);
  if (earlier) place(earlier, element);
  const snapshot = await unpack(data);
  const options = { isReport: "report" in element.dataset, follows: "follows" in element.dataset };
  const output = earlier ?? new Output(channel, snapshot, options);
  if (!earlier) place(output, element);
  output.saved(snapshot);
}

function place(output: Output, element: HTMLElement): void {
  element.append(output.host);
  element.querySelector<HTMLElement>(".nbtrain-static")!.style.display = "none";
  // The next update's script would run only after the page had shown its still pictures.
  const area = element.closest(".jp-OutputArea");
  const observer = new MutationObserver(() => {
    if (element.isConnected) return;
    observer.disconnect();
    upgradeAll(area!);
  });
  if (area && element.dataset.channel) observer.observe(area, { childList: true, subtree: true });
}

function upgradeAll(root: ParentNode): void {
  root.querySelectorAll<HTMLElement>(SAVED).forEach((element) => void upgrade(element));
}

upgradeAll(document);

export default widget;
