"""The leases that one lender has granted or been asked for, and whose turn it is."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from orchestrator.errors import DeniedError, InputError, LeaseEndedError, NotFoundError, UnavailableError
from orchestrator.lease.events import Cause, Ended, Event
from orchestrator.lease.records import Account, LeaseKind, LeaseRecord, Lent, Terms
from orchestrator.records import State
from orchestrator.scheduler import lease_terms
from orchestrator.scheduler.backoff import Backoff
from orchestrator.scheduler.lease_terms import Borrower
from orchestrator.scheduler.tenancy import Lending, Tenancy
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


class Leases:
    def __init__(self, lending: Lending, wake: Callable[[], None]) -> None:
        self.book = lending.book
        self.tenancies: dict[str, Tenancy] = {}
        self._lending, self._wake = lending, wake
        self._backoff = Backoff()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False

    def ask(self, terms: Terms, borrower: Borrower, tell: Callable[[Event], None]) -> Tenancy:
        if self._closing:
            raise UnavailableError("The daemon is stopping. Try again once it is back.")
        lease_terms.check_borrower(terms, borrower, self._lending.site.config.policy)
        if sum(other.borrower.uid == borrower.uid for other in self.tenancies.values()) >= MOST_PER_USER:
            raise DeniedError(f"You hold or wait for {MOST_PER_USER} leases, which is the limit. Let one end first.")
        if terms.resumes is not None:
            self._check_resumable(terms.resumes, borrower.uid)
        tenancy = Tenancy(terms, borrower, self._lending, tell)
        self.tenancies[tenancy.record.id] = tenancy
        self._wake()
        return tenancy

    def _check_resumable(self, lease_id: str, uid: int) -> None:
        page = self.book.find(lease_id)
        if page is not None and page.record.ended_at is None and lease_id not in self.tenancies:
            del self.book.pages[lease_id]  # another lender still has it
            raise InputError(f"The lease {lease_id} has not ended yet.")
        if page is None or page.uid != uid or page.closed or page.record.state == State.CANCELLED:
            raise LeaseEndedError(f"You have no lease {lease_id} on this node that can go on.")
        if lease_id in self.tenancies:
            raise InputError(f"The lease {lease_id} has not ended yet.")

    def forbid_resuming(self, lease_id: str, uid: int) -> None:
        """Cancel a lease that has been lost, and that its borrower would otherwise regain."""
        page = self.book.pages.get(lease_id)
        if page and uid in (0, page.uid) and page.record.ended_at is not None and not page.closed:
            page.record.state, page.record.reason = State.CANCELLED, CANCELLED
            self.book.enter(page)

    def claims(self) -> dict[str, Claim]:
        return {
            uuid: Claim(tenancy.label, brief=bool(tenancy.ending) or not tenancy.granted)
            for tenancy in self.tenancies.values()
            if tenancy.holder
            for uuid in tenancy.terms.gpus
        }

    def waiting(self) -> list[Tenancy]:
        return [tenancy for tenancy in self.tenancies.values() if tenancy.holder is None]

    def _obstacle(self, tenancy: Tenancy, taken: Mapping[str, Claim]) -> Claim | None:
        for uuid in tenancy.terms.gpus:
            if uuid in self._lending.quarantine.reasons:
                return Claim(quarantine_text(uuid, self._lending.quarantine.reasons[uuid]), brief=True)
            if uuid in taken:
                return Claim(f"{uuid} is taken by {taken[uuid].label}.", taken[uuid].brief)
        return None

    def consider(self, tenancy: Tenancy, now: float, taken: dict[str, Claim]) -> None:
        """Start a waiting lease, refuse it, or say why it waits on."""
        obstacle = self._obstacle(tenancy, taken)
        if obstacle is None:
            if self._backoff.in_force([tenancy.record.id], now):
                return
            tenancy.begin()
            task = asyncio.create_task(self._attend(tenancy))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif tenancy.terms.wait:
            tenancy.wait(obstacle.label)
        elif not obstacle.brief or now - tenancy.record.created_at > BRIEF_WAIT_S:
            self._finish(tenancy, Ended(Cause.BUSY, f"{obstacle.label} {HINT}"))
            return
        for uuid in tenancy.terms.gpus:  # so that a lease on several GPUs gets its turn
            taken.setdefault(uuid, Claim(tenancy.label, brief=obstacle is None or obstacle.brief))

    async def _attend(self, tenancy: Tenancy) -> None:
        ended = await tenancy.attend()
        if tenancy.ending or ended.cause != Cause.BUSY:
            self._finish(tenancy, ended)
        elif tenancy.terms.wait:
            self._backoff.pause([tenancy.record.id], ended.reason, time.time())
            tenancy.wait(ended.reason)
        else:
            self._finish(tenancy, replace(ended, reason=f"{ended.reason} {ATTACH_HINT}"))
        self._wake()

    def _finish(self, tenancy: Tenancy, ended: Ended) -> None:
        del self.tenancies[tenancy.record.id]
        self._backoff.forget([tenancy.record.id])
        tenancy.finish(ended)

    def end(self, tenancy: Tenancy, cause: Cause, reason: str) -> None:
        if tenancy.record.id not in self.tenancies:
            return
        tenancy.end(cause, reason)
        if tenancy.holder is None:
            self._finish(tenancy, Ended(cause, reason))
            self._wake()

    def end_sweeps_of(self, uid: int, uuids: list[str], reason: str) -> None:
        """End the lease through which a user's own process sweeps these GPUs."""
        for tenancy in list(self.tenancies.values()):
            terms = tenancy.terms
            if tenancy.holder and (terms.kind, tenancy.borrower.uid, list(terms.gpus)) == (LeaseKind.SWEEP, uid, uuids):
                self.end(tenancy, Cause.REVOKED, reason)

    def look_around(self) -> None:
        """Attend to what sends no event: the time, and the policy."""
        for tenancy in self.tenancies.values():
            tenancy.follow_policy()
        if self.waiting():
            self._wake()

    def shut_down(self) -> None:
        self._closing = True
        for tenancy in list(self.tenancies.values()):
            self.end(tenancy, Cause.FAILED, "The daemon is stopping.")

    def account(self, lease_id: str, uid: int, account: Account) -> None:
        """Enter what the borrower has measured. The job may well outlive its lease, so this is possible afterwards."""
        page = self.book.pages.get(lease_id)
        if page is None:
            raise NotFoundError(f"No lease {lease_id[:40]} is open to an account on this node.")
        if uid not in (0, page.uid):
            raise DeniedError(f"{lease_id} belongs to {page.record.owner}. Only they or root may account for it.")
        if page.record.account.final:
            raise InputError(f"{lease_id} has had its last account.")
        page.record.account = (Lent.of(page.record.account) or Lent()).entered_in(account)
        self.book.enter(page, at_once=account.final)

    def records(self) -> list[LeaseRecord]:
        """All that the database may lack, with each running lease's power as its holder last read it."""
        records = {lease_id: page.record for lease_id, page in list(self.book.pages.items())}
        for lease_id, tenancy in self.tenancies.items():
            records[lease_id] = replace(
                tenancy.record, account=replace(tenancy.record.account, power_w=tenancy.power_w)
            )
        return list(records.values())
