"""The web server: on loopback, for those who have the token, and only to read."""

import asyncio
import logging
import re
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from importlib import resources

from aiohttp import web

from orchestrator.errors import DeniedError, InputError, NotFoundError, SweepctlError, UnavailableError
from orchestrator.meter.monitor import Monitor
from orchestrator.ui.cache import LONGEST_REST_S, REST_FACTOR
from orchestrator.ui.overview import HANGS, Daemon, daemon_now
from orchestrator.ui.pages import PageRequest, Pages
from orchestrator.ui.rendering import Renderer

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
LOOPBACK = "127.0.0.1"
USUAL_PORT = 8642
OUR_HOSTS = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
"""With any port, since a tunnel may begin at another. A site that points its own name at 127.0.0.1 sends that name."""
STATUSES = {NotFoundError: 404, DeniedError: 403, InputError: 400, SweepctlError: 503}
HEADERS = {"Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)
REPORT_POLICY = "sandbox"
"""A report is a file with a policy of its own, and needs nothing from this server."""
REFRESH_HEADER = "X-Refresh"
REST_HEADER = "X-Rest-Ms"
"""How long the browser is to wait before it asks again, so that a page which is dear to make is made less often."""
PERIOD_S = 2.0
_pinged: ContextVar[Daemon | None] = ContextVar("pinged", default=None)
"""How the daemon answered for the present request."""
log = logging.getLogger("sweepctl")


def _response(text: str, status: int = 200, kind: str = "text/html", policy: str = PAGE_POLICY) -> web.Response:
    kept = "private, max-age=86400" if kind == "text/javascript" else "no-store"
    headers = HEADERS | {"Content-Security-Policy": policy, "Cache-Control": kept}
    body = text.encode(errors="replace")
    response = web.Response(body=body, status=status, content_type=kind, charset="utf-8", headers=headers)
    response.enable_compression()
    return response


async def _script(_: web.Request) -> web.Response:
    text = resources.files(__package__).joinpath("templates/page.js").read_text(encoding="utf-8")
    return _response(text, kind="text/javascript")


async def _daemon(must_answer: bool) -> Daemon:
    daemon = await asyncio.to_thread(daemon_now)
    if daemon.hangs and must_answer:
        raise UnavailableError(HANGS)
    return daemon


def _page(write: Callable[[PageRequest], str], policy: str = PAGE_POLICY, needs_answers: bool = True) -> Handler:
    """A question to a daemon that hangs waits for a minute, so the daemon is pinged before and during the work."""

    async def handle(request: web.Request) -> web.Response:
        daemon = await _daemon(must_answer=needs_answers)
        _pinged.set(daemon)
        ticked, refreshing = list(dict.fromkeys(request.query.getall("sweep", ()))), REFRESH_HEADER in request.headers
        asked = PageRequest(daemon, request.query, ticked, request.match_info.get("id", ""), refreshing)
        began_s, page = time.monotonic(), asyncio.ensure_future(asyncio.to_thread(write, asked))
        try:
            while not (await asyncio.wait([page], timeout=PERIOD_S))[0]:
                await _daemon(must_answer=True)
        finally:
            page.cancel()
        response = _response(page.result(), policy=policy)
        rest_s = min(LONGEST_REST_S, max(PERIOD_S, REST_FACTOR * (time.monotonic() - began_s)))
        response.headers[REST_HEADER] = f"{1000 * rest_s:.0f}"
        return response

    return handle


def application(token: str, monitor: Monitor) -> web.Application:
    renderer = Renderer(token)
    pages = Pages(renderer, monitor)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # These two refusals are plain text, because every page holds the token.
        if not OUR_HOSTS.fullmatch(request.headers.get("Host", "")):
            return _response("Open this page as 127.0.0.1 or localhost, through a tunnel.\n", 403, "text/plain")
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), token.encode()):
            return _response("Open the whole address that `sweepctl ui` printed, with its token.\n", 403, "text/plain")

        def problem(status: int, message: str) -> web.Response:
            page = renderer.render("problem.html", message=message, status=status, daemon=_pinged.get())
            return _response(page, status)

        try:
            return await handler(request)
        except SweepctlError as error:
            return problem(next(status for kind, status in STATUSES.items() if isinstance(error, kind)), str(error))
        except web.HTTPMethodNotAllowed:
            return problem(405, "This page only reads. Change things with the command line.")
        except web.HTTPNotFound:
            return problem(404, "There is no such page.")
        except Exception as error:
            log.exception("%r failed", request.path[:200])
            return problem(500, f"This page failed ({type(error).__name__}). The terminal of `sweepctl ui` says why.")

    routes = {
        "/": _page(pages.now, needs_answers=False),
        "/history": _page(pages.history),
        "/savings": _page(pages.savings),
        "/compare": _page(pages.compare),
        "/sweep/{id}": _page(pages.sweep),
        "/sweep/{id}/report": _page(pages.sweep_report, REPORT_POLICY),
        "/sweep/{id}/study": _page(pages.study_report, REPORT_POLICY),
        "/lease/{id}": _page(pages.lease),
        "/lease/{id}/report": _page(pages.tuning_report, REPORT_POLICY),
        "/page.js": _script,
    }
    app = web.Application(middlewares=[guard])
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    return app


def listen(port: int | None) -> socket.socket:
    """With no port given, the usual one, or any if that is taken."""
    try:
        return socket.create_server((LOOPBACK, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise InputError(f"--port: cannot listen on {port}: {cause}. Choose another, or 0 for any.") from None


async def serve(listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Until a signal to end comes. `announce` is given the address, once it answers."""
    token, monitor, stop = secrets.token_hex(16), Monitor(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(application(token, monitor), access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        announce(f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={token}")
        await stop.wait()
    finally:
        monitor.close()
        await runner.cleanup()
