"""Refusing now, with the user's own rights, a workload that could only fail later."""

import os
import shutil
from typing import TYPE_CHECKING

from orchestrator.errors import InputError
from orchestrator.job.launcher import not_runnable

if TYPE_CHECKING:
    from orchestrator.spec.model import Spec


def check_programs(spec: "Spec") -> None:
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
