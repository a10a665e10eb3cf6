"""Running a sweep while the caller waits."""

import functools
import os
import signal
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.app import borrowing
from orchestrator.app.allocation import with_usable_gpus
from orchestrator.app.programs import check_programs
from orchestrator.app.specs import build_spec
from orchestrator.errors import InputError, SweepctlError, SweepctlWarning
from orchestrator.gpu import probe
from orchestrator.gpu.device import GpuInfo
from orchestrator.gpu.journal import Journal
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.records import State
from orchestrator.results.loaded import Results, results_of
from orchestrator.results.sources import Local, Remote, Source
from orchestrator.scheduler import admission
from orchestrator.scheduler.foreground import Foreground
from orchestrator.scheduler.site import Site
from orchestrator.scheduler.tickets import Ticket
from orchestrator.scheduler.transitions import FINAL
from orchestrator.spec.load import validate
from orchestrator.spec.model import Spec
from orchestrator.status import Status


class Observer:
    """Follows a run. This one is silent, and issues warnings as Python's own."""

    def warn(self, text: str) -> None:
        warnings.warn(text, SweepctlWarning, stacklevel=2)

    def show(self, statuses: list[Status]) -> None:
        """Called ten times a second, from another thread."""


@dataclass
class Finished:
    """How a study stands once nothing of it can go on."""

    statuses: list[Status]
    refused: bool
    signal: int | None
    """The signal that interrupted it, if one did."""
    source: Source
    """Where its results are."""

    @property
    def done(self) -> bool:
        return all(status.state == State.DONE for status in self.statuses)

    def results(self, status: Status) -> Results:
        return Results(self.source, status.id)


def _carry_out(foreground: Foreground, tickets: list[Ticket], observer: Observer, source: Source) -> Finished:
    foreground.run([ticket for ticket in tickets if ticket.state not in FINAL], observer.show)
    for incident in foreground.queue.incidents:
        observer.warn(incident)
    statuses = [ticket.status() for ticket in tickets]
    return Finished(statuses, bool(foreground.supervisor.refused), foreground.signal, source)


def supervise(foreground: Foreground, tickets: list[Ticket], observer: Observer) -> Finished:
    if warning := foreground.queue.store.database.warning():
        observer.warn(warning)
    return _carry_out(foreground, tickets, observer, Local(foreground.supervisor.home))


def supervise_borrowed(borrowed: borrowing.Borrowed, observer: Observer) -> Finished:
    return _carry_out(borrowed.foreground, borrowed.tickets, observer, Remote(borrowed.client))


def refuse_if_locked(gpus: Iterable[GpuInfo]) -> None:
    """Before the sweep is stored, or it would take its name from the one that is running."""
    for gpu in gpus:
        journal = Journal(gpu.uuid)
        journal.lock(patience_s=1.0)
        journal.unlock()


def run_spec(
    spec: Spec,
    simulate: str | None = None,
    observer: Observer | None = None,
    key: str | None = None,
    study_id: str | None = None,
) -> Finished:
    """With a `key`, the sweeps that an earlier call with that key began are resumed."""
    observer = observer or Observer()
    lender = None if simulate else borrowing.find_lender(Home.find())
    if lender is not None and lender.is_for(spec):
        return supervise_borrowed(borrowing.begin(lender.client, spec, observer.warn, key, study_id), observer)
    return run_on_own_rights(spec, simulate, observer, key, study_id)


def run_on_own_rights(
    spec: Spec, simulate: str | None, observer: Observer, key: str | None = None, study_id: str | None = None
) -> Finished:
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
    return supervise(foreground, tickets, observer)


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
