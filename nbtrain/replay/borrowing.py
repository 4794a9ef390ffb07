"""Using the user's loader for a replay, and leaving it as it was found."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtrain.engine.data import epochs


@contextlib.contextmanager
def borrowed(data: Any) -> Iterator[Any]:
    """A context after which the loader, its sampler and its data set have their attributes, their
    epochs and their random generators as before, and so have `random` and numpy."""
    owner = getattr(data, "__self__", data)  # of a method, whose cursor may be an attribute
    spaces = [x for one in epochs.parts(owner) if type(x := getattr(one, "__dict__", None)) is dict]
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for one in (value for space in spaces for value in space.values()):
            if isinstance(one, np.random.Generator):
                stack.callback(setattr, one.bit_generator, "state", one.bit_generator.state)
            elif type(one) is random.Random:
                stack.callback(one.setstate, one.getstate())
            elif isinstance(one, np.random.RandomState):
                stack.callback(one.set_state, one.get_state())
        for space in spaces:
            stack.callback(space.update, dict(space))
        stack.enter_context(epochs.preserved(data))
        if getattr(data, "persistent_workers", False):  # it has one iterator, which a pass resets
            data = copy.copy(data)
            data._iterator = None
        yield data
