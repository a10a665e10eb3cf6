"""What the measurer needs from any kind of work."""

from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.errors import RunFailure
from orchestrator.meter.sensor import Window
from orchestrator.records import Json, Params
from orchestrator.sweep.metrics import Output


class RunRequest(NamedTuple):
    params: Params
    name: str
    """Unique to this attempt, and safe as a file name."""
    seed: int
    least_s: float
    is_warmup: bool = False


@dataclass
class Measured:
    windows: list[Window] = field(default_factory=list)
    executions: float = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    wrong: bool = False
    details: Json = field(default_factory=dict)
    lifetimes: list[Window] = field(default_factory=list)
    """Each execution of a command, from its start to its exit. Empty for a load that runs on."""


class Job:
    sustained = False
    """Whether `load` starts a load that runs on into the window."""
    never_rests = False

    def prepare(self, request: RunRequest) -> None:
        """Everything that stays outside the window: starting, loading, compiling."""

    def load(self) -> None:
        """Put the GPU under the load that will be measured."""

    def measure(self, request: RunRequest) -> Measured:
        raise RunFailure("this job measures nothing")

    def finish(self, request: RunRequest) -> None:
        """After the window and the sensor's tail, whether or not the run succeeded."""

    def abort(self) -> None:
        """End every process. The next `prepare` starts afresh."""

    def close(self) -> None:
        self.abort()
