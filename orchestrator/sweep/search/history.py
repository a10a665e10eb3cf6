"""What a sweep has measured so far: all that the choice of the next run may depend on."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from orchestrator.answers.quantities import Quantities, quantities_of
from orchestrator.flags import Flag
from orchestrator.records import Json, Point, Run, RunStatus, Setting, Stage
from orchestrator.spec.model import Spec

SPENT = "spent_s"
"""The key, among a run's details, of the time that a sweep with `search.within` had used when the run ended."""


class Step(NamedTuple):
    point: Point
    repeat: int
    attempt: int
    stage: str = Stage.SEARCH


class Attempt(NamedTuple):
    closes: bool
    """Nothing more is tried for this repeat: it finished, or never can."""
    counts: bool
    """A failure that uses up a retry."""
    quantities: Quantities | None
    """None unless the run is usable."""
    run: Run


@dataclass(frozen=True)
class Sitting:
    """A sweep is first measured in sitting 0. Each `extend` begins another."""

    number: int = 0
    settings: tuple[Setting, ...] = ()
    """Those that the extension named. An adaptive search measures them, whatever it expects of them."""
    more_repeats: int = 0

    @classmethod
    def from_json(cls, data: Json) -> Self:
        settings = tuple(Setting.of(setting) for setting in data.get("settings", ()))
        return cls(data.get("number", 0), settings, data.get("more_repeats", 0))

    def to_json(self) -> Json:
        return vars(self) | {"settings": [setting.to_json() for setting in self.settings]}


FIRST_SITTING = Sitting()


class History:
    def __init__(
        self, spec: Spec, runs: Iterable[Run] = (), forgiven_before: float = 0.0, sitting: Sitting = FIRST_SITTING
    ) -> None:
        """Failures from before `forgiven_before`, when the user last resumed, get their retries back."""
        self.sitting = sitting
        self.spent_s = 0.0
        """How much of `search.within` is gone."""
        self._retries = spec.protocol.retries
        self._forgiven_before = forgiven_before
        self._attempts: dict[str, dict[int, list[Attempt]]] = defaultdict(dict)
        self.finished = self.usable = self.failed = 0
        for run in runs:
            self.add(run)

    def add(self, run: Run) -> None:
        finished = run.status == RunStatus.FINISHED
        counts = not finished and (run.started_at or 0) >= self._forgiven_before
        seen = quantities_of(run) if run.usable else None
        attempt = Attempt(finished or Flag.UNSUPPORTED in run.flags, counts, seen, run)
        self.spent_s = max(self.spent_s, run.details.get(SPENT, 0.0))
        self._attempts[run.point.key].setdefault(run.repeat, []).append(attempt)
        if finished:
            self.finished += 1
        else:
            self.failed += 1
        if run.usable:
            self.usable += 1

    def step(self, point: Point, repeat: int, stage: str = Stage.SEARCH) -> Step | None:
        """The next attempt at this repeat, or None if it is finished or has no retries left."""
        attempts = self._attempts.get(point.key, {}).get(repeat, [])
        if any(a.closes for a in attempts) or sum(a.counts for a in attempts) > self._retries:
            return None
        return Step(point, repeat, len(attempts), stage)

    def quantities(self, point: Point, repeats: range) -> list[Quantities]:
        by_repeat = self._attempts.get(point.key, {})
        return [a.quantities for repeat in repeats for a in by_repeat.get(repeat, ()) if a.quantities is not None]

    def attempts(self, point: Point) -> list[Attempt]:
        return [attempt for attempts in self._attempts.get(point.key, {}).values() for attempt in attempts]

    def runs(self, point: Point) -> list[Run]:
        """Every attempt."""
        return [attempt.run for attempt in self.attempts(point)]

    def closed_earlier(self, point: Point, repeat: int) -> bool:
        """Whether an earlier sitting finished this repeat."""
        attempts = self._attempts.get(point.key, {}).get(repeat, [])
        return any(attempt.closes and attempt.run.sitting < self.sitting.number for attempt in attempts)

    def first_fresh_repeat(self, point: Point) -> int:
        """The repeat after the last one that earlier sittings finished."""
        repeats = self._attempts.get(point.key, {})
        return 1 + max((repeat for repeat in repeats if self.closed_earlier(point, repeat)), default=-1)


class Strategy(Protocol):
    def next(self, history: History) -> Step | None:
        """A pure function of the plan, the seed and the history. It may remember work, but not decisions."""
