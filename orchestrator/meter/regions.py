"""`measure()`: the energy of a region of Python code. It needs no root, daemon or database."""

import contextvars
import functools
import inspect
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from orchestrator import units
from orchestrator.clock import Clock
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.device import Gpu
from orchestrator.meter import marks
from orchestrator.meter.choice import choose_gpus
from orchestrator.meter.meter import Measurement, Meter
from orchestrator.meter.trace import write_trace
from orchestrator.records import Json, Sample

F = TypeVar("F", bound=Callable[..., Any])
_LINGER_S = 30.0
"""The sampling thread ends when no region has been open for this long."""
_TRACE_MARGIN_S = 0.1
_KEPT_BEFORE_S = 5.0
"""Samples from this long before a region are kept, since its energy depends on the power before it."""
_SHORTEST_WAIT_S = 0.0005


class Region:
    """One pass through a measured block. Its values wait up to a quarter of a second for the sensor."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.start_s = self.end_s = self.ready_s = math.inf
        self._samples: list[Sample] = []
        self._outcome: Measurement | Exception | None = None
        self._done = threading.Event()

    def _finish(self, outcome: Measurement | Exception, samples: list[Sample]) -> None:
        self._outcome = outcome
        self._samples = samples
        self._done.set()

    @property
    def measurement(self) -> Measurement:
        if self.end_s == math.inf:
            raise SweepctlError(f"Region {self.name!r} is still open. Read it after the `with` block.")
        self._done.wait()
        if not isinstance(self._outcome, Measurement):
            raise SweepctlError(f"Region {self.name!r} could not be measured: {self._outcome}")
        return self._outcome

    def as_dict(self) -> Json:
        return {"name": self.name, **self.measurement.usage().to_json()}

    @property
    def time_s(self) -> float:
        return self.measurement.usage().time_s

    @property
    def energy_j(self) -> float | None:
        return self.measurement.usage().energy_j

    @property
    def power_w(self) -> float | None:
        return self.measurement.usage().power_w

    @property
    def uncertainty_j(self) -> float | None:
        return self.measurement.usage().uncertainty_j

    @property
    def above_idle_j(self) -> float | None:
        return self.measurement.usage().above_idle_j

    @property
    def energy_source(self) -> str:
        return self.measurement.usage().energy_source

    @property
    def cpu_energy_j(self) -> float | None:
        return self.measurement.usage().cpu_energy_j

    @property
    def samples(self) -> list[Sample]:
        return self._samples if self.measurement else []

    def save_trace(self, path: str | Path, form: str = "csv") -> None:
        """Write the telemetry as "csv", or as "watts" in one column."""
        write_trace(Path(path), self.samples, form)

    def count(self, name: str, amount: float) -> None:
        """Add to a metric of the sweep or `sweepctl measure` that runs this program, if one does."""
        marks.send("metric", float(amount), name)

    def __repr__(self) -> str:
        return f"Region({self.as_dict() if self.end_s < math.inf else self.name!r})"


def _open(gpus: tuple[int | str, ...]) -> Sequence[Gpu]:
    choice = choose_gpus(gpus)
    if choice.doubt:
        warnings.warn(f"{choice.doubt}; choose with measure(gpu=…)", stacklevel=4)
    return choice.gpus


class _Monitor:
    """The thread that samples one set of GPUs for every region, and rests when none has come for a while."""

    def __init__(self, gpus: tuple[int | str, ...], period_s: float | None) -> None:
        self._meter = Meter(_open(gpus), Clock(), period_s)
        self._changed = threading.Condition()
        self._regions: list[Region] = []
        self._thread: threading.Thread | None = None

    def begin(self, region: Region) -> None:
        with self._changed:
            self._meter.poll()
            self._meter.mark()
            self._regions.append(region)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="sweepctl-meter", daemon=True)
                self._thread.start()
            self._changed.notify()
        region.start_s = time.monotonic()

    def end(self, region: Region, end_s: float) -> None:
        with self._changed:
            region.end_s = end_s
            region.ready_s = self._meter.close_after(end_s)
            self._meter.mark()
            self._changed.notify()

    def _settle(self, now_s: float) -> None:
        if ready := [region for region in self._regions if region.ready_s <= now_s]:
            self._meter.drain()
        for region in ready:
            start_s, end_s = region.start_s, region.end_s
            samples = self._meter.samples(start_s, start_s - _TRACE_MARGIN_S, end_s + _TRACE_MARGIN_S)
            region._finish(self._meter.measure([(start_s, end_s)]), list(samples))
        self._regions = [region for region in self._regions if region.ready_s > now_s]
        self._meter.forget_before(min([now_s, *(region.start_s for region in self._regions)]) - _KEPT_BEFORE_S)

    def _run(self) -> None:
        with self._changed:
            try:
                used_s = now_s = time.monotonic()
                while now_s - used_s < _LINGER_S:
                    due_s = self._meter.poll()
                    self._settle(now_s)
                    due_s = min([due_s, *(region.ready_s for region in self._regions)])
                    self._changed.wait(max(_SHORTEST_WAIT_S, due_s - time.monotonic()))
                    now_s = time.monotonic()
                    if self._regions:
                        used_s = now_s
            except Exception as error:  # whoever waits for a figure must learn why none comes
                for region in self._regions:
                    region._finish(error, [])
                self._regions = []
            finally:
                self._thread = None


_monitors: dict[tuple[Any, ...], _Monitor] = {}
_monitors_lock = threading.Lock()
_entered: contextvars.ContextVar[tuple[tuple[Region, _Monitor], ...]] = contextvars.ContextVar("regions", default=())


def _synchronise() -> None:
    """Wait for the device, through whichever framework the program has loaded."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif cupy:
        cupy.cuda.runtime.deviceSynchronize()


class Measure:
    """A context manager and decorator. Every pass makes a new Region, and `results` keeps them all."""

    def __init__(
        self, name: str, gpus: tuple[int | str, ...], period_s: float | None, sync: Callable[[], Any] | None
    ) -> None:
        self.results: list[Region] = []
        self._name = name
        self._gpus = gpus
        self._period_s = period_s
        self._sync = sync

    def __enter__(self) -> Region:
        with _monitors_lock:
            key = (os.getpid(), self._gpus, self._period_s)  # a forked child has no sampling thread
            if key not in _monitors:
                _monitors[key] = _Monitor(self._gpus, self._period_s)
            monitor = _monitors[key]
        if self._sync:
            self._sync()
        region = Region(self._name or "region")
        monitor.begin(region)
        marks.send("begin", region.start_s, region.name)
        self.results.append(region)
        _entered.set((*_entered.get(), (region, monitor)))
        return region

    def __exit__(self, *_: object) -> None:
        *outer, (region, monitor) = _entered.get()
        _entered.set(tuple(outer))
        try:
            if self._sync:
                self._sync()
        finally:
            end_s = time.monotonic()
            marks.send("end", end_s, region.name)
            monitor.end(region, end_s)

    def __call__(self, function: F) -> F:
        self._name = self._name or function.__name__

        def measured(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def measured_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper: Any = functools.wraps(function)(
            measured_coroutine if inspect.iscoroutinefunction(function) else measured
        )
        wrapper.results = self.results
        return cast(F, wrapper)


def measure(
    name: str | Callable[..., Any] = "",
    *,
    gpu: int | str | Sequence[int | str] | None = None,
    period: float | str | None = None,
    sync: bool | Callable[[], Any] = False,
) -> Any:
    """Measure a block (`with measure() as m:`) or every call of a function (`@measure`).

    `gpu` is an NVML index or UUID, or several. `period` is the time between polls. With `sync=True` the device is
    synchronised through PyTorch or CuPy at both ends; a callable does it in your own way.
    """
    gpus = (gpu,) if isinstance(gpu, int | str) else tuple(gpu or ())
    try:
        period_s = None if period is None else units.seconds(period)
    except ValueError as error:
        raise InputError(f"period: {error}") from None
    synchronise = _synchronise if sync is True else sync or None
    if callable(name):
        return Measure("", gpus, period_s, synchronise)(name)
    return Measure(name, gpus, period_s, synchronise)
