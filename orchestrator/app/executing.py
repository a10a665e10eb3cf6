"""`exec` and `orchestrator.hold`: one job, or one block of Python, under one setting."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator import units
from orchestrator.analysis.goal_changes import GoalChanges
from orchestrator.app import child, leasing
from orchestrator.app.choosing import Choice, Wish, choose
from orchestrator.app.metered_lease import LOOK_S, MeteredLease, Outcome
from orchestrator.errors import InputError, SweepctlError, SweepctlWarning
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT
from orchestrator.lease.records import Asked, LeaseKind, Terms
from orchestrator.records import Json


@dataclass(frozen=True)
class Request:
    wish: Wish
    gpus: Sequence[int | str] | None = None
    name: str | None = None
    wait: bool = False
    duration_s: float | None = None
    attach: Sequence[int | str] = ()

    def terms(self, kind: LeaseKind, default_name: str, gpus: Sequence[GpuInfo], choice: Choice) -> Terms:
        name = self.name or (default_name if choice.expected is None else choice.expected.name)
        uuids = [gpu.uuid for gpu in gpus]
        return Terms(name, kind, uuids, wait=self.wait, duration_s=self.duration_s, attach=self.attach)


@dataclass(frozen=True)
class Executed:
    exit: child.Exit
    outcome: Outcome

    def to_json(self) -> Json:
        return {"exit_status": self.exit.status, "killed_by": self.exit.killed_by} | self.outcome.to_json()


def knobs_asked(clock: float | str | None, memory: float | str | None, cap: float | str | None) -> Asked:
    given = {GRAPHICS_CLOCK.name: clock, MEMORY_CLOCK.name: memory, POWER_LIMIT.name: cap}
    return {name: value for name, value in given.items() if value is not None}


def _choose_aside(wish: Wish, gpus: list[GpuInfo]) -> Choice:
    """Finding an answer loads the analysis and its libraries, whose memory we would carry for all of the job."""
    if wish.best is None:
        return choose(wish, gpus)
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        choosing = pool.submit(choose, wish, gpus)
        leasing.load_local_lender()
        return choosing.result()


def execute(command: Sequence[str], request: Request, tell: Callable[[str], None]) -> Executed:
    """Run a command once. Whatever keeps it from starting is an InputError, and nothing after that is an error."""
    request.wish.check()
    child.check_command(command)
    try:
        gpus = leasing.chosen_gpus(request.gpus, may_fork=True)
        choice = _choose_aside(request.wish, gpus)
        terms = request.terms(LeaseKind.EXEC, leasing.name_of(command), gpus, choice)
        metered = MeteredLease(terms, choice, gpus, tell)
    except SweepctlError as error:
        raise InputError(str(error)) from None
    try:
        env = {} if request.gpus is None else backend_for().job_environment(gpus, "index", os.environ)
        job = child.Job(command, env)
    except BaseException:
        metered.abandon()
        raise
    while (ended := job.wait(LOOK_S)) is None:
        metered.look()
    return Executed(ended, metered.finish(ended.status))


def _warn(text: str) -> None:
    """With warnings turned into errors, this one still must not end the work that it is about."""
    try:
        warnings.warn(text, SweepctlWarning, stacklevel=1)
    except SweepctlWarning:
        print(f"sweepctl: {text}", file=sys.stderr)


@contextlib.contextmanager
def hold(
    clock: float | str | None = None,
    cap: float | str | None = None,
    best: str | None = None,
    *,
    memory: float | str | None = None,
    gpus: int | str | Sequence[int | str] | None = None,
    name: str | None = None,
    wait: bool = False,
    duration: float | str | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    max_slowdown: str | None = None,
    max_power: str | None = None,
    require: Sequence[str] | None = None,
) -> Iterator[Outcome]:
    """Keep GPUs at a setting for a `with` block, as `sweepctl exec` does for a command.

    What it yields has the block's `energy_j`, `time_s` and `setting` once the block has ended.
    """
    wish = Wish(
        knobs_asked(clock, memory, cap), best, GoalChanges(minimize, maximize, max_slowdown, max_power, require)
    )
    wish.check()
    try:
        duration_s = None if duration is None else units.seconds(duration)
    except ValueError as error:
        raise InputError(f"duration: {error}.") from None
    request = Request(wish, str(gpus).split(",") if isinstance(gpus, int | str) else gpus, name, wait, duration_s)
    chosen = leasing.chosen_gpus(request.gpus)
    choice = choose(wish, chosen)
    terms = request.terms(LeaseKind.PYTHON, leasing.name_of([sys.argv[0] or "python"]), chosen, choice)
    metered = MeteredLease(terms, choice, chosen, _warn)
    over, our_pid = threading.Event(), os.getpid()

    def keep_looking() -> None:
        while not over.wait(LOOK_S):
            metered.look()

    looker = threading.Thread(target=keep_looking, name="sweepctl-hold", daemon=True)
    looker.start()
    try:
        yield metered.outcome
    finally:
        if os.getpid() == our_pid:  # a forked worker that leaves the block must not end its parent's lease
            over.set()
            looker.join()
            metered.finish()
