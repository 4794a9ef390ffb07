"""The source of the user's functions that have run, and of nothing around them."""

import ast
import functools
import linecache
import os
import textwrap
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import psutil

from nbtrain.engine import digests
from nbtrain.tracking.format.recipe import MAX_CODE_CHARACTERS

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_Function = ast.FunctionDef | ast.Lambda
_STARTED = psutil.Process().create_time() - 2  # a file's time may be rounded


class _Found(NamedTuple):
    name: str
    text: str
    file: str
    span: tuple[tuple[int, int], tuple[int, int]] | None

    def holds(self, other: "_Found") -> bool:
        if self.file != other.file or self.span is None or other.span is None:
            return other.span is None and other.name.startswith(f"{self.name}.<locals>.")
        (start, end), (its_start, its_end) = self.span, other.span
        return self.span != other.span and start <= its_start and its_end <= end


def of(functions: Iterable[CodeType]) -> dict[str, str]:
    """The sources by their qualified names. A method comes with its class."""
    found = list(dict.fromkeys(_find(x) for x in functions if x.co_name not in _COMPREHENSIONS))
    sources, room = dict[str, str](), MAX_CODE_CHARACTERS
    for name, text, *_ in (x for x in found if not any(other.holds(x) for other in found)):
        while name in sources:
            name += "'"
        if len(text) > room:
            text = f"# The source of {name} is left out for its size ({digests.of_all([text])})."
        sources[name], room = text, room - len(text)
    return sources


def _find(code: CodeType) -> _Found:
    file, name = code.co_filename, code.co_qualname
    text, current = _text_of(code)
    nodes = _definitions(text).get((code.co_name, current.co_firstlineno), [])
    if not (nodes := [pair for pair in nodes if len(nodes) == 1 or _is_of(pair[0], current)]):
        missing = f"# The source of {name} is missing. Its bytecode is {_digest(code)}."
        return _Found(name, missing, file, None)
    node, owner = nodes[-1]
    unit: Any = owner or node
    span = (_first_line(unit), unit.col_offset), (unit.end_lineno, unit.end_col_offset)
    if isinstance(unit, ast.Lambda):  # the rest of its line is not its own
        return _Found(name, ast.get_source_segment(text, unit) or "", file, span)
    lines = text.split("\n")[span[0][0] - 1 : span[1][0]]
    name = name.rpartition(".")[0] if owner else name
    return _Found(name, textwrap.dedent("\n".join(lines)), file, span)


def _text_of(code: CodeType) -> tuple[str, CodeType]:
    """The text of the code's file or cell, and the code as that text has it. A file that was
    edited since its import may no longer hold what runs."""
    file = code.co_filename
    if not os.path.isfile(file) or os.path.getmtime(file) < _STARTED:
        return "".join(linecache.getlines(file)), code
    linecache.checkcache(file)
    text = "".join(linecache.getlines(file))
    same = _compiled(text).get((code.co_qualname, _digest(code)), [])
    nearest = min(same, key=lambda x: abs(x.co_firstlineno - code.co_firstlineno), default=None)
    return ("", code) if nearest is None else (text, nearest)


@functools.lru_cache(32)
def _definitions(text: str) -> dict[tuple[str, int], list[tuple[_Function, ast.ClassDef | None]]]:
    """The functions by their names and first lines, each with the class whose method it is."""
    found: dict[tuple[str, int], list[Any]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    for parent in ast.walk(tree):
        for node in (x for x in ast.iter_child_nodes(parent) if isinstance(x, _Function)):
            owner = parent if isinstance(parent, ast.ClassDef) else None
            place = getattr(node, "name", "<lambda>"), _first_line(node)
            found.setdefault(place, []).append((node, owner))
    return found


@functools.lru_cache(32)
def _compiled(text: str) -> dict[tuple[str, str], list[CodeType]]:
    def within(code: CodeType) -> Iterator[CodeType]:
        yield code
        yield from (x for one in code.co_consts if isinstance(one, CodeType) for x in within(one))

    found: dict[tuple[str, str], list[CodeType]] = {}
    try:
        module = compile(
            text, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
        )
    except (SyntaxError, ValueError):
        return {}
    for code in within(module):
        found.setdefault((code.co_qualname, _digest(code)), []).append(code)
    return found


def _is_of(node: Any, code: CodeType) -> bool:
    """Whether one of several lambdas on a line has made this code."""
    body = node.body
    span = body.lineno, body.end_lineno, body.col_offset, body.end_col_offset
    return span in set(code.co_positions())


def _first_line(node: Any) -> int:
    return int(min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))))


def _digest(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _digest(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return digests.of_all([code.co_code, code.co_names, *map(constant, code.co_consts)])
