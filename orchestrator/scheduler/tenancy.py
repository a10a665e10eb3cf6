"""One lease's life, from the request to the moment at which its GPUs are back."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator import processes
from orchestrator.errors import DeniedError, InputError, SweepctlError
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.standing import with_hold
from orchestrator.lease.events import Cause, Ended, Event, Granted, LeaseEndedError, Notice, Waiting
from orchestrator.lease.records import Applied, Asked, Grant, LeaseKind, LeaseRecord, Lent, Terms, new_lease_id
from orchestrator.lease.saving import Baseline
from orchestrator.meter.sensor import highest_plausible_w
from orchestrator.paths import Home
from orchestrator.records import Setting, State, Sum
from orchestrator.scheduler import lease_terms
from orchestrator.scheduler.holder_messages import Order, Word
from orchestrator.scheduler.holder_process import HolderProcess
from orchestrator.scheduler.lease_book import Book, Page
from orchestrator.scheduler.lease_terms import Borrower
from orchestrator.scheduler.quarantine import Quarantine
from orchestrator.scheduler.site import Site
from orchestrator.scheduler.tickets import Kind, Tie
from orchestrator.spec.one_setting import one_setting
from orchestrator.status import quarantine_text
from orchestrator.units import duration_text
from orchestrator.users import user_name

END_STATES = {Cause.RELEASED: State.DONE, Cause.EXPIRED: State.DONE, Cause.REVOKED: State.CANCELLED}
"""Any other end is a failure."""
READINGS_LAG_S = 1.0
log = logging.getLogger("sweepctl")


@dataclass(frozen=True)
class Lending:
    """What all the leases of one lender share."""

    home: Home
    site: Site
    book: Book
    quarantine: Quarantine
    simulated_only: bool = False


class Tenancy:
    kind = Kind.LEASE

    def __init__(self, terms: Terms, borrower: Borrower, lending: Lending, tell: Callable[[Event], None]) -> None:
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
        self.holder: HolderProcess | None = None
        """Set while the GPUs are this lease's, or are being taken or given back."""
        self.ending: Ended | None = None
        """Why it has been asked to end."""
        self._page = Page(self.record, borrower.uid, borrower.process, Tie(*processes.this_process()))
        self._gpus: list[GpuInfo] = []
        self._granted_s: float | None = None
        self._lent_before = Lent()
        self._policy = lending.site.config.policy
        self._answer: asyncio.Future[tuple[Word, Any]] | None = None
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
        setting = one_setting(asked, gpus, mechanism=self.terms.mechanism)
        if self.terms.resumes and self.terms.kind != LeaseKind.SWEEP:  # a refusal would leave the card higher still
            setting = self._lending.site.config.policy.lowered(setting, gpus)
        self._admit(setting, gpus)
        return setting

    def _admit(self, setting: Setting, gpus: list[GpuInfo]) -> None:
        config = self._lending.site.config
        lease_terms.check_borrower(self.terms, self.borrower, config.policy)
        lease_terms.admit(setting, gpus, self.borrower, config, self._lending.simulated_only)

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
            lowered = policy.lowered(setting, [with_hold(gpu) for gpu in self._gpus])
            self._admit(setting if self.terms.kind == LeaseKind.SWEEP else lowered, self._gpus)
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
        order = Order(
            gpus=list(self.terms.gpus),
            home=str(self._lending.home.root),
            mechanism=self.terms.mechanism,
            return_lock_mhz=config.policy.return_lock_mhz,
            uid=borrower.uid,
            pid=None if borrower.process is None else borrower.process.pid,
            privileged=borrower.privileged,
            attach=lease_terms.attached(self.terms, borrower, config.policy),
            ignore=config.policy.ignore_processes,
            duration_s=lease_terms.duration_allowed_s(self.terms, config.policy),
            job_pid=lease_terms.job_pid(self.terms, borrower),
            attended=self.terms.kind == LeaseKind.TUNE,
            ranged=self.terms.kind != LeaseKind.SWEEP,
        )
        self.holder = HolderProcess(order, config.driver_timeout_s)

    def _grant(self, writes: Any) -> None:
        config, record = self._lending.site.config, self.record
        self._granted_s = time.monotonic()
        record.state, record.reason, record.granted_at = State.RUNNING, None, time.time()
        record.gpu_name, record.driver = " + ".join(gpu.name for gpu in self._gpus), self._gpus[0].driver
        duration_s = lease_terms.duration_allowed_s(self.terms, config.policy)
        grant = Grant(
            id=record.id,
            gpus=self._gpus,
            choices=lease_terms.choices(self._gpus, self.borrower, config, self.terms.mechanism),
            applied=Applied.from_json({"setting": record.setting.to_json(), "writes": writes}),
            ends_at=None if duration_s is None else record.granted_at + duration_s,
        )
        if earlier := self._lending.book.pages.get(record.id):
            record.created_at, record.granted_at = earlier.record.created_at, earlier.record.granted_at
            record.account = earlier.record.account
        self._lent_before = Lent.of(record.account) or Lent()
        self._enter([Sum() for _ in self._gpus])
        log.info("%s holds %s at %s", self.label, record.gpu_uuid, record.setting)
        self._lending.book.enter(self._page)
        self._tell(Granted(grant))

    def _enter(self, sums: list[Sum]) -> None:
        """Keep the holder's readings in the record, where each account is checked against them."""
        assert self._granted_s is not None
        powers_w, time_s = [one.power_w for one in sums], time.monotonic() - self._granted_s
        self.power_w = None if None in powers_w else sum(filter(None, powers_w))
        highest_w = sum(highest_plausible_w(gpu) for gpu in self._gpus)
        energy_j = {gpu.uuid: one.energy_j for gpu, one in zip(self._gpus, sums, strict=True)}
        now = Lent(time_s, energy_j, highest_w * (time_s + READINGS_LAG_S), asdict(Baseline.exactly(self._gpus[0])))
        self.record.account = self._lent_before.plus(now).entered_in(self.record.account)

    async def _follow(self, holder: HolderProcess) -> Ended:
        await holder.start()
        while True:
            word, content = await holder.hear()
            match word:
                case Word.OPENED:
                    self._gpus = [GpuInfo.from_json(gpu) for gpu in content]
                    if [gpu.uuid for gpu in self._gpus] != list(self.terms.gpus):
                        raise InputError("gpus: name each GPU once, by its whole UUID. `sweepctl gpus` lists them.")
                    self.record.setting = self.admitted(self.terms.setting, self._gpus)
                    holder.apply(self.record.setting)
                case Word.APPLIED if not self.granted:
                    self._grant(content)
                case Word.APPLIED | Word.DECLINED if self._answer and not self._answer.done():
                    self._answer.set_result((word, content))
                case Word.NOTICE | Word.MOVED:
                    self._tell(Notice(content, moved=word == Word.MOVED))
                case Word.READINGS if self.granted:
                    self._enter([Sum(**one) for one in content])
                case Word.ENDED:
                    return Ended(Cause(content[0]), content[1])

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
            self._answer.set_result((Word.ENDED, ended.reason))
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
            record.state = END_STATES.get(ended.cause, State.FAILED) if ended.restored else State.FAILED
            record.reason, record.ended_at = ended.reason or None, time.time()
            log.info("%s has ended (%s). %s", self.label, ended.cause, ended.reason)
            self._lending.book.enter(self._page)
        self._tell(ended)

    async def apply(self, asked: Asked) -> Applied:
        async with self._one_at_a_time:
            if self.ending or self.holder is None or not self.granted:
                raise LeaseEndedError(self.ending.reason if self.ending else "The lease has not been granted yet.")
            setting = self.admitted(asked, self._gpus)
            self._answer = asyncio.get_running_loop().create_future()
            self.holder.apply(setting)
            word, content = await self._answer
            if word != Word.APPLIED:
                refusal: type[SweepctlError] = InputError if word == Word.DECLINED else LeaseEndedError
                raise refusal(content)
            self.record.setting = setting
            return Applied.from_json({"setting": setting.to_json(), "writes": content})
