"""Where a job's output goes: a pipe, or a terminal for a job whose lines must arrive as they are printed."""

import contextlib
import fcntl
import os
import termios
import tty
from collections.abc import Mapping

from orchestrator.processes import Identity

ROWS = 50
COLUMNS = 200
"""tqdm prints nothing on a terminal without a size, and cuts its line to the width. rich wraps to it."""
PIPE_BYTES = 1 << 20


def open_output(terminal: bool, owner: Identity) -> tuple[int, int]:
    """Our end, which does not block, and the job's."""
    if terminal:
        ours, theirs = os.openpty()
        tty.setraw(theirs)
        termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    else:
        ours, theirs = os.pipe()
        with contextlib.suppress(OSError):  # over the user's quota of pipe memory, the usual size will do
            fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):  # only a job that opens /dev/stdout or /dev/stderr by name needs this
            os.fchown(theirs, owner.uid, owner.gid)
    os.set_blocking(ours, False)
    return ours, theirs


def terminal_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """What describes our terminal in place of the submitter's, who may have had none."""
    env = {"COLUMNS": str(COLUMNS), "LINES": str(ROWS), "PAGER": "cat", "GIT_PAGER": "cat"}  # nobody turns pages
    if inherited.get("TERM", "") in ("", "dumb", "unknown"):  # rich would draw no bar until the job ends
        env["TERM"] = "xterm"
    return env
