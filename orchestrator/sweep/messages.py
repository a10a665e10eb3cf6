"""What passes between a supervisor and its runner: an order one way, and events the other."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from orchestrator.documents import StoredSpec, StoredWorkload
from orchestrator.hardware import GpuInfo
from orchestrator.processes import Identity
from orchestrator.records import Json
from orchestrator.spec.policy import Config

LONGEST_TEXT = 8000
"""An event's texts are cut to this length, since parameters and a job's output find their way into them."""


@dataclass
class RunnerOrder:
    sweep_id: str
    spec: StoredSpec
    gpus: list[GpuInfo]
    seed: int
    identity: Identity
    home: str
    store_at: str
    """The URL of the database, or for a runner without root the daemon's socket."""
    config: Config
    simulate: str | None
    token: str
    wait_when_busy: bool
    forgiven_before: float
    deadline: float | None
    """The wall-clock time at which the runner stops and puts the GPU back."""
    supervisor_pid: int
    through_daemon: bool = False
    """Whether the submitter borrows the daemon's rights, and so is bound by all of site policy."""
    extension: Json = field(default_factory=dict)
    """Which sitting of an extended sweep this is, as `search.history.Sitting` writes it."""


class RunnerOutcome(StrEnum):
    """How a runner ended."""

    DONE = auto()
    STOPPED = auto()
    """It was told to stop."""
    CLOSED = auto()
    """Its deadline came."""
    BUSY = auto()
    """Someone else uses the GPU, or it is too hot."""
    LOCKED = auto()
    """Another process has custody of the GPU."""
    UNAVAILABLE = auto()
    """The database, the disk or the installation is away, and may come back."""
    REFUSED = auto()
    FAILED = auto()
    UNRESTORED = auto()
    KILLED = auto()
    CRASHED = auto()


@dataclass
class Beat:
    """The runner is alive."""

    power_w: float | None = None
    extra_s: float = 0.0
    """How much longer than usual its next silence may be."""
    in_driver: bool = False
    """That time is the driver's, so nothing is lost if it is cut short."""


@dataclass
class RunProgress:
    runs_done: int
    point: str | None = None
    """The point that is measured next."""
    took_s: float | None = None
    """How long the run took that has just been stored."""


@dataclass
class WaitingForJob:
    """What a running sweep waits for, if it does."""

    what: str | None
    since: float
    last_line: str | None


@dataclass
class Caution:
    """Something that the sweep's owner should know now, although the sweep goes on."""

    text: str


@dataclass
class Stalled:
    """The sweep stands still with its GPU restored, or with no reason runs again."""

    reason: str | None


@dataclass
class CardsFound:
    """The cards as the runner found them, which may not be as they were at submission. Both are by UUID."""

    sensors: dict[str, Json]
    cards: dict[str, Json]
    """The fields of `GpuInfo` that can change while a sweep waits."""
    has_runs: bool


@dataclass
class Counted:
    """The runner has recognised a count of work in the job's output."""

    workload: StoredWorkload


@dataclass
class RunnerEnded:
    outcome: RunnerOutcome
    reason: str | None = None


Event = Beat | RunProgress | WaitingForJob | Caution | Stalled | CardsFound | Counted | RunnerEnded
