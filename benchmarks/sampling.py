"""On a GPU: what sampling costs the CPU and the workload, beside `nvidia-smi -lms 20`."""

import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.common import prepared, show
from orchestrator.clock import Clock
from orchestrator.gpu.nvml import open_gpus
from orchestrator.meter.meter import Meter
from workloads.timing import Loop

LONG_S, WINDOW_S, PAIRS = 20, 1.0, 6


def watch():
    """A runner's sampling, with the window's two counter reads."""
    meter = Meter(open_gpus([0]), Clock())
    print("ready", flush=True)
    start_s, cpu_s = time.monotonic(), time.process_time()
    meter.mark()
    meter.sleep(LONG_S)
    meter.mark()
    meter.drain()
    used_pct = 100 * (time.process_time() - cpu_s) / LONG_S
    print(used_pct, sum(1 for _ in meter.samples(start_s, start_s, start_s + LONG_S)) / LONG_S)


def each_s(loop, seconds):
    start_s, end_s, executions = loop.measure(seconds)
    return (end_s - start_s) / executions


def main():
    loop = Loop(prepared("stream", validate=False))
    query = ["nvidia-smi", "-i", "0", "--query-gpu=power.draw.instant", "--format=csv,noheader", "-lms", "20"]
    smi = psutil.Popen(query, stdout=subprocess.PIPE, text=True)
    ours = psutil.Popen([sys.executable, "-m", "benchmarks.sampling", "watch"], stdout=subprocess.PIPE, text=True)
    ours.stdout.readline()
    smi_s = sum(smi.cpu_times()[:2])
    each_s(loop, LONG_S)
    smi_pct = 100 * (sum(smi.cpu_times()[:2]) - smi_s) / LONG_S
    smi.kill()
    lines = smi.stdout.read().splitlines()[-50 * (LONG_S - 2) :]
    distinct = sum(a != b for a, b in zip(lines, lines[1:], strict=False)) / (LONG_S - 2)
    used_pct, rate = map(float, ours.communicate()[0].split())
    rows = [{"sampler": "sweepctl", "% of a core": used_pct, "samples/s": rate}]
    show("Cost of sampling", [*rows, {"sampler": "nvidia-smi -lms 20", "% of a core": smi_pct, "samples/s": distinct}])

    ours = psutil.Popen(ours.args, stdout=subprocess.PIPE, text=True)
    ours.stdout.readline()
    slowdowns = []
    for _ in range(PAIRS):
        sampled_s = each_s(loop, WINDOW_S)
        ours.suspend()
        slowdowns.append(100 * (sampled_s / each_s(loop, WINDOW_S) - 1))
        ours.resume()
    ours.kill()
    show(
        "Slowdown of `stream` while sampled",
        [{"mean %": statistics.fmean(slowdowns), "sd %": statistics.stdev(slowdowns)}],
    )


if __name__ == "__main__":
    watch() if sys.argv[1:] == ["watch"] else main()
