"""Finding workloads by name: ours, and those registered under the `sweepctl.workloads` entry point."""

import importlib
from importlib.metadata import entry_points

from workloads.base import Workload

GROUP = "sweepctl.workloads"
BUILT_IN = (
    *("gemm", "stream", "vector-sum", "vector-squares", "two-branch", "black-scholes", "cg", "hits", "ensemble"),
    *("image", "cnn", "transfer", "blocked-gemm", "decode"),
)


def names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *entry_points(group=GROUP).names]))


def find(name: str) -> type[Workload]:
    """The module `a_b` holds the class `AB` for the workload "a-b"."""
    if name not in BUILT_IN:
        return entry_points(group=GROUP)[name].load()
    module = importlib.import_module(f"workloads.{name.replace('-', '_')}")
    return getattr(module, name.title().replace("-", ""))
