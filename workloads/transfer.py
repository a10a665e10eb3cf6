import ctypes
import mmap
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from workloads.base import Check, Cost, Param, Span, UnsupportedError, Workload
from workloads.data import Source, difference
from workloads.pipeline import BLOCK

STRATEGIES = {
    "pageable-direct": ("pageable", False),
    "device-copy": ("pageable", True),
    "registered-zero-copy": ("registered", False),
    "pinned-zero-copy": ("pinned", False),
    "pinned-staging": ("pinned", True),
    "registered-copy": ("registered", True),
}
"""The kind of host memory, and whether the kernel works on device buffers."""
PHASES = ("allocate", "to_device", "kernel_host", "kernel_event", "from_device", "free")
_MAPPED, _PAGEABLE_ACCESS = 2, 88


def _page_aligned(values: np.ndarray) -> np.ndarray:
    """Two arrays that share a page cannot both be registered."""
    aligned = np.frombuffer(mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), values.dtype)
    aligned[:] = values
    return aligned


class Transfer(Workload):
    """Vector add from host memory to host memory, under six memory strategies."""

    PARAMS = {
        "n": Param(1 << 24, "elements in a vector"),
        "strategy": Param("device-copy", "how the data reaches the kernel", choices=tuple(STRATEGIES)),
        "kernel_repeats": Param(1, "launches between the two transfers", high=100_000),
        "block": BLOCK,
    }
    METRICS = tuple(f"{phase}_{figure}" for phase in PHASES for figure in ("s", "sd_s"))

    def kernel_file(self) -> Path:
        return Path(__file__).with_name("stream.cu")

    def cost(self) -> Cost:
        n, repeats = self.p.n, self.p.kernel_repeats
        crossings = 1 if STRATEGIES[self.p.strategy][1] else repeats
        return Cost(n * repeats, 12 * n * repeats, launches=repeats, link_bytes=12 * n * crossings)

    def device_bytes(self) -> int:
        return 12 * self.p.n * STRATEGIES[self.p.strategy][1]

    def prepare(self) -> None:
        from workloads import cuda

        cuda.start(self.device_bytes())
        if self.p.strategy == "pageable-direct" and not cuda.runtime.deviceGetAttribute(_PAGEABLE_ACCESS, 0):
            raise UnsupportedError("this platform cannot read pageable memory from a kernel (it needs HMM or ATS)")
        self._cuda, source = cuda, Source(self.p)
        with self.stats.setting_up("compile"):
            self._kernel = cuda.kernel(self.kernel_file(), "stream_add")
        with self.stats.setting_up("initialise"):
            self.arrays = [_page_aligned(source.uniform(self.p.n)) for _ in "abc"]
        began_s = time.perf_counter()
        self._expected = self.arrays[0] + self.arrays[1]
        self._cpu_time_s = time.perf_counter() - began_s

    def _acquire(self, release: ExitStack) -> tuple[list[int], list[int]]:
        """Where the host holds a, b and c, and where the kernel finds them."""
        runtime, size = self._cuda.runtime, 4 * self.p.n
        kind, on_device = STRATEGIES[self.p.strategy]

        def owned(pointer: int, free: Callable[[int], Any]) -> int:
            release.callback(free, pointer)
            return pointer

        host = [array.ctypes.data for array in self.arrays]
        if kind == "pinned":
            host = [owned(runtime.hostAlloc(size, _MAPPED), runtime.freeHost) for _ in host]
        for pointer in host if kind == "registered" else ():
            runtime.hostRegister(pointer, size, _MAPPED)
            owned(pointer, runtime.hostUnregister)
        if on_device:
            return host, [owned(runtime.malloc(size), runtime.free) for _ in host]
        return host, host if kind == "pageable" else [runtime.pointerGetAttributes(p).devicePointer for p in host]

    def _move(self, array: np.ndarray, host: int, device: int, inward: bool) -> None:
        """Between the program's own array and the kernel's view, through whatever lies between."""
        runtime, own = self._cuda.runtime, array.ctypes.data
        if inward and host != own:
            ctypes.memmove(host, own, array.nbytes)
        if STRATEGIES[self.p.strategy][1]:
            runtime.memcpy(*((device, host) if inward else (host, device)), array.nbytes, runtime.memcpyDefault)
            runtime.deviceSynchronize()
        if not inward and host != own:
            ctypes.memmove(own, host, array.nbytes)

    def execute(self, mark: Callable[[str], None] = lambda _: None) -> None:
        p, stats = self.p, self.stats
        with ExitStack() as release:
            with stats.timed("allocate"):
                host, device = self._acquire(release)
            mark("allocate")
            with stats.timed("to_device"):
                for i in (0, 1):
                    self._move(self.arrays[i], host[i], device[i], inward=True)
            mark("to device")
            arguments = (*map(np.uint64, device), np.float32(0), np.int64(p.n))
            device_s, host_s = self._cuda.time_launch(lambda: self._launch(arguments))
            stats.counters["kernel_event"].add(device_s)
            stats.counters["kernel_host"].add(host_s)
            stats.count("kernels", p.kernel_repeats)
            mark("stream_add")
            with stats.timed("from_device"):
                self._move(self.arrays[2], host[2], device[2], inward=False)
            mark("from device")
            with stats.timed("free"):
                release.close()
            mark("free")

    def _launch(self, arguments: tuple[Any, ...]) -> None:
        for _ in range(self.p.kernel_repeats):
            self._kernel((self.p.n // 4 // self.p.block + 1,), (self.p.block,), arguments)

    def time_in_detail(self) -> None:
        self.stats.reset()
        self.execute()
        took_s = {phase: tally.total_s for phase, tally in self.stats.counters.items() if tally.total_s is not None}
        self.stats.add_kernel("stream_add", took_s.pop("kernel_event"), took_s.pop("kernel_host"))
        for phase, time_s in took_s.items():
            self.stats.operations[phase]["host"].add(time_s)

    def timeline(self) -> list[Span]:
        return self._cuda.spans_between_marks(self.execute)

    def spoil(self) -> None:
        self.arrays[2][:] = -1

    def check(self) -> Check:
        return Check(difference(np, self.arrays[2], self._expected), self._cpu_time_s)

    def metrics(self) -> dict[str, float | None]:
        tallies = {phase: self.stats.counters[phase] for phase in PHASES}
        return {f"{n}_s": t.mean_s for n, t in tallies.items()} | {f"{n}_sd_s": t.sd_s for n, t in tallies.items()}
