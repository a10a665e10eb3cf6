"""What the node's watcher reads of each card, and the rows of the account that are made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

JOULES_PER_KWH = 3.6e6
IDLE_NOISE = 1.1
"""An idle card's mean draw may be this many times one reading of it."""
NO_JOB = "(no job)"
TUNED = "tuned"
"""The note of a job that is being tuned."""


class NodeJob(NamedTuple):
    """A job as the account names it. As made here, it is nobody's: the energy of a card with no job."""

    id: str = ""
    owner: str = ""
    name: str = ""
    """Its program, or the script that this interprets."""
    place: str = ""
    """Its Slurm job, pod, container or unit."""


class Split(StrEnum):
    """How a card's energy was divided among several jobs."""

    BY_UTILISATION = "by utilisation"
    EVENLY = "evenly"


class Share(NamedTuple):
    job: NodeJob
    fraction: float = 1.0
    note: str = ""
    """Why it is not being tuned, where the site tunes jobs."""
    lineage: frozenset[int] = frozenset()
    """The numbers of its processes on the card, and of their ancestors."""


class CardReading(NamedTuple):
    """One card since its reading before, at most a few seconds ago."""

    uuid: str
    ended_at: float
    time_s: float
    energy_j: float | None
    utilization_pct: float | None = None
    shares: Sequence[Share] = ()
    split: Split | None = None
    """None unless several jobs were there at once."""
    could_save_j: float = 0.0
    limit_w: float | None = None
    """The limit on power, if that was holding the clock down."""
    idle_w: float | None = None
    """The lower of its draws at the two ends, if it had no work at either."""

    @property
    def idle_j(self) -> float:
        """Work between the ends shows only as energy above the idle draw."""
        return min(self.energy_j or 0.0, IDLE_NOISE * (self.idle_w or 0.0) * self.time_s)


@dataclass
class Usage:
    """One job on one card within one day, or one card's part of what a tuning saved. See docs/database.md."""

    id: str
    host: str
    gpu_uuid: str
    job: str
    owner: str
    name: str
    place: str
    day: str
    began_at: float
    ended_at: float
    time_s: float = 0.0
    energy_j: float | None = None
    idle_j: float = 0.0
    shared_j: float = 0.0
    split: str | None = None
    could_save_j: float = 0.0
    tunings: int = 0
    saved_j: float | None = None
    saved_low_j: float | None = None
    saved_high_j: float | None = None
    note: str = ""


AMOUNTS = (
    *("time_s", "energy_j", "idle_j", "shared_j", "could_save_j"),
    *("tunings", "saved_j", "saved_low_j", "saved_high_j"),
)
"""The fields that add up."""
GROUPINGS = {
    "user": ("owner",),
    "job": ("job", "owner"),
    "name": ("name",),
    "host": ("host",),
    "gpu": ("gpu_uuid",),
    "day": ("day",),
}
"""What the account can be grouped by. A job's id can come from its own environment, so it goes with its owner."""
JOB_DETAILS = ("name", "place", "host", "split", "note", "day")


class Period(NamedTuple):
    since: float | None = None
    until: float | None = None

    def share_of(self, began_at: float, ended_at: float) -> float:
        """The part of a stretch of time that lies within."""
        first = began_at if self.since is None else max(began_at, self.since)
        last = ended_at if self.until is None else min(ended_at, self.until)
        return float(first <= last) if ended_at <= began_at else max(0.0, last - first) / (ended_at - began_at)
