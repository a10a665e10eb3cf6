"""`sweepctl measure`: the energy of one command. It needs no root, daemon or database."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from orchestrator.clock import Clock
from orchestrator.errors import InputError
from orchestrator.gpu.device import Gpu, GpuLostError, GpuProcess, GpuState
from orchestrator.hardware import GpuInfo
from orchestrator.job.family import Family
from orchestrator.meter import marks
from orchestrator.meter.choice import GpuChoice, choose_gpus
from orchestrator.meter.meter import Meter, Usage
from orchestrator.meter.sampler import Sampler
from orchestrator.meter.sensor import Window
from orchestrator.meter.trace import TraceForm, write_trace
from orchestrator.paths import MARKS_VARIABLE
from orchestrator.processes import Identity
from orchestrator.records import Json, Sample

T = TypeVar("T")
NOTABLE_IDLE_SHARE = 0.1
_TRACE_LEAD_S = 0.2
_LOOK_S = 0.25


class MarkedRegion(NamedTuple):
    """All the passes through the regions of one name."""

    name: str
    passes: int
    usage: Usage


@dataclass
class CommandResult:
    gpus: list[GpuInfo]
    exit_status: int
    whole: Usage
    active: Usage | None
    """From the GPUs' first work to their last. None if no work was seen."""
    per_gpu: dict[str, Usage]
    regions: list[MarkedRegion]
    metrics: dict[str, float | None]
    gap_s: float
    notes: list[str]
    samples: list[Sample]

    def to_json(self) -> Json:
        return self.whole.to_json() | {
            "active_time_s": self.active.time_s if self.active else None,
            "active_energy_j": self.active.energy_j if self.active else None,
            "gap_s": self.gap_s,
            "exit_status": self.exit_status,
            "notes": self.notes,
            "gpus": [{"uuid": uuid, **usage.to_json()} for uuid, usage in self.per_gpu.items()],
            "regions": [{"name": name, "count": passes, **usage.to_json()} for name, passes, usage in self.regions],
            "metrics": self.metrics,
        }


@contextlib.contextmanager
def _leaving_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Ctrl-C reaches the command from the terminal, and SIGTERM is passed on. What it used so far is still reported."""
    on_interrupt = signal.signal(signal.SIGINT, lambda *_: None)
    on_terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
        signal.signal(signal.SIGTERM, on_terminate)


class _MayBeLost:
    """A card that the command may never use. Its loss must not cost the figures of the others."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.loss: GpuLostError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gpu, name)

    def _read(self, call: Callable[[], T], once_lost: T) -> T:
        try:
            return call()
        except GpuLostError as error:
            self.loss = error
            return once_lost

    def state(self) -> GpuState:
        return self._read(self._gpu.state, GpuState(time.monotonic(), None, None, None, None, None, None))

    def drain(self) -> list[tuple[float, float]]:
        return self._read(self._gpu.drain, [])

    def energy_j(self) -> float | None:
        return self._read(self._gpu.energy_j, None)

    def clients(self) -> list[GpuProcess] | None:
        return self._read(self._gpu.clients, None)


class _Use:
    """Finds out which of the metered GPUs a command uses."""

    def __init__(self, meter: Meter) -> None:
        self._samplers = meter.samplers
        self._family: Family | None = None
        self._due_s = 0.0
        self._ours: set[Sampler] = set()
        self._others = {sampler for sampler in meter.samplers if sampler.sensor.idle_w is None}

    def follow(self, pid: int) -> None:
        self._family = Family(pid)

    def look(self) -> None:
        if self._family is None or time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + _LOOK_S
        for sampler in {*self._samplers} - self._ours:
            for client in sampler.gpu.clients() or ():
                if self._family.includes(client.pid):
                    self._ours.add(sampler)
                elif not client.graphics and psutil.pid_exists(client.pid):
                    self._others.add(sampler)

    def used(self, start_s: float) -> list[Sampler]:
        """Those that listed its process, or that woke with it and listed nobody else's. Failing that, any that woke."""
        woke = [
            sampler
            for sampler in self._samplers
            if sampler.sensor.idle_w is not None
            and any(state.utilization_pct for state in sampler.trace.states_between(start_s, math.inf))
        ]
        used = [one for one in self._samplers if one in self._ours or (one in woke and one not in self._others)]
        return used or woke[:1] or self._samplers[:1]


def _run(
    meter: Meter, argv: Sequence[str], caller: Identity, stdout: int | None, started: Callable[[int], None]
) -> tuple[int, Window]:
    meter.poll()
    meter.mark()
    start_s = meter.clock.now()
    try:
        child = subprocess.Popen(argv, env=caller.env, stdout=stdout, **caller.as_options())
    except OSError as error:
        raise InputError(f"Cannot run {argv[0]!r}: {error.strerror}. Check its path and permissions.") from None
    started(child.pid)
    with _leaving_signals_to(child), meter.waking_on_exit(child.pid) as watch:
        meter.wait(lambda: child.poll() is not None)
    return child.returncode, (start_s, watch.ended_s())


def _did_no_work(sampler: Sampler, start_s: float, end_s: float) -> bool:
    """Utilisation can take a second to notice work, so a shorter command is given the benefit of the doubt."""
    states = sampler.trace.states_between(start_s, math.inf)
    return end_s - start_s > 1 and all(state.utilization_pct == 0 for state in states)


def _regions(meter: Meter, reader: marks.MarkReader) -> list[MarkedRegion]:
    passes = Counter(name for name, _, _ in reader.regions)
    return [MarkedRegion(name, count, meter.measure(reader.windows(name)).usage()) for name, count in passes.items()]


def _result(meter: Meter, reader: marks.MarkReader, exit_status: int, window: Window) -> CommandResult:
    whole = meter.measure([window])
    active_window = meter.active_window(*window)
    active = meter.measure([active_window]).usage() if active_window else None
    metrics = {name: value if math.isfinite(value) else None for name, value in reader.metrics.items()}

    notes = whole.notes
    if whole.total.disagreement:
        notes.append("counter and power samples disagree")
    notes += [f"{sampler.gpu.info} did no work" for sampler in meter.samplers if _did_no_work(sampler, *window)]
    if active and (idle_share := 1 - active.time_s / whole.total.time_s) > NOTABLE_IDLE_SHARE:
        notes.append(f"the GPU was idle for {idle_share:.0%} of the command, before its first work or after its last")
    notes += [f"the metric {name!r} is not a finite number" for name, value in metrics.items() if value is None]
    if reader.overflowed:
        notes.append("the command marked too many regions or names, and the later ones are left out")

    return CommandResult(
        gpus=[sampler.gpu.info for sampler in meter.samplers],
        exit_status=exit_status,
        whole=whole.usage(),
        active=active,
        per_gpu={uuid: Usage.of(energy) for uuid, energy in whole.per_gpu.items()},
        regions=_regions(meter, reader),
        metrics=metrics,
        gap_s=whole.gap_s,
        notes=notes,
        samples=list(meter.samples(window[0], window[0] - _TRACE_LEAD_S, meter.clock.now())),
    )


def measure_command(
    argv: Sequence[str], choice: GpuChoice, period_s: float | None, stdout: int | None
) -> CommandResult:
    """Run a command to its end, under sudo as the caller. Call it from the main thread, which alone gets signals."""
    cards = {gpu.info.uuid: _MayBeLost(gpu) for gpu in choice.gpus}
    meter, caller = Meter(list(cards.values()), Clock(), period_s), Identity.of_caller(cwd=".")
    use = _Use(meter)
    if choice.only_if_used:
        meter.tick = use.look
    with (
        tempfile.TemporaryDirectory(prefix="sweepctl-") as folder,
        contextlib.closing(marks.MarkReader(Path(folder, "marks"), meter)) as reader,
    ):
        caller.give(reader.path)
        Path(folder).chmod(0o711)
        caller = replace(caller, env=caller.env | choice.environment | {MARKS_VARIABLE: str(reader.path)})
        exit_status, window = _run(meter, argv, caller, stdout, use.follow)
        reader.read()
        meter.mark()
        meter.sleep(meter.close_after(window[1]) - meter.clock.now())
        meter.drain()
    if choice.only_if_used:
        meter.samplers = use.used(window[0])
    for sampler in meter.samplers:
        if loss := cards[sampler.gpu.info.uuid].loss:
            raise loss
    return _result(meter, reader, exit_status, window)


def _check_writable(trace: Path) -> None:
    if trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK):
        raise InputError(f"--trace: cannot write {trace}. Choose another path.")


def measure_and_trace(
    argv: Sequence[str],
    gpus: Sequence[int | str] = (),
    period_s: float | None = None,
    trace: Path | None = None,
    trace_form: TraceForm = TraceForm.CSV,
    stdout: int | None = None,
) -> CommandResult:
    """Run a command and meter it. If `gpus` are named it sees only those. `stdout` is a descriptor for its output."""
    if not argv:
        raise InputError("Give a command: sweepctl measure -- python train.py")
    if trace:
        _check_writable(trace)
    choice = choose_gpus(gpus, by_use=True)
    result = measure_command(argv, choice, period_s, stdout)
    if choice.doubt:
        result.notes.append(f"{choice.doubt}; choose with --gpu")
    if any(gpu.mig for gpu in result.gpus):
        result.notes.append("the GPU is split by MIG, and its energy is the whole card's, other instances included")
    if trace:
        try:
            write_trace(trace, result.samples, trace_form)
        except OSError as error:  # the command has run, so its energy must still be reported
            result.notes.append(f"the trace could not be written to {trace}: {error.strerror}")
    return result
