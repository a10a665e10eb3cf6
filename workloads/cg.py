from types import SimpleNamespace

import numpy as np

from workloads.base import Cost, Param
from workloads.data import Source
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write, zero


class Cg(Pipeline):
    """Conjugate gradient on a sparse, symmetric CSR system, in double precision."""

    PARAMS = {
        "n": Param(1 << 20, "unknowns", high=100_000_000),
        "iterations": Param(20, "solver iterations", high=500),
        "bands": Param(4, "bands on either side of the diagonal", high=10),
    }
    tolerance = 1e-8

    @property
    def _entries(self) -> int:
        return self.p.n * (2 * self.p.bands + 1)

    def buffers(self) -> Buffers:
        vectors = dict.fromkeys(("b", "x", "r", "p", "ap"), ((self.p.n,), "float64"))
        sums = dict.fromkeys(("rr", "pap"), ((self.p.iterations + 1,), "float64"))
        matrix = {"values": ((self._entries,), "float64"), "columns": ((self._entries,), "int32")}
        return {**vectors, **sums, **matrix, "starts": ((self.p.n + 1,), "int32")}

    def inputs(self, source: Source) -> Arrays:
        """A weighted graph Laplacian plus a small diagonal, which makes it positive definite."""
        n, bands = self.p.n, self.p.bands
        rows = np.arange(n, dtype=np.int32)
        columns, values = np.empty((n, 2 * bands + 1), np.int32), np.empty((n, 2 * bands + 1))
        columns[:, bands] = rows
        values[:, bands] = 0.05
        for band in range(1, bands + 1):
            offset = band**5 % n  # near and far neighbours, as in a mesh
            weight = source.uniform(n, 0.5, 1, np.float64)
            columns[:, bands + band] = (rows + offset) % n
            values[:, bands + band] = -weight
            columns[:, bands - band] = (rows - offset) % n
            values[:, bands - band] = -np.roll(weight, offset)
            values[:, bands] += weight + np.roll(weight, offset)
        starts = np.arange(n + 1, dtype=np.int32) * (2 * bands + 1)
        b = source.uniform(n, 0.1, 1, np.float64)
        return {"values": values.ravel(), "columns": columns.ravel(), "starts": starts, "b": b}

    def steps(self) -> list[Step]:
        n = self.p.n
        matrix = (read("starts"), read("columns"), read("values"))
        threads = max(2, n // 8)
        steps = [
            zero("rr"),
            zero("pap"),
            zero("x"),
            Step("begin", (read("b"), write("r"), write("p"), write("rr", 0), n), threads),
        ]
        for k in range(self.p.iterations):
            ratio = (read("rr", k), read("pap", k))
            residual = (*ratio, read("ap"), write("r"), write("rr", k + 1), n)
            direction = (read("rr", k + 1), read("rr", k), read("r"), write("p"), n)
            steps += [
                Step("multiply", (*matrix, read("p"), write("ap"), write("pap", k), n), max(2, n // 2)),
                Step("update_residual", residual, threads, updates=("r",)),
                Step("update_solution", (*ratio, read("p"), write("x"), n), threads, updates=("x",)),
                Step("update_direction", direction, threads, updates=("p",)),
            ]
        return steps

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        matrix = lib.sparse.csr_matrix((data["values"], data["columns"], data["starts"]), shape=(self.p.n,) * 2)
        x = lib.xp.zeros_like(data["b"])
        r = data["b"].copy()
        p = data["b"].copy()
        rr = r @ r
        for _ in range(self.p.iterations):
            ap = matrix @ p
            alpha = rr / (p @ ap + 1e-300)  # a solve that has converged exactly leaves 0 / 0
            x += alpha * p
            r -= alpha * ap
            previous = rr
            rr = r @ r
            p = r + rr / (previous + 1e-300) * p
        return {"x": x}

    def work(self) -> Cost:
        # Each iteration reads the matrix, and reads and writes x, r and p.
        each_bytes = 12 * self._entries + (4 + 6 * 8) * self.p.n
        return Cost((2 * self._entries + 10 * self.p.n) * self.p.iterations, each_bytes * self.p.iterations, "fp64")
