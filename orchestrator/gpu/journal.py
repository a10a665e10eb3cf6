"""The machine-wide lock and journal of one GPU."""

import contextlib
import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from orchestrator.errors import SweepctlError
from orchestrator.gpu.device import Writes
from orchestrator.gpu.writes import Undo
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value, control_named
from orchestrator.paths import write_durably
from orchestrator.records import Json

T = TypeVar("T")
ROOT_JOURNALS = Path("/run/sweepctl-custody")
_LOCK_RETRY_S = 0.02


class Holder(NamedTuple):
    pid: int
    name: str | None
    user: str | None

    def __str__(self) -> str:
        # The name only: a command line may hold secrets.
        return f"process {self.pid}" if self.name is None else f"process {self.pid} ({self.name}, of {self.user})"


def _from_kernel_table(path: Path) -> int | None:
    """Lines of /proc/locks read like `1: FLOCK ADVISORY WRITE 4242 00:1a:77 0 EOF`."""
    status = path.stat()
    file_id = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    for words in map(str.split, Path("/proc/locks").read_text().splitlines()):
        if words[1:2] == ["FLOCK"] and words[5:6] == [file_id] and int(words[4]) > 0:
            return int(words[4])
    return None


def _from_open_files(path: Path) -> int | None:
    """The oldest process that has the file open: those that wait for the lock have it open too."""
    target, openers = str(path.resolve()), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if any(os.readlink(fd) == target for fd in Path(f"/proc/{process.pid}/fd").iterdir()):
                openers.append((process.create_time(), process.pid))
    return min(openers)[1] if openers else None


def holder_of(path: Path) -> Holder | None:
    pid = None
    with contextlib.suppress(OSError):
        pid = _from_kernel_table(path)
    if pid is None:  # sandboxes lack the table, and some file systems are listed under another device
        pid = _from_open_files(path)
    if pid is None:
        return None
    try:
        process = psutil.Process(pid)
        return Holder(pid, process.name().encode(errors="replace").decode(), process.username())
    except psutil.Error:
        return Holder(pid, None, None)


class BusyError(SweepctlError):
    """Another process has custody of the GPU."""

    exit_status = 2


class DamagedJournalError(SweepctlError):
    """A journal cannot be understood, so nobody knows what was changed."""


@dataclass
class Entry:
    """What must be done if the holder dies."""

    boot_id: str
    token: str | None
    """Marks the processes that end with the holder. None if it has none."""
    undo: Undo = field(default_factory=dict)
    """The way back to the card beneath all layers. A hold that stands comes before it."""
    found: Writes = field(default_factory=dict)
    """Every control that can be read, as it was beneath any hold. It is recorded with the holder's first change."""
    pid: int | None = None
    """The holder."""
    outside: Writes = field(default_factory=dict)
    """What someone else has set, as in `layers.AsFound`."""
    limits_mw: list[int] = field(default_factory=list)
    """The limits at which the holder may have left the card. Any other is someone else's."""
    ranged: bool = False
    """Whether the holder's locks are all ceilings, so that a fixed one is someone else's."""

    @property
    def current(self) -> bool:
        """A reboot clears every setting, and whatever is set after it belongs to someone else."""
        return self.boot_id == boot_id()

    @property
    def has_changes(self) -> bool:
        return self.current and bool(self.undo)

    @property
    def needs_gpu(self) -> bool:
        """Whether the GPU must be looked at before the journal may go."""
        return self.current and bool(self.undo or self.found)


def is_token(text: object) -> bool:
    """Processes are ended if their mark starts with the token, so a short one would take other people's too."""
    return isinstance(text, str) and re.fullmatch(r"[\w.-]{8,200}", text, re.ASCII) is not None


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _lock_folder() -> Path:
    if chosen := os.environ.get("SWEEPCTL_CUSTODY_DIR"):
        Path(chosen).mkdir(parents=True, exist_ok=True)
        return Path(chosen)
    # Every user must reach the same file, so the choice depends on the folder's mode and not on who asks.
    shared = Path("/run/lock")
    return shared if shared.is_dir() and shared.stat().st_mode & stat.S_IWOTH else Path("/var/tmp")


def _journal_folder(uid: int) -> Path:
    if uid == 0 and not os.environ.get("SWEEPCTL_CUSTODY_DIR"):
        return ROOT_JOURNALS
    return _lock_folder() / f"sweepctl-journals-{uid}"


def _only_writable_by(folder: Path, uid: int) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == uid and not status.st_mode & 0o022


def journal_folder() -> Path:
    """This user's journals. A journal tells its reader what to set, so nobody else may be able to write one."""
    folder = _journal_folder(os.geteuid())
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o755)
        folder.chmod(0o755)  # whatever the umask
    if not _only_writable_by(folder, os.geteuid()):
        raise SweepctlError(f"{folder} can be written by another user, so it cannot hold journals. Remove it.")
    return folder


def trusted_folders() -> list[Path]:
    """Root's folder of journals and then ours, where they are there and nobody else can write them."""
    folders = []
    for uid in sorted({0, os.geteuid()}):
        with contextlib.suppress(OSError):
            if _only_writable_by(_journal_folder(uid), uid):
                folders.append(_journal_folder(uid))
    return folders


def journalled_uuids() -> list[str]:
    """The GPUs with a journal of ours or of root's."""
    folders = {journal_folder(), _journal_folder(0)}
    return sorted({path.stem for folder in folders for path in folder.glob("[!.]*.json")})


def still_changed(uuids: Iterable[str]) -> list[str]:
    """Those of these GPUs that have a journal. A user who can keep none can have changed none."""
    try:
        return sorted(set(uuids) & set(journalled_uuids()))
    except (SweepctlError, OSError):
        return []


def file_stem(uuid: str) -> str:
    return re.sub(r"[^\w-]", "_", uuid)


def entries_of(uuid: str) -> list[Entry]:
    """Root's journal of this boot and then ours, as far as they can be read."""
    entries = []
    for folder in trusted_folders():
        with contextlib.suppress(OSError, DamagedJournalError):
            entries.append(_read(folder / f"{file_stem(uuid)}.json"))
    return [entry for entry in entries if entry is not None and entry.current]


def readable_values(gpu: GpuInfo, undo: Undo) -> Writes:
    """What the controls that can be read back will show after this."""
    values = {name: control_named(name).default(gpu) if value is None else value for name, value in undo.items()}
    return {name: value for name, value in values.items() if control_named(name).readable and value is not None}


def own_values(gpu: GpuInfo) -> Writes:
    """What the controls that a holder has changed are beneath every layer. It never fails."""
    values: Writes = {}
    for entry in entries_of(gpu.uuid):
        values |= readable_values(gpu, entry.undo)
        values |= entry.found | {name: one for name, one in entry.outside.items() if name in entry.found}
    return values


def without_temporary_changes(gpu: GpuInfo, own: Writes) -> GpuInfo:
    for name, value in own.items():
        control = control_named(name)
        if control.found(gpu) not in (value, None):
            gpu = replace(control.as_found(gpu, value), temporarily_changed=True)
    return gpu


class Journal:
    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self.path = journal_folder() / f"{file_stem(uuid)}.json"
        self._lock_path = _lock_folder() / f"sweepctl-{file_stem(uuid)}.lock"
        self._lock_fd: int | None = None

    def lock(self, timeout_s: float = 0.0) -> None:
        """Take the bare lock. `recovery.exclusive` and `Custody` also put back what a dead holder left."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(FileExistsError):
            made = os.open(self._lock_path, flags | os.O_CREAT | os.O_EXCL, 0o644)
            os.fchmod(made, 0o644)
            os.close(made)
        fd = os.open(self._lock_path, flags)
        deadline_s = time.monotonic() + timeout_s
        while not _try_lock(fd):
            if time.monotonic() >= deadline_s:
                os.close(fd)
                holder = self.holder() or "a process that this user cannot see"
                raise BusyError(
                    f"{self.uuid} is in use by another sweep or command, {holder}",
                    "`sweepctl submit` queues behind it",
                    self.uuid,
                )
            time.sleep(_LOCK_RETRY_S)
        self._lock_fd = fd

    def unlock(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def is_locked(self) -> bool:
        """It takes the lock for an instant, which is far less than anyone waits for it."""
        try:
            fd = os.open(self._lock_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return False
        try:
            return not _try_lock(fd)
        finally:
            os.close(fd)

    def holder(self) -> Holder | None:
        return holder_of(self._lock_path)

    def read(self) -> Entry | None:
        return _read(self.path)

    def read_roots(self) -> Entry | None:
        """Root's journal of this GPU, for a user who is not root."""
        return None if os.geteuid() == 0 else _read(_journal_folder(0) / self.path.name)

    def left_by_root(self) -> bool:
        """Whether root has changes on record that this user cannot undo."""
        entry = self.read_roots()
        return entry is not None and entry.has_changes

    def renew(self, entry: Entry) -> None:
        """Write it again if it has been deleted or damaged."""
        with contextlib.suppress(DamagedJournalError):
            if self.read() is not None:
                return
        journal_folder()  # which may have gone with it
        self.write(entry)

    def replace_if_lost(self, copy: Entry) -> None:
        """For whoever has a dead holder's last copy. If the GPU was put back meanwhile, doing so again is harmless."""
        if copy.has_changes:
            self.lock()
            try:
                self.renew(copy)
            finally:
                self.unlock()

    def write(self, entry: Entry) -> None:
        write_durably(self.path, asdict(entry), 0o644)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def checked_value(name: str, numbers: object) -> Value:
    control = control_named(name)
    if not isinstance(numbers, list) or len(numbers) != control.arguments or any(type(n) is not int for n in numbers):
        raise ValueError(f"{numbers!r} is no value for the {control.label}")
    return tuple(numbers)


def checked_writes(values: Json) -> Writes:
    return {name: checked_value(name, value) for name, value in values.items()}


def checked_way_back(name: str, numbers: object) -> Value | None:
    if numbers is None and control_named(name).has_reset:
        return None
    return checked_value(name, numbers)


def entry_in(data: Json) -> Entry:
    if not isinstance(data["boot_id"], str) or not data["boot_id"]:
        raise ValueError("it names no boot")
    undo = {name: checked_way_back(name, value) for name, value in data["undo"].items()}
    found, outside = checked_writes(data.get("found", {})), checked_writes(data.get("outside", {}))
    # A bad token ends no process, and is no reason to leave the settings as they are.
    token = data["token"] if is_token(data.get("token")) else None
    pid = data["pid"] if type(data.get("pid")) is int and data["pid"] > 0 else None
    limits_mw = [int(limit_mw) for limit_mw in data.get("limits_mw", ())]
    return Entry(data["boot_id"], token, undo, found, pid, outside, limits_mw, data.get("ranged") is True)


def _read(path: Path) -> Entry | None:
    return read_record(path, lambda text: entry_in(json.loads(text)))


def read_record(path: Path, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(path.read_text())
    except (FileNotFoundError, PermissionError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, IsADirectoryError):
        raise DamagedJournalError(
            f"The journal {path} is damaged or cut short, so the GPU may still be changed. "
            "Check its power limit and clocks yourself, then delete the file."
        ) from None
