"""Work that a job counts itself, with `measure()` or sweepctl.h."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from orchestrator.job.numbers import is_usable
from orchestrator.job.terminal import PIPE_BYTES
from orchestrator.meter import marks
from orchestrator.paths import MARKS_VARIABLE
from orchestrator.processes import Identity
from orchestrator.tuning.sources.source import PaceSource, listen, start_thread
from orchestrator.units import some_of

MOST_NAMES = 20


class Counts(PaceSource):
    """Without a name, a job's count is its work as long as it keeps only one that the goal does not use."""

    def __init__(self, name: str | None, metric_names: Collection[str] = ()) -> None:
        super().__init__()
        self._wanted = name
        self._metric_names = metric_names
        self._names: list[str] = []
        self._parser = marks.MarkParser()

    @property
    def _work_name(self) -> str | None:
        return self._wanted or (self._names[0] if len(self._names) == 1 else None)

    def hear(self, data: bytes, t_s: float, behind: bool = False) -> None:
        """A job waits for room in this pipe, so nothing is lost when we are `behind`."""
        for kind, amount, name in self._parser.marks_in(data):
            if kind == "metric" and is_usable(amount):
                self._take(name, amount, t_s)

    def _take(self, name: str, amount: float, t_s: float) -> None:
        if name in self._metric_names:
            self.tell(None, {name: amount})
        elif name not in self._names and len(self._names) < MOST_NAMES:
            self._names.append(name)
        if self._work_name is None:
            self.lose_count()
        elif name == self._work_name and amount >= 0:
            self.label = f"the job's count of {name}"
            self.count(amount, t_s)

    def notes(self) -> list[str]:
        counted = some_of(self._names) or "nothing"
        if self._wanted and not self.label:
            return [f"--work: the job never counted {self._wanted!r}. It counted {counted}."]
        if self._names and self._work_name is None:
            return [f"The job counts {counted}. Name the one that is its work with --work."]
        return []


class CountedWork(Counts):
    """Listens on the pipe that `environment` names to the job."""

    def __init__(self, name: str | None, metric_names: Collection[str], owner: Identity) -> None:
        super().__init__(name, metric_names)
        self._folder = Path(tempfile.mkdtemp(prefix="sweepctl-"))
        path = self._folder / "marks"
        os.mkfifo(path, 0o600)
        # Opened for writing too, so that the pipe does not report its end each time a writer closes it.
        fd = os.open(path, os.O_RDWR)
        with contextlib.suppress(OSError):  # over the user's quota of pipe memory, the usual size will do
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        owner.give(path)
        owner.give(self._folder)
        self.environment = {MARKS_VARIABLE: str(path)}
        start_thread("listen", lambda: listen({fd: self.hear}))

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
