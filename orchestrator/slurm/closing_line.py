"""The line with which the epilog ends a batch job's output: what the job used on this node, and what was done to it."""

import contextlib
import os
import pwd
import re
import socket
import subprocess
import time
from datetime import datetime

from orchestrator.errors import SweepctlError
from orchestrator.gpu.allocation import run_slurm
from orchestrator.paths import Home
from orchestrator.spec.policy import load_config
from orchestrator.transport import Client
from orchestrator.units import duration_text, energy_text
from orchestrator.usage.records import JOULES_PER_KWH, Period

SETTLE_S = 6.0
"""How long the daemon may take to see that the job has left its GPUs."""
TIMEOUT_S = 5.0
CLOCK_SLACK_S = 60.0


def _line(client: Client, job: str, owner: str, began_at: float) -> str | None:
    from orchestrator.usage.totals import Totals

    deadline_s, host = time.monotonic() + SETTLE_S, socket.gethostname()
    while time.monotonic() < deadline_s and any(one["id"] == job for one in client.call("jobs", timeout_s=TIMEOUT_S)):
        time.sleep(0.2)
    wanted = {"by": "job", "job": job, "owner": owner, "host": host}
    totals = Totals({"job": client.call("usage-sums", timeout_s=TIMEOUT_S, since=began_at, **wanted)}, (), Period())
    if not (total := totals.overall).is_metered:
        return None
    used, idle = (energy_text(JOULES_PER_KWH * kwh) for kwh in (total.energy_kwh, total.idle_kwh))
    text = f"On {host} this job used {used} in {duration_text(3600 * total.watched_gpu_hours)} of GPU time"
    text += f", {idle} of it idle." if total.idle_kwh else "."
    details = totals.largest_first("job")[0].job
    if details["split"]:
        text += f" A GPU that it shared was divided {details['split']}."
    return f"sweepctl: {text}" + (f" It was {details['note'].rstrip('.')}." if details["note"] else "")


def _append(line: str, path: str, user: pwd.struct_passwd) -> None:
    """As the user, who named the path."""
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    subprocess.run(
        ["/bin/sh", "-c", 'test -f "$1" && printf "%s\\n" "$2" >>"$1"', "sh", path, line],
        user=user.pw_uid,
        group=user.pw_gid,
        extra_groups=groups,
        env={},
        cwd="/",
        capture_output=True,
        timeout=TIMEOUT_S,
    )


def append_to_output(job: str) -> None:
    """To its standard error, which is the same file unless the job keeps its results apart. Nothing here can fail."""
    home = Home.find()
    with contextlib.suppress(SweepctlError, OSError, ValueError, KeyError, subprocess.SubprocessError):
        if load_config(home.config).auto.mode == "off" or (client := Client.find(home)) is None:
            return
        shown, user = run_slurm("scontrol", "show", "job", job), pwd.getpwuid(int(os.environ["SLURM_JOB_UID"]))
        path, start = re.search(r"(?m)^ +StdErr=(/.*)$", shown), re.search(r"(?m)^ +StartTime=(\S+)", shown)
        if path and start:
            began_at = datetime.fromisoformat(start[1]).timestamp() - CLOCK_SLACK_S
            if line := _line(client, f"slurm-{job}", user.pw_name, began_at):
                _append(line, path[1], user)
