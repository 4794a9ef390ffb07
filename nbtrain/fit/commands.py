"""Commands go into the loop through one queue. This is what they are, and what each one does."""

from __future__ import annotations

import signal
from collections import deque
from typing import Any, NamedTuple

import jax

from nbtrain.engine import errors, hosts
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.interrupts import StalledError
from nbtrain.engine.live import LiveState
from nbtrain.engine.state import Best, Counts
from nbtrain.tracking.format.orders import Order


class Stop(NamedTuple):
    """End the fit after the chunks in flight, and save."""

    signal: int = 0


class Fail(NamedTuple):
    """The same, and then raise."""

    error: BaseException


class Save(NamedTuple):
    """Save once this step's events are out."""


class Rest(NamedTuple):
    """Stand still once, between two chunks, for what another thread wants done."""


class SetBest(NamedTuple):
    """A better evaluation could not be saved, so this one counts again."""

    best: Best | None


Command = Stop | Fail | Save | Rest | SetBest | Order
CommandQueue = deque[Command]  # any thread, and a signal handler, may append


class Divergence(NamedTuple):
    at: Counts
    cause: str
    is_fatal: bool  # the weights are no longer finite


class LoopStatus:
    """How the fit is to go on or end, from its commands and its own errors.

    As a context manager it takes an error as the fit's end. What was done is then still saved,
    unless the state went with it.
    """

    def __init__(self, commands: CommandQueue, live: LiveState) -> None:
        self._commands, self._live = commands, live
        self.stop = self.save = self.rest = self.paused = self.device_failed = False
        self.orders: list[Order] = []
        self.signal = 0
        self.error: BaseException | None = None
        self.divergence: Divergence | None = None

    def poll(self) -> LoopStatus:
        """Take the commands that wait. Only the fit's own thread may call this."""
        while self._commands:
            match self._commands.popleft():
                case Stop(number):
                    self.stop, self.signal = True, max(self.signal, number)
                case Fail(error):
                    self._fail(error)
                case Save():
                    self.save = True
                case Rest():
                    self.rest = True
                case Order() as order:
                    self.orders.append(order)
                case SetBest(best):
                    self._live.update(best=best)
        return self

    @property
    def has_news(self) -> bool:
        """Whether a command waits, polled or not."""
        return bool(self._commands or self.stop or self.save or self.rest or self.orders)

    @property
    def broken(self) -> bool:
        """Whether the state is of no more use, so that nothing further is read."""
        return self.device_failed or (self.divergence is not None and self.divergence.is_fatal)

    @property
    def may_save(self) -> bool:
        return not self.device_failed and self.divergence is None

    def diverge(self, at: Counts, cause: str) -> None:
        """The host waits for the steps in flight here. If the weights outlast them, they count."""
        is_fatal = bool(non_finite_weights(self._live.value))
        self.divergence, self.stop = Divergence(at, cause, is_fatal), True

    def agree(self, length: int, feed: Feed) -> tuple[int, bool, list[Order]]:
        """The next chunk's length, 0 at a stop, and before it whether to save and which orders to
        apply: alike everywhere. Of several processes, the first takes the orders. They also tell
        what their feeds have staged, so that a chunk needs no other exchange."""
        length, save, self.save = 0 if self.poll().stop else length, self.save, False
        orders, self.orders = self.orders, []
        if not self._live.mesh.several_hosts or self.device_failed:
            return length, save, orders
        mine = [min(length, 2**31 - 1), save, self.signal, self.error is not None, len(orders)]
        told = hosts.exchange(mine + feed.offer())
        lengths, saves, signals, failed, counts = told[:, : len(mine)].T
        feed.accept(told[:, len(mine) :])
        if failed.any():
            self._fail(RuntimeError(f"The fit failed on process {failed.argmax()}. See its error."))
        self.signal = int(signals.max())
        shared = hosts.from_first(lambda: orders) if counts[0] else []
        return int(lengths.min()), bool(saves.any()), [Order(*one) for one in shared]

    def name(self, complete: bool) -> str:
        if isinstance(self.poll().error, Exception):
            return "failed"
        return "diverged" if self.divergence else "finished" if complete else "stopped"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None or isinstance(error, GeneratorExit):
            return False
        if isinstance(error, jax.errors.JaxRuntimeError) or errors.is_out_of_memory(error):
            self.device_failed |= not self._live.is_intact()
        self.poll()._fail(errors.explained(error))
        return True

    def _fail(self, error: BaseException) -> None:
        self.stop = True
        if isinstance(error, StalledError):
            return
        if isinstance(error, KeyboardInterrupt):
            self.signal = self.signal or signal.SIGINT
        elif self.error is None and not self.signal:  # a signal also kills a loader's workers
            self.error = error
