"""On a GPU: what a runner's sampling costs the CPU, beside `nvidia-smi -lms 20`, and the workload."""

import itertools
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.common import cpu_s, prepared, scratch_home, show, sweepctl_json
from orchestrator import boot
from workloads.timing import Loop

LONG_S = 15
WINDOW_S = 1.0
PAIRS = 6
SAMPLER = """
from orchestrator.clock import Clock
from orchestrator.gpu.backend import backend_for
from orchestrator.meter.meter import Meter
meter = Meter(backend_for().open([0]), Clock(), period_s=0.1)
print(flush=True)
meter.sleep(600)
"""


def cost():
    options = ["--repeats=1", "--set=protocol.warmup_runs=0", f"--set=protocol.min_measure={LONG_S + 8}"]
    argv = boot.command("orchestrator.cli", "run", "--builtin=stream", "--param=validate=false", *options)
    run = psutil.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    query = ["nvidia-smi", "-i", "0", "--query-gpu=power.draw.instant", "--format=csv,noheader", "-lms", "20"]
    smi = psutil.Popen(query, stdout=subprocess.PIPE, text=True)
    while (
        int(subprocess.check_output([*query[:3], "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"])) < 90
    ):
        time.sleep(0.2)
    time.sleep(7)  # well into the window
    (runner,) = [child for child in run.children() if "orchestrator.sweep.measuring.runner" in child.cmdline()]
    before = cpu_s(runner), cpu_s(smi)
    time.sleep(LONG_S)
    ours_pct, theirs_pct = (100 * (cpu_s(p) - then) / LONG_S for p, then in zip((runner, smi), before, strict=True))
    smi.kill()
    run.wait()
    distinct = sum(a != b for a, b in itertools.pairwise(smi.stdout.read().splitlines()[-500:])) / 10
    samples = [s for s in sweepctl_json("export", "stream", "--what", "samples") if 0 <= s["t_s"] < LONG_S]
    rows = [{"sampler": "sweepctl's runner", "% of a core": ours_pct, "samples/s": len(samples) / LONG_S}]
    show(
        "Cost of sampling", [*rows, {"sampler": "nvidia-smi -lms 20", "% of a core": theirs_pct, "samples/s": distinct}]
    )


def slowdown():
    loop = Loop(prepared("stream", validate=False))
    slowdowns = []
    sampler = psutil.Popen([sys.executable, "-c", SAMPLER], stdout=subprocess.PIPE)
    sampler.stdout.readline()

    def each_s():
        start_s, end_s, executions = loop.measure(WINDOW_S)
        return (end_s - start_s) / executions

    for _ in range(PAIRS):
        sampled_s = each_s()
        sampler.suspend()
        slowdowns.append(100 * (sampled_s / each_s() - 1))
        sampler.resume()
    sampler.kill()
    show(
        "Slowdown of `stream` while sampled",
        [{"mean %": statistics.fmean(slowdowns), "sd %": statistics.stdev(slowdowns)}],
    )


if __name__ == "__main__":
    scratch_home()
    cost()
    slowdown()
