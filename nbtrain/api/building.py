"""From the arguments of `Trainer` to the parts of a session. Each part checks its own."""

import numbers
from collections.abc import Iterable
from typing import Any

from flax import nnx

from nbtrain._checks import check_int, notice, one_of
from nbtrain.api import load
from nbtrain.api.run import Run
from nbtrain.engine import disk_cache
from nbtrain.engine.batch_nodes import ColumnOrders
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import MeshConfig, no_context_mesh
from nbtrain.engine.models import kinds
from nbtrain.engine.models.adapter import ModelAdapter, Shadows
from nbtrain.engine.step import probes
from nbtrain.engine.step.calling import UserFunction
from nbtrain.engine.step.steps import CustomStep, EvalStep, Step, Steps, TrainStep
from nbtrain.session.resume import Resumable, RunSpec, find_resumable
from nbtrain.session.run_hooks import trained
from nbtrain.session.runners.background import check_beside
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.read import catalog, ways
from nbtrain.tracking.storage import locations

CUSTOM_STEP: Any = object()  # in the optimizer's place


def adapter_for(model: Any, optimizer: Any, state: Any) -> ModelAdapter:
    adapter = kinds.adapter_for(model, state, custom_step=optimizer is CUSTOM_STEP)
    if optimizer is not CUSTOM_STEP:
        kinds.check_takes_an_optimizer(model)
    return adapter


def watched(watch: str | Iterable[str]) -> list[str]:
    names = [watch] if isinstance(watch, str) else list(watch)
    for name in names:
        one_of("watch", name, probes.WATCHES)
    return names


def steps(
    optimizer: Any,
    fn: Any,
    eval_fn: Any,
    trainable: Any,
    accumulate: int | None,
    watch: list[str],
    state: Any,
) -> Steps:
    microbatches, has_state = accumulate or 1, state is not None
    if optimizer is not CUSTOM_STEP:
        train: Step = TrainStep(UserFunction(fn, "loss_fn", has_state), microbatches)
    elif accumulate != 1 or trainable is not nnx.Param:
        raise ValueError(
            "With from_step the gradient is yours, so accumulate and trainable do not apply. Do "
            "these in step_fn."
        )
    else:
        train = CustomStep(UserFunction(fn, "step_fn"))
    scoring = train.function if eval_fn is None else UserFunction(eval_fn, "eval_fn", has_state)
    return Steps(train.watching(watch), EvalStep(scoring))


def parts(accumulate: Any) -> int | None:
    """The number of microbatches, or None for "auto"."""
    if isinstance(accumulate, str):
        one_of("accumulate", accumulate, ("auto",))
        return None
    return check_int("accumulate", accumulate)


def shadows(optimizer: Any, masters: Any, ema: Any, resumable: Resumable | None) -> Shadows:
    one_of("master_weights", masters, (None, False, True))
    if ema is not None and not (isinstance(ema, numbers.Real) and 0 < float(ema) < 1):
        raise ValueError(f"ema must be a decay between 0 and 1, such as 0.999, not {ema!r:.60}.")
    if optimizer is CUSTOM_STEP and masters:
        raise ValueError("With from_step the update is yours, so master_weights does not apply.")
    if masters is None:
        stored = resumable and resumable.has_masters
        masters = optimizer is not CUSTOM_STEP and stored is not False
    return Shadows(masters, None if ema is None else float(ema))


def find_run(spec: RunSpec, resume: Any, adapter: ModelAdapter) -> Resumable | None:
    """The run to go on with, if `resume` asks for one and there is one."""
    chosen = resume._source if isinstance(resume, Run) else None
    has_an_id = isinstance(resume, str) and bool(ways.ID.fullmatch(resume))
    one_of("resume", bool(chosen) or has_an_id or resume, (False, True, "force"))
    spec.root.check_reachable()
    chosen = RunSource.with_id(spec.root, resume) if has_an_id else chosen
    check_beside(None if adapter.is_immutable else adapter.model, spec, resumes=bool(resume))
    return find_resumable(spec, chosen, is_forced=resume == "force") if resume else None


def mesh_for(adapter: ModelAdapter, mesh: Any, fsdp: bool) -> MeshConfig:
    if mesh is not None:
        return MeshConfig(mesh, fsdp)
    return MeshConfig.implied_by([(x.value, x.annotation) for x in adapter.read(()) or ()], fsdp)


@disk_cache.keeping()
def live_state(
    adapter: ModelAdapter,
    optimizer: Any,
    trainable: Any,
    mesh: MeshConfig,
    seed: int,
    warm_start: Any,
    shadows: Shadows,
) -> LiveState:
    # The weights go to their places first, so that neither a warm start nor the optimizer's state
    # ever lies whole on one device.
    with no_context_mesh():
        LiveState.place(adapter, mesh)
        if warm_start is not None:
            load.warm_start(adapter, warm_start)
            LiveState.place(adapter, mesh)
    adapter.shadows = shadows
    if optimizer is not CUSTOM_STEP:
        adapter = adapter.with_optimizer(optimizer, trainable, mesh)
    live = LiveState(adapter, mesh, seed)
    if warm_start is not None:
        live.update(edited=True, columns=_columns_of(warm_start))
    return live


def _columns_of(source: Any) -> ColumnOrders:
    """The order of a DataFrame's columns that a run's weights were trained with."""
    folder = source._source.folder if isinstance(source, Run) else locations.at(source)
    is_a_file = locations.parent(folder).listing().get(folder.name) is not None
    run = None if is_a_file else catalog.read(folder)
    return {} if run is None else run.columns or {}


def notice_the_model(adapter: ModelAdapter, *, starts_afresh: bool) -> None:
    if starts_afresh and trained.get(id(adapter.model)) is adapter.model:
        notice(
            "this new run starts from a model that is trained already. To start afresh, build the "
            "model anew."
        )
    if adapter.all_in_eval_mode:
        notice("the model is in eval mode, and will train so. Call model.train() before Trainer().")
