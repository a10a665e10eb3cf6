"""The records of leases that are in force, or whose last account may yet come. The database gets a copy when it can.

The spool says whose each lease is, since the database never authorises.
"""

import contextlib
import fcntl
import json
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from orchestrator.leases.records import Account, LeaseRecord
from orchestrator.paths import Home, write_durably
from orchestrator.processes import ProcessId
from orchestrator.records import ACTIVE, State

FOLDER = "leases"
WRITE_PERIOD_S = 30.0
"""An account that is not the last is written at most this often, once the lease is past its first minute."""
LATE_ACCOUNT_S = 30 * 86400.0
"""How long after a lease's end a borrower whose process cannot be seen may still give an account."""
LENDER_DIED = "The process that had lent it has stopped."
log = logging.getLogger("sweepctl")


@dataclass
class SpooledLease:
    record: LeaseRecord
    uid: int
    borrower: ProcessId | None
    lender: ProcessId
    copied: bool = False
    from_file: bool = False
    """Another process wrote it, and may copy it too."""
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
        return not self.borrower.is_running()


class LeaseSpool:
    def __init__(self, home: Home) -> None:
        self._home = home
        self.entries: dict[str, SpooledLease] = {}
        self.problem: str | None = None
        """Why the database lacks some of them."""

    def read_others(self) -> list[SpooledLease]:
        """The entries on disk that this process does not keep. A lease whose lender has died has ended."""
        entries = []
        for path in (self._home.root / FOLDER).glob("l*.json"):
            if path.stem in self.entries:
                continue
            try:
                data, written_at = json.loads(path.read_text()), path.stat().st_mtime
                borrower = ProcessId(*data["borrower"]) if data["borrower"] else None
                entry = SpooledLease(
                    LeaseRecord.from_json(data["record"]), data["uid"], borrower, ProcessId(*data["lender"])
                )
            except FileNotFoundError:
                continue
            except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
                log.error("%s is damaged, and its lease is left out: %s", path, error)
                continue
            if entry.record.state in ACTIVE and not entry.lender.is_running():
                entry.record.state, entry.record.reason, entry.record.ended_at = State.FAILED, LENDER_DIED, written_at
            entry.from_file = True
            entries.append(entry)
        return entries

    def find(self, lease_id: str) -> SpooledLease | None:
        """It may be that of an earlier lender, such as its borrower was while no daemon ran."""
        if lease_id not in self.entries:
            self.entries |= {entry.record.id: entry for entry in self.read_others() if entry.record.id == lease_id}
        return self.entries.get(lease_id)

    def adopt_orphans(self) -> None:
        for entry in self.read_others():
            if not entry.lender.is_running():
                self.entries.setdefault(entry.record.id, entry)

    def enter(self, entry: SpooledLease, at_once: bool = True) -> None:
        """A full disk costs only the record's safety from a crash."""
        self.entries[entry.record.id] = entry
        age_s = time.time() - entry.record.created_at  # a user looks soon after the start, and then seldom
        if not at_once and time.monotonic() - entry.written_s < min(WRITE_PERIOD_S, age_s / 2):
            return
        entry.copied, entry.from_file, entry.written_s = False, False, time.monotonic()
        data = {"record": entry.record.to_json(), "uid": entry.uid, "borrower": entry.borrower, "lender": entry.lender}
        try:
            write_durably(self._home.private(FOLDER) / f"{entry.record.id}.json", data)
        except OSError as error:
            log.warning("%s: cannot write its record: %s", entry.record.id, error.strerror)

    def discard(self, lease_id: str) -> None:
        with contextlib.suppress(OSError):
            (self._home.root / FOLDER / f"{lease_id}.json").unlink()
        self.entries.pop(lease_id, None)

    def copy_to(self, put: Callable[[LeaseRecord], None]) -> None:
        """Bring the database up to date, and drop the entries that it has for good. It may run on another thread."""
        folder = os.open(self._home.private(FOLDER), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # or one process could store a record that another has since deleted
            self._copy_to(put)
        finally:
            os.close(folder)

    def _copy_to(self, put: Callable[[LeaseRecord], None]) -> None:
        for entry in list(self.entries.values()):
            if entry.from_file and not (self._home.root / FOLDER / f"{entry.record.id}.json").exists():
                del self.entries[entry.record.id]
                continue
            closed = entry.closed
            if closed or not entry.copied:
                entry.copied = True
                try:
                    put(entry.record)
                except (RecursionError, OverflowError) as error:  # one record must not hold up everyone else's
                    log.error("%s cannot be stored, and its figures are left out: %r", entry.record.id, error)
                    entry.copied, entry.record.account = False, Account(final=entry.record.account.final)
                    continue
                except BaseException:
                    entry.copied = False
                    raise
            if closed:
                self.discard(entry.record.id)
