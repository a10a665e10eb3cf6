"""From the name of a study and a goal to the setting for each of some cards: what `exec --best` applies."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.analysis.answer import Effect, Recommendation, Winner
from orchestrator.analysis.goal import goal_text
from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.errors import InputError
from orchestrator.hardware import GpuInfo
from orchestrator.lease.saving import Baseline, kept_at
from orchestrator.records import Setting, Sweep
from orchestrator.results.loaded import results_of
from orchestrator.results.sources import Found

PEAK_RATIO = 1.1
"""A limit less than this far above a baseline's mean draw clips its peaks."""
UNNAMED = {"index": 0, "uuid": "", "name": "", "driver": ""}


@dataclass(frozen=True)
class Recommended:
    sweep: Sweep
    """Where the answer comes from. The caller judges its `origin`, `simulated`, `gpu_name` and `driver`."""
    setting: Setting
    """Untouched where nothing beats the baseline."""
    power_w: float | None
    """The mean draw at this setting, of all the sweep's GPUs together."""
    effect: Effect
    measured_on_this_card: bool
    baseline: Baseline = Baseline()
    warnings: Sequence[str] = ()


def _baseline(recommendation: Recommendation, winner: Winner) -> Baseline:
    sweeps = recommendation.sweeps
    found = [GpuInfo.from_json(UNNAMED | gpu) for sweep in sweeps for gpu in sweep.provenance.get("gpus") or ()]
    limit_w = min((gpu.power_limit_w for gpu in found if gpu.power_limit_w is not None), default=None)
    needed_w = limit_w
    if winner.baseline_power_w is not None:
        drawn_w = winner.baseline_power_w / len((recommendation.sweep.gpu_uuid or "").split(","))
        needed_w = min(PEAK_RATIO * drawn_w, limit_w or math.inf)
    moved = any(sweep.provenance.get("baseline_moved") for sweep in sweeps)
    return Baseline(kept_at(found[0]) if found else {}, needed_w, limit_w if needed_w == limit_w else None, moved)


def _recommended(recommendation: Recommendation, measured_on_this_card: bool) -> Recommended:
    sweep = recommendation.sweep
    if not recommendation.cards_comparable:
        raise InputError(
            f"{sweep.name} has no one answer for these GPUs. {recommendation.overall.notes[0]} Name the sweep of a "
            f"card like yours by its id, from `sweepctl best {sweep.name}`."
        )
    if not recommendation.one_workload:
        raise InputError(
            f"{sweep.name} has an answer for each of several amounts of work, and none for all. Take yours from "
            f"`sweepctl best {sweep.id}`, and give it with --clock, --memory or --cap."
        )
    winner = recommendation.overall.winner
    if winner is None:
        goal = goal_text(recommendation.goal)
        raise InputError(f"No setting of {sweep.name} meets the goal ({goal}). {recommendation.overall.notes[0]}")
    baseline = _baseline(recommendation, winner)
    setting, warnings = winner.point.setting, recommendation.warnings
    return Recommended(sweep, setting, winner.power_w, winner.effect, measured_on_this_card, baseline, warnings)


def recommended_for(study: Found, changes: GoalChanges, gpu_uuids: Sequence[str]) -> list[Recommended]:
    """One for each GPU: its own answer if the study measured it, and otherwise the study's."""
    source, statuses = study
    own = {status.gpu_uuid: status for status in statuses if status.runs_done}

    @functools.cache
    def answer(uuid: str | None) -> Recommended:
        results = results_of(source, statuses if uuid is None else [own[uuid]])
        return _recommended(results.recommend(None, False, **changes.given()), uuid is not None)

    return [answer(uuid if uuid in own else None) for uuid in gpu_uuids]


def recommended_together(study: Found, changes: GoalChanges, gpu_uuids: Sequence[str]) -> Recommended:
    """One for a job's GPUs: from the sweep of exactly these, or else from all the study's cards of their model."""
    source, statuses = study
    own = [status for status in statuses if status.runs_done and set(status.uuids) == set(gpu_uuids)]
    models = {status.gpu_name for status in statuses if status.gpu_uuid in gpu_uuids}
    alike = [status for status in statuses if status.gpu_name in models]
    results = results_of(source, own or alike or statuses)
    return _recommended(results.recommend(None, False, **changes.given()), bool(own))
