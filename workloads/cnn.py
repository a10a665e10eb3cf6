import math
from types import SimpleNamespace

from workloads.base import Cost, Param
from workloads.data import Array, Source
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write, zero
from workloads.source import Defines

CHANNELS, CLASSES = 8, 10


class Cnn(Pipeline):
    """Two towers of convolution, pooling and convolution, concatenated into a dense layer; compute-bound."""

    PARAMS = {
        "n": Param(64, "width and height of an image", low=8, high=2048),
        "batch": Param(256, "images", high=65536),
    }

    @property
    def _sides(self) -> tuple[int, int]:
        """Width after the pooling, and after the second convolution."""
        pooled = (self.p.n - 2) // 2
        return pooled, pooled - 2

    def defines(self) -> Defines:
        return {"CHANNELS": CHANNELS, "CLASSES": CLASSES, "BLOCK_THREADS": self.p.block}

    def buffers(self) -> Buffers:
        batch = self.p.batch
        pooled, side = self._sides
        shapes = {
            "images": (2, batch, 1, self.p.n, self.p.n),
            "first": (2, 1, 3, 3, CHANNELS),
            "second": (2, CHANNELS, 3, 3, CHANNELS),
            "dense": (2, CHANNELS * side * side, CLASSES),
            "pooled": (2, batch, CHANNELS, pooled, pooled),
            "features": (2, batch, CHANNELS, side, side),
            "logits": (batch, CLASSES),
        }
        return {name: (shape, "float32") for name, shape in shapes.items()}

    def inputs(self, source: Source) -> Arrays:
        shapes = self.buffers()
        weights = {name: source.uniform(shapes[name][0], -0.4, 0.5) for name in ("first", "second", "dense")}
        return weights | {"images": source.uniform(shapes["images"][0])}

    def steps(self) -> list[Step]:
        """The towers write the two halves of one buffer, which is their concatenation."""
        batch = self.p.batch
        pooled, side = self._sides
        steps = [zero("logits")]
        for t in (0, 1):
            first = (read("images", t), read("first", t), write("pooled", t), batch, self.p.n)
            second = (read("pooled", t), read("second", t), write("features", t), batch, pooled)
            steps += [
                Step("convolve_and_pool", first, max(2, batch * pooled**2)),
                Step("convolve", second, max(2, batch * side**2 // 4)),
            ]
        length = CHANNELS * side * side
        dense = (read("features"), read("dense"), write("logits"), batch, length)
        return [*steps, Step("dense", dense, 2 * math.ceil(batch / 4) * self.p.block)]

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        xp = lib.xp
        pooled, _ = self._sides

        def convolve(x: Array, weights: Array) -> Array:
            """Channels last, as nine matrix products."""
            side = x.shape[1] - 2
            offsets = ((j, i) for j in range(3) for i in range(3))
            total = sum(xp.tensordot(x[:, j : j + side, i : i + side], weights[:, j, i], 1) for j, i in offsets)
            return xp.maximum(total, 0)

        towers = []
        for t in (0, 1):
            x = convolve(data["images"][t].transpose(0, 2, 3, 1), data["first"][t])[:, : 2 * pooled, : 2 * pooled]
            x = convolve(x.reshape(-1, pooled, 2, pooled, 2, CHANNELS).max(axis=(2, 4)), data["second"][t])
            towers.append(x.transpose(0, 3, 1, 2).reshape(self.p.batch, -1))
        return {"logits": xp.concatenate(towers, axis=1) @ data["dense"].reshape(-1, CLASSES)}

    def work(self) -> Cost:
        pooled, side = self._sides
        products = 4 * pooled**2 * 9 * CHANNELS + side**2 * CHANNELS * (9 * CHANNELS + CLASSES)
        moved = self.p.batch * (2 * self.p.n**2 + CLASSES) + 2 * CHANNELS * side**2 * CLASSES
        return Cost(4 * self.p.batch * products, 4 * moved)
