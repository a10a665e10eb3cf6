"""What a sweep has measured so far: all that the choice of the next run may depend on."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from orchestrator.analysis.quantities import Quantities, quantities_of
from orchestrator.flags import Flag
from orchestrator.records import Point, Run, RunStatus, Stage
from orchestrator.spec.model import Spec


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


class History:
    def __init__(self, spec: Spec, runs: Iterable[Run] = (), forgiven_before: float = 0.0) -> None:
        """Failures from before `forgiven_before`, when the user last resumed, get their retries back."""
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
        attempt = Attempt(finished or Flag.UNSUPPORTED in run.flags, counts, seen)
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


class Strategy(Protocol):
    def next(self, history: History) -> Step | None:
        """A pure function of the plan, the seed and the history. It may remember work, but not decisions."""
