"""`sweepctl profile`: hardware counters or a timeline of a built-in workload, kept apart from energy runs."""

import csv
import json
import os
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from orchestrator import boot
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.recovery import exclusive
from orchestrator.hardware import GpuInfo
from orchestrator.meter.choice import default_gpu
from orchestrator.records import Json, Params, Run, Stage
from orchestrator.spec.builtins import builtin_combinations
from orchestrator.store.derived import store_profile
from orchestrator.units import finite

TIMEOUT_S = 1800
_FLOPS = {
    f"smsp__sass_thread_inst_executed_op_{kind}{op}_pred_on.sum": (total, 2 if op == "fma" else 1)
    for kind, total in (("f", "fp32_flops"), ("d", "fp64_flops"))
    for op in ("add", "mul", "fma")
}
COUNTERS = {
    "gpu__time_duration.sum": ("time_s", 1e-9),
    "dram__bytes.sum": ("dram_bytes", 1),
    "lts__t_bytes.sum": ("l2_bytes", 1),
    "sm__inst_executed.sum": ("instructions", 1),
    "sm__cycles_active.sum": ("active_cycles", 1),
    **_FLOPS,
}


class NsightCounters(TypedDict):
    """Sums of the hardware counters and the rates that follow, in all and by kernel."""

    total: dict[str, float | None]
    kernels: dict[str, dict[str, float | None]]


def _run(argv: list[str], gpu: GpuInfo) -> str:
    env = os.environ | backend_for().job_environment([gpu], "uuid", os.environ)
    try:
        done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise SweepctlError("Profiling took over half an hour. Choose a smaller size or fewer iterations.") from None
    if "ERR_NVGPUCTRPERM" in done.stdout + done.stderr:
        raise InputError(
            "This user may not read GPU performance counters. Use sudo, or load the driver with "
            "NVreg_RestrictProfilingToAdminUsers=0."
        )
    if done.returncode:
        raise SweepctlError("Profiling failed: " + "\n".join((done.stderr.strip() or done.stdout).splitlines()[-5:]))
    return done.stdout


def _once(name: str, params: Params, *more: str) -> list[str]:
    return boot.command("workloads.inspect_once", name, json.dumps(params), *more)


def write_timeline(name: str, params: Params, gpu: GpuInfo, path: Path) -> None:
    _run(_once(name, params, str(path)), gpu)


def _with_rates(totals: dict[str, float]) -> dict[str, float | None]:
    def ratio(top: str, bottom: str, scale: float = 1) -> float | None:
        return totals[top] / totals[bottom] * scale if top in totals and totals.get(bottom) else None

    rates = {f"{level}_gbytes_per_s": ratio(f"{level}_bytes", "time_s", 1e-9) for level in ("dram", "l2")}
    return {**totals, **rates, "ipc": ratio("instructions", "active_cycles")}


def parse_counters(text: str) -> NsightCounters:
    """Nsight Compute's CSV, summed for each kernel and in all."""
    lines = [line for line in text.splitlines() if line.startswith('"')]
    kernels: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    total: dict[str, float] = defaultdict(float)
    for row in csv.DictReader(lines):
        value = finite((row.get("Metric Value") or "").replace(",", ""))
        if value is not None and row.get("Metric Name") in COUNTERS:
            name, scale = COUNTERS[row["Metric Name"]]
            total[name] += value * scale
            kernels[row["Kernel Name"]][name] += value * scale
    if not kernels:
        raise SweepctlError("Nsight Compute measured no kernel: " + " ".join(text.split())[-300:])
    return NsightCounters(total=_with_rates(total), kernels={name: _with_rates(sums) for name, sums in kernels.items()})


def read_counters(name: str, params: Params, gpu: GpuInfo) -> NsightCounters:
    ncu = shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin")
    if not ncu:
        raise InputError("Counters need Nsight Compute's `ncu` on PATH. It comes with the CUDA toolkit.")
    # Unless told not to, ncu locks the GPU's clocks, and nothing would journal that.
    options = ["--clock-control", "none", "--profile-from-start", "off", "--csv", "--print-units", "base"]
    return parse_counters(
        _run(["env", "LC_ALL=C", ncu, *options, "--metrics", ",".join(COUNTERS), *_once(name, params)], gpu)
    )


@dataclass
class TimelineFile:
    path: Path
    events: int


@dataclass
class StoredCounters:
    counters: NsightCounters
    run: Run
    sweep_id: str


@dataclass
class Profile:
    workload: str
    params: Params
    timeline: TimelineFile | None = None
    stored: StoredCounters | None = None

    def to_json(self) -> Json:
        found: Json = {"workload": self.workload, "params": self.params}
        if self.timeline:
            found |= {"timeline": str(self.timeline.path), "events": self.timeline.events}
        if self.stored:
            counters = self.stored.counters
            found |= {"total": counters["total"], "kernels": counters["kernels"], "sweep": self.stored.sweep_id}
        return found


def _timeline(workload: str, params: Params, gpu: GpuInfo, path: Path) -> TimelineFile:
    write_timeline(workload, params, gpu, path.absolute())
    return TimelineFile(path, len(json.loads(path.read_text())["traceEvents"]))


def _counters(workload: str, params: Params, gpu: GpuInfo) -> StoredCounters:
    counters = read_counters(workload, params, gpu)
    run = Run(
        baseline=True,
        params=params,
        metrics={f"ncu_{name}": value for name, value in counters["total"].items()},
        stage=Stage.PROFILE,
        details={"counters": counters["kernels"]},
    )
    sweep = store_profile(f"{workload}-counters", run, gpu_uuid=gpu.uuid, gpu_name=gpu.name, driver=gpu.driver)
    return StoredCounters(counters, run, sweep.id)


def profile(
    workload: str, params: Params, gpu: int | str | None = None, counters: bool = True, timeline: Path | None = None
) -> Profile:
    """Write a timeline, store the counters as a sweep of their own, or both."""
    backend = backend_for()
    if gpu is None:
        info, _ = default_gpu(backend, backend.survey())
    else:
        (info,) = backend.survey(wanted=[gpu])
    (chosen,) = builtin_combinations([workload], [params], info)
    result = Profile(workload, chosen)
    with exclusive(info.uuid):  # a pass beside a sweep would spoil the sweep
        if timeline:
            result.timeline = _timeline(workload, chosen, info, timeline)
        if counters:
            result.stored = _counters(workload, chosen, info)
    return result
