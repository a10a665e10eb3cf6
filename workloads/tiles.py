"""The tiles of a blocked product, and the order of work under a memory budget. It needs no GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

WORD_BYTES = 4
"""Values are float32 and indices int32."""


class Tile(NamedTuple):
    matrix: str
    """In c = a × b."""
    row: int
    column: int


class Storage(StrEnum):
    """How a tile is kept on the host."""

    DENSE = "dense"
    SPARSE = "sparse"
    """As coordinates and values."""
    HOLLOW = "hollow"
    """In full, but mostly zero."""


_ROTATION = (Storage.DENSE, Storage.SPARSE, Storage.DENSE, Storage.HOLLOW)


class Action(StrEnum):
    LOAD = "load"
    MULTIPLY = "multiply"
    EVICT = "evict"
    FLUSH = "flush"


class Move(NamedTuple):
    action: Action
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class Tiling:
    count: int
    """Tiles along one side of a matrix."""
    size: int
    """Rows and columns of a tile."""
    per_row: int
    """Entries in a row of a tile that is not dense."""

    def tiles(self, matrices: str = "abc") -> list[Tile]:
        return [Tile(matrix, i, j) for matrix in matrices for i in range(self.count) for j in range(self.count)]

    def storage(self, tile: Tile) -> Storage:
        if tile.matrix == "c":
            return Storage.DENSE
        turn = tile.row + tile.column
        if tile.matrix == "b":
            turn += 1
        return _ROTATION[turn % len(_ROTATION)]

    def is_csr(self, tile: Tile) -> bool:
        """On the device, left operands are CSR where they can be. Right operands are always dense."""
        return tile.matrix == "a" and self.storage(tile) != Storage.DENSE

    @property
    def dense_bytes(self) -> int:
        return WORD_BYTES * self.size**2

    def host_bytes(self, tile: Tile) -> int:
        if self.storage(tile) == Storage.SPARSE:
            return 3 * WORD_BYTES * self.per_row * self.size  # a row, a column and a value for each entry
        return self.dense_bytes

    def device_bytes(self, tile: Tile) -> int:
        if self.is_csr(tile):
            return WORD_BYTES * (2 * self.per_row * self.size + self.size + 1)  # columns, values and row starts
        return self.dense_bytes


def products(count: int) -> list[tuple[Tile, Tile, Tile]]:
    """Every tile product, snaking along j and k so that the tiles used last are the first to be used again."""
    order = []
    js, ks = list(range(count)), list(range(count))
    for i in range(count):
        for j in js:
            order += [(Tile("a", i, k), Tile("b", k, j), Tile("c", i, j)) for k in ks]
            ks.reverse()
        js.reverse()
    return order


def moves(count: int, size_bytes: dict[Tile, int], budget_bytes: int) -> Iterator[Move]:
    """Loads, products and evictions. The order is known, so the tile needed furthest ahead is the one evicted."""
    order = products(count)
    uses: dict[Tile, list[int]] = {tile: [len(order)] for tile in size_bytes}
    for when, tiles in reversed(list(enumerate(order))):
        for tile in tiles:
            uses[tile].append(when)
    resident: dict[Tile, int] = {}
    for tiles in order:
        for tile in tiles:
            if tile in resident:
                continue
            while sum(resident.values()) + size_bytes[tile] > budget_bytes:
                victim = max((other for other in resident if other not in tiles), key=lambda other: uses[other][-1])
                del resident[victim]
                yield Move(Action.EVICT, (victim,))
            resident[tile] = size_bytes[tile]
            yield Move(Action.LOAD, (tile,))
        yield Move(Action.MULTIPLY, tiles)
        for tile in tiles:
            uses[tile].pop()
    for tile in resident:
        yield Move(Action.FLUSH, (tile,))
