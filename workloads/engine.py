"""Running a pipeline's steps under each execution policy and kind of memory."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from workloads import cuda
from workloads.cuda import cupy
from workloads.data import Arrays, Buffers
from workloads.schedule import ZERO, Access, Step, place
from workloads.source import Defines
from workloads.spans import Span
from workloads.stats import Stats

Launch = Callable[[Any], None]
"""Queues one step on the stream that it is given."""
MOST_BLOCK_THREADS = 1024
MOST_BLOCKS_IN_2D = 65535
"""CUDA's limit along a grid's second axis."""


class Graph(Protocol):
    """What the engine needs of a `Pipeline`."""

    p: SimpleNamespace
    stats: Stats

    def steps(self) -> list[Step]: ...
    def buffers(self) -> Buffers: ...
    def kernel_file(self) -> Path: ...
    def defines(self) -> Defines: ...
    def grid_size(self, threads: int) -> int: ...


class Engine:
    def __init__(self, pipeline: Graph, inputs: Arrays) -> None:
        # Held weakly, so that dropping the workload frees the device at once.
        self._pipeline: Graph = weakref.proxy(pipeline)
        self._inputs = inputs
        self._p = pipeline.p
        self._stats = pipeline.stats
        self._steps = pipeline.steps()
        self._kernel_count = sum(step.kernel != ZERO for step in self._steps)
        self._make_streams()
        with self._stats.setting_up("compile"):
            names = {step.kernel for step in self._steps} - {ZERO}
            self._kernels = {name: cuda.kernel(pipeline.kernel_file(), name, pipeline.defines()) for name in names}
        self.arrays: Arrays = {}
        with self._stats.setting_up("allocate"):
            self._allocate()
        with self._stats.setting_up("initialise"):
            self._initialise()

    def _make_streams(self) -> None:
        """Stream 0 is the main one. Each other forks from it, unless it begins by waiting anyway, and joins it."""
        p = self._p
        self._placements = place(self._steps, p.streams == "reuse", p.parent_stream, p.read_dependencies)
        steps_on: dict[int, list[int]] = {}
        for index, placement in enumerate(self._placements):
            steps_on.setdefault(placement.stream, []).append(index)
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in steps_on]
        others = {stream: indices for stream, indices in steps_on.items() if stream != 0}
        self._forked = [
            self._streams[stream] for stream, indices in others.items() if not self._placements[indices[0]].waits_for
        ]
        self._joined = [indices[-1] for indices in others.values()]
        awaited = {*self._joined, *(index for placement in self._placements for index in placement.waits_for)}
        self._events = {index: cupy.cuda.Event(disable_timing=True) for index in awaited}
        self._fork = cupy.cuda.Event(disable_timing=True)

    def _allocate(self) -> None:
        self._graph: Any = None
        self._launches: list[Launch] = []
        while self.arrays:
            with self._stats.timed("free"):
                self.arrays.popitem()
        for name, (shape, dtype) in self._pipeline.buffers().items():
            with self._stats.timed("allocate"):
                self.arrays[name] = cuda.allocate(shape, dtype, self._p.memory == "managed")
        self._launches = [self._bind(step) for step in self._steps]

    def _upload(self, name: str) -> None:
        values = np.ascontiguousarray(self._inputs[name])
        array = self.arrays[name]
        if self._p.memory == "managed":  # written by the host, so that the pages have to migrate
            ctypes.memmove(array.data.ptr, values.ctypes.data, values.nbytes)
        else:
            array.set(values, self._streams[0])
            self._streams[0].synchronize()

    def _initialise(self) -> None:
        for name in self._inputs:
            with self._stats.timed("to_device"):
                self._upload(name)

    def _argument(self, argument: Access | int | float) -> Any:
        if not isinstance(argument, Access):
            return np.int64(argument) if isinstance(argument, int) else np.float32(argument)
        array = self.arrays[argument.buffer]
        return array if argument.slot is None else array[argument.slot : argument.slot + 1]

    def _grid_and_block(self, threads: int | tuple[int, int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        p = self._p
        if isinstance(threads, tuple):
            block = (p.block_x, p.block_y)
            wanted = (p.blocks or math.ceil(count / size) for count, size in zip(threads, block, strict=True))
            return tuple(min(blocks, MOST_BLOCKS_IN_2D) for blocks in wanted), block
        if threads == 1:
            return (1,), (MOST_BLOCK_THREADS,)
        return (self._pipeline.grid_size(threads),), (p.block,)

    def _bind(self, step: Step) -> Launch:
        arguments = tuple(map(self._argument, step.arguments))
        if step.kernel == ZERO:
            return lambda stream: arguments[0].data.memset_async(0, arguments[0].nbytes, stream)
        grid, block = self._grid_and_block(step.threads)
        kernel = self._kernels[step.kernel].kernel
        return lambda stream: kernel(grid, block, arguments, stream=stream)

    def _enqueue(self, launches: list[Launch]) -> None:
        """Fork from the first stream and join it again, so that executions follow each other."""
        main = self._streams[0]
        if self._forked:
            self._fork.record(main)
            for stream in self._forked:
                stream.wait_event(self._fork)
        for index, (launch, placement) in enumerate(zip(launches, self._placements, strict=True)):
            stream = self._streams[placement.stream]
            for parent in placement.waits_for:
                stream.wait_event(self._events[parent])
            launch(stream)
            if index in self._events:
                self._events[index].record(stream)
        for index in self._joined:
            main.wait_event(self._events[index])

    def execute(self) -> None:
        p = self._p
        main = self._streams[0]
        if p.refresh != "none":
            cuda.synchronise()
            if p.refresh == "reallocate":
                self._allocate()
            self._initialise()
        if p.prefetch and p.memory == "managed":
            for array in self.arrays.values():
                array.data.mem.prefetch(main)
        if p.policy == "sync":
            for launch in self._launches:
                launch(main)
                main.synchronize()
            self._stats.count("synchronise", len(self._launches))
        elif p.policy == "async":
            self._enqueue(self._launches)
        else:
            if self._graph is None:
                main.begin_capture()
                self._enqueue(self._launches)
                self._graph = main.end_capture()
            self._graph.launch(main)
        self._stats.count("kernels", self._kernel_count)
        if memsets := len(self._steps) - self._kernel_count:
            self._stats.count("memset", memsets)

    def execute_serially(self, mark: Callable[[str], None]) -> None:
        """On the current stream and without waiting, calling `mark(kernel)` after each step."""
        for step, launch in zip(self._steps, self._launches, strict=True):
            launch(cupy.cuda.get_current_stream())
            mark(step.kernel)

    def time_each_step(self) -> None:
        main = self._streams[0]
        for step, launch in zip(self._steps, self._launches, strict=True):
            self._stats.add_kernel(step.kernel, *cuda.time_launch(functools.partial(launch, main), main))

    def timeline(self) -> list[Span]:
        """One execution with its uploads. A graph is shown as its streams."""
        spans = []

        def traced(name: str, launch: Launch) -> Launch:
            def run(stream: Any) -> None:
                begin = stream.record()
                launch(stream)
                spans.append((name, self._streams.index(stream), begin, stream.record()))

            return run

        cuda.synchronise()
        main = self._streams[0]
        origin = main.record()
        for name in self._inputs:
            begin = main.record()
            self._upload(name)
            spans.append((f"copy {name} to device", 0, begin, main.record()))
        launches = [traced(step.kernel, launch) for step, launch in zip(self._steps, self._launches, strict=True)]
        if self._p.policy == "sync":
            for launch in launches:
                launch(main)
                main.synchronize()
        else:
            self._enqueue(launches)
        return [
            Span(name, stream, cuda.elapsed_s(origin, begin), cuda.elapsed_s(origin, end))
            for name, stream, begin, end in spans
        ]
