"""The routes of leases. A lease lasts as long as the connection on which it was asked for."""

import asyncio
import contextlib
import json
from dataclasses import replace
from typing import Annotated, Literal

import psutil
from aiohttp import web
from pydantic import AfterValidator, Field, StrictBool, StrictFloat, StrictInt

from orchestrator.daemon.connections import keep_open
from orchestrator.daemon.peers import Peer
from orchestrator.daemon.requests import Id, Text, body_of, number_in, peer_of
from orchestrator.daemon.surveys import Surveys
from orchestrator.errors import DeniedError, InputError, NotFoundError, UnavailableError
from orchestrator.lease import records
from orchestrator.lease.events import Cause, Ended, Event, LeaseEndedError, event_to_json
from orchestrator.lease.records import Account, LeaseKind, Terms
from orchestrator.lease.selection import Selection
from orchestrator.records import Json
from orchestrator.scheduler import housekeeping
from orchestrator.scheduler.lease_terms import Borrower
from orchestrator.scheduler.leases import CANCELLED
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.scheduler.tenancy import Tenancy
from orchestrator.scheduler.tickets import Tie
from orchestrator.spec.fields import Seconds, Section
from orchestrator.store.leases import delete_lease, read_leases
from orchestrator.units import finite

LOOK_AT_CONNECTION_S = 1.0
MOST_GPUS = 64
LARGEST_NUMBER = 1e15
LARGEST_LIMIT = 2**31 - 1
DEEPEST = 16
PAGE = 250
QUICK_S = 1.0


def _check_plain(value: object, depth: int = 0) -> None:
    """Whatever is stored must be something that every reader can load and print."""
    if depth > DEEPEST:
        raise ValueError(f"it is nested more than {DEEPEST} deep")
    if isinstance(value, int) and abs(value) > LARGEST_NUMBER:
        raise ValueError(f"it holds a whole number beyond {LARGEST_NUMBER:g}")
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_plain(inner, depth + 1)


def _at_most(largest_bytes: int) -> AfterValidator:
    def check(value: Json) -> Json:
        _check_plain(value)
        if len(json.dumps(value, allow_nan=False)) > largest_bytes:
            raise ValueError(f"it is over the limit of {largest_bytes >> 10} KiB")
        return value

    return AfterValidator(check)


Word = Annotated[Text, Field(min_length=1, max_length=records.LONGEST_NAME)]
Uuid = Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]
Amount = Annotated[float, Field(ge=0, le=LARGEST_NUMBER)]
Signed = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]


class SettingBody(Section):
    setting: dict[Word, StrictInt | StrictFloat | Word | None] = Field({}, max_length=16)

    @property
    def asked(self) -> records.Asked:
        return {name: value for name, value in self.setting.items() if value is not None}


class TermsBody(SettingBody):
    name: Word
    kind: LeaseKind = LeaseKind.EXEC
    gpus: list[Uuid] = Field(min_length=1, max_length=MOST_GPUS)
    wait: StrictBool = False
    duration_s: Annotated[Seconds, Field(gt=0)] | None = None
    attach: list[StrictInt | Word] = Field([], max_length=64)
    mechanism: Literal["auto", "lock", "application"] = "auto"
    for_uid: Id | None = None
    for_pid: Annotated[StrictInt, Field(gt=0, le=LARGEST_LIMIT)] | None = None
    resumes: Uuid | None = None
    attach_if_allowed: list[Word] = Field([], max_length=64)

    def terms(self) -> Terms:
        return Terms(
            self.name,
            self.kind,
            self.gpus,
            self.asked,
            self.wait,
            self.duration_s,
            self.attach,
            self.mechanism,
            for_pid=self.for_pid,
            resumes=self.resumes,
            attach_if_allowed=self.attach_if_allowed,
        )

    def borrower(self, peer: Peer) -> Borrower:
        if self.for_uid not in (None, peer.uid) and peer.uid != 0:
            raise DeniedError("Only root may borrow for another user.")
        process = None
        with contextlib.suppress(psutil.Error):
            if peer.pid > 0:
                process = Tie(peer.pid, psutil.Process(peer.pid).create_time())
        uid = peer.uid if self.for_uid is None else self.for_uid
        return Borrower(uid, process, privileged=peer.uid == 0, through_daemon=True)


class AccountBody(Section):
    time_s: Amount | None = None
    energy_j: Amount | None = None
    gpu_energy_j: dict[Uuid, Amount] = Field({}, max_length=MOST_GPUS)
    power_w: Amount | None = None
    saved_j: Signed | None = None
    saved_ci_j: tuple[Signed, Signed] | None = None
    basis: Word | None = None
    exit_status: Annotated[StrictInt, Field(ge=0, le=255)] | None = None
    summary: Annotated[Json, _at_most(records.LARGEST_SUMMARY_BYTES)] = {}
    details: Annotated[Json, _at_most(records.LARGEST_DETAILS_BYTES)] = {}
    final: StrictBool = False


class LeaseRoutes:
    def __init__(self, supervisor: Supervisor, surveys: Surveys) -> None:
        self._leases, self._queue, self._surveys = supervisor.leases, supervisor.queue, surveys

    async def open(self, request: web.Request) -> web.StreamResponse:
        body, peer = await body_of(request, TermsBody), peer_of(request)
        terms, borrower = body.terms(), body.borrower(peer)
        gpus = await self._surveys.of(tuple(terms.gpus)) if terms.wait else None
        events: asyncio.Queue[Event] = asyncio.Queue()
        tenancy = self._leases.ask(terms, borrower, events.put_nowait)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        try:
            if gpus:  # nobody should wait for hours to be refused
                tenancy.admitted(terms.setting, gpus)
            keep_open(request.transport)
            await response.prepare(request)
            await _relay(events, request, response)
        finally:
            self._leases.end(tenancy, Cause.ABANDONED, "The connection of its borrower has ended.")
        return response

    def _own_tenancy(self, request: web.Request) -> Tenancy:
        lease_id = request.match_info["id"]
        tenancy = self._leases.tenancies.get(lease_id)
        if tenancy is None and lease_id in self._leases.book.pages:
            raise LeaseEndedError(self._leases.book.pages[lease_id].record.reason or "The lease has been released.")
        if tenancy is None:
            raise NotFoundError(f"No lease {lease_id[:40]} is in force on this node. `sweepctl status` lists them.")
        if peer_of(request).uid not in (0, tenancy.borrower.uid):
            raise DeniedError(f"That is {tenancy.label}. Only they or root may do that.")
        return tenancy

    async def apply(self, request: web.Request) -> Json:
        body = await body_of(request, SettingBody)
        return (await self._own_tenancy(request).apply(body.asked)).to_json()

    async def account(self, request: web.Request) -> Json:
        body = await body_of(request, AccountBody)
        self._leases.account(request.match_info["id"], peer_of(request).uid, Account.from_json(body.model_dump()))
        return {}

    async def release(self, request: web.Request) -> Json:
        peer, page = peer_of(request), self._leases.book.pages.get(request.match_info["id"])
        if page and page.borrower and page.borrower.pid != peer.pid:
            self._leases.forbid_resuming(page.record.id, peer.uid)
        tenancy = self._own_tenancy(request)
        if tenancy.borrower.process is None or tenancy.borrower.process.pid == peer.pid:
            self._leases.end(tenancy, Cause.RELEASED, "")
        else:
            self._leases.end(tenancy, Cause.REVOKED, CANCELLED)
        return {}

    async def _select(self, selection: Selection, patience_s: float) -> list[Json]:
        recent = self._leases.records()
        stored = await self._queue.ask(read_leases, self._queue.store.database, selection, patience_s=patience_s)
        return [lease.to_json() for lease in selection.among([*stored, *recent])]

    async def listing(self, request: web.Request) -> list[Json] | web.StreamResponse:
        query = request.query
        if "since" in query and finite(query["since"]) is None:
            raise InputError("since must be a time in seconds since 1970.")
        limit = min(number_in(request, "limit", 0), LARGEST_LIMIT)
        selection = Selection(
            name=query.get("name"),
            kind=query.get("kind"),
            owner=query.get("owner"),
            since=finite(query.get("since")),
            limit=limit if limit > 0 else None,
        )
        if number_in(request, "active", 0):
            active = (lease for lease in self._leases.records() if lease.ended_at is None)
            return [lease.to_json() for lease in selection.among(active)]
        if selection.limit is not None and selection.limit <= PAGE:
            return await self._select(selection, patience_s=30)
        return await self._stream(request, selection)

    async def _stream(self, request: web.Request, selection: Selection) -> web.StreamResponse:
        """One JSON list, read and sent a page at a time, so that no listing keeps the daemon from its other work."""
        page_of, left = replace(selection, limit=PAGE), selection.limit or LARGEST_LIMIT
        recent, response = self._leases.records(), web.StreamResponse(headers={"Content-Type": "application/json"})
        while left:
            stored = await self._queue.ask(read_leases, self._queue.store.database, page_of)
            page = replace(page_of, limit=min(left, PAGE)).among([*stored, *recent])
            opening = "," if response.prepared else "["
            await response.prepare(request)
            if page or opening == "[":
                await response.write((opening + json.dumps([lease.to_json() for lease in page])[1:-1]).encode())
            if len(page) < PAGE:
                break
            page_of, left = replace(page_of, before=(page[-1].created_at, page[-1].id)), left - len(page)
        await response.write(b"]")
        return response

    async def one(self, request: web.Request) -> Json:
        selection = Selection(id=request.match_info["id"], limit=2)
        try:
            found = await self._select(selection, QUICK_S)
        except UnavailableError:
            if not (found := [lease.to_json() for lease in selection.among(self._leases.records())]):
                raise
        if not found:
            raise NotFoundError(f"There is no lease {request.match_info['id'][:40]}.")
        if len(found) > 1:
            raise InputError(f"Several leases start with {selection.id}. Give more of the id.")
        return found[0]

    async def delete(self, request: web.Request) -> Json:
        queue, book = self._queue, self._leases.book
        lease = records.LeaseRecord.from_json(await self.one(request))
        housekeeping.check_tuning_deletable(lease, peer_of(request).uid)
        await queue.flush_leases(book)
        if lease.id in book.pages:  # it would be copied to the database again
            raise UnavailableError(queue.lease_problem) if queue.lease_problem else housekeeping.still_open(lease)
        await queue.write(delete_lease, queue.store.database, lease.id)
        return {"deleted": [lease.id]}


async def _relay(events: asyncio.Queue[Event], request: web.Request, response: web.StreamResponse) -> None:
    """Until the lease or the connection ends."""
    while request.transport is not None and not request.transport.is_closing():
        try:
            event = await asyncio.wait_for(events.get(), LOOK_AT_CONNECTION_S)
        except TimeoutError:
            continue
        await response.write(json.dumps(event_to_json(event)).encode() + b"\n")
        if isinstance(event, Ended):
            return
