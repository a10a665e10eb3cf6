"""Workloads that are a graph of our own kernels. A subclass states buffers, steps and a reference; that is all."""

import inspect
import math
import time
from abc import abstractmethod
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

import numpy as np

from workloads.base import Check, Cost, Param, Span, Workload
from workloads.data import Arrays, Buffers, Source, difference, host_libraries
from workloads.schedule import ZERO, Step
from workloads.source import Defines

BLOCK = Param(256, "threads in a 1-D block", low=32, high=1024)
EXECUTION = {
    "block": BLOCK,
    "blocks": Param(0, "blocks in a grid; 0 fits the grid to the work", low=0),
    "policy": Param(
        "async", "wait after each kernel, use streams, or replay a graph", choices=("sync", "async", "graph")
    ),
    "streams": Param("reuse", "reuse a stream whose work is done, or always take a new one", choices=("reuse", "new")),
    "parent_stream": Param(True, "a kernel continues on its parent's stream"),
    "read_dependencies": Param(False, "read-only arguments create dependencies too"),
    "memory": Param("device", "kind of memory", choices=("device", "managed")),
    "prefetch": Param(False, "prefetch managed memory before each execution"),
    "refresh": Param("none", "what each execution does again", choices=("none", "reinitialise", "reallocate")),
}


class _Data(NamedTuple):
    inputs: Arrays
    expected: Arrays
    cpu_time_s: float


_last_data: dict[tuple[object, ...], _Data] = {}


class Pipeline(Workload):
    SHARED = EXECUTION
    KERNELS: ClassVar[str] = ""
    """The kernel file beside the module, if its name is not the module's."""

    @abstractmethod
    def buffers(self) -> Buffers:
        """The shape and type of every array, inputs included."""

    @abstractmethod
    def inputs(self, source: Source) -> Arrays: ...

    @abstractmethod
    def steps(self) -> list[Step]:
        """One execution, in an order that is correct when run serially. It must leave the inputs unchanged."""

    @abstractmethod
    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        """The outputs, in plain array code against `lib`."""

    @abstractmethod
    def work(self) -> Cost: ...

    def defines(self) -> Defines:
        return {}

    def kernel_file(self) -> Path:
        module = Path(inspect.getfile(type(self)))
        return module.with_name(self.KERNELS or f"{module.stem}.cu")

    def cost(self) -> Cost:
        return self.work()._replace(launches=sum(step.kernel != ZERO for step in self.steps()))

    def step_cost(self, step: Step) -> Cost:
        """One kernel's work: each of its arguments read or written once."""
        buffers = self.buffers()
        moved_bytes = 0
        for access in set(step.accesses):
            shape, dtype = buffers[access.buffer]
            size_bytes = math.prod(shape if access.slot is None else shape[1:]) * np.dtype(dtype).itemsize
            moved_bytes += 2 * size_bytes if access.buffer in step.updates else size_bytes
        return Cost(step.flops, moved_bytes, self.work().precision)

    def device_bytes(self) -> int:
        own = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.buffers().values())
        return own * 3 // 2 if self.p.validate else own  # the expected outputs stay on the device too

    def grid_size(self, threads: int) -> int:
        return self.p.blocks or max(1, math.ceil(threads / self.p.block))

    def expected(self, inputs: Arrays) -> Arrays:
        """The reference in double precision."""
        exact = {name: a.astype(np.float64) if a.dtype.kind == "f" else a for name, a in inputs.items()}
        kinds = self.buffers()
        return {name: np.asarray(a, kinds[name][1]) for name, a in self.reference(host_libraries(), exact).items()}

    def _data(self) -> _Data:
        """Points that differ only in how they execute share their data."""
        key = (type(self), *(value for name, value in vars(self.p).items() if name not in (*self.SHARED, "stats")))
        if key not in _last_data:
            _last_data.clear()
            inputs = self.inputs(Source(self.p))
            host_libraries()  # so that importing SciPy does not count as the reference's time
            began_s = time.perf_counter()
            expected = self.expected(inputs) if self.p.validate else {}
            _last_data[key] = _Data(inputs, expected, time.perf_counter() - began_s)
        return _last_data[key]

    def prepare(self) -> None:
        from workloads import cuda, engine

        cuda.start(self.device_bytes(), managed=self.p.memory == "managed")
        data = self._data()
        self._cpu_time_s = data.cpu_time_s
        self._expected = {name: cuda.cupy.asarray(values) for name, values in data.expected.items()}
        self.engine = engine.Engine(self, data.inputs)

    def execute(self) -> None:
        self.engine.execute()

    def spoil(self) -> None:
        for name in self._expected:
            self.engine.arrays[name].fill(-1)
        self.synchronise()

    def check(self) -> Check:
        from workloads.cuda import cupy

        found = [difference(cupy, self.engine.arrays[name], values) for name, values in self._expected.items()]
        return Check(float(np.max(found)), self._cpu_time_s)

    def time_in_detail(self) -> None:
        self.engine.time_each_step()

    def timeline(self) -> list[Span]:
        return self.engine.timeline()
