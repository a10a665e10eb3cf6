"""The runner: one single-threaded process that carries a sweep out. Resuming is its ordinary path."""

import contextlib
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator import processes
from orchestrator.errors import SweepctlError, UnavailableError
from orchestrator.gpu.cards import CARDS
from orchestrator.gpu.custody import RestoreError
from orchestrator.gpu.device import GpuInfo, GpuLostError, RefusedError
from orchestrator.gpu.journal import BusyError
from orchestrator.paths import Home
from orchestrator.records import LAST_LINES, Run
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import Plan, make_plan
from orchestrator.spec.policy import Config
from orchestrator.store.store import Store
from orchestrator.sweep.adaptive import Adaptive
from orchestrator.sweep.bench import Bench, Result
from orchestrator.sweep.grid import Grid
from orchestrator.sweep.history import History, Strategy
from orchestrator.sweep.link import Interrupted, Link, Order
from orchestrator.sweep.recorder import Recorder
from orchestrator.sweep.replay import Replay
from orchestrator.sweep.rig import real_bench, simulated_bench

STRATEGIES: dict[str, Callable[[Plan, int], Strategy]] = {"grid": Grid, "adaptive": Adaptive}
BROKEN_JOB = {"metric_missing", "rule_failed", "wrong_result", "energy_missing"}
DEAF_SETTINGS = 3
OUTCOMES = {
    RestoreError: "unrestored",
    RefusedError: "refused",
    BusyError: "locked",
    GpuLostError: "failed",
    UnavailableError: "unavailable",
}


class Fuse:
    """Halts a sweep that is only wasting the night."""

    def __init__(self, plan: Plan) -> None:
        self._most = plan.spec.protocol.max_failures
        self._streak = 0
        self._ignored: set[object] | None = set()
        self._top_mhz = max(plan.gpus[0].graphics_clocks(), default=None)
        self.last_problem = ""

    def note(self, result: Result) -> None:
        run = result.run
        if run.status == "failed" or BROKEN_JOB & set(run.flags):
            lines = result.outputs[-1].text[-2000:].strip().split("\n")[-10:] if result.outputs else []
            self.last_problem = (run.error or ", ".join(run.flags)) + LAST_LINES * any(lines) + "\n".join(lines)
            self._streak += "unsupported" not in run.flags
        else:
            self._streak = 0
        if self._streak >= self._most:
            raise Interrupted("failed", f"{self._streak} runs in a row failed. The last: {self.last_problem}")
        if self._ignored is None or run.status == "failed" or not (run.graphics_mhz or run.memory_mhz):
            return
        if "clock_not_applied" in run.flags:
            self._ignored.add((run.setting, run.repeat))
        elif run.graphics_mhz != self._top_mhz:  # the top clock is reached whether or not the setter works
            self._ignored = None
        if self._ignored and len(self._ignored) >= DEAF_SETTINGS:
            raise Interrupted(
                "failed",
                "clock_not_applied: the driver accepts every clock and applies none. Try the other `mechanism` "
                "under [sweep], or sweep power_limit_w.",
            )


def describe(run: Run) -> str:
    if run.status == "failed":
        return f"{run.point} #{run.repeat} failed: {run.error}"
    figures = ", ".join(
        f"{v:.4g} {unit}" for v, unit in ((run.time_s, "s"), (run.energy_j, "J"), (run.power_w, "W")) if v
    )
    return f"{run.point} #{run.repeat}: {figures} ({' '.join([run.verdict, *run.flags])})"


def carry_out(
    plan: Plan, seed: int, history: History, bench: Bench | Replay, save: Callable[[Result], None], link: Link
) -> str | None:
    """Measure what the history lacks. Returns a remark on what failed along the way."""
    strategy, fuse = STRATEGIES[plan.spec.search.strategy if plan.settings else "grid"](plan, seed), Fuse(plan)
    warmups = plan.spec.protocol.warmup_runs
    link.emit("progress", done=history.finished)  # the last runner may have died before it could say so
    while step := strategy.next(history):
        link.check()
        link.emit("progress", done=history.finished, point=str(step.point))
        while warmups:
            bench.measure(step._replace(repeat=-warmups))
            bench.tidy()
            warmups -= 1
        started_at, started_s = time.time(), time.monotonic()
        result = bench.measure(step)
        result.run.started_at = started_at
        save(result)
        history.add(result.run)
        link.log(describe(result.run))
        link.emit("progress", done=history.finished, took_s=time.monotonic() - started_s)
        bench.tidy()
        fuse.note(result)
    if not history.usable:
        cause = fuse.last_problem or "every run is invalid; `sweepctl export --all` gives the flags"
        raise Interrupted("failed", f"No run gave a usable result: {cause}")
    return f"failed attempts: {history.failed}; see `sweepctl logs`" if history.failed else None


def serve(order: Order, link: Link) -> str | None:
    home, spec = Home.at(Path(order.home)), Spec.model_validate(order.spec)
    with contextlib.ExitStack() as stack:
        # The runner of a supervisor that was killed may still be putting things back.
        claim = stack.enter_context((home.private("live") / f"{order.sweep_id}.runner").open("w"))
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Interrupted("busy", "its previous runner is still stopping") from None
        replay = Replay.open(order.simulate) if order.simulate and order.simulate not in CARDS else None
        plan = make_plan(spec, [GpuInfo.from_json(gpu) for gpu in order.gpus], replay.settings if replay else None)
        store = Store(order.database_url, patience_s=2.0)
        recorder = Recorder(store, home, order.sweep_id, link)
        link.emit("beat", extra_s=30)
        recorder.recover()
        history = History(spec, store.runs(order.sweep_id), order.forgiven_before)
        link.check()
        if replay:
            bench: Bench | Replay = replay
        elif order.simulate:
            bench = simulated_bench(plan, order.simulate, order.seed, link, session=history.finished)
        else:
            bench = stack.enter_context(real_bench(plan, order, Config.model_validate(order.config), link))
        link.emit("state", state="running", reason=None)
        if isinstance(bench, Bench):
            sensors = {sampler.gpu.info.uuid: vars(sampler.sensor) for sampler in bench.meter.samplers}
            link.emit("sensors", sensors=sensors)
        return carry_out(plan, order.seed, history, bench, lambda result: recorder.save(result, bench.rest), link)


def main() -> None:
    order = Order(**json.load(sys.stdin))
    home = Home.at(Path(order.home))
    link = Link(os.dup(1), home.log(order.sweep_id), order.deadline)
    os.dup2(2, 1)  # whatever a library prints must not reach the supervisor as an event
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(link, "stopping", True))
    processes.die_with_parent(signal.SIGTERM, order.supervisor_pid)
    processes.adopt_orphans()
    try:
        home.private("logs")
        outcome, reason = "done", serve(order, link)
    except Interrupted as interruption:
        outcome, reason = interruption.outcome, str(interruption)
    except SweepctlError as error:
        outcome = next((name for kind, name in OUTCOMES.items() if isinstance(error, kind)), "failed")
        reason = str(error)
    except OSError as error:
        outcome, reason = "unavailable", f"{error.strerror} ({error.filename or order.home})"
    link.log(f"{outcome}: {reason}" if reason else outcome)
    link.emit("outcome", outcome=outcome, reason=reason)
