import time

import numpy as np

from workloads.base import Check, Cost, Param, Workload
from workloads.data import Source, difference
from workloads.products import FORMATS, Multiplier, checked_rows


class Gemm(Workload):
    """Dense matrix product through cuBLAS; compute-bound."""

    PARAMS = {
        "n": Param(8192, "rows and columns", high=200_000),
        "precision": Param("fp64", "number format", choices=tuple(FORMATS)),
    }

    def cost(self) -> Cost:
        return Cost(2 * self.p.n**3, 3 * self.p.n**2 * FORMATS[self.p.precision].size_bytes, self.p.precision)

    def device_bytes(self) -> int:
        return int(self.cost().bytes)

    def prepare(self) -> None:
        from workloads import cuda

        cuda.start(self.device_bytes(), blas=True)
        self._multiply = Multiplier(self.p.precision)
        shape, numbers = (self.p.n, self.p.n), FORMATS[self.p.precision]
        source = Source(self.p)
        self.tolerance = numbers.tolerance
        a, b = (numbers.draw(source, shape) for _ in "ab")
        with self.stats.setting_up("allocate"):
            self.a, self.b, self.c = (cuda.allocate(shape, numbers.dtype) for _ in "abc")
        with self.stats.setting_up("initialise"):
            self.a.set(a)
            self.b.set(b)
        if self.p.validate:
            began_s = time.perf_counter()
            self._expected = numbers.decode(a[checked_rows(self.p.n)]) @ numbers.decode(b)
            self._cpu_time_s = time.perf_counter() - began_s

    def execute(self) -> None:
        self._multiply(self.a, self.b, self.c)
        self.stats.count("kernels")

    def time_in_detail(self) -> None:
        from workloads import cuda

        self.stats.add_kernel("gemm", *cuda.time_launch(self.execute))

    def spoil(self) -> None:
        self.c.fill(0)

    def check(self) -> Check:
        found = FORMATS[self.p.precision].decode(self.c[checked_rows(self.p.n)].get())
        return Check(difference(np, found, self._expected), self._cpu_time_s)
