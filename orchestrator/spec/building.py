"""The spec that a file, a command and single keys add up to, checked with the user's own rights before it is sent."""

from __future__ import annotations

import os
import shutil
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.gpu.allocation import usable
from orchestrator.hardware import GpuInfo
from orchestrator.job.launcher import not_runnable
from orchestrator.records import Json
from orchestrator.spec.load import read_document
from orchestrator.spec.model import Spec
from orchestrator.validation import validate


def toml_value(text: str) -> Any:
    """A value as TOML reads it, or else the text itself, so that strings need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _put(document: Json, dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    section = document
    for parent in parents:
        if not isinstance(section.get(parent), dict):
            section[parent] = {}
        section = section[parent]
    section[last] = value


def build_spec(file: Path | None, keys: Sequence[tuple[str, Any]] = (), fallback_name: str = "sweep") -> Spec:
    """`keys` are dotted, and override the file's. A sweep is named after its file, unless it has a name."""
    document = read_document(file) if file else {}
    document.setdefault("name", file.stem if file and str(file) != "-" else fallback_name)
    for dotted_key, value in keys:
        _put(document, dotted_key, value)
    return validate(Spec, document, str(file) if file else "The sweep")


def with_usable_gpus(spec: Spec, survey: Callable[[], list[GpuInfo]], env: Mapping[str, str] = os.environ) -> Spec:
    """The spec with its GPUs as UUIDs wherever the environment has a say, since a daemon may number them otherwise."""
    named = "gpus" in spec.model_fields_set and not spec.all_gpus
    if "SLURM_JOB_ID" not in env and (named or "CUDA_VISIBLE_DEVICES" not in env):
        return spec
    gpus = usable(survey(), spec.gpus if named else None, env)
    return spec.model_copy(update={"gpus": [gpu.uuid for gpu in gpus]})


def check_programs(spec: Spec) -> None:
    """A placeholder, or a command that runs first, may yet supply what is missing, so those cases pass."""
    workload = spec.workload
    if workload is None or workload.setup or "{" in (workload.cwd or ""):
        return
    directory = workload.cwd or "."
    if not os.path.isdir(directory):
        raise InputError(f"workload.cwd: there is no folder {directory!r}. It is relative to where sweepctl is called.")
    if workload.before_run:
        return
    search_path = str(workload.env.get("PATH", "")) or None
    server_command = workload.server.command if workload.server else None
    for argv in filter(None, (workload.command, server_command)):
        program = os.path.join(directory, argv[0]) if "/" in argv[0] else argv[0]
        if "{" not in program and not shutil.which(program, path=search_path):
            raise InputError(f"workload.command: {not_runnable(argv[0], directory)}")
