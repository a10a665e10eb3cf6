"""Counts of what went wrong in a sweep's or a study's runs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.answers.summary import Summary
from orchestrator.flags import INVALID
from orchestrator.records import Point, Run, RunStatus

OUTLIER = "outlier: far from the point's other repeats"


@dataclass
class Tally:
    usable: int = 0
    flags: Counter[str] = field(default_factory=Counter)
    """Of the usable runs."""
    sharers: Counter[str] = field(default_factory=Counter)
    signals: set[str] = field(default_factory=set)
    """The card's counters that stood in for a job's own progress."""
    energy_sources: set[str] = field(default_factory=set)
    invalid: int = 0
    invalid_flags: set[str] = field(default_factory=set)
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By point and reason."""
    failures: Counter[str] = field(default_factory=Counter)
    """The attempts in which the job failed, by the key of their point."""
    spoilt: dict[str, Point] = field(default_factory=dict)
    """The points that have a run which is not usable, by their keys."""

    @classmethod
    def of(cls, runs: Iterable[Run], summaries: Iterable[Summary]) -> "Tally":
        tally = cls()
        for run in runs:
            if run.usable:
                tally._count_usable(run)
                continue
            tally.left_out[str(run.point), run.error or " ".join(run.flags)] += 1
            tally.spoilt[run.point.key] = run.point
            if run.job_failed:
                tally.failures[run.point.key] += 1
            if run.status == RunStatus.FINISHED:
                tally.invalid += 1
                tally.invalid_flags |= INVALID.intersection(run.flags)
        for summary in summaries:
            if summary.outliers:
                tally.left_out[str(summary.point), OUTLIER] = len(summary.outliers)
        return tally

    def _count_usable(self, run: Run) -> None:
        self.usable += 1
        self.energy_sources.add(run.energy_source or "none")
        for flag in run.flags:
            self.flags[flag] += 1
        if "shared_with" in run.details:
            self.sharers[run.details["shared_with"]] += 1
        if isinstance(progress := run.details.get("progress"), dict) and "signal" in progress:
            self.signals.add(progress["signal"])

    def add(self, other: "Tally") -> None:
        self.usable += other.usable
        self.flags.update(other.flags)
        self.sharers.update(other.sharers)
        self.signals |= other.signals
        self.energy_sources |= other.energy_sources
        self.invalid += other.invalid
        self.invalid_flags |= other.invalid_flags
        self.left_out.update(other.left_out)
        self.failures.update(other.failures)
        self.spoilt |= other.spoilt
