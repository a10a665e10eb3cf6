"""Carrying out a blocked product's moves on the device."""

import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from cupy import cublas

from workloads import cuda
from workloads.cuda import cupy
from workloads.tiles import Tile

if TYPE_CHECKING:
    from workloads.blocked_gemm import BlockedGemm

KERNELS = ("rows_to_starts", "sparse_to_dense", "dense_to_sparse", "sparse_times_dense")


class TileEngine:
    """A tile is a list of arrays: [values] when dense, [rows or starts, columns, values] when sparse."""

    def __init__(self, workload: "BlockedGemm", full: dict[Tile, np.ndarray]) -> None:
        self._workload, self._stats, self._size = weakref.proxy(workload), workload.stats, workload.p.tile
        self._moves = workload.plan()
        self._mark: Callable[[str], None] | None = None
        self._detailed, self._operation, self._last_s = False, "", 0.0
        with self._stats.setting_up("compile"):
            self._kernels = {name: cuda.kernel(workload.kernel_file(), name) for name in KERNELS}
        self.host: dict[Tile, list[np.ndarray]] = {}
        self._device: dict[Tile, list[Any]] = {}
        with self._stats.setting_up("initialise"):
            for tile in workload.tiles:
                arrays = [full[tile] if tile in full else np.zeros((self._size,) * 2, np.float32)]
                if workload.kind(tile) == "sparse":
                    rows, columns = np.nonzero(arrays[0])
                    arrays = [rows.astype(np.int32), columns.astype(np.int32), arrays[0][rows, columns]]
                self.host[tile] = [cuda.pinned(array) for array in arrays]

    def _did(self, part: str) -> None:
        """Count the part just queued. The detailed pass also waits for it, and times it under its operation."""
        self._stats.count(part)
        if self._mark:
            self._mark(self._operation if part == "kernels" else part.replace("_", " "))
        if self._detailed:
            cuda.synchronise()
            began_s, self._last_s = self._last_s, time.perf_counter()
            self._stats.operations[self._operation][part].add(self._last_s - began_s)

    def _new(self, shape: tuple[int, ...], dtype: Any, zeroed: bool = False) -> Any:
        array = cupy.empty(shape, dtype)
        self._did("allocate")
        if zeroed:
            array.data.memset_async(0, array.nbytes)
            self._did("memset")
        return array

    def _free(self, arrays: list[Any]) -> None:
        while arrays:
            arrays.pop()
            self._did("free")

    def _launch(self, kernel: str, blocks: int, *arrays: Any) -> None:
        self._kernels[kernel]((blocks,), (256,), (*arrays, np.int32(self._size), np.int32(self._workload.per_row)))

    def _convert(self, part: str, kernel: str, *arrays: Any) -> None:
        self._launch(kernel, self._size // 8 + 1, *arrays)
        self._did(part)
        self._stats.count("kernels")

    def _load(self, tile: Tile) -> list[Any]:
        size, kind, as_csr = self._size, self._workload.kind(tile), self._workload.is_csr(tile)
        if tile[0] == "c":  # a result is evicted only when it is complete, so it is never loaded twice
            return [self._new((size, size), np.float32, zeroed=True)]
        held = [self._new(array.shape, array.dtype) for array in self.host[tile]]
        for target, array in zip(held, self.host[tile], strict=True):
            target.data.copy_from_host_async(array.ctypes.data, array.nbytes)
        self._did("to_device")
        spent = []
        if kind == "sparse":
            spent.append(held[0])
            held[0] = self._new((size + 1,), np.int32)
            self._convert("sparse_to_sparse", "rows_to_starts", spent[0], held[0])
            if not as_csr:
                spent, held = spent + held, [self._new((size, size), np.float32, zeroed=True)]
                self._convert("sparse_to_dense", "sparse_to_dense", *spent[1:], held[0])
        elif as_csr:
            entries = (size * self._workload.per_row,)
            spent, held = (
                held,
                [self._new((size + 1,), np.int32), self._new(entries, np.int32), self._new(entries, np.float32)],
            )
            self._convert("dense_to_sparse", "dense_to_sparse", spent[0], *held)
        self._free(spent)
        return held

    def _multiply(self, a: list[Any], b: list[Any], c: list[Any]) -> None:
        if len(a) == 1:  # cuBLAS is column-major, and (AB)ᵀ = BᵀAᵀ
            cublas.gemm("N", "N", b[0].T, a[0].T, out=c[0].T, beta=1.0)
        else:
            self._launch("sparse_times_dense", self._size, *a, b[0], c[0])
        self._did("kernels")

    def _drop(self, tile: Tile) -> None:
        if tile[0] == "c":
            target = self.host[tile][0]
            self._device[tile][0].data.copy_to_host_async(target.ctypes.data, target.nbytes)
            self._did("from_device")
        self._free(self._device.pop(tile))

    def execute(self, detailed: bool = False, mark: Callable[[str], None] | None = None) -> None:
        self._detailed, self._mark, self._last_s = detailed, mark, time.perf_counter()
        for action, tiles in self._moves:
            self._operation = action
            if action == "load":
                self._device[tiles[0]] = self._load(tiles[0])
            elif action == "multiply":
                self._operation = "sparse product" if self._workload.is_csr(tiles[0]) else "dense product"
                self._multiply(*(self._device[tile] for tile in tiles))
            else:
                self._drop(tiles[0])
                self._stats.count("evict", action == "evict")
