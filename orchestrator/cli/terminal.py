"""A sweep in the foreground: showing its progress, and ending with the answer."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer

from orchestrator.answers.answer import Recommendation
from orchestrator.answers.sittings import shifts
from orchestrator.cli import answers, board, output
from orchestrator.cli.board import progress_line, tell_study
from orchestrator.errors import SweepctlError
from orchestrator.records import Json, State
from orchestrator.results.loaded import Results, results_of
from orchestrator.status import Status
from orchestrator.sweep.caller import Observer, StudyOutcome
from orchestrator.users import caller_uid

PROGRESS_PERIOD_S = 5.0
REMINDER_PERIOD_S = 30.0
"""In a log, a sweep that makes no progress says this often what it waits for."""


class _Printed(NamedTuple):
    state: tuple[State, str | None]
    runs_done: int
    at_s: float


class Terminal(Observer):
    """A live table in a terminal; in a log, a line when something has changed or nothing has for long."""

    def __init__(self) -> None:
        self._live: Any = None
        self._printed: dict[str, _Printed] = {}
        self._warned: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            output.warn(text)

    def show(self, statuses: list[Status]) -> None:
        for status in statuses:
            for warning in status.warnings:
                self.warn(warning)
        if self._live or sys.stderr.isatty():
            self._draw(statuses)
            return
        for status in statuses:
            if status.state in (State.RUNNING, State.WAITING) and self._is_news(status):
                output.warn(progress_line(status), "")
                self._printed[status.id] = _Printed((status.state, status.reason), status.runs_done, time.monotonic())

    def _is_news(self, status: Status) -> bool:
        last = self._printed.get(status.id)
        if last is None or last.state != (status.state, status.reason):
            return True
        quiet_s = time.monotonic() - last.at_s
        if status.runs_done != last.runs_done:
            return quiet_s > PROGRESS_PERIOD_S
        # Reminders grow rarer, or a night's wait would fill the log.
        return quiet_s > max(REMINDER_PERIOD_S, (status.waiting_s or 0) / 4)

    def _draw(self, statuses: list[Status]) -> None:
        if self._live is None:
            from rich.live import Live

            self._live = Live(console=output.console(stderr=True), auto_refresh=False, transient=True)
            self._live.start()
            self._live.console.show_cursor(True)  # or Ctrl-Z would leave the shell without one
        self._live.update(board.live_table(statuses, self._live.console.width), refresh=True)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()


@contextlib.contextmanager
def watching() -> Iterator[Terminal]:
    with contextlib.closing(Terminal()) as terminal:
        yield terminal


def _print_results(results: Results, recommendation: Recommendation, more_notes: list[str]) -> None:
    answers.print_points(results, most=30)
    answers.print_recommendation(recommendation, more_notes=more_notes)
    sudo = "" if caller_uid() == os.geteuid() else "sudo "
    reference = shlex.quote(results.sweep.name) if recommendation.cards else results.sweep.id
    output.say(f"\nFor pictures: `{sudo}sweepctl report {reference} -o report.html`")


def _answer(finished: StudyOutcome, status: Status, printed: bool) -> Json | None:
    if status.state != State.DONE:
        why = f": {status.reason}" if status.reason else ""
        output.warn(f"{status.name} ({status.id}) is {status.state}{why}", "")
        return None
    try:
        results = Results(finished.source, status.id)
        recommendation = results.recommend()
    except SweepctlError as error:
        output.warn(str(error))
        return None
    moved = shifts(results.attempts)
    if printed:
        _print_results(results, recommendation, [str(shift) for shift in moved if not shift.significant])
    return recommendation.to_json() | {"shifts": [shift.to_json() for shift in moved]}


def conclude(finished: StudyOutcome, as_json: bool) -> None:
    """Print how each sweep ended, and exit accordingly."""
    if not finished.ran_here:
        tell_study(finished.statuses, as_json)
        return
    several = len(finished.statuses) > 1
    printed = not (as_json or several)
    ends = [status.to_json() | {"best": _answer(finished, status, printed)} for status in finished.statuses]
    whole = None
    if several and any(end["best"] for end in ends):
        results = results_of(finished.source, finished.statuses)
        whole = results.recommend()
        if not as_json:
            _print_results(results, whole, [])
    if as_json:
        output.emit(ends[0] | {"sweeps": ends} | ({"study_best": whole.to_json()} if whole else {}))
    if finished.refused:
        raise typer.Exit(2)
    raise typer.Exit(0 if finished.done else 1)
