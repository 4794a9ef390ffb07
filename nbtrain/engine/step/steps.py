"""One step of training, evaluation or prediction, as a pure function of arrays."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nbtrain._metric_names import is_loss
from nbtrain.engine.batch_nodes import HostColumn, NoBatch
from nbtrain.engine.mesh import MeshConfig, struct_of
from nbtrain.engine.models import shadows
from nbtrain.engine.models.adapter import Changes, Gradient, ModelGraph, replaced, short
from nbtrain.engine.state import Latecomers
from nbtrain.engine.step import precision, probes
from nbtrain.engine.step.calling import StepInput, UserFunction
from nbtrain.engine.step.forward import Forward
from nbtrain.engine.step.metrics import (
    Measures,
    Rows,
    Tensor,
    Values,
    array_of,
    loss_of,
    measure,
    values_of,
)
from nbtrain.engine.step.microbatches import accumulate


@dataclass(frozen=True, eq=False)
class Step:
    """What a program does with each batch: it gives the changed leaves, and the measures."""

    function: UserFunction
    _: KW_ONLY
    extra_probes: tuple[probes.Probe, ...] = ()
    watches_rows: bool = False
    # It looks at each microbatch, and returns tensors with an entry for each of its rows.
    example_probe: Callable[["Step", ModelGraph, Rows, list[Any], StepInput], Any] | None = None
    # By their inputs' types. Only the copy of a step that one program traces has any.
    forwards: dict[Any, Forward] | None = None
    twin: Forward | None = None  # an earlier program's, in the same call
    training: ClassVar[bool] = False
    needs_loss: ClassVar[bool] = False

    def __call__(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, Measures]:
        changes, values = self.values(graph, leaves, given)
        return changes, self.measures(values, rows)

    def watching(self, watch: Collection[str]) -> "Step":
        """The training step that also does what these names in `watch=` ask of one."""
        if "grad_norm" in watch and not self.needs_loss:
            raise ValueError(
                'With from_step the gradient is yours, so watch="grad_norm" does not apply. Return '
                "it from step_fn."
            )
        extra = tuple(x for k, x in probes.WATCHED.items() if k in watch or x in self.extra_probes)
        wanted = extra, self.watches_rows or "examples" in watch
        if wanted == (self.extra_probes, self.watches_rows):
            return self
        return replace(self, extra_probes=wanted[0], watches_rows=wanted[1])

    def measures(self, values: Values, rows: Rows) -> Measures:
        found = measure(values, rows)
        if self.watches_rows:
            found.update(probes.row_losses([values[name] for name in self.losses(values)], rows))
        return found

    def values(
        self, graph: ModelGraph, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, Values]:
        """The user's function alone."""
        returned, changes = self.outcome(graph, leaves, *self.call(graph, leaves, given))
        return changes, self.checked(returned)

    def forward(self, graph: ModelGraph, leaves: Sequence[Any], given: StepInput) -> Forward:
        """`values`, traced. A program does that once for each shape of batch."""
        known = {} if self.forwards is None else self.forwards
        if (key := tuple(map(struct_of, jax.tree.leaves((leaves, given))))) not in known:
            values = functools.partial(self.values, graph)
            fixed = self.function.fixed_arguments(with_batch=not isinstance(given.batch, NoBatch))
            known[key] = Forward(values, leaves, given, fixed, self.twin)
        return known[key]

    def rows(self, count: int, values: Callable[[], Values], mesh: MeshConfig) -> Rows:
        """The batch's `count` rows. Without data they are the loss's first axis, if it has one."""
        if not count:
            own = values()
            shapes = (array_of(own[name]).shape for name in self.losses(own)[:1])
            count = next((shape[0] for shape in shapes if shape), 0)
        return Rows(count, mesh.rows_per_replica(count), mesh)

    def losses(self, values: Values) -> list[str]:
        """The names of the losses among the values, with "loss" first."""
        own = (k for k, x in values.items() if self.is_loss(k) and not isinstance(x, Tensor))
        return sorted(own, key=lambda name: name != "loss")

    def call(self, graph: ModelGraph, leaves: list[Any], given: StepInput) -> tuple[Any, Changes]:
        """What the user's function returns, and the leaves that it changes in place."""
        fn = functools.partial(self.function, graph, leaves, given, self.training)
        if not self.training:
            return graph.eval_call(fn, shadows.with_averages(graph, leaves), given.number), {}
        return graph.train_call(fn, leaves)

    def outcome(
        self, graph: ModelGraph, leaves: list[Any], returned: Any, changes: Changes
    ) -> tuple[Any, Changes]:
        """The results of `call`, with a new state among the returned values taken as changes."""
        returned, more = graph.take_state(returned, self.function.role, leaves)
        return returned, changes | more if self.training else {}

    def checked(self, returned: Any) -> Values:
        return values_of(returned, source=self.function.role, needs_loss=self.needs_loss)

    def is_loss(self, name: str) -> bool:
        """Whether a fit has diverged when this metric is not finite."""
        return name == "loss" or name.endswith("_loss")


@dataclass
class Steps:
    """A Trainer's steps. `Trainer.update` replaces them, also during a fit."""

    train: Step
    eval: Step

    def with_functions(self, loss_fn: Any, eval_fn: Any) -> "Steps":
        """The steps with those that are given. Evaluation follows `loss_fn`, if it has done."""
        train, eval = self.train, self.eval
        if loss_fn is not None:
            function = UserFunction(loss_fn, train.function.role, train.function.has_state)
            eval = replace(eval, function=function) if eval.function is train.function else eval
            train = replace(train, function=function)
        if eval_fn is not None:
            eval = replace(
                eval, function=UserFunction(eval_fn, "eval_fn", train.function.has_state)
            )
        return Steps(train, eval)


class EvalStep(Step):
    """Evaluates, and changes nothing."""


@dataclass(frozen=True, eq=False)
class PredictStep(Step):
    """Predicts. The outputs travel as "each" tensors, named by their paths."""

    treedefs: list[Any] = field(default_factory=list)

    def __call__(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, Measures]:
        returned, _ = self.call(graph, leaves, given)
        outputs, treedef = jax.tree_util.tree_flatten_with_path(returned, _is_on_host)
        self.treedefs[:] = [treedef]
        named = OrderedDict(
            (f"output{jax.tree_util.keystr(p)}", jnp.asarray(x)) for p, x in outputs
        )
        for name, x in named.items():
            if x.shape[:1] != (rows.total,):
                raise ValueError(
                    f"predict's {name} has shape {x.shape}, for a batch of {rows.total} rows. "
                    "Return one row per input row, or use evaluate with nbtrain.Tensor."
                )
        return {}, OrderedDict((name, Tensor(x, "each")) for name, x in named.items())


class CustomStep(Step):
    """Trains with the user's `step_fn`, which updates the model in place."""

    training = True

    def __call__(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, Measures]:
        given = given.of_a_part(given.batch, 0)
        changes, values = self.forward(graph, leaves, given).traced(leaves, given)
        changes = precision.with_shadows(graph, leaves, changes)
        measures = self.measures(values, rows)
        if self.example_probe:
            measures.update(self.example_probe(self, graph, rows, leaves, given))
        seen = probes.Observed(graph, leaves, replaced(leaves, changes))
        return changes, probes.attach(measures, self.extra_probes, seen, rows)

    def is_loss(self, name: str) -> bool:
        """Whether the name has "loss" as a word, since no metric is known to be the objective."""
        return is_loss(name)


@dataclass(frozen=True, eq=False)
class TrainStep(Step):
    """The gradient of the user's `loss_fn`, and the optimizer's update."""

    microbatches: int = 1
    training = needs_loss = True

    def __call__(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, Measures]:
        def at(params: list[Any]) -> tuple[Any, list[Any]]:
            pairs = zip(graph.trainable, params, strict=True)
            moved = replaced(leaves, {i: x.astype(leaves[i].dtype) for i, x in pairs})
            _, grads, measures = self._differentiate(graph, rows, moved, given)
            return loss_of(measures).value(), grads[: len(params)]

        changes, found, measures = self._differentiate(graph, rows, leaves, given)
        by_leaf = dict(zip(graph.differentiated, found, strict=True))
        scales = {i: by_leaf[i] for i in graph.overwritten}
        # JAX's gradient of a complex weight is the conjugate of the way uphill.
        grads = [jnp.zeros_like(x) if i in scales else _uphill(x) for i, x in by_leaf.items()]
        grads = grads[: len(graph.trainable)]
        gradient = Gradient(grads, loss_of(measures).value(), _with_gradient(at), given.lr_scale)
        with jax.named_scope("update"):
            now = shadows.with_masters(graph, replaced(leaves, changes))
            updated = _update(graph, now, gradient, given.fixed.latecomers) | scales
            changes |= precision.with_shadows(graph, leaves, updated)
            changes |= precision.rescaled(graph, leaves, gradient.loss, grads)
        before, after = (
            shadows.with_masters(graph, x) for x in (leaves, replaced(leaves, changes))
        )
        seen = probes.Observed(graph, before, after, grads, given.lr_scale)
        return changes, probes.attach(measures, self.extra_probes, seen, rows)

    def _differentiate(
        self, graph: ModelGraph, rows: Rows, leaves: list[Any], given: StepInput
    ) -> tuple[Changes, list[Any], Measures]:
        split = self.microbatches > 1 and rows.each > 1
        if self.microbatches > 1 and graph.overwritten:
            raise ValueError(
                f"{short(graph.names[graph.overwritten[0]])} is replaced by its "
                "gradient, as the scales of fp8 layers are, so it cannot be added up over "
                "microbatches. Leave accumulate out."
            )

        def gradient(rows: Rows, leaves: list[Any], batch: Any, number: Any) -> Any:
            scale = precision.scale_of(graph, leaves)
            microbatch = given.of_a_part(batch, number)
            forward = self.forward(graph, leaves, microbatch)
            # A rule of the user's may close over values that live only while the function runs.
            is_called = forward.has_own_rules
            function = functools.partial(self.values, graph) if is_called else forward.traced

            def objective(params: list[Any]) -> Any:
                now = replaced(leaves, dict(zip(graph.differentiated, params, strict=True)))
                with jax.named_scope("loss"):
                    changes, values = function(now, microbatch)
                loss = loss_of(measures := self.measures(values, rows))
                total = loss.pooled()[0] if split else loss.value()
                return total if scale is None else total * scale, (changes, measures)

            params = [leaves[i] for i in graph.differentiated]
            watch = forward.watching({}) if is_called else contextlib.nullcontext()
            with jax.named_scope("gradient"), watch:
                grads, (changes, measures) = jax.grad(objective, has_aux=True)(params)
            pairs = zip(graph.differentiated, grads, strict=True)
            grads = [one.astype(jnp.float32) if i in graph.masters else one for i, one in pairs]
            grads = grads if scale is None else [(one / scale).astype(one.dtype) for one in grads]
            if self.example_probe:
                measures.update(self.example_probe(self, graph, rows, leaves, microbatch))
            return changes, (grads, measures)

        if split:
            return accumulate(gradient, leaves, given.batch, rows, self.microbatches)
        changes, (grads, measures) = gradient(rows, leaves, given.batch, 0)
        return changes, grads, measures


def update_alone(
    graph: ModelGraph, latecomers: tuple[Latecomers, ...], leaves: list[Any], loss: Any, scale: Any
) -> tuple[Changes, None]:
    """A step's update, for its trace. The weights stand in for their gradients."""

    def refuse(params: list[Any]) -> Any:
        raise NotImplementedError("The update calls the loss, so it cannot be traced alone.")

    leaves = shadows.with_masters(graph, leaves)
    gradient = Gradient([leaves[i] for i in graph.trainable], loss, refuse, scale)
    return _update(graph, leaves, gradient, latecomers), None


def _uphill(gradient: Any) -> Any:
    return gradient.conj() if jnp.iscomplexobj(gradient) else gradient


def _update(
    graph: ModelGraph, leaves: list[Any], gradient: Gradient, latecomers: tuple[Latecomers, ...]
) -> Changes:
    """The optimizer's update. It is made again for each group of latecomers, under their own
    counts, and XLA drops the part of each that is not used."""
    changes = graph.apply_gradients(leaves, gradient)
    for counts, arrays in latecomers:
        earlier = {i: leaves[i] - counts[k] for i, k in enumerate(graph.names) if k in counts}
        own, names = graph.apply_gradients(replaced(leaves, earlier), gradient), set(arrays)
        changes |= {i: new for i, new in own.items() if graph.names[i] in names}
    return changes


def _with_gradient(at: Callable[[list[Any]], tuple[Any, list[Any]]]) -> Callable[[list[Any]], Any]:
    """A loss whose derivative is the step's own, which takes one microbatch's memory at a time."""

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        loss, grads = at(*primals)
        slopes = (jnp.sum(g * t).real for g, t in zip(grads, tangents[0], strict=True))
        return loss, sum(slope.astype(loss.dtype) for slope in slopes)

    loss_at = jax.custom_jvp(lambda params: at(params)[0])
    loss_at.defjvp(jvp)
    return loss_at


def _is_on_host(node: Any) -> bool:
    return isinstance(node, HostColumn)
