"""Trying again less and less often, for a GPU that is busy or a sweep that is in trouble."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

FIRST_PAUSE_S = 2.0
LONGEST_PAUSE_S = 30.0
GROWTH = 1.3


class Pause(NamedTuple):
    until: float
    length_s: float
    reason: str


class Backoff:
    """A key is a sweep's id or a GPU's UUID."""

    def __init__(self) -> None:
        self._pauses: dict[str, Pause] = {}
        self._outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def count(self, sweep_id: str, outcome: str) -> int:
        """Note how a runner ended, and return how often that has happened since the last progress."""
        self._outcomes[sweep_id][outcome] += 1
        return self._outcomes[sweep_id][outcome]

    def pause(self, keys: Iterable[str], reason: str, now: float) -> None:
        for key in keys:
            last = self._pauses.get(key)
            length_s = min(LONGEST_PAUSE_S, GROWTH * last.length_s) if last else FIRST_PAUSE_S
            self._pauses[key] = Pause(now + length_s, length_s, reason)

    def in_force(self, keys: Iterable[str], now: float) -> Pause | None:
        pauses = (self._pauses[key] for key in keys if key in self._pauses)
        # A pause that ends further off than its length is from before the clock was set back.
        return next((pause for pause in pauses if 0 < pause.until - now <= pause.length_s + 1), None)

    def troubled(self, keys: Iterable[str]) -> bool:
        return any(key in self._pauses for key in keys)

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._pauses.pop(key, None)
            self._outcomes.pop(key, None)
