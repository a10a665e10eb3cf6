"""How a request reaches a service: over the daemon's socket, or by a call within this process.

A service is a list of routes. The daemon serves all of them over HTTP, and a command that finds no daemon calls the
same handlers itself. Only the standard library loads here, so that `status` is quick.
"""

import contextlib
import http.client
import json
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar
from urllib.parse import quote, urlencode

from orchestrator.errors import DeniedError, InputError, LeaseEndedError, NotFoundError, UnavailableError
from orchestrator.paths import SYSTEM_ROOT, Home
from orchestrator.records import Json
from orchestrator.users import Caller

if TYPE_CHECKING:
    from pydantic import BaseModel

M = TypeVar("M", bound="BaseModel")

ERRORS = {400: InputError, 403: DeniedError, 404: NotFoundError, 410: LeaseEndedError, 413: InputError}
TIMEOUT_S = 60.0
LARGEST_REQUEST_BYTES = 2 << 20

Pages = AsyncIterator[list[Json]]
"""A long list, which the daemon makes and sends a page at a time so that it goes on answering others."""


@dataclass(frozen=True)
class Request:
    caller: Caller
    path: Mapping[str, str]
    """The parts that the route names in braces."""
    query: Mapping[str, str]
    read_body: Callable[[], Awaitable[Any]]
    """A body is read only when its turn has come, so that those which wait take no memory."""

    async def body(self, model: type[M]) -> M:
        from orchestrator.validation import validate

        return validate(model, await self.read_body(), "The request")

    def number(self, name: str, default: int) -> int:
        text = self.path.get(name) or self.query.get(name, str(default))
        if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 16):
            raise InputError(f"{name} must be a whole number.")
        return int(text)


class Route(NamedTuple):
    method: str
    path: str
    """After /v1/, such as `sweeps/{ref}/log`."""
    handler: Callable[[Request], Coroutine[Any, Any, Any]]
    """It returns a JSON value, or `Pages`."""


class Transport(Protocol):
    def call(self, *parts: object, body: Any = None, timeout_s: float = ..., **query: int | float | str) -> Any:
        """GET, or with a body POST, /v1/PART/PART/…"""


class InProcess:
    """Calls a service's handlers here. They are given parts that block and never await, so no event loop is needed."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes

    def call(self, *parts: object, body: Any = None, timeout_s: float = TIMEOUT_S, **query: int | float | str) -> Any:
        route, path = self._route_for("GET" if body is None else "POST", [str(part) for part in parts])

        async def read_body() -> Any:
            return body

        async def answer() -> Any:
            asked = Request(Caller.this_process(), path, {name: str(one) for name, one in query.items()}, read_body)
            value = await route.handler(asked)
            return [item async for page in value for item in page] if isinstance(value, AsyncIterator) else value

        try:
            answer().send(None)
        except StopIteration as returned:
            return returned.value
        raise AssertionError(f"{route.path} waits for an event loop, so only the daemon can serve it")

    def _route_for(self, method: str, parts: list[str]) -> tuple[Route, dict[str, str]]:
        for route in self._routes:
            words = route.path.split("/")
            if route.method == method and len(words) == len(parts):
                pairs = list(zip(words, parts, strict=True))
                if all(word == part or word.startswith("{") for word, part in pairs):
                    return route, {word.strip("{}"): part for word, part in pairs if word.startswith("{")}
        raise NotFoundError(f"No route takes {method} {'/'.join(parts)}.")


@dataclass(frozen=True)
class Health:
    """The daemon's answer to `ping`."""

    version: str
    pid: int
    simulate: str | None = None
    quarantine: dict[str, str] = field(default_factory=dict)
    """Why a GPU is not back as it was found, by its UUID."""
    database_problem: str | None = None
    problems: list[str] = field(default_factory=list)


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A socket's path holds 107 bytes, so a longer one is reached through its open folder."""
    if len(bytes(path)) < 100:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Client:
    """Reaches the daemon's services over its socket."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def find(cls, home: Home) -> "Client | None":
        for client in map(cls, home.sockets()):
            with contextlib.suppress(OSError):
                with contextlib.suppress(BlockingIOError):  # it listens, and has let its backlog fill
                    client._connect(1.0).close()
                return client
        return None

    @classmethod
    def require(cls, home: Home) -> "Client":
        if client := cls.find(home):
            return client
        if path := closed_socket(home):
            raise DeniedError(f"You may not use {path}", "Ask to be added to its group, then log in again.")
        raise UnavailableError(
            f"No daemon answers on {' or '.join(map(str, home.sockets()))}. Start one with `sweepctl daemon` or "
            "`systemctl start sweepctl`, or do without by using `sweepctl run`."
        )

    def _connect(self, timeout_s: float) -> socket.socket:
        channel = socket.socket(socket.AF_UNIX)
        try:
            channel.settimeout(timeout_s)
            with short_path(self.path) as path:
                channel.connect(path)
        except OSError:
            channel.close()
            raise
        return channel

    def _once(self, method: str, target: str, body: Any, timeout_s: float) -> tuple[int, Any]:
        with contextlib.closing(http.client.HTTPConnection("sweepctl")) as connection:
            try:
                connection.sock = self._connect(timeout_s)
                with contextlib.suppress(BrokenPipeError):  # a refusal can come before all is sent
                    connection.request(method, target, None if body is None else json.dumps(body))
                response = connection.getresponse()
                return response.status, json.loads(response.read())
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise UnavailableError(f"The daemon on {self.path} did not answer: {error}") from None

    def stream(self, name: str, body: Any) -> tuple[socket.socket, http.client.HTTPResponse]:
        """POST /v1/NAME, for an answer that comes line by line for as long as the socket is open."""
        connection = http.client.HTTPConnection("sweepctl")
        try:
            connection.sock = channel = self._connect(TIMEOUT_S)
            connection.request("POST", f"/v1/{name}", json.dumps(body))
            response = connection.getresponse()
            if response.status == 200:
                channel.settimeout(None)
                return channel, response
            refusal = ERRORS.get(response.status, UnavailableError)(json.loads(response.read())["error"])
        except (OSError, ValueError, http.client.HTTPException) as error:
            refusal = UnavailableError(f"The daemon on {self.path} did not answer: {error}")
        connection.close()
        raise refusal

    def call(self, *parts: object, body: Any = None, timeout_s: float = TIMEOUT_S, **query: int | float | str) -> Any:
        target = "/v1/" + "/".join(quote(str(part), safe="", errors="replace") for part in parts)
        for _ in range(40):
            status, answer = self._once(
                "GET" if body is None else "POST", f"{target}?{urlencode(query, errors='replace')}", body, timeout_s
            )
            if status != 429:
                break
            time.sleep(0.25)
        if status != 200:
            raise ERRORS.get(status, UnavailableError)(answer["error"])
        return answer

    def ping(self, timeout_s: float = TIMEOUT_S) -> Health:
        return Health(**self.call("ping", timeout_s=timeout_s))


def closed_socket(home: Home) -> Path | None:
    """The socket of a daemon that this user may not use, if there is one."""
    return next((path for path in home.sockets() if os.path.exists(path) and not os.access(path, os.W_OK)), None)


def unreadable_results(home: Home) -> str | None:
    """Why this user may be missing results that exist on this node."""
    if closed_socket(home):
        return "Only members of the daemon's group can see its records."
    database = home.database if os.environ.get("SWEEPCTL_HOME") else Home.at(SYSTEM_ROOT).database
    is_elsewhere = database != home.database and os.path.isdir(database.parent)
    if (is_elsewhere or (os.path.exists(database) and not os.access(database, os.R_OK))) and not Client.find(home):
        return (
            f"No daemon is running, so the results in {database.parent} are left out. "
            "Start it with `sudo systemctl start sweepctl`, or read them with sudo."
        )
    return None


def transports(home: Home, own_routes: Callable[[], Sequence[Route]]) -> list[Transport]:
    """Where this user's records may be: with the daemon if one answers, and in their home unless that is its own."""
    client = Client.find(home)
    if client is None:
        return [InProcess(own_routes())]
    has_own = client.path != home.socket and (os.path.exists(home.root) or "SWEEPCTL_DATABASE_URL" in os.environ)
    return [client, InProcess(own_routes())] if has_own else [client]
