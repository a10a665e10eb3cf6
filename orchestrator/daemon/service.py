"""The daemon: a supervisor, its socket, and what systemd expects of it."""

import asyncio
import contextlib
import grp
import logging
import os
import signal
import socket

from aiohttp import web

from orchestrator.daemon.api import Api
from orchestrator.daemon.client import short_path
from orchestrator.errors import InputError, UnavailableError
from orchestrator.gpu.journal import journalled_uuids
from orchestrator.paths import Home
from orchestrator.scheduler.queue import Queue, needs_care
from orchestrator.scheduler.spool import Spool
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.spec.policy import Config
from orchestrator.store.database import database_url
from orchestrator.store.store import Store

log = logging.getLogger("sweepctl")


class _Journald(logging.Formatter):
    """journald adds the time itself, and reads the priority from a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        priority = {logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}.get(record.levelno, 7)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Journald() if "JOURNAL_STREAM" in os.environ else logging.Formatter("%(asctime)s %(message)s")
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    log.setLevel(logging.INFO)


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)


async def _pet_watchdog() -> None:
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(min(10.0, int(os.environ.get("WATCHDOG_USEC", 60e6)) / 4e6))


def _listen(home: Home, group: str | None) -> socket.socket:
    try:
        gid = (int(group) if group.isdigit() else grp.getgrnam(group).gr_gid) if group else None
    except KeyError:
        raise InputError(f"socket_group: there is no group {group!r}. Create it: groupadd --system {group}") from None
    home.socket.parent.mkdir(parents=True, exist_ok=True)
    home.socket.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_path(home.socket) as path:
        listener.bind(path)  # nobody can connect before listen(), which comes after the mode is set
    home.socket.chmod(0o600 if gid is None else 0o660)
    if gid is not None:
        os.chown(home.socket, -1, gid)
    return listener


async def serve(home: Home, config: Config, simulate: str | None) -> int:
    """Run until SIGTERM or SIGINT. Returns 1 if a GPU is left changed."""
    spool, url = Spool(home), database_url(home, config.database_url)
    for _ in range(10):  # `status` looks at the same lock for an instant
        if only_daemon := spool.claim("daemon"):
            break
        await asyncio.sleep(0.02)
    else:
        raise InputError(f"A daemon is already running for {home.root}. See `sweepctl ping`.")
    queue = Queue(spool, Store(url, patience_s=5.0))
    supervisor = Supervisor(home, config, queue, url)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, supervisor.shut_down)
    if not simulate:
        supervisor.quarantine |= dict.fromkeys(journalled_uuids(), "a journal is being restored")
    cycling = asyncio.create_task(supervisor.serve())  # restoring starts now, whatever the database does
    try:
        await queue.ask(queue.store.database.prepare, patience_s=60)
    except UnavailableError as error:
        queue.database_problem = str(error)
    for problem in filter(None, (queue.database_problem, queue.store.database.warning())):
        log.warning("%s", problem)
    for ticket in spool:
        # A daemon started with --simulate must never pick up a sweep on a real GPU.
        if not ticket.foreground and needs_care(ticket) and (ticket.simulate or not simulate):
            queue.adopt(ticket)
    supervisor.wake()
    if config.metrics.enabled:
        from orchestrator.daemon.metrics import serve_metrics

        serve_metrics(supervisor)
    server = web.AppRunner(Api(supervisor, simulate).application(), access_log=None, shutdown_timeout=1)
    await server.setup()
    await web.SockSite(server, _listen(home, config.socket_group)).start()
    log.info("listening on %s%s", home.socket, f" [simulated: {simulate}]" if simulate else "")
    notify("READY=1")
    watchdog = asyncio.create_task(_pet_watchdog())
    with only_daemon:
        await cycling
        notify("STOPPING=1")
        watchdog.cancel()
        await server.cleanup()
        home.socket.unlink(missing_ok=True)
    return int(bool(supervisor.quarantine))
