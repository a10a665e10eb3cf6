"""What `restore` does: undoes every journal. It needs no database, and is harmless to repeat."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from orchestrator.gpu import probe
from orchestrator.gpu.journal import journalled_uuids
from orchestrator.gpu.recovery import RestoreReport, RestoreState
from orchestrator.records import Json


@dataclass
class Restoration:
    clean: bool
    """Whether nothing is left for anyone to do."""
    gpus: list[RestoreReport]

    def to_json(self) -> Json:
        return {"clean": self.clean, "gpus": [report.to_json() for report in self.gpus]}


def _acceptable(report: RestoreReport, skip_busy: bool) -> bool:
    if report.state == RestoreState.BUSY:
        return skip_busy and not report.abandoned
    return report.clean or report.state == RestoreState.ABSENT


def restore_all(wait_s: float = 0.0, skip_busy: bool = False) -> Restoration:
    """A lock's holder gets `wait_s` to let go. With `skip_busy`, a GPU in a live holder's care is no failure."""
    deadline_s = time.monotonic() + wait_s

    def restore_one(uuid: str) -> RestoreReport:
        report = probe.restore(uuid)
        while report.state == RestoreState.BUSY and time.monotonic() < deadline_s:
            report = probe.restore(uuid)  # each try waits for the lock itself
        return report

    uuids = journalled_uuids()
    with ThreadPoolExecutor(max(1, len(uuids))) as pool:
        reports = list(pool.map(restore_one, uuids))
    return Restoration(all(_acceptable(report, skip_busy) for report in reports), reports)
