"""What a sweep has measured so far: all that the choice of the next run may depend on."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from orchestrator.analysis.goal import Figures, figures
from orchestrator.records import Point, Run
from orchestrator.spec.model import Spec


class Step(NamedTuple):
    point: Point
    repeat: int
    attempt: int
    stage: str = "search"


class Attempt(NamedTuple):
    repeat: int
    stage: str
    closes: bool
    """Nothing more is tried for this repeat: it finished, or never can."""
    counts: bool
    """A failure that uses up a retry."""
    figures: Figures | None
    """None unless the run is usable."""


class History:
    def __init__(self, spec: Spec, runs: Iterable[Run] = (), forgiven_before: float = 0.0) -> None:
        """Failures from before `forgiven_before`, when the user last resumed, get their retries back."""
        self._retries, self._forgiven_before = spec.protocol.retries, forgiven_before
        self._attempts: dict[str, dict[int, list[Attempt]]] = defaultdict(dict)
        self.finished = self.usable = self.failed = 0
        for run in runs:
            self.add(run)

    def add(self, run: Run) -> None:
        finished = run.status == "finished"
        counts = not finished and (run.started_at or 0) >= self._forgiven_before
        seen = figures(run) if run.usable else None
        attempt = Attempt(run.repeat, run.stage, finished or "unsupported" in run.flags, counts, seen)
        self._attempts[run.point.key].setdefault(run.repeat, []).append(attempt)
        self.finished += finished
        self.usable += run.usable
        self.failed += not finished

    def step(self, point: Point, repeat: int, stage: str = "search") -> Step | None:
        """The next attempt at this repeat, or None if it is finished or has no retries left."""
        attempts = self._attempts.get(point.key, {}).get(repeat, [])
        if any(a.closes for a in attempts) or sum(a.counts for a in attempts) > self._retries:
            return None
        return Step(point, repeat, len(attempts), stage)

    def figures(self, point: Point, repeats: range) -> list[Figures]:
        by_repeat = self._attempts.get(point.key, {})
        return [a.figures for repeat in repeats for a in by_repeat.get(repeat, ()) if a.figures is not None]


class Strategy(Protocol):
    def next(self, history: History) -> Step | None:
        """A pure function of the plan, the seed and the history. It may remember work, but not decisions."""
