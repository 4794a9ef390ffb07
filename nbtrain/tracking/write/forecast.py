"""Whether a run will fill its disk before it ends."""

import shutil
from pathlib import Path

from nbtrain.tracking.format.manifest import Manifest

_HORIZON = 6 * 3600.0  # for a run whose end is unknown
_FURTHEST = 24 * 3600.0  # a budget such as steps=10**9 means "until I stop it"


def disk_warning(manifest: Manifest, folder: Path, bytes_per_second: float) -> str | None:
    progress, horizon = manifest.progress, _HORIZON
    if progress.total_steps and progress.steps_per_second:
        horizon = min((progress.total_steps - manifest.step) / progress.steps_per_second, _FURTHEST)
    free = shutil.disk_usage(folder).free
    if bytes_per_second * horizon <= free:
        return None
    less = "log less often" if manifest.source == "track" else "set replicas_every=100"
    return (
        f"This run writes {bytes_per_second * 3600 / 1e9:,.2f} GB an hour, which fills its "
        f"disk in {free / bytes_per_second / 60:.0f} minutes. Make room, or {less}."
    )
