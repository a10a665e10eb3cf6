from types import SimpleNamespace

from workloads.base import Param
from workloads.branches import LENGTH, Branches
from workloads.pipeline import Arrays


class VectorSquares(Branches):
    """Square two vectors independently and reduce their difference; bandwidth-bound."""

    PARAMS = {"n": LENGTH, "iterations": Param(1, "times the difference is added to the result", high=500)}
    BRANCHES = {"x": ("square", 1.0), "y": ("square", -1.0)}

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        result = 0
        for _ in range(self.rounds):
            x, y = lib.xp.square(data["x"]), lib.xp.square(data["y"])
            result += (x - y).sum()
        return {"x_out": x, "y_out": y, "result": result}
