"""Where a sweep stands, as `status`, `watch` and the API report it."""

import dataclasses
import re
import socket
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol, Self

from orchestrator.errors import InputError
from orchestrator.records import ENDED, Json, State, Sweep, without_output
from orchestrator.units import duration_text

UUID_START = 8
NOTABLE_WAIT_S = 3.0
"""Shorter waits come and go with every run, and would only flicker."""
LONGEST_QUOTE = 160


def model_of(gpu_name: str | None) -> str:
    """Without the maker's name."""
    names = dict.fromkeys((gpu_name or "").split(" + "))
    return " + ".join(re.sub(r"^(NVIDIA |Tesla |GeForce )+", "", name) for name in names)


class Listed(Protocol):
    """What a sweep's status and a lease's record have in common."""

    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def state(self) -> State: ...
    @property
    def owner(self) -> str | None: ...
    @property
    def host(self) -> str | None: ...
    @property
    def gpu_name(self) -> str | None: ...
    @property
    def uuids(self) -> list[str]: ...
    @property
    def created_at(self) -> float: ...


@dataclass
class Status:
    id: str
    name: str
    state: State
    reason: str | None
    origin: str
    owner: str | None
    host: str | None
    gpu_uuid: str | None
    gpu_name: str | None
    driver: str | None
    seed: int
    runs_planned: int
    runs_done: int
    """The database's count, whenever the database answers."""
    created_at: float
    ended_at: float | None
    simulated: bool
    tags: list[str] = field(default_factory=list)
    gpu_indices: list[int] = field(default_factory=list)
    """Its GPUs' numbers on their node. An imported sweep has none."""
    recurs_at: float | None = None

    # The rest is known only on the sweep's own node.
    point: str | None = None
    power_w: list[float] = field(default_factory=list)
    time_left_s: float | None = None
    turn: int | None = None
    """Its place among the sweeps that wait, in the order of starting, from 1."""
    waiting_for: str | None = None
    """What a running sweep waits for from its job."""
    waiting_s: float | None = None
    last_line: str | None = None
    warnings: list[str] = field(default_factory=list)
    overdue: bool = False
    """It was paused because its stop_by time came."""
    quarantined: list[str] = field(default_factory=list)
    """The GPUs that it left changed, and that are not back yet."""
    stopping: str | None = None
    """The state that it takes once its GPU is back."""
    unresponsive: bool = False
    """Its runner does not answer, most likely because the driver hangs."""

    @classmethod
    def of(cls, sweep: Sweep) -> Self:
        provenance = sweep.provenance
        indices = provenance.get("gpu_indices") or [gpu["index"] for gpu in provenance.get("gpus", ())]
        return cls(
            *(sweep.id, sweep.name, State(sweep.state), sweep.reason, sweep.origin, sweep.owner, sweep.host),
            *(sweep.gpu_uuid, sweep.gpu_name, sweep.driver, sweep.seed, sweep.runs_planned, sweep.runs_done),
            *(sweep.created_at, sweep.ended_at, sweep.simulated),
            tags=provenance.get("tags") or [],
            gpu_indices=indices,
            recurs_at=provenance.get("recurs_at"),
        )

    @classmethod
    def from_json(cls, data: Json) -> Self:
        status = cls(**data)
        status.state = State(status.state)
        return status

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})"

    @property
    def uuids(self) -> list[str]:
        return self.gpu_uuid.split(",") if self.gpu_uuid else []

    @property
    def card_number(self) -> str:
        """The least that tells its GPU from the others of the node: the index, or else the start of the UUID."""
        starts = [uuid.removeprefix("GPU-")[:UUID_START] for uuid in self.uuids]
        return ",".join(map(str, self.gpu_indices or starts))

    @property
    def model(self) -> str:
        return model_of(self.gpu_name)

    @property
    def card(self) -> str:
        number = f"GPU {self.card_number}" if self.card_number else ""
        return " ".join(filter(None, (number, self.model))) or "an unnamed GPU"

    @property
    def elsewhere(self) -> bool:
        """Whether it belongs to another node that shares the database."""
        return self.host not in (None, socket.gethostname())

    def take_recorded(self, sweep: Sweep) -> None:
        """The database counts the runs, and has the name and tags that any node may have given."""
        self.runs_done, self.name, self.tags = sweep.runs_done, sweep.name, sweep.provenance.get("tags") or []

    def check_deletable(self) -> None:
        if self.state not in ENDED or self.recurs_at:
            doing = "is due to recur" if self.state in ENDED else f"is {self.state}"
            where = f", on {self.host}" if self.elsewhere else ""
            raise InputError(f"{self.label} {doing}. End it first{where}: `sweepctl cancel {self.id}`.")
        if self.quarantined:
            raise InputError(f"{self.label} left a GPU changed. It stays until that is back: `sweepctl restore`.")

    def to_json(self) -> Json:
        return dict(vars(self))

    def for_others(self) -> Self:
        """Without the job's output, which can hold secrets."""
        warnings = [without_output(warning) or "" for warning in self.warnings]
        return dataclasses.replace(self, reason=without_output(self.reason), last_line=None, warnings=warnings)


def quarantine_text(uuid: str, why: str) -> str:
    """The reason often starts with the UUID too."""
    return f"{uuid} is quarantined: {'it' if why.startswith(uuid) else ''}{why.removeprefix(uuid)}"


def _waiting_text(status: Status) -> str:
    """What a running sweep waits for, for how long, and the job's last line."""
    if not status.waiting_for or (status.waiting_s or 0) < NOTABLE_WAIT_S:
        return ""
    text = f"waiting {duration_text(status.waiting_s)} for {status.waiting_for}"
    if status.last_line:
        return f"{text}; last line: {status.last_line[-LONGEST_QUOTE:]}"
    return text


def sweep_note(status: Status) -> str:
    """The one thing most worth knowing beside a sweep's state."""
    if status.stopping in (State.PAUSED, State.CANCELLED):
        return f"being {status.stopping}; {status.reason or 'its GPU is being put back'}"
    if status.reason and (status.waiting_s or 0) >= NOTABLE_WAIT_S and status.state == State.WAITING:
        return f"{status.reason} (it has waited {duration_text(status.waiting_s)})"
    note = status.reason or _waiting_text(status)
    if status.recurs_at and status.state in ENDED:
        return "; ".join(
            filter(None, (note, f"recurs at {datetime.fromtimestamp(status.recurs_at):%a %Y-%m-%d %H:%M}"))
        )
    return note
