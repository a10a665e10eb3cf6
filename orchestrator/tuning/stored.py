"""What a tuning leaves: stored as the account of its lease, and read by its report, `exec --best` and the next job."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate

from pydantic import TypeAdapter, ValidationError

from orchestrator.answers.answer import Effect, Estimate
from orchestrator.errors import InputError
from orchestrator.leases.records import LeaseRecord
from orchestrator.records import Json, Setting
from orchestrator.tuning.records import Span, TuningResult


def _height(setting: Setting) -> tuple[float, float]:
    return setting.graphics_mhz or math.inf, setting.power_limit_w or math.inf


@dataclass(frozen=True)
class Tuning:
    outcome: TuningResult
    goal: str
    max_slowdown_pct: float | None
    """None where objectives are the only limit."""
    signal_text: str | None
    """The signal, with where it came from."""
    notes: tuple[str, ...]
    """The outcome's, and those about the sources and the lease."""
    timeline: tuple[Span, ...]
    dry_run: bool = False
    memory: Json = field(default_factory=dict)
    """What the controller learned, for the next job of this name."""

    @property
    def effect(self) -> Effect:
        outcome = self.outcome
        return Effect(
            Estimate(outcome.energy_saving_pct, outcome.energy_saving_ci_pct),
            Estimate(outcome.slowdown_pct, outcome.slowdown_ci_pct),
        )

    @property
    def usual_setting(self) -> Setting:
        """The median over its time. Tuned time is spread over many settings, so the commonest would be the baseline."""
        spans = sorted(self.timeline, key=lambda span: _height(span.setting))
        times_s = list(accumulate(span.end_s - span.start_s for span in spans))
        return spans[bisect_left(times_s, times_s[-1] / 2)].setting if spans else Setting()

    def summary(self) -> Json:
        """The figures that every listing carries."""
        outcome = self.outcome
        return {
            "setting": outcome.setting.to_json(),
            "signal": outcome.signal,
            "signal_text": self.signal_text,
            "signal_uncertainty_pct": outcome.signal_uncertainty_pct,
            **self.effect.to_json(),
            "max_slowdown_pct": self.max_slowdown_pct,
            "limit_kept": outcome.limit_kept,
            "tuned": outcome.comparisons > 0 if outcome.tuned is None else outcome.tuned,
            "job_kind": outcome.job_kind,
        }

    def to_json(self) -> Json:
        outcome = self.outcome
        return self.summary() | {
            "goal": self.goal,
            "dry_run": self.dry_run,
            "saved_j": self.outcome.saved_j,
            "baseline_s": self.outcome.baseline_s,
            "comparisons": self.outcome.comparisons,
            "phases": [vars(phase) | {"setting": phase.setting.to_json()} for phase in self.outcome.phases],
            "idle": outcome.idle and vars(outcome.idle),
            "slo": [vars(slo) | {"kept": slo.kept} for slo in outcome.slos],
            "energy_per_token_j": outcome.energy_per_token_j,
            "rest_of_node_w": outcome.rest_of_node_w,
            "node_saving_pct": outcome.node_saving_pct,
            "break_even_rest_of_node_w": outcome.break_even_rest_of_node_w,
            "notes": list(self.notes),
        }

    def saved_ci_j(self) -> tuple[float, float] | None:
        """The energy used is known, so the saving's interval in joules follows from that in percent."""
        energy_j, interval_pct = self.outcome.energy_j, self.outcome.energy_saving_ci_pct
        if energy_j is None or interval_pct is None or interval_pct[1] >= 100:
            return None
        low_j, high_j = (energy_j * pct / (100 - pct) for pct in interval_pct)
        return low_j, high_j

    def details(self) -> Json:
        stored: Json = _STORED.dump_python(self, mode="json")
        return stored


_STORED = TypeAdapter(Tuning)


def tuning_in(lease: LeaseRecord) -> Tuning:
    """The lease must have been asked for by its id, or it carries no details."""
    try:
        return _STORED.validate_python(lease.account.details)
    except ValidationError:
        raise InputError(
            f"The tuning {lease.id} holds no figures that can be read. It may have only just begun, or ended at once."
        ) from None
