"""The devices of a sweep's members, under `devices=`."""

import os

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
    at_once = len(found) // count
    if found[0].platform == "cpu":
        # Virtual devices share their threads, so the collectives of several fits could starve. They
        # share the cores too, and each further one that is used costs a compilation.
        at_once = 1 if count > 1 else min(at_once, max(2, os.cpu_count() or 2))
    return [Mesh(found[i * count : (i + 1) * count], ("data",)) for i in range(at_once)]
