"""`exec` and `orchestrator.hold`: a job, or a block of Python, under one setting. `metered_lease` is the watcher."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from orchestrator import units
from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.applying.choosing import AskedSetting
from orchestrator.errors import InputError, SweepctlError, SweepctlWarning
from orchestrator.hardware import GpuInfo
from orchestrator.job.launcher import Exit, check_command
from orchestrator.job.programs import name_of
from orchestrator.job.relay import JobStreams
from orchestrator.job.wrapper import WATCHER_DIED, Started, Tell, Watcher, run_job
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.leases import leasing
from orchestrator.leases.records import Asked, LeaseKind
from orchestrator.records import Json, Setting

WATCHER = "orchestrator.applying.metered_lease"
SHORT_S = 2.0
"""Under this, the sensor's 100 ms steps can put the figure several percent off."""
NOT_STARTED = (
    "The process that sets and meters the GPU ended as it started. Check `sweepctl doctor`, and any `ulimit` in force."
)


@dataclass(frozen=True)
class ExecOptions:
    asked_setting: AskedSetting
    gpus: Sequence[int | str] | None = None
    name: str | None = None
    wait: bool = False
    duration_s: float | None = None
    attach: Sequence[int | str] = ()
    kind: LeaseKind = LeaseKind.EXEC
    program: str = "job"
    """What names the lease if neither the user nor a sweep does."""
    summary: Path | None = None


@dataclass
class JobFigures:
    """The figures so far. They are final once the work has ended."""

    setting: Setting
    gpus: list[GpuInfo] = field(repr=False)
    lease: str | None = None
    """Its id. There is none where nothing is set."""
    time_s: float = 0.0
    energy_j: float | None = None
    power_w: float | None = None
    energy_at_least_j: float | None = None
    """What was metered, where the driver failed for part of the time."""
    held_s: float | None = None
    """For how long the setting was in force."""
    ended_early: str | None = None
    """Why the setting did not last, the first time that it was lost."""
    restored: bool = True
    saved_j: float | None = None
    saved_ci_j: tuple[float, float] | None = None
    best: str | None = None
    """The id of the sweep or tuning whose answer this is."""
    warnings: list[str] = field(default_factory=list)

    @property
    def rough(self) -> bool:
        return self.time_s < SHORT_S

    def to_json(self) -> Json:
        return vars(self) | {"setting": self.setting.to_json(), "gpus": [gpu.uuid for gpu in self.gpus]}


@dataclass(frozen=True)
class Executed:
    exit: Exit
    outcome: JobFigures

    def to_json(self) -> Json:
        return {"exit_status": self.exit.status, "killed_by": self.exit.killed_by} | self.outcome.to_json()


def knobs_asked(clock: float | str | None, memory: float | str | None, cap: float | str | None) -> Asked:
    given = {GRAPHICS_CLOCK.name: clock, MEMORY_CLOCK.name: memory, POWER_LIMIT.name: cap}
    return {name: value for name, value in given.items() if value is not None}


def _last_outcome(watcher: Watcher, time_s: float) -> JobFigures:
    """If the watcher did not see the end, what it had metered is only a part of the energy."""
    outcome: JobFigures = watcher.figures or JobFigures(Setting(), [])
    if watcher.final:
        return outcome
    return replace(
        outcome,
        time_s=time_s,
        energy_j=None,
        power_w=None,
        energy_at_least_j=outcome.energy_j or outcome.energy_at_least_j,
        ended_early=outcome.ended_early or (WATCHER_DIED if outcome.lease else None),
        restored=leasing.are_restored(outcome.gpus) if outcome.lease else True,
    )


def execute(command: Sequence[str], request: ExecOptions, tell: Tell) -> Executed:
    """Run a command once. Whatever keeps it from starting is an InputError, and nothing after that is an error."""
    request.asked_setting.check()
    check_command(command)
    watcher = Watcher(WATCHER, replace(request, program=name_of(command, is_running=False)), tell)
    try:
        ready = watcher.await_ready(None)
    except SweepctlError as refusal:
        raise InputError(str(refusal)) from None
    if not ready and (request.asked_setting.knobs or request.asked_setting.best or request.gpus):
        raise InputError(NOT_STARTED)
    began_s = time.monotonic()
    exit_ = run_job(command, watcher.variables, watcher, JobStreams(copied=False), tell)
    return Executed(exit_, _last_outcome(watcher, time.monotonic() - began_s))


def _warn(text: str) -> None:
    """With warnings turned into errors, this one still must not end the work that it is about."""
    try:
        warnings.warn(text, SweepctlWarning, stacklevel=1)
    except SweepctlWarning:
        print(f"sweepctl: {text}", file=sys.stderr)


def _copy(source: JobFigures, target: JobFigures) -> None:
    for one in fields(JobFigures):
        setattr(target, one.name, getattr(source, one.name))


@contextlib.contextmanager
def hold(
    clock: float | str | None = None,
    cap: float | str | None = None,
    best: str | None = None,
    *,
    memory: float | str | None = None,
    gpus: int | str | Sequence[int | str] | None = None,
    name: str | None = None,
    wait: bool = False,
    duration: float | str | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    max_slowdown: str | None = None,
    max_power: str | None = None,
    require: Sequence[str] | None = None,
) -> Iterator[JobFigures]:
    """Keep GPUs at a setting for a `with` block, as `sweepctl exec` does for a command.

    What it yields has the block's `energy_j`, `time_s` and `setting` once the block has ended.
    """
    asked_setting = AskedSetting(
        knobs_asked(clock, memory, cap), best, GoalChanges(minimize, maximize, max_slowdown, max_power, require)
    )
    asked_setting.check()
    try:
        duration_s = None if duration is None else units.seconds(duration)
    except ValueError as error:
        raise InputError(f"duration: {error}.") from None
    wanted = str(gpus).split(",") if isinstance(gpus, int | str) else gpus
    program = name_of([sys.argv[0] or "python"])
    watcher = Watcher(
        WATCHER, ExecOptions(asked_setting, wanted, name, wait, duration_s, (), LeaseKind.PYTHON, program), _warn
    )
    if not watcher.await_ready(None):
        raise SweepctlError(NOT_STARTED)
    outcome, our_pid, began_s = replace(watcher.figures), os.getpid(), time.monotonic()
    watcher.send(Started(our_pid))
    stop_fd, stopping_fd = os.pipe()

    def listen() -> None:
        while not watcher.hear(None, [stop_fd]):
            _copy(watcher.figures, outcome)

    listener = threading.Thread(target=listen, name="sweepctl-hold", daemon=True)
    listener.start()
    try:
        yield outcome
    finally:
        if os.getpid() == our_pid:  # a forked worker that leaves the block must not end its parent's lease
            os.write(stopping_fd, b"\n")
            listener.join()
            watcher.finish(None)
            _copy(_last_outcome(watcher, time.monotonic() - began_s), outcome)
        os.close(stop_fd)
        os.close(stopping_fd)
