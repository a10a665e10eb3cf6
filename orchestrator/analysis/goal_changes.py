"""What a user changes in a sweep's goal, as typed. It is light to import, so that any command can take these flags."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass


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

    def flags(self) -> list[str]:
        """The words of a command line that ask for the same."""
        words = []
        for key, value in self.given().items():
            for one in [value] if isinstance(value, str) else value:
                words += [f"--{key.replace('_', '-')}", one]
        return words
