"""Changing a GPU that nobody has in custody: undoing a dead holder's journal, and setting the holds that are wanted."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum, auto

import psutil

from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import standing
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu, GpuLostError
from orchestrator.gpu.journal import BusyError, Entry, Journal
from orchestrator.gpu.undoing import RESTORE_RETRY_S, RestoreError, recover
from orchestrator.processes import alive, end_marked
from orchestrator.records import Json

LOCK_TIMEOUT_S = 1.0


class RestoreState(StrEnum):
    CLEAN = auto()
    """Nothing had to be put back."""
    RESTORED = auto()
    BUSY = auto()
    """Changes are on record, and another process holds the lock."""
    ABSENT = auto()
    FAILED = auto()


@dataclass(frozen=True)
class RestoreReport:
    uuid: str
    state: RestoreState
    message: str
    holder_pid: int | None = None
    abandoned: bool = False
    """With BUSY: the changes are a dead process's, so the lock's holder will not put them back."""

    @property
    def clean(self) -> bool:
        return self.state in (RestoreState.CLEAN, RestoreState.RESTORED)

    def to_json(self) -> Json:
        return asdict(self)


def _open(uuid: str) -> Gpu | None:
    try:
        return backend_for().open([uuid], with_clocks=False)[0]
    except (InputError, GpuLostError):
        return None


def _put_back(journal: Journal, retry_s: float) -> RestoreReport:
    """Under the lock. The driver is called only if the journal speaks of settings."""
    entry = journal.read()
    if journal.left_by_root() or (entry is not None and entry.needs_gpu):
        gpu = _open(journal.uuid)
        if gpu is not None:
            if recover(gpu, journal, retry_s):
                return RestoreReport(journal.uuid, RestoreState.RESTORED, "settings put back")
            return RestoreReport(journal.uuid, RestoreState.CLEAN, "no setting was left changed")
        _end_job(entry)
        message = "not present; its journal is kept until it returns or the machine reboots"
        return RestoreReport(journal.uuid, RestoreState.ABSENT, message)
    _end_job(entry)
    journal.remove()
    return RestoreReport(journal.uuid, RestoreState.CLEAN, "no setting was left changed")


def _end_job(entry: Entry | None) -> None:
    if entry is not None and entry.token is not None:
        end_marked(entry.token)


def _has_died(pid: int | None) -> bool:
    try:
        return pid is not None and not alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def _report_on_locked(journal: Journal, dead_token: str | None) -> RestoreReport:
    uuid, holder = journal.uuid, journal.holder()
    who = str(holder or "a process that this user cannot see")
    pid = None if holder is None else holder.pid
    entry = journal.read_roots() if journal.left_by_root() else journal.read()
    if entry is None or not entry.needs_gpu:
        return RestoreReport(uuid, RestoreState.CLEAN, f"in use by {who}, and nothing is changed", pid)
    is_the_dead_ones = dead_token is not None and entry.token == dead_token
    if is_the_dead_ones or (entry.pid != pid and _has_died(entry.pid)):
        message = f"{uuid} is NOT restored: {who} holds its lock. Once that ends, run `sweepctl restore`"
        return RestoreReport(uuid, RestoreState.BUSY, message, pid, abandoned=True)
    if dead_token is not None:
        # A new holder writes its own journal only after it has undone the last one.
        return RestoreReport(uuid, RestoreState.CLEAN, f"put back, and now in use by {who}", pid)
    if not entry.has_changes:
        return RestoreReport(uuid, RestoreState.CLEAN, f"in use by {who}, and nothing is changed", pid)
    message = f"in use by a running sweep, {who}, which will restore it; pause or cancel that sweep to do so now"
    return RestoreReport(uuid, RestoreState.BUSY, message, pid)


def restore_here(uuid: str, retry_s: float, dead_token: str | None = None) -> RestoreReport:
    """`probe.restore`, in this process and so without a time limit."""
    try:
        journal = Journal(uuid)
        try:
            journal.lock(LOCK_TIMEOUT_S)
        except BusyError:
            return _report_on_locked(journal, dead_token)
        try:
            return _put_back(journal, retry_s)
        finally:
            journal.unlock()
    except SweepctlError as error:
        return RestoreReport(uuid, RestoreState.FAILED, str(error))


@contextlib.contextmanager
def exclusive(uuid: str, timeout_s: float = LOCK_TIMEOUT_S) -> Iterator[None]:
    """Have a GPU to oneself without changing it. What a dead holder left is put back first."""
    journal = Journal(uuid)
    journal.lock(timeout_s)
    try:
        report = _put_back(journal, RESTORE_RETRY_S)
        if not report.clean:
            raise RestoreError(f"{uuid} is NOT restored: {report.message}")
        yield
    finally:
        journal.unlock()


class KeepState(StrEnum):
    UNCHANGED = auto()
    CHANGED = auto()
    RENEWED = auto()
    """The card had lost the setting."""
    BUSY = auto()
    FAILED = auto()


@dataclass(frozen=True)
class KeepReport:
    uuid: str
    state: KeepState
    message: str = ""


def keep_here(gpu: Gpu, return_lock_mhz: Sequence[int] | None) -> KeepReport:
    """It looks before it takes the lock, so that a card that is as it should be is in nobody's way."""
    uuid = gpu.info.uuid
    try:
        before, wanted = standing.read(uuid), standing.wanted(uuid)
        is_due = wanted is not None and wanted.setting != before.setting
        if not is_due and not standing.reverted(gpu, before.in_force(gpu.info)):
            return KeepReport(uuid, KeepState.UNCHANGED)
        custody = Custody(gpu, Journal(uuid), None, return_lock_mhz=return_lock_mhz)
        custody.release()
    except BusyError as error:
        return KeepReport(uuid, KeepState.BUSY, str(error))
    except (SweepctlError, OSError) as error:
        return KeepReport(uuid, KeepState.FAILED, str(error))
    if custody.hold_failure:
        return KeepReport(uuid, KeepState.FAILED, custody.hold_failure)
    return KeepReport(
        uuid, KeepState.CHANGED if is_due else KeepState.RENEWED if custody.renewed else KeepState.UNCHANGED
    )
