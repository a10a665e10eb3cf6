"""The records of leases that are in force, or whose last account may yet come. The database gets a copy when it can.

The book says whose each lease is, since the database never authorises.
"""

import contextlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator import processes
from orchestrator.lease.records import Account, LeaseRecord
from orchestrator.paths import Home, write_durably
from orchestrator.records import ACTIVE, State
from orchestrator.scheduler.tickets import Tie

FOLDER = "leases"
WRITE_PERIOD_S = 30.0
"""An account that is not the last is written at most this often, once the lease is past its first minute."""
LATE_ACCOUNT_S = 30 * 86400.0
"""How long after a lease's end a borrower whose process cannot be seen may still give an account."""
LENDER_DIED = "The process that had lent it has stopped."
log = logging.getLogger("sweepctl")


@dataclass
class Page:
    record: LeaseRecord
    uid: int
    borrower: Tie | None
    lender: Tie
    copied: bool = False
    written_s: float = field(default=-WRITE_PERIOD_S, compare=False)

    @property
    def closed(self) -> bool:
        """Whether nothing more can be entered."""
        if self.record.ended_at is None:
            return False
        if self.record.account.final:
            return True
        if self.borrower is None:
            return time.time() - self.record.ended_at > LATE_ACCOUNT_S
        return not processes.is_running(*self.borrower)


class Book:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.pages: dict[str, Page] = {}

    def read_all(self) -> list[Page]:
        """Every page on disk, those of other lenders too. A lease whose lender has died has ended."""
        pages = []
        for path in (self._home.root / FOLDER).glob("l*.json"):
            try:
                data, written_at = json.loads(path.read_text()), path.stat().st_mtime
                borrower = Tie(*data["borrower"]) if data["borrower"] else None
                page = Page(LeaseRecord.from_json(data["record"]), data["uid"], borrower, Tie(*data["lender"]))
            except FileNotFoundError:
                continue
            except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
                log.error("%s is damaged, and its lease is left out: %s", path, error)
                continue
            if page.record.state in ACTIVE and not processes.is_running(*page.lender):
                page.record.state, page.record.reason, page.record.ended_at = State.FAILED, LENDER_DIED, written_at
            pages.append(page)
        return pages

    def find(self, lease_id: str) -> Page | None:
        """It may be that of an earlier lender, such as its borrower was while no daemon ran."""
        if lease_id not in self.pages:
            self.pages |= {page.record.id: page for page in self.read_all() if page.record.id == lease_id}
        return self.pages.get(lease_id)

    def adopt_orphans(self) -> None:
        for page in self.read_all():
            if not processes.is_running(*page.lender):
                self.pages.setdefault(page.record.id, page)

    def enter(self, page: Page, at_once: bool = True) -> None:
        """A full disk costs only the record's safety from a crash."""
        self.pages[page.record.id] = page
        age_s = time.time() - page.record.created_at  # a user looks soon after the start, and then seldom
        if not at_once and time.monotonic() - page.written_s < min(WRITE_PERIOD_S, age_s / 2):
            return
        page.copied, page.written_s = False, time.monotonic()
        data = {"record": page.record.to_json(), "uid": page.uid, "borrower": page.borrower, "lender": page.lender}
        try:
            write_durably(self._home.private(FOLDER) / f"{page.record.id}.json", data)
        except OSError as error:
            log.warning("%s: cannot write its record: %s", page.record.id, error.strerror)

    def discard(self, lease_id: str) -> None:
        with contextlib.suppress(OSError):
            (self._home.root / FOLDER / f"{lease_id}.json").unlink()
        self.pages.pop(lease_id, None)

    def copy_to(self, put: Callable[[LeaseRecord], None]) -> None:
        """Bring the database up to date, and drop the pages that it has for good. It may run on another thread."""
        for page in list(self.pages.values()):
            closed = page.closed
            if closed or not page.copied:
                page.copied = True
                try:
                    put(page.record)
                except (RecursionError, OverflowError) as error:  # one record must not hold up everyone else's
                    log.error("%s cannot be stored, and its figures are left out: %r", page.record.id, error)
                    page.copied, page.record.account = False, Account(final=page.record.account.final)
                    continue
                except BaseException:
                    page.copied = False
                    raise
            if closed:
                self.discard(page.record.id)
