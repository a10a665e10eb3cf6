"""Getting a lease, from the daemon or on local custody, and finding the records of past ones."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.app import allocation
from orchestrator.daemon.client import TIMEOUT_S, Client
from orchestrator.daemon.lease_client import DaemonLender
from orchestrator.errors import (
    DeniedError,
    InputError,
    LeaseEndedError,
    NotFoundError,
    SweepctlError,
    SweepctlWarning,
    UnavailableError,
)
from orchestrator.gpu import rights
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.journal import still_changed
from orchestrator.lease.borrowed import Lease, Lender
from orchestrator.lease.kept import KeptLease
from orchestrator.lease.records import LONGEST_NAME, LeaseKind, LeaseRecord, Terms
from orchestrator.lease.selection import Selection
from orchestrator.paths import Home
from orchestrator.records import State
from orchestrator.users import caller_name, caller_uid

SHORTEST_ID = 4
CANCEL_PATIENCE_S = 1.5
DAEMON_RETRY_S = 1.0
_INTERPRETER = re.compile(r"python[\d.]*|node|julia|Rscript|(ba|da)?sh|torchrun|env")
_SCRIPT = re.compile(r"[\w./+-]+")


def name_of(command: Sequence[str]) -> str:
    """The program, or the script or module that it interprets. No other argument, since any may be a secret."""
    name = os.path.basename(command[0])
    if _INTERPRETER.fullmatch(name) and "-c" not in command[1:4]:
        scripts = (word for word in command[1:] if _SCRIPT.fullmatch(word) and word[0] != "-" and not word.isdigit())
        names = map(os.path.basename, scripts)
        name = next((one for one in names if not _INTERPRETER.fullmatch(one)), name)
    return name.encode(errors="replace").decode()[:LONGEST_NAME] or "job"


def check_writable(option: str, path: Path | None) -> None:
    """Before the job starts, and not days later."""
    if path is None:
        return
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{option}: {path} cannot be written. Name a file in a folder of yours that exists.")


def chosen_gpus(wanted: Sequence[int | str] | None) -> list[GpuInfo]:
    """The wanted GPUs, or with None those that the caller can see."""
    return allocation.usable(backend_for().survey(), None if wanted is None else list(wanted))


def are_restored(gpus: Sequence[GpuInfo]) -> bool:
    """For a borrower that has lost touch with its lease. A holder needs a moment to notice that."""
    deadline_s = time.monotonic() + CANCEL_PATIENCE_S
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
                raise type(refusal)(numbered(str(refusal), asked_for)) from None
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
                raise DeniedError(f"{uuid} cannot be changed: {reason.partition('. ')[0]}.")
        home = Home.find()
        closed_to_us = any(os.path.exists(path) and not os.access(path, os.W_OK) for path in home.sockets())
        if client := Client.require(home) if self._knows_a_daemon or closed_to_us else Client.find(home):
            self._knows_a_daemon = True
            return DaemonLender(client, terms)
        for gpu in self._gpus:
            if gpu.refusal and gpu.uuid in terms.gpus:
                raise DeniedError(f"{gpu} cannot be changed: {gpu.refusal}.")
        from orchestrator.scheduler.local_lender import LocalLender

        return LocalLender(home, terms)


def kept_lease(terms: Terms, gpus: Sequence[GpuInfo], tell: Callable[[str], None]) -> KeptLease:
    """Nothing is asked for yet. `gpus` are all that it may come to want."""
    check_terms(terms.name, terms.duration_s)
    return KeptLease(terms, _Borrower(gpus, tell).open, tell)


def numbered(refusal: str, gpus: Sequence[GpuInfo]) -> str:
    """A lender knows GPUs by their UUIDs, and the user by their numbers. The refusal of one may not be that of all."""
    refused = next((gpu for gpu in gpus if refusal.startswith(gpu.uuid)), None)
    if refused is None:
        return refusal
    text = f"GPU {refused.index} ({refused.uuid}){refusal.removeprefix(refused.uuid)}"
    return (
        text if len(gpus) == 1 else f"{text} If the job does not need all {len(gpus)} GPUs, name its own with --gpus."
    )


def _from_daemon(client: Client, selection: Selection, timeout_s: float) -> list[LeaseRecord]:
    with contextlib.suppress(NotFoundError):  # no such lease, or a daemon of release 0.1
        if selection.id is not None:
            return [LeaseRecord.from_json(client.call("leases", selection.id, timeout_s=timeout_s))]
        query = {name: value for name, value in vars(selection).items() if value is not None}
        return [LeaseRecord.from_json(lease) for lease in client.call("leases", timeout_s=timeout_s, **query)]
    return []


def _on_own_pages(home: Home) -> list[LeaseRecord]:
    if not os.access(home.root / "leases", os.R_OK):
        return []
    from orchestrator.scheduler.lease_book import Book

    return [page.record for page in Book(home).read_all()]


def recorded_leases(selection: Selection, timeout_s: float = TIMEOUT_S) -> list[LeaseRecord]:
    """The daemon's, and those in the caller's own home. Newest first."""
    from orchestrator.results.sources import Local

    home = Home.find()
    client, local = Client.find(home), Local(home)
    pages = _on_own_pages(home)  # read first, since a page may move to the database at any moment
    stored = []
    if local.exists and (client is None or client.path != home.socket):
        from orchestrator.store.leases import read_leases

        stored = read_leases(local.store.database, selection)
    return selection.among([*stored, *pages, *(_from_daemon(client, selection, timeout_s) if client else ())])


def active_leases() -> list[LeaseRecord]:
    """Those on this node that are in force or waiting. No database is opened."""
    home = Home.find()
    leases = _on_own_pages(home)
    if client := Client.find(home):
        with contextlib.suppress(NotFoundError):
            leases += map(LeaseRecord.from_json, client.call("leases", active=1, timeout_s=5))
    return [lease for lease in Selection().among(leases) if lease.ended_at is None]


def own_in_force(name: str) -> list[LeaseRecord]:
    """The caller's jobs of this name, newest first. `exec --best` names one after its sweep."""
    try:
        named = [lease for lease in active_leases() if lease.name == name and lease.owner == caller_name()]
    except SweepctlError:  # a daemon that is too busy to say must not keep a sweep from being cancelled
        return []
    return [lease for lease in named if lease.kind != LeaseKind.SWEEP]


def find_recorded(reference: str, kind: LeaseKind | None = None) -> LeaseRecord | None:
    """By name the caller's own newest, or with none of their own, anyone's. Else by an id or its start."""
    for owner in (caller_name(), None):
        if named := recorded_leases(Selection(name=reference, kind=kind, owner=owner, limit=1)):
            return named[0]
    if len(reference) < SHORTEST_ID:
        return None
    found = recorded_leases(Selection(id=reference, kind=kind, limit=2))
    if len(found) > 1:
        what = "tuning" if kind == LeaseKind.TUNE else "lease"
        raise InputError(f"More than one {what}'s id starts with {reference!r}. Give more of it.")
    return found[0].without_details() if found else None


def find_lease(reference: str) -> LeaseRecord | None:
    """One of the caller's that is in force comes before any newer one."""
    in_force = own_in_force(reference)
    return in_force[0] if in_force else find_recorded(reference)


def _has_unfinished_sweep(name: str) -> bool:
    from orchestrator.results.sources import find_study

    with contextlib.suppress(NotFoundError), warnings.catch_warnings(action="ignore", category=SweepctlWarning):
        own = [status for status in find_study(name).statuses if status.owner == caller_name()]
        return any(status.state not in (State.DONE, State.CANCELLED) for status in own)
    return False


def job_to_cancel(name: str) -> LeaseRecord | None:
    """The caller's lease of this name that is in force, unless they have an unfinished sweep of that name too."""
    in_force = own_in_force(name)
    if not in_force or _has_unfinished_sweep(name):
        return None
    if len(in_force) > 1:
        ids = ", ".join(lease.id for lease in in_force)
        raise InputError(f"You have {len(in_force)} leases named {name!r}. Give the id of one: {ids}.")
    return in_force[0]


def check_is_no_lease(reference: str) -> None:
    """`status` lists leases beside sweeps, so say which this is, and not that there is no such thing."""
    from orchestrator.results.sources import find_study

    with contextlib.suppress(NotFoundError), warnings.catch_warnings(action="ignore", category=SweepctlWarning):
        find_study(reference)
        return
    if (lease := find_lease(reference)) is None:
        return
    if lease.kind == LeaseKind.TUNE:
        raise InputError(
            f"{lease.name} is a tuning. `sweepctl show {lease.id}` has its answer, `report` its charts, and "
            "`exec --best` applies it. This command takes only sweeps."
        )
    raise InputError(
        f"{lease.name} ({lease.id}) is a lease, not a sweep. Its job and output are its owner's own; "
        "`status`, `watch` and `cancel` take it."
    )


def cancel_lease(lease: LeaseRecord) -> LeaseRecord:
    """Put a lease's GPUs back from outside, and give its record then. Its job runs on."""
    client = Client.find(Home.find())
    if lease.ended_at is not None and (lease.account.final or lease.state == State.CANCELLED):
        return lease
    if client is None:
        raise InputError(f"No daemon is running to cancel {lease.id}. It ends with the sweepctl process that has it.")
    if lease.ended_at is not None:  # its borrower may be waiting to regain it
        with contextlib.suppress(LeaseEndedError, NotFoundError):
            client.call("leases", lease.id, "release", body={})
        return find_lease(lease.id) or lease
    client.call("leases", lease.id, "release", body={})
    deadline_s = time.monotonic() + CANCEL_PATIENCE_S
    while lease.ended_at is None and time.monotonic() < deadline_s:
        time.sleep(0.1)
        lease = find_lease(lease.id) or lease
    return lease


def record_lease(lease: LeaseRecord) -> None:
    """Store a record that no lender has kept, such as a simulated tuning's."""
    from orchestrator.results.sources import Local
    from orchestrator.store.leases import put_lease

    put_lease(Local(Home.find()).store.database, lease)
