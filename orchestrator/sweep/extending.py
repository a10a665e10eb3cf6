"""Opening a finished sweep again, to measure what an extension adds. It passes the same admission as a new one."""

import time
from dataclasses import dataclass, replace

from orchestrator.documents import Provenance, StoredSpec
from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.device import select
from orchestrator.hardware import GpuInfo
from orchestrator.processes import Identity
from orchestrator.records import ACTIVE, Json, Labelled, State
from orchestrator.spec.extension import Additions, plan_extension
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config, knob_values
from orchestrator.store.tickets import Ticket
from orchestrator.sweep import admission
from orchestrator.sweep.search.history import Sitting
from orchestrator.units import cell_text
from orchestrator.validation import validate

FIRST_SITTING_ONLY = ("start_at", "stop_by", "cron")
"""The other keys of [schedule] hold for an extension too."""
MOST_EXTENSIONS = 100
"""Each keeps a copy of the spec."""


@dataclass
class ExtensionRequest:
    """One sweep, and what is wanted of it."""

    spec: StoredSpec
    gpus: list[GpuInfo]
    simulate: str | None
    last_sitting: Sitting
    additions: Json
    present: list[GpuInfo]
    """The same cards as they are set now."""


@dataclass
class Reopening:
    """An extension that has passed its checks."""

    draft: admission.Draft
    """Its `runs` are the new ones."""
    sitting: Sitting
    additions: Json
    warnings: list[str]


def check_extendable(ticket: Ticket, uid: int) -> None:
    if ticket.identity.uid != uid:
        raise DeniedError(f"{ticket.label} runs in {ticket.owner}'s environment, so only they can extend it.")
    if ticket.state in ACTIVE:
        raise InputError(f"{ticket.label} is {ticket.state}. Extend it once it is done: `sweepctl wait {ticket.id}`.")
    if ticket.state == State.CANCELLED:
        raise InputError(f"{ticket.label} was cancelled, which is for good. Start it anew.")
    if ticket.state != State.DONE:
        raise InputError(f"{ticket.label} is {ticket.state}. Finish it first: `sweepctl resume {ticket.id}`.")
    if ticket.recurs_at:
        raise InputError(f"{ticket.label} is due to recur. Name an earlier one by its id, or cancel the series.")
    if ticket.hook_due:
        raise InputError(f"The on_end command of {ticket.label} is still running. Try again when it has ended.")
    if len(ticket.provenance.get("history", ())) >= MOST_EXTENSIONS:
        raise InputError(f"{ticket.label} has had the limit of {MOST_EXTENSIONS} extensions. Start a new sweep.")


def _with_env(ticket: Ticket, recorded_spec: StoredSpec, env: dict[str, str]) -> StoredSpec:
    """A finished sweep has forgotten the values of `workload.env`. Without them, it would measure another job."""
    names = set((recorded_spec.get("workload") or {}).get("env", ()))
    if missing := sorted(names - env.keys()):
        options = " ".join(f"--env {name}=…" for name in missing)
        raise InputError(
            f"The values of workload.env may be secrets, so {ticket.label} kept none. Give them again: {options}"
        )
    if unknown := env.keys() - names:
        raise InputError(f"--env: {min(unknown)} was not in the workload.env of {ticket.label}. Leave it out.")
    return ticket.spec | {"workload": ticket.spec["workload"] | {"env": env}} if env else ticket.spec


def _cards_now(ticket: Ticket, present: list[GpuInfo], accept_changes: bool) -> list[GpuInfo]:
    """The cards as they were found, so that "max" and "70%" keep their meaning, with today's rights and driver."""
    if ticket.simulate:
        return ticket.gpus
    gpus = []
    for gpu, found in zip(ticket.gpus, ticket.provenance["gpus"], strict=True):
        now = select(present, gpu.uuid)
        if now.power_limit_w != found.get("power_limit_w") and not accept_changes:
            raise InputError(
                f"{now} now has a limit of {cell_text(now.power_limit_w)} W, and {ticket.label} was measured against "
                f"one of {cell_text(found.get('power_limit_w'))} W. Run it anew, or mix them with --accept-changes."
            )
        if (gpu.driver, gpu.name) != (now.driver, now.name) and not accept_changes:
            raise InputError(
                f"{now} now has driver {now.driver}, and {ticket.label} was measured with {gpu.driver}. "
                "Run it anew and `sweepctl compare` the two, or mix them with --accept-changes."
            )
        gpus.append(replace(gpu, driver=now.driver, name=now.name, refusal=now.refusal))
    return gpus


def request_for(
    ticket: Ticket,
    recorded_spec: StoredSpec,
    additions: Json,
    env: dict[str, str],
    present: list[GpuInfo],
    accept: bool,
) -> ExtensionRequest:
    spec, gpus = _with_env(ticket, recorded_spec, env), _cards_now(ticket, present, accept)
    sitting = Sitting.from_json(ticket.provenance.get("extension", {}))
    now = gpus if ticket.simulate else [select(present, uuid) for uuid in ticket.uuids]
    return ExtensionRequest(spec, gpus, ticket.simulate, sitting, additions, now)


def preflight(wanted: ExtensionRequest, config: Config, for_daemon: bool) -> Reopening:
    additions = validate(Additions, wanted.additions, "The extension")
    _, replay = admission.gpus_of(wanted.simulate, lambda: wanted.gpus)
    schedule = {key: value for key, value in wanted.spec["schedule"].items() if key not in FIRST_SITTING_ONLY}
    spec = validate(Spec, wanted.spec | {"schedule": schedule})
    extension = plan_extension(spec, additions, wanted.gpus, replay.settings if replay else None)
    plan, runs = extension.after, extension.runs
    named = tuple(dict.fromkeys([*wanted.last_sitting.settings, *extension.named]))
    plan = replace(plan, settings=list(dict.fromkeys([*plan.settings, *named])))  # all that may be set
    admission.check(replace(plan, gpus=wanted.present), config, for_daemon)
    draft = admission.Draft(plan.spec.to_json(), plan.gpus, runs, knob_values(plan.settings))
    sitting = Sitting(wanted.last_sitting.number + 1, named, extension.more_repeats)
    warnings = plan.warnings if runs else [f"{spec.name} has all of that already, so nothing is measured."]
    return Reopening(draft, sitting, additions.to_json(), warnings)


def reopened(ticket: Ticket, reopening: Reopening, recorded_spec: StoredSpec, caller: Identity) -> Ticket:
    """The sweep as a paused one that lacks the new runs, so that resuming it is all that is left to do."""
    history, sitting = ticket.provenance.get("history", []), reopening.sitting
    entry = {
        "sitting": sitting.number,
        "at": time.time(),
        "added": reopening.additions,
        "spec_before": recorded_spec,
        "driver": reopening.draft.gpus[0].driver,
        "versions": admission.versions(),
    }
    changes: Provenance = {
        "history": [*history, entry],
        "extension": sitting.to_json(),
        "resolved": reopening.draft.knob_values,
    }
    return replace(
        ticket,
        spec=reopening.draft.spec,
        gpus=reopening.draft.gpus,
        identity=replace(caller, cwd=ticket.identity.cwd),
        runs_planned=ticket.runs_done + reopening.draft.runs,
        state=State.PAUSED,
        reason=None,
        ended_at=None,
        start_at=None,
        stop_by=None,
        warnings=[],
        provenance=ticket.provenance | changes,
        before_extension={name: getattr(ticket, name) for name in ("spec", "runs_done", "provenance")},
    )


def drop_extension(ticket: Ticket) -> bool:
    """Make a sweep what it was before its extension, if that has measured nothing. Says whether it did."""
    before = ticket.before_extension
    if before is None or not ticket.is_newly_extended:
        return False
    labels = Labelled.of(ticket.name, ticket.provenance)
    ticket.spec, ticket.provenance, ticket.runs_planned = before["spec"], before["provenance"], ticket.runs_done
    ticket.take_labels(labels)
    return True
