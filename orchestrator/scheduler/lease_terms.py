"""What a borrower may have: from the words of a request to a setting that has passed the gate."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.device import GpuInfo
from orchestrator.knobs import every_knob
from orchestrator.lease.records import Terms
from orchestrator.records import Setting
from orchestrator.scheduler import gate
from orchestrator.scheduler.tickets import Tie
from orchestrator.spec.axes import Axes
from orchestrator.spec.one_setting import in_flags
from orchestrator.spec.policy import Config, Policy, knob_values
from orchestrator.spec.settings import can_sweep, resolve


@dataclass(frozen=True)
class Borrower:
    uid: int
    process: Tie | None
    """None where it cannot be seen from here, as from outside its container."""
    privileged: bool
    """Whether it could call the setters itself, as root can, and as anyone does who needs no daemon."""
    through_daemon: bool


def check_borrower(terms: Terms, borrower: Borrower, policy: Policy) -> None:
    if borrower.privileged:
        return
    if not policy.allow_leases:
        raise DeniedError("Site policy lets only root hold a lease (allow_leases). Use `sweepctl submit`, or ask.")
    if terms.attach and not policy.allow_attaching_others:
        raise DeniedError(
            "attach: your own processes need none, and site policy does not let you attach other users' "
            "(allow_attaching_others)."
        )


def attached(terms: Terms, borrower: Borrower, policy: Policy) -> list[int | str]:
    may_attach = borrower.privileged or policy.allow_attaching_others
    return [*terms.attach, *(terms.attach_if_allowed if may_attach else ())]


def job_pid(terms: Terms, borrower: Borrower) -> int | None:
    """Every descendant of that process is welcome on the GPUs, so it must be the borrower's own."""
    with contextlib.suppress(psutil.Error):
        if terms.for_pid and (borrower.privileged or psutil.Process(terms.for_pid).uids().real == borrower.uid):
            return terms.for_pid
    return None


def duration_allowed_s(terms: Terms, policy: Policy) -> float | None:
    return min(
        (limit_s for limit_s in (terms.duration_s, policy.max_lease_time_s) if limit_s is not None), default=None
    )


def admit(setting: Setting, gpus: Sequence[GpuInfo], borrower: Borrower, config: Config, simulated_only: bool) -> None:
    for gpu in gpus:
        if gpu.refusal:
            raise DeniedError(f"{gpu} cannot be changed: {gpu.refusal}.")
    with in_flags():
        gate.admit(gate.Demand(gpus, knob_values([setting]), borrower.through_daemon), config, simulated_only)


def choices(gpus: Sequence[GpuInfo], borrower: Borrower, config: Config, mechanism: str) -> dict[str, list[float]]:
    """For each knob that the cards have, the values that pass the gate."""

    def passes(name: str, value: float) -> bool:
        try:
            gate.admit(gate.Demand(gpus, {name: [value]}, borrower.through_daemon), config)
        except InputError:
            return False
        return True

    found = {}
    for knob in (knob for knob in every_knob() if can_sweep(knob, gpus)):
        try:
            every = resolve(Axes.model_validate({knob.name: "all", "mechanism": mechanism}), gpus, 1).settings
        except InputError:  # the mechanism rules it out
            continue
        if allowed := [value for value in knob_values(every)[knob.name] if passes(knob.name, value)]:
            found[knob.name] = allowed
    return found
