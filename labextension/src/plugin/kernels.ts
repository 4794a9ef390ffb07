/** Asks the open notebooks' kernels to explain a step. The other half is views/hosts/explainers.py. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ISessionContext } from "@jupyterlab/apputils";

import type { Answer } from "../snapshot";

const MODULE = '__import__("sys").modules.get("nbtrain.views.hosts.explainers")';

/** A busy kernel is left alone: it would answer only after its cell, when nobody waits for it. */
export async function explain(app: JupyterFrontEnd, id: string, step: number): Promise<Answer> {
  if (!/^\w+$/.test(id) || !Number.isInteger(step)) return {};
  const kernels = [...app.shell.widgets("main")].map(
    (widget) => (widget as { sessionContext?: ISessionContext }).sessionContext?.session?.kernel,
  );
  for (const kernel of new Set(kernels)) {
    if (kernel?.status !== "idle" || (await kernel.info).language_info.name !== "python") continue;
    const answer = `getattr(${MODULE}, "answer", lambda *_: None)("${id}", ${step})`;
    const request = { code: "", silent: true, user_expressions: { answer } };
    const { content } = await kernel.requestExecute(request).done;
    const result = content.status === "ok" ? content.user_expressions.answer : null;
    const found = (result as { data?: Record<string, Answer> } | null)?.data?.["application/json"];
    if (found?.summary || found?.error) return found;
  }
  return {};
}
