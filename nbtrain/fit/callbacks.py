"""What a runner knows of callbacks."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbtrain.events import Event

Callback = Callable[[Any, Event], object]  # of the Trainer, and an event


class Outline(NamedTuple):
    """The names that a fit will report, as far as tracing tells before the first update."""

    train: list[str] | None
    eval: dict[str, list[str]]
    summarized: bool


class Builtin:
    """A callback that says which events it wants, so the model is handed back for those alone."""

    _period = 0  # if it has one, chunks end at its multiples
    _only_reads = False  # so a backfill can take it
    _arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}  # that would make it again

    def __call__(self, trainer: Any, event: Event) -> None:
        raise NotImplementedError

    def _check(self, outline: Outline) -> None:
        """Raise, before the first update, if the fit will not give what this needs."""

    def _wants(self, event: Event) -> bool:
        raise NotImplementedError


def check_callbacks(given: Any) -> tuple[Callback, ...]:
    callbacks = tuple(given) if isinstance(given, Iterable) else () if given is None else (given,)
    for callback in callbacks:
        try:
            inspect.signature(callback).bind(None, None)
        except ValueError:  # a built-in without a signature
            continue
        except TypeError:
            raise TypeError(
                f"A callback is called as callback(trainer, event), which {callback!r:.80} does "
                "not take. For a function of the trainer alone, use nbtrain.Every."
            ) from None
    return callbacks
