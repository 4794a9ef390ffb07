/** The dashboard as an anywidget. The other half is nbtrain/views/hosts/widget.py. */

import { type Kernel, Output, channel } from "./outputs";
import { type Answer, decode } from "../snapshot";

interface Reply extends Answer {
  id?: string;
  order?: string;
}

interface Model {
  get(name: "_frame"): DataView;
  get(name: "_blocking" | "_follows"): boolean;
  get(name: "_channel"): string;
  on(event: "change:_frame" | "change:_blocking", listener: () => void): void;
  on(event: "msg:custom", listener: (reply: Reply, buffers: ArrayBufferView[]) => void): void;
  send(message: object): void;
}

const PATIENCE = 2000;

/** It runs whether or not the widget has a view, and gives its frames to all that show them. */
function initialize({ model }: { model: Model }): () => void {
  const own = channel(model.get("_channel"));
  const waiting = new Map<string, (answer: [Reply, ArrayBufferView[]]) => void>();
  const ask = (message: object) =>
    new Promise<[Reply, ArrayBufferView[]]>((resolve) => {
      const id = `${Math.random()}`; // all pages that show a widget get all replies
      waiting.set(id, resolve);
      model.send({ ...message, id });
    });
  // Colab drops what the kernel's other threads send, so there the page asks for frames.
  const inColab = "colab" in ((globalThis as { google?: object }).google ?? {});
  const hear = () => (kernel.heard = inColab || !isRunning() ? Infinity : Date.now());
  const isRunning = () => kernel.frame.runs.some((run) => run.status === "running");
  const kernel: Kernel = {
    blocking: model.get("_blocking"),
    heard: 0,
    frame: decode(model.get("_frame")),
    query: async (query) => {
      const [{ error }, [answer]] = await ask({ type: "query", ...query });
      if (!answer) throw new Error(error);
      return decode(answer);
    },
    explain: async (run, step) => (await ask({ type: "explain", run, step }))[0],
    // A kernel that is busy with a cell reads this afterwards.
    order: async (run, order) => {
      const [reply] = await ask({ type: "order", run, ...order });
      if (!reply.order) throw new Error(reply.error);
      return reply.order;
    },
  };
  const onFrame = () => {
    kernel.frame = decode(model.get("_frame"));
    hear();
    for (const output of own.outputs) output.show(kernel.frame);
  };
  model.on("change:_frame", onFrame);
  model.on("change:_blocking", () => {
    kernel.blocking = model.get("_blocking");
    onFrame();
  });
  model.on("msg:custom", (reply, buffers) => {
    const wasSilent = Date.now() - kernel.heard > 2 * PATIENCE;
    if (wasSilent) onFrame();
    else hear();
    waiting.get(reply.id ?? "")?.([reply, buffers]);
    waiting.delete(reply.id ?? "");
  });
  own.kernel = kernel;
  onFrame();
  const poll = () => waiting.size || void ask({ type: "poll" });
  const timer = inColab && !kernel.blocking ? setInterval(poll, PATIENCE) : undefined;
  return () => {
    clearInterval(timer);
    own.kernel = undefined;
  };
}

function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  const first = decode(model.get("_frame"));
  const output = new Output(model.get("_channel"), first, { follows: model.get("_follows") });
  el.append(output.host);
  return () => output.host.parentNode === el && output.destroy();
}

export default { initialize, render };
