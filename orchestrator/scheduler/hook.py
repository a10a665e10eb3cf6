"""The command that a sweep's owner wants run when it ends."""

import asyncio
import contextlib
import secrets
import subprocess
import time

from orchestrator import processes
from orchestrator.paths import Home
from orchestrator.scheduler.spool import Ticket
from orchestrator.sweep.channel import Channel

TIMEOUT_S = 600.0
LOGGED_BYTES = 1 << 20


async def run_hook(ticket: Ticket, home: Home) -> None:
    channel, token, loop = Channel(None, home.log(ticket.id)), secrets.token_hex(8), asyncio.get_running_loop()
    env = {
        "SWEEPCTL_SWEEP": ticket.id,
        "SWEEPCTL_NAME": ticket.name,
        "SWEEPCTL_STATE": ticket.state,
        processes.MARKER: token,
    }
    identity = processes.Identity(**ticket.identity)
    try:
        child = identity.start(
            ticket.schedule["on_end"], env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
        )
    except (OSError, ValueError) as error:
        channel.log(f"on_end cannot be run: {error}")
        return
    room = LOGGED_BYTES

    def copy() -> None:
        # Through a pipe, because the log's own descriptor would let the command fill our disk.
        nonlocal room
        data = child.stdout.read(1 << 16)
        channel.write_log(data[: max(0, room)])
        room -= len(data)
        if not data:
            loop.remove_reader(child.stdout)

    loop.add_reader(child.stdout, copy)
    deadline_s = time.monotonic() + TIMEOUT_S
    try:
        while child.poll() is None and time.monotonic() < deadline_s:
            await asyncio.sleep(0.05)
    finally:
        loop.remove_reader(child.stdout)
        if child.poll() is None:
            processes.end_marked(token)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)
        child.stdout.close()
    channel.log(f"on_end ended with status {child.returncode}")
