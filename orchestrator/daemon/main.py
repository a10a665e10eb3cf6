"""The daemon: a supervisor, its socket, and what systemd expects of it."""

import asyncio
import contextlib
import grp
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO

from aiohttp import web

from orchestrator.daemon.api import application
from orchestrator.daemon.connections import Connections
from orchestrator.daemon.holds import HoldsTask
from orchestrator.daemon.node import NodeTask
from orchestrator.errors import InputError, UnavailableError
from orchestrator.gpu.journal import journalled_uuids
from orchestrator.paths import Home
from orchestrator.spec.policy import Site
from orchestrator.store.database import database_url
from orchestrator.store.spool import DAEMON, Spool
from orchestrator.store.store import Store
from orchestrator.sweep.scheduling.queue import Queue, RecordedQueue
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.transport import short_path
from orchestrator.users import Caller

SOCKET_CHECK_S = 1.0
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
        try:
            os.chown(home.socket, -1, gid)
        except PermissionError:
            listener.close()
            home.socket.unlink()
            raise InputError(
                f"socket_group: only root or a member of {group!r} can open the socket to it. "
                "Start the daemon as one, or remove socket_group from the configuration."
            ) from None
    return listener


async def _keep_listening(
    listener: asyncio.Server, listen: Callable[[], Awaitable[asyncio.Server]], path: Path, report: Callable[[str], None]
) -> None:
    """Without its socket's file, a daemon could be neither reached nor replaced."""
    try:
        while True:
            await asyncio.sleep(SOCKET_CHECK_S)
            if not os.path.lexists(path):
                with contextlib.suppress(OSError, InputError):  # the next look tries again
                    listener.close()
                    listener = await listen()
                    report(f"The socket {path} was deleted, and has been made again.")
    finally:
        listener.close()


async def _claim(spool: Spool, home: Home) -> IO[str]:
    for _ in range(10):  # `status` looks at the same lock for an instant
        if claim := spool.claim(DAEMON):
            return claim
        await asyncio.sleep(0.02)
    raise InputError(f"A daemon is already running for {home.root}. See `sweepctl ping`.")


async def _open_database(queue: Queue) -> None:
    try:
        await queue.ask(queue.store.database.prepare, timeout_s=60)
    except UnavailableError as error:
        queue.database_problem = str(error)
    for problem in filter(None, (queue.database_problem, queue.store.database.warning())):
        log.warning("%s", problem)


def _uid_of(transport: asyncio.Transport) -> int:
    return Caller.on(transport.get_extra_info("socket")).uid


async def serve(home: Home, site: Site, simulate: str | None) -> int:
    """Run until SIGTERM or SIGINT. Returns 1 if a GPU is left changed."""
    loop, config = asyncio.get_running_loop(), site.config
    spool, url = Spool(home), database_url(home, config.database_url)
    with await _claim(spool, home):
        queue = RecordedQueue(home, Store(url, timeout_s=5.0))
        supervisor = Supervisor(home, site, queue, url, simulated_only=bool(simulate))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, supervisor.shut_down)
        if not simulate:
            for uuid in journalled_uuids():  # restoring starts now, whatever the database does
                supervisor.quarantine.add(uuid, "a journal is being restored")
        holds = HoldsTask(home, site, simulate)
        await holds.start()
        await _open_database(queue)
        await queue.adopt_spool(lambda ticket: bool(ticket.simulate) or not simulate)
        supervisor.leases.spool.adopt_orphans()
        node = NodeTask(supervisor, holds, simulate)
        app = application(supervisor, queue, holds, node, simulate)
        serving = asyncio.create_task(supervisor.serve())
        if config.metrics.enabled:
            from orchestrator.daemon.metrics import serve_metrics

            await serve_metrics(supervisor, node.ledger)
        api = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await api.setup()
        assert api.server
        connections = Connections(api.server, _uid_of)

        async def listen() -> asyncio.Server:
            return await loop.create_unix_server(connections, sock=_listen(home, config.socket_group), backlog=128)

        listening = asyncio.create_task(_keep_listening(await listen(), listen, home.socket, queue.report))
        log.info("listening on %s%s", home.socket, f" [simulated: {simulate}]" if simulate else "")
        node.start()
        notify("READY=1")
        watchdog = asyncio.create_task(_pet_watchdog())
        await serving
        notify("STOPPING=1")
        await node.stop()
        watchdog.cancel()
        holds.stop()
        listening.cancel()
        await api.cleanup()
        home.socket.unlink(missing_ok=True)
    return 1 if supervisor.quarantine.reasons else 0
