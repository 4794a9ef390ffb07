"""`run.config`: a dict whose changes reach the run."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from nbtrain.tracking.format.config import plain_config

Settings = dict[str, Any]
_CHANGING = ("__setitem__", "__delitem__", "__ior__", "update", "setdefault", "pop", "popitem")


class Config(Settings):
    """A run's config as it was read, or the dict at `path` in it. A change is made to the config as
    the run has it then, and to this dict. A copy is a plain dict."""

    def __init__(
        self,
        values: Settings,
        read: Callable[[], Settings],
        write: Callable[[Settings], None],
        path: tuple[str, ...] = (),
    ) -> None:
        self._read, self._write, self._path = read, write, path
        self._take(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _take(self, values: Settings) -> None:
        dict.clear(self)
        for key, value in values.items():
            if isinstance(value, dict):
                value = Config(value, self._read, self._write, (*self._path, key))
            dict.__setitem__(self, key, value)

    def _change(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        whole = copy.deepcopy(self._read())
        own = functools.reduce(lambda inner, key: inner.setdefault(key, {}), self._path, whole)
        result = getattr(own, method)(*arguments, **options)
        self._write(plain_config(whole))
        self._take(plain_config(own))
        if method == "setdefault":
            return self[str(arguments[0])]
        return self if result is own else result


for _name in (*_CHANGING, "clear"):
    setattr(Config, _name, functools.partialmethod(Config._change, _name))
