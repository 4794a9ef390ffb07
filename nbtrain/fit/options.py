"""The options of a fit, checked before anything is read, compiled or written."""

import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nbtrain._checks import check_int, goal, one_of
from nbtrain.checkpoints.goal import Goal
from nbtrain.checkpoints.manager import SavePolicy
from nbtrain.engine.batch_nodes import ColumnOrders
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.position import TrainingFeeds, open_feed
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute.evaluation import Summarize
from nbtrain.engine.live import LiveState
from nbtrain.engine.state import Counts
from nbtrain.engine.step.steps import Step, Steps
from nbtrain.fit.args import FitArgs
from nbtrain.fit.callbacks import Builtin
from nbtrain.fit.deadline import Deadline, seconds_of
from nbtrain.fit.profiler import profiled_steps
from nbtrain.fit.schedule import MAX_STEP, Schedule
from nbtrain.fit.visits import check_has_rows
from nbtrain.fit.without_data import evaluation_data, training_data
from nbtrain.tracking.format import changes
from nbtrain.views.hosts import environment

_WAITING_SAVES = 3  # whose uploads may be due when a fit that saves often ends


@dataclass(frozen=True)
class TrainerOptions:
    """The options that are given to the Trainer, and hold for all its fits."""

    steps: Steps
    summarize: Summarize | None = None
    watch_weights: bool = False
    replicas_every: int = 1
    first_columns: ColumnOrders | None = None  # of the run that gave a warm start

    def __post_init__(self) -> None:
        if not (self.summarize is None or callable(self.summarize)):
            raise TypeError(
                f"summarize must be a function of one dict, not {self.summarize!r:.60}."
            )


@dataclass(frozen=True, kw_only=True)
class FitOptions(TrainerOptions):
    schedule: Schedule
    feed: Feed
    eval_feeds: dict[str, Feed] = field(default_factory=dict)
    eval_batches: int | None = None
    deadline: Deadline | None = None
    steps_per_chunk: int | None = None
    stop_on_nan: bool = True
    guard: bool = False  # steps that are not finite are skipped
    skipped_before: tuple[int, ...] = ()  # the run's latest steps that were skipped so
    saving: SavePolicy = field(default_factory=SavePolicy)
    display: str = "none"
    background: bool = False
    waits_for_saves: bool = False  # whoever gets a `Checkpoint` event may open its path
    is_heard: bool = False  # someone needs the model at each event
    synchronous: bool = False  # so, or with several hosts, no chunk is dispatched ahead
    stored: dict[str, Any] | None = None  # the arguments, as the run keeps them

    def total_steps(self, at: Counts) -> int | None:
        return self.schedule.total_steps(at, self.feed.length, self.feed.index)

    def known_programs(self, at: Counts) -> Iterator[tuple[Step, BatchSpec]]:
        """The programs that the fit is known to need without reading further, in their order."""
        left = (self.total_steps(at) or sys.maxsize) - at.step
        yield from ((self.steps.train, spec) for spec in self.feed.specs(left))
        for feed in self.eval_feeds.values():
            specs = feed.specs(self.eval_batches or sys.maxsize)
            yield from ((self.steps.eval, spec) for spec in specs)


def fit_options(
    base: TrainerOptions,
    args: FitArgs,
    live: LiveState,
    feeds: TrainingFeeds,
    has_reader: bool,
    halt: float | None,
) -> FitOptions:
    """`halt` is a share of the budget, at which the fit evaluates and stops."""
    data, at = training_data(args.data, base.steps.train, live.value), live.value.counts
    callbacks, has_data = args.callbacks, args.data is not None
    if not has_data and args.epochs is not None and args.steps_per_epoch is None:
        raise ValueError(
            "Without data there is no pass to make an epoch. Count in steps= or max_steps=, or "
            "give steps_per_epoch."
        )
    saves = args.save_every is not False
    skipped, guard = skips(args.skip)
    deadline = None
    if (seconds := seconds_of(args.max_time)) is not None:
        endings = 2 + (_WAITING_SAVES if args.save_every or args.keep_best else 0)
        deadline = Deadline(seconds, time.monotonic(), endings)
    schedule = Schedule(
        *_budget(args, at),
        steps_per_epoch=_optional("steps_per_epoch", args.steps_per_epoch),
        eval_every=_optional("eval_every", args.eval_every),
        save_every=_optional("save_every", args.save_every) if saves else None,
        pauses=tuple(one._period for one in callbacks if isinstance(one, Builtin)),
        skipped=skipped,
    )
    schedule = replace(
        schedule,
        profiled=profiled_steps(args.profile, at.step, schedule.last_step),
        halt=None if halt is None else _share_of(schedule, halt),
    )
    best = args.keep_best
    saving = SavePolicy(
        by_clock=args.save_every is None,
        at_end=saves,
        keep=(_optional("keep", args.keep) or 0) if "keep" in args.given else None,
        best=None if best is None else Goal(*goal("keep_best", best), "keep_best"),
    )
    feed = open_feed(data, live) if schedule.is_past(at) else feeds.find(data)
    if base.steps.train.watches_rows:
        check_has_rows(data)
    is_asked_for = args.eval_every is not None or best is not None
    sets = evaluation_data(args.eval_data, base.steps, is_asked_for=is_asked_for, has_data=has_data)
    eval_feeds = open_sets(sets, live, [feed])
    for name in ("eval_every", "eval_batches"):
        if getattr(args, name) is not None and not eval_feeds:
            raise ValueError(f"{name} is given, but there is no eval_data. Pass that too.")
    chunk = args.steps_per_chunk
    if isinstance(chunk, str) and chunk != "auto":
        raise ValueError(f'steps_per_chunk must be "auto" or a whole number, not {chunk!r}.')
    epochs_left = (schedule.last_epoch or 0) - at.epoch
    if isinstance(data, Iterator) and epochs_left > 1 and schedule.steps_per_epoch is None:
        raise ValueError(
            f"epochs={schedule.last_epoch} needs {epochs_left} passes, and the data is an iterator "
            "that can be read once. Pass a list, or a function that returns a new iterator; or "
            "give steps_per_epoch; or count in steps= or max_steps=."
        )
    one_of("background", args.background, (False, True))
    if args.background and (has_reader or live.mesh.several_hosts):
        why = (
            "events() is read by your own loop" if has_reader else "Several hosts must stay in step"
        )
        raise ValueError(f"{why}, so it takes no background=True. Leave that out.")
    heard = has_reader or bool(callbacks) or saving.best is not None
    return FitOptions(
        **vars(base),
        schedule=schedule,
        feed=feed,
        deadline=deadline,
        eval_feeds=eval_feeds,
        eval_batches=_optional("eval_batches", args.eval_batches),
        steps_per_chunk=None if chunk == "auto" else check_int("steps_per_chunk", chunk),
        stop_on_nan=bool(args.stop_on_nan),
        guard=guard,
        saving=saving,
        display=environment.display_mode(args.display),
        background=args.background,
        waits_for_saves=has_reader or not all(isinstance(one, Builtin) for one in callbacks),
        is_heard=heard,
        synchronous=heard or live.mesh.several_hosts,
    )


def _optional(name: str, value: object) -> int | None:
    return None if value is None else check_int(name, value)


def _budget(args: FitArgs, at: Counts) -> tuple[int | None, int | None]:
    if not (named := args.budgets) and args.max_time is not None:
        return None, None
    if len(named) != 1:
        raise ValueError(
            f"fit needs exactly one budget, and got {' and '.join(named) or 'none'}. Pass epochs= "
            "or max_steps= for a total, steps= for that many more, or max_time= alone."
        )
    amount = check_int(named[0], getattr(args, named[0]), 0)
    if named == ["epochs"]:
        return None, amount
    last_step = amount + at.step * (named == ["steps"])
    if last_step > MAX_STEP:
        raise ValueError(f"A run can have {MAX_STEP:,} steps at most. Lower {named[0]}.")
    return last_step, None


def _share_of(schedule: Schedule, share: float) -> Schedule:
    if schedule.last_step is None and schedule.last_epoch is None:
        raise ValueError("prune needs a budget to take shares of. Pass epochs= or max_steps= too.")
    if schedule.last_step is None:
        return Schedule(last_epoch=math.ceil((schedule.last_epoch or 0) * share))
    return Schedule(math.ceil(schedule.last_step * share))


def skips(given: Any) -> tuple[tuple[int, ...], bool]:
    """The steps that `skip=` lists, and whether it asks for those that are not finite."""
    single = isinstance(given, str) or getattr(given, "shape", None) == ()
    items = list(given) if isinstance(given, Iterable) and not single else [given]
    words = {item for item in items if isinstance(item, str)}
    if other := words - {changes.NON_FINITE}:
        raise ValueError(
            f'skip takes step numbers, such as [2718], or "non-finite", not {other.pop()!r:.60}.'
        )
    steps = {check_int("A step in skip", x) for x in items if not isinstance(x, str | None)}
    return tuple(sorted(steps)), bool(words)


def open_sets(given: Any, live: LiveState, beside: list[Feed]) -> dict[str, Feed]:
    """The feeds of `eval_data`, by name."""
    if given is None:
        return {}
    feeds: dict[str, Feed] = {}
    for name, data in (given if isinstance(given, Mapping) else {"eval": given}).items():
        what = f"eval_data[{name!r}]" if isinstance(given, Mapping) else "eval_data"
        if not isinstance(name, str) or not 0 < len(name) < 200:
            raise ValueError(f"The name of {what} must be a string of 1 to 199 characters.")
        if isinstance(data, Iterator):
            raise ValueError(
                f"{what} is an iterator that can be read once, and each evaluation reads it anew. "
                "Pass a list, nbtrain.Arrays, or a function that returns a new iterator."
            )
        feeds[name] = open_feed(data, live, what, beside=[*beside, *feeds.values()])
    return feeds
