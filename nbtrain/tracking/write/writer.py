"""All that may be done to a run that is being written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from nbtrain.tracking.format.manifest import Progress
from nbtrain.tracking.format.orders import Order
from nbtrain.tracking.format.records import Record


class Author(Protocol):
    """Whoever takes a `Run`'s values: a Trainer, `track`, or an amendment."""

    def log(self, values: Mapping[str, Any], step: int | None) -> None: ...

    def rewind(self, step: int) -> None: ...
    def merge_config(self, config: dict[str, Any]) -> None: ...
    def set_config(self, config: dict[str, Any]) -> None: ...
    def finish(self, status: str) -> None: ...
    def rest(self, status: str) -> None:
        """End the run as `finish` does, but let a further `log` go on with it."""


def status_after(error: type[BaseException] | None) -> str:
    return "finished" if error is None else "failed" if issubclass(error, Exception) else "stopped"


class RunWriter:
    """The operations on a run that is being written. This base class does nothing, as suits all
    processes but the first. `FolderWriter` writes."""

    status = ""
    rewound_to: int | None = None  # the step of a rewind that can still be undone

    def hold(self, on_order: Callable[[Order], None] | None = None) -> None:
        """Mark the run as running, which keeps other writers out until `release`."""

    def acknowledge(self, receipt: dict[str, Any]) -> None:
        """Record that an order was applied, or could not be."""

    def go_on(self) -> None:
        """Make a rewind final. Call it before the first new step is added."""

    def release(self, status: str) -> None:
        """End the run. One that had ended before, and has failed to go on, stays what it was."""

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """Check, copy and queue a user's values."""

    def add(self, kind: str, key: str, steps: int | range, values: Any) -> None:
        """Queue a value, or an array of one for each step, that nobody will change."""

    def keep_up(self) -> None:
        """Hold back a loop that outruns the disk, and raise warnings. Call it after adding."""

    def report(self, **figures: Any) -> None:
        """Set the run's `step`, or fields of its `Progress`."""

    def amend(self, **figures: Any) -> None:
        """Set fields of the `Progress` of a run that may have ended, and write them."""

    def progress(self) -> Progress:
        return Progress()

    def note_checkpoint(self, step: int) -> None:
        """Record that a checkpoint is whole, and due for upload."""

    def label(self, key: str, labels: Any, step: int) -> None:
        """Record the `labels` of the `Tensor` that is stored under this key, from `step` on."""

    def note_changes(self, step: int, made: Sequence[tuple[str, Any]]) -> None:
        """Keep the changes after `step` in the manifest, as no step is made with them yet."""

    def add_changes(self, step: int, made: Sequence[tuple[str, Any]]) -> None:
        """Record the changes after `step` for good, once the next step has been made."""

    def add_skips(self, steps: Mapping[int, str]) -> None:
        """Record the steps that have made no update, each with its reason."""

    def set_fields(self, **fields: Any) -> None:
        """Set fields of the manifest."""

    def inherit(self, parent: dict[str, Any], history: Iterable[Record]) -> None:
        """Make the run a fork, which begins with its parent's records up to there."""

    def merge_config(self, config: dict[str, Any]) -> None: ...

    def set_config(self, config: dict[str, Any]) -> None:
        """Replace the config. A resume takes the first one too."""

    def rewind(self, step: int) -> None:
        """Hide the steps after `step`. Until `go_on`, another rewind undoes this."""

    def undo_rewind(self) -> None:
        """Show the steps again that an open rewind hides."""

    def flush(self) -> None:
        """Write what was queued so far to the local disk."""

    def settle(self) -> None:
        """Flush, wait for the uploads, and raise the warnings that have come up."""
