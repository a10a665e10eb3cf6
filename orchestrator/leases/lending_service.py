"""The part of the leases service that only the daemon offers to others: lending, and what a borrower then asks."""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt

from orchestrator.errors import DeniedError, LeaseEndedError, NotFoundError
from orchestrator.hardware import GpuInfo
from orchestrator.leases import records
from orchestrator.leases.events import Cause, Event
from orchestrator.leases.loan import Borrower, Loan
from orchestrator.leases.queue import CANCELLED, LeaseQueue
from orchestrator.leases.records import Account, LeaseKind, Terms
from orchestrator.processes import ProcessId
from orchestrator.records import LONGEST_NAME, Json
from orchestrator.spec.fields import Seconds, Section, Text, UserId
from orchestrator.transport import Request, Route
from orchestrator.users import Caller

MOST_GPUS = 64
LARGEST_NUMBER = 1e15
LARGEST_LIMIT = 2**31 - 1
DEEPEST = 16


def _check_plain(value: object, depth: int = 0) -> None:
    """Whatever is stored must be something that every reader can load and print."""
    if depth > DEEPEST:
        raise ValueError(f"it is nested more than {DEEPEST} deep")
    if isinstance(value, int) and abs(value) > LARGEST_NUMBER:
        raise ValueError(f"it holds a whole number beyond {LARGEST_NUMBER:g}")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_plain(inner, depth + 1)


def _at_most(largest_bytes: int) -> AfterValidator:
    def check(value: Json) -> Json:
        _check_plain(value)
        if len(json.dumps(value, allow_nan=False)) > largest_bytes:
            raise ValueError(f"it is over the limit of {largest_bytes >> 10} KiB")
        return value

    return AfterValidator(check)


Word = Annotated[Text, Field(min_length=1, max_length=LONGEST_NAME)]
Uuid = Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]
Amount = Annotated[float, Field(ge=0, le=LARGEST_NUMBER)]
Signed = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]


class SettingBody(Section):
    setting: dict[Word, StrictInt | StrictFloat | Word | None] = Field({}, max_length=16)

    @property
    def asked(self) -> records.Asked:
        return {name: value for name, value in self.setting.items() if value is not None}


class TermsBody(SettingBody):
    name: Word
    kind: LeaseKind = LeaseKind.EXEC
    gpus: list[Uuid] = Field(min_length=1, max_length=MOST_GPUS)
    wait: StrictBool = False
    duration_s: Annotated[Seconds, Field(gt=0)] | None = None
    attach: list[StrictInt | Word] = Field([], max_length=64)
    mechanism: Literal["auto", "lock", "application"] = "auto"
    for_uid: UserId | None = None
    for_pid: Annotated[StrictInt, Field(gt=0, le=LARGEST_LIMIT)] | None = None
    resumes: Uuid | None = None
    attach_if_allowed: list[Word] = Field([], max_length=64)
    slurm_job: Annotated[StrictInt, Field(ge=0, le=LARGEST_LIMIT)] | None = None

    def terms(self) -> Terms:
        return Terms(
            self.name,
            self.kind,
            self.gpus,
            self.asked,
            self.wait,
            self.duration_s,
            self.attach,
            self.mechanism,
            for_pid=self.for_pid,
            resumes=self.resumes,
            attach_if_allowed=self.attach_if_allowed,
            slurm_job=self.slurm_job,
        )

    def borrower(self, caller: Caller) -> Borrower:
        if self.for_uid not in (None, caller.uid) and caller.uid != 0:
            raise DeniedError("Only root may borrow for another user.")
        if self.kind == LeaseKind.AUTO and not caller.has_our_rights:
            raise DeniedError("kind: only the daemon adopts jobs. Ask for a lease of the kind tune.")
        uid = caller.uid if self.for_uid is None else self.for_uid
        return Borrower(uid, ProcessId.of(caller.pid), privileged=caller.uid == 0, through_daemon=True)


class AccountBody(Section):
    time_s: Amount | None = None
    energy_j: Amount | None = None
    gpu_energy_j: dict[Uuid, Amount] = Field({}, max_length=MOST_GPUS)
    power_w: Amount | None = None
    saved_j: Signed | None = None
    saved_ci_j: tuple[Signed, Signed] | None = None
    basis: Word | None = None
    exit_status: Annotated[StrictInt, Field(ge=0, le=255)] | None = None
    summary: Annotated[Json, _at_most(records.LARGEST_SUMMARY_BYTES)] = {}
    details: Annotated[Json, _at_most(records.LARGEST_DETAILS_BYTES)] = {}
    final: StrictBool = False


class LendingService:
    def __init__(self, leases: LeaseQueue, survey: Callable[[tuple[str, ...]], Awaitable[list[GpuInfo]]]) -> None:
        self._leases, self._survey = leases, survey

    def routes(self) -> list[Route]:
        return [
            Route("POST", "leases/{id}/setting", self.apply),
            Route("POST", "leases/{id}/account", self.account),
            Route("POST", "leases/{id}/release", self.release),
        ]

    @contextlib.asynccontextmanager
    async def lending(self, request: Request, tell: Callable[[Event], None]) -> AsyncIterator[None]:
        """Ask for a lease, which is abandoned if it has not ended by the end of the block."""
        body = await request.body(TermsBody)
        terms, borrower = body.terms(), body.borrower(request.caller)
        gpus = await self._survey(tuple(terms.gpus)) if terms.wait else None
        loan = self._leases.ask(terms, borrower, tell)
        try:
            if gpus:  # nobody should wait for hours to be refused
                loan.admitted(terms.setting, gpus)
            yield
        finally:
            self._leases.end(loan, Cause.ABANDONED, "The connection of its borrower has ended.")

    def _own_loan(self, request: Request) -> Loan:
        lease_id = request.path["id"]
        loan = self._leases.loans.get(lease_id)
        if loan is None and lease_id in self._leases.spool.entries:
            raise LeaseEndedError(self._leases.spool.entries[lease_id].record.reason or "The lease has been released.")
        if loan is None:
            raise NotFoundError(f"No lease {lease_id[:40]} is in force on this node. `sweepctl status` lists them.")
        if request.caller.uid not in (0, loan.borrower.uid):
            raise DeniedError(f"That is {loan.label}. Only they or root may do that.")
        return loan

    async def apply(self, request: Request) -> Json:
        body = await request.body(SettingBody)
        return (await self._own_loan(request).apply(body.asked)).to_json()

    async def account(self, request: Request) -> Json:
        body = await request.body(AccountBody)
        self._leases.account(request.path["id"], request.caller.uid, Account.from_json(body.model_dump()))
        return {}

    async def release(self, request: Request) -> Json:
        caller, entry = request.caller, self._leases.spool.entries.get(request.path["id"])
        if entry and entry.borrower and entry.borrower.pid != caller.pid:
            self._leases.forbid_resuming(entry.record.id, caller.uid)
        loan = self._own_loan(request)
        if loan.borrower.process is None or loan.borrower.process.pid == caller.pid:
            self._leases.end(loan, Cause.RELEASED, "")
        else:
            self._leases.end(loan, Cause.REVOKED, CANCELLED)
        return {}
