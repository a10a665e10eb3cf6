"""What passes between a lender and the holder that it starts.

The lender sends a `HolderOrder`, and after it any number of settings. Hanging up means "give the GPUs back". The
holder answers with the rest, and with a lease's own `Notice` and `Ended`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.gpu.journal import Entry
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Value
from orchestrator.leases.events import Ended, Notice
from orchestrator.records import Sum

WATCHED_LOOK_S = 3.0


@dataclass(frozen=True)
class HolderOrder:
    gpus: list[str]
    home: str
    mechanism: str
    return_lock_mhz: list[int] | None
    uid: int
    """The borrower."""
    pid: int | None
    """The borrower's process, if it can be seen from here. The lease ends with it."""
    privileged: bool
    attach: list[int | str]
    ignore: list[str]
    duration_s: float | None
    """Counted from the first setting. The holder keeps it too, since its lender may be stopped."""
    job_pid: int | None = None
    """The process whose descendants are the job, if that is not the borrower's."""
    attended: bool = False
    """Whether a setting is safe only while the borrower watches it, as a tuner's is. It ends if that is stopped."""
    ranged: bool = True
    """Whether a clock is a ceiling. A sweep's is fixed."""
    is_watched: bool = False
    """Whether the node's watcher meters the GPUs and looks out for newcomers, so that the holder can mostly sleep."""


class Opened(NamedTuple):
    """The holder has no custody yet."""

    gpus: list[GpuInfo]


class Written(NamedTuple):
    writes: list[dict[str, Value]]
    """For each GPU."""


class Declined(NamedTuple):
    """A setting was refused, and the one before it is in force."""

    reason: str


class Journals(NamedTuple):
    """A copy of each GPU's journal, in case both the holder and the file are lost."""

    entries: list[Entry]


class Readings(NamedTuple):
    sums: list[Sum]
    """For each GPU, since the first setting."""


class HolderBeat(NamedTuple):
    """The holder is alive."""


Said = Opened | Written | Declined | Readings | HolderBeat | Notice | Ended
