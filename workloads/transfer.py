import ctypes
import mmap
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workloads.base import Check, Cost, Param, Span, UnsupportedError, Workload
from workloads.data import Source, difference
from workloads.pipeline import BLOCK


class HostMemory(Enum):
    PAGEABLE = auto()
    REGISTERED = auto()
    PINNED = auto()


class Strategy(NamedTuple):
    host: HostMemory
    copies: bool
    """Whether the kernel works on device buffers, and not on the host's."""


STRATEGIES = {
    "pageable-direct": Strategy(HostMemory.PAGEABLE, copies=False),
    "device-copy": Strategy(HostMemory.PAGEABLE, copies=True),
    "registered-zero-copy": Strategy(HostMemory.REGISTERED, copies=False),
    "pinned-zero-copy": Strategy(HostMemory.PINNED, copies=False),
    "pinned-staging": Strategy(HostMemory.PINNED, copies=True),
    "registered-copy": Strategy(HostMemory.REGISTERED, copies=True),
}
PHASES = ("allocate", "to_device", "kernel_host", "kernel_event", "from_device", "free")
_MAPPED = 2  # cudaHostAllocMapped, and cudaHostRegisterMapped
_PAGEABLE_ACCESS = 88  # cudaDevAttrPageableMemoryAccess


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
    METRICS = tuple(f"{phase}_{suffix}" for phase in PHASES for suffix in ("s", "sd_s"))

    @property
    def _strategy(self) -> Strategy:
        return STRATEGIES[self.p.strategy]

    def kernel_file(self) -> Path:
        return Path(__file__).with_name("stream.cu")

    def cost(self) -> Cost:
        n, repeats = self.p.n, self.p.kernel_repeats
        crossings = 1 if self._strategy.copies else repeats
        return Cost(n * repeats, 12 * n * repeats, launches=repeats, link_bytes=12 * n * crossings)

    def device_bytes(self) -> int:
        return 12 * self.p.n if self._strategy.copies else 0

    def prepare(self) -> None:
        from workloads import cuda

        cuda.start(self.device_bytes())
        if self.p.strategy == "pageable-direct" and not cuda.runtime.deviceGetAttribute(_PAGEABLE_ACCESS, 0):
            raise UnsupportedError("this platform cannot read pageable memory from a kernel (it needs HMM or ATS)")
        self._cuda = cuda
        source = Source(self.p)
        with self.stats.setting_up("compile"):
            self._kernel = cuda.kernel(self.kernel_file(), "stream_add")
        with self.stats.setting_up("initialise"):
            self.arrays = [_page_aligned(source.uniform(self.p.n)) for _ in "abc"]
        began_s = time.perf_counter()
        self._expected = self.arrays[0] + self.arrays[1]
        self._cpu_time_s = time.perf_counter() - began_s

    def _acquire(self, release: ExitStack) -> tuple[list[int], list[int]]:
        """Where the host holds a, b and c, and where the kernel finds them."""
        runtime = self._cuda.runtime
        size = self.arrays[0].nbytes

        def owned(pointer: int, free: Callable[[int], Any]) -> int:
            release.callback(free, pointer)
            return pointer

        host = [array.ctypes.data for array in self.arrays]
        if self._strategy.host is HostMemory.PINNED:
            host = [owned(runtime.hostAlloc(size, _MAPPED), runtime.freeHost) for _ in host]
        elif self._strategy.host is HostMemory.REGISTERED:
            for pointer in host:
                runtime.hostRegister(pointer, size, _MAPPED)
                release.callback(runtime.hostUnregister, pointer)
        if self._strategy.copies:
            return host, [owned(runtime.malloc(size), runtime.free) for _ in host]
        if self._strategy.host is HostMemory.PAGEABLE:
            return host, host
        return host, [runtime.pointerGetAttributes(pointer).devicePointer for pointer in host]

    def _copy(self, target: int, source: int, size_bytes: int) -> None:
        runtime = self._cuda.runtime
        runtime.memcpy(target, source, size_bytes, runtime.memcpyDefault)
        runtime.deviceSynchronize()

    def _to_device(self, array: np.ndarray, host: int, device: int) -> None:
        """From the program's own array to the kernel's view, through whatever lies between."""
        if host != array.ctypes.data:
            ctypes.memmove(host, array.ctypes.data, array.nbytes)
        if self._strategy.copies:
            self._copy(device, host, array.nbytes)

    def _from_device(self, array: np.ndarray, host: int, device: int) -> None:
        if self._strategy.copies:
            self._copy(host, device, array.nbytes)
        if host != array.ctypes.data:
            ctypes.memmove(array.ctypes.data, host, array.nbytes)

    def execute(self, mark: Callable[[str], None] = lambda _: None) -> None:
        p = self.p
        stats = self.stats
        with ExitStack() as release:
            with stats.timed("allocate"):
                host, device = self._acquire(release)
            mark("allocate")
            with stats.timed("to_device"):
                for i in (0, 1):
                    self._to_device(self.arrays[i], host[i], device[i])
            mark("to device")
            arguments = (*map(np.uint64, device), np.float32(0), np.int64(p.n))
            device_s, host_s = self._cuda.time_launch(lambda: self._launch(arguments))
            stats.counters["kernel_event"].add(device_s)
            stats.counters["kernel_host"].add(host_s)
            stats.count("kernels", p.kernel_repeats)
            mark("stream_add")
            with stats.timed("from_device"):
                self._from_device(self.arrays[2], host[2], device[2])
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
        means = {f"{phase}_s": tally.mean_s for phase, tally in tallies.items()}
        return means | {f"{phase}_sd_s": tally.sd_s for phase, tally in tallies.items()}
