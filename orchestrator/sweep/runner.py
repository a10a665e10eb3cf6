"""The runner: one single-threaded process that carries a sweep out. Resuming is its ordinary path."""

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator import processes
from orchestrator.errors import SweepctlError, UnavailableError
from orchestrator.gpu.custody import RestoreError
from orchestrator.gpu.device import GpuLostError, RefusedError
from orchestrator.gpu.journal import BusyError
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.paths import Home
from orchestrator.records import Run
from orchestrator.search.history import History
from orchestrator.search.strategies import STRATEGIES
from orchestrator.spec.plan import Plan, make_plan
from orchestrator.store.store import Store
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.halting import FailureLimit
from orchestrator.sweep.measurer import Measurer, Result
from orchestrator.sweep.messages import (
    Beat,
    Ended,
    Order,
    Outcome,
    Progress,
    Sensors,
    Stalled,
    decode_order,
)
from orchestrator.sweep.recorder import Recorder
from orchestrator.sweep.replay import Replay
from orchestrator.sweep.setup import real_measurer, simulated_measurer

OUTCOMES = {
    RestoreError: Outcome.UNRESTORED,
    RefusedError: Outcome.REFUSED,
    BusyError: Outcome.LOCKED,
    GpuLostError: Outcome.FAILED,
    UnavailableError: Outcome.UNAVAILABLE,
}


def describe(run: Run) -> str:
    if run.status == "failed":
        return f"{run.point} #{run.repeat} failed: {run.error}"
    figures = ", ".join(
        f"{v:.4g} {unit}" for v, unit in ((run.time_s, "s"), (run.energy_j, "J"), (run.power_w, "W")) if v
    )
    return f"{run.point} #{run.repeat}: {figures} ({' '.join([run.verdict, *run.flags])})"


def carry_out(
    plan: Plan,
    seed: int,
    history: History,
    measurer: Measurer | Replay,
    save: Callable[[Result], None],
    channel: Channel,
) -> str | None:
    """Measure what the history lacks. Returns a remark on what failed along the way."""
    strategy, failures = (
        STRATEGIES[plan.spec.search.strategy if plan.settings else "grid"](plan, seed),
        FailureLimit(plan),
    )
    warmups = plan.spec.protocol.warmup_runs
    channel.emit(Progress(history.finished))  # the last runner may have died before it could say so
    while step := strategy.next(history):
        channel.check()
        channel.emit(Progress(history.finished, point=str(step.point)))
        while warmups:
            measurer.measure(step._replace(repeat=-warmups))
            measurer.tidy()
            warmups -= 1
        started_at, started_s = time.time(), time.monotonic()
        result = measurer.measure(step)
        result.run.started_at = started_at
        save(result)
        history.add(result.run)
        channel.log(describe(result.run))
        channel.emit(Progress(history.finished, took_s=time.monotonic() - started_s))
        measurer.tidy()
        failures.note(result)
    if not history.usable:
        cause = failures.last_problem or "every run is invalid; `sweepctl export --all` gives the flags"
        raise Interrupted(Outcome.FAILED, f"No run gave a usable result: {cause}")
    return f"failed attempts: {history.failed}; see `sweepctl logs`" if history.failed else None


def serve(order: Order, channel: Channel) -> str | None:
    home, spec = Home.at(Path(order.home)), order.spec
    with contextlib.ExitStack() as stack:
        # The runner of a supervisor that was killed may still be putting things back.
        claim = stack.enter_context((home.private("live") / f"{order.sweep_id}.runner").open("w"))
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Interrupted(Outcome.BUSY, "its previous runner is still stopping") from None
        replay = Replay.open(order.simulate) if order.simulate and order.simulate not in CARDS else None
        plan = make_plan(spec, order.gpus, replay.settings if replay else None)
        store = Store(order.database_url, patience_s=2.0)
        recorder = Recorder(store, home, order.sweep_id, channel)
        channel.emit(Beat(extra_s=30))
        recorder.recover()
        history = History(spec, store.runs(order.sweep_id), order.forgiven_before)
        channel.check()
        if replay:
            measurer: Measurer | Replay = replay
        elif order.simulate:
            measurer = simulated_measurer(plan, order.simulate, order.seed, channel, session=history.finished)
        else:
            measurer = stack.enter_context(real_measurer(plan, order, order.config, channel))
        channel.emit(Stalled(None))
        if isinstance(measurer, Measurer):
            sensors = {sampler.gpu.info.uuid: vars(sampler.sensor) for sampler in measurer.meter.samplers}
            channel.emit(Sensors(sensors))
        return carry_out(
            plan, order.seed, history, measurer, lambda result: recorder.save(result, measurer.rest), channel
        )


def main() -> None:
    order = decode_order(sys.stdin.read())
    home = Home.at(Path(order.home))
    channel = Channel(os.dup(1), home.log(order.sweep_id), order.deadline)
    os.dup2(2, 1)  # whatever a library prints must not reach the supervisor as an event
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(channel, "stopping", True))
    processes.die_with_parent(signal.SIGTERM, order.supervisor_pid)
    processes.adopt_orphans()
    try:
        home.private("logs")
        outcome, reason = Outcome.DONE, serve(order, channel)
    except Interrupted as interruption:
        outcome, reason = interruption.outcome, str(interruption)
    except SweepctlError as error:
        outcome = next((name for kind, name in OUTCOMES.items() if isinstance(error, kind)), Outcome.FAILED)
        reason = str(error)
    except OSError as error:
        outcome, reason = Outcome.UNAVAILABLE, f"{error.strerror} ({error.filename or order.home})"
    channel.log(f"{outcome}: {reason}" if reason else outcome)
    channel.emit(Ended(outcome, reason))
    channel.flush()
