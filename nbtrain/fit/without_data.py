"""When a call that names no data goes without any, and what such a run cannot have."""

from typing import Any

from nbtrain.engine.data.sources import NoData
from nbtrain.engine.state import TrainState
from nbtrain.engine.step.steps import Step, Steps


def has_no_data(state: TrainState) -> bool | None:
    """What the run's first fit has decided, or None before its first step."""
    return bool(state.position.without_data) if state.position and state.counts.step else None


def training_data(given: Any, train: Step, state: TrainState) -> Any:
    """The data, or what stands for none."""
    decided, function = has_no_data(state), train.function
    if given is not None:
        if decided:
            raise ValueError(
                "This run trains without data, as its first fit did. Leave the data out, or start "
                "a new run from these weights with warm_start=. Data to evaluate on is eval_data=."
            )
        return given
    if decided is False:
        raise TypeError("This run trains on data, as its first fit did. Pass it again, first.")
    if not function.needs_no_batch:
        raise TypeError(
            f"There is no data, and {function} takes a batch. Pass the data. A function that draws "
            "its own examples has only key, rngs, step, training or state after the model."
        )
    if getattr(train, "microbatches", 1) > 1:
        raise ValueError(
            "accumulate splits a batch, and there is no data. Leave it out, or wrap the optimizer "
            "in optax.MultiSteps."
        )
    return NoData.TRAINING


def evaluation_data(given: Any, steps: Steps, *, is_asked_for: bool, has_data: bool) -> Any:
    """The evaluation's data, what stands for none, or None for no evaluation. An `eval_fn` that
    takes no batch asks for one by itself."""
    function = steps.eval.function
    is_own = function is not steps.train.function
    if given is None:
        goes_without = function.needs_no_batch and (is_own or (is_asked_for and not has_data))
        return NoData.EVALUATION if goes_without else None
    if function.needs_no_batch and not has_data:
        raise TypeError(
            f"There is data to evaluate on, and {function} takes no batch. Give the Trainer an "
            "eval_fn(model, batch), or leave the data out."
        )
    return given
