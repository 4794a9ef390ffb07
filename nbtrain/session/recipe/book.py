"""A run's recipes over its steps: noting each new one, and refusing a resume with another loss."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbtrain._checks import notice, warn
from nbtrain.engine import hosts
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.execute.program_set import EDITED
from nbtrain.engine.live import LiveState
from nbtrain.engine.step.forward import Forward
from nbtrain.engine.step.steps import Step
from nbtrain.session.recipe import describing
from nbtrain.session.run_handle import RunHandle
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.format import recipe as recipe_format
from nbtrain.tracking.format.recipe import EARLIER, EMPTY, PREFIX, Recipe
from nbtrain.tracking.read import diffs, recipes

_OF_THE_START = ("model.init", "warm_start")
_OF_THE_MACHINE = ("devices", "fsdp", "accumulate")
_OF_THE_CODE = (EDITED[0], *changes.FUNCTIONS)  # the changes that account for another digest
_MAX_ROWS, _MAX_CAUSES, _MAX_DIFF_CHARACTERS = 12, 5, 4000
_NAMES = "the run", "this Trainer"


class OtherObjectiveError(ValueError):
    """A resumed Trainer computes another loss than its run did. `difference` says how."""

    def __init__(self, name: str, difference: str) -> None:
        self.difference = f"{name!r} was trained with another objective: {difference}"
        super().__init__(
            f"{self.difference}\nBuild the Trainer as it was. Or pick another name for a new run, "
            'with warm_start= for these weights; or pass resume="force" to go on all the same.'
        )


class RecipeBook:
    """Describes each training program before its first step. Describing never fails a fit."""

    def __init__(self, live: LiveState, handle: RunHandle, *, is_resumed: bool) -> None:
        self._live, self._handle = live, handle
        self.is_guarded = is_resumed  # until the objective is known to be the run's, or is replaced
        self.is_warm_start = False
        self._is_resumed = is_resumed  # until a difference has been told
        self._stored: dict[int, Recipe] | None = None if is_resumed else {}
        self._unwritten: list[tuple[int, Recipe]] = []
        self._described: tuple[Any, ...] = ()  # the step and the graph, in this fit

    @property
    def stored(self) -> dict[int, Recipe]:
        """The recipes by their first steps."""
        if self._stored is None:
            reader = self._handle.open().whole_reader
            notes = hosts.from_first(lambda: list(reader().notes(records.RECIPE).items()))
            self._stored = recipe_format.by_step(dict(notes))
        return self._stored

    def inherit(self, parent: "RecipeBook", step: int) -> None:
        self._stored = {first: one for first, one in parent.stored.items() if first <= step}
        self.is_warm_start = bool(recipe_format.in_force(parent.stored, 1).values.get("warm_start"))
        self._handle.writer.set_fields(recipe=recipe_format.in_force(self.stored, step).values)

    def check(self, step: Step, spec: BatchSpec | None, forward: Forward | None = None) -> None:
        """Raise if a resumed Trainer surely has another objective than its run. `forward` is a
        trace that is at hand."""
        if self.is_guarded and spec is not None and self._before() is not EMPTY:
            difference = None
            with contextlib.suppress(Exception):  # it may not take the stored shapes
                difference = self._other_objective(step, spec, forward)
            if difference := hosts.from_first(lambda: difference):
                raise OtherObjectiveError(self._handle.open().name, difference)

    def pass_by(self, step: Step, spec: BatchSpec | None) -> None:
        """A fit has nothing to train, as when a script goes through its stages again. If it has
        one of the run's objectives, the edits that follow are this process's own."""
        if self.is_guarded and spec is not None and self._before() is not EMPTY:
            with contextlib.suppress(Exception):
                self.is_guarded = self._unknown_recipe(step, spec, None) is not None

    def begin_fit(self) -> None:
        self._described, self._unwritten = (), []

    def before_program(self, step: Step, program: ChunkProgram, feed: Feed) -> None:
        """A program is about to make a step, and it is not the one that made the last."""
        state = self._live.value
        if self._described == (step, program.graph) and EDITED not in state.changes:
            return
        before = self._unwritten[-1][1] if self._unwritten else self._before()
        is_new_fit, self._described = not self._described, (step, program.graph)
        with _never_failing():
            now = self._describe(step, program, feed if is_new_fit else None, before)
            if before is not EMPTY:
                now.values.update(self._note_changes(before, now))
            self._unwritten.append((state.counts.step + 1, now))
        self.is_guarded = self._is_resumed = False

    def after_chunk(self, last_step: int) -> None:
        while self._unwritten and self._unwritten[0][0] <= last_step:
            (first, recipe), writer = self._unwritten.pop(0), self._handle.writer
            self._stored = {step: one for step, one in self.stored.items() if step < first}
            if (text := recipe.dumps()) != recipe_format.in_force(self.stored, math.inf).dumps():
                self._stored[first] = recipe
                writer.add(records.NOTE, records.RECIPE, first, text)
            writer.set_fields(recipe=recipe.values)

    def _before(self) -> Recipe:
        return recipe_format.in_force(self.stored, self._live.value.counts.step)

    def _unknown_recipe(
        self, step: Step, spec: BatchSpec, forward: Forward | None
    ) -> Recipe | None:
        """The step's recipe in the stored shapes, or None if the run has had its objective."""
        before, live, now = self._before(), self._live, EMPTY
        batches = [one.batch for one in (before, *self.stored.values())]
        for batch in (batch for i, batch in enumerate(batches) if batch not in batches[:i]):
            if forward is None or forward.batch != batch:
                forward = describing.forward_at(step, live, spec, batch)
            digest = forward.objective(live.value.graph.names, of_the_loss=step.needs_loss).text
            if any(one.values.get("objective") == digest for one in self.stored.values()):
                return None
            now = describing.of_the_step(step, live, forward) if batch == before.batch else now
        return now

    def _other_objective(self, step: Step, spec: BatchSpec, forward: Forward | None) -> str | None:
        before, now = self._before(), self._unknown_recipe(step, spec, forward)
        if now is None or _other_packages(before, now):
            return None
        old, new = (replace(one, values=_of_the_function(one.values)) for one in (before, now))
        sizes = {"data.batch_size": spec.rows, "devices": self._live.mesh.jax_mesh.size}
        factors = [size / before.values[key] for key, size in sizes.items() if key in before.values]
        differing = recipes.differing([old.values, new.values])
        others = [key for key, pair in differing.items() if not _follows(pair, factors)]
        if others == ["objective"] and not old.edited_in(new):
            return None
        causes = "; ".join(diffs.recipe_causes(old, new, _NAMES)[:_MAX_CAUSES])
        return f"{causes}.\n{diffs.code_diff(old, new, _NAMES)[:_MAX_DIFF_CHARACTERS]}".rstrip()

    def _describe(
        self, step: Step, program: ChunkProgram, feed: Feed | None, before: Recipe
    ) -> Recipe:
        """The recipe now. The objective is traced in the earlier shapes for as long as the data
        stays, since the first batch of a fit may be a short one."""
        live, settings, forward = self._live, self._handle.settings, program.forward
        assert forward is not None
        data = {key: value for key, value in before.values.items() if _root(key) == "data"}
        if feed is not None and not _goes_on(feed, program.spec, data):
            data = describing.of_the_data(feed, program.spec)
        others = data | {"seed": settings.seed, "accumulate": settings.accumulate}
        others |= {"devices": live.mesh.jax_mesh.size, "fsdp": live.mesh.fsdp}
        graph = program.graph
        others |= {} if graph.shadows.ema is None else {"ema": graph.shadows.ema}
        others |= {"master_weights": True} if graph.masters or graph.loss_scale else {}
        shaping = [k for k in others if k.startswith(("data.batch_size", "data.columns", "accum"))]
        is_alike = all(before.values.get(key) == others[key] for key in shaping)
        if is_alike and forward.batch != before.batch:
            with contextlib.suppress(Exception):  # a new function may not take those shapes
                forward = describing.forward_at(step, live, program.spec, before.batch)
        recipe = describing.of_the_step(step, live, forward, program)
        start = {key: before.values[key] for key in _OF_THE_START if key in before.values}
        if not live.value.counts.step:
            start = {"model.init": describing.first_weights(live)}
            start |= {"warm_start": True} if self.is_warm_start else {}
        if forward is not program.forward and "update" in recipe.values.keys() & before.values:
            start["update"] = before.values["update"]
        return replace(recipe, values=recipe.values | start | others)

    def _note_changes(self, before: Recipe, now: Recipe) -> dict[str, str]:
        """Note a row for each telling difference that has none of its own. Returns the keys that
        tell the run from one that has had its new recipe all along."""
        live, rows = self._live, dict[str, Any]()
        earlier = {k: x for k, x in before.values.items() if k.startswith(EARLIER)}
        old = {key: value for key, value in before.values.items() if key not in earlier}
        made = {name for name, _ in live.value.changes if not name.startswith(PREFIX)}
        is_told = not made.isdisjoint(_OF_THE_CODE)
        for key, pair in recipes.telling([old, now.values]).items():
            if key not in _OF_THE_MACHINE and (
                len(earlier) < _MAX_ROWS or EARLIER + key in earlier
            ):
                step = live.value.counts.step
                earlier[EARLIER + key] = f"{diffs.shown(pair[0], 60)} up to step {step:,}"
            is_own = key in made or (key.count(".") == 1 and key.partition(".")[2] in made)
            is_detail = recipes.ABSENT in pair or key in ("objective", "constants", "update")
            if not is_own and not (is_told and is_detail):
                rows[key] = [None if value is recipes.ABSENT else value for value in pair]
        rows |= {f"packages.{name}": pair for name, pair in _other_packages(before, now).items()}
        edited = [k for k in before.code | now.code if before.code.get(k) != now.code.get(k)]
        for name in () if is_told else edited:
            rows[f"code.{name}"] = [one.code.get(name) for one in (before, now)]
        for key, pair in list(rows.items())[:_MAX_ROWS]:
            live.note(PREFIX + key, pair)
        if rows and self._is_resumed and hosts.is_first():
            listed = "; ".join(f"{k} {changes.in_words(PREFIX + k, x)}" for k, x in rows.items())
            notice(f"the run goes on with these changes: {listed[:1000]}. See run.changes().")
        return earlier


def _goes_on(feed: Feed, spec: BatchSpec, data: dict[str, Any]) -> bool:
    """Whether a loader is in the middle of a pass of the data that is described already."""
    is_same = data.get("data") == type(feed.data).__name__ and feed.arrays is None
    is_same &= data.get("data.batches", feed.length) == feed.length
    return is_same and feed.index > 0 and spec.rows <= data["data.batch_size"]


def _follows(pair: tuple[Any, ...], factors: list[float]) -> bool:
    """Whether a number has changed as the batch or the mesh has, as a global batch size would."""
    if not all(isinstance(number, int | float) and number for number in pair):
        return False
    ratios = pair[1] / pair[0], pair[0] / pair[1]
    return any(math.isclose(ratio, factor) for ratio in ratios for factor in factors)


def _of_the_function(values: dict[str, Any]) -> dict[str, Any]:
    own = {k: x for k, x in values.items() if _root(k) in ("model", "globals", "objective")}
    return {k: x for k, x in own.items() if k not in ("model.init", "model.trainable")}


def _other_packages(before: Recipe, now: Recipe) -> dict[str, list[str]]:
    pairs = {name: [old, now.packages.get(name, old)] for name, old in before.packages.items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _root(key: str) -> str:
    return key.partition(".")[0]


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it looks into the user's own objects
        warn(f"The run's recipe could not be taken, and training goes on: {error!r:.300}")
