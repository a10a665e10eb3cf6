"""From the flags of `exec` to the one setting that a job's GPUs are given."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.errors import InputError
from orchestrator.hardware import GpuInfo
from orchestrator.leases.estimate import Expectation
from orchestrator.leases.finding import find
from orchestrator.leases.records import TUNINGS, Asked, LeaseRecord, asked_for
from orchestrator.results.sources import FoundStudy


@dataclass(frozen=True)
class AskedSetting:
    knobs: Asked = field(default_factory=dict)
    best: str | None = None
    goal: GoalChanges = GoalChanges()

    def check(self) -> None:
        if self.best is not None and self.knobs:
            raise InputError("Give either --best, or --clock, --memory and --cap.")
        if self.best is None and (flags := self.goal.flags()):
            raise InputError(f"{flags[0]} changes the goal of --best. Add --best SWEEP, or use `sweepctl tune`.")


@dataclass(frozen=True)
class Choice:
    setting: Asked
    expected: Expectation | None = None
    warnings: list[str] = field(default_factory=list)
    attach: list[str] = field(default_factory=list)
    """The names of the resident processes that did the job's work when it was measured."""


def choose(asked_setting: AskedSetting, gpus: Sequence[GpuInfo]) -> Choice:
    if asked_setting.best is None:
        return Choice(asked_setting.knobs)
    found = find(asked_setting.best, TUNINGS, to_apply=True)
    return (
        _from_study(found, asked_setting.goal, gpus)
        if isinstance(found, FoundStudy)
        else _from_tuning(found, asked_setting.goal, gpus)
    )


def _from_tuning(lease: LeaseRecord, goal: GoalChanges, gpus: Sequence[GpuInfo]) -> Choice:
    from orchestrator.results.recommending import check_applies
    from orchestrator.tuning.tunings import tuning_of

    stored = tuning_of(lease)
    stored.check_unchanged(goal)
    warnings: list[str] = []
    for gpu in gpus:
        check_applies(stored.lease, gpu, warnings.append)
    warnings = [*dict.fromkeys(warnings), *stored.caveats()]
    setting = stored.recommended()
    if setting.untouched:
        warnings.append(f"Nothing that {stored.lease.name} tried beat the GPU as it is, so the job runs unchanged.")
        return Choice({}, None, warnings)
    return Choice(asked_for(setting), stored.expectation(len(gpus)), warnings)


def _from_study(study: FoundStudy, goal: GoalChanges, gpus: Sequence[GpuInfo]) -> Choice:
    from orchestrator.results.recommending import best_for_job

    warnings: list[str] = []
    answer = best_for_job(study, goal, gpus, warnings.append)
    sweep, saving = answer.sweep, answer.effect.saving
    if answer.setting.untouched:
        warnings.append(f"Nothing in {sweep.name} beats the GPU as it is, so the job runs unchanged.")
        return Choice({}, None, warnings)
    measured_gpus = len((sweep.gpu_uuid or "").split(","))
    power_w = None if answer.power_w is None else answer.power_w * len(gpus) / measured_gpus
    expected = Expectation(sweep.id, sweep.name, power_w, saving.pct, saving.interval_pct, answer.baseline)
    # A process id means nothing on another day, and "*" would welcome anyone's work.
    attach = [
        name for name in sweep.spec.get("workload", {}).get("attach", ()) if isinstance(name, str) and name != "*"
    ]
    return Choice(asked_for(answer.setting), expected, warnings, attach)
