"""A run has one writer. This is how a writer gets a run: a new one, or one that it takes over."""

import os
import time
from typing import Any

from nbtrain.tracking.format import data_files
from nbtrain.tracking.format import manifest as manifests
from nbtrain.tracking.format.config import differences
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import provenance

_FORCE = 'Pick another name for a new run, or pass resume="force" to go on with this config.'


def new_run(
    root: Folder, name: str, config: dict[str, Any], source: str, devices: list[str]
) -> tuple[Folder, Manifest]:
    manifest = Manifest(
        name=name,
        base_name=name,
        id=os.urandom(8).hex(),
        source=source,
        created=time.time(),
        config=config,
        columns={},
        provenance=provenance.collect(devices),
        writer=manifests.this_writer(),
    )
    return catalog.create(root, manifest)


def check_free(folder: Folder) -> Manifest:
    """The run's manifest, if nobody writes it."""
    manifest = catalog.read(folder)
    if manifest is None:
        raise FileNotFoundError(f"The run in {folder.location} is gone. Start a new one.")
    if manifest.current_status() == "running":
        writer = manifest.writer
        raise RuntimeError(
            f"The run {manifest.name!r} is being written by process {writer.get('pid')} on "
            f"{str(writer.get('machine')).split()[0]}. Stop that first, or pick another name. If "
            "that machine is gone, the run is free two minutes after its last sign of life."
        )
    return manifest


def is_known(manifest: Manifest, config: dict[str, Any]) -> bool:
    """Whether `config` is the run's, as it is now or as it was before any `Trainer.update`."""
    known = (one for one in (manifest.config, manifest.first_config) if one is not None)
    return any(not differences(one, config) for one in known)


def check_config(manifest: Manifest | None, config: dict[str, Any], way_out: str = _FORCE) -> None:
    if manifest is not None and manifest.id and not is_known(manifest, config):
        raise ValueError(
            f"Cannot resume {manifest.name!r}, because the config differs from its run.json:\n"
            + "".join(f"  {change}\n" for change in differences(manifest.config, config))
            + way_out
        )


def take_over(folder: Folder, source: str) -> Manifest:
    """Become the run's writer, `exclusively`. The previous one finds out through `check_owner`."""
    manifest = check_free(folder)
    manifest.status, manifest.source = manifest.current_status(), source
    manifest.format = manifests.FORMAT  # the files of format 1 are valid in format 2
    written = [manifests.FILE]
    if not manifest.id and (damaged := folder.read(manifests.FILE)):  # it may still be of use
        written.append(f"{manifests.FILE}.unreadable-{os.urandom(4).hex()}")
        folder.write(written[-1], damaged)
    manifest.id = manifest.id or os.urandom(8).hex()
    manifest.writer, manifest.progress.variable = manifests.this_writer(), ""
    folder.write(manifests.FILE, manifest.dumps())
    for name in reversed(written):
        folder.publish(name, folder.local / name)
    return manifest


def is_taken(folder: Folder, mine: Manifest) -> bool:
    """Whether another writer has the folder: it took the run over, or made a new one there."""
    try:
        data = folder.read_published(manifests.FILE)
    except Exception:  # a network fault never stops training
        return False
    # The token is random, so finding it needs no parsing. A damaged file names no other writer.
    return b'"token"' in (data or b"") and mine.writer["token"].encode() not in (data or b"")


def check_there(folder: Folder) -> None:
    def has_own_files() -> bool:
        return (folder.local / manifests.FILE).exists() or bool(data_files.listed(folder))

    if not folder.is_there(has_own_files):
        raise FileNotFoundError(
            f"The folder of this run, {folder.location}, was moved or deleted. "
            "Make a new Trainer to go on."
        )


def check_owner(folder: Folder, mine: Manifest) -> None:
    check_there(folder)
    if is_taken(folder, mine):
        raise taken_over(mine.name)


def taken_over(name: str) -> RuntimeError:
    return RuntimeError(
        f"The run {name!r} was taken over by another writer, and has changed. Use that one, or "
        "make another with resume=True."
    )
