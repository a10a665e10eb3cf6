"""The leases that one lender has granted or been asked for, and whose turn it is."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from orchestrator.backoff import Backoff
from orchestrator.errors import DeniedError, InputError, LeaseEndedError, NotFoundError, UnavailableError
from orchestrator.leases.events import Cause, Ended, Event
from orchestrator.leases.loan import Borrower, LenderContext, Loan, check_borrower
from orchestrator.leases.records import Account, LeaseKind, LeaseRecord, LenderReadings, Terms
from orchestrator.records import State
from orchestrator.status import quarantine_text

MOST_PER_USER = 32
BRIEF_WAIT_S = 5.0
"""Even without `wait`, a lease waits this long for a GPU whose user is only trying it, or is giving it back."""
CANCELLED = "It was cancelled."
HINT = "Add --wait to queue for it."
ATTACH_HINT = "If that is a server which does this job's work, add --attach NAME. Add --wait to queue for it."


class Claim(NamedTuple):
    """Who has a GPU, or is ahead in the queue for it."""

    label: str
    brief: bool = False
    gpu: str | None = None


class LeaseQueue:
    def __init__(self, lending: LenderContext, wake: Callable[[], None]) -> None:
        self.spool = lending.spool
        self.loans: dict[str, Loan] = {}
        self._lending, self._wake = lending, wake
        self._backoff = Backoff()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False

    def ask(self, terms: Terms, borrower: Borrower, tell: Callable[[Event], None]) -> Loan:
        if self._closing:
            raise UnavailableError("The daemon is stopping. Try again once it is back.")
        check_borrower(terms, borrower, self._lending.site.config.policy)
        if sum(other.borrower.uid == borrower.uid for other in self.loans.values()) >= MOST_PER_USER:
            raise DeniedError(f"You hold or wait for {MOST_PER_USER} leases, which is the limit. Let one end first.")
        if terms.resumes is not None:
            self._check_resumable(terms.resumes, borrower.uid)
        loan = Loan(terms, borrower, self._lending, tell)
        self.loans[loan.record.id] = loan
        self._wake()
        return loan

    def _check_resumable(self, lease_id: str, uid: int) -> None:
        entry = self.spool.find(lease_id)
        if entry is not None and entry.record.ended_at is None and lease_id not in self.loans:
            del self.spool.entries[lease_id]  # another lender still has it
            raise InputError(f"The lease {lease_id} has not ended yet.")
        if entry is None or entry.uid != uid or entry.closed or entry.record.state == State.CANCELLED:
            raise LeaseEndedError(f"You have no lease {lease_id} on this node that can go on.")
        if lease_id in self.loans:
            raise InputError(f"The lease {lease_id} has not ended yet.")

    def forbid_resuming(self, lease_id: str, uid: int) -> None:
        """Cancel a lease that has been lost, and that its borrower would otherwise regain."""
        entry = self.spool.entries.get(lease_id)
        if entry and uid in (0, entry.uid) and entry.record.ended_at is not None and not entry.closed:
            entry.record.state, entry.record.reason = State.CANCELLED, CANCELLED
            self.spool.enter(entry)

    def make_way(self, uuids: Collection[str], label: str) -> None:
        """End the daemon's own tunings on these GPUs."""
        for loan in list(self.loans.values()):
            if loan.terms.kind == LeaseKind.AUTO and not set(uuids).isdisjoint(loan.terms.gpus):
                self.end(loan, Cause.BUSY, f"It gave way to {label}.")

    def claims(self) -> dict[str, Claim]:
        return {
            uuid: Claim(loan.label, brief=bool(loan.ending) or not loan.granted or loan.terms.kind == LeaseKind.AUTO)
            for loan in self.loans.values()
            if loan.holder
            for uuid in loan.terms.gpus
        }

    def waiting(self) -> list[Loan]:
        return [loan for loan in self.loans.values() if loan.holder is None]

    def _obstacle(self, loan: Loan, taken: Mapping[str, Claim]) -> Claim | None:
        for uuid in loan.terms.gpus:
            if uuid in self._lending.quarantine.reasons:
                return Claim(quarantine_text(uuid, self._lending.quarantine.reasons[uuid]), True, uuid)
            if uuid in taken:
                return Claim(f"{uuid} is taken by {taken[uuid].label}.", taken[uuid].brief, uuid)
        return None

    def consider(self, loan: Loan, now: float, taken: dict[str, Claim]) -> None:
        """Start a waiting lease, refuse it, or say why it waits on."""
        if loan.record.id not in self.loans:  # it has just given way
            return
        if loan.terms.kind != LeaseKind.AUTO and not self._backoff.in_force([loan.record.id], now):
            self.make_way(loan.terms.gpus, loan.label)
        obstacle = self._obstacle(loan, taken)
        if obstacle is None:
            if self._backoff.in_force([loan.record.id], now):
                return
            loan.begin()
            task = asyncio.create_task(self._attend(loan))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif loan.terms.wait:
            loan.wait(obstacle.label)
        elif not obstacle.brief or now - loan.record.created_at > BRIEF_WAIT_S:
            self._finish(loan, Ended(Cause.BUSY, f"{obstacle.label} {HINT}", gpu=obstacle.gpu))
            return
        for uuid in loan.terms.gpus:  # so that a lease on several GPUs gets its turn
            taken.setdefault(uuid, Claim(loan.label, brief=obstacle is None or obstacle.brief))

    async def _attend(self, loan: Loan) -> None:
        ended = await loan.attend()
        if loan.ending or ended.cause != Cause.BUSY:
            self._finish(loan, ended)
        elif loan.terms.wait:
            self._backoff.pause([loan.record.id], ended.reason, time.time())
            loan.wait(ended.reason)
        else:
            self._finish(loan, replace(ended, reason=f"{ended.reason} {ATTACH_HINT}"))
        self._wake()

    def _finish(self, loan: Loan, ended: Ended) -> None:
        del self.loans[loan.record.id]
        self._backoff.forget([loan.record.id])
        loan.finish(ended)

    def end(self, loan: Loan, cause: Cause, reason: str) -> None:
        if loan.record.id not in self.loans:
            return
        loan.end(cause, reason)
        if loan.holder is None:
            self._finish(loan, Ended(cause, reason))
            self._wake()

    def end_sweeps_of(self, uid: int, uuids: list[str], reason: str) -> None:
        """End the lease through which a user's own process sweeps these GPUs."""
        for loan in list(self.loans.values()):
            terms = loan.terms
            if loan.holder and (terms.kind, loan.borrower.uid, list(terms.gpus)) == (LeaseKind.SWEEP, uid, uuids):
                self.end(loan, Cause.REVOKED, reason)

    def look_around(self) -> None:
        """Attend to what sends no event: the time, and the policy."""
        for loan in self.loans.values():
            loan.follow_policy()
        if self.waiting():
            self._wake()

    def shut_down(self) -> None:
        self._closing = True
        for loan in list(self.loans.values()):
            self.end(loan, Cause.FAILED, "The daemon is stopping.")

    def account(self, lease_id: str, uid: int, account: Account) -> None:
        """Enter what the borrower has measured. The job may well outlive its lease, so this is possible afterwards."""
        entry = self.spool.entries.get(lease_id)
        if entry is None:
            raise NotFoundError(f"No lease {lease_id[:40]} is open to an account on this node.")
        if uid not in (0, entry.uid):
            raise DeniedError(f"{lease_id} belongs to {entry.record.owner}. Only they or root may account for it.")
        if entry.record.account.final:
            raise InputError(f"{lease_id} has had its last account.")
        entry.record.account = (LenderReadings.of(entry.record.account) or LenderReadings()).entered_in(account)
        self.spool.enter(entry, at_once=account.final)

    def records(self) -> list[LeaseRecord]:
        """All that the database may lack, with each running lease's power as its holder last read it."""
        records = {lease_id: entry.record for lease_id, entry in list(self.spool.entries.items())}
        for lease_id, loan in self.loans.items():
            account = loan.record.account
            power_w = account.power_w if loan.terms.kind == LeaseKind.AUTO else loan.power_w
            records[lease_id] = replace(loan.record, account=replace(account, power_w=power_w))
        return list(records.values())
