"""The sweeps service: pausing, resuming, cancelling and extending. `daemon/queueing.py` adds submitting."""

import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Protocol, TypeVar

from pydantic import Field, StrictBool, StrictInt

from orchestrator.errors import DeniedError, InputError, UnavailableError
from orchestrator.gpu.standing import at_even_share
from orchestrator.hardware import GpuInfo
from orchestrator.processes import Identity, ProcessId
from orchestrator.records import Json, Labelled, State
from orchestrator.results.service import ResultsService
from orchestrator.spec.fields import Section, Text, UserId
from orchestrator.spec.policy import Config
from orchestrator.store.tickets import Ticket
from orchestrator.sweep import admission, extending
from orchestrator.sweep.scheduling.recurrence import newest_nights
from orchestrator.sweep.scheduling.transitions import FINAL, check_resumable
from orchestrator.transport import Request, Route
from orchestrator.users import Caller

T = TypeVar("T")


class RunAs(Section):
    uid: UserId
    gid: UserId
    groups: list[UserId] = Field(max_length=1024)


class Context(Section):
    """Where and how a caller wants their workloads run."""

    cwd: Annotated[Text, Field(pattern=r"^/[^\x00]*$")] = "/"
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text] = {}
    umask: Annotated[StrictInt, Field(ge=0, le=0o777)] | None = None
    run_as: RunAs | None = None
    tied: StrictBool = False
    accept_changes: StrictBool = False

    def identity(self, caller: Caller) -> Identity:
        if os.geteuid() != 0 and not caller.has_our_rights:
            raise DeniedError(
                "This daemon does not run as root, so it cannot run work as you. Use the system's service."
            )
        if self.run_as and caller.uid != 0:
            raise DeniedError("Only root may submit as another user.")
        who = self.run_as or caller
        return Identity(who.uid, who.gid, who.groups, self.cwd, self.env, self.umask)

    def tie(self, caller: Caller) -> ProcessId | None:
        process = ProcessId.of(caller.pid) if self.tied else None
        if self.tied and process is None:
            raise InputError("The sweep cannot be tied to a process that the daemon cannot see.")
        return process


class _Extension(Context):
    add: Json
    workload_env: dict[str, Text] = {}


class Supervision(Protocol):
    """What carries out the sweeps that the service has admitted: the daemon's queue, or the caller's terminal."""

    through_daemon: bool

    @property
    def config(self) -> Config: ...

    def admit(self, ticket: Ticket) -> None:
        """Pass the gate, or raise its refusal."""

    async def survey(self, uuids: list[str]) -> list[GpuInfo]: ...

    async def plan(self, planning: Callable[[], T]) -> T:
        """Do work whose time and memory a user's spec decides."""

    async def start(self, tickets: list[Ticket], tie: ProcessId | None) -> None:
        """If one of them is refused, none starts."""

    async def stop(self, tickets: list[Ticket], state: State) -> None: ...


class SweepsService:
    """A name acts on every sweep of its study that is on this node and has not ended for good."""

    def __init__(self, results: ResultsService, supervision: Supervision) -> None:
        self._results, self._archive, self._supervision = results, results.archive, supervision

    def routes(self) -> list[Route]:
        return [
            Route("POST", "sweeps/{ref}/pause", partial(self.stop, State.PAUSED)),
            Route("POST", "sweeps/{ref}/cancel", partial(self.stop, State.CANCELLED)),
            Route("POST", "sweeps/{ref}/resume", self.resume),
            Route("POST", "sweeps/{ref}/extend", self.extend),
        ]

    async def _tickets(self, request: Request) -> list[Ticket]:
        tickets = await self._results.own_tickets(request)
        for ticket in tickets:
            self._archive.check_may_change(ticket)
        return tickets

    async def _answer(self, caller: Caller, tickets: list[Ticket]) -> Json:
        statuses = [(await self._results.counted_status_for(caller, ticket)).to_json() for ticket in tickets]
        return statuses[-1] | {"sweeps": statuses}

    def _rest_of_series(self, tickets: list[Ticket], name: str) -> list[Ticket]:
        """A card that skipped a recurrence is still in an earlier study, and must end with the others."""
        recurring = {newest: None for ticket in tickets for newest in newest_nights(ticket, self._archive)}
        return [
            ticket
            for ticket in recurring
            if ticket not in tickets and ticket.series and ticket.series.spec["name"] == name
        ]

    async def stop(self, state: State, request: Request) -> Json:
        """The status changes once the GPU is back."""
        tickets, spool = await self._tickets(request), self._archive.spool
        if state == State.CANCELLED:
            tickets += self._rest_of_series(tickets, request.path["ref"])
        open_ones = [t for t in tickets if t.state not in FINAL or (state == State.CANCELLED and t.recurs_at)]
        in_terminals = [ticket for ticket in tickets if spool.claimed(ticket.id)]
        for ticket in in_terminals:
            spool.request(ticket.id, state)
        await self._supervision.stop([t for t in open_ones or tickets[-1:] if t not in in_terminals], state)
        return await self._answer(request.caller, tickets)

    async def resume(self, request: Request) -> Json:
        tickets = await self._tickets(request)
        for ticket in tickets:
            if self._archive.spool.claimed(ticket.id):
                raise InputError(f"{ticket.label} is already running in another terminal.")
        async with self._archive.user_locks[request.caller.uid]:
            context = await request.body(Context)
        await self.go_on([t for t in tickets if t.state not in FINAL] or tickets[-1:], request.caller, context)
        return await self._answer(request.caller, tickets)

    async def go_on(self, tickets: list[Ticket], caller: Caller, context: Context, fresh_env: bool = False) -> None:
        """Resume these sweeps. If one is refused, none starts."""
        identity, supervision = context.identity(caller), self._supervision
        for ticket in tickets:
            check_resumable(ticket.label, ticket.state)
            supervision.admit(ticket)
            if context.accept_changes and not ticket.simulate:
                admission.accept_changes(ticket, await supervision.survey(ticket.uuids))
        for ticket in tickets:
            if (fresh_env or ticket.foreground) and identity.uid == ticket.identity.uid:
                ticket.renew_env(identity.env)
        await supervision.start(tickets, context.tie(caller))

    async def extend(self, request: Request) -> Json:
        """Extend the study's sweeps on this node. If one is refused, none changes."""
        archive, caller = self._archive, request.caller
        async with archive.user_locks[caller.uid]:
            asked = await request.body(_Extension)
            identity = asked.identity(caller)
            planned = [await self._plan_extension(ticket, asked, identity) for ticket in await self._tickets(request)]
            reopened = [ticket for ticket, _ in planned if ticket.state not in FINAL]
            await archive.flush()  # or a late write of how it ended could replace the new ticket
            for ticket in reopened:
                if archive.find(ticket.id) is None or ticket.id in archive.tickets or archive.spool.claimed(ticket.id):
                    raise UnavailableError(f"{ticket.label} changed while its extension was planned. Try again.")
            await self._supervision.start(reopened, asked.tie(caller))
        warnings = list(dict.fromkeys(warning for _, its_warnings in planned for warning in its_warnings))
        return {"sweeps": [self._results.status_for(caller, t).to_json() for t, _ in planned], "warnings": warnings}

    async def _plan_extension(self, ticket: Ticket, asked: _Extension, identity: Identity) -> tuple[Ticket, list[str]]:
        """The ticket as it is to be, and the plan's warnings. Nothing is changed yet."""
        supervision = self._supervision
        extending.check_extendable(ticket, identity.uid)
        supervision.admit(ticket)  # before the driver is asked anything
        present = [] if ticket.simulate else list(map(at_even_share, await supervision.survey(ticket.uuids)))
        recorded = await self._archive.ask(self._archive.store.sweep, ticket.id)
        ticket.take_labels(Labelled.of(recorded.name, recorded.provenance))
        wanted = extending.request_for(
            ticket, recorded.spec, asked.add, asked.workload_env, present, asked.accept_changes
        )
        reopening = await supervision.plan(
            partial(extending.preflight, wanted, supervision.config, supervision.through_daemon)
        )
        if reopening.draft.runs:
            ticket = extending.reopened(ticket, reopening, recorded.spec, identity)
        return ticket, reopening.warnings
