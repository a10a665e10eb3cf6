"""Slurm places the work: one exclusive job for each node."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
from typing import TYPE_CHECKING, NamedTuple

from orchestrator import boot
from orchestrator.errors import InputError, SweepctlError
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.records import Setting, new_id

if TYPE_CHECKING:  # `exec` loads this module, and must start quickly
    from orchestrator.spec.model import Spec

WARNING_S = 60
"""How long before its time limit a job is told to pause and requeue itself."""
COMMENT_PREFIX = "sweepctl:"
COMMENT_KEYS = {"clock": GRAPHICS_CLOCK, "memory": MEMORY_CLOCK, "cap": POWER_LIMIT}


class Job(NamedTuple):
    job: str
    node: str


def _slurm(*argv: str, script: str | None = None, with_stderr: bool = False) -> str:
    try:
        done = subprocess.run(argv, input=script or "", capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise InputError(f"{argv[0]} was not found. Use --slurm on a machine that can submit Slurm jobs.") from None
    except subprocess.TimeoutExpired:
        raise SweepctlError(f"{argv[0]} did not answer within two minutes.") from None
    if done.returncode:
        raise InputError(f"{argv[0]} refused: {done.stderr.strip()}")
    return (done.stdout + done.stderr if with_stderr else done.stdout).strip()


def manages_gpus() -> bool:
    return shutil.which("sinfo") is not None and "gpu" in _slurm("sinfo", "--noheader", "--format=%G")


def comment_for(setting: Setting) -> str:
    """The comment with which a job asks the site's prolog for this setting."""
    values = {key: setting.value(knob) for key, knob in COMMENT_KEYS.items()}
    return COMMENT_PREFIX + ",".join(f"{key}={value:g}" for key, value in values.items() if value is not None)


def asked_in(comment: str) -> dict[str, str]:
    """By the names of the knobs, what a job's comment asks for. Other words may stand before and after."""
    words = comment.partition(COMMENT_PREFIX)[2].split()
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
        return _slurm("squeue", "--noheader", f"--jobs={job}", "--format=%T") in ("", "PENDING")
    except SweepctlError as error:
        return "Invalid job id" in str(error)


def note_on(job: str, text: str) -> None:
    """For `scontrol show job` and `sacct`, since not every site can have our task prolog."""
    with contextlib.suppress(SweepctlError):
        _slurm("scontrol", "update", f"JobId={job}", "AdminComment=" + " ".join(text.split()))


def batch_script(spec: "Spec") -> str:
    """The spec travels inside the script, so a node needs no copy of the file and a requeue sees the same one."""
    command = shlex.join(boot.command("orchestrator.cli", "slurm-job", "-", "--study", new_id()))
    return f"#!/bin/sh\nexec {command} <<'SWEEPCTL_SPEC'\n{json.dumps(spec.to_json())}\nSWEEPCTL_SPEC\n"


def submit(spec: "Spec", nodes: str | None, more_options: str) -> list[Job]:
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
            r"on nodes (\S+)", _slurm("sbatch", *options, "--test-only", script=script, with_stderr=True)
        )
        if not picked:
            raise InputError("Slurm did not say where the job would run. Name the nodes with --nodes.")
        nodes = picked[1]
    names = _slurm("scontrol", "show", "hostnames", nodes).split()
    jobs: list[Job] = []
    for name in names:
        try:
            job = _slurm("sbatch", *options, f"--nodelist={name}", script=script).split(";")[0]
        except SweepctlError:
            for earlier in jobs:
                _slurm("scancel", earlier.job)
            raise
        jobs.append(Job(job, name))
    return jobs


def job_key(spec: "Spec") -> str:
    """The same for every start of one job on the same GPUs. Job numbers wrap, so the spec is part of it."""
    from orchestrator.scheduler.tickets import derived_id

    if "SLURM_JOB_ID" not in os.environ:
        raise InputError("This command runs inside a Slurm job. Use `sweepctl submit --slurm`.")
    return derived_id(
        f"{os.environ.get('SLURM_CLUSTER_NAME')}/{os.environ['SLURM_JOB_ID']}/{json.dumps(spec.to_json())}"
    )


def requeue() -> None:
    _slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
