"""The machine-wide lock and journal of one GPU."""

import contextlib
import fcntl
import json
import os
import re
import stat
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from orchestrator.errors import SweepctlError
from orchestrator.gpu.device import Knob
from orchestrator.paths import write_durably

ROOT_JOURNALS = Path("/run/sweepctl-custody")


class BusyError(SweepctlError):
    """Another process has custody of the GPU."""

    exit_status = 2


@dataclass
class Entry:
    """What must be undone: for each touched knob the value to write, or None for its reset call."""

    boot_id: str
    token: str
    undo: dict[Knob, list[int] | None] = field(default_factory=dict)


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


def journal_folder() -> Path:
    """This user's journals. A journal tells its reader what to set, so nobody else may be able to write one."""
    folder = _journal_folder(os.geteuid())
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o755)
        folder.chmod(0o755)  # whatever the umask
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise SweepctlError(f"{folder} can be written by another user, so it cannot hold journals. Remove it.")
    return folder


def journalled_uuids() -> list[str]:
    """The GPUs with a journal of ours or of root's."""
    folders = {journal_folder(), _journal_folder(0)}
    return sorted({path.stem for folder in folders for path in folder.glob("[!.]*.json")})


class Journal:
    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._name = re.sub(r"[^\w-]", "_", uuid)
        self.path = journal_folder() / f"{self._name}.json"
        self._lock_fd: int | None = None

    def lock(self, patience_s: float = 0.0) -> None:
        path = _lock_folder() / f"sweepctl-{self._name}.lock"
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(FileExistsError):
            made = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o644)
            os.fchmod(made, 0o644)
            os.close(made)
        fd = os.open(path, flags)
        deadline = time.monotonic() + patience_s
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock_fd = fd
                return
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    os.close(fd)
                    raise BusyError(
                        f"{self.uuid} is in use by another sweep; `sweepctl submit` queues behind it"
                    ) from None
                time.sleep(0.02)

    def unlock(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def read(self) -> Entry | None:
        return _read(self.path)

    def left_by_root(self) -> bool:
        """Whether root has changes on record that this user cannot undo."""
        entry = _read(_journal_folder(0) / self.path.name) if os.geteuid() else None
        return bool(entry and entry.undo and entry.boot_id == boot_id())

    def write(self, entry: Entry) -> None:
        write_durably(self.path, asdict(entry), 0o644)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def _read(path: Path) -> Entry | None:
    try:
        return Entry(**json.loads(path.read_text()))
    except (FileNotFoundError, PermissionError):
        return None
    except (ValueError, TypeError):
        raise SweepctlError(
            f"The journal {path} is damaged. Check the GPU's limit and clocks yourself, then delete the file."
        ) from None
