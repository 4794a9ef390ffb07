"""The arguments of `Trainer.fit`, as the user gave them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from nbtrain._checks import Default, suggest

BUDGETS = "epochs", "max_steps", "steps"


@dataclass(frozen=True, kw_only=True)
class FitArgs:
    """Unchecked values. Those that are not named in `given` are the defaults."""

    data: Any = None
    epochs: int | None = None
    max_steps: int | None = None
    steps: int | None = None
    max_time: Any = None
    steps_per_epoch: int | None = None
    steps_per_chunk: int | Literal["auto"] = "auto"
    eval_data: Any = None
    eval_every: int | None = None
    eval_batches: int | None = None
    save_every: int | Literal[False] | None = None
    keep: int | None = 3
    keep_best: tuple[str, str] | None = None
    callbacks: Any = ()
    stop_on_nan: bool = True
    display: str = "auto"
    skip: Any = ()
    background: bool = False
    profile: tuple[int, int] | None = None
    given: frozenset[str] = frozenset()

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        """A `Default` counts as not given, and so does None for the data or a budget."""
        known = [name for name in cls.__dataclass_fields__ if name != "given"]
        for name in arguments.keys() - known:
            raise TypeError(f"fit takes no argument {name!r}. {suggest(name, known)}")
        own = {
            name: value
            for name, value in arguments.items()
            if not isinstance(value, Default) and not (value is None and name in ("data", *BUDGETS))
        }
        return cls(**own, given=frozenset(own))

    @property
    def budgets(self) -> list[str]:
        return [name for name in BUDGETS if getattr(self, name) is not None]

    def over(self, earlier: Self) -> Self:
        """These arguments, with the earlier ones for those not given. A budget replaces any."""
        names = self.given.union(BUDGETS) if self.budgets else self.given
        own = {name: getattr(self, name) for name in names}
        return replace(earlier, **own, given=earlier.given | self.given)
