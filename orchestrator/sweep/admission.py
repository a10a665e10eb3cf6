"""Preflight: from a spec to the tickets of its study, with everything that can refuse it before anything changes."""

import functools
import importlib.metadata
import importlib.util
import platform
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from orchestrator import __version__
from orchestrator.documents import Provenance, StoredSpec
from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.device import select, select_each
from orchestrator.gpu.probe import Survey
from orchestrator.gpu.simulated import cards
from orchestrator.gpu.standing import at_even_share
from orchestrator.hardware import GpuInfo
from orchestrator.processes import Identity
from orchestrator.records import Origin, new_id
from orchestrator.spec import builtins, gate
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import Plan, check_size, make_plan, with_knob_to_search
from orchestrator.spec.policy import Config, Policy, knob_values
from orchestrator.store.spool import Spool
from orchestrator.store.tickets import Series, Ticket, derived_id
from orchestrator.sweep.measuring.replay import Replay, locate
from orchestrator.sweep.timetable import set_times
from orchestrator.validation import validate

_VERSIONED = ("nvidia-ml-py", "numpy", "cupy-cuda12x", "cupy-cuda13x")


def canonical(simulate: str | None) -> str | None:
    """A --simulate value that means the same from any directory."""
    if simulate is None:
        return None
    if simulate.lower() in cards.CARDS:
        return simulate.lower()
    path, workload = locate(simulate)
    return f"{path}:{workload}" if workload else str(path)


def gpus_of(simulate: str | None, survey: Callable[[], list[GpuInfo]]) -> tuple[list[GpuInfo], Replay | None]:
    if simulate is None:
        return list(map(at_even_share, survey())), None
    if simulate in cards.CARDS:
        return cards.survey(simulate), None
    replay = Replay.open(simulate)
    return [replay.info], replay


def _allowed(present: list[GpuInfo], policy: Policy) -> tuple[list[GpuInfo], list[str]]:
    """The GPUs that "all" means, and a warning for each other one. If none is allowed, the gate will say so."""
    allowed, warnings = [], []
    for gpu in present:
        try:
            policy.check_values([gpu], {})
            allowed.append(gpu)
        except DeniedError:
            warnings.append(f'gpus: "all" leaves out {gpu}, which site policy does not allow.')
    return (allowed, warnings) if allowed else (present, [])


def left_out(survey: Survey) -> list[str]:
    """Warnings of the GPUs that "all" misses because they do not answer."""
    return [f'gpus: "all" leaves out GPU {asked}. {why}' for asked, why in survey.problems.items()]


def plans_for(
    spec: Spec, simulate: str | None, survey: Callable[[], list[GpuInfo]], policy: Policy | None = None
) -> list[Plan]:
    """One plan for each GPU, or one for all of them together."""
    check_size(spec)
    present, replay = gpus_of(simulate, survey)
    gpus, warnings = (
        _allowed(present, policy or Policy.model_validate({}))
        if spec.all_gpus
        else (select_each(present, spec.gpus), [])
    )
    if not gpus:
        raise InputError("gpus: no GPU answers here. See `sweepctl doctor`.")
    groups = [gpus] if spec.together else [[gpu] for gpu in gpus]
    if replay:
        return [make_plan(spec, group, replay.settings) for group in groups]
    plans = [make_plan(with_knob_to_search(spec, group, policy), group) for group in groups]
    plans[0].warnings += warnings
    return plans


def check(plan: Plan, config: Config, for_daemon: bool) -> None:
    spec = plan.spec
    for gpu in plan.gpus:
        if plan.settings and gpu.refusal:
            raise DeniedError(f"sweep: {gpu} cannot be changed: {gpu.refusal}.")
    site_sensors = [name for name, sensor in spec.sensors.items() if not sensor.command]
    gate.admit(gate.Demand(plan.gpus, knob_values(plan.settings), for_daemon, site_sensors), config)
    names = spec.workload.builtin if spec.workload and plan.gpus[0].origin == Origin.MEASURED else None
    if names and set(names) & set(builtins.catalogue().BUILT_IN) and importlib.util.find_spec("cupy") is None:
        from workloads.prerequisites import NO_CUPY

        raise InputError(f"workload.builtin: {NO_CUPY}.")


@dataclass
class Draft:
    """What a ticket needs to know of its plan."""

    spec: StoredSpec
    gpus: list[GpuInfo]
    runs: int
    knob_values: dict[str, list[float]]


@dataclass
class AdmittedStudy:
    """A submission that has passed its checks."""

    spec: StoredSpec
    simulate: str | None
    drafts: list[Draft]
    warnings: list[str]


def preflight(
    spec: Spec, simulate: str | None, survey: Callable[[], list[GpuInfo]], config: Config, for_daemon: bool
) -> AdmittedStudy:
    if spec.schedule.cron and not for_daemon:
        raise InputError("schedule.cron needs the daemon. Use `sweepctl submit`.")
    plans = plans_for(spec, simulate, survey, config.policy if for_daemon or simulate is None else None)
    for plan in plans:
        check(plan, config, for_daemon)
    shared = spec.to_json()  # one copy for all the cards, unless a knob was chosen for each
    drafts = [
        Draft(shared if plan.spec is spec else plan.spec.to_json(), plan.gpus, plan.runs, knob_values(plan.settings))
        for plan in plans
    ]
    warnings = list(dict.fromkeys(warning for plan in plans for warning in plan.warnings))
    return AdmittedStudy(shared, simulate, drafts, warnings)


@functools.cache
def versions() -> dict[str, str]:
    ours = {"sweepctl": __version__, "python": platform.python_version(), "kernel": platform.release()}
    return ours | {name: found.version for name in _VERSIONED for found in importlib.metadata.distributions(name=name)}


def _provenance(draft: Draft, simulate: str | None, study_id: str) -> Provenance:
    return {
        "host": socket.gethostname(),
        "study": study_id,
        "versions": versions(),
        "gpus": [{name: value for name, value in asdict(gpu).items() if name != "refusal"} for gpu in draft.gpus],
        "gpu_indices": [gpu.index for gpu in draft.gpus],
        "simulate": simulate,
        "resolved": draft.knob_values,
    }


def _id_for(key: str, spool: Spool) -> str:
    """Nodes that share a database may be given the same key, so the id depends on the node too."""
    without_node = derived_id(key)  # as release 0.1 made it
    return without_node if spool.load(without_node) else derived_id(f"{spool.place}/{key}")


def make_ticket(
    sweep_id: str, draft: Draft, simulate: str | None, identity: Identity, study_id: str, foreground: bool
) -> Ticket:
    return Ticket(
        id=sweep_id,
        name=draft.spec["name"],
        spec=draft.spec,
        gpus=draft.gpus,
        seed=draft.spec.get("seed", secrets.randbelow(2**31)),
        identity=replace(identity),
        owner=identity.name,
        created_at=time.time(),
        runs_planned=draft.runs,
        foreground=foreground,
        simulate=simulate,
        provenance=_provenance(draft, simulate, study_id),
    )


def make_tickets(
    study: AdmittedStudy, identity: Identity, spool: Spool, foreground: bool, key: str | None, study_id: str | None
) -> list[Ticket]:
    """With a `key`, asking again gives the same ids. A `study_id` joins sweeps that are submitted node by node."""
    study_id = study_id or new_id()
    series = Series(study_id, study.spec, [gpu.uuid for draft in study.drafts for gpu in draft.gpus])
    tickets = []
    for number, draft in enumerate(study.drafts):
        sweep_id = _id_for(f"{identity.uid}/{key}/{number}", spool) if key else new_id()
        ticket = make_ticket(sweep_id, draft, study.simulate, identity, study_id, foreground)
        set_times(ticket, ticket.created_at)
        ticket.series = series if ticket.recurs_at else None
        tickets.append(ticket)
    return tickets


def accept_changes(ticket: Ticket, present: list[GpuInfo]) -> None:
    """Let a sweep go on under the driver that is there now. Each run records the driver it was measured with."""
    for gpu in ticket.gpus:
        now = select(present, gpu.uuid)
        gpu.driver, gpu.name = now.driver, now.name


def preflight_for_daemon(
    spec: Mapping[str, Any], simulate: str | None, present: list[GpuInfo], config: Config
) -> AdmittedStudy:
    """From a document that nobody has checked yet."""
    return preflight(validate(Spec, spec), simulate, lambda: present, config, for_daemon=True)
