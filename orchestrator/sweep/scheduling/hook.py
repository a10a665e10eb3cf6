"""The command that a sweep's owner wants run when it ends.

A process of ours stands between it and the supervisor. That one has a single thread, so it can change user safely,
and it adopts whatever the command leaves behind, so it can end it.
"""

import asyncio
import contextlib
import functools
import os
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator import processes
from orchestrator.children import Child, Link
from orchestrator.paths import Home
from orchestrator.store.tickets import Ticket
from orchestrator.sweep.channel import Channel

TIMEOUT_S = 600.0
LOGGED_BYTES = 1 << 20
MOST_AT_ONCE = 4
"""For each user. Cancelling a long queue would otherwise start a process for every sweep in it."""
RETRY_S = 2.0
LOADED = "loaded"


class _Hook(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    identity: processes.Identity
    log: Path
    parent_pid: int


@functools.lru_cache(maxsize=1024)
def _turns(loop: asyncio.AbstractEventLoop, uid: int) -> asyncio.Semaphore:
    """A semaphore serves one event loop, and each foreground run has its own."""
    return asyncio.Semaphore(MOST_AT_ONCE)


async def _delivered(hook: _Hook) -> bool:
    """False if our own process could not start, as during an upgrade. The command has then not been run."""
    try:
        child = Child(__name__)
    except OSError:
        return False
    child.post(hook)
    said = None
    with contextlib.suppress(EOFError):
        while True:
            said = await child.receive_on_loop()
    child.kill()
    return said == LOADED


async def run_hook(ticket: Ticket, home: Home) -> None:
    env = {"SWEEPCTL_SWEEP": ticket.id, "SWEEPCTL_NAME": ticket.name, "SWEEPCTL_STATE": str(ticket.state)}
    hook = _Hook(ticket.timing.on_end or [], env, ticket.identity, home.log(ticket.id), os.getpid())
    home.private("logs")
    async with _turns(asyncio.get_running_loop(), ticket.identity.uid):
        while not await _delivered(hook):
            await asyncio.sleep(RETRY_S)


def _copy_output(child: "subprocess.Popen[bytes]", channel: Channel) -> None:
    """Through a pipe, because the log's own descriptor would let the command fill our disk."""
    assert child.stdout
    pipes, room = [child.stdout], LOGGED_BYTES
    deadline_s = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline_s and not channel.stopping:
        exited = child.poll() is not None
        for pipe in select.select(pipes, [], [], 0 if exited else 0.05)[0]:
            data = pipe.read(1 << 16)
            channel.write_log(data[: max(0, room)])
            room -= len(data)
            if not data:
                pipes = []
        if exited:
            return


def main() -> None:
    supervisor = Link.to_parent()
    hook: _Hook = supervisor.receive()
    supervisor.send(LOADED)
    channel = Channel(None, hook.log)
    signal.signal(signal.SIGTERM, lambda *_: channel.ask_to_stop())
    processes.die_with_parent(signal.SIGTERM, hook.parent_pid)
    processes.adopt_orphans()
    try:
        child = hook.identity.start(hook.argv, hook.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0)
    except (OSError, ValueError) as error:
        channel.log(f"on_end cannot be run: {error}")
        return
    _copy_output(child, channel)
    status = child.poll()
    processes.end(processes.descendants, grace_s=1.0)
    channel.log("on_end was cut short" if status is None else f"on_end ended with status {status}")
