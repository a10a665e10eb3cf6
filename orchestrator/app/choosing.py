"""From the flags of `exec` to the one setting that a job's GPUs are given."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.app import kept_answers
from orchestrator.errors import InputError, NotFoundError
from orchestrator.gpu.device import GpuInfo
from orchestrator.lease.records import Asked, asked_for
from orchestrator.lease.saving import Expectation
from orchestrator.paths import Home
from orchestrator.records import Json
from orchestrator.results.sources import Found, check_is_meant, study_to_apply


@dataclass(frozen=True)
class Wish:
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

    @classmethod
    def from_json(cls, data: Json) -> "Choice":
        expected = None if data["expected"] is None else Expectation.from_json(data["expected"])
        return cls(data["setting"], expected, data["warnings"], data["attach"])


def choose(wish: Wish, gpus: Sequence[GpuInfo]) -> Choice:
    if wish.best is None:
        return Choice(wish.knobs)
    try:
        return _from_study(wish.best, wish.goal, gpus)
    except NotFoundError:
        if choice := _from_tuning(wish.best, wish.goal, gpus):
            return choice
        raise


def _from_tuning(reference: str, goal: GoalChanges, gpus: Sequence[GpuInfo]) -> Choice | None:
    from orchestrator.app.best_settings import check_applies
    from orchestrator.app.tunings import find_tuning

    if (stored := find_tuning(reference)) is None:
        return None
    check_is_meant(reference, stored.lease)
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


def _from_study(reference: str, goal: GoalChanges, gpus: Sequence[GpuInfo]) -> Choice:
    home, study = Home.find(), study_to_apply(reference)
    cards = [(gpu.index, gpu.uuid, gpu.name, gpu.driver) for gpu in gpus]
    key = kept_answers.fingerprint(study, (goal, cards))
    if answer := kept_answers.kept(home).get(key):
        return Choice.from_json(answer)
    choice = _worked_out(study, goal, gpus)
    kept_answers.keep(home, key, asdict(choice))
    return choice


def _worked_out(study: Found, goal: GoalChanges, gpus: Sequence[GpuInfo]) -> Choice:
    from orchestrator.app.best_settings import best_for_job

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
