"""A session's weights as a safetensors file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain.checkpoints import safetensors_file, weights
from nbtrain.engine import hosts
from nbtrain.engine.execute.executor import Executor
from nbtrain.session.session import Session
from nbtrain.tracking.storage import locations


def export(session: Session, path: str | os.PathLike[str], only: Any, convert: Any) -> Path | str:
    def read(executor: Executor) -> tuple[dict[str, Any], int]:
        return weights.on_the_host(executor.live, only), executor.live.value.counts.step

    arrays, step = session.read("export", read)

    def write() -> None:
        own = arrays if convert is None else weights.convert_all(convert, arrays)
        if convert is not None and (broken := _not_finite(own)) and not _not_finite(arrays):
            raise FloatingPointError(
                f"convert has made {broken[0]} not finite, so nothing is exported. If it narrows "
                "the dtype, take one with a wider range, such as bfloat16."
            )
        with locations.writing(path) as draft:
            safetensors_file.write(draft, own, step, session.handle.config())

    hosts.from_first(write)
    return locations.as_given(path)


def _not_finite(arrays: dict[str, np.ndarray]) -> list[str]:
    return [name for name, array in arrays.items() if not np.isfinite(array).all()]
