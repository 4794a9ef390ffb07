"""What a user's path or URL means: a local folder, one on Drive, or one in a store."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.storage.remote import DriveFolder, RemoteFolder, drive_mount

Location = str | os.PathLike[str]


def at(location: Location) -> Folder:
    text = os.fspath(location).removeprefix("file://")
    if "://" in text:
        return RemoteFolder(text.rstrip("/") if not text.endswith("://") else text)
    if (url := re.match(r"([a-z][a-z0-9]+):[/\\](.+)", text)) and not os.path.exists(text):
        raise ValueError(
            f"{text} is a URL that has lost a slash, as it does in a pathlib.Path. Pass it as a "
            f'string: "{url[1]}://{url[2]}".'
        )
    text = os.path.abspath(os.path.expanduser(text))
    return Folder(text) if drive_mount(text) is None else DriveFolder(text)


def root(dir: Location | None) -> Folder:
    """The folder that holds runs: `dir`, else $NBTRAIN_DIR, else ./runs."""
    return at(dir if dir is not None else os.environ.get("NBTRAIN_DIR") or "runs")


def parent(folder: Folder) -> Folder:
    protocol, separator, path = folder.location.rpartition("://")
    above = path.rpartition("/")[0] if separator else os.path.dirname(path)
    return at(protocol + separator + above)


def as_given(location: Location) -> Path | str:
    """What a function that wrote to `location` returns: a `Path`, or a URL as a string."""
    text = os.fspath(location).removeprefix("file://")
    return text if "://" in text else Path(text).expanduser()


def writing(location: Location) -> AbstractContextManager[Path]:
    """A local draft, which then becomes the file at a path or a URL, all at once."""
    target = at(location)
    folder = parent(target)
    folder.prepare()
    return folder.writing(target.name)
