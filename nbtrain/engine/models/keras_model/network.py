"""A Keras model's layers and variables by name, and a stateless call of any function of it."""

import collections
import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import keras

from nbtrain.engine.models import library_internals as internals
from nbtrain.engine.models.layers import Described

Settings = list[dict[str, Any]]  # the plain attributes of each layer, and then of each variable
_PLAIN = bool, int, float, str, types.NoneType, types.FunctionType


class Network:
    """The structure of a model. Its arrays and its settings come with each call.

    Attributes:
        layers: By paths such as `block.dense_1`. The model itself has "".
        variables: By names such as `block.dense_1.kernel`.
    """

    layers: dict[str, Any]
    variables: dict[str, Any]

    def __init__(self, model: Any, like: "Network | None" = None) -> None:
        """A clone takes the names of the network that it is `like`."""
        self.model, tree, variables = model, list(_walk(model, (), set())), _unique(model.variables)
        names = _lasting_names(layers := [layer for _, layer in tree])
        paths = _distinct([".".join(names[id(one)] for one in path) for path, _ in tree])
        self.layers = dict(zip(like.layers if like else paths, layers, strict=True))
        owners = {id(x): path for path, layer in self.layers.items() for x in layer.variables}
        own = _distinct([f"{owners[id(x)]}.{x.name}".lstrip(".") for x in variables])
        self.variables = dict(zip(like.variables if like else own, variables, strict=True))
        weights = set(map(id, model.weights))
        self.seeds = {name for name, x in self.variables.items() if id(x) not in weights}

    def is_current(self) -> bool:
        return list(map(id, _unique(self.model.variables))) == list(
            map(id, self.variables.values())
        )

    def trainable(self) -> frozenset[str]:
        own = set(map(id, self.model.trainable_variables))
        return frozenset(name for name, x in self.variables.items() if id(x) in own)

    def settings(self) -> Settings:
        flags = ({internals.KERAS_TRAINABLE: x.trainable} for x in self.variables.values())
        return [*map(_settings_of, self.layers.values()), *flags]

    def arrays(self) -> dict[str, Any]:
        return {name: internals.keras_value(x) for name, x in self.variables.items()}

    def hold(self, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            internals.set_keras_value(self.variables[name], array)

    def clone(self, arrays: Mapping[str, Any], settings: Settings) -> "Network":
        try:
            other = Network(keras.models.clone_model(self.model), like=self)
        except Exception as error:
            raise TypeError(
                f"This needs a second {type(self.model).__name__}, and keras.models.clone_model "
                f"cannot make one: {error!s:.300} Give the model and its layers a get_config."
            ) from error
        for space, own in other._spaces(settings):
            space.update(own)
        other.hold(arrays)
        return other

    def call(
        self,
        fn: Callable[[Any], Any],
        arrays: Mapping[str, Any],
        settings: Settings,
        training: bool,
    ) -> tuple[Any, dict[str, Any]]:
        """What `fn(model)` returns on these arrays, and the arrays afterwards."""
        caller, names = _Caller(self.model, fn), {id(x): k for k, x in self.variables.items()}
        with self._set_to(settings):
            groups = caller.trainable_variables, caller.non_trainable_variables
            given = ([arrays[names[id(x)]] for x in group] for group in groups)
            caller.stateless_call(*given, training=training, return_losses=True)
        returned, after = caller.results.pop()
        return returned, {names[key]: array for key, array in after.items()}

    def described(self, arrays: Mapping[str, Any], settings: Settings) -> Described:
        nodes = {}
        for (path, layer), own in zip(self.layers.items(), settings, strict=False):
            kind: type = type(layer)
            nodes[path] = Described(kind, {k: x for k, x in own.items() if k in _arguments(kind)})
        for path, node in [*nodes.items(), *arrays.items()]:
            if path and path not in self.seeds:
                owner = max((k for k in nodes if path.startswith(f"{k}.")), key=len, default="")
                nodes[owner].parts[path.removeprefix(f"{owner}.")] = node
        return nodes[""]

    def _spaces(self, settings: Settings) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        holders = *self.layers.values(), *self.variables.values()
        return zip((one.__dict__ for one in holders), settings, strict=True)

    @contextlib.contextmanager
    def _set_to(self, settings: Settings) -> Iterator[None]:
        """A replay and a fork trace the same layers, which may have been changed since."""
        with contextlib.ExitStack() as stack:
            for space, own in self._spaces(settings):
                changed = {k: x for k, x in own.items() if space.get(k, x) is not x}
                stack.callback(space.update, {name: space[name] for name in changed})
                space.update(changed)
            yield


class _Caller(keras.layers.Layer):
    """Runs a function as its `call`. So each layer that the function calls has the stateless
    arrays, and gets `training` unless the function names it."""

    def __init__(self, model: Any, fn: Callable[[Any], Any]) -> None:
        super().__init__(name="nbtrain", dtype="float32", autocast=False)
        self.model, self.built = model, True
        self.__dict__.update(fn=fn, results=[])  # Keras would look for layers in them

    def call(self, training: bool | None = None) -> None:
        returned = self.fn(self.model)
        after = {id(x): x.value for x in self.model.variables}
        self.results.append((returned, after))


def _walk(layer: Any, path: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Each layer once, with the layers that lead to it."""
    seen.add(id(layer))
    yield path, layer
    for inner in internals.keras_sublayers(layer):
        if id(inner) not in seen and not isinstance(inner, keras.layers.InputLayer):
            yield from _walk(inner, (*path, inner), seen)


def _lasting_names(layers: list[Any]) -> dict[int, str]:
    """Keras numbers the layers without a name through the whole process, so a cell that is run
    again makes `dense_2` of `dense`. They get the numbers that a new process would give."""
    names, numbered = {id(one): one.name for one in layers}, collections.defaultdict(list)
    for layer in layers:
        stem, number = re.fullmatch(r"(.*?)(?:_([1-9]\d*))?", layer.name, re.DOTALL).groups()  # type: ignore[union-attr]
        if stem.replace("_", "") == type(layer).__name__.replace("_", "").lower():
            numbered[stem].append((int(number or 0), id(layer)))
    for stem, own in numbered.items():
        if max(own)[0] < internals.keras_names_given(stem):  # else the user has chosen them
            ranks = {number: i for i, number in enumerate(sorted({number for number, _ in own}))}
            names |= {key: f"{stem}_{ranks[k]}" if ranks[k] else stem for k, key in own}
    return names


def _settings_of(layer: Any) -> dict[str, Any]:
    own = {k: x for k, x in vars(layer).items() if isinstance(x, _PLAIN) and k != "name"}
    public = {k: x for k, x in own.items() if k[0] != "_" and not hasattr(type(layer), k)}
    return public | {internals.KERAS_TRAINABLE: layer.trainable}


@functools.lru_cache(256)
def _arguments(kind: type) -> Container[str]:
    return inspect.signature(kind.__init__).parameters  # type: ignore[misc]


def _unique(variables: list[Any]) -> list[Any]:
    return list({id(one): one for one in variables}.values())


def _distinct(names: list[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "'"
        found[name] = None
    return list(found)
