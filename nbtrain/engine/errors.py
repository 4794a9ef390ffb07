"""The errors that several parts tell apart, such as running out of device memory."""

import contextlib
import re
from collections.abc import Iterator

import jax

CALLBACK, DATA, EVALUATION, TRACE = "callback", "data", "evaluation", "trace"


class UnreachableError(ValueError):
    """No state or batch that is left leads to a step."""


@contextlib.contextmanager
def arising_in(place: str) -> Iterator[None]:
    """Tags an error with the place that it has come through, for the advice that follows it."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("_nbtrain_places", set()).add(place)
        raise


def places(error: BaseException) -> set[str]:
    return set(vars(error).get("_nbtrain_places", ()))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device ran out of memory. TensorStore gives that status for a disk or quota too."""
    text = str(error)
    return (
        isinstance(error, jax.errors.JaxRuntimeError | ValueError)  # XLA raises either
        and ("RESOURCE_EXHAUSTED" in text or "Out of memory" in text)
        and not re.search(r"OS error|No space left|[Qq]uota|HTTP", text)
    )


def explained(error: BaseException) -> BaseException:
    """A device's out-of-memory error with the ways out. Any other error as it is."""
    if not is_out_of_memory(error):
        return error
    memory_error = MemoryError(
        f"The device ran out of memory ({str(error).splitlines()[0][:200]}). Use a smaller batch, "
        "or accumulate=4 to split it; fsdp=True to shard the weights and the optimizer; bfloat16; "
        "or nnx.remat. trainer.dry_run(data) gives the memory that a setting needs."
    )
    memory_error.__cause__ = error
    return memory_error
