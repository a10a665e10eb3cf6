"""On a GPU: the energy of short bursts by `measure()`, beside Zeus's ZeusMonitor on the same bursts.

Needs `pip install zeus`. Only its monitor is used, which changes nothing.
"""

import random
import statistics
import time

from zeus.monitor import ZeusMonitor

from benchmarks.common import prepared, show
from orchestrator import measure
from orchestrator.analysis.phases import variation_pct

WORKLOADS = {"stream": {}, "gemm": {"n": 1024, "precision": "fp32"}}
BURSTS = {0.03: 8, 0.1: 20, 1.0: 10}
LONG_S = 10
UNRECORDED = 4
"""Bursts before each series, in which the chip reaches the temperature of that series' duty cycle."""


def burst(workload, iterations, zeus):
    """Joules per iteration: ours, our uncertainty, and Zeus's."""
    time.sleep(random.uniform(0.4, 0.5))
    zeus.begin_window("burst", sync_execution=False)
    with measure() as region:
        for _ in range(iterations):
            workload.execute()
        workload.synchronise()
    theirs_j = zeus.end_window("burst", sync_execution=False).total_energy
    return (
        region.energy_j / iterations,
        region.uncertainty_j / iterations,
        theirs_j / iterations,
        region.time_s / iterations,
    )


def main():
    random.seed(0)
    zeus, rows = ZeusMonitor(gpu_indices=[0], cpu_indices=[]), []
    for name, params in WORKLOADS.items():
        workload = prepared(name, validate=False, stats="off", **params)
        each_s = burst(workload, 2000, zeus)[3]
        long_j = burst(workload, round(LONG_S / each_s), zeus)[0]
        for length_s, count in BURSTS.items():
            for _ in range(UNRECORDED):
                burst(workload, round(length_s / each_s), zeus)
            ours, doubts, theirs, _ = zip(
                *(burst(workload, round(length_s / each_s), zeus) for _ in range(count)), strict=True
            )
            covered = sum(abs(energy_j - long_j) <= doubt_j for energy_j, doubt_j in zip(ours, doubts, strict=True))
            rows.append(
                {"workload": name, "long W": long_j / each_s, "burst s": length_s, "CV %": variation_pct(ours)}
                | {
                    "off 10 s %": 100 * (statistics.fmean(ours) / long_j - 1),
                    "stated ±%": 100 * statistics.fmean(doubts) / long_j,
                }
                | {"covered": f"{covered}/{count}", "Zeus CV %": variation_pct(theirs), "Zeus 0 J": theirs.count(0)}
            )
    show("Energy per iteration", rows)


if __name__ == "__main__":
    main()
