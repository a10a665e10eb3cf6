"""A sweep in the foreground: starting it, showing its progress, and ending with the answer."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import typer

from orchestrator.cli import output, reading
from orchestrator.cli.watching import progress_grid, progress_line
from orchestrator.errors import SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.journal import Journal
from orchestrator.paths import Home
from orchestrator.processes import Identity
from orchestrator.results.loaded import Results
from orchestrator.results.sources import Local
from orchestrator.scheduler import admission
from orchestrator.scheduler.foreground import Foreground, Statuses
from orchestrator.scheduler.spool import Ticket
from orchestrator.spec.model import Spec
from orchestrator.spec.policy import load_config

LINE_PERIOD_S = 5.0


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Statuses], None]]:
    """A live table in a terminal; in a log, a line when something has changed."""
    if sys.stderr.isatty():
        from rich.live import Live

        with (
            contextlib.suppress(OSError),
            Live(console=output.console(stderr=True), auto_refresh=False, transient=True) as live,
        ):
            yield lambda statuses: live.update(progress_grid(statuses), refresh=True)
        return
    last: dict[str, tuple[Any, int, float]] = {}

    def show(statuses: Statuses) -> None:
        for status in (status for status in statuses if status["state"] in ("running", "waiting")):
            state, done, when_s = last.get(status["id"], (None, 0, 0.0))
            now = (status["state"], status["reason"])
            if now != state or (status["runs_done"] != done and time.monotonic() > when_s + LINE_PERIOD_S):
                output.warn(progress_line(status), "")
                last[status["id"]] = (now, status["runs_done"], time.monotonic())

    yield show


def supervise(foreground: Foreground, tickets: list[Ticket]) -> None:
    if warning := foreground.queue.store.database.warning():
        output.warn(warning)
    with progress() as show:
        foreground.run(tickets, show)


def start(spec: Spec, simulate: str | None, key: str | None = None) -> tuple[Foreground, list[Ticket]]:
    """Run a spec. With a `key`, the sweeps that an earlier call with that key began are resumed."""
    home, simulate, caller = Home.find(), admission.canonical(simulate), Identity.of_caller()
    config = load_config(home.config)
    plans = admission.plans_for(spec, simulate, lambda: probe.survey(config.driver_timeout_s))
    for plan in plans:
        admission.check(plan, config, for_daemon=False)
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
        output.warn(warning)
    for gpu in (gpu for plan in plans for gpu in plan.gpus if not simulate and not plan.spec.schedule.start_at):
        # Refused before it is stored, or it would take its name from the sweep that is running.
        journal = Journal(gpu.uuid)
        journal.lock(patience_s=1.0)
        journal.unlock()
    foreground = Foreground(home, config)
    tickets = [
        foreground.spool.load(new.id) or new for new in admission.make_tickets(plans, caller, simulate, True, key)
    ]
    for ticket in tickets:
        ticket.identity["env"] = caller.env
    supervise(foreground, [ticket for ticket in tickets if ticket.state not in ("done", "cancelled")])
    return foreground, tickets


def conclude(foreground: Foreground, tickets: list[Ticket], as_json: bool) -> None:
    """Print how each sweep ended, and exit accordingly."""
    ends = []
    for ticket in tickets:
        ends.append(ticket.record().status() | {"best": None})
        if ticket.state != "done":
            output.warn(
                f"{ticket.name} ({ticket.id}) is {ticket.state}" + (f": {ticket.reason}" if ticket.reason else ""), ""
            )
            continue
        with contextlib.suppress(SweepctlError):
            results = Results(Local(foreground.supervisor.home), ticket.id)
            ends[-1]["best"] = answer = results.best()
            if not as_json:
                reading.print_points(results, most=30)
                reading.print_answer(results, answer)
                sudo = "sudo " * (ticket.identity["uid"] != os.geteuid())
                output.say(f"\nFor pictures: `{sudo}sweepctl report {ticket.id} -o report.html`")
    if as_json:
        output.emit(ends[0] | {"sweeps": ends})
    if foreground.supervisor.refused:
        raise typer.Exit(2)
    raise typer.Exit(0 if all(ticket.state == "done" for ticket in tickets) else 1)
