"""The Trainer, which joins a model to the engine, a run and the callbacks."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import jax
from flax import nnx

from nbtrain._checks import check_int, default, notice, one_of, suggest, warn
from nbtrain.api import load
from nbtrain.api.event_stream import Events
from nbtrain.api.run import Run
from nbtrain.api.tracebacks import public
from nbtrain.checkpoints import safetensors_file, weights
from nbtrain.checkpoints.settings import Settings
from nbtrain.engine import hosts
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.position import open_feed
from nbtrain.engine.execute import evaluation, inspection
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.inspection import DryRun
from nbtrain.engine.execute.program_set import EarlierCalls
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import MeshConfig, no_context_mesh
from nbtrain.engine.models import kinds
from nbtrain.engine.models.adapter import ModelAdapter
from nbtrain.engine.step import probes, steps
from nbtrain.events import Evaluation
from nbtrain.fit.callbacks import Callback, check_callbacks
from nbtrain.fit.commands import Stop
from nbtrain.fit.options import TrainerOptions, fit_options
from nbtrain.fit.pending import SKIP_WINDOW
from nbtrain.fit.schedule import ChunkSizer, Sizers
from nbtrain.replay import forking, inheriting, recovery
from nbtrain.replay.past import Past
from nbtrain.replay.rereading import rereading
from nbtrain.session.advice import name_of
from nbtrain.session.journal import Journal
from nbtrain.session.last_fit import LastFit
from nbtrain.session.resume import Resumable, RunSpec, find_resumable
from nbtrain.session.run_handle import RunHandle
from nbtrain.session.runners.background import (
    BackgroundFit,
    check_beside,
    out_of_interrupts_way,
    wait_for_fit,
)
from nbtrain.session.runners.driver import FitDriver, trained
from nbtrain.session.runners.turns import Turns
from nbtrain.session.updates import Update, Updater
from nbtrain.tracking.format import changes, orders, records
from nbtrain.tracking.format.config import plain_config
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage import locations
from nbtrain.views.hosts import explainers, notebook

if TYPE_CHECKING:
    from nbtrain.explain.explanation import Explanation

T = TypeVar("T")
_CUSTOM_STEP: Any = object()  # in the optimizer's place


class Trainer:
    """Trains a JAX model in compiled chunks, and records every step of every replica.

    Args:
        model: An `nnx.Module`, which holds the trained state after `fit`, however that ended. Or
            any pytree, such as Linen's params or an Equinox module. That stays as it is, and the
            trained one is `trainer.model`.
        optimizer: An Optax transformation, or an `nnx.Optimizer`.
        loss_fn: `(model, batch) -> loss` or `(loss, {name: metric})`. By naming a parameter it
            can ask for `key`, `rngs`, `step` and `training`.
        state: For a pytree, what changes without a gradient, such as batch statistics. `loss_fn`
            then names a `state` parameter, and returns `(loss, metrics, new_state)`.
        name, config, dir: The run's name, its settings, and the folder that holds runs (else
            `$NBTRAIN_DIR`, else `./runs`).
        resume: True goes on with the newest run of this name, or starts it. `"force"` does so even
            if the config differs. A `Run` is the one to go on with.
        warm_start: Weights to start from, as `nbtrain.load` takes them. A resumed checkpoint wins.
        eval_fn: Used in place of `loss_fn` for evaluation. It may return the metrics alone.
        summarize: `{name: reduced value} -> more metrics`, on the host, after each evaluation.
        trainable: An NNX filter; for a pytree, a pytree of bools or a function of a name such as
            `"Dense_0.kernel"`. The rest gets no gradient and no optimizer state.
        mesh: By default the one that is set or that splits the weights, and else all devices, on
            one `"data"` axis.
        fsdp: Shard the weights and the optimizer's state over the replicas.
        accumulate: Split each replica's rows into at most this many parts, for one update.
        watch: `"grad_norm"` at each step; `"layers"`, each parameter's gradient, update and weight
            norm at each step; `"weights"` as histograms whenever tensors are stored.
        seed: Fixes `key` and `rngs`.
        replicas_every: Store the per-replica training values at every n-th step only.
    """

    _driver: FitDriver | None
    _events: weakref.ref[Events] | None
    _background: BackgroundFit | None

    @public
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss_fn: Callable[..., Any],
        *,
        name: str | None = None,
        config: Any = None,
        dir: str | os.PathLike[str] | None = None,
        resume: bool | Literal["force"] | Run = False,
        warm_start: Run | str | os.PathLike[str] | None = None,
        eval_fn: Callable[..., Any] | None = None,
        summarize: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        trainable: Any = nnx.Param,
        mesh: jax.sharding.Mesh | None = None,
        fsdp: bool = False,
        accumulate: int = 1,
        watch: str | Iterable[str] = (),
        seed: int = 0,
        replicas_every: int = 1,
        state: Any = None,
    ) -> None:
        custom_step, has_state = optimizer is _CUSTOM_STEP, state is not None
        adapter = kinds.adapter_for(model, state, custom_step=custom_step)
        if not custom_step:
            kinds.check_takes_an_optimizer(model)
        chosen = resume._source if isinstance(resume, Run) else None
        one_of("resume", bool(chosen) or resume, (False, True, "force"))
        watch, seed = [watch] if isinstance(watch, str) else list(watch), check_int("seed", seed, 0)
        for item in watch:
            one_of("watch", item, (*probes.WATCHED, "weights"))
        if summarize is not None and not callable(summarize):
            raise TypeError(f"summarize must be a function of one dict, not {summarize!r:.60}.")
        train = _train_step(optimizer, loss_fn, trainable, accumulate, watch, has_state)
        scoring = train.function
        if eval_fn is not None:
            scoring = steps.UserFunction(eval_fn, "eval_fn", has_state)
        eval, every = steps.EvalStep(scoring), check_int("replicas_every", replicas_every)
        options = TrainerOptions(steps.Steps(train, eval), summarize, "weights" in watch, every)
        spec = RunSpec(locations.root(dir), catalog.check_name(name), plain_config(config))
        spec.root.check_reachable()
        check_beside(None if adapter.is_immutable else model, spec, resumes=bool(resume))
        if mesh is None:
            annotated = [(leaf.value, leaf.annotation) for leaf in adapter.read(()) or ()]
            devices = MeshConfig.implied_by(annotated, bool(fsdp))
        else:
            devices = MeshConfig(mesh, bool(fsdp))
        resumable = find_resumable(spec, chosen, check_config=resume != "force") if resume else None
        fresh = resumable is None or resumable.checkpoint is None

        # The weights go to their places first, so that neither a warm start nor the optimizer's
        # state ever lies whole on one device.
        with no_context_mesh():
            placed = LiveState(adapter, devices)
            if fresh and warm_start is not None:
                load.warm_start(adapter, warm_start)
                placed.pull()
        if not custom_step:
            adapter = adapter.with_optimizer(optimizer, trainable, devices)
        live = LiveState(adapter, devices, seed)
        settings = Settings(live.value, seed, int(accumulate))
        self._assemble(live, options, RunHandle(live, spec, settings, resumable))

        if fresh and warm_start is None and trained.get(id(model)) is model:
            notice(
                "this new run starts from a model that is trained already. To start "
                "afresh, build the model anew."
            )
        if adapter.all_in_eval_mode:
            notice(
                "the model is in eval mode, and will train so. Call model.train() before Trainer()."
            )

    @classmethod
    def from_step(cls, model: Any, step_fn: Callable[..., Any], **options: Any) -> Self:
        """A Trainer around an update of your own, such as a GAN's.

        For an `nnx.Module`, `step_fn(model, batch)` updates the model in place, with optimizers
        that are its attributes, and returns a dict of metrics. For a pytree such as a `TrainState`,
        `step_fn(state, batch)` returns `(new_state, metrics)`. `options` are those of `Trainer`,
        apart from `trainable`, `accumulate`, `state` and `watch="grad_norm"`.
        """
        return cls(model, _CUSTOM_STEP, step_fn, **options)

    @property
    def model(self) -> Any:
        """The NNX model that was given, whose arrays inside a callback are valid until that
        returns. Or the trained pytree, which lasts, and to which you may assign."""
        adapter = self._live.adapter
        return self._lasting().model if adapter.is_immutable else adapter.model

    @property
    def state(self) -> Any:
        """What was given as `state=`, as it is now. It lasts, and you may assign to it."""
        if not self._live.adapter.is_immutable:
            return None
        state = self._lasting().state
        # Equinox's own is used up by a call, so each reader gets another.
        return state if isinstance(state, dict) else jax.tree.map(lambda x: x, state)

    @property
    def eval_model(self) -> Any:
        """A lasting copy of the model as it is now; of an NNX model, in eval mode."""
        return self._reading("copy the model", lambda executor: executor.live.eval_copy())

    @property
    def optimizer(self) -> Any:
        """The `nnx.Optimizer`, or for a pytree `tx` and `opt_state`. None under `from_step`."""
        return self._live.adapter.optimizer

    @property
    def step(self) -> int:
        """The number of completed updates."""
        return self._live.value.counts.step

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._live.value.counts.epoch

    @property
    def lr_scale(self) -> float:
        """The factor on the optimizer's updates. It starts at 1, and `update` sets it."""
        return self._live.value.lr_scale

    @functools.cached_property
    def _run(self) -> Run:
        source = self._handle.open()
        explainers.trainers[source.known.id] = self
        return Run._of(source, self._handle)

    @property
    def run(self) -> Run:
        """This Trainer's one run. Its folder appears on first use."""
        return self._run

    @public
    def fit(
        self,
        data: Any = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        steps_per_epoch: int | None = default(None),
        steps_per_chunk: int | Literal["auto"] = default("auto"),
        eval_data: Any = default(None),
        eval_every: int | None = default(None),
        eval_batches: int | None = default(None),
        save_every: int | Literal[False] | None = default(None),
        keep: int | None = default(3),
        keep_best: tuple[str, str] | None = default(None),
        callbacks: Iterable[Callback] = default(()),
        stop_on_nan: bool = default(True),
        display: str = default("auto"),
        skip: Iterable[int] | Literal["non-finite"] = default(()),
        background: bool = False,
        profile: tuple[int, int] | None = default(None),
    ) -> Run:
        """Train until the budget is met, and return the run.

        After a fit that was stopped or has failed, and in a fork, `fit()` without a budget takes
        the last fit up again, with its arguments for those that you leave out.

        Args:
            data: `Arrays`, any iterable of batches, or a function that returns one for each pass.
            epochs, max_steps, steps: The budget; give exactly one. The first two are totals for
                the run, and `steps` is that many more.
            steps_per_epoch: The length of an epoch, if it is not one pass.
            steps_per_chunk: Steps per call of the device. `"auto"` takes about a quarter of a
                second. It changes no result.
            eval_data: Data, or `{name: data}`. Each must be readable more than once.
            eval_every: Evaluate at multiples of this step, and not at each epoch's end. A finished
                fit always ends with an evaluation.
            eval_batches: Read only this many batches of each set.
            save_every: Save at multiples of this step, and not every ten minutes. A fit also saves
                at its end, unless this is False.
            keep: How many of the newest checkpoints stay. None keeps all. It holds for the run's
                later fits too, until one names another.
            keep_best: Such as `("eval/loss", "min")`: also keep the best evaluation's checkpoint.
            callbacks: Functions of `(trainer, event)`.
            stop_on_nan: End as `diverged` at a non-finite loss, or non-finite weights at a save.
            display: `"widget"`, `"text"`, `"summary"` or `"none"`. `"auto"` follows
                `$NBTRAIN_DISPLAY`, else the surroundings.
            skip: Step numbers, or `"non-finite"` for each step whose loss, gradient or update is
                not finite. Such a step reads its batch and records its metrics, with no update.
            background: Return once the functions are traced, and train on a thread. See `wait`.
            profile: The first and the last step of a profiler trace, kept in the run's folder.
        """
        events = self._start(locals() | {"has_reader": False})
        with out_of_interrupts_way(background):
            for _ in events:  # only a fit in the background yields, where its thread takes over
                assert self._driver is not None
                self._background = BackgroundFit(self._driver, events, self._live.adapter.model)
                break
        return self.run

    @public
    def events(self, data: Any = None, **options: Any) -> Events:
        """`fit`, with the same arguments, as an iterator of events and a context manager.

        The model is current at each event. Leaving the loop stops the fit at that step, and saves.
        """
        arguments = inspect.signature(Trainer.fit).bind(self, data, **options)
        arguments.apply_defaults()
        events = self._start(arguments.arguments | {"has_reader": True})
        self._events = weakref.ref(events)
        return events

    @public
    def evaluate(
        self, data: Any, *, batches: int | None = None, record: str | None = None
    ) -> Evaluation:
        """One pass over `data`, or its first `batches`, in eval mode. With `record="test"`, it is
        stored in the run as `test/...`, at the trainer's step."""
        if record is not None and not (isinstance(record, str) and 0 < len(record) < 200):
            raise ValueError(f'record must be a name, such as "test", not {record!r:.60}.')
        limit, options = None if batches is None else check_int("batches", batches), self._options

        def read(executor: Executor) -> Evaluation:
            live = executor.live
            sent = evaluation.run_pass(executor, options.steps.eval, open_feed(data, live), limit)
            name, counts = record or "eval", live.value.counts
            result = evaluation.read_pass(sent, name, counts, options.summarize, False)
            if record is not None:
                self._handle.record(result, executor)
            return result

        return self._reading("evaluate", read)

    @public
    def predict(self, data: Any, fn: Callable[..., Any]) -> Any:
        """`fn(model, batch)` in eval mode, as numpy arrays with one row per input row, in order."""
        has_state = self._options.steps.train.function.has_state
        plain = data._plain() if isinstance(data, Arrays) else data
        step = steps.PredictStep(steps.UserFunction(fn, "fn", has_state))
        return self._reading(
            "predict", lambda one: evaluation.predict(one, step, open_feed(plain, one.live))
        )

    @public
    def debug(self, data: Any) -> Any:
        """What `loss_fn` returns for the next batch, uncompiled so that `print` and `pdb` work.

        It changes nothing, and uses up no batch.
        """
        train = self._options.steps.train
        return self._at_a_batch("debug", data, lambda x: inspection.debug(self._live, train, x))

    @public
    def dry_run(self, data: Any) -> DryRun:
        """Compile the program that `fit` would run on `data`, and report what it costs."""
        executor, train = self._executor(), self._options.steps.train
        return self._at_a_batch("dry_run", data, lambda x: inspection.dry_run(executor, train, x))

    @public
    def restore(self, which: Literal["last", "best"] | int = "last") -> None:
        """Go back to a checkpoint: the weights, the optimizer, the step and the data's position.

        The run's history goes back too. Until you train again, restoring a later checkpoint
        undoes that. Then the later steps and checkpoints become a run of their own, tagged
        `abandoned`.
        """
        self._end_previous_fit("restore")
        self._updater.restore(which)

    @public
    def update(
        self,
        *,
        optimizer: Any = None,
        loss_fn: Callable[..., Any] | None = None,
        eval_fn: Callable[..., Any] | None = None,
        trainable: Any = None,
        lr_scale: float | None = None,
        config: Any = None,
        reset: bool = False,
    ) -> None:
        """Change the run from its next step on: between fits, in a callback, or from a thread.

        `run.changes()` lists the changes, and the charts mark them.

        Args:
            optimizer, trainable: As for `Trainer`. The optimizer's state is kept where it still
                fits, such as Adam's moments and a schedule's count.
            loss_fn, eval_fn: As for `Trainer`. Under `from_step`, `loss_fn` is the new `step_fn`.
            lr_scale: Multiplies the optimizer's updates. It replaces the earlier scale.
            config: Merged into the run's config.
            reset: Start the optimizer's state afresh.
        """
        update = Update(optimizer, loss_fn, eval_fn, trainable, lr_scale, config, reset)
        turns = self._turns
        turns.call("update", lambda: self._updater.apply(update, in_a_fit=turns.in_a_fit))

    @public
    def explain(self, step: int | None = None, data: Any = None) -> Explanation:
        """Compute a step again, and tell which rows, layers and line of code are behind its loss.

        It changes nothing but that the run keeps the result, for its dashboard and its reports.

        Args:
            step: By default the first whose loss, gradient or update was not finite, or else the
                largest spike.
            data: The training data, from its beginning. By default the last fit's, if that is an
                `Arrays`, a list, Grain's or PyTorch's, and else the batches that are still held.
        """
        from nbtrain.explain import explanation  # it brings pandas

        def call() -> Explanation:
            with rereading(past := self._past(), data) as reader:
                return explanation.explain(past, reader, step, self)

        return self._turns.call("explain", call)

    @public
    def fork(
        self, step: int | None = None, *, name: str | None = None, data: Any = None, **changes: Any
    ) -> Self:
        """A new Trainer with its own model and run, as this one was after a step.

        Its history starts as a copy of this run's. Its `fit()` without a budget takes up this
        Trainer's last fit.

        Args:
            step: By default the current one, or after a divergence the last good one.
            name: By default this run's, with "-fork".
            data: As for `explain`.
            changes: As for `update`.
        """
        for key in changes.keys() - Update.__dataclass_fields__:
            known = suggest(key, Update.__dataclass_fields__)
            raise TypeError(f"fork cannot change {key!r}, only what update can. {known}")
        return self._turns.call("fork", lambda: self._fork(step, name, data, Update(**changes)))

    @public
    def save(self) -> Path | str:
        """Save a checkpoint now: between fits, in a callback, or from another thread. It returns
        the folder once that is whole, as a string for a run at a URL. If it fails, this raises."""
        return self._turns.call("save", self._save)

    @public
    def export(self, path: str | os.PathLike[str], *, only: Any = None) -> Path | str:
        """Write the weights, or those that the filter `only` picks, to a safetensors file.

        `path` may be an fsspec URL, which is then returned as a string.
        """

        def read(executor: Executor) -> tuple[dict[str, Any], int]:
            return weights.on_the_host(executor.live, only), executor.live.value.counts.step

        arrays, step = self._reading("export", read)

        def write() -> None:
            with locations.writing(path) as draft:
                safetensors_file.write(draft, arrays, step, self._handle.config())

        hosts.from_first(write)
        return locations.as_given(path)

    def stop(self) -> None:
        """End the running fit: at this step from a callback, else after the running chunk."""
        if self._driver is not None:
            self._driver.post(Stop())

    def pause(self) -> None:
        """Hold the running fit between two chunks, and return once it is at rest. From a callback
        it takes effect afterwards. Until `unpause`, the model is yours to read and to change."""
        if self._driver is not None and self._driver.active:
            self._driver.order(orders.PAUSE)

    def unpause(self) -> None:
        """Let a paused fit go on."""
        if self._driver is not None and self._driver.active:
            self._driver.order(orders.UNPAUSE)

    @public
    def wait(self, timeout: float | None = None) -> Run:
        """Wait for the fit to end, and return the run, or raise what a blocking fit would have.

        After `timeout` seconds it raises `TimeoutError`. That, or an Interrupt, leaves it running.
        """
        wait_for_fit(self._background, self._driver, name_of(self) or "trainer", timeout)
        return self.run

    def __repr__(self) -> str:
        kind = type(self._live.adapter.model).__name__
        return f"<Trainer of {kind} at step {self.step}, epoch {self.epoch}>"

    def __setattr__(self, name: str, value: Any) -> None:
        live = vars(self).get("_live")
        if name in ("model", "state") and live and live.adapter.is_immutable:
            return self._turns.call(f"assign to {name}", lambda: _assign(live, name, value))
        if name in _ARGUMENTS and sys._getframe(1).f_locals.get("self") is not self:  # no subclass
            argument = "loss_fn" if name == "step_fn" else name
            way = f"Call trainer.update({argument}=...)."
            if argument not in inspect.signature(Trainer.update).parameters:
                way = "trainer.update cannot change it either: make a new Trainer."
            raise AttributeError(
                f"Assigning to trainer.{name} would not change the training. {way}"
            )
        super().__setattr__(name, value)

    def _assemble(self, live: LiveState, options: TrainerOptions, handle: RunHandle) -> None:
        self._live, self._options, self._handle = live, options, handle
        self._earlier, self._sizers, self._turns = EarlierCalls(), Sizers(ChunkSizer), Turns()
        self._updater = Updater(live, handle, options.steps, self._earlier)
        self._journal = Journal(live, handle, options.steps)
        self._driver = self._events = self._background = None
        self._last_fit = LastFit()

    def _join(self, spec: RunSpec, resumable: Resumable | None) -> None:
        """Take the run that a sweep gives, in place of one that was never made."""
        handle = RunHandle(self._live, spec, self._handle.settings, resumable)
        self._assemble(self._live, self._options, handle)

    def _executor(self, *, guard: bool = False) -> Executor:
        """A new one for each call, so that each traces the user's code as it is then."""
        return Executor(self._live, self._earlier, guard=guard)

    def _reading(self, action: str, read: Callable[[Executor], T]) -> T:
        """Beside a fit that moves on, it reads a snapshot, so that neither waits for the other."""
        if not self._turns.is_beside_a_fit:
            return read(self._executor())
        if self._driver is not None and self._driver.status.paused:  # the model may be edited
            return self._turns.call(action, lambda: read(self._executor()))
        return read(Executor(self._live.snapshot(), EarlierCalls()))

    def _lasting(self) -> ModelAdapter:
        """Of a pytree, with arrays that no later step donates."""
        if self._turns.is_beside_a_fit:
            return self._live.snapshot().adapter
        self._live.lend()
        return self._live.adapter

    def _at_a_batch(self, action: str, data: Any, look: Callable[[Feed], T]) -> T:
        def call() -> T:
            self._live.pull()
            return look(self._handle.feeds.at_a_batch(data))

        return self._turns.call(action, call) if self._turns.is_beside_a_fit else call()

    def _past(self) -> Past:
        self._live.mesh.check_runnable()
        self._handle.check()
        self._live.pull()
        return Past(self._live, self._handle, self._journal, self._last_fit.arguments)

    def _recover(self, step: int, is_urgent: bool) -> bool:
        past = Past(self._live, self._handle, self._journal, self._last_fit.arguments)
        return recovery.bring_back(past, step, is_urgent=is_urgent)

    def _fork(self, step: Any, name: str | None, data: Any, update: Update) -> Self:
        past = self._past()
        name = catalog.check_name(f"{self.run.name[:900]}-fork" if name is None else name)
        with rereading(past, data) as reader:
            branch = forking.find(past, reader, step)
        live, (train, eval, _, settings) = branch.live_state(past), branch.setup
        options = dataclasses.replace(self._options, steps=steps.Steps(train, eval))
        spec = self._handle.spec._replace(name=name, config=branch.config)
        fork = object.__new__(type(self))
        vars(fork).update({k: x for k, x in vars(self).items() if k != "_run"})  # of a subclass
        fork._assemble(live, options, RunHandle(live, spec, copy.copy(settings), None))
        fork._updater.check(update)
        forking.inherit(past, branch, live, fork._handle, fork._journal)
        if past.last_fit is not None:
            fork._last_fit.inherit(*inheriting.arguments(past.last_fit, data, self, self._live))
        if data is not None:
            fork._journal.data = data
        fork._updater.apply(update, in_a_fit=False)
        if fork._journal.lasting and not non_finite_weights(live.value):
            fork._save()
        return fork

    def _save(self) -> Path | str:
        self._live.mesh.check_runnable()
        self._handle.check()
        self._check_finite("they are not saved")
        self._handle.take_up()
        return self._handle.checkpoints.save_now(self._live.value, in_a_fit=self._turns.in_a_fit)

    def _start(self, arguments: dict[str, Any]) -> Events:
        live, handle = self._live, self._handle
        self._end_previous_fit("fit")
        live.mesh.check_runnable()
        handle.check()
        if self._driver and self._driver.outcome == "finished":
            self._last_fit.finish()
        del arguments["self"]
        arguments = self._last_fit.completed(arguments, live)
        callbacks = check_callbacks(arguments["callbacks"])
        options = fit_options(self._options, arguments, callbacks, live, handle.feeds)
        if handle.save_is_overdue():
            live.pull()
            if not non_finite_weights(live.value):
                handle.take_up()
                handle.checkpoints.retry(live.value)
        if options.schedule.is_met(live.value.counts):
            notice(
                f"already at step {self.step:,} (epoch {self.epoch}), with nothing to train. "
                "To train on, raise the total, or pass steps= for that many more."
            )
            if options.schedule.is_past(live.value.counts):
                return self._nothing_to_train(options.display)
            if live.value.position and live.value.position.restored:
                handle.feeds.use(options.feed)  # this fit made the checkpoint, on this data
            unevaluated = options.eval_feeds.keys() & live.value.unevaluated
            if not (unevaluated or handle.ended_badly()):  # else an evaluation or a save is due
                return self._nothing_to_train(options.display)
        if self._driver and self._driver.status.divergence and options.stop_on_nan:
            self._check_finite("training cannot go on from them")
        _warn_of_past_skips(options.schedule.skipped, self.step, handle)
        if options.guard and handle.is_open:
            before = hosts.from_first(lambda: _skipped_lately(handle, self.step))
            options = dataclasses.replace(options, skipped_before=tuple(before))
        skip = (*options.schedule.skipped, *[changes.NON_FINITE] * options.guard)
        arguments |= {"callbacks": callbacks, "skip": skip}
        self._last_fit.begin(arguments, options.schedule.last_step)
        executor, journal = self._executor(guard=options.guard), self._journal
        self._background = None
        self._driver = FitDriver(executor, self._sizers, journal, options, callbacks, self._turns)
        return Events(self._driver.run(self, self._diagnose, self._recover))

    def _diagnose(self) -> str:
        from nbtrain.explain import divergence

        return divergence.advice(self._past(), self)

    def _nothing_to_train(self, display: str) -> Events:
        """A cell that is run again keeps its dashboard."""
        if display in ("widget", "static") and self.step:
            notebook.show([self._handle.open()], compare=False, display="widget")
            notebook.mark_shown(self._handle.open())
        return Events()

    def _check_finite(self, consequence: str) -> None:
        self._live.pull()
        watched = self._driver and self._driver.options.stop_on_nan
        if watched and (names := non_finite_weights(self._live.value)):
            saved = [one.metadata.step for one in self._handle.checkpoints.stored()]
            raise FloatingPointError(
                f"The weights are not finite ({', '.join(names[:3])}), so {consequence}. "
                + "trainer.fork() goes back to the last good step, and trainer.explain() tells why."
                + "".join(
                    f" trainer.restore() goes back to the checkpoint at step {step}."
                    for step in saved[-1:]
                )
            )

    def _end_previous_fit(self, action: str) -> None:
        driver, events = self._driver, self._events and self._events()
        if driver and events and (driver.is_suspended or not driver.active):
            events.close()
        if (fit := self._background) is not None and not self._turns.is_fits_thread:
            if not fit.driver.is_stopping and fit.driver.active:
                name = name_of(self) or "trainer"
                raise RuntimeError(
                    f"Cannot {action}: the earlier fit is still running in the background, at step "
                    f"{self.step:,}. To end it, run: {name}.stop()"
                )
            fit.done.wait()
        if driver and driver.active:
            raise RuntimeError(
                f"Cannot {action} while a fit is running. Do it after fit has returned."
            )


_ARGUMENTS = {*inspect.signature(Trainer).parameters, "step_fn", "lr_scale"}


def _assign(live: LiveState, name: str, tree: Any) -> None:
    live.push()
    live.adapter.assign(name, tree)
    live.pull()


def _skipped_lately(handle: RunHandle, done: int) -> list[int]:
    skips = handle.open().reader().notes(records.SKIPS)
    return [k for k, why in skips.items() if why == changes.NON_FINITE and k <= done][-SKIP_WINDOW:]


def _warn_of_past_skips(steps: tuple[int, ...], done: int, handle: RunHandle) -> None:
    if steps and steps[0] <= done:
        skipped = {one.step for one in handle.open().changes() if one.name == changes.SKIP}
        if late := [step for step in steps if step <= done and step not in skipped]:
            warn(
                f"skip names step {late[0]:,}, whose update is made already. To go on without it, "
                f"fit trainer.fork({late[0] - 1})."
            )


def _train_step(
    optimizer: Any, fn: Any, trainable: Any, accumulate: Any, watch: list[str], has_state: bool
) -> steps.Step:
    microbatches = check_int("accumulate", accumulate)
    extra = tuple(probe for name, probe in probes.WATCHED.items() if name in watch)
    if optimizer is not _CUSTOM_STEP:
        function = steps.UserFunction(fn, "loss_fn", has_state)
        return steps.TrainStep(function, microbatches, extra_probes=extra)
    if microbatches > 1 or trainable is not nnx.Param or "grad_norm" in watch:
        raise ValueError(
            'With from_step the gradient is yours, so accumulate, trainable and watch="grad_norm" '
            "do not apply. Do these in step_fn."
        )
    return steps.CustomStep(steps.UserFunction(fn, "step_fn"), extra_probes=extra)
