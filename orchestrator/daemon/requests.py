"""What a request to the daemon may hold, and who sent it."""

import asyncio
import json
from typing import Annotated, Any, TypeVar

import psutil
from aiohttp import web
from pydantic import BaseModel, Field, StrictBool, StrictInt

from orchestrator.daemon.peers import Peer
from orchestrator.errors import DeniedError, InputError
from orchestrator.processes import Identity
from orchestrator.records import Json
from orchestrator.scheduler.tickets import Tie
from orchestrator.spec.fields import Section
from orchestrator.spec.load import validate

M = TypeVar("M", bound=BaseModel)
LARGEST_REQUEST_BYTES = 2 << 20
BODY_PATIENCE_S = 10.0
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Id = Annotated[StrictInt, Field(ge=0, lt=2**32 - 1)]


class RunAs(Section):
    uid: Id
    gid: Id
    groups: list[Id] = Field(max_length=1024)


class Context(Section):
    cwd: Annotated[Text, Field(pattern=r"^/[^\x00]*$")] = "/"
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text] = {}
    umask: Annotated[StrictInt, Field(ge=0, le=0o777)] | None = None
    run_as: RunAs | None = None
    tied: StrictBool = False
    accept_changes: StrictBool = False

    def identity(self, peer: Peer) -> Identity:
        peer.must_be_able_to_run()
        if self.run_as and peer.uid != 0:
            raise DeniedError("Only root may submit as another user.")
        who = self.run_as or peer
        return Identity(who.uid, who.gid, who.groups, self.cwd, self.env, self.umask)

    def tie(self, peer: Peer) -> Tie | None:
        try:
            return Tie(peer.pid, psutil.Process(peer.pid).create_time()) if self.tied else None
        except (psutil.Error, ValueError):
            raise InputError("The sweep cannot be tied to a process that the daemon cannot see.") from None


class Submission(Context):
    spec: Json
    key: str | None = Field(None, max_length=200)
    study: str | None = Field(None, pattern=r"^[\w-]{1,64}$")


def peer_of(request: web.Request) -> Peer:
    if request.transport is None:
        raise web.HTTPBadRequest
    return Peer.of(request.transport.get_extra_info("socket"))


def number_in(request: web.Request, name: str, default: int) -> int:
    text = request.match_info.get(name) or request.query.get(name, str(default))
    if not (text.isascii() and text.removeprefix("-").isdigit() and len(text) < 16):
        raise InputError(f"{name} must be a whole number.")
    return int(text)


async def body_of(request: web.Request, model: type[M]) -> M:
    try:
        data: Any = json.loads(await asyncio.wait_for(request.read(), BODY_PATIENCE_S) or b"{}")
    except (ValueError, RecursionError, TimeoutError):
        raise InputError("The request's body must be one JSON object.") from None
    return validate(model, data, "The request")
