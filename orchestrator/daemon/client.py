"""Talking to the daemon. Only the standard library loads here, so that `status` is quick."""

import contextlib
import http.client
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from orchestrator.errors import DeniedError, InputError, LeaseEndedError, NotFoundError, UnavailableError
from orchestrator.paths import Home

ERRORS = {400: InputError, 403: DeniedError, 404: NotFoundError, 410: LeaseEndedError, 413: InputError}
TIMEOUT_S = 60.0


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
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def find(cls, home: Home) -> "Client | None":
        for client in map(cls, home.sockets()):
            with contextlib.suppress(OSError):
                client._connect(1.0).close()
                return client
        return None

    @classmethod
    def require(cls, home: Home) -> "Client":
        if client := cls.find(home):
            return client
        for path in home.sockets():
            if os.path.exists(path) and not os.access(path, os.W_OK):
                raise DeniedError(f"You may not use {path}. Ask to be added to its group, then log in again.")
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

    def call(self, *parts: object, body: Any = None, timeout_s: float = TIMEOUT_S, **query: int | str) -> Any:
        """GET, or with a body POST, /v1/PART/PART/…"""
        target = "/v1/" + "/".join(quote(str(part), safe="", errors="replace") for part in parts)
        for _ in range(40):
            status, answer = self._once(
                "GET" if body is None else "POST", f"{target}?{urlencode(query)}", body, timeout_s
            )
            if status != 429:
                break
            time.sleep(0.25)
        if status != 200:
            raise ERRORS.get(status, UnavailableError)(answer["error"])
        return answer
