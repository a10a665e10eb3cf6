"""Getting a lease, from the daemon or on local custody, and asking the leases service for the records of others."""

import contextlib
import heapq
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from orchestrator.errors import (
    DeniedError,
    InputError,
    LeaseEndedError,
    NotFoundError,
    SweepctlError,
    UnavailableError,
)
from orchestrator.gpu import allocation, rights
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.journal import still_changed
from orchestrator.gpu.standing import with_lent_watts
from orchestrator.hardware import GpuInfo
from orchestrator.leases.borrower import KeptLease, Lease, Lender
from orchestrator.leases.daemon_lender import DaemonLender
from orchestrator.leases.packed import PAGE, unpack
from orchestrator.leases.records import LeaseKind, LeaseRecord, Selection, Terms
from orchestrator.paths import Home
from orchestrator.records import LONGEST_NAME, State
from orchestrator.transport import TIMEOUT_S, Client, Route, Transport, closed_socket, transports
from orchestrator.users import caller_name, caller_uid

ACTIVE_TIMEOUT_S = 5.0
CANCEL_TIMEOUT_S = 1.5
DAEMON_RETRY_S = 1.0


def check_writable(option: str, path: Path | None) -> None:
    """Before the job starts, and not days later."""
    if path is None:
        return
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{option}: {path} cannot be written. Name a file in a folder of yours that exists.")


def chosen_gpus(wanted: Sequence[int | str] | None) -> list[GpuInfo]:
    """The wanted GPUs, or with None those that the caller can see, as a setting is chosen for them."""
    present = list(map(with_lent_watts, backend_for().survey()))
    return allocation.usable(present, None if wanted is None else list(wanted))


def are_restored(gpus: Sequence[GpuInfo]) -> bool:
    """For a borrower that has lost touch with its lease. A holder needs a moment to notice that."""
    deadline_s = time.monotonic() + CANCEL_TIMEOUT_S
    while changed := still_changed(gpu.uuid for gpu in gpus):
        if time.monotonic() > deadline_s:
            break
        time.sleep(0.05)
    return not changed


def check_terms(name: str | None, duration_s: float | None) -> None:
    if name is not None and not 0 < len(name) <= LONGEST_NAME:
        raise InputError(f"--name: give 1 to {LONGEST_NAME} characters.")
    if duration_s is not None and duration_s <= 0:
        raise InputError("--for: give a time above 0, such as 8h.")


class _Borrower:
    """Asks the daemon, or where there has been none, lends to itself. A daemon that has gone is only restarting."""

    def __init__(self, gpus: Sequence[GpuInfo], tell: Callable[[str], None]) -> None:
        self._gpus, self._tell = gpus, tell
        self._knows_a_daemon = False

    def open(self, terms: Terms) -> Lease:
        """Wait for the grant, or raise the refusal. Under sudo the lease is that of the user who called it."""
        if terms.for_uid is None and caller_uid() != os.geteuid():
            terms = replace(terms, for_uid=caller_uid())
        told = False
        while True:
            try:
                return Lease(self._lender(terms), self._tell)
            except InputError as refusal:
                asked_for = [gpu for gpu in self._gpus if gpu.uuid in terms.gpus]
                raise numbered(refusal, asked_for) from None
            except UnavailableError as absence:
                if not (terms.wait and self._knows_a_daemon):
                    raise
                if not told:
                    told = True
                    self._tell(f"waiting: {absence}")
                time.sleep(DAEMON_RETRY_S)

    def _lender(self, terms: Terms) -> Lender:
        for uuid in terms.gpus:
            if reason := rights.forbidden(uuid):  # it holds although a daemon would do the setting
                raise DeniedError(f"{uuid} cannot be changed: {reason}.", gpu=uuid)
        home = Home.find()
        needs_daemon = self._knows_a_daemon or terms.kind == LeaseKind.AUTO or closed_socket(home)
        if client := Client.require(home) if needs_daemon else Client.find(home):
            self._knows_a_daemon = True
            return DaemonLender(client, terms)
        for gpu in self._gpus:
            if gpu.refusal and gpu.uuid in terms.gpus:
                raise DeniedError(f"{gpu} cannot be changed: {gpu.refusal}.")
        from orchestrator.leases.local_lender import LocalLender

        return LocalLender(home, terms)


def kept_lease(terms: Terms, gpus: Sequence[GpuInfo], tell: Callable[[str], None]) -> KeptLease:
    """Nothing is asked for yet. `gpus` are all that it may come to want."""
    check_terms(terms.name, terms.duration_s)
    if terms.kind != LeaseKind.AUTO and re.fullmatch(r"[0-9]{1,9}", job := os.environ.get("SLURM_JOB_ID", "")):
        terms = replace(terms, slurm_job=int(job))
    return KeptLease(terms, _Borrower(gpus, tell).open, tell)


def numbered(refusal: InputError, gpus: Sequence[GpuInfo]) -> InputError:
    """A lender knows GPUs by their UUIDs, and the user by their numbers. The other GPUs may still be free."""
    refused = next((gpu for gpu in gpus if gpu.uuid == refusal.gpu), None)
    if refused is None:
        return refusal
    text = str(refusal).replace(refused.uuid, f"GPU {refused.index} ({refused.uuid})", 1)
    hint = "" if len(gpus) == 1 else f" If the job does not need all {len(gpus)} GPUs, name its own with --gpus."
    return type(refusal)(text + hint)


def _services() -> list[Transport]:
    home = Home.find()

    def own_routes() -> list[Route]:
        from orchestrator.leases.service import LeasesService
        from orchestrator.leases.spool import LeaseSpool
        from orchestrator.store.archive import Archive

        return LeasesService(Archive(home), LeaseSpool(home)).routes()

    return transports(home, own_routes)


def _recorded_by(service: Transport, selection: Selection, timeout_s: float) -> Iterator[LeaseRecord]:
    query = {name: value for name, value in vars(selection).items() if value is not None}
    while page := unpack(service.call("lease-rows", timeout_s=timeout_s, **query)):
        yield from page
        if len(page) < PAGE:
            return
        query |= {"before_at": page[-1].created_at, "before_id": page[-1].id}


def each_recorded(selection: Selection, timeout_s: float = TIMEOUT_S) -> Iterator[LeaseRecord]:
    """The daemon's, and those in the caller's own home, newest first. Only a page of them is in memory at a time."""
    each, place = (
        [_recorded_by(service, selection, timeout_s) for service in _services()],
        attrgetter("created_at", "id"),
    )
    if len(each) > 1:  # both may have the same database
        each = [(next(same) for _, same in itertools.groupby(heapq.merge(*each, key=place, reverse=True), place))]
    return itertools.islice(each[0], selection.limit)


def recorded_leases(selection: Selection, timeout_s: float = TIMEOUT_S) -> list[LeaseRecord]:
    return list(each_recorded(selection, timeout_s))


def active_leases() -> list[LeaseRecord]:
    """Those on this node that are in force or waiting. No database is opened."""
    listed = (one for service in _services() for one in service.call("leases", active=1, timeout_s=ACTIVE_TIMEOUT_S))
    return Selection().among(map(LeaseRecord.from_json, listed))


def own_in_force(name: str) -> list[LeaseRecord]:
    """The caller's jobs of this name, newest first. `exec --best` names one after its sweep."""
    try:
        named = [lease for lease in active_leases() if lease.name == name and lease.owner == caller_name()]
    except SweepctlError:  # a daemon that is too busy to say must not keep a sweep from being cancelled
        return []
    return [lease for lease in named if lease.kind != LeaseKind.SWEEP]


def lease_now(lease: LeaseRecord) -> LeaseRecord:
    """Its latest record, with its account's details."""
    return next(iter(recorded_leases(Selection(id=lease.id))), lease)


def cancel_lease(lease: LeaseRecord) -> LeaseRecord:
    """Put a lease's GPUs back from outside, and give its record then. Its job runs on."""
    if lease.ended_at is not None and (lease.account.final or lease.state == State.CANCELLED):
        return lease
    if (lender := Client.find(Home.find())) is None:
        raise InputError(f"No daemon is running to cancel {lease.id}. It ends with the sweepctl process that has it.")
    # One that has ended is released all the same, since its borrower may be waiting to regain it.
    with contextlib.suppress(*(() if lease.ended_at is None else (LeaseEndedError, NotFoundError))):
        lender.call("leases", lease.id, "release", body={})
    deadline_s = time.monotonic() + CANCEL_TIMEOUT_S
    while (lease := lease_now(lease)).ended_at is None and time.monotonic() < deadline_s:
        time.sleep(0.1)
    return lease.without_details()


def delete_tuning(lease: LeaseRecord, confirm: Callable[[], bool]) -> bool:
    """False if `confirm` does not agree."""
    from orchestrator.leases.service import check_tuning_deletable

    check_tuning_deletable(lease, os.geteuid())
    if not confirm():
        return False
    for service in _services():
        if service.call("lease-rows", id=lease.id):
            service.call("leases", lease.id, "delete", body={})
    return True


def record_lease(lease: LeaseRecord) -> None:
    """Store a record that no lender has kept, such as a simulated tuning's."""
    from orchestrator.leases.store import put_lease
    from orchestrator.store.archive import own_store

    put_lease(own_store().database, lease)
