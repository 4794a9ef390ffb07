"""The routes that labextension/src/catalog calls, in either server. They are private to it."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from nbtrain.server.index import RunIndex
from nbtrain.views.model.snapshot import Query
from nbtrain.views.model.view_model import MAX_COMPARED_RUNS

_CODES: dict[type, int] = {
    PermissionError: 403,
    FileNotFoundError: 404,
    FileExistsError: 409,
    RuntimeError: 409,
}


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json"
    version: str = ""

    @classmethod
    def refusal(cls, status: int, message: str) -> "Reply":
        return cls(status, json.dumps({"message": message}).encode())


def answer(
    index: RunIndex, route: str, parameters: dict[str, list[str]], body: bytes | None
) -> Reply:
    """Answer a request, which is a POST if it has a `body`. The host has checked who asks."""
    try:
        given = {k: v if k == "run" else v[-1] for k, v in parameters.items()}
        if body is not None and not isinstance(given := json.loads(body), dict):
            raise ValueError("Send a JSON object.")
        if route == "snapshot":
            return _snapshot(index, given)
        routes = _READING if body is None else _CHANGING
        if route not in routes:
            return Reply.refusal(405 if route in _READING | _CHANGING else 404, "No such route.")
        return Reply(200, json.dumps(routes[route](index, given)).encode())
    except (ValueError, OSError, RuntimeError) as error:
        return Reply.refusal(_CODES.get(type(error), 400), str(error))


def _snapshot(index: RunIndex, given: dict[str, Any]) -> Reply:
    paths = [index.path_of(_text(given, "id"))] if given.get("id") else _texts(given, "run")
    if not 0 < len(paths) <= MAX_COMPARED_RUNS:
        raise ValueError(f"Name 1 to {MAX_COMPARED_RUNS:,} runs.")
    query = Query.parse(json.loads(_text(given, "query", "{}")))
    version, data = index.snapshot(paths, _texts(given, "ids"), query, _text(given, "seen", ""))
    return Reply(204 if data is None else 200, data or b"", "application/octet-stream", version)


def _text(given: dict[str, Any], key: str, default: str | None = None) -> str:
    if not isinstance(value := given.get(key, default), str):
        raise ValueError(f"Send {key!r} as a string.")
    return value


def _texts(given: dict[str, Any], key: str) -> list[str]:
    values = given.get(key, [])
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError(f"Send {key!r} as a list of strings.")
    return values


def _marks(given: dict[str, Any], key: str) -> dict[str, str]:
    if not isinstance(marks := given.get(key), dict):
        raise ValueError(f"Send {key!r} as an object.")
    return {name: _text(marks, name) for name in ("name", "notes")}


def _run(given: dict[str, Any]) -> tuple[str, str]:
    return _text(given, "path"), _text(given, "id")


_Routes = dict[str, Callable[[RunIndex, dict[str, Any]], Any]]
_READING: _Routes = {
    "list": lambda index, x: index.listing(_text(x, "filter", ""), _text(x, "seen", "")),
    "advice": lambda index, x: index.advice(_text(x, "id"), _text(x, "seen", "")),
    "marks": lambda index, x: index.marks(*_run(x)),
}
_CHANGING: _Routes = {
    "order": lambda index, x: {"order": index.order(*_run(x), x.get("action"), x.get("value"))},
    "tag": lambda index, x: index.tag(*_run(x), _texts(x, "add"), _texts(x, "remove")),
    "edit": lambda index, x: {
        "path": index.edit(*_run(x), _marks(x, "before"), _marks(x, "after"))
    },
    "delete": lambda index, x: {"left": index.delete(*_run(x))},
}
