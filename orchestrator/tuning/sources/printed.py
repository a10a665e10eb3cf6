"""Work that a job prints, found by a pattern in its output or in a log file."""

import os
import stat
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from orchestrator.errors import InputError, RunFailure
from orchestrator.job.lines import LineSplitter, TimedLines
from orchestrator.job.progress import CountIncrease, ProgressCounter
from orchestrator.tuning.sources.source import MOST_BYTES, Hear, PaceSource, listen, start_thread

LOG_PERIOD_S = 0.05
"""How often a log is looked at, and so how well a line's time is known."""
LINE_COST_S = 2e-6
"""A line that is written at once, and into a pipe, costs its writer up to this much more than a buffered one."""


class PrintedWork(PaceSource):
    def __init__(self, pattern: str, place: str) -> None:
        super().__init__()
        self.label = f"the progress in {place}"
        self._pattern = pattern
        self._place = place
        self._counter = ProgressCounter(pattern)
        self._reached: CountIncrease | None = None
        self._failure: str | None = None
        self._fell_behind = False
        self._hearing = threading.Lock()

    def hearer(self) -> Hear:
        """One for each stream, since their lines must not be mixed."""
        splitter = LineSplitter()

        def hear(data: bytes, t_s: float, behind: bool = False) -> None:
            nonlocal splitter
            self.charge_printing(LINE_COST_S * data.count(b"\n"))
            with self._hearing:
                if not self._failure:
                    self._take_lines(splitter.feed(data, t_s))
                if behind:
                    splitter, self._fell_behind = LineSplitter(), True
                    self._counter.restart()
                    self.lose_count()

        return hear

    def _take_lines(self, lines: Sequence[TimedLines]) -> None:
        try:
            for heard in lines:
                self._counter.hear(heard)
                self._take_latest()
        except RunFailure as failure:
            self._failure = str(failure)
            self.lose_count()

    def _take_latest(self) -> None:
        before, reached = self._reached, self._counter.latest
        if reached is None or reached is before:
            return
        self._reached = reached
        continues = before is not None and before.stretch == reached.stretch
        if before and not continues:  # another bar has begun, and the work between the two is unknown
            self.lose_count()
        self.count(reached.done - before.done if before and continues else 0.0, reached.t_s)

    def notes(self) -> list[str]:
        if self._failure:
            return [f"Progress was no longer read: {self._failure}."]
        if self._fell_behind:
            return [f"At times {self._place} came too fast to be counted, and the count was not used."]
        if not self._counter.has_matched:
            return [f"--progress '{self._pattern}' matched nothing in {self._place}."]
        if self._reached is None:
            return [f"The count that --progress '{self._pattern}' matched never rose. It must be a running total."]
        return []


class LogFollower:
    """Reads what is added to a file from now on. The file may appear later, be cut short or be replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        try:
            self._open().seek(0, os.SEEK_END)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(
                f"--log: cannot read {path}: {error.strerror}. Name the file that the job writes."
            ) from None

    def _open(self) -> BinaryIO:
        # Reading a pipe or a terminal would take the text away from whoever it is meant for.
        if not stat.S_ISREG(self._path.stat().st_mode):
            raise OSError(0, "it is not a plain file")
        self.close()
        self._file = self._path.open("rb", buffering=0)
        return self._file

    def read(self) -> bytes:
        try:
            file = self._file or self._open()
            if data := file.read(MOST_BYTES):
                return data
            named = self._path.stat()
            if not os.path.samestat(named, os.fstat(file.fileno())) or named.st_size < file.tell():
                return self._open().read(MOST_BYTES)
        except OSError:  # it is not there yet, or is just being rotated
            pass
        return b""

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class FollowedWork(PrintedWork):
    """`pipe_fds` carry copies of the job's streams, and `files` are read as they grow."""

    def __init__(self, pattern: str, place: str, pipe_fds: Sequence[int] = (), files: Sequence[Path] = ()) -> None:
        super().__init__(pattern, place)
        hearers = {fd: self.hearer() for fd in pipe_fds}
        followers = {LogFollower(path): self.hearer() for path in files}
        if hearers:
            start_thread("listen", lambda: listen(hearers))
        if followers:
            start_thread("log", lambda: _follow(followers))


def _follow(followers: Mapping[LogFollower, Hear]) -> None:
    while True:
        time.sleep(LOG_PERIOD_S)
        for follower, hear in followers.items():
            data = follower.read()
            hear(data, time.monotonic(), len(data) == MOST_BYTES)
