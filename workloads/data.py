"""Input data, and the comparison of results."""

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Array = Any
"""NumPy's or CuPy's; CuPy has no type hints."""
Arrays = dict[str, Array]
Buffers = dict[str, tuple[tuple[int, ...], str]]
"""The shape and type of each array."""

_PERIOD = 1021
"""Of the fixed pattern. It is prime, so that it lines up with no row, block or warp."""
_CHUNK = 1 << 26
"""Elements compared at once, which bounds the memory that a comparison takes."""


class Source:
    """Seeded random numbers, or a fixed pattern. Neither is constant, because power depends on bits that toggle."""

    def __init__(self, p: SimpleNamespace) -> None:
        self._fixed = p.input == "fixed"
        self._drawn = 0
        self.rng = np.random.default_rng(0 if self._fixed else p.seed)

    def uniform(self, shape: int | Sequence[int], low: float = 0, high: float = 1, dtype: Any = np.float32) -> Array:
        self._drawn += 1
        if self._fixed:
            stride = 37 * self._drawn + 300  # any will do, as long as each array gets another
            pattern = (np.arange(_PERIOD) * stride + self._drawn) % _PERIOD / _PERIOD
            values = np.resize(pattern.astype(dtype), shape)
        else:
            values = self.rng.random(shape, dtype=dtype)
        values *= high - low
        values += low
        return values


def difference(xp: ModuleType, found: Array, expected: Array) -> float:
    """The largest error over the largest expected value; for labels, the share that differ. NaN if any is NaN."""
    found, expected = found.ravel(), expected.ravel()
    if expected.dtype.kind == "i":
        return float(xp.mean(found != expected))
    chunks = [slice(start, start + _CHUNK) for start in range(0, expected.size, _CHUNK)]
    error = np.max([float(xp.abs(found[chunk] - expected[chunk]).max()) for chunk in chunks])
    largest = max(float(xp.abs(expected[chunk]).max()) for chunk in chunks)
    return float(error / largest) if largest else float(error)


def host_libraries() -> SimpleNamespace:
    """What a reference is written against. With CuPy's counterparts, the same code is the idiomatic GPU version."""
    from scipy import ndimage, sparse, special

    return SimpleNamespace(xp=np, sparse=sparse, ndimage=ndimage, special=special)
