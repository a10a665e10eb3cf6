"""Running a sweep while the caller waits."""

import functools
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.allocation import usable
from orchestrator.gpu.journal import Journal
from orchestrator.gpu.recovery import RestoreState
from orchestrator.hardware import GpuInfo
from orchestrator.paths import Home
from orchestrator.processes import Identity, ProcessId
from orchestrator.records import ACTIVE, State
from orchestrator.results.loaded import Results, results_of
from orchestrator.results.service import ResultsService
from orchestrator.results.sources import Source
from orchestrator.spec.building import build_spec, check_programs, with_usable_gpus
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import Config, Site
from orchestrator.status import Status
from orchestrator.store.archive import Archive
from orchestrator.store.tickets import Ticket
from orchestrator.sweep import admission, borrowing
from orchestrator.sweep.caller import Observer, StudyOutcome
from orchestrator.sweep.scheduling.foreground import Foreground
from orchestrator.sweep.scheduling.transitions import FINAL
from orchestrator.sweep.service import SweepsService
from orchestrator.transport import Route
from orchestrator.validation import validate

T = TypeVar("T")


def _carry_out(foreground: Foreground, tickets: list[Ticket], observer: Observer, source: Source) -> StudyOutcome:
    foreground.run([ticket for ticket in tickets if ticket.state not in FINAL], observer.show)
    for incident in foreground.queue.incidents:
        observer.warn(incident)
    statuses = [ticket.status() for ticket in tickets]
    return StudyOutcome(statuses, source, True, bool(foreground.supervisor.refused), foreground.signal)


def _supervise(foreground: Foreground, tickets: list[Ticket], observer: Observer) -> StudyOutcome:
    if warning := foreground.queue.store.database.warning():
        observer.warn(warning)
    return _carry_out(foreground, tickets, observer, Source.in_process(foreground.supervisor.home))


def _supervise_borrowed(borrowed: borrowing.Borrowed, observer: Observer) -> StudyOutcome:
    return _carry_out(borrowed.foreground, borrowed.tickets, observer, Source(borrowed.client))


def resume_borrowed(source: Source, reference: str, accept_changes: bool, observer: Observer) -> StudyOutcome | None:
    """A sweep that began in its owner's shell, on the daemon's setters, goes on there. None for any other."""
    borrowed = source.daemon and borrowing.resume(source.daemon, reference, accept_changes)
    return _supervise_borrowed(borrowed, observer) if borrowed else None


class InTerminal:
    """The sweeps service's `Supervision` where no daemon runs. What it starts waits for `carry_out`."""

    through_daemon = False

    def __init__(self, home: Home) -> None:
        self._home, self._foreground = home, Foreground.in_home(home, Site(home.config))
        self.started: list[Ticket] = []

    def routes(self) -> list[Route]:
        return SweepsService(ResultsService(Archive(self._home)), self).routes()

    @property
    def config(self) -> Config:
        return self._foreground.supervisor.site.config

    def admit(self, ticket: Ticket) -> None:
        self._foreground.supervisor.admit(ticket, through_daemon=False)

    async def survey(self, uuids: list[str]) -> list[GpuInfo]:
        return usable(probe.survey(self.config.driver_timeout_s), list(uuids))

    async def plan(self, planning: Callable[[], T]) -> T:
        return planning()

    def _renew_environments(self, tickets: list[Ticket]) -> None:
        caller = Identity.of_caller()
        for ticket in tickets:
            if ticket.foreground and caller.uid == ticket.identity.uid:
                ticket.renew_env(caller.env)

    async def start(self, tickets: list[Ticket], tie: ProcessId | None) -> None:
        refuse_if_locked(
            gpu for ticket in tickets if ticket.is_newly_extended and not ticket.simulate for gpu in ticket.gpus
        )
        self._renew_environments(tickets)
        self.started = tickets

    async def stop(self, tickets: list[Ticket], state: State) -> None:
        """Whatever the death of their supervisor left changed is put back too."""
        uuids = [uuid for ticket in tickets if ticket.state in ACTIVE and not ticket.simulate for uuid in ticket.uuids]
        self._renew_environments(tickets)  # for their on_end commands
        if tickets:
            self._foreground.stop(tickets, state)
        restore_abandoned(uuids)

    def carry_out(self, study: list[Status], observer: Observer) -> StudyOutcome:
        finished = _supervise(self._foreground, self.started, observer)
        now = {status.id: status for status in finished.statuses}
        return replace(finished, statuses=[now.get(status.id, status) for status in study])


def restore_abandoned(uuids: Iterable[str]) -> None:
    """A GPU that something living has changed is left to that."""
    reports = [probe.restore(uuid) for uuid in uuids]
    if failures := [one.message for one in reports if one.state == RestoreState.FAILED or one.abandoned]:
        raise SweepctlError(" ".join(failures))


def refuse_if_locked(gpus: Iterable[GpuInfo]) -> None:
    """Before the sweep is stored, or it would take its name from the one that is running."""
    for gpu in gpus:
        journal = Journal(gpu.uuid)
        journal.lock(timeout_s=1.0)
        journal.unlock()


def run_spec(
    spec: Spec,
    simulate: str | None = None,
    observer: Observer | None = None,
    key: str | None = None,
    study_id: str | None = None,
) -> StudyOutcome:
    """With a `key`, the sweeps that an earlier call with that key began are resumed."""
    observer = observer or Observer()
    lender = None if simulate else borrowing.find_lender(Home.find())
    if lender is not None and lender.should_lend_for(spec):
        return _supervise_borrowed(borrowing.begin(lender.client, spec, observer.warn, key, study_id), observer)
    return run_on_own_rights(spec, simulate, observer, key, study_id)


def run_on_own_rights(
    spec: Spec, simulate: str | None, observer: Observer, key: str | None = None, study_id: str | None = None
) -> StudyOutcome:
    home, caller = Home.find(), Identity.of_caller()
    site, simulate = Site(home.config), admission.canonical(simulate)
    full_survey = functools.cache(lambda: probe.full_survey(site.config.driver_timeout_s))

    def survey() -> list[GpuInfo]:
        return full_survey().gpus

    if not simulate:
        check_programs(spec)
        spec = with_usable_gpus(spec, survey)
        for warning in admission.left_out(full_survey()) if spec.all_gpus else ():
            observer.warn(warning)
    study = admission.preflight(spec, simulate, survey, site.config, for_daemon=False)
    for warning in study.warnings:
        observer.warn(warning)
    if not simulate and not spec.schedule.start_at:
        refuse_if_locked(gpu for draft in study.drafts for gpu in draft.gpus)
    foreground = Foreground.in_home(home, site)
    drafted = admission.make_tickets(study, caller, foreground.spool, True, key, study_id)
    tickets = [foreground.spool.load(ticket.id) or ticket for ticket in drafted]
    for ticket in tickets:
        ticket.renew_env(caller.env)
    return _supervise(foreground, tickets, observer)


def run(spec: str | os.PathLike[str] | Mapping[str, Any], *, simulate: str | None = None) -> Results:
    """Run a sweep as `sweepctl run` does, and return its results. `spec` is a file, or a dictionary of its keys.

    A refusal raises InputError, and a sweep that does not finish SweepctlError. The GPU is back either way.
    """
    checked = validate(Spec, dict(spec)) if isinstance(spec, Mapping) else build_spec(Path(spec))
    observer = Observer()
    finished = run_spec(checked, simulate, observer)
    if finished.signal == signal.SIGINT:
        raise KeyboardInterrupt
    for status in finished.statuses:
        for warning in status.warnings:
            observer.warn(warning)
        if status.state != State.DONE:
            kind = InputError if finished.refused else SweepctlError
            raise kind(f"{status.name} ({status.id}) is {status.state}: {status.reason or 'it was asked to stop'}")
    return results_of(finished.source, finished.statuses)
