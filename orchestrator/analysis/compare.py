"""Sweeps side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.analysis.answer import Recommendation
from orchestrator.analysis.goal import goal_text
from orchestrator.records import Json, Sweep

ANSWER_KEYS = (
    *("setting", "params", "energy_saving_pct", "energy_saving_ci_pct", "slowdown_pct", "slowdown_ci_pct"),
    *("energy_j", "time_s", "power_w", "goal", "found", "beats_baseline", "ties", "notes"),
    *("idle_pct", "whole_run", "active_window", "limits"),
)


@dataclass(frozen=True)
class Entry:
    label: str
    recommendation: Recommendation

    def to_json(self) -> Json:
        sweep = self.recommendation.sweep
        answer = self.recommendation.to_json()
        return {
            "label": self.label,
            "sweep": sweep.id,
            "name": sweep.name,
            "simulated": sweep.simulated,
            "gpu_name": sweep.gpu_name,
            "host": sweep.host,
            "driver": sweep.driver,
            **{key: answer.get(key) for key in ANSWER_KEYS},
        }


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    notes: list[str]

    def to_json(self) -> Json:
        return {"sweeps": [entry.to_json() for entry in self.entries], "notes": self.notes}


def _labels(sweeps: Sequence[Sweep]) -> list[str]:
    """Each sweep's title, with whatever else tells it from the others."""
    differing = [name for name in ("host", "driver") if len({getattr(sweep, name) for sweep in sweeps}) > 1]
    texts = [
        ", ".join([s.title, *(f"{name} {getattr(s, name)}" for name in differing if getattr(s, name))]) for s in sweeps
    ]
    return [
        f"{text} ({sweep.id})" if texts.count(text) > 1 else text for text, sweep in zip(texts, sweeps, strict=True)
    ]


def _work(recommendation: Recommendation) -> object:
    sweep = recommendation.sweep
    winner = recommendation.overall.winner
    return sweep.spec.get("workload") or sweep.name, winner.point.params if winner else {}


def compare(recommendations: Sequence[Recommendation]) -> Comparison:
    sweeps = [recommendation.sweep for recommendation in recommendations]
    notes = []
    if any(_work(other) != _work(recommendations[0]) for other in recommendations):
        notes.append("The workloads differ, so compare percentages and not joules.")
    if len({goal_text(recommendation.goal) for recommendation in recommendations}) > 1:
        notes.append("The goals differ. Give one goal for all with --minimize or --max-slowdown.")
    if len({sweep.simulated for sweep in sweeps}) > 1:
        notes.append("Simulated and measured sweeps are mixed here.")
    return Comparison(list(map(Entry, _labels(sweeps), recommendations)), notes)
