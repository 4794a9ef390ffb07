/**
 * A kernel that is busy with a fit reads no widget message. So a widget offers its Stop to the
 * page, where the JupyterLab plugin takes it to the server.
 */

export const STOP_EVENT = "nbtrain:stop";
export const PLUGIN_FLAG = "data-nbtrain-plugin";

export interface StopRequest {
  path: string;
  id: string;
  answer: (reached: boolean) => void;
}

export function offerStop(path: string, id: string): Promise<boolean> {
  return new Promise((answer) => {
    const detail: StopRequest = { path, id, answer };
    const ignored = document.dispatchEvent(
      new CustomEvent(STOP_EVENT, { detail, cancelable: true }),
    );
    if (ignored) answer(false);
  });
}
