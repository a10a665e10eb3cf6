"""What a user changes in a sweep's goal, as typed. It is light to import, so that any command can take these flags."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.spec.model import Goal


@dataclass(frozen=True)
class GoalChanges:
    """Each field is a key of a spec's `[goal]`. None keeps the sweep's own, and "none" lifts a limit."""

    minimize: str | None = None
    maximize: str | None = None
    max_slowdown: str | None = None
    max_power: str | None = None
    require: Sequence[str] | None = None

    def given(self) -> dict[str, str | Sequence[str]]:
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}

    @classmethod
    def between(cls, old: "Goal", new: "Goal") -> "GoalChanges":
        """What turns one goal into another."""

        def limit(was: float | None, now: float | None, unit: str) -> str | None:
            if was == now:
                return None
            return "none" if now is None else f"{now:.10g}{unit}"

        redirected = (old.objective, bool(old.maximize)) != (new.objective, bool(new.maximize))
        return cls(
            minimize=new.objective if redirected and not new.maximize else None,
            maximize=new.maximize if redirected else None,
            max_slowdown=limit(old.max_slowdown_pct, new.max_slowdown_pct, "%"),
            max_power=limit(old.max_power_w, new.max_power_w, "W"),
            require=None if old.require == new.require else new.require,
        )

    def flags(self) -> list[str]:
        """The words of a command line that ask for the same."""
        words = []
        for key, value in self.given().items():
            for one in [value] if isinstance(value, str) else value:
                words += [f"--{key.replace('_', '-')}", one]
        return words
