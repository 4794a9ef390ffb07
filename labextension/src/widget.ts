/** The dashboard as an anywidget. The other half is nbtrain/views/widget.py. */

import { Dashboard } from "./dashboard";
import { h } from "./dom";
import { type Source, decode } from "./snapshot";
import { PLUGIN_FLAG, offerStop } from "./stop";

interface Reply {
  id: string;
  ok?: boolean;
}

interface Model {
  get(name: "_frame"): DataView;
  get(name: "_blocking"): boolean;
  on(event: "change:_frame", listener: () => void): void;
  on(event: "msg:custom", listener: (reply: Reply, buffers: DataView[]) => void): void;
  off(event: string, listener: unknown): void;
  send(message: object): void;
}

const PATIENCE = 2000;

export function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  const waiting = new Map<string, (answer: [Reply, DataView[]]) => void>();
  const ask = (message: object) =>
    new Promise<[Reply, DataView[]]>((resolve) => {
      const id = `${Math.random()}`; // all views of a widget get all replies
      waiting.set(id, resolve);
      model.send({ ...message, id });
    });
  const onReply = (reply: Reply, buffers: DataView[]) => {
    waiting.get(reply.id)?.([reply, buffers]);
    waiting.delete(reply.id);
  };

  const blocking = model.get("_blocking");
  const source: Source = {
    stopIsDoubtful: blocking && !document.documentElement.hasAttribute(PLUGIN_FLAG),
    query: blocking
      ? undefined
      : async (query) => decode((await ask({ type: "query", ...query }))[1][0]!),
    async stop({ path, id }) {
      if (await offerStop(path, id)) return true;
      // A fit on another thread, or in another process, leaves the kernel free to answer.
      const answer = ask({ type: "stop", run: id }).then(([reply]) => reply.ok === true);
      return Promise.race([answer, new Promise<boolean>((no) => setTimeout(no, PATIENCE, false))]);
    },
  };
  const dashboard = new Dashboard(el.appendChild(h("div.nbtrain-live")), source);
  const onFrame = () => dashboard.update(decode(model.get("_frame")));
  model.on("change:_frame", onFrame);
  model.on("msg:custom", onReply);
  onFrame();

  // Colab drops the frames that the kernel's other threads send, so there the page asks for them.
  const inColab = "colab" in ((globalThis as { google?: object }).google ?? {});
  const poll = () => waiting.size || void ask({ type: "poll" });
  const timer = inColab && !blocking ? setInterval(poll, PATIENCE) : undefined;
  return () => {
    clearInterval(timer);
    model.off("change:_frame", onFrame);
    model.off("msg:custom", onReply);
    dashboard.destroy();
  };
}
