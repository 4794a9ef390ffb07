"""What an error means for the state, and how it is told to the user."""

from __future__ import annotations

import jax

from nbtrain.engine.control import Control
from nbtrain.engine.state import State


def note(error: BaseException, control: Control, state: State) -> None:
    """End the fit with this error. What was done is saved, unless the state went with it."""
    if isinstance(error, jax.errors.JaxRuntimeError) and not state.is_intact():
        control.device_failed = True
    control.fail(explained(error))


def explained(error: BaseException) -> BaseException:
    """A device's out-of-memory error with the ways out. Any other error as it is."""
    text = str(error)
    out_of_memory = "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
    if not (isinstance(error, jax.errors.JaxRuntimeError) and out_of_memory):
        return error
    memory_error = MemoryError(
        f"The device ran out of memory ({text.splitlines()[0][:200]}). Use a smaller batch, or "
        "accumulate=4 to split it; fsdp=True to shard the weights and the optimizer; bfloat16; or "
        "nnx.remat. trainer.dry_run(data) gives the memory that a setting needs."
    )
    memory_error.__cause__ = error
    return memory_error
