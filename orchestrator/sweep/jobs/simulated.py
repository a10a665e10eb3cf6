"""Modelled work on a simulated GPU."""

import math

from orchestrator.errors import RunFailure
from orchestrator.gpu.simulated.cards import CardModel, Load
from orchestrator.gpu.simulated.simulator import SimulatedGpu
from orchestrator.meter.meter import Meter
from orchestrator.records import Params
from orchestrator.spec import builtins
from orchestrator.spec.workload import Workload
from orchestrator.sweep.jobs.job import Job, Measured, RunRequest

ANY_COMMAND = Load(compute_s=0.6, memory_s=0.8, fixed_s=0.1, activity=0.7)
GEMM_ACTIVITY = {"fp64": 1.0, "fp32": 0.59, "tf32": 1.3, "fp16": 1.52, "bf16": 1.52}
MEMORY_ACTIVITY = 0.18
ISSUE_SHARE = 0.66
"""Below this share of the top clock, cores no longer issue requests fast enough to keep memory busy."""
REST_S = 0.4
LAUNCH_S = 3e-6
SYNC_S = 8e-6
TRANSFER_BYTES_PER_S = 12e9


def load_of(card: CardModel, name: str, params: Params) -> Load:
    """A built-in workload's place on the card's roofline."""
    workload = builtins.find(name)(params)
    cost = workload.cost()
    if cost.precision not in card.tflops:
        raise RunFailure(f"{card.name} has no {cost.precision}; use {', '.join(card.tflops)}", unsupported=True)
    arithmetic_s = cost.flops / (card.tflops[cost.precision] * 1e12)
    memory_s = cost.bytes / (card.terabytes_per_s * 1e12)
    compute_s = max(arithmetic_s, ISSUE_SHARE * memory_s)
    activity = MEMORY_ACTIVITY + (GEMM_ACTIVITY[cost.precision] - MEMORY_ACTIVITY) * arithmetic_s / compute_s
    each_s = LAUNCH_S
    if getattr(workload.p, "policy", None) == "sync":
        each_s += SYNC_S
    return Load(compute_s, memory_s, cost.launches * each_s + cost.link_bytes / TRANSFER_BYTES_PER_S, activity)


class SimulatedJob(Job):
    sustained = True

    def __init__(self, workload: Workload, gpus: list[SimulatedGpu], meter: Meter) -> None:
        self._workload = workload
        self._gpus = gpus
        self._meter = meter
        self._load = ANY_COMMAND

    def prepare(self, request: RunRequest) -> None:
        if self._workload.builtin:
            self._load = load_of(self._gpus[0].card, *builtins.resolve(self._workload.builtin, request.params))

    def load(self) -> None:
        for gpu in self._gpus:
            gpu.run(self._load)

    def measure(self, request: RunRequest) -> Measured:
        meter = self._meter
        time_s = max(gpu.operating.time_s for gpu in self._gpus)
        executions = max(1, math.ceil(request.least_s / time_s))
        start_s = meter.clock.now()
        meter.mark()
        meter.sleep(executions * time_s)
        meter.mark()
        measured = Measured([(start_s, start_s + executions * time_s)], executions)
        if self._workload.builtin:
            name, params = builtins.resolve(self._workload.builtin, request.params)
            measured.metrics |= builtins.find(name)(params).rates(time_s)
        self.abort()
        meter.sleep(REST_S)
        return measured

    def abort(self) -> None:
        for gpu in self._gpus:
            gpu.run(None)
