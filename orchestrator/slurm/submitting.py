"""`submit --slurm`: one exclusive job for each node, and what that job does there."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import signal
import time
from typing import NamedTuple

from orchestrator import boot
from orchestrator.answers.usage import AUTO_WORD, COMMENT_KEYS, COMMENT_PREFIX
from orchestrator.errors import InputError, SweepctlError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.gpu.allocation import allocated, manages_gpus, run_slurm
from orchestrator.gpu.device import select
from orchestrator.hardware import GpuInfo
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, State, new_id
from orchestrator.spec.model import Spec
from orchestrator.status import Status
from orchestrator.sweep import borrowing
from orchestrator.sweep.caller import Observer
from orchestrator.sweep.control import submit
from orchestrator.sweep.running import run_spec
from orchestrator.transport import Client

WARNING_S = 60
"""How long before its time limit a job is told to pause and requeue itself."""
OUTSIDE_THE_JOB = (
    "This sweep runs in the node's daemon, outside the job's CPU and memory limits: it uses a sensor of the site's, "
    "or the daemon lends no setters."
)


class SlurmJob(NamedTuple):
    job: str
    node: str


def asked_in(comment: str) -> dict[str, str]:
    """By the names of the knobs, what a job's comment asks for. Other words may stand before and after."""
    words = AUTO_WORD.sub("", comment).partition(COMMENT_PREFIX)[2].split()
    asked = {}
    for part in words[0].split(",") if words else [""]:
        key, _, value = part.partition("=")
        knob = COMMENT_KEYS.get(key.lower())
        if knob is None or not value or knob.name in asked:
            raise InputError(
                f"{part[:40]!r} is not understood. Write --comment={COMMENT_PREFIX}clock=1200,cap=400, with each of "
                f"{', '.join(COMMENT_KEYS)} at most once."
            )
        asked[knob.name] = value
    return asked


def has_ended(job: str) -> bool:
    """False too while Slurm cannot say."""
    try:
        return run_slurm("squeue", "--noheader", f"--jobs={job}", "--format=%T") in ("", "PENDING")
    except SweepctlError as error:
        return "Invalid job id" in str(error)


def note_on(job: str, text: str) -> None:
    """For `scontrol show job` and `sacct`, since not every site can have our task prolog."""
    with contextlib.suppress(SweepctlError):
        run_slurm("scontrol", "update", f"JobId={job}", "AdminComment=" + " ".join(text.split()))


def batch_script(spec: Spec) -> str:
    """The spec travels inside the script, so a node needs no copy of the file and a requeue sees the same one."""
    command = shlex.join(boot.command("orchestrator.cli", "slurm-job", "-", "--study", new_id()))
    return f"#!/bin/sh\nexec {command} <<'SWEEPCTL_SPEC'\n{json.dumps(spec.to_json())}\nSWEEPCTL_SPEC\n"


def submit_jobs(spec: Spec, nodes: str | None, more_options: str) -> list[SlurmJob]:
    try:
        extra = shlex.split(more_options)
    except ValueError as error:
        raise InputError(f"--sbatch: {error}. Check its quotes.") from None
    if spec.schedule.cron:
        raise InputError("schedule.cron cannot be used with --slurm. Use scrontab to submit regularly.")
    options = ["--parsable", "--nodes=1", "--exclusive", "--requeue", "--open-mode=append", f"--job-name={spec.name}"]
    options.append(f"--signal=B:USR1@{WARNING_S}")
    if manages_gpus() and not any(option.startswith(("--gres", "--gpus", "-G")) for option in extra):
        options.append(f"--gres=gpu:{max(len(spec.gpus), *(gpu + 1 for gpu in spec.gpus if isinstance(gpu, int)), 1)}")
    options, script = [*options, *extra], batch_script(spec)
    if not nodes:  # a sweep stays on its GPU, so a requeued job must return to its node: ask which Slurm would pick
        picked = re.search(
            r"on nodes (\S+)", run_slurm("sbatch", *options, "--test-only", script=script, with_stderr=True)
        )
        if not picked:
            raise InputError("Slurm did not say where the job would run. Name the nodes with --nodes.")
        nodes = picked[1]
    names = run_slurm("scontrol", "show", "hostnames", nodes).split()
    jobs: list[SlurmJob] = []
    for name in names:
        try:
            job = run_slurm("sbatch", *options, f"--nodelist={name}", script=script).split(";")[0]
        except SweepctlError:
            for earlier in jobs:
                run_slurm("scancel", earlier.job)
            raise
        jobs.append(SlurmJob(job, name))
    return jobs


def job_key(spec: Spec) -> str:
    """The same for every start of one job on the same GPUs. Job numbers wrap, so the spec is part of it."""
    from orchestrator.store.tickets import derived_id

    if "SLURM_JOB_ID" not in os.environ:
        raise InputError("This command runs inside a Slurm job. Use `sweepctl submit --slurm`.")
    return derived_id(
        f"{os.environ.get('SLURM_CLUSTER_NAME')}/{os.environ['SLURM_JOB_ID']}/{json.dumps(spec.to_json())}"
    )


def requeue() -> None:
    run_slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])


def counted_within_job(spec: Spec, present: list[GpuInfo]) -> Spec:
    """For `submit --slurm`, whose user cannot know the cards: index 0 is the first GPU that Slurm gave the job."""
    uuids = [gpu.uuid for gpu in allocated(present)]
    if spec.all_gpus:
        return spec.model_copy(update={"gpus": uuids})
    chosen = []
    for wanted in spec.gpus:
        uuid = next(iter(uuids[int(wanted) :]), None) if str(wanted).isdigit() else select(present, wanted).uuid
        if uuid not in uuids:
            raise InputError(
                f"gpus: GPU {wanted} is not among the {len(uuids)} that Slurm allocated. Ask for it with --gres."
            )
        chosen.append(uuid)
    return spec.model_copy(update={"gpus": chosen})


def _through_daemon(spec: Spec, key: str, study_id: str | None) -> tuple[list[Status], int | None]:
    """The sweeps are tied to this process, so the daemon pauses them even if we are killed outright."""
    received: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    client = Client.require(Home.find())
    statuses = submit(spec, key=key, study=study_id, tied=True).statuses
    while active := [status.id for status in statuses if status.state in ACTIVE]:
        time.sleep(0.25)
        try:
            if received:
                for sweep_id in active:
                    client.call("sweeps", sweep_id, "pause", body={})
            statuses = [Status.from_json(client.call("sweeps", status.id)) for status in statuses]
        except (UnavailableError, InputError):  # the daemon is restarting, or the sweep has just ended
            if received:
                break
    return statuses, next(iter(received), None)


def carry_out(spec: Spec, study_id: str | None, observer: Observer) -> tuple[list[Status], bool]:
    """How the job's sweeps stand, and whether the job should requeue itself to go on with them."""
    spec = counted_within_job(spec, probe.survey())
    key = job_key(spec)
    if borrowing.needs_daemons_queue(spec):
        observer.warn(OUTSIDE_THE_JOB)
        statuses, interruption = _through_daemon(spec, key, study_id)
    else:
        finished = run_spec(spec, None, observer, key, study_id)
        statuses, interruption = finished.statuses, finished.signal
    # SIGTERM may be scancel's, so only the warning before the time limit requeues.
    return statuses, interruption == signal.SIGUSR1 and any(status.state == State.PAUSED for status in statuses)
