"""How a fit is to go on or end: a stop, an error, a divergence."""

import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from nbtrain.engine import errors, hosts
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.interrupts import StalledError
from nbtrain.engine.live import LiveState
from nbtrain.engine.state import Counts
from nbtrain.tracking.format.orders import Order


class Divergence(NamedTuple):
    at: Counts
    cause: str
    is_fatal: bool  # the weights are no longer finite


class FitStatus:
    """What has been asked of a fit, and what has gone wrong in it.

    As a context manager it takes an error as the fit's end. What was done is then still saved,
    unless the state went with it.
    """

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.stop = self.save = self.device_failed = self.is_out_of_time = False
        self.signal = 0
        self.error: BaseException | None = None
        self.divergence: Divergence | None = None

    def stop_for(self, number: int) -> None:
        """End after the chunks in flight, for a signal or for 0. Any thread may call this."""
        if number > self.signal:
            self.signal = number
        self.stop = True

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

    def agree(
        self, length: int, orders: Sequence[Order], feed: Feed
    ) -> tuple[int, bool, Sequence[Order]]:
        """The next chunk's length, 0 at a stop, and before it whether to save and which orders to
        apply: alike everywhere. Of several processes, the first takes the orders. They also tell
        what their feeds have staged, so that a chunk needs no other exchange."""
        length, save = 0 if self.stop else length, self.save
        if not self._live.mesh.several_hosts or self.device_failed:
            return length, save, orders
        mine = [min(length, 2**31 - 1), save, self.signal, self.error is not None, len(orders)]
        told = hosts.exchange(mine + feed.offer())
        lengths, saves, signals, failed, counts = told[:, : len(mine)].T
        feed.accept(told[:, len(mine) :])
        if failed.any():
            self._fail(RuntimeError(f"The fit failed on process {failed.argmax()}. See its error."))
        self.signal = max(self.signal, int(signals.max()))
        shared = hosts.from_first(lambda: orders) if counts[0] else []
        return int(lengths.min()), bool(saves.any()), [Order(*one) for one in shared]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None or isinstance(error, GeneratorExit):
            return False
        if isinstance(error, jax.errors.JaxRuntimeError) or errors.is_out_of_memory(error):
            self.device_failed |= not self._live.is_intact()
        self._fail(errors.explained(error))
        return True

    def _fail(self, error: BaseException) -> None:
        self.stop = True
        if isinstance(error, StalledError):
            return
        if isinstance(error, KeyboardInterrupt):
            self.signal = self.signal or signal.SIGINT
        elif self.error is None and not self.signal:  # a signal also kills a loader's workers
            self.error = error
