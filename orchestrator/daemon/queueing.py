"""The daemon's side of the sweeps service: submissions, quotas, and handing admitted sweeps to its supervisor."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import Field

from orchestrator.daemon.planner import Planner
from orchestrator.daemon.surveys import Surveys
from orchestrator.errors import DeniedError
from orchestrator.hardware import GpuInfo
from orchestrator.processes import ProcessId
from orchestrator.records import Json, State
from orchestrator.results.service import ResultsService
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config
from orchestrator.store.tickets import Ticket
from orchestrator.sweep import admission
from orchestrator.sweep.admission import preflight_for_daemon
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.sweep.scheduling.transitions import FINAL
from orchestrator.sweep.service import Context, SweepsService
from orchestrator.transport import Request, Route
from orchestrator.validation import validate

T = TypeVar("T")
BODIES_AT_ONCE = 4
"""For each user. The rest wait unread, so they take no memory."""
MOST_QUEUED_BYTES = 64 << 20


class Submission(Context):
    spec: Json
    key: str | None = Field(None, max_length=200)
    study: str | None = Field(None, pattern=r"^[\w-]{1,64}$")


class Drafted(NamedTuple):
    """A submission that has passed its checks. With a key, some of its tickets may be from an earlier one."""

    submission: Submission
    tickets: list[Ticket]
    new: list[Ticket]
    warnings: list[str]


class Queueing:
    through_daemon = True

    def __init__(self, supervisor: Supervisor, results: ResultsService, surveys: Surveys, simulate: str | None) -> None:
        self._supervisor, self._queue = supervisor, supervisor.queue
        self._results, self._surveys, self._simulate = results, surveys, simulate
        self._service, self._planner = SweepsService(results, self), Planner()
        self._bodies: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(BODIES_AT_ONCE))
        supervisor.admit_night = self._study

    def routes(self) -> list[Route]:
        return [Route("POST", "sweeps", self.submit), *self._service.routes()]

    @property
    def config(self) -> Config:
        return self._supervisor.site.config

    def admit(self, ticket: Ticket) -> None:
        self._supervisor.admit(ticket, through_daemon=True)

    async def survey(self, uuids: list[str]) -> list[GpuInfo]:
        return await self._surveys.of(tuple(uuids))

    async def plan(self, planning: Callable[[], T]) -> T:
        return await self._planner.carry_out(planning)

    async def start(self, tickets: list[Ticket], tie: ProcessId | None) -> None:
        self._check_quota([ticket for ticket in tickets if ticket.id not in self._queue.tickets])
        for ticket in tickets:
            ticket.foreground, ticket.tied_to = False, tie
            self._queue.spool.withdraw(ticket.id, State.PAUSED)
            self._supervisor.resume(ticket)

    async def stop(self, tickets: list[Ticket], state: State) -> None:
        for ticket in tickets:
            self._supervisor.stop_for_good(ticket, state)

    def _check_quota(self, new: list[Ticket]) -> None:
        if not new:
            return
        theirs = [ticket for ticket in self._queue.tickets.values() if ticket.identity.uid == new[0].identity.uid] + new
        most = self.config.policy.max_sweeps_per_user
        if len(theirs) > most:
            raise DeniedError(f"You would have over {most} unfinished sweeps, the site's limit. Cancel some, or wait.")
        if sum(ticket.size_bytes for ticket in theirs) > MOST_QUEUED_BYTES:
            raise DeniedError(
                "The specs and environments of your unfinished sweeps would be over the limit of 64 MiB. "
                "Cancel some, or wait."
            )

    async def _present(self, spec: Mapping[str, Any], simulate: str | None) -> tuple[list[GpuInfo], list[str]]:
        """The GPUs that a spec names, and warnings of any that "all" misses."""
        wanted = validate(Spec, {"gpus": spec.get("gpus", [0])})
        if simulate:
            return [], []
        if not wanted.all_gpus:
            return await self._surveys.of(tuple(wanted.gpus)), []
        survey = await self._surveys.of_all()
        return survey.gpus, admission.left_out(survey)

    async def _study(self, spec: Mapping[str, Any], simulate: str | None) -> admission.AdmittedStudy:
        present, _ = await self._present(spec, simulate or self._simulate)
        return await self.plan(partial(preflight_for_daemon, spec, simulate, present, self.config))

    @contextlib.asynccontextmanager
    async def drafting(self, request: Request) -> AsyncIterator[Drafted]:
        """It keeps the user's turn, so each has one submission with the planner at a time."""
        async with self._bodies[request.caller.uid]:
            submission = await request.body(Submission)
            identity = submission.identity(request.caller)
            present, left_out = await self._present(submission.spec, self._simulate)
            async with self._queue.user_locks[identity.uid]:
                study = await self.plan(
                    partial(preflight_for_daemon, submission.spec, self._simulate, present, self.config)
                )
                drafts = admission.make_tickets(
                    study, identity, self._queue.spool, False, submission.key, submission.study
                )
                tickets = [self._queue.find(ticket.id) or ticket for ticket in drafts]
                yield Drafted(submission, tickets, [t for t in tickets if t in drafts], study.warnings + left_out)

    async def submit(self, request: Request) -> Json:
        caller = request.caller
        async with self.drafting(request) as (submission, tickets, new, warnings):
            self._check_quota(new)
            for ticket in new:
                ticket.tied_to = submission.tie(caller)
            if new:
                await self._queue.add(new)
        again = [ticket for ticket in tickets if ticket not in new and ticket.state not in FINAL]
        await self._service.go_on(again, caller, submission, fresh_env=True)
        self._supervisor.wake()
        asked = tickets[0].timing.priority
        if (granted := self.config.policy.priority_for(tickets[0].identity.uid, asked)) != asked:
            warnings.append(f"schedule.priority: site policy allows at most {granted}, so {asked} counts as that.")
        return {"sweeps": [self._results.status_for(caller, t).to_json() for t in tickets], "warnings": warnings}
