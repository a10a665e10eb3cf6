from types import SimpleNamespace

from workloads.base import Cost, Param
from workloads.data import Source
from workloads.pipeline import Arrays, Buffers, Pipeline
from workloads.schedule import Step, read, write

INPUTS = {"copy": "a", "scale": "a", "add": "ab", "triad": "ab"}
FLOPS = {"copy": 0, "scale": 1, "add": 1, "triad": 2}
FACTOR = 3.0


class Stream(Pipeline):
    """Copy, scale, add or triad over long vectors; bandwidth-bound."""

    PARAMS = {"n": Param(1 << 27, "elements in a vector"), "op": Param("triad", "operation", choices=tuple(INPUTS))}

    def buffers(self) -> Buffers:
        return dict.fromkeys(INPUTS[self.p.op] + "c", ((self.p.n,), "float32"))

    def inputs(self, source: Source) -> Arrays:
        return {name: source.uniform(self.p.n) for name in INPUTS[self.p.op]}

    def steps(self) -> list[Step]:
        arguments = (read("a"), read(INPUTS[self.p.op][-1]), write("c"), FACTOR, self.p.n)
        return [Step(f"stream_{self.p.op}", arguments, max(2, self.p.n // 4))]

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        a = data["a"]
        if self.p.op == "copy":
            return {"c": a.copy()}
        if self.p.op == "scale":
            return {"c": FACTOR * a}
        if self.p.op == "add":
            return {"c": a + data["b"]}
        return {"c": a + FACTOR * data["b"]}

    def work(self) -> Cost:
        return Cost(FLOPS[self.p.op] * self.p.n, 4 * self.p.n * len(self.buffers()))
