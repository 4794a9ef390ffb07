"""The place in the user's code that an equation of a jaxpr comes from."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import jax

from nbtrain.engine import jax_internals
from nbtrain.engine.jax_internals import inner_jaxprs
from nbtrain.explain.scope import opened

_OURS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), part, "")
    for part in ("engine", "replay", "explain")
)
_LIBRARIES = ("jax", "flax", "optax", "equinox", "keras", "chex", "jaxtyping", "einops", "numpy")
# Those whose derivative can be infinite where they are not, the likeliest first.
_STEEP = (
    "sqrt",
    "rsqrt",
    "cbrt",
    "log",
    "log1p",
    "acos",
    "asin",
    "atanh",
    "acosh",
    "atan2",
    "pow",
    "exp",
    "div",
)


class Site(NamedTuple):
    """One instruction of Python's. A derivative has the site of its function."""

    code: CodeType
    instruction: int

    @property
    def line(self) -> int:
        place = next(itertools.islice(self.code.co_positions(), self.instruction // 2, None), None)
        return (place and place[0]) or self.code.co_firstlineno


def site_of(eqn: Any, inherited: Site | None) -> Site | None:
    return inherited or next((x for x in _stack(eqn) if not _is_library(x.code.co_filename)), None)


def library_site(eqn: Any) -> Site | None:
    """The site in a library, for what no line of the user's has made, such as an update."""
    own = os.path.dirname(jax.__file__) + os.sep
    return next((x for x in _stack(eqn) if not x.code.co_filename.startswith(own)), None)


def inherited_by(inner: Any, site: Site | None, inherited: Site | None) -> Site | None:
    """The site that all equations of an inner jaxpr take, if any.

    JAX keeps a library's function as it was first traced, with the stack of that call. So all in it
    gets the site of this call, unless it may hold the user's own functions.
    """
    file = jax_internals.jitted_file(opened(inner))
    is_kept = file is not None and _is_library(file)
    return inherited or (site if is_kept and _is_of_one_site(inner) else None)


def steep_operation(jaxpr: Any, site: Site | None) -> str | None:
    names = {eqn.primitive.name for eqn, own in _walk(jaxpr, None) if own == site}
    return next((name for name in _STEEP if name in names), None)


def _is_of_one_site(jaxpr: Any) -> bool:
    return len({site_of(eqn, None) for eqn in opened(jaxpr).eqns}) <= 1


def _walk(jaxpr: Any, inherited: Site | None) -> Iterator[tuple[Any, Site | None]]:
    for eqn in opened(jaxpr).eqns:
        yield eqn, (site := site_of(eqn, inherited))
        for inner in inner_jaxprs(eqn):
            yield from _walk(inner, inherited_by(inner, site, inherited))


def _stack(eqn: Any) -> Iterator[Site]:
    """The Python stack that made an equation, from the inside out, up to the step."""
    frames = map(Site, *jax_internals.stack(eqn))
    return itertools.takewhile(lambda site: not site.code.co_filename.startswith(_OURS), frames)


@functools.cache
def _is_library(file: str) -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = tuple(os.path.dirname(one) + os.sep for one in files if one)
    return file.startswith((*folders, contextlib.__file__, functools.__file__, "<frozen"))
