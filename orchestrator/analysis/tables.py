"""`profile` still imports this table from here. Its home is report/tables.py."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.records import Run

LONGEST_KERNEL_NAME = 60
COUNTER_HEADINGS = {
    "time_s": "time s",
    "dram_gbytes_per_s": "DRAM GB/s",
    "l2_gbytes_per_s": "L2 GB/s",
    "ipc": "IPC",
    "fp32_flops": "FP32 FLOP",
    "fp64_flops": "FP64 FLOP",
}

Cell = float | str | None


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def counters(run: Run) -> Table:
    kernels = run.details.get("counters", {})
    rows = [[name[:LONGEST_KERNEL_NAME], *map(kernel.get, COUNTER_HEADINGS)] for name, kernel in kernels.items()]
    return Table("Hardware counters; tensor-core FLOP are not counted", ["kernel", *COUNTER_HEADINGS.values()], rows)
