"""`sweepctl tune`, as the wrapper sees it. Only bad flags keep the job from running. `watcher.py` does the tuning."""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from orchestrator import processes
from orchestrator.answers.goal_changes import GoalChanges
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu.backend import backend_for
from orchestrator.job.launcher import Exit, Signals, check_command
from orchestrator.job.programs import name_of
from orchestrator.job.relay import Copies, JobStreams
from orchestrator.job.wrapper import Started, Tell, Watcher, run_job
from orchestrator.leases import leasing
from orchestrator.paths import MARKS_VARIABLE
from orchestrator.records import Json
from orchestrator.spec.model import Goal
from orchestrator.tuning.goals import aim_of
from orchestrator.tuning.records import ADOPTED_PERIOD_S, ADOPTED_SPANS, Options
from orchestrator.tuning.sources.choice import PaceOptions
from orchestrator.validation import validate

WATCHER = "orchestrator.tuning.watcher"
START_TIMEOUT_S = 10.0
"""A job waits no longer for a driver that is slow to start. The watcher catches up."""
LOOK_S = 0.5
LARGEST_PID = 1 << 22
LEAVING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
UNWATCHED = "The GPU was not watched to the end, so the job's figures are unknown."
UNKNOWN_KEYS = (
    *("id", "energy_j", "saved_j", "energy_saving_pct", "energy_saving_ci_pct", "slowdown_pct", "slowdown_ci_pct"),
    *("limit_kept", "job_kind", "signal", "signal_text", "signal_uncertainty_pct"),
    *("idle", "slo", "energy_per_token_j", "node_saving_pct", "break_even_rest_of_node_w"),
)


@dataclass(frozen=True)
class TuneOptions:
    command: Sequence[str] = ()
    pid: int | None = None
    simulate: str | None = None
    name: str | None = None
    gpus: Sequence[str] | None = None
    goal: GoalChanges = field(default_factory=GoalChanges)
    pace: PaceOptions = field(default_factory=PaceOptions)
    rest_of_node_w: float = 0.0
    dry_run: bool = False
    fresh: bool = False
    """Do not start from an earlier tuning."""
    wait: bool = False
    duration_s: float | None = None
    attach: Sequence[int | str] = ()
    trace: Path | None = None
    summary: Path | None = None
    verbose: bool = False
    wants_page: bool = False
    adopted_for: int | None = None
    """The user whose job the daemon tunes unasked."""
    copies: Copies = Copies()
    trace_fd: int | None = None
    """These two are what the wrapper has opened for its watcher."""


class ClosingReport(NamedTuple):
    """A tuning as the user gets it."""

    summary: Json
    lines: Sequence[str]
    page: str | None = None


class TunedJob(NamedTuple):
    closing: ClosingReport
    exit: Exit | None = None
    """None unless we started the job."""


def goal_of(changes: GoalChanges) -> Goal:
    if changes.max_slowdown == "none":
        raise InputError("--max-slowdown: a running job is always tuned within a limit. Give a wide one, such as 100%.")
    goal = validate(Goal, {key: value for key, value in changes.given().items() if value != "none"}, "The goal")
    aim_of(Options(goal=goal))
    return goal


def options_of(request: TuneOptions) -> Options:
    """Before it is known what may be set."""
    pace = request.pace
    options = Options(
        goal=goal_of(request.goal), server=pace.serves, slos=pace.slos, rest_of_node_w=request.rest_of_node_w
    )
    if request.adopted_for is not None:
        options = replace(options, calm_period_s=ADOPTED_PERIOD_S, most_spans=ADOPTED_SPANS)
    if pace.latency is not None and not options.limits_slowdown:
        raise InputError(
            "--latency is held to --max-slowdown, which --slo replaces. Give that too, or leave out --latency."
        )
    return options


def _closing(watcher: Watcher, request: TuneOptions, exit_: Exit | None, time_s: float) -> ClosingReport:
    """If the watcher did not see the end, its last figures are not the job's."""
    if watcher.final:
        closing: ClosingReport = watcher.figures
        return closing
    known: Json = watcher.figures.summary if watcher.figures else {"name": request.name, "tuned": False}
    summary = known | dict.fromkeys(UNKNOWN_KEYS) | {"id": known.get("id"), "time_s": time_s, "notes": [UNWATCHED]}
    summary |= {"exit_status": exit_.status if exit_ else None, "limit_kept": None if watcher.figures else True}
    return ClosingReport(summary, [f"{request.name}: {UNWATCHED}"])


def _running(pid: int) -> psutil.Process:
    with contextlib.suppress(psutil.Error):
        if 0 < pid <= LARGEST_PID and processes.alive(process := psutil.Process(pid)):
            return process
    raise InputError(f"--pid: there is no process {pid}. `nvidia-smi` lists those that use a GPU.")


def _attach(pid: int, request: TuneOptions, tell: Tell, trace_fds: Sequence[int]) -> TunedJob:
    """The job is only looked at, and never gets a signal from us. Ctrl-C, or the end of `--for`, leaves it running."""
    job = _running(pid)
    with contextlib.suppress(psutil.Error):
        request = replace(request, name=request.name or name_of(job.cmdline() or [job.name()]))
    watcher = Watcher(WATCHER, replace(request, name=request.name or "job"), tell, trace_fds)
    if not watcher.await_ready(None):
        raise SweepctlError("The process that watches the GPU ended as it started. Check `sweepctl doctor`.")
    signals = Signals({number for number in LEAVING if signal.getsignal(number) != signal.SIG_IGN})
    watcher.send(Started(pid))
    began_s = time.monotonic()
    while processes.alive(job) and not watcher.gone and not watcher.hear(LOOK_S, [signals.fd]):
        if request.duration_s is not None and time.monotonic() - began_s >= request.duration_s:
            break
    watcher.finish(None)
    return TunedJob(_closing(watcher, request, None, time.monotonic() - began_s))


def _wrap(request: TuneOptions, tell: Tell, trace_fds: Sequence[int]) -> TunedJob:
    check_command(request.command)
    output = JobStreams(copied=request.pace.reads_output)
    if output.problem:
        tell(output.problem)
    request = replace(request, name=request.name or name_of(request.command, is_running=False), copies=output.copies)
    watcher = Watcher(WATCHER, request, tell, [*trace_fds, *output.copies.pipe_fds, *output.copies.file_fds])
    watcher.await_ready(None if request.wait else START_TIMEOUT_S)
    variables = backend_for().unchecked_environment(request.gpus) if request.gpus else {}
    began_s = time.monotonic()
    exit_ = run_job(request.command, variables | request.pace.environment | watcher.variables, watcher, output, tell)
    if not watcher.final and MARKS_VARIABLE in watcher.variables:
        shutil.rmtree(os.path.dirname(watcher.variables[MARKS_VARIABLE]), ignore_errors=True)
    return TunedJob(_closing(watcher, request, exit_, time.monotonic() - began_s), exit_)


def _with_trace_open(request: TuneOptions) -> tuple[TuneOptions, list[int]]:
    """We open the trace, so that a bad path is a bad flag, and so that /dev/stdout means ours."""
    if request.trace is None:
        return request, []
    try:
        fd = os.open(request.trace, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    except OSError as error:
        raise InputError(f"--trace: cannot write {request.trace}: {error.strerror}. Choose another path.") from None
    return replace(request, trace_fd=fd), [fd]


def tune(request: TuneOptions, tell: Tell) -> TunedJob:
    """Call it on the only thread. `tell` gets what the user should hear meanwhile."""
    options_of(request)
    leasing.check_terms(request.name, request.duration_s)
    if request.command and request.pid is not None:
        raise InputError("Give either a command after `--` or --pid, not both.")
    if request.simulate is None:
        request.pace.check(attached=request.pid is not None)
    elif request.pid is not None or request.pace != PaceOptions():
        raise InputError("--simulate runs a modelled job that says nothing. Leave out --pid and the sources of pace.")
    request, trace_fds = _with_trace_open(request)
    if request.simulate is not None:
        from orchestrator.tuning.watcher import tune_model

        return TunedJob(tune_model(request.simulate, request, tell))
    return _wrap(request, tell, trace_fds) if request.pid is None else _attach(request.pid, request, tell, trace_fds)
