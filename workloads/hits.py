from types import SimpleNamespace

import numpy as np

from workloads.base import Cost, Param
from workloads.data import Source, host_libraries
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write, zero
from workloads.source import Defines

SIDES = {"hub": ("out", "authority"), "authority": ("in", "hub")}


class Hits(Pipeline):
    """Hub and authority scores of a random graph; bound by scattered reads."""

    PARAMS = {
        "n": Param(1 << 20, "nodes", high=60_000_000),
        "degree": Param(8, "links from each node", high=32),
        "iterations": Param(10, "solver iterations", high=500),
    }

    def defines(self) -> Defines:
        """Eight threads read a whole 32-byte sector of links at once; on short rows most of them would idle."""
        return {"ROW_THREADS": 8 if self.p.degree >= 8 else 4}

    def buffers(self) -> Buffers:
        n = self.p.n
        buffers: Buffers = {"ones": ((n,), "float32")}
        for side, (way, _) in SIDES.items():
            buffers |= {f"{way}_starts": ((n + 1,), "int32"), f"{way}_links": ((n * self.p.degree,), "int32")}
            buffers |= {side: ((n,), "float32"), f"{side}_raw": ((2, n), "float32")}
            buffers[f"{side}_sum"] = ((self.p.iterations + 1,), "float64")
        return buffers

    def inputs(self, source: Source) -> Arrays:
        n, degree = self.p.n, self.p.degree
        links = source.rng.integers(0, n, n * degree, dtype=np.int32)
        starts = np.arange(n + 1, dtype=np.int32) * degree
        inward = host_libraries().sparse.csr_matrix((np.ones(n * degree, np.int8), links, starts), shape=(n, n)).tocsc()
        ours = {"out_starts": starts, "out_links": links, "ones": np.ones(n, np.float32)}
        return ours | {"in_starts": inward.indptr.astype(np.int32), "in_links": inward.indices.astype(np.int32)}

    def steps(self) -> list[Step]:
        """Both scores come from the last iteration's, so the two sides are independent branches."""
        n, last = self.p.n, self.p.iterations
        steps = [zero(f"{side}_sum") for side in SIDES]
        for k in range(1, last + 1):
            for side, (way, other) in SIDES.items():
                graph = (read(f"{way}_starts"), read(f"{way}_links"))
                scores = (read(f"{other}_raw", (k - 1) % 2) if k > 1 else read("ones"), read(f"{other}_sum", k - 1))
                results = (write(f"{side}_raw", k % 2), write(f"{side}_sum", k))
                steps.append(Step("gather", (*graph, *scores, *results, n), max(2, n // 2)))
        return steps + [
            Step(
                "normalise", (read(f"{side}_raw", last % 2), read(f"{side}_sum", last), write(side), n), max(2, n // 4)
            )
            for side in SIDES
        ]

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        weights = lib.xp.ones(len(data["out_links"]), data["ones"].dtype)
        outward, inward = (
            lib.sparse.csr_matrix((weights, data[f"{way}_links"], data[f"{way}_starts"]), shape=(self.p.n,) * 2)
            for way in ("out", "in")
        )
        hub = authority = data["ones"]
        for _ in range(self.p.iterations):
            hub, authority = outward @ authority, inward @ hub
            hub, authority = hub / hub.sum(), authority / authority.sum()
        return {"hub": hub, "authority": authority}

    def work(self) -> Cost:
        rows = 2 * self.p.iterations * self.p.n
        return Cost(rows * (self.p.degree + 2), rows * (4 * self.p.degree + 12))
