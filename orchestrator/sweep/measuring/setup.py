"""Setting up a measurer on real or simulated GPUs, and taking it down in a safe order."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator import processes
from orchestrator.clock import VirtualClock
from orchestrator.errors import InputError, RunFailure
from orchestrator.gpu.backend import Backend, backend_for
from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Gpu, GpuLostError
from orchestrator.gpu.simulated.backend import SimulatedBackend
from orchestrator.gpu.standing import with_hold
from orchestrator.job.neighbours import Claims, Neighbours
from orchestrator.meter.meter import Meter
from orchestrator.records import Run
from orchestrator.spec.plan import Plan
from orchestrator.spec.policy import Policy
from orchestrator.spec.workload import Workload
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.jobs.builtin import BuiltinJob
from orchestrator.sweep.jobs.command import CommandJob, ServerJob
from orchestrator.sweep.jobs.continuous import PrintingJob, SilentJob
from orchestrator.sweep.jobs.host import JobHost
from orchestrator.sweep.jobs.job import Job
from orchestrator.sweep.jobs.run_dirs import RunDirs
from orchestrator.sweep.jobs.simulated import SimulatedJob
from orchestrator.sweep.measuring.assessment import Assessor, PolledSensor
from orchestrator.sweep.measuring.limits import Limits, WatchfulClock
from orchestrator.sweep.measuring.measurer import Measurer
from orchestrator.sweep.measuring.setter import OwnSetter, TakeGpus
from orchestrator.sweep.measuring.sharing import OtherGpus, Sharing, SharingRules
from orchestrator.sweep.messages import RunnerOrder, RunnerOutcome

TEARDOWN_WHEN_STOPPING_S = 20.0
LAST_GRACE_S = 0.2


def simulated_measurer(plan: Plan, model: str, seed: int, channel: Channel, session: int = 0) -> Measurer:
    spec, clock = plan.spec, VirtualClock()
    assert spec.workload
    gpus = SimulatedBackend(model, clock, f"{seed}/{session}").open([info.index for info in plan.gpus])
    meter = Meter(gpus, clock, spec.protocol.sample_period_s)
    return Measurer(
        spec=spec,
        seed=seed,
        setter=OwnSetter([Custody(gpu, None, None, spec.sweep.mechanism) for gpu in gpus]),
        meter=meter,
        job=SimulatedJob(spec.workload, gpus, meter),
        channel=channel,
        sharing=Sharing(Neighbours(gpus, Claims()), SharingRules(), channel),
        limits=Limits(meter),
        assessor=Assessor(spec, meter, channel),
    )


def _open_as_planned(backend: Backend, plan: Plan, sweep_id: str, has_runs: bool) -> Sequence[Gpu]:
    try:
        gpus = backend.open([info.uuid for info in plan.gpus])
    except InputError as error:
        raise GpuLostError(f"The sweep's GPU is gone, and a sweep stays on its GPU. {error}") from None
    for planned, now in zip(plan.gpus, (gpu.info for gpu in gpus), strict=True):
        if has_runs and (planned.driver, planned.name) != (now.driver, now.name):
            raise Interrupted(
                RunnerOutcome.FAILED,
                f"{now} now has driver {now.driver}; the sweep began on {planned.name} with {planned.driver}. Results "
                "across that change may not compare. Submit it anew, or "
                f"`sweepctl resume {sweep_id} --accept-changes`.",
            )
    for planned, gpu in zip(plan.gpus, gpus, strict=True):
        gpu.info.reachable_mhz = planned.reachable_mhz
    return gpus


def _warn_of_moved_baselines(plan: Plan, gpus: Sequence[Gpu], channel: Channel) -> None:
    for planned, gpu in zip(plan.gpus, gpus, strict=True):
        if with_hold(gpu.info).held != planned.held:
            channel.caution(
                f"A hold on {gpu.info} was made, changed or released since this sweep was submitted, so its baseline "
                "has moved. Runs from before and after may not compare."
            )


def _claims(workload: Workload, order: RunnerOrder, policy: Policy) -> Claims:
    borrower_uid = order.identity.uid if order.through_daemon and order.identity.uid != 0 else None
    only_uid = None if policy.allow_attaching_others else borrower_uid
    return Claims(workload.attach, policy.ignore_processes, only_uid, borrower_uid)


def _sharing_rules(plan: Plan, order: RunnerOrder) -> SharingRules:
    return SharingRules(
        waits=order.wait_when_busy,
        told_to_measure=plan.spec.protocol.when_busy == "measure" and not order.wait_when_busy,
        changes_settings=plan.spec.changes_settings,
        through_daemon=order.through_daemon,
    )


def _job(host: JobHost, seed: int, earlier: Sequence[Run]) -> Job:
    if host.workload.builtin:
        return BuiltinJob(host, seed)
    if host.workload.server:
        return ServerJob(host, seed)
    if host.workload.progress and host.workload.progress.counters:
        return SilentJob(host, seed, earlier)
    if host.workload.progress:
        return PrintingJob(host, seed)
    return CommandJob(host, seed)


def _close(job: Job, meter: Meter, limits: Limits, channel: Channel) -> None:
    """End the workload and run its teardown, within a run's limits. It gets a little time even if we must stop."""
    give_up_s = meter.clock.now() + TEARDOWN_WHEN_STOPPING_S

    def tick() -> None:
        channel.beat()
        limits.check()
        if channel.stopping and meter.clock.now() > give_up_s:
            raise RunFailure("the teardown command was cut short")

    meter.tick = tick
    meter.samplers = []
    limits.begin_run()
    try:
        with limits.counting_time():
            job.close()
    finally:
        processes.end(processes.descendants, LAST_GRACE_S, channel.beat)


@contextlib.contextmanager
def real_measurer(
    plan: Plan, order: RunnerOrder, channel: Channel, take: TakeGpus, earlier: Sequence[Run] = ()
) -> Iterator[Measurer]:
    """`earlier` holds the runs that the sweep has stored so far."""
    config = order.config
    spec, workload, policy = plan.spec, plan.spec.workload, config.policy
    assert workload
    backend = backend_for()
    is_first_run = not any(run.usable for run in earlier)
    gpus = _open_as_planned(backend, plan, order.sweep_id, has_runs=not is_first_run)

    with contextlib.ExitStack() as stack:  # unwinds as: restore, end processes, give up the locks
        setter = take(order, channel, gpus, spec, stack)
        _warn_of_moved_baselines(plan, gpus, channel)

        neighbours = Neighbours(gpus, _claims(workload, order, policy))
        other_gpus = OtherGpus(backend.open, {gpu.info.uuid for gpu in gpus}) if workload.command else None
        sharing = Sharing(neighbours, _sharing_rules(plan, order), channel, other_gpus, is_first_run)
        sharing.begin_run()  # on a busy GPU, before the meter spends time learning its sensor

        run_dirs = RunDirs(Path(order.home, "runs", order.sweep_id), policy.max_run_dir_mb)
        meter = Meter(gpus, WatchfulClock(run_dirs), spec.protocol.sample_period_s, channel.check)
        gpu_env = backend.job_environment([gpu.info for gpu in gpus], workload.visible_devices, order.identity.env)
        host = JobHost(workload, order.identity, meter, channel, order.token, run_dirs, gpu_env)
        neighbours.job_is_running = lambda: bool(host.children)
        job = _job(host, order.seed, earlier)
        limits = Limits(meter, policy, host)
        stack.callback(_close, job, meter, limits, channel)
        stack.callback(setter.restore)
        stack.enter_context(meter.logging_activity())

        sensors = [PolledSensor(name, sensor, config.sensors, host) for name, sensor in spec.sensors.items()]
        assessor = Assessor(spec, meter, channel, sensors, earlier)
        yield Measurer(spec, order.seed, setter, meter, job, channel, sharing, limits, assessor, sensors)
