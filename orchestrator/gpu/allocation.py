"""The GPUs that the caller may use: those that Slurm allocated, or that CUDA_VISIBLE_DEVICES names."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from orchestrator.errors import DeniedError, InputError, SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import UnknownOrderError, matching, select
from orchestrator.hardware import GpuInfo


def run_slurm(*argv: str, script: str | None = None, with_stderr: bool = False) -> str:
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
    return shutil.which("sinfo") is not None and "gpu" in run_slurm("sinfo", "--noheader", "--format=%G")


def allocated(present: list[GpuInfo], env: Mapping[str, str] = os.environ) -> list[GpuInfo]:
    """A Slurm job's GPUs. What Slurm itself noted counts, since a user can set CUDA_VISIBLE_DEVICES to anything."""
    noted = [word for word in env.get("SLURM_STEP_GPUS", env.get("SLURM_JOB_GPUS", "")).split(",") if word]
    if not noted:
        if (visible := backend_for().visible(present, env)) is not None:
            return visible
        return [] if manages_gpus() else present
    named = [word.strip() for word in env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    by_uuid = [gpu for gpu in present if any(not word.isdigit() and matching([gpu], word) for word in [*named, *noted])]
    # Slurm counts each instance of a split card, and each shard, as a device.
    if any(gpu.mig for gpu in present) or "SLURM_SHARDS_ON_NODE" in env:
        return by_uuid or _only_one(present, "this node shares cards between jobs")
    # Where a control group hides the other cards, all that is left is the job's.
    if len(present) <= len(noted):
        return present
    by_device_file = sorted(present, key=lambda gpu: gpu.index if gpu.minor is None else gpu.minor)
    candidates = [
        [gpu for gpu in present if str(gpu.index) in noted],
        [gpu for gpu in present if str(by_device_file.index(gpu)) in noted],
    ]
    if confirmed := [one for one in candidates if by_uuid and all(gpu in one for gpu in by_uuid)]:
        return confirmed[0]
    if not any(candidates):
        return by_uuid
    if by_uuid or candidates[0] != candidates[1]:
        return _only_one(present, "the driver, the device files and the job's environment disagree")
    return candidates[0]


def _only_one(present: list[GpuInfo], doubt: str) -> list[GpuInfo]:
    if len(present) > 1:
        raise UnknownOrderError(
            f"Slurm's numbers do not say which GPU is this job's, since {doubt}. "
            "Ask the administrator to have Slurm name GPUs by UUID, or to confine each job to its devices."
        )
    return present


def means_all(wanted: Sequence[int | str] | None) -> bool:
    return wanted is not None and [str(word).strip().lower() for word in wanted] == ["all"]


def usable(
    present: list[GpuInfo], wanted: list[int | str] | None, env: Mapping[str, str] = os.environ
) -> list[GpuInfo]:
    """The wanted GPUs, or with None or "all" the visible ones. Inside a Slurm job, only its own are allowed."""
    own = allocated(present, env) if "SLURM_JOB_ID" in env else present
    if wanted == []:
        raise InputError("gpus: name at least one, or leave it out for all that you can see.")
    if wanted is not None and not means_all(wanted):
        chosen = [select(present, one) for one in wanted]
    else:
        is_whole_job = "SLURM_JOB_ID" in env and len(env.get("CUDA_VISIBLE_DEVICES", "").split(",")) == len(own)
        in_doubt = backend_for().doubt_about_visible(present, env)
        visible = None if is_whole_job and in_doubt else backend_for().visible(present, env)
        chosen = own if visible is None else visible
    if not chosen and "SLURM_JOB_ID" in env:
        raise DeniedError("gpus: this Slurm job has no GPU. Ask for one with --gres=gpu:1.")
    if not chosen:
        raise InputError("gpus: CUDA_VISIBLE_DEVICES names no GPU that is here. Unset it, or name one with --gpus.")
    for gpu in chosen:
        if gpu not in own:
            listed = ", ".join(str(one.index) for one in own) or "none"
            raise DeniedError(
                f"gpus: {gpu} is not among those that Slurm allocated to this job ({listed}). "
                "Leave `gpus` out to use the job's own, or ask for more with --gres."
            )
    return list({gpu.uuid: gpu for gpu in chosen}.values())
