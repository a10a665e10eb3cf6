"""Putting back what a dead holder left. A GPU counts as restored only when its journal is gone."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Self

import psutil

from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.device import Gpu, GpuLostError
from orchestrator.gpu.journal import BusyError, Entry, Journal
from orchestrator.gpu.undoing import RESTORE_PATIENCE_S, RestoreError, recover
from orchestrator.processes import alive, end_marked
from orchestrator.records import Json

LOCK_PATIENCE_S = 1.0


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

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(data["uuid"], RestoreState(data["state"]), data["message"], data["holder_pid"], data["abandoned"])


def _open(uuid: str) -> Gpu | None:
    from orchestrator.gpu.nvidia.nvml import open_gpus

    try:
        return open_gpus([uuid], with_clocks=False)[0]
    except (InputError, GpuLostError):
        return None


def _put_back(journal: Journal, patience_s: float) -> RestoreReport:
    """Under the lock. The driver is called only if the journal speaks of settings."""
    entry = journal.read()
    if journal.left_by_root() or (entry is not None and entry.needs_gpu):
        gpu = _open(journal.uuid)
        if gpu is not None:
            if recover(gpu, journal, patience_s):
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


def restore_here(uuid: str, patience_s: float, dead_token: str | None = None) -> RestoreReport:
    """`probe.restore`, in this process and so without a time limit."""
    try:
        journal = Journal(uuid)
        try:
            journal.lock(LOCK_PATIENCE_S)
        except BusyError:
            return _report_on_locked(journal, dead_token)
        try:
            return _put_back(journal, patience_s)
        finally:
            journal.unlock()
    except SweepctlError as error:
        return RestoreReport(uuid, RestoreState.FAILED, str(error))


@contextlib.contextmanager
def exclusive(uuid: str, patience_s: float = LOCK_PATIENCE_S) -> Iterator[None]:
    """Have a GPU to oneself without changing it. What a dead holder left is put back first."""
    journal = Journal(uuid)
    journal.lock(patience_s)
    try:
        report = _put_back(journal, RESTORE_PATIENCE_S)
        if not report.clean:
            raise RestoreError(f"{uuid} is NOT restored: {report.message}")
        yield
    finally:
        journal.unlock()
