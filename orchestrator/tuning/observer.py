"""One observation after another of a job: its GPUs as one, and what it says itself."""

from collections.abc import Callable, Sequence

from orchestrator.clock import Clock
from orchestrator.records import Setting
from orchestrator.search.tuner.records import PERIOD_S, Observation, as_one
from orchestrator.tuning.card import CardReader
from orchestrator.tuning.sources.source import Source, Told

POLLS_WITH_COUNTERS = 2
POLLS_WITHOUT_COUNTERS = 5
"""Counters are means over the whole period. Utilisation is a snapshot, so it takes more looks."""
WORKING_PCT = 5.0
"""A GPU that was ever this busy is one that the job uses."""


Wait = Callable[[float], bool]
"""Lets this many seconds pass. It answers True, perhaps sooner, once there is nothing more to observe."""


class Observer:
    def __init__(self, cards: Sequence[CardReader], source: Source | None, clock: Clock) -> None:
        self.cards = cards
        self.source = source
        self._clock = clock
        self._polls = POLLS_WITH_COUNTERS if all(card.counters for card in cards) else POLLS_WITHOUT_COUNTERS
        self._working: set[int] = set()
        self._first_s = self._start_s = clock.now()

    @property
    def time_s(self) -> float:
        return self._start_s - self._first_s

    def start(self) -> None:
        self._first_s = self._start_s = self._clock.now()
        for card in self.cards:
            card.start(self._start_s)

    def observe(self, setting: Setting, wait: Wait, period_s: float = PERIOD_S) -> Observation | None:
        """Watch for one period. None if the end came first: the last moments count only in each card's energy."""
        for poll in range(1, self._polls + 1):
            if wait(max(0.0, self._start_s + period_s * poll / self._polls - self._clock.now())):
                self._read_cards()
                return None
            if poll < self._polls:
                for card in self.cards:
                    card.poll()
        told = self.source.take() if self.source else Told()
        return self._together(self._read_cards())._replace(setting=setting, **told._asdict())

    def _read_cards(self) -> list[Observation]:
        start_s, self._start_s = self._start_s, self._clock.now()
        return [card.observe(start_s, self._start_s) for card in self.cards]

    def _together(self, each: Sequence[Observation]) -> Observation:
        """GPUs that the job never uses count in the energy, but do not dilute the signals."""
        if len(each) == 1:
            return each[0]
        self._working.update(place for place, seen in enumerate(each) if (seen.busy_pct or 0) >= WORKING_PCT)
        working = [each[place] for place in sorted(self._working)] or each
        return as_one(working)._replace(energy_j=as_one(each).energy_j)

    @property
    def counters_name(self) -> str | None:
        return next((card.counters.name for card in self.cards if card.counters), None)

    def notes(self) -> list[str]:
        notes = self.source.notes() if self.source else []
        for place, card in enumerate(self.cards):
            if card.counters and card.counters.failure:
                notes.append(f"The counters of {card.gpu.info} failed: {card.counters.failure}.")
            if self._working and place not in self._working:
                notes.append(f"{card.gpu.info} did no work. Name the job's own with --gpus.")
        return notes

    def close(self) -> None:
        for card in self.cards:
            card.close()
