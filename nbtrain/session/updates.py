"""Changing a run in its course: its functions, its optimizer, its rate and its config."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbtrain._checks import notice, one_of
from nbtrain.checkpoints.contents import MismatchError
from nbtrain.engine import hosts
from nbtrain.engine.execute.program_set import EDITED, EarlierCalls, ProgramSet
from nbtrain.engine.live import LiveState
from nbtrain.engine.models import optimizer_state
from nbtrain.engine.models.adapter import ModelAdapter, OptimizerSpec
from nbtrain.engine.models.optimizer_state import Role
from nbtrain.engine.models.optimizers import OptimizerError
from nbtrain.engine.state import Latecomers, TrainState
from nbtrain.engine.step import scaling
from nbtrain.engine.step.steps import CustomStep, Steps
from nbtrain.session.run_handle import RunHandle
from nbtrain.tracking.format import changes
from nbtrain.tracking.format.config import changed, merged, plain_config
from nbtrain.tracking.format.orders import MAX_LR_SCALE

_OF_STATE = ("optimizer", "trainable")


@dataclass(frozen=True)
class Update:
    """The arguments of `Trainer.update`. None leaves a thing as it is."""

    optimizer: Any = None
    loss_fn: Any = None
    eval_fn: Any = None
    trainable: Any = None
    lr_scale: float | None = None
    config: Any = None
    reset: bool = False

    @property
    def remakes_optimizer(self) -> bool:
        return self.optimizer is not None or self.trainable is not None or bool(self.reset)


class Functions(NamedTuple):
    """All that `update` can replace, and that no checkpoint holds."""

    steps: Steps
    optimizer: OptimizerSpec | None


class Updater:
    def __init__(
        self, live: LiveState, handle: RunHandle, steps: Steps, earlier: EarlierCalls
    ) -> None:
        self._live, self._handle, self._steps, self._earlier = live, handle, steps, earlier
        self._replaced: list[tuple[dict[str, Any], OptimizerSpec]] = []  # with their arrays' shapes

    def apply(self, update: Update, *, in_a_fit: bool) -> None:
        """All that can fail comes first, so that an error changes nothing."""
        live, handle = self._live, self._handle
        self.check(update)
        config = plain_config(update.config)
        steps = self._steps.with_functions(update.loss_fn, update.eval_fn)
        handle.check()
        live.pull()
        adapter = None
        if update.remakes_optimizer:
            adapter = live.adapter.with_optimizer(update.optimizer, update.trainable, live.mesh)
        self._try_out(steps, adapter, in_a_fit=in_a_fit)
        scale = live.value.lr_scale if update.lr_scale is None else float(update.lr_scale)
        if scale != 1 and (adapter is not None or live.value.lr_scale == 1):
            scaling.check(
                (live if adapter is None else LiveState(adapter, live.mesh)).value.graph, live.mesh
            )
        handle.take_up()
        known = hosts.from_first(handle.config) if config else {}

        if adapter is not None:
            programs = ProgramSet(live, self._earlier)
            if update.loss_fn is None and programs.is_edited(steps.train):
                live.note(*EDITED)
            self._change_optimizer(adapter, update)
        if adapter is not None or update.loss_fn is not None:
            self._earlier.trained.clear()
        self._steps.train, self._steps.eval = steps.train, steps.eval
        for name, function in ("loss_fn", update.loss_fn), ("eval_fn", update.eval_fn):
            if function is not None:
                live.note(name, _name(function))
        if update.lr_scale is not None and float(update.lr_scale) != live.value.lr_scale:
            live.update(lr_scale=float(update.lr_scale))
            live.note("lr_scale", live.value.lr_scale)
        if new := changed(known, merged(known, config)):
            handle.writer.merge_config(config)
            for key, value in new.items():
                live.note(changes.CONFIG + key, value)
        handle.note_changes()

    def restore(self, which: object) -> None:
        """The functions and the optimizer stay the Trainer's, also at a step before they came."""
        live, scale = self._live, self._live.value.lr_scale
        try:
            self._handle.restore(which)
        except MismatchError as error:
            stored = {k: shape for k, shape in error.shapes.items() if k.startswith("optimizer.")}
            spec = next((spec for shapes, spec in self._replaced if shapes == stored), None)
            if spec is None:
                made = [one for one in self._handle.open().changes() if one.name in _OF_STATE]
                at = "".join(f" The run changed {x.name} at step {x.step:,}." for x in made[-3:])
                raise ValueError(
                    f"{error}{at} To take that checkpoint's weights alone, call "
                    f"nbtrain.load(trainer.model, trainer.run, which={which!r})."
                ) from None
            self._restore_under(spec, which)
        if live.value.lr_scale != scale:
            notice(
                f"lr_scale is {live.value.lr_scale:g} again, as at that step. To keep {scale:g}, "
                f"call trainer.update(lr_scale={scale!r})."
            )

    def _restore_under(self, spec: OptimizerSpec, which: object) -> None:
        live = self._live
        adapter, state = live.adapter, live.value
        live.switch(adapter.with_optimizer(*spec, live.mesh), {})
        try:
            self._handle.restore(which)
        except BaseException:
            live.switch(adapter, state.arrays())
            live.assign(state._replace(graph=live.value.graph))
            raise
        fresh = live.adapter.with_optimizer(*adapter.optimizer_spec(), live.mesh)
        if said := self._carry_over(fresh, is_new=adapter.optimizer_spec().tx is not spec.tx):
            notice(said)

    def functions(self) -> Functions:
        adapter = self._live.adapter
        return Functions(
            self._steps, None if adapter.optimizer is None else adapter.optimizer_spec()
        )

    def adopt(self, functions: Functions) -> None:
        """Take those of an earlier session, before a resume of its run."""
        live = self._live
        self._steps.train, self._steps.eval = functions.steps.train, functions.steps.eval
        if functions.optimizer is not None:
            live.switch(live.adapter.with_optimizer(*functions.optimizer, live.mesh), {})
            self._handle.settings.take_optimizer(live.value)

    def start_from_the_weights(self) -> None:
        """Before the first step, an optimizer that copies the weights gets those that the user has
        put in since. Its first update would otherwise go back to the old ones."""
        live = self._live
        live.pull()
        state = live.value
        if state.counts.step or not state.edited or live.adapter.optimizer is None:
            return
        has_stepped = hosts.to_numpy(state.arrays().get("optimizer.step", 0)).any()
        if not has_stepped and scaling.starts_from_the_weights(state.graph, live.mesh):
            adapter = live.adapter.with_optimizer(*live.adapter.optimizer_spec(), live.mesh)
            fresh = LiveState(adapter, live.mesh).value.arrays()
            own = [k for k, role in self._roles().items() if role.shape and k in fresh]
            live.assign(state.with_arrays({name: fresh[name] for name in own}))

    def check(self, update: Update) -> None:
        scale = update.lr_scale
        one_of("reset", update.reset, (False, True))
        of_optimizer = update.remakes_optimizer or scale is not None
        if isinstance(self._steps.train, CustomStep) and of_optimizer:
            raise ValueError(
                "With from_step the optimizer is yours, so optimizer, trainable, lr_scale and "
                "reset do not apply. Change it in the model, or pass another step_fn as loss_fn=."
            )
        is_number = isinstance(scale, numbers.Real) or getattr(scale, "shape", None) == ()
        is_number &= not isinstance(scale, bool)
        if scale is not None and not (is_number and 0 <= scale < MAX_LR_SCALE):
            raise ValueError(f"lr_scale must be a number from 0 to 1e38, not {scale!r:.60}.")

    def _try_out(self, steps: Steps, adapter: ModelAdapter | None, *, in_a_fit: bool) -> None:
        """What cannot be traced is refused, and a fit goes on as it was. Between fits only the
        optimizer is judged, since a new function may be meant for other data."""
        earlier, live = self._earlier, self._live
        programs = ProgramSet(live if adapter is None else LiveState(adapter, live.mesh), earlier)
        if adapter is not None or (in_a_fit and steps.train is not self._steps.train):
            try:
                for spec in list(earlier.trained)[:1]:
                    programs.trace(steps.train, spec)
            except Exception as error:
                if in_a_fit or isinstance(error, OptimizerError):
                    raise
        if in_a_fit and earlier.evaluated and steps.eval is not self._steps.eval:
            programs.trace(steps.eval, earlier.evaluated)

    def _change_optimizer(self, adapter: ModelAdapter, update: Update) -> None:
        live, before = self._live, self._live.adapter
        shapes = {name: role.shape for name, role in self._roles().items()}
        self._replaced = [pair for pair in self._replaced if pair[0] != shapes]
        self._replaced.append((shapes, before.optimizer_spec()))
        is_new, trained = update.optimizer is not None, _trained(live)
        if update.reset:
            live.switch(adapter, {})
            live.update(latecomers=())
            live.note("reset", True)
        else:
            if (said := self._carry_over(adapter, is_new=is_new)) and live.value.counts.step:
                notice(said)
        if is_new:
            if update.lr_scale is None and live.value.lr_scale != 1:
                notice(f"lr_scale is still {live.value.lr_scale:g}, also for the new optimizer.")
            self._handle.settings.take_optimizer(live.value, is_new=True)
            live.note("optimizer", optimizer_state.describe(adapter.optimizer_state()))
        if update.trainable is not None or _trained(live) != trained:
            graph = live.value.graph
            size = sum(graph.structs[i].size for i in graph.trainable)
            total = sum(graph.structs[i].size for i in {*graph.params, *graph.trainable})
            live.note("trainable", f"{size:,} of {total:,} parameters")

    def _carry_over(self, adapter: ModelAdapter, *, is_new: bool) -> str:
        """Switch to an adapter, with all of the optimizer's state that fits. Returns a notice."""
        live = self._live
        arrays, old = live.value.arrays(), self._roles()
        live.switch(adapter, {})
        new = {k: role for k, role in self._roles().items() if not (is_new and role.is_hyperparam)}
        matches = optimizer_state.match(old, new)
        live.switch(adapter, {name: arrays[source] for name, source in matches.items()})
        live.update(latecomers=_latecomers(live.value, new, matches))
        return _account(old, new, matches, is_new)

    def _roles(self) -> dict[str, Role]:
        return optimizer_state.roles(
            self._live.adapter.optimizer_state(), self._live.value.arrays()
        )


def _trained(live: LiveState) -> set[str]:
    return {live.value.graph.names[i] for i in live.value.graph.trainable}


def _latecomers(
    state: TrainState, roles: dict[str, Role], matches: dict[str, str]
) -> tuple[Latecomers, ...]:
    """The earlier groups under their new names, and one for the parameters that join now."""
    graph, arrays = state.graph, state.arrays()
    trained = {graph.names[i] for i in graph.trainable}
    renamed = {old: new for new, old in matches.items()} | {name: name for name in trained}
    counts = optimizer_state.unseasoned(roles, matches)
    counts = {name: own for name, own in counts.items() if hosts.to_numpy(arrays[name]).any()}
    parameters = {parameter for own in counts.values() for parameter in own}
    joining = [name for name, role in roles.items() if role.parameter in parameters]
    joining += [k for k in graph.names if k in trained and _parameter(k) in parameters]
    groups = [
        Latecomers(
            {renamed[k]: lag for k, lag in group.counts.items() if k in renamed},
            [renamed[k] for k in group.arrays if k in renamed and renamed[k] not in joining],
        )
        for group in state.latecomers
    ]
    groups.append(Latecomers({k: int(hosts.to_numpy(arrays[k])) for k in counts}, joining))
    return tuple(group for group in groups if group.counts and group.arrays)


def _parameter(name: str) -> str:
    return name.removeprefix("model.")


def _name(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a functools.partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def _account(
    old: dict[str, Role], new: dict[str, Role], matches: dict[str, str], is_new: bool
) -> str:
    """What was kept of an optimizer's state and what was not, and what may follow from that."""
    kept = [new[name] for name in matches]
    fresh = [role for name, role in new.items() if name not in matches]
    used = set(matches.values())
    dropped = [role for name, role in old.items() if name not in used and not role.is_hyperparam]
    parts = zip(("kept", "new", "dropped"), map(_listed, (kept, fresh, dropped)), strict=True)
    said = "; ".join(f"{what}: {listed}" for what, listed in parts if listed)
    text, risks = said and f"of the optimizer's state, {said}.", ""
    if is_new and any(role.kind == optimizer_state.SCHEDULE for role in kept):
        risks += " A new schedule goes on from the old count, where it may be past its end."
    if is_new and any(role.field == "mini_step" for role in kept):
        risks += " If MultiSteps now takes fewer steps, it may drop the gradients that it holds."
    way_out = " To start the state afresh, call trainer.update(reset=True)."
    return text + risks + way_out * bool(risks)


def _listed(roles: list[Role]) -> str:
    """Such as "scale_by_adam (count, mu, nu of 4 arrays)"."""
    kinds: dict[str, list[Role]] = {}
    for role in roles:
        kinds.setdefault(role.kind, []).append(role)
    texts = []
    for kind, own in kinds.items():
        names = list(dict.fromkeys(role.parameter for role in own if role.parameter))
        of = ", ".join(names) if len(names) <= 2 else f"{len(names)} arrays"
        fields = ", ".join(dict.fromkeys(role.field for role in own))
        texts += [f"{kind} ({fields}{f' of {of}' * bool(names)})"] * bool(kind)
    return ", ".join(texts)
