"""`sweepctl tune`: a command, a running job or a modelled one. Whatever fails once a job runs, the job runs on."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.app.attaching import RunningJob
from orchestrator.app.child import Exit, Job, check_command
from orchestrator.app.leasing import chosen_gpus, name_of, open_lease, record_lease
from orchestrator.app.tunings import Stored, earlier_tuning
from orchestrator.clock import Clock
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import Gpu, GpuInfo
from orchestrator.lease.borrowed import Lease
from orchestrator.lease.records import Account, LeaseKind, LeaseRecord, Terms, new_lease_id
from orchestrator.records import Json, Origin, Setting, State
from orchestrator.search.tuner.goals import aim_of
from orchestrator.search.tuner.records import Options
from orchestrator.spec.load import validate
from orchestrator.spec.model import Goal
from orchestrator.spec.rules import Rule
from orchestrator.tuning.card import CardReader
from orchestrator.tuning.commentary import Commentary
from orchestrator.tuning.leased import LeaseSetter, Reporter
from orchestrator.tuning.loop import Follower, Loop, options_for
from orchestrator.tuning.observer import Observer
from orchestrator.tuning.sources.choice import Hearing, PaceOptions, hearing
from orchestrator.tuning.trace import Trace
from orchestrator.tuning.worker import CHECK_PERIOD_S, Worker
from orchestrator.users import caller_name

MODELLED_NAME = "modelled-training"

Tell = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    command: Sequence[str] = ()
    pid: int | None = None
    simulate: str | None = None
    name: str | None = None
    gpus: Sequence[str] | None = None
    goal: GoalChanges = field(default_factory=GoalChanges)
    pace: PaceOptions = field(default_factory=PaceOptions)
    dry_run: bool = False
    fresh: bool = False
    """Do not start from an earlier tuning."""
    wait: bool = False
    duration_s: float | None = None
    attach: Sequence[int | str] = ()
    trace: Path | None = None
    verbose: bool = False


class Finished(NamedTuple):
    stored: Stored
    """A dry run is stored nowhere, and has no id."""
    exit: Exit | None = None
    """None unless we started the job."""


def _goal(changes: GoalChanges) -> Goal:
    if changes.max_slowdown == "none":
        raise InputError("--max-slowdown: a running job is always tuned within a limit. Give a wide one, such as 100%.")
    goal = validate(Goal, {key: value for key, value in changes.given().items() if value != "none"}, "The goal")
    aim_of(Options(goal=goal))
    return goal


def _memory(request: Request, name: str, gpu: GpuInfo, tell: Tell) -> Json | None:
    if request.fresh or request.dry_run:
        return None
    try:
        earlier = earlier_tuning(name, gpu)
    except SweepctlError as error:
        tell(f"Earlier tunings cannot be read, so this one starts afresh. {error}")
        return None
    return earlier.tuning.memory if earlier else None


def _record(lease_id: str, name: str, gpus: Sequence[GpuInfo], setting: Setting, account: Account) -> LeaseRecord:
    """Records are ordered by their creation, so one in virtual time is created now, however long it lasted."""
    now = time.time()
    began_at = now - (account.time_s or 0.0)
    return LeaseRecord(
        id=lease_id,
        name=name,
        kind=LeaseKind.TUNE,
        state=State.DONE,
        owner=caller_name(),
        host=socket.gethostname(),
        gpu_uuid=",".join(gpu.uuid for gpu in gpus),
        created_at=now if gpus[0].origin == Origin.SIMULATED else began_at,
        origin=gpus[0].origin,
        gpu_name=gpus[0].name,
        driver=gpus[0].driver,
        setting=setting,
        granted_at=began_at,
        ended_at=now,
        account=account,
    )


def _followers(request: Request, loop: Loop, trace: Trace | None, tell: Tell, talkative: bool) -> list[Follower]:
    commentary = Commentary(loop, tell, running=talkative or request.verbose)
    return [commentary, trace.add] if trace else [commentary]


def _tune_model(model: str, request: Request, goal: Goal, trace: Trace | None, tell: Tell) -> Finished:
    from orchestrator.tuning.modelled import ModelledJob, every_choice

    if request.pid is not None or request.pace != PaceOptions():
        raise InputError("--simulate runs a modelled job that says nothing. Leave out --pid and the sources of pace.")
    gpus = backend_for(model).survey(wanted=request.gpus or [0])
    name = request.name or MODELLED_NAME
    job = ModelledJob(model.lower(), gpus)
    observer = Observer([CardReader(*pair) for pair in zip(job.gpus, job.counters, strict=True)], None, job.clock)
    options = options_for(goal, gpus, {} if request.dry_run else every_choice(gpus[0]), server=False)
    loop = Loop(observer, options, None if request.dry_run else job, _memory(request, name, gpus[0], tell))
    loop.run(job.run_for, _followers(request, loop, trace, tell, talkative=False))

    notes = ["Simulated: a modelled job on a modelled card, in virtual time."]
    if request.command:
        notes.append("The command was not run.")
    if not request.dry_run:
        notes.append(f"Against the same job left alone, the model's true figures are: {job.true_effect()}.")
    tuning = loop.tuning(notes)
    account = replace(loop.account(tuning), exit_status=0, final=True)
    lease = _record("" if request.dry_run else new_lease_id(), name, gpus, tuning.outcome.setting, account)
    if not request.dry_run:
        record_lease(lease)
    return Finished(Stored(lease, tuning))


def _open_gpus(request: Request, running: RunningJob | None) -> Sequence[Gpu]:
    gpus = backend_for().open([gpu.uuid for gpu in chosen_gpus(request.gpus)])
    return running.gpus_among(gpus) if running and not request.gpus else gpus


def _opening(name: str, gpus: Sequence[GpuInfo], loop: Loop, request: Request) -> str:
    where = f"{name} on {' + '.join(map(str, gpus))}"
    doing = f"Watching {where}. Nothing is set." if request.dry_run else f"Tuning {where} for {loop.goal_text}."
    return doing if request.pid is None else f"{doing} Ctrl-C leaves the job running."


def _start(request: Request, gpus: Sequence[GpuInfo], heard: Hearing) -> Job:
    env = backend_for().job_environment(gpus, "index", os.environ) if request.gpus else {}
    return Job(request.command, env | heard.env, *heard.streams)


def _lease(request: Request, name: str, gpus: Sequence[GpuInfo], running: RunningJob | None, tell: Tell) -> Lease:
    terms = Terms(
        name,
        LeaseKind.TUNE,
        [gpu.uuid for gpu in gpus],
        wait=request.wait,
        duration_s=None if running else request.duration_s,
        attach=[*request.attach, *(running.foreign_pids if running else ())],
    )
    return open_lease(terms, gpus, tell)


def _see_through(job: Job | RunningJob, worker: Worker, setter: LeaseSetter | None, tell: Tell) -> list[str]:
    """Wait for the job's end, and return the notes on what went wrong meanwhile."""
    failure = None
    while not job.wait(CHECK_PERIOD_S):
        if failure is None and (failure := worker.check()):
            tell(f"{failure} The job runs on{', with the GPU as it was found' if setter else ''}.")
            if setter:
                setter.give_up(failure)
    worker.stop()
    notes = setter.notes() if setter else []
    if worker.failure:
        notes.append("The figures cover only the time for which the GPU was watched.")
    return notes


def _tune_job(request: Request, goal: Goal, trace: Trace | None, tell: Tell) -> Finished:
    running = None if request.pid is None else RunningJob(request.pid)
    command = running.command if running else request.command
    name = request.name or name_of(command)
    metric_names = {metric for rule in goal.require for metric in Rule(rule).names}
    with contextlib.ExitStack() as stack:
        heard = stack.enter_context(hearing(request.pace, metric_names, attached=running is not None))
        opened = _open_gpus(request, running)
        gpus = [gpu.info for gpu in opened]
        memory = _memory(request, name, gpus[0], tell)
        lease = None if request.dry_run else _lease(request, name, gpus, running, tell)
        try:
            cards = [CardReader(gpu, backend_for().counters(gpu)) for gpu in opened]
            observer = Observer(cards, heard.source, Clock())
            setter = LeaseSetter(lease) if lease else None
            gpus, choices = (lease.grant.gpus, lease.grant.choices) if lease else (gpus, {})
            loop = Loop(observer, options_for(goal, gpus, choices, request.pace.is_server(command)), setter, memory)
            followers = _followers(request, loop, trace, tell, request.dry_run or running is not None)
            if lease and setter:
                followers.append(Reporter(lease, setter, loop))
            tell(_opening(name, gpus, loop, request))
            job = running.follow(request.duration_s) if running else _start(request, gpus, heard)
        except BaseException:
            if lease:
                lease.close()
            raise
        worker = Worker(loop, followers)
        notes = _see_through(job, worker, setter, tell)
        if lease:
            lease.release()
        if not worker.stuck:
            observer.close()

    exit_ = job.exit if isinstance(job, Job) else None
    tuning = loop.tuning([*notes, *([trace.failure] if trace and trace.failure else [])])
    account = replace(loop.account(tuning), exit_status=exit_.status if exit_ else None, final=True)
    if lease:
        lease.close(account)
    record = _record(lease.grant.id if lease else "", name, gpus, tuning.outcome.setting, account)
    return Finished(Stored(record, tuning), exit_)


def tune(request: Request, tell: Tell) -> Finished:
    """Call it on the main thread. `tell` gets what the user should hear meanwhile, from any thread."""
    goal = _goal(request.goal)
    if request.command and request.pid is not None:
        raise InputError("Give either a command after `--` or --pid, not both.")
    if request.simulate is None:
        request.pace.check(attached=request.pid is not None)
        if request.pid is None:
            check_command(request.command)
    with contextlib.closing(Trace(request.trace)) if request.trace else contextlib.nullcontext() as trace:
        if request.simulate is not None:
            return _tune_model(request.simulate, request, goal, trace, tell)
        return _tune_job(request, goal, trace, tell)
