import functools
import time
from collections.abc import Callable

import numpy as np

from workloads.base import Check, Cost, Param, Span, Workload
from workloads.data import Source, difference
from workloads.products import FORMATS, Multiplier, checked_rows


class Decode(Workload):
    """A language model's decoding step: a batch of vectors times large weights; bandwidth-bound at small batches."""

    PARAMS = {
        "n": Param(8192, "rows and columns of a layer's weights", high=65536),
        "layers": Param(8, "weight matrices", high=1024),
        "batch": Param(1, "sequences that each get a token", high=8192),
        "precision": Param("fp16", "number format", choices=("fp16", "bf16", "fp32")),
    }
    METRICS = ("tokens_per_s", "energy_per_token_j")
    """The second is added by whoever meters the run."""

    def cost(self) -> Cost:
        p = self.p
        moved_bytes = p.layers * p.n * (p.n + 2 * p.batch) * FORMATS[p.precision].size_bytes
        return Cost(2 * p.layers * p.batch * p.n**2, moved_bytes, p.precision, launches=p.layers)

    def device_bytes(self) -> int:
        return int(self.cost().bytes)

    def rates(self, time_s: float) -> dict[str, float]:
        return super().rates(time_s) | {"tokens_per_s": self.p.batch / time_s}

    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """Each layer's input, and the first layer's weights with a row for each output.

        Layer k has those rows rotated by k, so that the host draws one matrix however large the model is.
        """
        p = self.p
        source = Source(p)
        numbers = FORMATS[p.precision]
        return numbers.draw(source, (p.layers, p.batch, p.n)), numbers.draw(source, (p.n, p.n), bound=p.n**-0.5)

    def reference(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        numbers = FORMATS[self.p.precision]
        products = np.tensordot(numbers.decode(inputs), numbers.decode(weights), (2, 1))
        return np.stack([np.roll(product, layer, axis=1) for layer, product in enumerate(products)])

    def prepare(self) -> None:
        from workloads import cuda

        cuda.start(self.device_bytes(), blas=True)
        self._multiply = Multiplier(self.p.precision)
        self.tolerance = FORMATS[self.p.precision].tolerance
        inputs, weights = self.operands()
        with self.stats.setting_up("allocate"):
            self.inputs, self.outputs = (cuda.allocate(inputs.shape, inputs.dtype) for _ in range(2))
            self.weights = cuda.allocate((self.p.layers, *weights.shape), weights.dtype)
        with self.stats.setting_up("initialise"):
            self.inputs.set(inputs)
            for layer in range(self.p.layers):
                self.weights[layer].set(np.roll(weights, layer, axis=0))
        self._layers = list(zip(self.inputs, self.weights, self.outputs, strict=True))
        if self.p.validate:
            began_s = time.perf_counter()
            self._expected = self.reference(inputs[:, checked_rows(self.p.batch)], weights)
            self._cpu_time_s = time.perf_counter() - began_s

    def execute(self, mark: Callable[[str], None] = lambda _: None) -> None:
        for layer in self._layers:
            self._multiply(*layer, transpose_b=True)
            mark("layer")
        self.stats.count("kernels", self.p.layers)

    def time_in_detail(self) -> None:
        from workloads import cuda

        for layer in self._layers:
            launch = functools.partial(self._multiply, *layer, transpose_b=True)
            self.stats.add_kernel("layer", *cuda.time_launch(launch))

    def timeline(self) -> list[Span]:
        from workloads import cuda

        return cuda.spans_between_marks(self.execute)

    def spoil(self) -> None:
        self.outputs.fill(0)

    def check(self) -> Check:
        found = FORMATS[self.p.precision].decode(self.outputs[:, checked_rows(self.p.batch)].get())
        return Check(difference(np, found, self._expected), self._cpu_time_s)
