"""Before the first update: read one batch of everything, and trace the user's functions."""

from nbtrain._checks import notice
from nbtrain.engine import errors
from nbtrain.engine.batch_nodes import ColumnOrders, column_orders
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.live import LiveState
from nbtrain.engine.step import scaling
from nbtrain.engine.step.probes import ROW_LOSSES
from nbtrain.engine.step.steps import Step
from nbtrain.fit.callbacks import Builtin, Callback, Outline
from nbtrain.fit.options import FitOptions
from nbtrain.session.recipe.book import RecipeBook
from nbtrain.session.run_handle import RunHandle

_FIRST_WEIGHTS_SHARE = 0.1


def preflight(
    executor: Executor,
    handle: RunHandle,
    options: FitOptions,
    callbacks: tuple[Callback, ...],
    recipes: RecipeBook,
) -> None:
    """Most mistakes show here, while nothing has been written."""
    steps = options.steps

    def names(step: Step, feed: Feed) -> list[str] | None:
        if (spec := feed.spec()) is None:
            return None
        program = executor.programs.trace(step, spec)
        each = (k for k, one in program.tensors.items() if one.reduce == "each" and k != ROW_LOSSES)
        return [*program.means, *each]

    with handle.failing_early():
        _take_column_orders(executor.live, options.feed, options.first_columns)
        if executor.live.value.lr_scale != 1:  # it may come from a checkpoint
            scaling.check(executor.live.value.graph, executor.live.mesh)
        train = names(steps.train, options.feed)
        if (spec := options.feed.spec()) is not None:
            recipes.check(steps.train, spec, executor.programs.trace(steps.train, spec).forward)
        with errors.arising_in(errors.EVALUATION):
            sets = {key: names(steps.eval, feed) or [] for key, feed in options.eval_feeds.items()}
    outline = Outline(train, sets, options.summarize is not None)
    for callback in callbacks:
        if isinstance(callback, Builtin):
            callback._check(outline)
    if options.saving.best is not None:
        options.saving.best.check(sets, outline.summarized)
    watched = train is None or any(map(steps.train.is_loss, train))
    if options.stop_on_nan and not watched and not executor.live.value.counts.step:
        notice(
            'no metric of step_fn has "loss" in its name, so none is watched for NaN. '
            "Rename one, or pass stop_on_nan=False."
        )
    _notice_a_slow_average(executor.live, options)
    with handle.failing_early():
        handle.open()
        if options.saving.at_end or options.saving.best is not None:
            handle.checkpoints.check_can_save()
    handle.feeds.use(options.feed)
    # Before a callback, or another cell, can change what the user's functions read.
    if options.synchronous or options.background:
        executor.programs.trace_ahead(options.known_programs(executor.live.value.counts))


def _notice_a_slow_average(live: LiveState, options: FitOptions) -> None:
    decay, at = live.value.graph.shadows.ema, live.value.counts
    total = None if decay is None or at.step else options.total_steps(at)
    if decay and total and decay**total > _FIRST_WEIGHTS_SHARE:
        notice(
            f"with ema={decay}, the first weights are still {decay**total:.0%} of the average "
            f"after these {total:,} steps, and evaluation and export use it. Lower ema if the run "
            "is to end there."
        )


def _take_column_orders(live: LiveState, feed: Feed, inherited: ColumnOrders | None) -> None:
    """The first DataFrames that a run trains on give the order for all later ones."""
    known, spec = live.value.columns, feed.spec()
    if known is not None and spec is not None:
        first = inherited or column_orders(spec.batch())
        live.update(columns=known if known and live.value.counts.step else first)
