"""NVML at arm's length: a child with a time limit, so that a hung or crashing driver takes nobody else down."""

import json
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from orchestrator import boot
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.custody import RESTORE_PATIENCE_S, recover
from orchestrator.gpu.device import GpuError, GpuInfo
from orchestrator.gpu.journal import BusyError, Journal, boot_id, journalled_uuids
from orchestrator.processes import end_marked

TIMEOUT_S = 15.0
CLEAN = ("clean", "restored")


def _ask(timeout_s: float, *arguments: str) -> Any:
    child = subprocess.Popen(
        boot.command(__name__, *arguments), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        output = child.communicate(timeout=timeout_s)[0]
    except subprocess.TimeoutExpired:
        child.kill()  # not waited for: a process stuck in the driver may never go
        raise GpuError(f"The NVIDIA driver did not answer within {timeout_s:g} s. Check the kernel log.") from None
    if child.returncode:
        raise GpuError(f"A call to the NVIDIA driver crashed (status {child.returncode}). Check the kernel log.")
    answer = json.loads(output.splitlines()[-1])
    if "error" in answer:
        raise InputError(answer["error"])
    return answer["value"]


def survey(timeout_s: float = TIMEOUT_S) -> list[GpuInfo]:
    return [GpuInfo.from_json(gpu) for gpu in _ask(timeout_s, "survey")]


def restore(uuid: str, timeout_s: float = TIMEOUT_S, patience_s: float = RESTORE_PATIENCE_S) -> dict[str, str]:
    """Undo one GPU's journal. The state is clean, restored, busy, absent or failed."""
    if uuid not in journalled_uuids():
        return {"uuid": uuid, "state": "clean", "message": "nothing to restore"}
    try:
        state, message = _ask(timeout_s + patience_s, "restore", uuid, str(patience_s))
    except SweepctlError as error:
        state, message = "failed", f"{uuid} is NOT restored, and its journal is kept: {error}"
    return {"uuid": uuid, "state": state, "message": message}


def _restore_here(uuid: str, patience_s: float) -> tuple[str, str]:
    from orchestrator.gpu.nvidia.nvml import discover

    journal = Journal(uuid)
    try:
        journal.lock(patience_s=1.0)
    except BusyError:
        entry = journal.read()
        if not journal.left_by_root() and not (entry and entry.undo):
            return "clean", "in use by a sweep that has changed nothing"
        return "busy", "in use by a running sweep, which will restore it; pause or cancel that sweep to do so now"
    entry = journal.read()
    if entry and (not entry.undo or entry.boot_id != boot_id()):
        end_marked(entry.token)
        journal.remove()
        return "clean", "no setting was left changed"
    try:
        gpu = next((gpu for gpu in discover() if gpu.info.uuid == uuid), None)
    except InputError:
        gpu = None
    if gpu is None:
        if entry:
            end_marked(entry.token)
        return "absent", "not present; its journal is kept until it returns or the machine reboots"
    try:
        return ("restored", "settings put back") if recover(gpu, journal, patience_s) else ("clean", "nothing to do")
    except GpuError as error:
        return "failed", str(error)


def main() -> None:
    from orchestrator.gpu.nvidia.nvml import discover

    try:
        if sys.argv[1] == "survey":
            answer: dict[str, Any] = {"value": [asdict(gpu.info) for gpu in discover()]}
        else:
            answer = {"value": _restore_here(sys.argv[2], float(sys.argv[3]))}
    except (SweepctlError, OSError) as error:
        answer = {"error": str(error)}
    print("\n" + json.dumps(answer))
