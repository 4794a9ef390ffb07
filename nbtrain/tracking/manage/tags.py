"""A run's tags and notes. They have a file of their own, so they can be set while a fit runs."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from nbtrain._checks import warn
from nbtrain.tracking.format.manifest import TAGS_FILE, NewerFormatError
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage import locations
from nbtrain.tracking.storage.folder import Folder

FORMAT = 1
ABANDONED = "abandoned"  # the tag of an attempt that was set aside
_MAX_TAGS = _MAX_TAG_LENGTH = 100
_MAX_NOTES = 100_000


class Marks(NamedTuple):
    tags: tuple[str, ...] = ()
    notes: str = ""


class TagList(list[str]):
    """Tags that refuse a change in place, which would be lost. `+=` assigns, and works."""

    def __iadd__(self, more: Iterable[str]) -> list[str]:  # type: ignore[override, misc]
        return [*self, *checked_tags(more)]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([*self],)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError('Assign the tags: run.tags += ["best"], or run.tags = [...].')

    append = extend = insert = remove = pop = clear = __setitem__ = __delitem__ = _refuse


def read(folder: Folder) -> Marks:
    try:
        return _read(folder)
    except ValueError as error:
        warn(str(error))
        return Marks()


def change(folder: Folder, changed: Callable[[Marks], Marks]) -> Marks:
    with folder.exclusively():
        if catalog.read(folder) is None and not catalog.event_files(folder):
            raise FileNotFoundError(f"The run in {folder.location} was moved, renamed or deleted.")
        tags, notes = changed(_read(folder))
        check_notes(notes)
        marks = Marks(checked_tags(tags), notes)
        with locations.writing(folder.path(TAGS_FILE)) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **marks._asdict()}))
    return marks


def check_notes(notes: Any) -> None:
    if not isinstance(notes, str) or len(notes) > _MAX_NOTES:
        raise ValueError(
            f"notes must be a string of at most {_MAX_NOTES:,} characters, not {notes!r:.60}."
        )


def checked_tags(tags: Any) -> tuple[str, ...]:
    """The tags without repeats, if all are valid. A string is one tag."""
    listed = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    for tag in listed:
        is_short = isinstance(tag, str) and 0 < len(tag.strip()) <= _MAX_TAG_LENGTH
        if not (is_short and tag.isprintable() and "," not in tag):
            raise ValueError(
                f"A tag is a string of 1 to {_MAX_TAG_LENGTH} characters, on one line and without "
                f'a comma, not {tag!r:.60}. For several, write ["a", "b"].'
            )
    if len(found := tuple(dict.fromkeys(tag.strip() for tag in listed))) > _MAX_TAGS:
        raise ValueError(f"A run has at most {_MAX_TAGS} tags. Put the rest in its notes.")
    return found


def _read(folder: Folder) -> Marks:
    if (data := folder.read_published(TAGS_FILE)) is None:
        return Marks()
    where = folder.path(TAGS_FILE)
    try:
        own = json.loads(data)
        if own["format"] <= FORMAT:
            return Marks(checked_tags(own["tags"]), own["notes"] + "")
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"{where} is damaged, so the run's tags and notes are unknown. Mend it, or remove it."
        ) from None
    raise NewerFormatError(str(where), own["format"], FORMAT)
