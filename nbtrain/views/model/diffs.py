"""What a view shows of two runs' difference, and of a run's code."""

from nbtrain.tracking.read.diffs import Difference, shown
from nbtrain.views.model.snapshot import DiffView

_MAX_SETTINGS = 40


def view(found: Difference, code_characters: int) -> DiffView:
    """The difference as texts, with so much of its code."""
    rows = [[key, *map(shown, values)] for key, values in found.settings.items()]
    notes = list(found.notes)
    if rows[_MAX_SETTINGS:]:
        notes.append(f"{len(rows) - _MAX_SETTINGS:,} more settings differ. See diff.settings.")
    if found.code and not code_characters:
        notes.append("The code differs too. A report has it with code=True.")
    settings = [["setting", *found.names], *rows[:_MAX_SETTINGS]]
    return DiffView(found.sentence, notes, settings, _cut(found.code, code_characters, "diff.code"))


def listing(code: dict[str, str], characters: int) -> str:
    return _cut("\n\n".join(code.values()), characters, "run.code")


def _cut(text: str, limit: int, whole: str) -> str:
    return text[:limit] + (f"\n… (see {whole})" if 0 < limit < len(text) else "")
