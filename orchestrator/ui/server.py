"""The web server: on loopback, for those who have the token, and only to read."""

import asyncio
import logging
import re
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from importlib import resources

from aiohttp import web

from orchestrator.errors import DeniedError, InputError, NotFoundError, SweepctlError
from orchestrator.meter.monitor import Monitor
from orchestrator.ui.pages import PageRequest, Pages
from orchestrator.ui.previews import vega_library
from orchestrator.ui.rendering import Renderer

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
LOOPBACK = "127.0.0.1"
USUAL_PORT = 8642
OUR_HOSTS = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
"""With any port, since a tunnel may begin at another. A site that points its own name at 127.0.0.1 sends that name."""
STATUSES = {NotFoundError: 404, DeniedError: 403, InputError: 400, SweepctlError: 503}
HEADERS = {"Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
# Vega compiles its expressions, and sets styles inline.
PAGE_POLICY = (
    "default-src 'none'; script-src 'self' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)
REPORT_POLICY = "sandbox allow-scripts"
"""A report is a file with a policy of its own, and needs nothing from this server."""
REFRESH_HEADER = "X-Refresh"
log = logging.getLogger("sweepctl")


def _response(text: str, status: int = 200, kind: str = "text/html", policy: str = PAGE_POLICY) -> web.Response:
    kept = "private, max-age=86400" if kind == "text/javascript" else "no-store"
    headers = HEADERS | {"Content-Security-Policy": policy, "Cache-Control": kept}
    body = text.encode(errors="replace")
    response = web.Response(body=body, status=status, content_type=kind, charset="utf-8", headers=headers)
    response.enable_compression()
    return response


def _script(read: Callable[[], str]) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return _response(await asyncio.to_thread(read), kind="text/javascript")

    return handle


def _page_script() -> str:
    return resources.files(__package__).joinpath("templates/page.js").read_text(encoding="utf-8")


def _page(write: Callable[[PageRequest], str], policy: str = PAGE_POLICY) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        ticked = list(dict.fromkeys(request.query.getall("sweep", ())))
        asked = PageRequest(request.query, ticked, request.match_info.get("id", ""), REFRESH_HEADER in request.headers)
        return _response(await asyncio.to_thread(write, asked), policy=policy)

    return handle


def application(token: str, monitor: Monitor) -> web.Application:
    renderer = Renderer(token)
    pages = Pages(renderer, monitor)

    def problem(status: int, message: str) -> web.Response:
        return _response(renderer.render("problem.html", message=message, status=status), status)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # These two refusals are plain text, because every page holds the token.
        if not OUR_HOSTS.fullmatch(request.headers.get("Host", "")):
            return _response("Open this page as 127.0.0.1 or localhost, through a tunnel.\n", 403, "text/plain")
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), token.encode()):
            return _response("Open the whole address that `sweepctl ui` printed, with its token.\n", 403, "text/plain")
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
        "/": _page(pages.now),
        "/history": _page(pages.history),
        "/savings": _page(pages.savings),
        "/compare": _page(pages.compare),
        "/sweep/{id}": _page(pages.sweep),
        "/sweep/{id}/report": _page(pages.sweep_report, REPORT_POLICY),
        "/sweep/{id}/study": _page(pages.study_report, REPORT_POLICY),
        "/lease/{id}": _page(pages.lease),
        "/lease/{id}/report": _page(pages.tuning_report, REPORT_POLICY),
        "/page.js": _script(_page_script),
        "/vega.js": _script(vega_library),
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
