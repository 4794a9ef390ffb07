"""The public names and their signatures. A line of tests/public.txt may gain optional arguments
and new lines may be added, but nothing in it is ever removed or renamed."""

import dataclasses
import inspect
import re

import nbtrain
from nbtrain.cli.commands import _parser
from tests.support import ROOT

PROTOCOLS = {"__len__", "__iter__", "__getitem__", "__call__", "__enter__", "__contains__"}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return re.sub(r"<class '.*?(\w+)'>", r"\1", str(inspect.Signature(bare)))


def surface(prefix, module):
    for name in sorted(module.__all__):
        thing, name = getattr(module, name), f"{prefix}.{name}"
        assert inspect.getdoc(thing), name
        if inspect.ismodule(thing):
            yield from surface(name, thing)
        elif (
            dataclasses.is_dataclass(thing)
            and thing.__dataclass_params__.frozen
            and signature(thing).startswith("(*")
        ):
            fields = (field.name for field in dataclasses.fields(thing) if field.name[0] != "_")
            yield f"{name}: {', '.join(fields)}"
        else:
            yield name + signature(thing)
        for member, value in sorted(vars(thing).items()) if inspect.isclass(thing) else ():
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif (member[0] != "_" or member in PROTOCOLS) and callable(getattr(thing, member)):
                yield f"{name}.{member}{signature(getattr(thing, member))}"


def commands():
    for name, parser in _parser()._subparsers._group_actions[0].choices.items():
        words = [
            "/".join(action.option_strings) or action.metavar for action in parser._actions[1:]
        ]
        yield f"$ nbtrain {name} {' '.join(words)}"


def test_the_public_surface_is_as_pinned():
    pinned = (ROOT / "tests/public.txt").read_text().splitlines()
    assert [*surface("nbtrain", nbtrain), *commands()] == pinned


def test_the_reference_names_all_of_it():
    reference = (ROOT / "docs/reference/api.md").read_text()
    words = set(
        re.findall(
            r"[a-zA-Z]\w+", re.sub(r"__\w+__.*", "", (ROOT / "tests/public.txt").read_text())
        )
    )
    assert words - set(re.findall(r"\w+", reference)) == set()
