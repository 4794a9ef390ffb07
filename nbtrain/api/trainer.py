"""The Trainer, which joins a model to the engine, a run and the callbacks."""

from __future__ import annotations

import copy
import datetime
import functools
import inspect
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
from flax import nnx

from nbtrain._checks import check_int, default, suggest
from nbtrain.api import building, fitting
from nbtrain.api.event_stream import Events
from nbtrain.api.run import Run
from nbtrain.api.tracebacks import public
from nbtrain.checkpoints.settings import Settings
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.position import open_feed
from nbtrain.engine.execute import evaluation, inspection
from nbtrain.engine.execute.inspection import DryRun
from nbtrain.engine.step import steps
from nbtrain.engine.step.calling import UserFunction
from nbtrain.events import Evaluation
from nbtrain.fit import loop
from nbtrain.fit.args import FitArgs
from nbtrain.fit.callbacks import Callback
from nbtrain.fit.options import TrainerOptions, skips
from nbtrain.replay import forking, inheriting
from nbtrain.replay.backfill.filling import backfill
from nbtrain.replay.past import Past
from nbtrain.replay.rereading import rereading
from nbtrain.session import exporting
from nbtrain.session.resume import RunSpec
from nbtrain.session.session import Session
from nbtrain.session.updates import Update
from nbtrain.session.variables import name_of
from nbtrain.tracking.format import explanations, orders
from nbtrain.tracking.format.config import plain_config
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage import locations
from nbtrain.views.hosts import explainers

if TYPE_CHECKING:
    import pandas as pd

    from nbtrain.explain.explanation import Explanation


class Trainer:
    """Trains a JAX model in compiled chunks, and records every step of every replica.

    Args:
        model: An `nnx.Module` or a Keras 3 model, which holds the trained state after `fit`,
            however that ended. Or any pytree, such as Linen's params or an Equinox module. That
            stays as it is, and the trained one is `trainer.model`.
        optimizer: An Optax transformation, or an `nnx.Optimizer`.
        loss_fn: `(model, batch) -> loss` or `(loss, {name: metric})`. By naming a parameter it
            can ask for `key`, `rngs`, `step` and `training`. One that draws its own examples has
            no `batch`, and is fitted without data.
        state: For a pytree, what changes without a gradient, such as batch statistics. `loss_fn`
            then names a `state` parameter, and returns `(loss, metrics, new_state)`.
        name, config, dir: The run's name, its settings, and the folder that holds runs (else
            `$NBTRAIN_DIR`, else `./runs`).
        resume: True goes on with the newest run of this name, or starts it. `"force"` does so even
            if the config or the objective differs. A `Run`, or a run's id as a message gives it, is
            the one to go on with.
        warm_start: Weights to start from, as `nbtrain.load` takes them. A resumed checkpoint wins.
        eval_fn: Used in place of `loss_fn` for evaluation. It may return the metrics alone.
        summarize: `{name: reduced value} -> more metrics`, on the host, after each evaluation.
        trainable: An NNX filter; for a pytree, a pytree of bools or a function of a name such as
            `"Dense_0.kernel"`. The rest gets no gradient and no optimizer state.
        mesh: By default the one that is set or that splits the weights, and else all devices, on
            one `"data"` axis.
        fsdp: Shard the weights and the optimizer's state over the replicas.
        accumulate: Split each replica's rows into at most this many parts, for one update.
            `"auto"` takes the fewest that fit a device's memory, and a resume keeps that number.
        master_weights: Whether trainable 16-bit weights get a float32 copy and float32 optimizer
            state, and float16 a loss scale. None is on for a new run, and as stored for a resume.
        ema: The decay of an average of the trainable weights, such as 0.999. Evaluation, `predict`,
            `eval_model`, `export` and `load` then use the average.
        watch: `"grad_norm"` at each step; `"layers"`, each parameter's gradient, update and weight
            norm at each step; `"weights"` as histograms whenever tensors are stored; `"examples"`,
            each training row's loss over the passes, for `run.examples()`.
        seed: Fixes `key` and `rngs`.
        replicas_every: Store the per-replica training values at every n-th step only.
    """

    _run: Run | None = None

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
        resume: bool | str | Run = False,
        warm_start: Run | str | os.PathLike[str] | None = None,
        eval_fn: Callable[..., Any] | None = None,
        summarize: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        trainable: Any = nnx.Param,
        mesh: jax.sharding.Mesh | None = None,
        fsdp: bool = False,
        accumulate: int | Literal["auto"] = 1,
        watch: str | Iterable[str] = (),
        seed: int = 0,
        replicas_every: int = 1,
        state: Any = None,
        master_weights: bool | None = None,
        ema: float | None = None,
    ) -> None:
        adapter = building.adapter_for(model, optimizer, state)
        watch, parts = building.watched(watch), building.parts(accumulate)
        pair = building.steps(optimizer, loss_fn, eval_fn, trainable, parts, watch, state)
        every, seed = check_int("replicas_every", replicas_every), check_int("seed", seed, 0)
        spec = RunSpec(locations.root(dir), catalog.check_name(name), plain_config(config))
        resumable = building.find_run(spec, resume, adapter)
        devices = building.mesh_for(adapter, mesh, bool(fsdp))
        is_fresh = resumable is None or resumable.checkpoint is None
        start = warm_start if is_fresh else None
        shadows = building.shadows(optimizer, master_weights, ema, resumable)
        live = building.live_state(adapter, optimizer, trainable, devices, seed, start, shadows)
        options = TrainerOptions(pair, summarize, "weights" in watch, every, live.value.columns)
        settings = Settings(live.value, seed, parts)
        self._session = Session(live, options, spec, settings, resumable)
        self._session.recipes.is_warm_start = start is not None
        building.notice_the_model(live.adapter, starts_afresh=is_fresh and warm_start is None)

    @classmethod
    def from_step(cls, model: Any, step_fn: Callable[..., Any], **options: Any) -> Self:
        """A Trainer around an update of your own, such as a GAN's.

        For an `nnx.Module`, `step_fn(model, batch)` updates the model in place, with optimizers
        that are its attributes, and returns a dict of metrics. For a pytree such as a `TrainState`,
        `step_fn(state, batch)` returns `(new_state, metrics)`. `options` are those of `Trainer`,
        apart from `trainable`, `accumulate`, `master_weights`, `state` and `watch="grad_norm"`.
        """
        return cls(model, building.CUSTOM_STEP, step_fn, **options)

    @property
    def model(self) -> Any:
        """The NNX model that was given, whose arrays inside a callback are valid until that
        returns. Or the trained pytree, which lasts, and to which you may assign."""
        adapter = self._session.live.adapter
        return self._session.lasting_adapter().model if adapter.is_immutable else adapter.model

    @property
    def state(self) -> Any:
        """What was given as `state=`, as it is now. It lasts, and you may assign to it."""
        if not self._session.live.adapter.is_immutable:
            return None
        state = self._session.lasting_adapter().state
        # Equinox's own is used up by a call, so each reader gets another.
        return state if isinstance(state, dict) else jax.tree.map(lambda x: x, state)

    @property
    def eval_model(self) -> Any:
        """A lasting copy of the model as evaluation sees it now: with the average, if there is one,
        and for an NNX model in eval mode."""
        return self._session.read("copy the model", lambda executor: executor.live.eval_copy())

    @property
    def optimizer(self) -> Any:
        """The `nnx.Optimizer`, or for a pytree `tx` and `opt_state`. None under `from_step`."""
        return self._session.live.adapter.optimizer

    @property
    def step(self) -> int:
        """The number of completed updates."""
        return self._session.live.value.counts.step

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._session.live.value.counts.epoch

    @property
    def lr_scale(self) -> float:
        """The factor on the optimizer's updates. It starts at 1, and `update` sets it."""
        return self._session.live.value.lr_scale

    @property
    def run(self) -> Run:
        """This Trainer's one run. Its folder appears on first use."""
        if self._run is None:
            source = self._session.handle.open()
            self._run = Run._of(source, self._session.handle)
            explainers.offer(source.known.id, self._summary_of)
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
        max_time: float | datetime.timedelta | str | None = default(None),
    ) -> Run:
        """Train until the budget is met, and return the run.

        After a fit that was stopped or has failed, and in a fork, `fit()` without a budget takes
        the last fit up again, with its arguments for those that you leave out. After a resume,
        `fit(data)` does.

        Args:
            data: `Arrays`, any iterable of batches, or a function that returns one for each pass.
                None if the function takes no batch.
            epochs, max_steps, steps: The budget; give exactly one. The first two are totals for
                the run, and `steps` is that many more.
            steps_per_epoch: The length of an epoch, if it is not one pass.
            steps_per_chunk: Steps per call of the device. `"auto"` takes about a quarter of a
                second. It changes no result.
            eval_data: Data, or `{name: data}`. Each must be readable more than once. Without it,
                an evaluation is one call of a function that takes no batch.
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
            max_time: Seconds, or a text such as `"8h30m"`, from this call. The fit stops early
                enough for its last save and upload. It may stand in the place of a budget.
        """
        args = FitArgs.of(
            data=data,
            epochs=epochs,
            max_steps=max_steps,
            steps=steps,
            steps_per_epoch=steps_per_epoch,
            steps_per_chunk=steps_per_chunk,
            eval_data=eval_data,
            eval_every=eval_every,
            eval_batches=eval_batches,
            save_every=save_every,
            keep=keep,
            keep_best=keep_best,
            callbacks=callbacks,
            stop_on_nan=stop_on_nan,
            display=display,
            skip=skip,
            background=background,
            profile=profile,
            max_time=max_time,
        )
        self._start(args)
        return self.run

    @public
    def events(self, data: Any = None, **options: Any) -> Events:
        """`fit`, with the same arguments, as an iterator of events and a context manager.

        The model is current at each event. Leaving the loop stops the fit at that step, and saves.
        """
        return Events(self._start(FitArgs.of(data=data, **options), has_reader=True))

    @public
    def evaluate(
        self, data: Any = None, *, batches: int | None = None, record: str | None = None
    ) -> Evaluation:
        """One pass over `data`, or its first `batches`, in eval mode. With `record="test"`, it is
        stored in the run as `test/...`, at the trainer's step."""
        if record is not None and not (isinstance(record, str) and 0 < len(record) < 200):
            raise ValueError(f'record must be a name, such as "test", not {record!r:.60}.')
        limit = None if batches is None else check_int("batches", batches)
        return self._session.evaluate(data, limit, record)

    @public
    def predict(self, data: Any, fn: Callable[..., Any]) -> Any:
        """`fn(model, batch)` in eval mode, as numpy arrays with one row per input row, in order."""
        has_state = self._session.options.steps.train.function.has_state
        plain = data._plain() if isinstance(data, Arrays) else data
        step = steps.PredictStep(UserFunction(fn, "fn", has_state))
        return self._session.read(
            "predict", lambda one: evaluation.predict(one, step, open_feed(plain, one.live))
        )

    @public
    def debug(self, data: Any = None) -> Any:
        """What `loss_fn` returns for the next batch, uncompiled so that `print` and `pdb` work.

        It changes nothing, and uses up no batch.
        """
        train = self._session.options.steps.train
        return self._session.at_a_batch(
            "debug", data, lambda x: inspection.debug(self._session.live, train, x)
        )

    @public
    def dry_run(
        self, data: Any = None, *, skip: Iterable[int] | Literal["non-finite"] = ()
    ) -> DryRun:
        """Compile the program that `fit` would run with these arguments, and report its cost."""
        return self._session.dry_run(data, guard=skips(skip)[1])

    @public
    def restore(self, which: Literal["last", "best"] | int = "last") -> None:
        """Go back to a checkpoint: the weights, the optimizer, the step and the data's position.

        The run's history goes back too. Until you train again, restoring a later checkpoint
        undoes that. Then the later steps and checkpoints become a run of their own, tagged
        `abandoned`.
        """
        self._session.restore(which)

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
        self._session.update(update)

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
            with rereading(past := Past.checked(self._session), data) as reader:
                return explanation.explain(past, reader, step, name_of(self))

        return self._session.mailbox.call("explain", call)

    @public
    def backfill(
        self,
        data: Any = None,
        *,
        eval_data: Any = None,
        eval_every: int | None = None,
        eval_fn: Callable[..., Any] | None = None,
        loss_fn: Callable[..., Any] | None = None,
        watch: str | Iterable[str] = (),
        callbacks: Iterable[Callback] = (),
    ) -> Run:
        """Record what the run would have recorded with these arguments, by one replay.

        It replaces no value, and leaves the Trainer as it is. Where the replay is not exact, it
        records nothing and says so. After an interrupt, the same call goes on.

        Args:
            data: The training data, as for `explain`.
            eval_data, eval_every: As for `fit`. Without `eval_every`, it evaluates where the fits
                did or would have. `eval_every` or `eval_fn` alone take the last fit's `eval_data`.
            eval_fn, watch: As for `Trainer`.
            loss_fn: The run's objective, with more metrics.
            callbacks: `Every` and `HostCall`. They see the Trainer as it was, and only read.
        """
        self._session.end_previous_fit("backfill")
        wish = {"eval_data": eval_data, "eval_every": eval_every, "eval_fn": eval_fn}
        wish |= {"loss_fn": loss_fn, "watch": building.watched(watch), "callbacks": callbacks}
        self._session.mailbox.call("backfill", lambda: backfill(self._session, self, data, wish))
        return self.run

    @public
    def examples(self, data: Any) -> pd.DataFrame:
        """A DataFrame of the data's rows, the worst first, in eval mode at the current weights.

        It has each row's `loss`, the function's other values for it, and the data's picture and
        single values. For the training `Arrays`, `mean_loss` is that of `run.examples()`. As a
        cell's value it shows thumbnails, and `run.log` takes a slice of it.
        """
        from nbtrain.explain.gallery import examples_of  # it brings pandas

        session, data = self._session, self._session.evaluation_data(data)
        seen = session.handle.row_losses() if session.handle.is_open else None
        return session.read("examples", lambda x: examples_of(x, session.options.steps, data, seen))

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
        parent, fork = self._session, copy.copy(self)  # with a subclass's own attributes
        make = functools.partial(forking.fork, parent, step, name, data, Update(**changes))
        fork._session, fork._run = parent.mailbox.call("fork", make), None
        if (last := parent.last_fit.args) is not None:
            fork._session.last_fit.inherit(*inheriting.arguments(last, data, self, parent.live))
        return fork

    @public
    def save(self) -> Path | str:
        """Save a checkpoint now: between fits, in a callback, or from another thread. It returns
        the folder once that is whole, as a string for a run at a URL. If it fails, this raises."""
        return self._session.save()

    @public
    def export(
        self,
        path: str | os.PathLike[str],
        *,
        only: Any = None,
        convert: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> Path | str:
        """Write the weights, or those that the filter `only` picks, to a safetensors file.

        `convert` turns their `{name: numpy array}` into the file's, as for merging a LoRA into its
        publisher's names. `path` may be an fsspec URL, which is then returned as a string.
        """
        return exporting.export(self._session, path, only, convert)

    def stop(self) -> None:
        """End the running fit: at this step from a callback, else after the running chunk."""
        if (runner := self._session.runner) is not None:
            runner.stop()

    def pause(self) -> None:
        """Hold the running fit between two chunks, and return once it is at rest. From a callback
        it takes effect afterwards. Until `unpause`, the model is yours to read and to change."""
        self._order(orders.PAUSE)

    def unpause(self) -> None:
        """Let a paused fit go on."""
        self._order(orders.UNPAUSE)

    @public
    def wait(self, timeout: float | None = None) -> Run:
        """Wait for the fit to end, and return the run, or raise what a blocking fit would have.

        After `timeout` seconds it raises `TimeoutError`. That, or an Interrupt, leaves it running.
        """
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r:.60}.")
        if (runner := self._session.runner) is not None:
            runner.wait(name_of(self) or "trainer", timeout)
        return self.run

    def __repr__(self) -> str:
        kind = type(self._session.live.adapter.model).__name__
        return f"<Trainer of {kind} at step {self.step}, epoch {self.epoch}>"

    def __setattr__(self, name: str, value: Any) -> None:
        session = vars(self).get("_session")
        if name in ("model", "state") and session and session.live.adapter.is_immutable:
            session.assign(name, value)
            return
        if name in _ARGUMENTS and sys._getframe(1).f_locals.get("self") is not self:  # no subclass
            argument = "loss_fn" if name == "step_fn" else name
            way = f"Call trainer.update({argument}=...)."
            if argument not in inspect.signature(Trainer.update).parameters:
                way = "trainer.update cannot change it either: make a new Trainer."
            raise AttributeError(
                f"Assigning to trainer.{name} would not change the training. {way}"
            )
        super().__setattr__(name, value)

    def _start(self, args: FitArgs, *, has_reader: bool = False) -> loop.Events | None:
        if (runner := self._session.prepare_fit(args, has_reader=has_reader)) is None:
            return None
        return runner.run(self, fitting.course(self._session, runner, self))

    def _summary_of(self, step: int) -> explanations.Summary:
        return self.explain(step)._summary

    def _order(self, action: str) -> None:
        if (runner := self._session.runner) is not None and runner.is_active:
            runner.order(action)


_ARGUMENTS = {*inspect.signature(Trainer).parameters, "step_fn", "lr_scale"}
