"""A SQLite database as a file: creating it, and getting it back when it is deleted under a running sweep."""

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

FileId = tuple[int, int]


def file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def is_empty(path: Path) -> bool:
    try:
        return path.stat().st_size == 0
    except FileNotFoundError:
        return False


def _put_in_place(path: Path, make: Callable[[], None]) -> bool:
    """Call `make` unless there is a database. A deleted one's log and index must not be taken for the new one's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(folder, fcntl.LOCK_EX)
        if path.exists():
            return False
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        make()
        return True
    finally:
        os.close(folder)


def create(path: Path) -> None:
    _put_in_place(path, lambda: path.touch(mode=0o600))


def use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Changing the journal mode ignores the busy timeout, and several processes may create one database at once."""
    for _ in range(100):
        with contextlib.suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA journal_mode=WAL").fetchall()
            return
        time.sleep(0.05)


class OpenFile:
    """Keeps a database open. A deleted file stays readable for as long as someone does."""

    def __init__(self, path: Path) -> None:
        self._path, self._id = path, file_id(path)
        self._connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, check_same_thread=False)
        self._connection.execute("SELECT count(*) FROM sqlite_master").fetchall()  # the first read opens the log

    @property
    def deleted(self) -> bool:
        return file_id(self._path) != self._id

    def bring_back(self) -> Path | None:
        """Write the content back to its path. If another database is there by now, return a copy to merge into it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        copy = self._path.with_name(f"{self._path.name}.rescued-{os.getpid()}")
        copy.unlink(missing_ok=True)
        copy.touch(mode=0o600)
        with contextlib.closing(sqlite3.connect(copy)) as target:
            self._connection.backup(target)
        return None if _put_in_place(self._path, lambda: os.rename(copy, self._path)) else copy

    def close(self) -> None:
        self._connection.close()
