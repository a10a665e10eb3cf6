"""The services' routes as HTTP on the Unix socket. docs/api.md describes them."""

import asyncio
import json
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from aiohttp import web

from orchestrator import __version__
from orchestrator.daemon.borrowed import BorrowedRuns, BorrowedSweeps
from orchestrator.daemon.connections import keep_open
from orchestrator.daemon.holds import HoldsTask
from orchestrator.daemon.node import NodeTask
from orchestrator.daemon.queueing import Queueing
from orchestrator.daemon.surveys import Surveys
from orchestrator.errors import DeniedError, InputError, LeaseEndedError, NotFoundError, RejectedError, SweepctlError
from orchestrator.leases.events import Ended, Event, event_to_json
from orchestrator.leases.lending_service import LendingService
from orchestrator.leases.service import LeasesService
from orchestrator.records import Json
from orchestrator.results.housekeeping import Housekeeping
from orchestrator.results.service import ResultsService
from orchestrator.sweep.scheduling.queue import RecordedQueue
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.transport import LARGEST_REQUEST_BYTES, Health, Pages, Request, Route
from orchestrator.users import Caller

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

STATUSES = {
    NotFoundError: 404,
    LeaseEndedError: 410,
    DeniedError: 403,
    InputError: 400,
    RejectedError: 400,
    SweepctlError: 503,
}
BURST_S = 10.0
BODY_TIMEOUT_S = 10.0
LOOK_AT_CONNECTION_S = 1.0

log = logging.getLogger("sweepctl")


class RateLimit:
    """A token bucket for each user."""

    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._buckets: dict[int, tuple[float, float]] = {}

    def allows(self, uid: int) -> bool:
        now_s, most = time.monotonic(), max(1.0, self._per_s * BURST_S)
        tokens, then_s = self._buckets.get(uid, (most, now_s))
        tokens = min(most, tokens + (now_s - then_s) * self._per_s)
        allowed = tokens >= 1
        self._buckets[uid] = (tokens - 1 if allowed else tokens, now_s)
        return allowed


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def _caller(http: web.Request) -> Caller:
    if http.transport is None:
        raise web.HTTPBadRequest
    return Caller.on(http.transport.get_extra_info("socket"))


def _request(http: web.Request) -> Request:
    async def read_body() -> Any:
        try:
            return json.loads(await asyncio.wait_for(http.read(), BODY_TIMEOUT_S) or b"{}")
        except (ValueError, RecursionError, TimeoutError):
            raise InputError("The request's body must be one JSON object.") from None

    return Request(_caller(http), http.match_info, http.query, read_body)


async def _send_pages(http: web.Request, pages: Pages) -> web.StreamResponse:
    """As one JSON list. A failure before the first page is an ordinary error, and a later one cuts the list short."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    try:
        async for page in pages:
            if page:
                opening = "," if response.prepared else "["
                await response.prepare(http)
                await response.write((opening + json.dumps(page)[1:-1]).encode())
            await asyncio.sleep(0)
    except SweepctlError:
        if not response.prepared:
            raise
        return response
    if not response.prepared:
        return web.json_response([])
    await response.write(b"]")
    return response


async def _serve(route: Route, http: web.Request) -> web.StreamResponse:
    answer = await route.handler(_request(http))
    return await _send_pages(http, answer) if isinstance(answer, AsyncIterator) else web.json_response(answer)


async def _lend(service: LendingService, http: web.Request) -> web.StreamResponse:
    """A lease lasts as long as the connection on which it was asked for, and its events are the answer."""
    events: asyncio.Queue[Event] = asyncio.Queue()
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    async with service.lending(_request(http), events.put_nowait):
        keep_open(http.transport)
        await response.prepare(http)
        while http.transport is not None and not http.transport.is_closing():
            try:
                event = await asyncio.wait_for(events.get(), LOOK_AT_CONNECTION_S)
            except TimeoutError:
                continue
            await response.write(json.dumps(event_to_json(event)).encode() + b"\n")
            if isinstance(event, Ended):
                break
    return response


def application(
    supervisor: Supervisor, queue: RecordedQueue, holds: HoldsTask, node: NodeTask, simulate: str | None
) -> web.Application:
    leases = supervisor.leases
    limit = RateLimit(supervisor.site.config.requests_per_s)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not limit.allows(_caller(request).uid):
            return _error(429, "Too many requests; slow down.")
        if (request.content_length or 0) > LARGEST_REQUEST_BYTES:
            return _error(413, "The request is over the limit of 2 MiB.")
        try:
            return await handler(request)
        except SweepctlError as error:
            return _error(next(status for kind, status in STATUSES.items() if isinstance(error, kind)), str(error))
        except web.HTTPException as error:
            return _error(error.status, error.reason)
        except ConnectionError:
            return _error(400, "The connection ended before the request did.")
        except Exception as error:
            log.exception("%s %s failed", request.method, request.path[:200])
            return _error(503, f"The daemon could not do this ({type(error).__name__}); its log has the cause.")

    async def ping(_: Request) -> Json:
        problems = [*queue.incidents, *filter(None, [supervisor.site.problem, leases.spool.problem]), *node.problems]
        stuck = supervisor.quarantine.reasons
        return asdict(Health(__version__, os.getpid(), simulate, stuck, queue.database_problem, problems))

    results, surveys = ResultsService(queue), Surveys(supervisor.site)
    holds.on_change = surveys.forget
    queueing, lending = Queueing(supervisor, results, surveys, simulate), LendingService(leases, surveys.of)
    borrowed = BorrowedSweeps(supervisor, queue, results, queueing)
    routes = [
        Route("GET", "ping", ping),
        *results.routes(),
        *Housekeeping(results).routes(),
        *queueing.routes(),
        *LeasesService(queue, leases.spool, leases.records).routes(),
        *lending.routes(),
        *holds.service.routes(),
        *node.service.routes(),
        *borrowed.routes(),
        *BorrowedRuns(supervisor, borrowed).routes(),
    ]
    app = web.Application(middlewares=[guard], client_max_size=LARGEST_REQUEST_BYTES)
    for route in routes:
        # aiohttp's own placeholders refuse braces, which a sweep's name may hold.
        app.router.add_route(route.method, f"/v1/{route.path}".replace("}", ":[^/]+}"), partial(_serve, route))
    app.router.add_post("/v1/leases", partial(_lend, lending))
    return app
