"""The dashboard as an ipywidget. The front end is labextension/src/dashboard/widget.ts."""

import threading
import time
import uuid
import weakref
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read.groups import AUTO
from nbtrain.views.hosts import environment, explainers
from nbtrain.views.hosts.outputs import Output
from nbtrain.views.model import wire
from nbtrain.views.model.snapshot import Query
from nbtrain.views.model.view_model import LIVE_BYTES, ViewModel
from nbtrain.views.render import page

_FOLLOW_PERIOD = 0.5
_HEARTBEAT_PERIOD = 1.5


class Dashboard(anywidget.AnyWidget):
    """Shows a view model. While a fit is `blocking` the kernel, no message is read."""

    _esm = page.bundle()
    _frame = traitlets.Bytes().tag(sync=True)
    _blocking = traitlets.Bool().tag(sync=True)
    _channel = traitlets.Unicode().tag(sync=True)  # by which the page finds its HTML outputs
    _follows = traitlets.Bool().tag(sync=True)  # it goes on after its runs have ended

    def __init__(self, view_model: ViewModel, *, blocking: bool, follows: bool = False) -> None:
        self._view_model, self._outputs = view_model, list[Output]()
        self._shown: object = view_model.update()
        self._sent = time.monotonic()
        frame = wire.encode(view_model.snapshot())
        channel = uuid.uuid4().hex
        super().__init__(_frame=frame, _blocking=blocking, _channel=channel, _follows=follows)
        self.on_msg(Dashboard._on_message)

    def _show(self) -> None:
        """Put the dashboard into the running cell."""
        with self._view_model.lock:
            self._outputs.append(Output.of(self))

    def _finish(self) -> None:
        self._refresh()  # for a page whose output the update cannot reach
        while self._outputs:
            self._outputs.pop().finish()

    def _ipython_display_(self, **options: Any) -> None:
        """As a cell's value it is saved with the notebook. In a layout it is a plain widget."""
        if environment.display_mode("auto") in ("static", "summary"):  # nobody watches
            display(self._as_html(page.MAX_OUTPUT_BYTES) | {"text/plain": repr(self)}, raw=True)
        else:
            self._show()

    def _refresh(self, *, again: bool = False) -> None:
        """Send a frame if the run has changed; with `again`, also if it has not."""
        with self._view_model.lock:
            version, now = self._view_model.update(), time.monotonic()
            if version != self._shown:
                self._shown, self._sent = version, now
                self._frame = wire.encode(self._view_model.snapshot())
            elif again:
                self._sent = now
                self.send_state("_frame")
            elif now > self._sent + _HEARTBEAT_PERIOD and self._is_running():
                self._sent = now
                self.send({})  # without it, the page takes the kernel for gone
            for output in self._outputs:
                output.keep_current(version)

    def _is_running(self) -> bool:
        statuses = (one.manifest.status for one in self._view_model.followers)
        return self._view_model.sweep is not None or "running" in statuses

    def _as_html(self, limit: int) -> dict[str, Any]:
        with self._view_model.lock:
            channel = page.Channel(self._channel, self._follows)
            return page.lasting(self._view_model, channel, limit)

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        return "<nbtrain dashboard>"

    def _order(self, message: dict[str, Any]) -> dict[str, str]:
        followers = [x for x in self._view_model.followers if x.manifest.id == message.get("run")]
        try:
            order = Order.new(message.get("action"), message.get("value"))
            followers[0].source.send(order)
        except (ValueError, OSError, IndexError) as error:
            return {"error": str(error)}
        return {"order": order.id}

    def _on_message(self, message: dict[str, Any], buffers: Any) -> None:
        if message.get("type") == "poll":  # Colab drops the frames that other threads send
            self._refresh(again=True)
            self.send({"id": message.get("id")})
        elif message.get("type") == "order":
            self.send({"id": message.get("id"), **self._order(message)})
        elif message.get("type") == "explain":
            found = explainers.answer(str(message.get("run")), message.get("step") or 0)
            self.send({"id": message.get("id"), **found})
        elif message.get("type") == "query":
            try:
                with self._view_model.lock:
                    snapshot = self._view_model.snapshot(2 * LIVE_BYTES, Query.parse(message))
                self.send({"id": message.get("id")}, [wire.encode(snapshot)])
            except (ValueError, OSError) as error:
                self.send({"id": message.get("id"), "error": str(error)[:500]}, [])


def following(sources: list[RunSource], *, compare: bool, group_by: Any = AUTO) -> Dashboard:
    """A dashboard that reads its runs until it is closed."""
    view_model = ViewModel(sources, compare=compare, group_by=group_by)
    dashboard = Dashboard(view_model, blocking=False, follows=True)
    reference = weakref.ref(dashboard)
    threading.Thread(target=_follow, args=(reference,), name="nbtrain-follow", daemon=True).start()
    return dashboard


def _follow(reference: weakref.ref[Dashboard]) -> None:
    pause = _FOLLOW_PERIOD
    while True:
        time.sleep(pause)
        dashboard = reference()
        if dashboard is None or dashboard.comm is None:
            return
        began = time.monotonic()
        try:
            dashboard._refresh()
            running = dashboard._is_running()
        except OSError:  # the folder may come back
            running = False
        pause = max(_FOLLOW_PERIOD * (1 if running else 4), 20 * (time.monotonic() - began))
        del dashboard
