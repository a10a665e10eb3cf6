"""From a study and a goal to the setting for each of some cards, where its answer carries over to them."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from orchestrator.answers.answer import Effect, Recommendation, Winner
from orchestrator.answers.goal import goal_text
from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.errors import InputError
from orchestrator.gpu.standing import Baseline, kept_at
from orchestrator.hardware import GpuInfo
from orchestrator.records import Setting, Sweep
from orchestrator.results.loaded import results_of
from orchestrator.results.sources import FoundStudy, find_study

PEAK_RATIO = 1.1
"""A limit less than this far above a baseline's mean draw clips its peaks."""
UNNAMED = {"index": 0, "uuid": "", "name": "", "driver": ""}
GROUP_SEPARATOR = " + "
"""Between the names of the cards that one sweep measured together."""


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


def recommended_for(study: FoundStudy, changes: GoalChanges, gpu_uuids: Sequence[str]) -> list[Recommended]:
    """One for each GPU: its own answer if the study measured it, and otherwise the study's."""
    source, statuses = study
    own = {status.gpu_uuid: status for status in statuses if status.runs_done}

    @functools.cache
    def answer(uuid: str | None) -> Recommended:
        results = results_of(source, statuses if uuid is None else [own[uuid]])
        return _recommended(results.recommend(None, False, **changes.given()), uuid is not None)

    return [answer(uuid if uuid in own else None) for uuid in gpu_uuids]


def recommended_together(study: FoundStudy, changes: GoalChanges, gpu_uuids: Sequence[str]) -> Recommended:
    """One for a job's GPUs: from the sweep of exactly these, or else from all the study's cards of their model."""
    source, statuses = study
    own = [status for status in statuses if status.runs_done and set(status.uuids) == set(gpu_uuids)]
    models = {status.gpu_name for status in statuses if status.gpu_uuid in gpu_uuids}
    alike = [status for status in statuses if status.gpu_name in models]
    results = results_of(source, own or alike or statuses)
    return _recommended(results.recommend(None, False, **changes.given()), bool(own))


def _model(name: str) -> str:
    """Drivers differ in whether a name starts with the maker's."""
    return re.sub(r"[^a-z0-9]", "", name.lower().removeprefix("nvidia"))


class MeasuredOn(Protocol):
    """A sweep or a tuning."""

    @property
    def name(self) -> str: ...
    @property
    def simulated(self) -> bool: ...
    @property
    def gpu_name(self) -> str | None: ...
    @property
    def driver(self) -> str | None: ...


def check_applies(sweep: MeasuredOn, gpu: GpuInfo, warn: Callable[[str], None]) -> None:
    again = "Run the sweep on this card" if isinstance(sweep, Sweep) else "Tune the job on this card"
    if sweep.simulated:
        raise InputError(f"--best: {sweep.name} was simulated, so its answer says nothing of {gpu}. {again}.")
    if sweep.gpu_name is None:
        warn(f"{sweep.name} does not say which card it was measured on, so its answer may not suit {gpu}.")
    elif _model(gpu.name) not in map(_model, sweep.gpu_name.split(GROUP_SEPARATOR)):
        raise InputError(
            f"--best: {sweep.name} was measured on {sweep.gpu_name}, and its answer does not carry over to {gpu}. "
            f"{again}, or give the setting with --clock, --memory or --cap."
        )
    if sweep.driver and sweep.driver != gpu.driver:
        warn(
            f"{sweep.name} was measured with driver {sweep.driver}, and this is {gpu.driver}; the best may have moved."
        )


def _check_each(gpus: Sequence[GpuInfo], answers: Sequence[Recommended], warn: Callable[[str], None]) -> None:
    warnings: list[str] = []
    for gpu, answer in zip(gpus, answers, strict=True):
        check_applies(answer.sweep, gpu, warnings.append)
        warnings += [f"{answer.sweep.name}: {warning}" for warning in answer.warnings]
    for warning in dict.fromkeys(warnings):
        warn(warning)


def best_for(
    reference: str, changes: GoalChanges, gpus: Sequence[GpuInfo], warn: Callable[[str], None]
) -> list[Recommended]:
    """The answer for each GPU, unless it is simulated or from another model of card."""
    answers = recommended_for(find_study(reference, to_apply=True), changes, [gpu.uuid for gpu in gpus])
    _check_each(gpus, answers, warn)
    return answers


def best_for_job(
    study: FoundStudy, changes: GoalChanges, gpus: Sequence[GpuInfo], warn: Callable[[str], None]
) -> Recommended:
    """The same for a job. It goes at the pace of its slowest GPU, so they all get one setting."""
    answer = recommended_together(study, changes, [gpu.uuid for gpu in gpus])
    _check_each(gpus, [answer] * len(gpus), warn)
    return answer
