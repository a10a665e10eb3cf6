"""Setting up a measurer on real or simulated GPUs, and taking it down in a safe order."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator import processes
from orchestrator.clock import Clock, VirtualClock
from orchestrator.errors import InputError
from orchestrator.gpu.custody import Custody, RestoreError
from orchestrator.gpu.device import GpuInfo, GpuLostError, RefusedError
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.simulated.simulator import SimulatedGpu
from orchestrator.meter.meter import Meter
from orchestrator.spec.plan import Plan
from orchestrator.spec.policy import Config
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.jobs.builtin import BuiltinJob
from orchestrator.sweep.jobs.command import CommandJob, ServerJob
from orchestrator.sweep.jobs.continuous import ContinuousJob
from orchestrator.sweep.jobs.host import Host
from orchestrator.sweep.jobs.job import Job, RunFailure
from orchestrator.sweep.jobs.simulated import SimulatedJob
from orchestrator.sweep.measurer import Measurer, busy_reason
from orchestrator.sweep.messages import (
    Order,
    Outcome,
)
from orchestrator.sweep.neighbours import Neighbours
from orchestrator.sweep.sensors import PolledSensor

TEARDOWN_WHEN_STOPPING_S = 20.0


def simulated_measurer(plan: Plan, model: str, seed: int, channel: Channel, session: int = 0) -> Measurer:
    spec, clock = plan.spec, VirtualClock()
    assert spec.workload
    gpus = [SimulatedGpu(model, info.index, clock, f"{seed}/{session}") for info in plan.gpus]
    meter = Meter(gpus, clock, spec.protocol.sample_period_s)
    custodies = [Custody(gpu, None, "", spec.sweep.mechanism) for gpu in gpus]
    job = SimulatedJob(spec.workload, gpus, meter)
    return Measurer(spec, seed, custodies, meter, job, channel, Neighbours(gpus, lambda: False))


def _check_unchanged(planned: GpuInfo, now: GpuInfo, sweep_id: str) -> None:
    if (planned.driver, planned.name) != (now.driver, now.name):
        raise Interrupted(
            Outcome.FAILED,
            f"{now} now has driver {now.driver}; the sweep began on {planned.name} with {planned.driver}. Figures "
            f"across that change may not compare. Submit it anew, or `sweepctl resume {sweep_id} --accept-changes`.",
        )


def _restore_all(custodies: list[Custody]) -> None:
    """One GPU that cannot be put back does not hold up the others."""
    stuck = []
    for custody in custodies:
        with contextlib.suppress(RestoreError):
            custody.restore(patience_s=0)
    for custody in custodies:
        try:
            custody.restore()
        except RestoreError as error:
            stuck.append(str(error))
    if stuck:
        raise RestoreError(" ".join(stuck))


def _close(job: Job, meter: Meter, channel: Channel) -> None:
    """End the workload and run its teardown, which is given a little time even when we are told to stop."""
    give_up_s = meter.clock.now() + TEARDOWN_WHEN_STOPPING_S

    def tick() -> None:
        channel.beat()
        if channel.stopping and meter.clock.now() > give_up_s:
            raise RunFailure("the teardown command was cut short")

    meter.tick, meter.samplers = tick, []
    try:
        job.close()
    finally:
        processes.end(processes.descendants, 0.2, channel.beat)


@contextlib.contextmanager
def real_measurer(plan: Plan, order: Order, config: Config, channel: Channel) -> Iterator[Measurer]:
    from orchestrator.gpu.nvidia.nvml import open_gpus

    spec, workload = plan.spec, plan.spec.workload
    assert workload
    try:
        gpus = open_gpus([info.uuid for info in plan.gpus])
    except InputError as error:
        raise GpuLostError(f"The sweep's GPU is gone, and a sweep stays on its GPU. {error}") from None
    for planned, gpu in zip(plan.gpus, gpus, strict=True):
        _check_unchanged(planned, gpu.info, order.sweep_id)
        if spec.changes_settings and gpu.info.refusal:
            raise RefusedError(f"{gpu.info}: {gpu.info.refusal}.")

    with contextlib.ExitStack() as stack:  # unwinds as: restore, end processes, give up the locks
        custodies = []
        for gpu in gpus:
            journal, lock_mhz = Journal(gpu.info.uuid), config.policy.return_lock_mhz
            custodies.append(Custody(gpu, journal, order.token, spec.sweep.mechanism, lock_mhz, channel.beat))
            stack.callback(custodies[-1].release)
        if order.wait_when_busy and (pids := Neighbours(gpus, lambda: False).present()):
            raise Interrupted(Outcome.BUSY, busy_reason(pids))
        meter = Meter(gpus, Clock(), spec.protocol.sample_period_s, channel.check)
        folder = Path(order.home, "runs", order.sweep_id)
        host = Host(workload, order.identity, meter, order.token, folder, channel.write_log)
        host.beat = channel.beat
        kinds = ((workload.builtin, BuiltinJob), (workload.server, ServerJob), (workload.progress, ContinuousJob))
        job = next((kind for chosen, kind in kinds if chosen), CommandJob)(host, order.seed)
        stack.callback(_close, job, meter, channel)
        stack.callback(_restore_all, custodies)
        sensors = [PolledSensor(name, sensor, config.sensors, host) for name, sensor in spec.sensors.items()]
        neighbours = Neighbours(gpus, lambda: bool(host.children))
        limit_c = config.policy.max_temperature_c
        yield Measurer(
            spec, order.seed, custodies, meter, job, channel, neighbours, sensors, order.wait_when_busy, limit_c
        )
