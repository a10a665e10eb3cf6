from types import SimpleNamespace

from workloads.branches import CONSTANT, LENGTH, Branches
from workloads.pipeline import Arrays


class VectorSum(Branches):
    """Add a constant to two independent vectors, then reduce them; bandwidth-bound."""

    PARAMS = {"n": LENGTH}
    BRANCHES = {"x": ("add_constant", 1.0), "y": ("add_constant", 1.0)}

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        x, y = data["x"] + CONSTANT, data["y"] + CONSTANT
        return {"x_out": x, "y_out": y, "result": x.sum() + y.sum()}
