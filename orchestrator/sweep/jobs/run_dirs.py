"""A sweep's {run_dir} folders. They share a disk with everyone's results, so what they hold is bounded."""

import contextlib
import math
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.processes import Identity

FASTEST_WRITE_BYTES_PER_S = 4e9
SHORTEST_LOOK_PERIOD_S = 0.002
COUNT_PERIOD_S = 2.0
"""Free space shows most growth at once. Counting catches the growth that others hide by deleting files."""
COUNT_SLICE_S = 0.02
"""Counting a large tree goes on in slices, so that sampling does not stand still."""
SMALLEST_ENTRY_BYTES = 4096
BLAMELESS_BYTES = 1e6
"""Folders that hold less than this have not filled a disk, however full it is."""


def _sizes(folder: Path) -> Iterator[tuple[str, int]]:
    """For everything in the tree, the run folder that it is in and the space that it takes. No link is followed."""
    counted: set[int] = set()
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            for _, folders, files, fd in os.fwalk(folder / name):
                for entry in (*folders, *files):
                    try:
                        status = os.stat(entry, dir_fd=fd, follow_symlinks=False)
                    except OSError:  # deleted meanwhile
                        continue
                    is_another_name = status.st_ino in counted
                    if status.st_nlink > 1:
                        counted.add(status.st_ino)
                    yield name, max(SMALLEST_ENTRY_BYTES, 0 if is_another_name else status.st_blocks * 512)


class RunDirs:
    def __init__(self, folder: Path, limit_mb: float) -> None:
        self.folder = folder
        self._limit_bytes = limit_mb * 1e6
        self._in_use = False
        self._bytes: Counter[str] = Counter()
        self._bytes_when_accepted: Counter[str] = Counter()
        self._entries = 0
        self._counting: Iterator[None] | None = None
        self._count_due_s = 0.0
        self._free_when_counted = 0
        self.look_again_s = math.inf
        """The time within which the fastest writer could reach the limit."""

    def make(self, name: str, owner: Identity) -> Path:
        """A run's folder. Those above it stay ours, so its owner cannot put a link in its place."""
        if not self._in_use:
            for path in (self.folder.parent, self.folder):
                path.mkdir(exist_ok=True)
                path.chmod(0o711)
            self._in_use = True
            with contextlib.suppress(RecursionError):  # the first look reports it
                for _ in self._count():
                    pass
            self.accept()
            self.look_again_s = 0.0
        run_dir = self.folder / name
        if not run_dir.exists():
            run_dir.mkdir(mode=0o700)
            owner.give(run_dir)
        return run_dir

    def _free_bytes(self) -> int:
        disk = os.statvfs(self.folder)
        return disk.f_bavail * disk.f_frsize

    def _count(self) -> Iterator[None]:
        """Yields after each entry. A folder's size is raised at once, and lowered only when the count is complete."""
        free_bytes = self._free_bytes()
        found: Counter[str] = Counter()
        entries = 0
        for name, size in _sizes(self.folder):
            found[name] += size
            entries += 1
            self._bytes[name] = max(self._bytes[name], found[name])
            self._entries = max(self._entries, entries)
            yield
        self._bytes = found
        self._entries = entries
        self._free_when_counted = free_bytes
        self._count_due_s = time.monotonic() + COUNT_PERIOD_S

    def _count_a_slice(self) -> None:
        self._counting = self._counting or self._count()
        until_s = time.monotonic() + COUNT_SLICE_S
        for _ in self._counting:
            if time.monotonic() > until_s:
                return
        self._counting = None

    def _allowed_bytes(self, free_bytes: int) -> float:
        """Never more than half of the room that the disk has for them, so that some is always left."""
        return min(self._limit_bytes, max(BLAMELESS_BYTES, (self._bytes.total() + free_bytes) / 2))

    def excess(self, thorough: bool = False) -> str | None:
        """Why the folders hold too much, if they do. It costs one system call unless the disk has filled."""
        if not self._in_use:
            return None
        taken_since_bytes = max(0, self._free_when_counted - self._free_bytes())  # by anyone
        room_bytes = self._allowed_bytes(self._free_when_counted) - self._bytes.total() - taken_since_bytes
        self.look_again_s = max(SHORTEST_LOOK_PERIOD_S, room_bytes / FASTEST_WRITE_BYTES_PER_S)
        if thorough or self._counting or room_bytes < 0 or time.monotonic() > self._count_due_s:
            try:
                self._count_a_slice()
            except RecursionError:
                return "{run_dir} holds folders nested too deeply to be counted"
            return self._verdict()
        return None

    def _verdict(self) -> str | None:
        held_bytes, disk = self._bytes.total(), os.statvfs(self.folder)
        held = f"the sweep's {{run_dir}} folders hold {held_bytes / 1e6:,.0f} MB"
        if held_bytes > self._limit_bytes:
            return f"{held}, over the site's max_run_dir_mb of {self._limit_bytes / 1e6:,g}"
        if held_bytes > self._allowed_bytes(disk.f_bavail * disk.f_frsize):
            return f"{held}, over half of the room on their disk"
        if disk.f_files and held_bytes > BLAMELESS_BYTES and self._entries > disk.f_favail:
            return (
                f"the sweep's {{run_dir}} folders hold {self._entries:,} files, over half of what their disk can take"
            )
        return None

    def accept(self) -> None:
        """What the folders hold now is kept, whatever a later run does."""
        self._bytes_when_accepted = self._bytes.copy()

    def free(self, beat: Callable[[], None]) -> None:
        """Delete the folders that have grown since they were last accepted. Their writers must have ended."""
        self._counting = None
        with contextlib.suppress(RecursionError):
            for _ in self._count():
                beat()
        for name in os.listdir(self.folder):
            if name not in self._bytes_when_accepted or self._bytes[name] > self._bytes_when_accepted[name]:
                # Unlike shutil.rmtree, rm copes with any depth and keeps out of what is mounted there.
                argv = ["/bin/rm", "-rf", "--one-file-system", "--", str(self.folder / name)]
                with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as remover:
                    while remover.poll() is None:
                        beat()
                        time.sleep(0.01)
                del self._bytes[name]
        self._entries = 0
