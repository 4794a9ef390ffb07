"""An explanation as a run stores it: texts, which every view can show as they are."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

_PICTURE = "data:image/png;base64,"


@dataclass(frozen=True)
class Summary:
    """An explanation. A table is a list of rows, head first. `pictures` go with `examples`."""

    step: int
    exact: bool
    sentence: str
    notes: list[str]
    examples: list[list[str]]
    pictures: list[str]
    layers: list[list[str]]
    place: str
    code: str
    advice: str
    lines: list[str]
    variable: str = ""  # of the Trainer, in those lines
    later: list[str] = field(default_factory=list)  # the advice and its lines, for a new process

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "Summary | None":
        """The summary in a note, or None if it is damaged."""
        try:
            own = json.loads(text)
            fields: dict[str, Any] = {"step": int(own["step"]), "exact": own["exact"] is True}
            fields |= {key: str(own[key]) for key in ("sentence", "place", "code", "advice")}
            fields |= {key: list(map(str, own[key])) for key in ("notes", "lines")}
            fields |= {"variable": str(own.get("variable", ""))}
            fields |= {"later": list(map(str, own.get("later", ())))}
            fields |= {key: _table(own[key]) for key in ("examples", "layers")}
            return cls(**fields, pictures=[x for x in own["pictures"] if x.startswith(_PICTURE)])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None


def _table(rows: list[list[str]]) -> list[list[str]]:
    return [list(map(str, row)) for row in rows if len(row) == len(rows[0])]
