import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workloads.base import Check, Cost, Param, Span, Workload
from workloads.data import Source, difference
from workloads.tiles import Move, Tile, moves

KINDS = ("dense", "sparse", "dense", "hollow")
"""How tiles are stored on the host, in rotation: full, as coordinates, or full but mostly zero."""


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
        self.count = -(-self.p.n // self.p.tile)
        if self.count > 32:
            raise ValueError(f"n is {self.count} tiles wide and the limit is 32; choose a larger tile")
        self.per_row = max(1, round(self.p.density * self.p.tile))
        self.tiles = [(name, i, j) for name in "abc" for i in range(self.count) for j in range(self.count)]
        self._dense_bytes = 4 * self.p.tile**2
        self._sparse_bytes = 4 * (2 * self.per_row * self.p.tile + self.p.tile + 1)

    def kernel_file(self) -> Path:
        return Path(__file__).with_suffix(".cu")

    def kind(self, tile: Tile) -> str:
        name, i, j = tile
        return "dense" if name == "c" else KINDS[(i + j + (name == "b")) % 4]

    def is_csr(self, tile: Tile) -> bool:
        """On the device, left operands are CSR where they can be. Right operands are always dense."""
        return tile[0] == "a" and self.kind(tile) != "dense"

    def plan(self) -> list[Move]:
        sizes = {tile: self._sparse_bytes if self.is_csr(tile) else self._dense_bytes for tile in self.tiles}
        return list(moves(self.count, sizes, self.p.budget_tiles * self._dense_bytes))

    def cost(self) -> Cost:
        tile = self.p.tile
        rows = sum(self.per_row if self.is_csr(t) else tile for t in self.tiles if t[0] == "a")
        moved = sum(12 * self.per_row * tile if self.kind(t) == "sparse" else self._dense_bytes for t in self.tiles)
        return Cost(2 * rows * tile**2 * self.count, moved, launches=self.count**3, link_bytes=moved)

    def device_bytes(self) -> int:
        return (min(self.p.budget_tiles, len(self.tiles)) + 3) * self._dense_bytes  # conversions need room too

    def operands(self) -> dict[Tile, np.ndarray]:
        """Every tile of A and B in full."""
        source, size = Source(self.p), self.p.tile
        full = {}
        for tile in (tile for tile in self.tiles if tile[0] != "c"):
            if self.kind(tile) == "dense":
                full[tile] = source.uniform((size, size), -1, 1)
                continue
            stride = size // self.per_row
            columns = np.arange(self.per_row) * stride + source.rng.integers(0, stride, (size, self.per_row))
            full[tile] = np.zeros((size, size), np.float32)
            np.put_along_axis(full[tile], columns, source.uniform((size, self.per_row), 0.1, 1), axis=1)
        return full

    def reference(self, full: dict[Tile, np.ndarray]) -> np.ndarray:
        span = range(self.count)
        a, b = (np.block([[full[name, i, j] for j in span] for i in span]).astype(np.float64) for name in "ab")
        return a @ b

    def prepare(self) -> None:
        from workloads import cuda
        from workloads.tile_engine import TileEngine

        cuda.start(self.device_bytes(), blas=True)
        full = self.operands()
        self.engine = TileEngine(self, full)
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
        for tile in self.tiles[-(self.count**2) :]:
            self.engine.host[tile][0].fill(-1)

    def check(self) -> Check:
        span = range(self.count)
        found = np.block([[self.engine.host["c", i, j][0] for j in span] for i in span])
        return Check(difference(np, found, self._expected), self._cpu_time_s)
