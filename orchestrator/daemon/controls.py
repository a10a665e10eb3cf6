"""The requests that change the queue: submit, extend, pause, resume and cancel."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from orchestrator.daemon.housekeeping import Housekeeping
from orchestrator.daemon.peers import Peer
from orchestrator.daemon.planner import Planner
from orchestrator.daemon.requests import Context, Submission, Text, body_of, peer_of
from orchestrator.daemon.surveys import Surveys
from orchestrator.daemon.views import Views
from orchestrator.errors import DeniedError, InputError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.gpu.device import GpuInfo
from orchestrator.processes import Identity
from orchestrator.records import Json, Labelled, State
from orchestrator.scheduler import admission, extending
from orchestrator.scheduler.recurrence import newest_nights
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.scheduler.tickets import Ticket, Tie
from orchestrator.scheduler.transitions import FINAL, check_resumable
from orchestrator.spec.load import validate
from orchestrator.spec.model import Spec

Route = tuple[str, str, Callable[[web.Request], Awaitable[Json]]]
BODIES_AT_ONCE = 4
"""For each user. The rest wait unread, so they take no memory."""
MOST_QUEUED_BYTES = 64 << 20


class Extension(Context):
    add: Json
    workload_env: dict[str, Text] = {}


class Controls:
    def __init__(self, supervisor: Supervisor, views: Views, surveys: Surveys, simulate: str | None) -> None:
        self._supervisor, self._queue = supervisor, supervisor.queue
        self._views, self._surveys, self._simulate = views, surveys, simulate
        self._planner = Planner()
        supervisor.admit_night = self._admit_night
        self._surveying_all = ThreadPoolExecutor(2, thread_name_prefix="survey-all")
        self._bodies: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(BODIES_AT_ONCE))
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each user has one submission with the planner at a time, so users take turns."""

    def routes(self, sweep: str) -> list[Route]:
        """`sweep` is the path of one sweep or study."""
        housekeeping = Housekeeping(self._supervisor, self._views, self._turns)
        return [
            ("POST", sweep + "/{action:pause|cancel|resume}", self.control),
            ("POST", sweep + "/extend", self.extend),
            ("POST", sweep + "/labels", housekeeping.label),
            ("POST", sweep + "/delete", housekeeping.delete),
        ]

    def _check_quota(self, uid: int, new: list[Ticket]) -> None:
        theirs = [ticket for ticket in self._queue.tickets.values() if ticket.identity.uid == uid] + new
        most = self._supervisor.site.config.policy.max_sweeps_per_user
        if len(theirs) > most:
            raise DeniedError(f"You would have over {most} unfinished sweeps, the site's limit. Cancel some, or wait.")
        if sum(ticket.size_bytes for ticket in theirs) > MOST_QUEUED_BYTES:
            raise DeniedError(
                "The specs and environments of your unfinished sweeps would be over the limit of 64 MiB. "
                "Cancel some, or wait."
            )

    @contextlib.asynccontextmanager
    async def reading(self, request: web.Request) -> AsyncIterator[Submission]:
        async with self._bodies[peer_of(request).uid]:
            yield await body_of(request, Submission)

    async def submit(self, request: web.Request) -> Json:
        async with self.reading(request) as submission:
            return await self._submit(peer_of(request), submission)

    async def _admit_night(self, spec: Json, simulate: str | None) -> admission.Study:
        present, _ = ([], []) if simulate else await self._present(spec)
        return await self._planner.plan(spec, simulate, present, self._supervisor.site.config)

    async def _present(self, spec: Json) -> tuple[list[GpuInfo], list[str]]:
        """The GPUs that a spec names, and warnings of any that "all" misses."""
        wanted = validate(Spec, {"gpus": spec.get("gpus", [0])})
        if self._simulate:
            return [], []
        if not wanted.all_gpus:
            return await self._surveys.of(tuple(wanted.gpus)), []
        timeout_s = self._supervisor.site.config.driver_timeout_s
        survey = await asyncio.wrap_future(self._surveying_all.submit(probe.full_survey, timeout_s))
        return survey.gpus, admission.left_out(survey)

    @contextlib.asynccontextmanager
    async def drafting(self, peer: Peer, submission: Submission) -> AsyncIterator[tuple[list[Ticket], list[str]]]:
        """The tickets of a submission that has passed its checks, and its warnings. It keeps the user's turn."""
        identity, config = submission.identity(peer), self._supervisor.site.config
        present, left_out = await self._present(submission.spec)
        async with self._turns[identity.uid]:
            study = await self._planner.plan(submission.spec, self._simulate, present, config)
            drafted = admission.make_tickets(
                study, identity, self._queue.spool, False, submission.key, submission.study
            )
            yield drafted, study.warnings + left_out

    async def _submit(self, peer: Peer, submission: Submission) -> Json:
        identity, config = submission.identity(peer), self._supervisor.site.config
        async with self.drafting(peer, submission) as (drafted, warnings):
            tickets = [self._queue.find(ticket.id) or ticket for ticket in drafted]
            new = [ticket for ticket in tickets if ticket in drafted]
            self._check_quota(identity.uid, new)
            for ticket in new:
                ticket.tied_to = submission.tie(peer)
            if new:
                await self._queue.add(new)
        again = [ticket for ticket in tickets if ticket not in new and ticket.state not in FINAL]
        await self._resume(again, peer, submission, fresh_env=True)
        self._supervisor.wake()
        asked = tickets[0].timing.priority
        if (granted := config.policy.priority_for(identity.uid, asked)) != asked:
            warnings.append(f"schedule.priority: site policy allows at most {granted}, so {asked} counts as that.")
        return {"sweeps": [self._views.of_ticket(t, peer).to_json() for t in tickets], "warnings": warnings}

    async def extend(self, request: web.Request) -> Json:
        """All the study's sweeps on this node, or with a refusal none."""
        peer = peer_of(request)
        async with self._bodies[peer.uid]:
            extension = await body_of(request, Extension)
            identity = extension.identity(peer)
            async with self._turns[identity.uid]:
                tickets = await self._views.own_tickets(request)
                planned = [await self._plan_extension(ticket, extension, identity) for ticket in tickets]
                reopened = [ticket for ticket, _ in planned if ticket.state not in FINAL]
                await self._reopen(reopened, identity.uid, extension.tie(peer))
        warnings = list(dict.fromkeys(warning for _, its_warnings in planned for warning in its_warnings))
        return {"sweeps": [self._views.of_ticket(t, peer).to_json() for t, _ in planned], "warnings": warnings}

    async def _plan_extension(self, ticket: Ticket, asked: Extension, identity: Identity) -> tuple[Ticket, list[str]]:
        """The ticket as it is to be, and the plan's warnings. Nothing is changed yet."""
        extending.check_extendable(ticket, identity.uid)
        self._supervisor.admit(ticket, through_daemon=True)  # before the driver is asked anything
        present = [] if ticket.simulate else await self._surveys.of(tuple(ticket.uuids))
        recorded = await self._queue.ask(self._queue.store.sweep, ticket.id)
        recorded_spec = recorded.spec
        ticket.take_labels(Labelled.of(recorded.name, recorded.provenance))
        wish = extending.wish_for(ticket, recorded_spec, asked.add, asked.workload_env, present, asked.accept_changes)
        reopening = await self._planner.plan_extension(wish, self._supervisor.site.config)
        if reopening.draft.runs:
            ticket = extending.reopened(ticket, reopening, recorded_spec, identity)
        return ticket, reopening.warnings

    async def _reopen(self, tickets: list[Ticket], uid: int, tie: Tie | None) -> None:
        self._check_quota(uid, tickets)
        await self._queue.flush()  # or a late write of how it ended could replace the new ticket
        for ticket in tickets:
            finished = self._queue.find(ticket.id)
            if finished is None or finished.id in self._queue.tickets or self._queue.spool.claimed(ticket.id):
                raise UnavailableError(f"{ticket.label} changed while its extension was planned. Try again.")
        for ticket in tickets:
            ticket.foreground, ticket.tied_to = False, tie
            self._supervisor.resume(ticket)

    async def _resume(self, tickets: list[Ticket], peer: Peer, context: Context, fresh_env: bool = False) -> None:
        """All of them, or with a refusal none."""
        identity = context.identity(peer)
        for ticket in tickets:
            check_resumable(ticket.label, ticket.state)
            self._supervisor.admit(ticket, through_daemon=True)
            if context.accept_changes and not ticket.simulate:
                admission.accept_changes(ticket, await self._surveys.of(tuple(ticket.uuids)))
        self._check_quota(tickets[0].identity.uid if tickets else identity.uid, self._not_in_care(tickets))
        for ticket in tickets:
            if (fresh_env or ticket.foreground) and identity.uid == ticket.identity.uid:
                ticket.renew_env(identity.env)
            ticket.foreground, ticket.tied_to = False, context.tie(peer)
            self._queue.spool.withdraw(ticket.id, State.PAUSED)
            self._supervisor.resume(ticket)

    def _not_in_care(self, tickets: list[Ticket]) -> list[Ticket]:
        return [ticket for ticket in tickets if ticket.id not in self._queue.tickets]

    def _rest_of_series(self, tickets: list[Ticket], name: str) -> list[Ticket]:
        """A card that skipped a recurrence is still in an earlier study, and must end with the others."""
        recurring = {newest: None for ticket in tickets for newest in newest_nights(ticket, self._queue)}
        return [
            ticket
            for ticket in recurring
            if ticket not in tickets and ticket.series and ticket.series.spec["name"] == name
        ]

    async def control(self, request: web.Request) -> Json:
        """A name acts on every sweep of its study that is on this node and has not ended for good."""
        peer, action = peer_of(request), request.match_info["action"]
        tickets = await self._views.own_tickets(request)
        in_terminals = [ticket for ticket in tickets if self._queue.spool.claimed(ticket.id)]
        for ticket in in_terminals:
            if action == "resume" or not ticket.borrowed:
                raise InputError(f"{ticket.id} is running in the foreground of another terminal. Stop it there.")
        if action == "cancel":
            tickets += self._rest_of_series(tickets, request.match_info["ref"])
        open_ones = [t for t in tickets if t.state not in FINAL or (action == "cancel" and t.recurs_at)] or tickets[-1:]
        if action == "resume":
            async with self._bodies[peer.uid]:
                await self._resume(open_ones, peer, await body_of(request, Context))
        else:
            state = State.PAUSED if action == "pause" else State.CANCELLED
            for ticket in open_ones:
                if ticket in in_terminals:
                    self._queue.spool.request(ticket.id, state)
                else:
                    self._supervisor.stop_for_good(ticket, state)
        statuses = [(await self._views.current(ticket, peer)).to_json() for ticket in tickets]
        return statuses[-1] | {"sweeps": statuses}
