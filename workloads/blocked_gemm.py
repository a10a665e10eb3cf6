import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workloads.base import Check, Cost, Param, Span, Workload
from workloads.data import Source, difference
from workloads.tiles import Move, Storage, Tile, Tiling, moves

MOST_TILES_WIDE = 32
"""The plan holds a move for each product, and their number is the cube of this."""
CONVERSION_TILES = 3
"""Room beside the budget, for a tile that is held in two forms while it is converted."""


class BlockedGemm(Workload):
    """A blocked product of dense and sparse tiles under a device-memory budget, with evictions and conversions."""

    PARAMS = {
        "n": Param(4096, "rows and columns; rounded up to whole tiles", high=100_000),
        "tile": Param(1024, "rows and columns of a tile", high=16384),
        "density": Param(0.01, "share of a sparse tile that is not zero", low=0, high=0.3),
        "budget_tiles": Param(12, "device memory for tiles, in dense tiles", low=4),
    }

    def __init__(self, params: Mapping[str, Any]) -> None:
        super().__init__(params)
        count = math.ceil(self.p.n / self.p.tile)
        if count > MOST_TILES_WIDE:
            raise ValueError(f"n is {count} tiles wide and the limit is {MOST_TILES_WIDE}; choose a larger tile")
        self.tiling = Tiling(count, self.p.tile, per_row=max(1, round(self.p.density * self.p.tile)))

    def kernel_file(self) -> Path:
        return Path(__file__).with_suffix(".cu")

    def plan(self) -> list[Move]:
        tiling = self.tiling
        sizes = {tile: tiling.device_bytes(tile) for tile in tiling.tiles()}
        return list(moves(tiling.count, sizes, self.p.budget_tiles * tiling.dense_bytes))

    def cost(self) -> Cost:
        tiling = self.tiling
        entries_per_row = sum(tiling.per_row if tiling.is_csr(tile) else tiling.size for tile in tiling.tiles("a"))
        moved_bytes = sum(map(tiling.host_bytes, tiling.tiles()))
        flops = 2 * entries_per_row * tiling.size**2 * tiling.count
        return Cost(flops, moved_bytes, launches=tiling.count**3, link_bytes=moved_bytes)

    def device_bytes(self) -> int:
        resident = min(self.p.budget_tiles, len(self.tiling.tiles()))
        return (resident + CONVERSION_TILES) * self.tiling.dense_bytes

    def operands(self) -> dict[Tile, np.ndarray]:
        """Every tile of A and B in full."""
        source = Source(self.p)
        return {tile: self._draw(tile, source) for tile in self.tiling.tiles("ab")}

    def _draw(self, tile: Tile, source: Source) -> np.ndarray:
        size, per_row = self.tiling.size, self.tiling.per_row
        if self.tiling.storage(tile) == Storage.DENSE:
            return source.uniform((size, size), -1, 1)
        stride = size // per_row
        columns = np.arange(per_row) * stride + source.rng.integers(0, stride, (size, per_row))
        values = np.zeros((size, size), np.float32)
        np.put_along_axis(values, columns, source.uniform((size, per_row), 0.1, 1), axis=1)
        return values

    def _joined(self, matrix: str, full: Mapping[Tile, np.ndarray]) -> np.ndarray:
        side = range(self.tiling.count)
        return np.block([[full[Tile(matrix, i, j)] for j in side] for i in side])

    def reference(self, full: dict[Tile, np.ndarray]) -> np.ndarray:
        return self._joined("a", full).astype(np.float64) @ self._joined("b", full).astype(np.float64)

    def prepare(self) -> None:
        from workloads import cuda
        from workloads.tile_engine import TileEngine

        cuda.start(self.device_bytes(), blas=True)
        full = self.operands()
        self.engine = TileEngine(self.tiling, self.plan(), full, self.kernel_file(), self.stats)
        if self.p.validate:
            began_s = time.perf_counter()
            self._expected = self.reference(full)
            self._cpu_time_s = time.perf_counter() - began_s

    def execute(self) -> None:
        self.engine.execute()

    def time_in_detail(self) -> None:
        self.engine.execute(detailed=True)

    def timeline(self) -> list[Span]:
        from workloads import cuda

        return cuda.spans_between_marks(lambda mark: self.engine.execute(mark=mark))

    def spoil(self) -> None:
        for values in self.engine.results().values():
            values.fill(-1)

    def check(self) -> Check:
        found = self._joined("c", self.engine.results())
        return Check(difference(np, found, self._expected), self._cpu_time_s)
