from types import SimpleNamespace

from workloads.branches import CONSTANT, LENGTH, Branches
from workloads.pipeline import Arrays


class TwoBranch(Branches):
    """The difference of squares beside an independent add-and-reduce, joined in the result; bandwidth-bound."""

    PARAMS = {"n": LENGTH}
    BRANCHES = {"x": ("square", 1.0), "y": ("square", -1.0), "z": ("add_constant", 1.0)}

    def reference(self, lib: SimpleNamespace, data: Arrays) -> Arrays:
        x, y, z = lib.xp.square(data["x"]), lib.xp.square(data["y"]), data["z"] + CONSTANT
        return {"x_out": x, "y_out": y, "z_out": z, "result": (x - y).sum() + z.sum()}
