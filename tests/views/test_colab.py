"""The widget under a stand-in for Colab's manager, which gives a message's buffers as bytes."""

import json

import numpy as np

import nbtrain
from nbtrain.views.hosts.widget import Dashboard
from nbtrain.views.model.view_model import ViewModel

HOST = """async ([code, frame]) => {
  globalThis.google = { colab: {} };
  const bytes = (hex) => Uint8Array.from(hex.match(/../g), (pair) => parseInt(pair, 16));
  const state = { _frame: new DataView(bytes(frame).buffer), _blocking: false, _channel: "a" };
  const listeners = {};
  const model = {
    get: (name) => state[name],
    on: (name, listener) => (listeners[name] = listener),
    send: async (message) => {
      const [reply, buffers] = JSON.parse(await kernel(message));
      listeners["msg:custom"](reply, buffers.map(bytes));
    },
  };
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  const { default: widget } = await import(url);
  widget.initialize({ model });
  widget.render({ model, el: document.body });
}"""


def test_a_zoom_and_a_tensors_steps_are_read_and_a_failed_query_shows(page, expect, monkeypatch):
    def kernel(message):
        widget._on_message(message, [])
        return json.dumps(sent.pop())

    def fail(*arguments):
        raise OSError("The disk is gone.")

    with nbtrain.track() as run:
        for step in range(1, 20_001):
            large = {"t": np.full((64, 64), step, np.float32)} if step % 100 == 0 else {}
            run.log({"loss": float(np.sin(step))} | large)
    widget, sent = Dashboard(ViewModel([run._source], compare=False), blocking=False), []
    widget.send = lambda reply, buffers=(): sent.append([reply, [x.hex() for x in buffers]])
    page.expose_function("kernel", kernel)
    page.evaluate(HOST, [widget._esm, widget._frame.hex()])

    page.get_by_label("Step of t").fill("1")
    expect(page.locator(".tensor .steps")).to_have_text("step 200")
    expect(page.locator(".tensor .stats")).to_contain_text("min 200")
    expect(page.get_by_text("Long curves are thinned")).to_be_visible()
    box = page.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 330, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.get_by_text("Every step is shown")).to_be_visible()
    monkeypatch.setattr(ViewModel, "snapshot", fail)
    page.get_by_label("Step of t").fill("2")
    expect(page.get_by_role("alert")).to_contain_text("The disk is gone.")
