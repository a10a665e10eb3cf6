"""Carrying out a blocked product's moves on the device."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cupy import cublas
from numpy.typing import DTypeLike

from workloads import cuda
from workloads.cuda import cupy
from workloads.data import Array
from workloads.stats import Stats
from workloads.tiles import Action, Move, Storage, Tile, Tiling

KERNELS = ("rows_to_starts", "sparse_to_dense", "dense_to_sparse", "sparse_times_dense")
BLOCK_THREADS = 256
ROWS_PER_BLOCK = BLOCK_THREADS // 32
"""A conversion gives each row a warp."""


class TileEngine:
    """A tile is a list of arrays: [values] when dense, [rows or starts, columns, values] when sparse."""

    def __init__(
        self, tiling: Tiling, moves: list[Move], operands: dict[Tile, np.ndarray], kernel_file: Path, stats: Stats
    ) -> None:
        self._tiling = tiling
        self._moves = moves
        self._stats = stats
        self._shape = (tiling.size, tiling.size)
        self._mark: Callable[[str], None] | None = None
        self._detailed = False
        self._operation = ""
        self._last_s = 0.0
        with stats.setting_up("compile"):
            self._kernels = {name: cuda.kernel(kernel_file, name) for name in KERNELS}
        self._device: dict[Tile, list[Array]] = {}
        with stats.setting_up("initialise"):
            self._host = {tile: self._pinned(tile, operands) for tile in tiling.tiles()}

    def _pinned(self, tile: Tile, operands: dict[Tile, np.ndarray]) -> list[np.ndarray]:
        values = operands[tile] if tile in operands else np.zeros(self._shape, np.float32)
        if self._tiling.storage(tile) != Storage.SPARSE:
            return [cuda.pinned(values)]
        rows, columns = np.nonzero(values)
        arrays = (rows.astype(np.int32), columns.astype(np.int32), values[rows, columns])
        return [cuda.pinned(array) for array in arrays]

    def results(self) -> dict[Tile, np.ndarray]:
        """The host's tiles of C."""
        return {tile: self._host[tile][0] for tile in self._tiling.tiles("c")}

    def _did(self, part: str) -> None:
        """Count the part just queued. The detailed pass also waits for it, and times it under its operation."""
        self._stats.count(part)
        if self._mark:
            self._mark(self._operation if part == "kernels" else part.replace("_", " "))
        if self._detailed:
            cuda.synchronise()
            now_s = time.perf_counter()
            self._stats.operations[self._operation][part].add(now_s - self._last_s)
            self._last_s = now_s

    def _new(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = cupy.empty(shape, dtype)
        self._did("allocate")
        return array

    def _new_zeros(self) -> Array:
        array = self._new(self._shape, np.float32)
        array.data.memset_async(0, array.nbytes)
        self._did("memset")
        return array

    def _new_row_starts(self) -> Array:
        return self._new((self._tiling.size + 1,), np.int32)

    def _free(self, arrays: list[Array]) -> None:
        while arrays:
            arrays.pop()
            self._did("free")

    def _launch(self, kernel: str, blocks: int, *arrays: Array) -> None:
        sizes = (np.int32(self._tiling.size), np.int32(self._tiling.per_row))
        self._kernels[kernel]((blocks,), (BLOCK_THREADS,), (*arrays, *sizes))

    def _convert(self, part: str, kernel: str, *arrays: Array) -> None:
        self._launch(kernel, self._tiling.size // ROWS_PER_BLOCK + 1, *arrays)
        self._did(part)
        self._stats.count("kernels")

    def _upload(self, tile: Tile) -> list[Array]:
        held = [self._new(array.shape, array.dtype) for array in self._host[tile]]
        for target, array in zip(held, self._host[tile], strict=True):
            target.data.copy_from_host_async(array.ctypes.data, array.nbytes)
        self._did("to_device")
        return held

    def _load(self, tile: Tile) -> list[Array]:
        if tile.matrix == "c":  # a result is evicted only when it is complete, so it is never loaded twice
            return [self._new_zeros()]
        held = self._upload(tile)
        spent: list[Array] = []
        if self._tiling.storage(tile) == Storage.SPARSE:
            spent.append(held[0])
            held[0] = self._new_row_starts()
            self._convert("sparse_to_sparse", "rows_to_starts", spent[0], held[0])
            if not self._tiling.is_csr(tile):
                spent += held
                held = [self._new_zeros()]
                self._convert("sparse_to_dense", "sparse_to_dense", *spent[1:], held[0])
        elif self._tiling.is_csr(tile):
            entries = (self._tiling.size * self._tiling.per_row,)
            spent = held
            held = [self._new_row_starts(), self._new(entries, np.int32), self._new(entries, np.float32)]
            self._convert("dense_to_sparse", "dense_to_sparse", spent[0], *held)
        self._free(spent)
        return held

    def _multiply(self, a: Tile, b: Tile, c: Tile) -> None:
        left, (right,), (result,) = self._device[a], self._device[b], self._device[c]
        if self._tiling.is_csr(a):
            self._operation = "sparse product"
            self._launch("sparse_times_dense", self._tiling.size, *left, right, result)
        else:
            self._operation = "dense product"
            cublas.gemm("N", "N", right.T, left[0].T, out=result.T, beta=1.0)  # it is column-major, and (AB)ᵀ = BᵀAᵀ
        self._did("kernels")

    def _drop(self, tile: Tile) -> None:
        if tile.matrix == "c":
            target = self._host[tile][0]
            self._device[tile][0].data.copy_to_host_async(target.ctypes.data, target.nbytes)
            self._did("from_device")
        self._free(self._device.pop(tile))

    def execute(self, detailed: bool = False, mark: Callable[[str], None] | None = None) -> None:
        self._detailed = detailed
        self._mark = mark
        self._last_s = time.perf_counter()
        for action, tiles in self._moves:
            self._operation = action.value
            match action:
                case Action.LOAD:
                    self._device[tiles[0]] = self._load(tiles[0])
                case Action.MULTIPLY:
                    self._multiply(*tiles)
                case Action.EVICT:
                    self._drop(tiles[0])
                    self._stats.count("evict")
                case Action.FLUSH:
                    self._drop(tiles[0])
