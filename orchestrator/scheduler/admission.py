"""Preflight: everything that can refuse a sweep before anything changes."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from orchestrator import __version__
from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.device import GpuInfo, select
from orchestrator.gpu.simulated import cards
from orchestrator.processes import Identity
from orchestrator.records import new_id
from orchestrator.scheduler.spool import Ticket
from orchestrator.spec import builtins, nights
from orchestrator.spec.model import Schedule, Spec
from orchestrator.spec.plan import Plan, make_plan
from orchestrator.spec.policy import Config
from orchestrator.sweep.replay import Replay, locate

_VERSIONED = ("nvidia-ml-py", "numpy", "cupy-cuda12x", "cupy-cuda13x")


def canonical(simulate: str | None) -> str | None:
    """A --simulate value that means the same from any directory."""
    if simulate is None or simulate.lower() in cards.CARDS:
        return simulate and simulate.lower()
    path, workload = locate(simulate)
    return f"{path}:{workload}" if workload else str(path)


def gpus_of(simulate: str | None, survey: Callable[[], list[GpuInfo]]) -> tuple[list[GpuInfo], Replay | None]:
    replay = Replay.open(simulate) if simulate and simulate not in cards.CARDS else None
    return [replay.info] if replay else cards.survey(simulate) if simulate else survey(), replay


def plans_for(spec: Spec, simulate: str | None, survey: Callable[[], list[GpuInfo]]) -> list[Plan]:
    """One plan for each GPU, or one for all of them together."""
    present, replay = gpus_of(simulate, survey)
    gpus = list({gpu.uuid: gpu for gpu in (select(present, wanted) for wanted in spec.gpus)}.values())
    groups = [gpus] if spec.together else [[gpu] for gpu in gpus]
    return [make_plan(spec, group, replay.settings if replay else None) for group in groups]


def check(plan: Plan, config: Config, for_daemon: bool) -> None:
    spec, real = plan.spec, plan.gpus[0].origin == "measured"
    for gpu in plan.gpus:
        if plan.settings and gpu.refusal:
            raise DeniedError(f"sweep: {gpu} cannot be changed: {gpu.refusal}.")
    if real or for_daemon:
        config.policy.check(plan.gpus, plan.settings)
    if for_daemon and plan.raised_limit and not config.policy.allow_raising_power_limit:
        raise DeniedError(
            f"{plan.raised_limit}. Choose lower limits, or ask for allow_raising_power_limit in the site policy."
        )
    for name, sensor in spec.sensors.items():
        if not sensor.command and not (name in config.sensors and config.sensors[name].command):
            raise InputError(f"sensors.{name}: give a `command`, or ask the administrator to declare this sensor.")
    names = (spec.workload.builtin or []) if spec.workload and real else []
    if set(names) & set(builtins.catalogue().BUILT_IN) and importlib.util.find_spec("cupy") is None:
        from workloads.prerequisites import NO_CUPY

        raise InputError(f"workload.builtin: {NO_CUPY}.")


def _provenance(plan: Plan, simulate: str | None) -> dict[str, Any]:
    versions = {"sweepctl": __version__, "python": platform.python_version(), "kernel": platform.release()}
    versions |= {name: found.version for name in _VERSIONED for found in importlib.metadata.distributions(name=name)}
    return {
        "host": socket.gethostname(),
        "versions": versions,
        "gpus": [{k: v for k, v in asdict(gpu).items() if k not in ("clocks_mhz", "refusal")} for gpu in plan.gpus],
        "simulate": simulate,
        "resolved": {
            knob: sorted(set(values) - {None})
            for knob, *values in zip(("graphics_mhz", "memory_mhz", "power_limit_w"), *plan.settings, strict=True)
        },
    }


def set_times(ticket: Ticket, now: float, fired: bool = False) -> None:
    """Fix a ticket's start, stop and recurrence. `fired` is for a sweep that a recurrence has just made."""
    schedule = Schedule.model_validate(ticket.schedule)
    tz = nights.zone(schedule.timezone)
    start_at = nights.moment(schedule.start_at, now, tz) if schedule.start_at and not fired else now
    if schedule.cron:
        start_at = now if fired else nights.next_recurrence(schedule.cron, max(now, start_at - 1), tz)
        ticket.recurs_at = nights.next_recurrence(schedule.cron, start_at, tz)
    ticket.start_at = start_at
    ticket.stop_by = nights.moment(schedule.stop_by, max(now, start_at), tz) if schedule.stop_by else None
    if ticket.stop_by and ticket.stop_by <= max(now, start_at):
        raise InputError("schedule.stop_by is not after the start. Choose a later time.")


def derived_id(key: str) -> str:
    """The same id every time, for a sweep that must not be made twice."""
    return "s" + hashlib.sha256(key.encode(errors="replace")).hexdigest()[:10]


def make_tickets(
    plans: list[Plan], identity: Identity, simulate: str | None, foreground: bool, key: str | None
) -> list[Ticket]:
    """With a `key`, asking again gives the same ids."""
    return [_ticket(plan, identity, simulate, foreground, key and f"{key}/{n}") for n, plan in enumerate(plans)]


def _ticket(plan: Plan, identity: Identity, simulate: str | None, foreground: bool, key: str | None) -> Ticket:
    spec = plan.spec
    if foreground and spec.schedule.cron:
        raise InputError("schedule.cron needs the daemon. Use `sweepctl submit`.")
    ticket = Ticket(
        id=derived_id(f"{identity.uid}/{key}") if key else new_id(),
        name=spec.name,
        spec=spec.to_json(),
        gpus=[asdict(gpu) for gpu in plan.gpus],
        seed=secrets.randbelow(2**31) if spec.seed is None else spec.seed,
        identity=asdict(identity),
        owner=identity.name,
        created_at=time.time(),
        runs_planned=plan.runs,
        foreground=foreground,
        simulate=simulate,
        provenance=_provenance(plan, simulate),
    )
    set_times(ticket, ticket.created_at)
    return ticket


def accept_changes(ticket: Ticket, present: list[GpuInfo]) -> None:
    """Let a sweep go on under the driver that is there now. Each run records the driver it was measured with."""
    for gpu in ticket.gpus:
        now = select(present, gpu["uuid"])
        gpu |= {"driver": now.driver, "name": now.name}
