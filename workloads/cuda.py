"""The thin layer over CuPy that all workloads share. Only workers import it."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workloads.data import Array
from workloads.prerequisites import check_card, ensure_kernel_cache
from workloads.source import Defines, compile_options, kernel_source
from workloads.spans import Span

ensure_kernel_cache()
_began_s = time.perf_counter()
import cupy  # noqa: E402

STARTUP_S = {"import_cupy": time.perf_counter() - _began_s}
runtime = cupy.cuda.runtime
DEVICE_SHARE = 0.98
"""Of the free memory, leaving some for kernels and the driver."""
MANAGED_SHARE = 0.5
"""Managed memory never fails to allocate: it pages, and slows everything on the node."""


def _once(name: str, action: Callable[[], Any]) -> None:
    if name not in STARTUP_S:
        began_s = time.perf_counter()
        action()
        STARTUP_S[name] = time.perf_counter() - began_s


def start(needed_bytes: int, managed: bool = False, blas: bool = False) -> None:
    """Create the context and check that the workload fits."""
    _once("cuda_context", lambda: runtime.free(0))
    check_card(runtime.runtimeGetVersion(), int(cupy.cuda.Device().compute_capability))
    if blas:
        _once("cublas", lambda: cupy.cuda.Device().cublas_handle)
    cupy.get_default_memory_pool().free_all_blocks()
    room_bytes = runtime.memGetInfo()[0] * (MANAGED_SHARE if managed else DEVICE_SHARE)
    if needed_bytes > room_bytes:
        kind = "half of the free memory, the limit for managed memory," if managed else "the GPU's free memory"
        raise MemoryError(
            f"this needs {needed_bytes / 2**30:.1f} GiB and {kind} is {room_bytes / 2**30:.1f}. Choose a smaller size"
        )


def synchronise() -> None:
    runtime.deviceSynchronize()


@functools.cache
def _module(path: Path, options: tuple[str, ...]) -> Any:
    return cupy.RawModule(code=kernel_source(path), options=options)


def kernel(path: Path, name: str, defines: Defines | None = None) -> Any:
    return _module(path, compile_options(defines or {})).get_function(name)


def allocate(shape: Sequence[int], dtype: Any, managed: bool = False) -> Array:
    """An array straight from the driver, so that allocating and freeing are real and not a pool's."""
    size_bytes = max(1, math.prod(shape)) * np.dtype(dtype).itemsize
    memory = cupy.cuda.ManagedMemory(size_bytes) if managed else cupy.cuda.Memory(size_bytes)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def pinned(values: np.ndarray) -> np.ndarray:
    """A page-locked copy of a host array."""
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(1, values.nbytes)), 0)
    copy = np.frombuffer(memory, values.dtype, values.size).reshape(values.shape)
    copy[...] = values
    return copy


def elapsed_s(begin: Any, end: Any) -> float:
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(begin, end)) / 1000


def time_launch(launch: Callable[[], object], stream: Any = None) -> tuple[float, float]:
    """How long some work takes by the device's clock, and by the host's."""
    begin, end = cupy.cuda.Event(), cupy.cuda.Event()
    began_s = time.perf_counter()
    begin.record(stream)
    launch()
    end.record(stream)
    return elapsed_s(begin, end), time.perf_counter() - began_s


def spans_between_marks(work: Callable[[Callable[[str], None]], object]) -> list[Span]:
    """The timeline of work on one stream, which calls `mark(name)` after each thing that it queues."""
    stream = cupy.cuda.get_current_stream()
    origin = stream.record()
    marks = []
    work(lambda name: marks.append((name, stream.record())))
    ends_s = [0.0, *(elapsed_s(origin, event) for _, event in marks)]
    return [Span(name, 0, *times_s) for (name, _), times_s in zip(marks, itertools.pairwise(ends_s), strict=True)]
