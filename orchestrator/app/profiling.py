"""`sweepctl profile`: hardware counters or a timeline of a built-in workload."""

import json
from dataclasses import dataclass
from pathlib import Path

from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.recovery import exclusive
from orchestrator.meter.choice import default_gpu
from orchestrator.records import Json, Params, Run, Stage
from orchestrator.results.derived import store_profile
from orchestrator.spec.builtins import builtin_combinations
from orchestrator.sweep.profiling import Counters, read_counters, write_timeline


@dataclass
class Timeline:
    path: Path
    events: int


@dataclass
class StoredCounters:
    counters: Counters
    run: Run
    sweep_id: str


@dataclass
class Profile:
    workload: str
    params: Params
    timeline: Timeline | None = None
    stored: StoredCounters | None = None

    def to_json(self) -> Json:
        found: Json = {"workload": self.workload, "params": self.params}
        if self.timeline:
            found |= {"timeline": str(self.timeline.path), "events": self.timeline.events}
        if self.stored:
            counters = self.stored.counters
            found |= {"total": counters["total"], "kernels": counters["kernels"], "sweep": self.stored.sweep_id}
        return found


def _timeline(workload: str, params: Params, gpu: GpuInfo, path: Path) -> Timeline:
    write_timeline(workload, params, gpu, path.absolute())
    return Timeline(path, len(json.loads(path.read_text())["traceEvents"]))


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
