"""What `doctor` looks at. Only `verify_control` ever leads to a setter."""

import importlib.metadata
import sys
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.cli import terminal
from orchestrator.daemon.client import Client
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.device import GpuInfo, select
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.nvidia.nvml import privileged
from orchestrator.paths import Home
from orchestrator.results.sources import Local
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import load_config


class Finding(NamedTuple):
    level: str
    topic: str
    message: str
    remedy: str = ""


def _of_gpu(gpu: GpuInfo) -> Iterator[Finding]:
    if gpu.refusal or not privileged():
        why = gpu.refusal or "this process lacks CAP_SYS_ADMIN"
        yield Finding(
            "warn",
            "permissions",
            f"{gpu} is read-only here: {why}",
            "Measuring works; for settings use sudo or the daemon.",
        )
    else:
        yield Finding("ok", "permissions", f"{gpu} can be changed by this process")
    if gpu.persistence is False:
        remedy = "Start nvidia-persistenced, or a recommended setting will not outlast your job."
        yield Finding(
            "warn", "persistence mode", f"off on {gpu}, so settings revert when its last client exits", remedy
        )
    else:
        yield Finding("ok", "persistence mode", f"{'on' if gpu.persistence else 'not reported'} on {gpu}")
    if gpu.mig:
        yield Finding(
            "warn", "MIG", f"on for {gpu}: clocks, caps and energy cover every instance", "Sweep a GPU with MIG off."
        )
    else:
        yield Finding("ok", "MIG", f"off on {gpu}")
    journal = Journal(gpu.uuid)
    if journal.left_by_root() or ((entry := journal.read()) and entry.undo):
        yield Finding(
            "warn", "journal", f"{gpu} has changed settings on record", "If no sweep is running: sudo sweepctl restore"
        )


def _driver() -> Iterator[Finding]:
    try:
        gpus = probe.survey()
    except SweepctlError as error:
        gpus, why = [], str(error).partition(". ")[0]
    else:
        why = "the driver reports no GPU"
    if not gpus:
        yield Finding(
            "fail",
            "driver",
            why,
            "Install or load the NVIDIA driver; in a container, pass the GPUs in. --simulate needs none.",
        )
        return
    yield Finding("ok", "driver", f"{gpus[0].driver}, with {len(gpus)} GPU{'s' * (len(gpus) > 1)}")
    for gpu in gpus:
        yield from _of_gpu(gpu)


def _cupy() -> Finding:
    found = sorted(
        {
            f"{d.name} {d.version}"
            for d in importlib.metadata.distributions()
            if (d.name or "").lower().startswith("cupy")
        }
    )
    if len(found) == 1:
        return Finding("ok", "CuPy", found[0])
    remedy = "Install one of 'sweepctl[cuda13]' and 'sweepctl[cuda12]'; a P100 or V100 needs the latter."
    return Finding(
        "warn",
        "CuPy",
        f"conflicting: {', '.join(found)}" if found else "missing; only built-in workloads need it",
        remedy,
    )


def _database(home: Home) -> Iterator[Finding]:
    local = Local(home)
    try:
        load_config(home.config)
        database = local.store.database
        if warning := database.warning():
            yield Finding("warn", "database", *warning.split(". ", 1))
        if local.exists and database.revision():
            database.prepare()
            yield Finding("ok", "database", f"{database}, schema {database.revision()}")
        else:
            yield Finding("ok", "database", f"{database} will be created on first use")
    except SweepctlError as error:
        yield Finding("fail", "database", str(error), f"Check SWEEPCTL_DATABASE_URL and {home.config}.")


def _daemon(home: Home) -> Iterator[Finding]:
    try:
        answer = Client.require(home).call("ping", timeout_s=5)
    except SweepctlError as error:
        yield Finding("warn", "daemon", *str(error).split(". ", 1))
        return
    yield Finding("ok", "daemon", f"version {answer['version']}, process {answer['pid']}")
    for uuid, why in answer["quarantine"].items():
        yield Finding(
            "fail", "quarantine", f"{uuid}: {why}", "The daemon keeps retrying. A reboot clears every setting."
        )


def examine() -> list[Finding]:
    home = Home.find()
    return [*_driver(), _cupy(), *_database(home), *_daemon(home)]


def verify_control(wanted: str) -> list[Finding]:
    """A real sweep of one gentle setting over an idle GPU, so that what is proved is the path that sweeps take."""
    before = select(probe.survey(), wanted)
    clocks, axes = before.graphics_clocks(), dict[str, float]()
    if clocks:
        axes["graphics_mhz"] = clocks[len(clocks) // 2]
    if before.power_limit_w and before.min_limit_w and before.power_limit_w > before.min_limit_w:
        axes["power_limit_w"] = max(before.min_limit_w, round(0.9 * before.power_limit_w))
    if not axes:
        raise InputError(f"{before} has no clock or limit to set.")
    protocol = {"settle": 0.3, "warmup_runs": 0, "min_measure": 0, "when_busy": "wait"}
    data = {"name": "verify-control", "gpus": [before.uuid], "repeats": 1, "sweep": axes, "protocol": protocol}
    workload = {"command": [sys.executable, "-I", "-c", "import time; time.sleep(0.5)"]}
    foreground, (ticket,) = terminal.start(Spec.model_validate(data | {"workload": workload}), None)
    runs = [run for run in foreground.queue.store.runs(ticket.id) if not run.baseline]
    if ticket.state != "done" or not runs:
        return [Finding("fail", "control", ticket.reason or ticket.state)]
    after, run = select(probe.survey(), before.uuid), runs[-1]
    read_back = f"{run.setting} set by {run.mechanism}; read back {run.achieved_mhz} MHz and {run.enforced_limit_w} W"
    restored = (after.power_limit_w, after.application_clocks_mhz) == (
        before.power_limit_w,
        before.application_clocks_mhz,
    )
    return [
        Finding("ok", "control", read_back)
        if run.usable
        else Finding("fail", "control", read_back, f"Flags: {' '.join(run.flags)}."),
        Finding(
            "ok" if restored else "fail",
            "restore",
            f"the limit is {after.power_limit_w} W, and was {before.power_limit_w} W",
        ),
    ]
