"""One lease's life, from the request to the moment at which its GPUs are back."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import psutil

from orchestrator.errors import DeniedError, InputError, LeaseEndedError
from orchestrator.gpu.quarantine import Quarantine
from orchestrator.gpu.standing import Baseline, with_hold, with_lent_watts
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value, every_knob
from orchestrator.leases.events import Cause, Ended, Event, Granted, Notice, Waiting
from orchestrator.leases.holder_messages import Declined, HolderOrder, Opened, Readings, Written
from orchestrator.leases.holder_process import HolderProcess
from orchestrator.leases.records import (
    Applied,
    Asked,
    Grant,
    LeaseKind,
    LeaseRecord,
    LenderReadings,
    Terms,
    new_lease_id,
)
from orchestrator.leases.spool import LeaseSpool, SpooledLease
from orchestrator.paths import Home
from orchestrator.processes import ProcessId
from orchestrator.records import Json, Setting, State, Sum
from orchestrator.spec import gate
from orchestrator.spec.axes import Axes
from orchestrator.spec.policy import Config, Policy, Site, knob_values
from orchestrator.spec.settings import can_sweep, in_flags, one_setting, resolve
from orchestrator.status import quarantine_text
from orchestrator.store.spool import WATCHING, Spool
from orchestrator.units import duration_text
from orchestrator.users import user_name

END_STATES = {Cause.RELEASED: State.DONE, Cause.EXPIRED: State.DONE, Cause.REVOKED: State.CANCELLED}
"""Any other end is a failure, unless an adopted job's lease gives way as it should."""
READINGS_LAG_S = 1.0
log = logging.getLogger("sweepctl")


@dataclass(frozen=True)
class Borrower:
    uid: int
    process: ProcessId | None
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
            "Site policy does not let you attach other users' processes (allow_attaching_others). Run this as the "
            "job's own user. Your own processes need no attaching."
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


@dataclass(frozen=True)
class LenderContext:
    """What all the leases of one lender share."""

    home: Home
    site: Site
    spool: LeaseSpool
    quarantine: Quarantine
    simulated_only: bool = False


class Loan:
    def __init__(self, terms: Terms, borrower: Borrower, lending: LenderContext, tell: Callable[[Event], None]) -> None:
        self.terms, self.borrower, self._lending, self._tell = terms, borrower, lending, tell
        self.record = LeaseRecord(
            id=terms.resumes or new_lease_id(),
            name=terms.name,
            kind=terms.kind,
            state=State.WAITING,
            owner=user_name(borrower.uid),
            host=socket.gethostname(),
            gpu_uuid=",".join(terms.gpus),
            created_at=time.time(),
        )
        self.power_w: float | None = None
        self.job = None if terms.slurm_job is None else f"slurm-{terms.slurm_job}"
        """The id of its job in the node's account."""
        self._read_j = self._watched_j = 0.0
        self.holder: HolderProcess | None = None
        """Set while the GPUs are this lease's, or are being taken or given back."""
        self.ending: Ended | None = None
        """Why it has been asked to end."""
        self._entry = SpooledLease(self.record, borrower.uid, borrower.process, ProcessId.ours())
        self._gpus: list[GpuInfo] = []
        self._granted_s: float | None = None
        self._lent_before = LenderReadings()
        self._baseline: Json = {}
        self._policy = lending.site.config.policy
        self._answer: asyncio.Future[Written | Declined | Ended] | None = None
        self._one_at_a_time = asyncio.Lock()

    @property
    def granted(self) -> bool:
        return self._granted_s is not None

    @property
    def label(self) -> str:
        return f"{self.record.owner}'s lease {self.record.name} ({self.record.id})"

    def wait(self, reason: str) -> None:
        if reason != self.record.reason:
            self.record.reason = reason
            self._tell(Waiting(self.record.id, reason))

    def end(self, cause: Cause, reason: str) -> None:
        """The first reason stands. It is over only once `finish` has been called."""
        self.ending = self.ending or Ended(cause, reason)
        if self.holder:
            self.holder.dismiss()

    def admitted(self, asked: Asked, gpus: list[GpuInfo]) -> Setting:
        gpus = list(map(with_lent_watts, gpus))
        setting = one_setting(asked, gpus, mechanism=self.terms.mechanism)
        if self.terms.resumes and self.terms.kind != LeaseKind.SWEEP:  # a refusal would leave the card higher still
            setting = self._lending.site.config.policy.lowered(setting, gpus)
        self._admit(setting, gpus)
        return setting

    def _admit(self, setting: Setting, gpus: list[GpuInfo]) -> None:
        config = self._lending.site.config
        check_borrower(self.terms, self.borrower, config.policy)
        admit(setting, gpus, self.borrower, config, self._lending.simulated_only)

    def follow_policy(self) -> None:
        """A setting that has become too high is lowered. Any other that policy forbids ends the lease."""
        if self._granted_s is None or self.ending:
            return
        policy = self._lending.site.config.policy
        limit_s = policy.max_lease_time_s
        if limit_s is not None and time.monotonic() - self._granted_s >= limit_s:
            self.end(Cause.EXPIRED, f"Site policy allows a lease {duration_text(limit_s)} (max_lease_time).")
        if policy is self._policy:
            return
        self._policy, setting = policy, self.record.setting
        try:
            gpus = [with_lent_watts(with_hold(gpu)) for gpu in self._gpus]
            lowered = policy.lowered(setting, gpus)
            self._admit(setting if self.terms.kind == LeaseKind.SWEEP else lowered, gpus)
        except InputError as refusal:
            self.end(Cause.DENIED, f"Site policy has changed. {refusal}")
            return
        if lowered != setting and self.holder:
            self.record.setting = lowered
            self.holder.apply(lowered)
            self._tell(Notice(f"Site policy has changed, and the setting is lowered to {lowered}.", moved=True))

    def begin(self) -> None:
        """Reserve the GPUs for `attend`."""
        config, borrower = self._lending.site.config, self.borrower
        order = HolderOrder(
            gpus=list(self.terms.gpus),
            home=str(self._lending.home.root),
            mechanism=self.terms.mechanism,
            return_lock_mhz=config.policy.return_lock_mhz,
            uid=borrower.uid,
            pid=None if borrower.process is None else borrower.process.pid,
            privileged=borrower.privileged and self.terms.kind != LeaseKind.AUTO,
            attach=attached(self.terms, borrower, config.policy),
            ignore=config.policy.ignore_processes,
            duration_s=duration_allowed_s(self.terms, config.policy),
            job_pid=job_pid(self.terms, borrower),
            attended=self.terms.kind.is_tuning,
            ranged=self.terms.kind != LeaseKind.SWEEP,
            is_watched=self.terms.kind == LeaseKind.AUTO,
        )
        self.holder = HolderProcess(order, config.driver_timeout_s)

    def _grant(self, writes: list[dict[str, Value]]) -> None:
        config, record = self._lending.site.config, self.record
        self._granted_s = time.monotonic()
        record.state, record.reason, record.granted_at = State.RUNNING, None, time.time()
        record.gpu_name, record.driver = " + ".join(gpu.name for gpu in self._gpus), self._gpus[0].driver
        duration_s = duration_allowed_s(self.terms, config.policy)
        grant = Grant(
            id=record.id,
            gpus=self._gpus,
            choices=choices(self._gpus, self.borrower, config, self.terms.mechanism),
            applied=Applied(record.setting, writes),
            ends_at=None if duration_s is None else record.granted_at + duration_s,
        )
        if earlier := self._lending.spool.entries.get(record.id):
            record.created_at, record.granted_at = earlier.record.created_at, earlier.record.granted_at
            record.account = earlier.record.account
        self._lent_before = LenderReadings.of(record.account) or LenderReadings()
        self._baseline = asdict(Baseline.exactly(self._gpus[0]))
        self._enter([Sum() for _ in self._gpus])
        log.info("%s holds %s at %s", self.label, record.gpu_uuid, record.setting)
        self._lending.spool.enter(self._entry)
        self._tell(Granted(grant))

    def _enter(self, sums: list[Sum]) -> None:
        """Keep the holder's readings in the record, where each account is checked against them."""
        assert self._granted_s is not None
        powers_w, time_s = [one.power_w for one in sums], time.monotonic() - self._granted_s
        self.power_w = None if None in powers_w else sum(filter(None, powers_w))
        highest_w = sum(gpu.highest_plausible_w for gpu in self._gpus)
        energy_j = {gpu.uuid: one.energy_j for gpu, one in zip(self._gpus, sums, strict=True)}
        before_j, self._read_j = self._read_j, sum(energy_j.values())
        if (
            self._read_j != before_j
            and self.terms.kind != LeaseKind.AUTO
            and Spool(self._lending.home).claimed(WATCHING)
        ):
            self._watched_j += self._read_j - before_j
        highest_j = highest_w * (time_s + READINGS_LAG_S)
        now = LenderReadings(time_s, energy_j, highest_j, self._baseline, self._watched_j, self.job)
        self.record.account = self._lent_before.plus(now).entered_in(self.record.account)

    async def _follow(self, holder: HolderProcess) -> Ended:
        holder.start()
        while True:
            match said := await holder.hear():
                case Opened(gpus):
                    self._gpus = gpus
                    if [gpu.uuid for gpu in self._gpus] != list(self.terms.gpus):
                        raise InputError("gpus: name each GPU once, by its whole UUID. `sweepctl gpus` lists them.")
                    self.record.setting = self.admitted(self.terms.setting, self._gpus)
                    holder.apply(self.record.setting)
                case Written(writes) if not self.granted:
                    self._grant(writes)
                case Written() | Declined() if self._answer and not self._answer.done():
                    self._answer.set_result(said)
                case Notice():
                    self._tell(said)
                case Readings(sums) if self.granted:
                    self._enter(sums)
                case Ended():
                    return said

    async def attend(self) -> Ended:
        """Take the GPUs and keep them. It raises nothing, and returns once each is back or in quarantine."""
        assert self.holder
        try:
            ended = await self._follow(self.holder)
        except InputError as refusal:
            ended = Ended(Cause.DENIED if isinstance(refusal, DeniedError) else Cause.INVALID, str(refusal))
        except Exception as error:
            log.exception("%s could not be followed", self.record.id)
            ended = Ended(Cause.FAILED, f"Its holder could not be followed: {error!r}")
        ended = self.ending or ended
        if self.granted:
            self.ending = ended
        if self._answer and not self._answer.done():
            self._answer.set_result(ended)
        left_changed = await self.holder.finish()
        self.holder = self.power_w = None
        for uuid, why in left_changed.items():
            log.error(quarantine_text(uuid, why))
            self._lending.quarantine.add(uuid, why)
        if left_changed:
            return Ended(ended.cause, " ".join([ended.reason, *left_changed.values()]).strip(), restored=False)
        return ended

    def finish(self, ended: Ended) -> None:
        self.ending = ended
        if self.granted:
            record = self.record
            has_given_way = ended.cause == Cause.BUSY and self.terms.kind == LeaseKind.AUTO
            state = State.DONE if has_given_way else END_STATES.get(ended.cause, State.FAILED)
            record.state = state if ended.restored else State.FAILED
            record.reason, record.ended_at = ended.reason or None, time.time()
            log.info("%s has ended (%s). %s", self.label, ended.cause, ended.reason)
            self._lending.spool.enter(self._entry)
        self._tell(ended)

    async def apply(self, asked: Asked) -> Applied:
        async with self._one_at_a_time:
            if self.ending or self.holder is None or not self.granted:
                raise LeaseEndedError(self.ending.reason if self.ending else "The lease has not been granted yet.")
            setting = self.admitted(asked, self._gpus)
            self._answer = asyncio.get_running_loop().create_future()
            self.holder.apply(setting)
            answer = await self._answer
            if not isinstance(answer, Written):
                raise InputError(answer.reason) if isinstance(answer, Declined) else LeaseEndedError(answer.reason)
            self.record.setting = setting
            return Applied(setting, answer.writes)
