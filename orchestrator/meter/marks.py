"""Region marks, which a measured program writes as lines to the pipe named by SWEEPCTL_MARKS.

    begin SECONDS NAME      end SECONDS NAME      metric VALUE NAME

SECONDS is CLOCK_MONOTONIC. `measure()` and sweepctl.h both write these.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator.meter.meter import Meter
from orchestrator.meter.sensor import Window
from orchestrator.paths import MARKS_VARIABLE

MOST_REGIONS = 100_000
MOST_NAMES = 1000
LONGEST_NAME = 200
_LONGEST_LINE = 4096
_OLDEST_MARK_S = 60.0
_NEWEST_MARK_S = 0.01
"""A mark from further in the past or the future than these was stamped by another clock."""
_ONE_STRETCH_S = 0.001
"""Regions closer than this are one stretch of work to any sensor."""


def send(kind: str, value: float, name: str) -> None:
    if path := os.environ.get(MARKS_VARIABLE):
        # With no reader the pipe cannot be opened, and the program simply runs unobserved.
        with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as pipe:
            os.set_blocking(pipe.fileno(), True)
            pipe.write(f"{kind} {value!r} {' '.join(name.split())[:LONGEST_NAME]}\n".encode(errors="replace"))


class Mark(NamedTuple):
    kind: str
    value: float
    name: str


class MarkParser:
    """Takes a pipe's bytes as they come."""

    def __init__(self) -> None:
        self._partial = b""

    def marks_in(self, data: bytes) -> Iterator[Mark]:
        """A metric that is NaN or infinite is kept, so that a run can be flagged for it."""
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-_LONGEST_LINE:]
        for line in lines:
            kind, _, rest = line.decode(errors="replace").partition(" ")
            text, _, name = rest.partition(" ")
            with contextlib.suppress(ValueError):
                yield Mark(kind, float(text), name[:LONGEST_NAME])


def merge(windows: list[Window], gap_s: float = 0.0) -> list[Window]:
    """The union of windows: nested regions, or the ranks of one job, count once."""
    merged: list[Window] = []
    for start_s, end_s in sorted(windows):
        if merged and start_s <= merged[-1][1] + gap_s:
            merged[-1] = (merged[-1][0], max(end_s, merged[-1][1]))
        else:
            merged.append((start_s, end_s))
    return merged


class MarkReader:
    def __init__(self, path: Path, meter: Meter) -> None:
        os.mkfifo(path, 0o600)
        self.path = path
        self._meter = meter
        # Opened for writing too, so that the pipe does not report its end each time a writer closes it.
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        meter.readers[self._fd] = self.read
        self.reset()

    def reset(self) -> None:
        self._parser = MarkParser()
        self._open: dict[str, list[float]] = defaultdict(list)
        self.regions: list[tuple[str, float, float]] = []
        self.metrics: dict[str, float] = {}
        self.ready_s = 0.0
        self.overflowed = False

    @property
    def inside(self) -> bool:
        return any(self._open.values())

    def read(self) -> None:
        try:
            data = os.read(self._fd, 1 << 20)
        except BlockingIOError:
            return
        for mark in self._parser.marks_in(data):
            self._take(*mark)
        self._meter.mark()

    def _take(self, kind: str, value: float, name: str) -> None:
        if len(self.regions) >= MOST_REGIONS or len(self._open) + len(self.metrics) > MOST_NAMES:
            self.overflowed = True
        elif kind == "metric":
            self.metrics[name] = self.metrics.get(name, 0.0) + value
        elif not -_OLDEST_MARK_S < value - self._meter.clock.now() < _NEWEST_MARK_S:
            return
        elif kind == "begin":
            self._open[name].append(value)
        elif kind == "end" and self._open[name] and (start_s := self._open[name].pop()) < value:
            self.regions.append((name, start_s, value))
            self.ready_s = self._meter.close_after(value)

    def windows(self, name: str | None = None) -> list[Window]:
        named = [(start_s, end_s) for label, start_s, end_s in self.regions if name in (None, label)]
        return merge(named, _ONE_STRETCH_S)

    def close(self) -> None:
        del self._meter.readers[self._fd]
        os.close(self._fd)
        self.path.unlink(missing_ok=True)
