"""A ticket: one entry of the queue, with all that is needed to start it again after any interruption."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from orchestrator.documents import Provenance, StoredSpec
from orchestrator.errors import DeniedError
from orchestrator.hardware import GpuInfo
from orchestrator.processes import Identity, ProcessId
from orchestrator.records import ACTIVE, Json, Labelled, State, Sweep, without_output
from orchestrator.status import Status, quarantine_text

MOST_WARNINGS = 20
OVERDUE = "its stop_by time has passed"


class StateChange(NamedTuple):
    state: State
    reason: str | None = None


@dataclass(frozen=True)
class Timing:
    """A spec's [schedule], which was checked when it was submitted."""

    window: tuple[str, ...] = ()
    timezone: str | None = None
    start_at: str | None = None
    stop_by: str | None = None
    cron: str | None = None
    priority: int = 0
    on_end: list[str] | None = None


@dataclass(frozen=True)
class Series:
    """A submission with a cron line. It is kept with its newest night's tickets, and no change to them reaches it."""

    id: str
    spec: StoredSpec
    """As it was submitted."""
    cards: list[str]
    """The GPUs of those tickets."""
    left_out: list[str] = field(default_factory=list)
    """The GPUs on which it has been cancelled."""


def derived_id(key: str) -> str:
    """The same id every time, for a sweep that must not be made twice."""
    return "s" + hashlib.sha256(key.encode(errors="replace")).hexdigest()[:10]


@dataclass(eq=False)
class Ticket:
    id: str
    name: str
    spec: StoredSpec
    """As a document. The runner reads it, so that no spec costs the supervisor more than its size."""
    gpus: list[GpuInfo]
    seed: int
    identity: Identity
    """Its environment is kept only for the daemon's sweeps, and only until they cannot run again."""
    owner: str
    created_at: float
    runs_planned: int
    foreground: bool
    simulate: str | None = None
    state: State = State.QUEUED
    reason: str | None = None
    changed_at: float | None = None
    wanted: StateChange | None = None
    """Where it has been asked to go, once its GPUs are back."""
    runs_done: int = 0
    """As its runner last said. It is shown only while the database, which has the count, is away."""
    ended_at: float | None = None
    start_at: float | None = None
    stop_by: float | None = None
    overdue: bool = False
    recurs_at: float | None = None
    """When its series fires next. Only the newest night has it."""
    series: Series | None = None
    before_extension: Json | None = None
    """The fields that a finished sweep gets back if its extension ends before it has measured anything."""
    end_recorded: bool = False
    """Whether the database has had its end. If its row is missing after that, it was deleted."""
    wasted_windows: int = 0
    """Whole windows in a row that closed before a run had finished."""
    forgiven_before: float = 0.0
    tied_to: ProcessId | None = None
    """A process without which the sweep pauses."""
    hook_due: bool = False
    unrestored: dict[str, str] = field(default_factory=dict)
    """Why each GPU that it left changed could not be put back."""
    cause: str | None = None
    """Its reason, apart from those GPUs."""
    warnings: list[str] = field(default_factory=list)
    mirrored: bool = True
    """Whether the database has the state that is here."""
    provenance: Provenance = field(default_factory=Provenance)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})"

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus]

    @cached_property
    def timing(self) -> Timing:
        timing = Timing(**self.spec["schedule"])
        return replace(timing, window=tuple(timing.window))

    @property
    def knob_values(self) -> dict[str, list[float]]:
        """For each knob that it turns, every value that it may set."""
        return {name: values for name, values in self.provenance["resolved"].items() if values}

    @property
    def site_sensors(self) -> list[str]:
        """The names of the administrator's sensors that it uses."""
        return [name for name, sensor in self.spec["sensors"].items() if not sensor.get("command")]

    @cached_property
    def size_bytes(self) -> int:
        return len(json.dumps(self.to_json()))

    @property
    def unfinished(self) -> bool:
        return self.state in (*ACTIVE, State.PAUSED)

    @property
    def borrowed(self) -> bool:
        return self.foreground and bool(self.provenance.get("borrowed"))

    @property
    def is_newly_extended(self) -> bool:
        """Whether it has an extension that has measured nothing yet."""
        return self.before_extension is not None and self.runs_done == self.before_extension["runs_done"]

    @property
    def needs_care(self) -> bool:
        return self.unfinished or self.hook_due or bool(self.recurs_at or self.unrestored) or not self.mirrored

    def is_open_to(self, uid: int) -> bool:
        return uid in (0, self.identity.uid)

    def check_open_to(self, uid: int) -> None:
        if not self.is_open_to(uid):
            raise DeniedError(f"{self.label} belongs to {self.owner}. Only they or root may do that.")

    def renew_env(self, env: dict[str, str]) -> None:
        self.identity.env = env
        self.__dict__.pop("size_bytes", None)

    def forget_secrets(self) -> None:
        self.identity.env = {}
        self.series = self.before_extension = None
        if self.spec.get("workload"):
            self.spec = self.spec | {"workload": self.spec["workload"] | {"env": {}}}

    def heeds(self, request: State) -> bool:
        """Whether it has been paused or cancelled as asked, or will be once its GPUs are back."""
        coming = self.wanted.state if self.wanted else self.state
        if request == State.CANCELLED:
            return coming in (State.DONE, State.CANCELLED) and not self.recurs_at
        return coming not in ACTIVE

    def take_labels(self, labels: Labelled) -> None:
        self.name, self.spec = labels.name, self.spec | {"name": labels.name}
        self.provenance = self.provenance | labels.provenance

    def note_found(self, cards: dict[str, Json], has_runs: bool) -> None:
        """Record its cards as its runner found them. Once it has runs, it keeps the driver with which it began."""
        recorded = []
        for gpu, was in zip(self.gpus, self.provenance.get("gpus", ()), strict=False):
            now = {name: value for name, value in cards.get(gpu.uuid, {}).items() if value is not None}
            identity = {name: now.pop(name, getattr(gpu, name)) for name in ("name", "driver")}
            if has_runs and any(was.get(name) not in (None, value) for name, value in now.items()):
                self.provenance = self.provenance | {"baseline_moved": True}
            if not has_runs:
                gpu.name, gpu.driver = identity["name"], identity["driver"]
            recorded.append(was | now | ({} if has_runs else identity))
        self.provenance = self.provenance | {"gpus": recorded}

    def reason_with(self, unrestored: dict[str, str]) -> str:
        """The reason of a sweep that left GPUs changed, now that these still are."""
        if unrestored:
            about_gpus = " ".join(quarantine_text(uuid, why) for uuid, why in unrestored.items())
        else:
            about_gpus = "Its GPU could not be put back at once, and has been since."
        cause = without_output(self.cause)
        return f"{cause.rstrip('.')}. {about_gpus}" if cause else about_gpus

    def record(self) -> Sweep:
        """The sweep as the database should have it. Environment values may be secrets, so only their names stay."""
        spec = self.spec
        if workload := spec.get("workload"):
            spec = spec | {"workload": workload | {"env": dict.fromkeys(workload["env"], "(not recorded)")}}
        return Sweep(
            id=self.id,
            name=self.name,
            state=self.state,
            reason=without_output(self.reason),
            origin=self.gpus[0].origin,
            owner=self.owner,
            host=self.provenance.get("host"),
            gpu_uuid=",".join(self.uuids),
            gpu_name=" + ".join(gpu.name for gpu in self.gpus),
            driver=(self.provenance.get("gpus") or [{}])[0].get("driver", self.gpus[0].driver),
            seed=self.seed,
            runs_planned=self.runs_planned,
            runs_done=self.runs_done,
            created_at=self.created_at,
            ended_at=self.ended_at,
            spec=spec,
            provenance=self.provenance | ({"recurs_at": self.recurs_at} if self.recurs_at else {}),
        )

    def status(self) -> Status:
        status = Status.of(self.record())
        status.reason = self.reason
        status.warnings = list(self.warnings)
        status.overdue = self.overdue
        status.quarantined = list(self.unrestored)
        if self.state == State.WAITING and self.changed_at:
            status.waiting_s = time.time() - self.changed_at
        return status

    def to_json(self) -> Json:
        data = {name: getattr(self, name) for name in self.__dataclass_fields__}
        data["series"] = self.series and vars(self.series)
        return data | {"gpus": [asdict(gpu) for gpu in self.gpus], "identity": asdict(self.identity)}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        # A spool of release 0.1 says that a sweep is overdue only in its reason. That of 0.2 has a `kind` too.
        stored = {name: value for name, value in data.items() if name != "kind"}
        ticket = cls(**{"overdue": data.get("reason") == OVERDUE, **stored})
        ticket.gpus = [GpuInfo.from_json(gpu) for gpu in data["gpus"]]
        ticket.identity = Identity(**data["identity"])
        ticket.state = State(ticket.state)
        ticket.wanted = StateChange(State(ticket.wanted[0]), ticket.wanted[1]) if ticket.wanted else None
        ticket.tied_to = ProcessId(*ticket.tied_to) if ticket.tied_to else None
        ticket.series = Series(**data["series"]) if data.get("series") else None
        if ticket.recurs_at and ticket.series is None:  # a spool of release 0.2 keeps a series only in its last night
            series_id = ticket.provenance.get("series") or ticket.provenance.get("study") or ticket.id
            ticket.series = Series(series_id, ticket.spec | {"gpus": [*ticket.uuids]}, ticket.uuids)
        ticket.status()  # so that a ticket which lacks a part shows it now, and not in someone else's request
        if not isinstance(ticket.timing.priority, int):
            raise TypeError("its priority is not a number")
        return ticket
