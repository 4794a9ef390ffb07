"""Recognising the values of libraries that may be absent, or half imported on another thread."""

import functools


def is_instance(value: object, name: str) -> bool:
    """Whether the value's class, or a base of it, has this top-level package and this name.

    >>> import collections
    >>> is_instance(collections.Counter(), "builtins.dict")
    True
    """
    kind: type = type(value)
    return name in _names(kind)


@functools.lru_cache(256)
def _names(kind: type) -> frozenset[str]:
    # The `__name__` of a class from C++ may be dotted: jax.Array's is "jaxlib._jax.Array".
    return frozenset(
        f"{str(base.__module__).partition('.')[0]}.{base.__name__.rpartition('.')[2]}"
        for base in kind.__mro__
    )
