"""What `plan` does: says what a spec would do, and changes nothing."""

from dataclasses import dataclass, replace

from orchestrator.errors import InputError
from orchestrator.gpu import probe
from orchestrator.gpu.backend import Backend, backend_for
from orchestrator.gpu.device import GpuProcess
from orchestrator.gpu.rights import NEEDS_ROOT
from orchestrator.gpu.writes import avoided_by, undo_for, writes_for
from orchestrator.hardware import GpuInfo
from orchestrator.job.neighbours import occupancy
from orchestrator.knobs import control_named
from orchestrator.paths import Home
from orchestrator.records import Json, Origin, Setting
from orchestrator.spec.building import check_programs, with_usable_gpus
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import Plan
from orchestrator.spec.policy import Config, load_config
from orchestrator.sweep import admission

LOCK_NOTE = "A clock lock cannot be read back, so someone else's is put back only if the card shows signs of it."


@dataclass
class PlannedSweep:
    """One sweep as it would run."""

    plan: Plan
    calls: dict[Setting, list[str]]
    """For the baseline and each setting."""
    restore_calls: list[str]
    warnings: list[str]
    notes: list[str]

    @property
    def simulated(self) -> bool:
        return self.plan.gpus[0].origin != Origin.MEASURED

    def to_json(self) -> Json:
        plan = self.plan
        return {
            "gpus": [{"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name} for gpu in plan.gpus],
            "simulated": self.simulated,
            "strategy": "adaptive" if plan.adaptive else "grid",
            "points": [
                {**setting.to_json(), "params": params, "baseline": setting.untouched, "calls": calls}
                for params in plan.combinations
                for setting, calls in self.calls.items()
            ],
            "snapped": {
                name: [{"asked": asked, "set": value} for asked, value in moved.items()]
                for name, moved in plan.snapped.items()
            },
            "restore_calls": self.restore_calls,
            "runs": plan.runs,
            "estimated_s": plan.least_time_s,
            "warnings": self.warnings,
            "notes": self.notes,
        }


def _refusals(plan: Plan, config: Config) -> list[str]:
    """Only warnings, because a plan is often made on another machine, or with fewer rights, than the run."""
    reasons = []
    try:
        admission.check(plan, config, for_daemon=False)
    except InputError as error:
        reasons.append(error)
    if plan.gpus[0].origin == Origin.MEASURED:
        try:
            check_programs(plan.spec)
        except InputError as error:
            reasons.append(error)
    return [f"`run` would be refused here: {reason}" for reason in reasons]


def _preview(plan: Plan, config: Config, backend: Backend, clients: dict[str, list[GpuProcess] | None]) -> PlannedSweep:
    gpu, avoided = plan.gpus[0], avoided_by(plan.spec.sweep.mechanism)
    writes = {setting: writes_for(gpu, setting, avoided) for setting in (Setting(), *plan.settings)}
    calls = {setting: [backend.call_text(*write) for write in some.items()] for setting, some in writes.items()}
    written = dict.fromkeys(control for some in writes.values() for control in some)
    return_lock_mhz = config.policy.return_lock_mhz if gpu.origin == Origin.MEASURED else None
    undo = undo_for(gpu, written, return_lock_mhz)
    warnings = plan.warnings + _refusals(plan, config)
    notes = []
    if any(not control_named(control).readable for control in written):
        notes.append(LOCK_NOTE)
    for one in plan.gpus:
        if one.uuid in clients:
            attach = plan.spec.workload.attach if plan.spec.workload else []
            found = occupancy(one, clients[one.uuid], config.policy.ignore_processes, attach)
            notes += found.notes
            if found.obstacle is not None:
                warnings.append(f"Just now {found.obstacle}. See `attach` and `when_busy` in docs/jobs.md.")
    return PlannedSweep(plan, calls, [backend.call_text(*write) for write in undo.items()], warnings, notes)


def _as_run_would_find(gpus: list[GpuInfo], spec: Spec) -> list[GpuInfo]:
    """A caller who lacks only root lacks nothing where the daemon lends its setters."""
    if all(gpu.refusal != NEEDS_ROOT for gpu in gpus):
        return gpus
    from orchestrator.sweep import borrowing

    lender = borrowing.find_lender(Home.find())
    if lender is None or not lender.can_lend_all_for(spec):
        return gpus
    return [replace(gpu, refusal=None) if gpu.refusal == NEEDS_ROOT else gpu for gpu in gpus]


def preview(spec: Spec, simulate: str | None = None) -> list[PlannedSweep]:
    """One for each sweep that the spec makes. What site policy forbids is refused here as `run` would."""
    config, simulate = load_config(Home.find().config), admission.canonical(simulate)
    survey = probe.Survey() if simulate else probe.full_survey(with_clients=True)
    gpus = _as_run_would_find(survey.gpus, spec)

    def present(*_: object) -> list[GpuInfo]:
        return gpus

    if not simulate:
        spec = with_usable_gpus(spec, present)
    if not simulate and not spec.all_gpus:
        survey.chosen(spec.gpus)  # a GPU that does not answer is named as such
    plans = admission.plans_for(spec, simulate, present, None if simulate else config.policy)
    if not simulate:
        for plan in plans:
            config.policy.check(plan.gpus, plan.settings)
    model = simulate if plans[0].gpus[0].origin == Origin.SIMULATED else None
    return [_preview(plan, config, backend_for(model), survey.clients) for plan in plans]
