"""The HTTP API on the Unix socket. docs/api.md describes it."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import psutil
from aiohttp import web
from pydantic import Field, StrictBool, StrictInt

from orchestrator import __version__
from orchestrator.daemon import files
from orchestrator.daemon.peers import Peer, RateLimit
from orchestrator.errors import DeniedError, InputError, NotFoundError, SweepctlError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.gpu.device import GpuInfo
from orchestrator.processes import Identity
from orchestrator.records import without_output
from orchestrator.scheduler import admission
from orchestrator.scheduler.runner_process import in_driver_thread
from orchestrator.scheduler.spool import ACTIVE, Ticket
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.spec.fields import Section
from orchestrator.spec.load import validate
from orchestrator.spec.model import Spec

LARGEST_REQUEST_BYTES = 2 << 20
SURVEY_FRESH_S = 1.0
QUICK_S = 1.0
STATUSES = {NotFoundError: 404, DeniedError: 403, InputError: 400, SweepctlError: 503}
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Id = Annotated[StrictInt, Field(ge=0, lt=2**32 - 1)]


class RunAs(Section):
    uid: Id
    gid: Id
    groups: list[Id] = Field(max_length=1024)


class Context(Section):
    cwd: Annotated[Text, Field(pattern=r"^/[^\x00]*$")] = "/"
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text] = {}
    run_as: RunAs | None = None
    tied: StrictBool = False
    accept_changes: StrictBool = False


class Submission(Context):
    spec: dict[str, Any]
    key: str | None = Field(None, max_length=200)


def _peer(request: web.Request) -> Peer:
    if request.transport is None:
        raise web.HTTPBadRequest
    return Peer.of(request.transport.get_extra_info("socket"))


def _number(request: web.Request, name: str, default: int) -> int:
    text = request.match_info.get(name) or request.query.get(name, str(default))
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 16):
        raise InputError(f"{name} must be a whole number.")
    return int(text)


async def _body(request: web.Request) -> Any:
    try:
        return json.loads(await asyncio.wait_for(request.read(), 10) or b"{}")
    except (ValueError, RecursionError, TimeoutError):
        raise InputError("The request's body must be one JSON object.") from None


class Api:
    def __init__(self, supervisor: Supervisor, simulate: str | None) -> None:
        self._supervisor, self._queue, self._simulate = supervisor, supervisor.queue, simulate
        self._limit = RateLimit(supervisor.config.requests_per_s)
        self._surveyed: tuple[float, list[GpuInfo]] = (0.0, [])
        self._admitting = asyncio.Lock()

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> web.Response:
            if not self._limit.allows(_peer(request).uid):
                return web.json_response({"error": "Too many requests; slow down."}, status=429)
            try:
                if (request.content_length or 0) > LARGEST_REQUEST_BYTES:
                    return web.json_response({"error": "The request is over the limit of 2 MiB."}, status=413)
                return web.json_response(await handler(request))
            except SweepctlError as error:
                status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
                return web.json_response({"error": str(error)}, status=status)
            except web.HTTPException as error:
                return web.json_response({"error": error.reason}, status=error.status)

        app, one = web.Application(middlewares=[guard], client_max_size=LARGEST_REQUEST_BYTES), "/v1/sweeps/{ref:[^/]+}"
        routes: list[tuple[str, str, Any]] = [
            ("GET", "/v1/ping", self.ping),
            ("GET", "/v1/sweeps", self.sweeps),
            ("POST", "/v1/sweeps", self.submit),
            ("GET", one, self.status),
            ("GET", one + "/record", self.record),
            ("GET", one + "/runs", self.runs),
            ("GET", one + "/log", self.log),
            ("GET", one + "/outputs/{name}", self.output),
            ("POST", one + "/{action:pause|cancel|resume}", self.control),
            ("GET", "/v1/runs/{run}/samples", self.samples),
        ]
        app.add_routes(web.route(*route) for route in routes)
        return app

    def _status(self, ticket: Ticket, peer: Peer) -> dict[str, Any]:
        return self._queue.status(ticket) | ({} if peer.owns(ticket) else {"reason": without_output(ticket.reason)})

    async def _resolve(self, request: web.Request) -> str:
        """The id that a reference means. The spool answers for the database while that is away."""
        reference, queue = request.match_info["ref"], self._queue
        if queue.find(reference):
            return reference
        try:
            return (await queue.ask(queue.store.sweep, reference, patience_s=QUICK_S)).id
        except UnavailableError:
            if named := [t for t in queue.tickets.values() if t.name == reference] or [
                t for t in queue.spool if t.name == reference
            ]:
                return max(named, key=lambda ticket: ticket.created_at).id
        return (await queue.ask(queue.store.sweep, reference, patience_s=5)).id

    async def _own_ticket(self, request: web.Request) -> Ticket:
        sweep_id = await self._resolve(request)
        if (ticket := self._queue.find(sweep_id)) is None:
            raise DeniedError(f"{sweep_id} was not submitted on this node, so only its results can be read here.")
        _peer(request).must_own(ticket)
        return ticket

    async def ping(self, _: web.Request) -> dict[str, Any]:
        return {
            "version": __version__,
            "pid": os.getpid(),
            "simulate": self._simulate,
            "quarantine": self._supervisor.quarantine,
            "database_problem": self._queue.database_problem,
        }

    async def sweeps(self, request: web.Request) -> list[dict[str, Any]]:
        queue, peer, limit = self._queue, _peer(request), _number(request, "limit", 0)
        try:
            recorded = await queue.ask(queue.store.sweeps, max(0, limit) or None, patience_s=QUICK_S)
        except UnavailableError:
            recorded = []
        found = {sweep.id: sweep.status() for sweep in recorded}
        unsure = filter(None, (queue.find(s.id) for s in recorded if s.state in ACTIVE and s.id not in queue.tickets))
        found |= {ticket.id: self._status(ticket, peer) for ticket in (*unsure, *queue.tickets.values())}
        return sorted(found.values(), key=lambda status: -status["created_at"])

    async def status(self, request: web.Request) -> dict[str, Any]:
        sweep_id = await self._resolve(request)
        if ticket := self._queue.find(sweep_id):
            return self._status(ticket, _peer(request))
        return (await self._queue.ask(self._queue.store.sweep, sweep_id)).status()

    async def record(self, request: web.Request) -> dict[str, Any]:
        sweep = await self._queue.ask(self._queue.store.sweep, request.match_info["ref"])
        if ticket := self._queue.find(sweep.id):
            sweep.state, sweep.reason = ticket.state, without_output(ticket.reason)
        return vars(sweep)

    async def runs(self, request: web.Request) -> list[dict[str, Any]]:
        after = min(_number(request, "after", 0), 2**31 - 1)
        return list(
            map(vars, await self._queue.ask(self._queue.store.runs_page, await self._resolve(request), max(0, after)))
        )

    async def samples(self, request: web.Request) -> Any:
        after = (min(max(_number(request, "gpu", -1), -1), 32767), _number(request, "t_us", 0))
        return await self._queue.ask(
            self._queue.store.samples_page, min(abs(_number(request, "run", 0)), 2**31 - 1), after
        )

    async def log(self, request: web.Request) -> dict[str, Any]:
        return files.read_log(
            self._supervisor.home, (await self._own_ticket(request)).id, _number(request, "offset", 0)
        )

    async def output(self, request: web.Request) -> Any:
        return files.read_output(
            self._supervisor.home, (await self._own_ticket(request)).id, request.match_info["name"]
        )

    def _identity(self, peer: Peer, context: Context) -> Identity:
        peer.must_be_able_to_run()
        if context.run_as and peer.uid != 0:
            raise DeniedError("Only root may submit as another user.")
        who = context.run_as or peer
        return Identity(who.uid, who.gid, who.groups, context.cwd, context.env)

    def _survey(self) -> list[GpuInfo]:
        if time.monotonic() - self._surveyed[0] > SURVEY_FRESH_S:
            gpus = probe.survey(min(probe.TIMEOUT_S, self._supervisor.config.driver_timeout_s))
            self._surveyed = (time.monotonic(), gpus)
        return self._surveyed[1]

    def _admit(self, submission: Submission, identity: Identity) -> tuple[list[Ticket], list[str]]:
        plans = admission.plans_for(validate(Spec, submission.spec), self._simulate, self._survey)
        for plan in plans:
            admission.check(plan, self._supervisor.config, for_daemon=True)
        tickets = admission.make_tickets(plans, identity, self._simulate, False, submission.key)
        return tickets, list(dict.fromkeys(warning for plan in plans for warning in plan.warnings))

    async def submit(self, request: web.Request) -> dict[str, Any]:
        peer, submission = _peer(request), validate(Submission, await _body(request), "The request")
        identity, most = self._identity(peer, submission), self._supervisor.config.policy.max_sweeps_per_user
        async with self._admitting:
            tickets, warnings = await in_driver_thread(self._admit, submission, identity)
            known = {ticket.id: old for ticket in tickets if (old := self._queue.find(ticket.id))}
            new = [ticket for ticket in tickets if ticket.id not in known]
            if sum(t.identity["uid"] == identity.uid for t in self._queue.tickets.values()) + len(new) > most:
                raise DeniedError(
                    f"You would have over {most} unfinished sweeps, the site's limit. Cancel some, or wait."
                )
            for ticket in new:
                ticket.tied_to = _tie(peer, submission)
            if new:
                await self._queue.add(new)
        for ticket in known.values():
            if ticket.state not in ("done", "cancelled"):
                await self._resume(ticket, peer, submission, fresh_env=True)
        self._supervisor.wake()
        return {"sweeps": [self._status(known.get(t.id, t), peer) for t in tickets], "warnings": warnings}

    async def _resume(self, ticket: Ticket, peer: Peer, context: Context, fresh_env: bool = False) -> None:
        identity = self._identity(peer, context)
        if (fresh_env or ticket.foreground) and identity.uid == ticket.identity["uid"]:
            ticket.identity["env"] = identity.env
        if context.accept_changes and not ticket.simulate:
            admission.accept_changes(ticket, await in_driver_thread(self._survey))
        ticket.foreground, ticket.tied_to = False, _tie(peer, context)
        self._supervisor.resume(ticket)

    async def control(self, request: web.Request) -> dict[str, Any]:
        ticket, action, peer = await self._own_ticket(request), request.match_info["action"], _peer(request)
        if self._queue.spool.claimed(ticket.id):
            raise InputError(f"{ticket.id} is running in the foreground of another terminal. Stop it there.")
        if action == "resume":
            await self._resume(ticket, peer, validate(Context, await _body(request), "The request"))
        else:
            self._supervisor.stop(ticket, "paused" if action == "pause" else "cancelled", None)
        return self._status(ticket, peer)


def _tie(peer: Peer, context: Context) -> list[float] | None:
    try:
        return [peer.pid, psutil.Process(peer.pid).create_time()] if context.tied else None
    except (psutil.Error, ValueError):
        raise InputError("The sweep cannot be tied to a process that the daemon cannot see.") from None
