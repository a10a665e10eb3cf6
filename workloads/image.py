import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from workloads.base import Cost, Param
from workloads.data import Array, Source
from workloads.pipeline import EXECUTION, Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write, zero
from workloads.source import Defines

BLURS = {"small": (1, 1.0), "large": (3, 2.0), "soft": (2, 1.5)}
"""Radius and sigma."""
SHARPENING = 0.5
WIDEST_LOAD = 4
"""In floats."""


class Image(Pipeline):
    """Three Gaussian blurs, Sobel edges, range extension, an unsharp mask and masked blends."""

    PARAMS = {"n": Param(4096, "width and height in pixels", low=2, high=40_000)}
    SHARED = EXECUTION | {
        "block_x": Param(32, "width of a 2-D block", high=1024),
        "block_y": Param(4, "height of a 2-D block", high=1024),
    }

    def __init__(self, params: Mapping[str, Any]) -> None:
        super().__init__(params)
        if not 32 <= self.p.block_x * self.p.block_y <= 1024:
            raise ValueError(f"block_x × block_y must be from 32 to 1024, not {self.p.block_x * self.p.block_y}")

    @property
    def _tile(self) -> tuple[int, int]:
        """A thread's pixels across and down: as wide as aligned loads allow, and as high as its registers do."""
        width = math.gcd(self.p.n, WIDEST_LOAD)
        return width, 4 if width == WIDEST_LOAD else 8

    def defines(self) -> Defines:
        width, rows = self._tile
        return {"WIDTH": width, "ROWS": rows}

    def buffers(self) -> Buffers:
        planes = ("image", *BLURS, "small_edges", "large_edges", "result")
        return {**dict.fromkeys(planes, ((self.p.n,) * 2, "float32")), "range": ((2, 2), "uint32")}

    def inputs(self, source: Source) -> Arrays:
        return {"image": source.uniform((self.p.n,) * 2)}

    def steps(self) -> list[Step]:
        n = self.p.n
        width, rows = self._tile
        tiles = (n // width, math.ceil(n / rows))
        blurs = [Step(f"blur{r}", (read("image"), write(name), sigma, n), tiles) for name, (r, sigma) in BLURS.items()]
        edges = [
            Step("sobel", (read(name), write(f"{name}_edges"), write("range", i), n), tiles)
            for i, name in enumerate(("small", "large"))
        ]
        planes = map(read, ("image", *BLURS, "small_edges", "large_edges", "range"))
        return [
            zero("range"),
            *blurs,
            *edges,
            Step("blend", (*planes, write("result"), SHARPENING, n * n), n * n // width),
        ]

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        xp = lib.xp
        image = data["image"]

        def mask(plane: Array) -> Array:
            edges = xp.hypot(*(lib.ndimage.sobel(plane, axis, mode="nearest") for axis in (0, 1)))
            return (edges - edges.min()) / (edges.max() - edges.min() + 1e-3)

        small, large, soft = (
            lib.ndimage.gaussian_filter(image, sigma, mode="nearest", truncate=radius / sigma)
            for radius, sigma in BLURS.values()
        )
        sharp = xp.clip(image + SHARPENING * (image - soft), 0, 1)
        blended = large + mask(large) * (sharp - large)
        return {"result": small + mask(small) * (blended - small)}

    def work(self) -> Cost:
        return Cost(110 * self.p.n**2, 8 * self.p.n**2)
