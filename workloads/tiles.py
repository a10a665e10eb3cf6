"""The order of work for a blocked product under a memory budget. It needs no GPU."""

from collections.abc import Iterator
from typing import NamedTuple

Tile = tuple[str, int, int]


class Move(NamedTuple):
    action: str
    """One of load, evict, multiply and flush."""
    tiles: tuple[Tile, ...]


def products(count: int) -> list[tuple[Tile, Tile, Tile]]:
    """Every tile product, snaking along j and k so that the tiles used last are the first to be used again."""
    order = []
    for i in range(count):
        for turn, j in enumerate(range(count)[:: -1 if i % 2 else 1]):
            ks = range(count)[:: -1 if (i * count + turn) % 2 else 1]
            order += [(("a", i, k), ("b", k, j), ("c", i, j)) for k in ks]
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
        for tile in (tile for tile in tiles if tile not in resident):
            while sum(resident.values()) + size_bytes[tile] > budget_bytes:
                victim = max((other for other in resident if other not in tiles), key=lambda other: uses[other][-1])
                del resident[victim]
                yield Move("evict", (victim,))
            resident[tile] = size_bytes[tile]
            yield Move("load", (tile,))
        yield Move("multiply", tiles)
        for tile in tiles:
            uses[tile].pop()
    yield from (Move("flush", (tile,)) for tile in resident)
