"""Where a sweep stands, as `status`, `watch` and the API report it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

from orchestrator.records import Json, State, Sweep, without_output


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

    # The rest is known only on the sweep's own node.
    point: str | None = None
    power_w: list[float] = field(default_factory=list)
    time_left_s: float | None = None
    recurs_at: float | None = None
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
        return cls.from_json(sweep.status())

    @classmethod
    def from_json(cls, data: Json) -> Self:
        """A daemon of another release may send more or fewer keys."""
        status = cls(**{name: value for name, value in data.items() if name in cls.__dataclass_fields__})
        status.state = State(status.state)
        return status

    def to_json(self) -> Json:
        return dict(vars(self))

    def for_others(self) -> Self:
        """Without the job's output, which can hold secrets."""
        warnings = [without_output(warning) or "" for warning in self.warnings]
        return dataclasses.replace(self, reason=without_output(self.reason), last_line=None, warnings=warnings)
