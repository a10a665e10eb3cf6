"""Input data, and the comparison of results."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

_PATTERN = 1021


class Source:
    """Seeded random numbers, or a fixed pattern. Neither is constant, because power depends on bits that toggle."""

    def __init__(self, p: SimpleNamespace) -> None:
        self._fixed = p.input == "fixed"
        self._drawn = 0
        self.rng = np.random.default_rng(0 if self._fixed else p.seed)

    def uniform(self, shape: int | Sequence[int], low: float = 0, high: float = 1, dtype: Any = np.float32) -> Any:
        self._drawn += 1
        if self._fixed:
            pattern = (np.arange(_PATTERN) * (37 * self._drawn + 300) + self._drawn) % _PATTERN / _PATTERN
            values = np.resize(pattern.astype(dtype), shape)
        else:
            values = self.rng.random(shape, dtype=dtype)
        values *= high - low
        values += low
        return values


def difference(xp: Any, found: Any, expected: Any) -> float:
    """The largest error over the largest expected value; for labels, the share that differ. NaN if any is NaN."""
    found, expected = found.ravel(), expected.ravel()
    if expected.dtype.kind == "i":
        return float(xp.mean(found != expected))
    chunks = [slice(start, start + (1 << 26)) for start in range(0, expected.size, 1 << 26)]
    error = np.max([float(xp.abs(found[chunk] - expected[chunk]).max()) for chunk in chunks])
    return float(error / (max(float(xp.abs(expected[chunk]).max()) for chunk in chunks) or 1.0))


def host_libraries() -> SimpleNamespace:
    """What a reference is written against. With CuPy's counterparts, the same code is the idiomatic GPU version."""
    from scipy import ndimage, sparse, special

    return SimpleNamespace(xp=np, sparse=sparse, ndimage=ndimage, special=special)
