"""A folder under a server's root. Nothing outside that root is read or written."""

import os
from pathlib import Path

from nbtrain.tracking.storage.folder import Folder


class Confined(Folder):
    """A local folder that does not see what links lead to outside the root."""

    def __init__(self, location: str, root: Path) -> None:
        super().__init__(location)
        self._root = root

    def child(self, name: str) -> Folder:
        return Confined(str(self.path(name)), self._root)

    def listing(self, under: str = "") -> dict[str, int | None]:
        if not self.is_inside(under):
            return {}
        base = f"{self.location}/{under}/"
        found = super().listing(under).items()
        return {k: v for k, v in found if not os.path.islink(base + k) or self.is_inside(base + k)}

    def read(self, name: str) -> bytes | None:
        return (
            super().read(name) if (self.local / name).is_file() and self.is_inside(name) else None
        )

    def is_inside(self, name: str = "") -> bool:
        return Path(os.path.realpath(self.local / name)).is_relative_to(self._root)
