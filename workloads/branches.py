"""What the vector workloads share: independent branches that each map a vector and sum it, and a join."""

from typing import ClassVar

from workloads.base import Cost, Param
from workloads.data import Source
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write, zero

CONSTANT = 2.0
PARTIAL_SUMS = 1024
"""For each branch, so that its blocks do not all add to one address."""
LENGTH = Param(1 << 25, "elements in a vector")


class Branches(Pipeline):
    """Each branch sums while it maps, so its vector is read once and written once."""

    KERNELS = "branches.cu"
    BRANCHES: ClassVar[dict[str, tuple[str, float]]] = {}
    """For each input: its kernel, and the sign with which its sum enters the result."""

    @property
    def _threads(self) -> int:
        return max(2, self.p.n // 8)

    @property
    def rounds(self) -> int:
        return getattr(self.p, "iterations", 1)

    def buffers(self) -> Buffers:
        vectors = {name + suffix: ((self.p.n,), "float32") for name in self.BRANCHES for suffix in ("", "_out")}
        return {**vectors, "sums": ((len(self.BRANCHES), PARTIAL_SUMS), "float64"), "result": ((1,), "float64")}

    def inputs(self, source: Source) -> Arrays:
        # Ranges that differ keep the sums apart, so that their difference is not mere rounding.
        return {name: source.uniform(self.p.n, 2 - i / 2, 3 - i) for i, name in enumerate(self.BRANCHES)}

    def steps(self) -> list[Step]:
        branches = [
            Step(kernel, (read(name), write(f"{name}_out"), write("sums", i), CONSTANT, sign, self.p.n), self._threads)
            for i, (name, (kernel, sign)) in enumerate(self.BRANCHES.items())
        ]
        join = Step("join", (read("sums"), write("result"), PARTIAL_SUMS * len(branches)))
        return [zero("sums"), *branches * self.rounds, join]

    def work(self) -> Cost:
        elements = self.p.n * len(self.BRANCHES) * self.rounds
        return Cost(2 * elements, 8 * elements)
