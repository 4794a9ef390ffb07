"""The devices of a sweep's members, under `devices=`."""

import jax
from jax.sharding import Mesh

from nbtrain._checks import check_int


def meshes(devices: int | None) -> list[Mesh | None]:
    """A mesh for each member that can train at one time. None leaves the choice to its Trainer."""
    if devices is None:
        return [None]
    count, found = check_int("devices", devices), jax.devices()
    if count > len(found):
        raise ValueError(f"devices={count} is for each member, and there are only {len(found)}.")
    # Virtual devices share their threads, and the collectives of several fits could starve.
    at_once = 1 if count > 1 and found[0].platform == "cpu" else len(found) // count
    return [Mesh(found[i * count : (i + 1) * count], ("data",)) for i in range(at_once)]
