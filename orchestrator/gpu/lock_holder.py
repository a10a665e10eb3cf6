"""Finding out which process holds a lock file."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil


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
