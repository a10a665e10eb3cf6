"""On a GPU: the energy of short bursts by `measure()`, beside Zeus's ZeusMonitor on the same bursts.

The comparison needs `pip install zeus`. Only its monitor is used, which changes nothing.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import cupy

from benchmarks.common import prepared, show
from orchestrator import measure

try:
    from zeus.monitor import ZeusMonitor
except ImportError:
    ZeusMonitor = None

BURSTS = {0.034: 20, 0.01: 6, 0.04: 6, 0.11: 6, 1.0: 2}
"""Seconds, and how many. The sensor takes a snapshot every 20 ms, so not all lengths are multiples of that."""
LONG_S = 5


class Burst(NamedTuple):
    """Times are of the whole burst, and energies of one iteration."""

    start_s: float
    time_s: float
    energy_j: float
    uncertainty_j: float
    zeus_j: float | None
    samples: list[tuple[int, int | None]]


def fft() -> Callable[[], object]:
    shape = (256, 256, 256)
    grid = (cupy.random.rand(*shape) + 1j * cupy.random.rand(*shape)).astype(cupy.complex64)
    return lambda: cupy.fft.fftn(grid)


WORKLOADS = {
    "fft": fft,
    "stream": lambda: prepared("stream", validate=False, stats="off").execute,
    "gemm": lambda: prepared("gemm", validate=False, stats="off", n=1024, precision="fp32").execute,
}


def burst(execute: Callable[[], object], iterations: int, zeus: "ZeusMonitor | None") -> Burst:
    time.sleep(random.uniform(0.15, 0.25))
    if zeus:
        zeus.begin_window("burst", sync_execution=False)
    with measure() as region:
        for _ in range(iterations):
            execute()
        cupy.cuda.runtime.deviceSynchronize()
    zeus_j = zeus.end_window("burst", sync_execution=False).total_energy / iterations if zeus else None
    return Burst(
        region.start_s,
        region.time_s,
        region.energy_j / iterations,
        region.uncertainty_j / iterations,
        zeus_j,
        [(sample.t_us, sample.power_mw) for sample in region.samples[:20]],
    )


def summary(bursts: list[Burst], long_j: float) -> dict[str, object]:
    def rms_error_pct(energies_j: list[float]) -> float:
        return 100 * math.sqrt(statistics.fmean((energy_j / long_j - 1) ** 2 for energy_j in energies_j))

    errors_pct = [100 * (one.energy_j / long_j - 1) for one in bursts]
    zeus_j = [one.zeus_j for one in bursts]
    return {
        "burst ms": 1000 * statistics.fmean(one.time_s for one in bursts),
        "mean off %": statistics.fmean(errors_pct),
        "worst off %": max(errors_pct, key=abs),
        "stated ±%": 100 * statistics.fmean(one.uncertainty_j for one in bursts) / long_j,
        "covered": f"{sum(abs(one.energy_j - long_j) <= one.uncertainty_j for one in bursts)}/{len(bursts)}",
        "RMS %": rms_error_pct([one.energy_j for one in bursts]),
        "Zeus RMS %": None if None in zeus_j else rms_error_pct(zeus_j),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", nargs="?", help="a file that gets every burst as a line of JSON")
    parser.add_argument("--only", choices=WORKLOADS)
    options = parser.parse_args()
    random.seed(0)
    zeus = ZeusMonitor(gpu_indices=[0], cpu_indices=[]) if ZeusMonitor else None
    rows = []
    for name in [options.only] if options.only else WORKLOADS:
        execute = WORKLOADS[name]()
        burst(execute, 10, zeus)  # plans and compiles
        each_s = burst(execute, 500, zeus).time_s / 500
        long = burst(execute, round(LONG_S / each_s), zeus)
        for length_s, count in BURSTS.items():
            bursts = [burst(execute, round(length_s / each_s), zeus) for _ in range(count)]
            rows.append({"workload": name} | summary(bursts, long.energy_j))
            if options.record:
                with open(options.record, "a") as file:
                    file.writelines(
                        json.dumps({"workload": name, "long_j": long.energy_j} | one._asdict()) + "\n" for one in bursts
                    )
    show(f"Energy per iteration, against one burst of {LONG_S} s", rows)


if __name__ == "__main__":
    main()
