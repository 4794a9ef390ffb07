"""The driver's side of the orders: which a fit takes, applying them, and saying how that went."""

from collections.abc import Callable
from typing import Any

from nbtrain.engine.step.steps import CustomStep
from nbtrain.fit.commands import LoopStatus
from nbtrain.fit.options import FitOptions
from nbtrain.tracking.format import orders
from nbtrain.tracking.format.orders import Order


def controls(options: FitOptions) -> list[str]:
    lacking = {
        orders.EVALUATE: not options.eval_feeds,
        orders.LR_SCALE: isinstance(options.steps.train, CustomStep),
        orders.PAUSE: options.turn,  # the other members would wait too
        orders.UNPAUSE: options.turn,
    }
    return [action for action in orders.ACTIONS if not lacking.get(action)]


def apply(order: Order, trainer: Any, status: LoopStatus) -> str:
    """What the loop has left to do, as a callback would do it. Returns why not, if it fails."""
    if status.broken or status.poll().error is not None:
        return "the fit has ended badly."
    calls: dict[str, Callable[[], Any]] = {
        orders.SAVE: trainer.save,
        orders.LR_SCALE: lambda: trainer.update(lr_scale=order.value),
    }
    try:
        calls.get(order.action, int)()
    except (OSError, ValueError, RuntimeError, FloatingPointError) as error:
        return str(error)[:300]
    return ""
