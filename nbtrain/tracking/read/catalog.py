"""Finding the runs in a folder, and giving a new run a folder of its own."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from nbtrain._checks import warn
from nbtrain.tracking.format import data_files
from nbtrain.tracking.format import manifest as manifests
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.storage.folder import Folder

# Keras writes one run as two folders, which become prefixes of its keys.
SPLITS = ("train", "validation", "test", "eval", "val")
_OWN_NAMES = {manifests.FILE, manifests.TAGS_FILE, "data", "state", "replay"}
_SKIPPED = (".git", ".ipynb_checkpoints", "node_modules", "__pycache__", "site-packages")
_OWN_EVENT_FILE = re.compile(r"events\.out\.tfevents\.([0-9]{1,12})\.nbtrain\.[0-9]+")
_RESERVED = re.compile(r"checkpoints|con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def check_name(name: object) -> str:
    if name is None:
        return "run"
    if not isinstance(name, str) or not name.strip() or len(name) > 1000:
        raise ValueError(f"name must be a string of 1 to 1,000 characters, not {name!r:.80}.")
    return name


def create(root: Folder, manifest: Manifest) -> tuple[Folder, Manifest]:
    """Make the folder of a new run. A name that is taken gets a suffix."""

    def named(suffix: str) -> Manifest:
        return replace(manifest, name=manifest.name + suffix)

    folder, suffix = claim(root, manifest.name, manifests.FILE, lambda x: named(x).dumps())
    return folder, named(suffix)


def claim(root: Folder, name: str, file: str, data: Callable[[str], bytes]) -> tuple[Folder, str]:
    """A new folder with its first file, and the suffix that its name has got."""
    stem = slug(name)
    root.check_reachable()
    try:
        root.prepare()
        taken = root.listing()
        for number in itertools.count(1):
            suffix = f"-{number}" if number > 1 else ""
            if stem + suffix not in taken:
                with contextlib.suppress(FileExistsError):
                    (folder := root.child(stem + suffix)).create(file, data(suffix))
                    break
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot start a run in {root.location}: {error.strerror or error}. "
            "Pass dir= or set $NBTRAIN_DIR to a folder that you can write to.",
        ) from None
    return folder, suffix


def namesakes(root: Folder, name: str) -> list[str]:
    """The folders that `claim` may have made for this name."""
    folders = (child for child, size in root.listing().items() if size is None)
    return [child for child in folders if slug(name) in (child, _split(child)[0])]


def read(folder: Folder) -> Manifest | None:
    """The manifest of a run that nbtrain wrote, else None. A damaged one gets a stand-in, which has
    no id and is pieced together from the files' names."""
    data, where = folder.read(manifests.FILE), folder.path(manifests.FILE)
    if data and (manifest := manifests.loads(data, str(where))) is not None:
        return manifest
    names = folder.listing()
    stamps = [int(match[1]) for match in map(_OWN_EVENT_FILE.fullmatch, names) if match]
    files = data_files.listed(folder) if "data" in names else []
    emptied = data == b"" and names.keys() <= _OWN_NAMES
    if not (emptied or (files and (stamps or _has_records(folder, files)))):
        return None
    warn(f"{where} is damaged or missing: the config and status are lost.")
    created = min(stamps) + 0.999 if stamps else time.time()
    return Manifest(folder.name, _split(folder.name)[0], created=created, status="crashed")


def _has_records(folder: Folder, files: list[data_files.DataFile]) -> bool:
    """Whether data/ holds records. A run's numbers start low, so the first few files tell."""
    from nbtrain.tracking.read.record_reader import is_ours  # listing runs does without numpy

    return any(is_ours(folder, file) for file in files[:3])


def event_files(folder: Folder) -> dict[str, int]:
    """The TensorBoard files of another tool's run, with their sizes, oldest first."""
    entries = folder.listing()
    for split in SPLITS:
        if entries.get(split, 0) is None:
            inner = folder.listing(split)
            if manifests.FILE not in inner:
                entries |= {f"{split}/{name}": size for name, size in inner.items()}
    return {k: size for k, size in sorted(entries.items()) if "tfevents" in k and size is not None}


def _is_ours(folder: Folder) -> bool:
    """Whether the folder is a run or a sweep, either of which may have any name."""
    try:
        return any(folder.read(x) is not None for x in (manifests.FILE, manifests.SWEEP_FILE))
    except OSError:
        return False


class Search:
    """Finds every run at or under a folder. Other tools' runs are named by their relative paths."""

    def __init__(self, depth: int = 4, *, hidden: bool = False) -> None:
        self._depth, self._hidden = depth, hidden
        self.too_deep: list[Folder] = []

    def runs(self, folder: Folder, path: tuple[str, ...] = ()) -> Iterator[tuple[Folder, Manifest]]:
        if (own := read(folder)) is not None:
            yield folder, own
            return
        if (other := foreign(folder, "/".join(path) or folder.name)) is not None:
            yield folder, other
        for name, size in sorted(folder.listing().items()):
            if size is not None or (name[0] == "." and not self._hidden):
                continue
            child = folder.child(name)
            if name in _SKIPPED and not _is_ours(child):
                continue
            if len(path) == self._depth:
                self.too_deep += [child] * (other is None or name not in SPLITS)
                continue
            try:
                for found in self.runs(child, (*path, name)):
                    is_split = name in SPLITS and found[0] is child
                    if not (is_split and found[1].source == "tensorboard"):
                        yield found
            except (OSError, manifests.NewerFormatError) as error:
                warn(f"Skipped {child.location}. {error}")

    def limit_reached(self, root: Folder) -> str:
        """What to tell the user, if anything."""
        if not self.too_deep:
            return ""
        first = self.too_deep[0].location.removeprefix(root.location).lstrip("/\\")
        more = f" and {len(self.too_deep) - 1:,} more" * (len(self.too_deep) > 1)
        return f"The search for runs goes {self._depth} folders deep, so it left out {first}{more}."


def foreign(folder: Folder, name: str) -> Manifest | None:
    files = event_files(folder)
    if not files:
        return None
    stamps = [float(m[1]) for file in files if (m := re.search(r"tfevents\.(\d{1,12})", file))]
    created = min(stamps, default=0.0)
    return Manifest(name, base_name=name, source="tensorboard", created=created, status="finished")


def newest(root: Folder, name: str, source: str) -> Folder | None:
    """The newest run started under `name`, else the one that got that name through a suffix."""
    stem, matches, damaged = slug(name), [], []
    for child, size in root.listing().items():
        may_match = stem in (child, _split(child)[0])
        try:
            manifest = read(root.child(child)) if size is None else None
        except manifests.NewerFormatError:
            if may_match:
                raise
            continue
        if manifest is not None and not manifest.id:
            damaged += [(_age(child, manifest), child)] * may_match
        elif manifest is not None and name in (manifest.base_name, manifest.name):
            matches.append((manifest.base_name == name, rank(child, manifest), child, manifest))
    *_, child, manifest = max(matches, default=("", None))
    if damaged and (manifest is None or max(damaged)[0] > _age(child, manifest)):
        if (child := max(damaged)[1]) != stem:
            raise OSError(
                f"{root.path(f'{child}/{manifests.FILE}')} is damaged or missing, and that may be "
                f"the newest run that was started as {name!r}. To go on with it, resume "
                f"under the name {child!r}. Else move its folder out of {root.location}."
            )
    elif manifest is None:
        return None
    elif manifest.source != source:
        maker = "nbtrain.track" if manifest.source == "track" else "nbtrain.Trainer"
        raise ValueError(
            f"The run {manifest.name!r} was made by {maker}, as its {manifests.FILE} says. Resume "
            "it there, or pick another name."
        )
    return root.child(child)


def previous(folder: Folder) -> str:
    """The name of the folder that was made before this one, under the same name."""
    stem, number = _split(folder.name)
    return stem if number <= 2 else f"{stem}-{number - 1}"


def rank(folder_name: str, manifest: Manifest) -> tuple[float, bool]:
    """Orders runs by their start. A run comes after its copies, such as `job.bak`."""
    return manifest.created, slug(manifest.base_name) in (folder_name, _split(folder_name)[0])


def slug(name: str) -> str:
    """A name as any file system takes it."""
    stem = re.sub(r"[^\w.=,+@ -]", "_", name).encode()[:120].decode(errors="ignore")
    stem = re.sub(r"^[. ]|[. ]$", "_", stem)
    # Jupyter cannot open the first of these, nor Windows the others.
    return stem + "_" * bool(_RESERVED.fullmatch(stem))


def _split(folder_name: str) -> tuple[str, int]:
    """The name without the suffix that `create` may have given it, and that suffix."""
    match = re.fullmatch(r"(.+)-([2-9]|[1-9][0-9]+)", folder_name)
    return (match[1], int(match[2])) if match else (folder_name, 1)


def _age(folder_name: str, manifest: Manifest) -> tuple[float, int]:
    """Orders runs of one name, where the start of one is known to the second only."""
    return manifest.created // 1, _split(folder_name)[1]
