"""A step, traced and taken apart. Most of a training step's trace can be an earlier one's.

The user's code is in the function and in the optimizer's update, so those two are traced at each
call. The gradient and all around it follow from their jaxprs, and take most of the time.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from nbtrain.engine import jax_internals
from nbtrain.engine.jax_internals import walk
from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.step.calling import StepInput
from nbtrain.engine.step.constants import Constants
from nbtrain.engine.step.fingerprint import Fingerprint, jax_settings
from nbtrain.engine.step.metrics import Rows
from nbtrain.engine.step.steps import Step, TrainStep, update_alone
from nbtrain.engine.step.tracing import Traced, current_code, trace

_KEPT_STEPS = 64  # a sweep has some for each of its meshes


class Analysed(NamedTuple):
    traced: Traced
    constants: Constants
    fingerprint: Fingerprint

    @classmethod
    def of(cls, traced: Traced, *, training: bool) -> "Analysed":
        constants = Constants(traced, training=training)
        return cls(traced, constants, Fingerprint(traced.jaxpr, constants))


Updates = dict[Hashable, Analysed]  # those that were traced since the user's code last ran
_lock = threading.Lock()
_steps: OrderedDict[Hashable, Analysed] = OrderedDict()


class _UnknownError(Exception):
    """The jaxprs do not tell all that the step would compute."""


def analysed(
    step: Step, graph: ModelGraph, rows: Rows, given: StepInput, updates: Updates
) -> Analysed:
    """The step as the user's code is now. It must be a copy that keeps its `forwards`."""
    key = None
    if isinstance(step, TrainStep) and step.microbatches == 1 and not step.example_probe:
        forward = step.forward(graph, graph.structs, given.of_a_part(given.batch, 0))
        with contextlib.suppress(Exception):  # a fault of the user's comes up again below
            function = _function(forward.traced, forward.has_own_rules)
            update = _update(graph, given, updates)
            key = function, _structure(update), _rest(step, graph, rows, given)
    if key is not None and (known := _steps.get(key)) is not None:
        constants = known.constants.renumbered(update.constants.values)
        return Analysed(constants.step, constants, known.fingerprint)
    whole = trace(functools.partial(step, graph, rows), graph.structs, given)
    found = Analysed.of(whole, training=step.training)
    if key is not None and found.constants.are_the_numbers_of(update.constants):
        with _lock:
            _steps[key] = found
            if len(_steps) > _KEPT_STEPS:
                _steps.popitem(last=False)
    return found


def clear() -> None:
    _steps.clear()


def _function(forward: Traced, has_own_rules: bool) -> Hashable:
    """What the user's function computes, and what its derivative's rules do."""
    if has_own_rules:
        raise _UnknownError
    with current_code():
        rules = [rule for eqn in walk(forward.jaxpr) for rule in jax_internals.rules_of(eqn)]
    parts = [forward, *(Traced(rule, {}, None, rule.consts) for rule in rules)]
    if not all(jax_internals.shows_its_derivative(eqn) for x in parts for eqn in walk(x.jaxpr)):
        raise _UnknownError
    return tuple(_structure(Analysed.of(part, training=False)) for part in parts)


def _update(graph: ModelGraph, given: StepInput, updates: Updates) -> Analysed:
    if (key := (graph, repr(given.fixed.latecomers))) not in updates:
        update = functools.partial(update_alone, graph, given.fixed.latecomers)
        traced = trace(update, graph.structs, given.lr_scale, given.lr_scale)
        updates[key] = Analysed.of(traced, training=True)
    return updates[key]


def _structure(part: Analysed) -> Hashable:
    traced, _, found = part
    if traced.consts or found.callbacks or found.embedded_bytes or not found.complete:
        raise _UnknownError
    return found.structure, tuple(traced.changes), jax.tree.structure(traced.result)


def _rest(step: TrainStep, graph: ModelGraph, rows: Rows, given: StepInput) -> Hashable:
    """All that `TrainStep` reads beside the function and the update."""
    roles: Any = graph.trainable, graph.overwritten, graph.masters, graph.averages, graph.loss_scale
    layout = rows.total, rows.each, rows.mesh.jax_mesh, rows.mesh.axis
    options = step.extra_probes, step.watches_rows, graph.shadows, repr(given.fixed.latecomers)
    return graph.names, graph.structs, repr(roles), layout, options, jax_settings()
