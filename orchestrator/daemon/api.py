"""The HTTP API on the Unix socket. docs/api.md describes it."""

import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from orchestrator import __version__
from orchestrator.daemon.borrowed_runs import BorrowedRuns
from orchestrator.daemon.borrowed_sweeps import BorrowedSweeps
from orchestrator.daemon.bulk import Bulk
from orchestrator.daemon.controls import Controls
from orchestrator.daemon.holds import Holds
from orchestrator.daemon.leases import LeaseRoutes
from orchestrator.daemon.peers import RateLimit
from orchestrator.daemon.requests import LARGEST_REQUEST_BYTES, peer_of
from orchestrator.daemon.surveys import Surveys
from orchestrator.daemon.views import Views
from orchestrator.errors import DeniedError, InputError, LeaseEndedError, NotFoundError, SweepctlError
from orchestrator.records import Json
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.store.database import RejectedError

Handler = Callable[[web.Request], Awaitable[Any]]
STATUSES = {
    NotFoundError: 404,
    LeaseEndedError: 410,
    DeniedError: 403,
    InputError: 400,
    RejectedError: 400,
    SweepctlError: 503,
}
log = logging.getLogger("sweepctl")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def application(supervisor: Supervisor, holds: Holds, simulate: str | None) -> web.Application:
    limit = RateLimit(supervisor.site.config.requests_per_s)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not limit.allows(peer_of(request).uid):
            return _error(429, "Too many requests; slow down.")
        if (request.content_length or 0) > LARGEST_REQUEST_BYTES:
            return _error(413, "The request is over the limit of 2 MiB.")
        try:
            answer = await handler(request)
            return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)
        except SweepctlError as error:
            return _error(next(status for kind, status in STATUSES.items() if isinstance(error, kind)), str(error))
        except web.HTTPException as error:
            return _error(error.status, error.reason)
        except ConnectionError:
            return _error(400, "The connection ended before the request did.")
        except Exception as error:
            log.exception("%s %s failed", request.method, request.path[:200])
            return _error(503, f"The daemon could not do this ({type(error).__name__}); its log has the cause.")

    async def ping(_: web.Request) -> Json:
        return {
            "version": __version__,
            "pid": os.getpid(),
            "simulate": simulate,
            "quarantine": supervisor.quarantine.reasons,
            "database_problem": supervisor.queue.database_problem,
            "problems": [
                *supervisor.queue.incidents,
                *filter(None, [supervisor.site.problem, supervisor.queue.lease_problem]),
            ],
        }

    views = Views(supervisor)
    surveys = Surveys(supervisor.site)
    holds.on_change = surveys.forget
    controls = Controls(supervisor, views, surveys, simulate)
    bulk = Bulk(supervisor)
    leases = LeaseRoutes(supervisor, surveys)
    borrowed = BorrowedSweeps(supervisor, views, controls, surveys)
    borrowed_runs = BorrowedRuns(supervisor, borrowed)
    sweep = "/v1/sweeps/{ref:[^/]+}"
    routes: list[tuple[str, str, Handler]] = [
        ("GET", "/v1/ping", ping),
        ("GET", "/v1/sweeps", views.sweeps),
        ("POST", "/v1/sweeps", controls.submit),
        ("GET", sweep, views.status),
        ("GET", sweep + "/study", views.study),
        ("GET", sweep + "/record", views.record),
        ("GET", sweep + "/runs", views.runs),
        ("GET", sweep + "/log", views.log),
        ("GET", sweep + "/outputs/{name}", views.output),
        *controls.routes(sweep),
        ("GET", "/v1/runs/{run}/samples", views.samples),
        ("POST", "/v1/records", bulk.records),
        ("POST", "/v1/runs", bulk.runs),
        ("GET", "/v1/leases", leases.listing),
        ("POST", "/v1/leases", leases.open),
        ("GET", "/v1/leases/{id}", leases.one),
        ("POST", "/v1/leases/{id}/setting", leases.apply),
        ("POST", "/v1/leases/{id}/account", leases.account),
        ("POST", "/v1/leases/{id}/release", leases.release),
        ("POST", "/v1/leases/{id}/delete", leases.delete),
        ("GET", "/v1/holds", holds.listing),
        ("POST", "/v1/holds", holds.place),
        ("POST", "/v1/holds/release", holds.release),
        ("GET", "/v1/borrowed", borrowed.terms),
        ("POST", "/v1/borrowed", borrowed.begin),
        ("POST", sweep + "/borrow", borrowed.resume),
        ("POST", "/v1/borrowed/{id}/report", borrowed.report),
        ("POST", "/v1/borrowed/{id}/samples", borrowed_runs.samples),
        ("POST", "/v1/borrowed/{id}/runs", borrowed_runs.run),
        ("POST", "/v1/borrowed/{id}/outputs", borrowed_runs.output),
    ]
    app = web.Application(middlewares=[guard], client_max_size=LARGEST_REQUEST_BYTES)
    app.add_routes(web.route(*route) for route in routes)
    return app
