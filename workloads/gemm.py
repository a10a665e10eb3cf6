import time

import numpy as np

from workloads.base import Check, Cost, Param, Workload
from workloads.data import Source, difference

TYPES = {"fp64": "float64", "fp32": "float32", "tf32": "float32", "fp16": "float16"}
TOLERANCES = {"fp64": 1e-11, "fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3}
CHECKED_ROWS = 32


class Gemm(Workload):
    """Dense matrix product through cuBLAS; compute-bound."""

    PARAMS = {
        "n": Param(8192, "rows and columns", high=200_000),
        "precision": Param("fp64", "number format", choices=tuple(TYPES)),
    }

    def cost(self) -> Cost:
        size = np.dtype(TYPES[self.p.precision]).itemsize
        return Cost(2 * self.p.n**3, 3 * self.p.n**2 * size, self.p.precision)

    def device_bytes(self) -> int:
        return int(self.cost().bytes)

    def prepare(self) -> None:
        from workloads import cuda
        from workloads.cuda import cupy

        cuda.start(self.device_bytes(), blas=True)
        n, precision = self.p.n, self.p.precision
        source = Source(self.p)
        self.tolerance = TOLERANCES[precision]
        drawn = np.float64 if precision == "fp64" else np.float32
        a, b = (source.uniform((n, n), -1, 1, drawn).astype(TYPES[precision], copy=False) for _ in "ab")
        with self.stats.setting_up("allocate"):
            self.a, self.b, self.c = (cuda.allocate((n, n), TYPES[precision]) for _ in "abc")
        with self.stats.setting_up("initialise"):
            self.a.set(a)
            self.b.set(b)
        kinds = cupy._core._routines_linalg
        kinds.set_compute_type(
            np.float32, kinds.COMPUTE_TYPE_TF32 if precision == "tf32" else kinds.COMPUTE_TYPE_DEFAULT
        )
        self._matmul = cupy.matmul
        if self.p.validate:
            # The whole product would take the CPU minutes. These rows still use all of B.
            self._rows = np.unique(np.linspace(0, n - 1, CHECKED_ROWS).astype(int))
            began_s = time.perf_counter()
            self._expected = a[self._rows].astype(np.float64) @ b.astype(np.float64, copy=False)
            self._cpu_time_s = time.perf_counter() - began_s

    def execute(self) -> None:
        self._matmul(self.a, self.b, out=self.c)
        self.stats.count("kernels")

    def time_in_detail(self) -> None:
        from workloads import cuda

        self.stats.add_kernel("gemm", *cuda.time_launch(self.execute))

    def spoil(self) -> None:
        self.c.fill(-1)

    def check(self) -> Check:
        return Check(difference(np, self.c[self._rows].get(), self._expected), self._cpu_time_s)
