"""The runner: one single-threaded process that carries a sweep out. Resuming is its ordinary path."""

import contextlib
import fcntl
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator import boot, processes
from orchestrator.analysis.sittings import shifts
from orchestrator.errors import DeniedError, SweepctlError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.gpu.device import Gpu, GpuLostError, RefusedError
from orchestrator.gpu.journal import BusyError
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.gpu.undoing import RestoreError
from orchestrator.knobs import APPLICATION_CLOCKS, LIMIT
from orchestrator.paths import Home
from orchestrator.records import SITTING, Json, Run, RunStatus
from orchestrator.search.history import History, Sitting, Step
from orchestrator.search.strategies import strategy_for
from orchestrator.spec.load import validate
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import Plan, make_plan
from orchestrator.spec.policy import knob_values
from orchestrator.sweep.allowance import Allowance
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.halting import FailureLimit
from orchestrator.sweep.means import Means
from orchestrator.sweep.measurer import Measurer
from orchestrator.sweep.messages import (
    Beat,
    Ended,
    Found,
    Order,
    Outcome,
    Progress,
    Stalled,
    decode_order,
    encode_event,
)
from orchestrator.sweep.reach import learn_reach
from orchestrator.sweep.recorder import Recorder
from orchestrator.sweep.replay import Replay
from orchestrator.sweep.result import Result
from orchestrator.sweep.setup import real_measurer, simulated_measurer

OUTCOMES = {
    RestoreError: Outcome.UNRESTORED,
    RefusedError: Outcome.REFUSED,
    BusyError: Outcome.LOCKED,
    GpuLostError: Outcome.FAILED,
    UnavailableError: Outcome.UNAVAILABLE,
}
LOADING_S = 30.0
"""How long reading the order and the sweep's history may take."""


def describe(run: Run) -> str:
    if run.status == RunStatus.FAILED:
        return f"{run.point} #{run.repeat} failed: {run.error}"
    quantities = ((run.time_s, "s"), (run.energy_j, "J"), (run.power_w, "W"))
    measured = ", ".join(f"{value:.4g} {unit}" for value, unit in quantities if value is not None)
    return f"{run.point} #{run.repeat}: {measured} ({' '.join([run.verdict, *run.flags])})"


def _warm_up(measurer: Measurer | Replay, step: Step, count: int, allowance: Allowance) -> None:
    for number in range(count, 0, -1):
        run = measurer.measure(step._replace(repeat=-number)).run
        allowance.note(run)
        measurer.tidy()
        allowance.check_first(run, warmups_left=number - 1)


def carry_out(
    plan: Plan,
    seed: int,
    history: History,
    measurer: Measurer | Replay,
    save: Callable[[Result], None],
    channel: Channel,
    starting_s: float = 0.0,
) -> str | None:
    """Measure what the history lacks. Returns a note on what failed along the way.

    `starting_s` is how long this runner took to get here, which counts towards `search.within`.
    """
    strategy = strategy_for(plan, seed, history.sitting)
    failures = FailureLimit(plan)
    allowance = Allowance(plan, history, None if isinstance(measurer, Replay) else measurer.meter.clock, starting_s)
    warm = False
    channel.emit(Progress(history.finished))  # the last runner may have died before it could say so
    with allowance.enforced(channel):
        while step := strategy.next(history):
            channel.check()
            if not boot.installed():  # a worker could not start, and that would count against the sweep
                raise Interrupted(Outcome.UNAVAILABLE, boot.NOT_INSTALLED)
            channel.emit(Progress(history.finished, point=str(step.point)))
            if not warm:
                _warm_up(measurer, step, plan.spec.protocol.warmup_runs, allowance)
                warm = True
            started_at, started_s = time.time(), time.monotonic()
            result = measurer.measure(step)
            result.run.started_at = started_at
            if history.sitting.number:
                result.run.details[SITTING] = history.sitting.number
            allowance.note(result.run)
            save(result)
            history.add(result.run)
            channel.log(describe(result.run))
            channel.emit(Progress(history.finished, took_s=time.monotonic() - started_s))
            measurer.tidy()
            failures.note(result)
            allowance.check_first(result.run)
    if not history.usable:
        cause = failures.last_problem or "every run is invalid; `sweepctl export --all` gives the flags"
        raise Interrupted(Outcome.FAILED, f"No run gave a usable result: {cause}")
    return f"failed attempts: {history.failed}; see `sweepctl logs`" if history.failed else None


@contextlib.contextmanager
def _only_runner(home: Home, sweep_id: str) -> Iterator[None]:
    """The runner of a supervisor that was killed may still be putting things back."""
    with (home.private("live") / f"{sweep_id}.runner").open("w") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Interrupted(Outcome.BUSY, "its previous runner is still stopping") from None
        yield


def _check_against_card(order: Order, plan: Plan, measurer: Measurer) -> None:
    """The gate knows the limit that the card had at submission. The administrator may have lowered it since."""
    try:
        order.config.policy.check_not_raised([c.gpu.info for c in measurer.custodies], knob_values(plan.settings))
    except DeniedError as refusal:
        raise Interrupted(Outcome.REFUSED, str(refusal)) from None


def _as_found(gpu: Gpu) -> Json:
    """It is read once the card is the sweep's own, so that no other's setting is taken for the card's."""
    controls = gpu.controls().values
    limit_mw, clocks_mhz = controls.get(LIMIT.name), controls.get(APPLICATION_CLOCKS.name)
    return {
        "name": gpu.info.name,
        "driver": gpu.info.driver,
        "power_limit_w": None if limit_mw is None else limit_mw[0] / 1000,
        "application_clocks_mhz": None if clocks_mhz is None else list(clocks_mhz),
    }


@contextlib.contextmanager
def _measurer(means: Means, plan: Plan, earlier: list[Run]) -> Iterator[Measurer]:
    order, channel = means.order, means.channel
    with contextlib.ExitStack() as stack:
        if order.simulate:
            finished = sum(run.status == RunStatus.FINISHED for run in earlier)
            measurer = simulated_measurer(plan, order.simulate, order.seed, channel, finished)
        else:
            measurer = stack.enter_context(real_measurer(plan, means, earlier))
            if order.through_daemon:
                _check_against_card(order, plan, measurer)
        sensors = {sampler.gpu.info.uuid: vars(sampler.sensor) for sampler in measurer.meter.samplers}
        cards = {} if order.simulate else {one.gpu.info.uuid: _as_found(one.gpu) for one in measurer.custodies}
        channel.emit(Found(sensors, cards, has_runs=any(run.usable for run in earlier)))
        yield measurer


def _with_shift(note: str | None, runs: list[Run], sitting: Sitting, channel: Channel) -> str | None:
    shift = next((shift for shift in shifts(runs) if shift.sitting == sitting.number), None)
    if shift is None:
        return note
    if shift.significant:
        channel.caution(str(shift))
    else:
        channel.log(str(shift))
    return "; ".join(filter(None, (shift.brief, note)))


def _save(means: Means, recorder: Recorder, rest: Callable[[], None], result: Result) -> None:
    means.confirm()
    recorder.save(result, rest)


def serve(means: Means) -> str | None:
    order, channel = means.order, means.channel
    began_s = time.monotonic() - time.process_time()  # so far it has done nothing but import
    home, spec = Home.at(Path(order.home)), validate(Spec, order.spec)
    with _only_runner(home, order.sweep_id):
        replay = Replay.open(order.simulate) if order.simulate and order.simulate not in CARDS else None
        plan = make_plan(spec, order.gpus, replay.settings if replay else None)
        store = means.open_store()
        recorder = Recorder(store, home, order.sweep_id, channel)
        channel.emit(Beat(extra_s=LOADING_S))
        store.require_row(order.sweep_id)
        recorder.recover()
        earlier = list(store.runs(order.sweep_id))
        history = History(spec, earlier, order.forgiven_before, Sitting.from_json(order.extension))
        channel.check()
        if not order.simulate:  # without persistence mode the driver takes seconds to start, for each card
            channel.emit(Beat(extra_s=(probe.START_TIMEOUTS - 1) * order.config.driver_timeout_s, in_driver=True))
        with contextlib.nullcontext(replay) if replay else _measurer(means, plan, earlier) as measurer:
            channel.emit(Stalled(None))
            save = functools.partial(_save, means, recorder, measurer.rest)
            starting_s = 0.0 if order.simulate else time.monotonic() - began_s
            note = carry_out(plan, order.seed, history, measurer, save, channel, starting_s)
        if history.sitting.number:
            channel.emit(Beat(extra_s=LOADING_S))
            note = _with_shift(note, list(store.runs(order.sweep_id)), history.sitting, channel)
        if not order.simulate:
            channel.emit(Beat(extra_s=LOADING_S))
            with contextlib.suppress(SweepctlError, OSError):  # only later sweeps would gain by it
                learn_reach(home, plan, list(store.runs(order.sweep_id)))
        return note


def _end_of(means: Means) -> Ended:
    order = means.order
    try:
        Home.at(Path(order.home)).private("logs")
        return Ended(Outcome.DONE, serve(means))
    except Interrupted as interruption:
        return Ended(interruption.outcome, str(interruption))
    except SweepctlError as error:
        outcome = next((outcome for kind, outcome in OUTCOMES.items() if isinstance(error, kind)), Outcome.FAILED)
        return Ended(outcome, str(error))
    except OSError as error:
        return Ended(Outcome.UNAVAILABLE, f"{error.strerror} ({error.filename or order.home})")
    except ImportError as error:
        return Ended(Outcome.UNAVAILABLE, f"{boot.NOT_INSTALLED} ({error})")


def main(kind_of_means: type[Means] = Means) -> None:
    events = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints must not reach the supervisor as an event
    os.write(events, encode_event(Beat(extra_s=LOADING_S)))  # from here on, a crash is no missing installation
    order = decode_order(sys.stdin.read())
    channel = Channel(events, Home.at(Path(order.home)).log(order.sweep_id), order.deadline)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: channel.ask_to_stop())
    processes.die_with_parent(signal.SIGTERM, order.supervisor_pid)
    processes.adopt_orphans()
    ended = _end_of(kind_of_means(order, channel))
    channel.log(f"{ended.outcome}: {ended.reason}" if ended.reason else ended.outcome)
    channel.emit(ended)
    channel.flush()
