"""Saving runs so that none is lost, even while the database is away."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Protocol

from orchestrator.errors import RejectedError, UnavailableError
from orchestrator.paths import Home, write_durably
from orchestrator.records import Run, Sample
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.measuring.result import Result, run_name
from orchestrator.sweep.messages import Beat, Stalled

RETRY_S = 1.0
MOST_KEPT_OUTPUT_BYTES = 2 << 30
"""For each sweep. Its output shares a disk with everyone's results."""
OUTPUT_NOT_KEPT = (
    "The job's output is no longer kept, so `extract` cannot read it again: it has reached the limit of 2 GiB, or half "
    "of the room on the disk. Measuring goes on. Print less, or lower workload.output_limit_mb."
)


class RunSink(Protocol):
    """Where a runner's runs go: a `Store`, or the daemon's. Each method raises UnavailableError while that is away."""

    def require_row(self, sweep_id: str) -> None: ...

    def runs(self, sweep_id: str) -> Iterator[Run]: ...

    def add_run(self, sweep_id: str, run: Run, rows: Iterable[Sample]) -> bool: ...


class Recorder:
    def __init__(self, store: RunSink, home: Home, sweep_id: str, channel: Channel) -> None:
        self._store, self._home, self._sweep_id, self._channel = store, home, sweep_id, channel
        self._unsaved = home.private("spool") / f"{sweep_id}.unsaved"
        self._kept_bytes: int | None = None

    def recover(self) -> None:
        """Save the run that an earlier runner had to leave on disk."""
        if not self._unsaved.exists():
            return
        try:
            kept = json.loads(self._unsaved.read_text())
            run, samples = Run(**kept["run"]), [Sample._make(row) for row in kept["samples"]]
            self._store.add_run(self._sweep_id, run, samples)
        except (ValueError, TypeError, LookupError, RejectedError):
            aside = self._unsaved.replace(self._unsaved.with_suffix(".damaged"))
            self._channel.caution(f"A run that waited for the database is damaged, and is measured again. See {aside}.")
        else:
            self._unsaved.unlink()

    def _keep_output(self, result: Result) -> None:
        path = self._home.output(self._sweep_id, run_name(result.run))
        with contextlib.suppress(OSError):  # only `extract` needs it, and says so if it is missing
            path.parent.mkdir(exist_ok=True)
            if self._kept_bytes is None:
                self._kept_bytes = sum(earlier.stat().st_size for earlier in path.parent.iterdir())
            text = json.dumps([asdict(output) for output in result.outputs])
            room_bytes = self._kept_bytes + shutil.disk_usage(path.parent).free
            if self._kept_bytes + len(text) > min(MOST_KEPT_OUTPUT_BYTES, room_bytes / 2):
                self._channel.caution(OUTPUT_NOT_KEPT)
            else:
                self._kept_bytes += path.write_text(text)

    def _leave_on_disk(self, result: Result) -> None:
        with contextlib.suppress(OSError):
            write_durably(self._unsaved, {"run": asdict(result.run), "samples": list(result.samples())})

    def _try(self, result: Result) -> str | None:
        self._channel.emit(Beat(extra_s=5 + (result.run.window_s or 0) / 100))
        try:
            self._store.add_run(self._sweep_id, result.run, result.samples())
        except UnavailableError as error:
            return str(error)
        return None

    def save(self, result: Result, rest: Callable[[], None]) -> None:
        """Return only once the run is committed. Meanwhile the GPU is put back and the run waits on disk."""
        if result.outputs:
            self._keep_output(result)
        try:
            if (problem := self._try(result)) is None:
                return
        except RejectedError:
            self._leave_on_disk(result)
            raise
        self._leave_on_disk(result)
        rest()
        self._channel.log(f"{problem}; waiting with the GPU restored")
        while problem:
            self._channel.emit(Stalled(problem))
            for _ in range(10):
                self._channel.check()
                time.sleep(RETRY_S / 10)
            problem = self._try(result)
        self._unsaved.unlink(missing_ok=True)
        self._channel.emit(Stalled(None))
