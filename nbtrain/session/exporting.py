"""A session's weights as a safetensors file."""

import os
from pathlib import Path
from typing import Any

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
        with locations.writing(path) as draft:
            safetensors_file.write(draft, own, step, session.handle.config())

    hosts.from_first(write)
    return locations.as_given(path)
