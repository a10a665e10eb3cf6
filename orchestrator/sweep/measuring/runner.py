"""The runner: one single-threaded process that carries a sweep out. Resuming is its ordinary path."""

import contextlib
import fcntl
import functools
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator import boot, processes
from orchestrator.answers.sittings import shifts
from orchestrator.children import Link
from orchestrator.errors import DeniedError, SweepctlError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.gpu.device import Gpu, GpuLostError, RefusedError
from orchestrator.gpu.journal import BusyError
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.gpu.undoing import RestoreError
from orchestrator.knobs import APPLICATION_CLOCKS, LIMIT
from orchestrator.paths import Home
from orchestrator.records import SITTING, Json, Point, Run, RunStatus, Setting
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import Plan, make_plan
from orchestrator.spec.policy import knob_values
from orchestrator.store.store import Store
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.measuring.halting import FailureLimit, TimeBudget
from orchestrator.sweep.measuring.measurer import Measurer
from orchestrator.sweep.measuring.reach import learn_reach
from orchestrator.sweep.measuring.recorder import Recorder, RunSink
from orchestrator.sweep.measuring.replay import Replay
from orchestrator.sweep.measuring.result import Result
from orchestrator.sweep.measuring.setter import TakeGpus, take_custody
from orchestrator.sweep.measuring.setup import real_measurer, simulated_measurer
from orchestrator.sweep.messages import (
    Beat,
    CardsFound,
    RunnerEnded,
    RunnerOrder,
    RunnerOutcome,
    RunProgress,
    Stalled,
)
from orchestrator.sweep.search.adaptive import Adaptive
from orchestrator.sweep.search.grid import Grid
from orchestrator.sweep.search.history import FIRST_SITTING, History, Sitting, Step, Strategy
from orchestrator.validation import validate

FEWEST_FRESH_BASELINES = 2
OUTCOMES = {
    RestoreError: RunnerOutcome.UNRESTORED,
    RefusedError: RunnerOutcome.REFUSED,
    BusyError: RunnerOutcome.LOCKED,
    GpuLostError: RunnerOutcome.FAILED,
    UnavailableError: RunnerOutcome.UNAVAILABLE,
}
OpenSink = Callable[[RunnerOrder, Channel], RunSink]
LOADING_S = 30.0
"""How long reading the order and the sweep's history may take."""


class Extended:
    """Ends an extension with the baselines that it lacks for comparing it with the earlier sittings."""

    def __init__(self, plan: Plan, strategy: Strategy) -> None:
        self._baselines = [Point(Setting(), params) for params in plan.combinations]
        self._strategy = strategy

    def next(self, history: History) -> Step | None:
        return self._strategy.next(history) or self._fresh_baseline(history)

    def _fresh_baseline(self, history: History) -> Step | None:
        """New parameter values have nothing to be compared with, so this is of values that were measured before."""
        known = (point for point in self._baselines if history.first_fresh_repeat(point))
        if (baseline := next(known, None)) is None:
            return None
        first = history.first_fresh_repeat(baseline)
        steps = (history.step(baseline, first + n) for n in range(FEWEST_FRESH_BASELINES))
        return next(filter(None, steps), None)


def strategy_for(plan: Plan, seed: int, sitting: Sitting = FIRST_SITTING) -> Strategy:
    strategy = Adaptive(plan, seed, sitting) if plan.adaptive else Grid(plan, seed)
    return Extended(plan, strategy) if sitting.number else strategy


def describe(run: Run) -> str:
    if run.status == RunStatus.FAILED:
        return f"{run.point} #{run.repeat} failed: {run.error}"
    quantities = ((run.time_s, "s"), (run.energy_j, "J"), (run.power_w, "W"))
    measured = ", ".join(f"{value:.4g} {unit}" for value, unit in quantities if value is not None)
    return f"{run.point} #{run.repeat}: {measured} ({' '.join([run.verdict, *run.flags])})"


def _warm_up(measurer: Measurer | Replay, step: Step, count: int, allowance: TimeBudget) -> None:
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
    allowance = TimeBudget(plan, history, None if isinstance(measurer, Replay) else measurer.meter.clock, starting_s)
    warm = False
    channel.emit(RunProgress(history.finished))  # the last runner may have died before it could say so
    with allowance.enforced(channel):
        while step := strategy.next(history):
            channel.check()
            if not boot.installed():  # a worker could not start, and that would count against the sweep
                raise Interrupted(RunnerOutcome.UNAVAILABLE, boot.NOT_INSTALLED)
            channel.emit(RunProgress(history.finished, point=str(step.point)))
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
            channel.emit(RunProgress(history.finished, took_s=time.monotonic() - started_s))
            measurer.tidy()
            failures.note(result)
            allowance.check_first(result.run)
    if not history.usable:
        cause = failures.last_problem or "every run is invalid; `sweepctl export --all` gives the flags"
        raise Interrupted(RunnerOutcome.FAILED, f"No run gave a usable result: {cause}")
    return f"failed attempts: {history.failed}; see `sweepctl logs`" if history.failed else None


@contextlib.contextmanager
def _only_runner(home: Home, sweep_id: str) -> Iterator[None]:
    """The runner of a supervisor that was killed may still be putting things back."""
    with (home.private("live") / f"{sweep_id}.runner").open("w") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Interrupted(RunnerOutcome.BUSY, "its previous runner is still stopping") from None
        yield


def _check_against_card(order: RunnerOrder, plan: Plan, measurer: Measurer, channel: Channel) -> None:
    """The gate knows the limit that the card had at submission. The administrator may have lowered it since."""
    gpus = [sampler.gpu.info for sampler in measurer.meter.samplers]
    try:
        if order.through_daemon:
            order.config.policy.check_not_raised(gpus, knob_values(plan.settings))
    except DeniedError as refusal:
        raise Interrupted(RunnerOutcome.REFUSED, str(refusal)) from None
    if not plan.raised_limit and (raised := replace(plan, gpus=gpus).raised_limit):
        channel.caution(f"{raised}, which has been lowered since; make sure that its supply and cooling allow that.")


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
def _measurer(
    order: RunnerOrder, channel: Channel, take: TakeGpus, plan: Plan, earlier: list[Run]
) -> Iterator[Measurer]:
    with contextlib.ExitStack() as stack:
        if order.simulate:
            finished = sum(run.status == RunStatus.FINISHED for run in earlier)
            measurer = simulated_measurer(plan, order.simulate, order.seed, channel, finished)
        else:
            measurer = stack.enter_context(real_measurer(plan, order, channel, take, earlier))
            _check_against_card(order, plan, measurer, channel)
        sensors = {sampler.gpu.info.uuid: vars(sampler.sensor) for sampler in measurer.meter.samplers}
        cards = {} if order.simulate else {one.gpu.info.uuid: _as_found(one.gpu) for one in measurer.meter.samplers}
        channel.emit(CardsFound(sensors, cards, has_runs=any(run.usable for run in earlier)))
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


def _save(measurer: Measurer | Replay, recorder: Recorder, result: Result) -> None:
    if isinstance(measurer, Measurer):
        measurer.setter.confirm()
    recorder.save(result, measurer.rest)


def open_database(order: RunnerOrder, _: Channel) -> RunSink:
    return Store(order.store_at, timeout_s=2.0, may_create=False)


def serve(order: RunnerOrder, channel: Channel, store: RunSink, take: TakeGpus = take_custody) -> str | None:
    began_s = time.monotonic() - time.process_time()  # so far it has done nothing but import
    home, spec = Home.at(Path(order.home)), validate(Spec, order.spec)
    with _only_runner(home, order.sweep_id):
        replay = Replay.open(order.simulate) if order.simulate and order.simulate not in CARDS else None
        plan = make_plan(spec, order.gpus, replay.settings if replay else None)
        recorder = Recorder(store, home, order.sweep_id, channel)
        channel.emit(Beat(extra_s=LOADING_S))
        store.require_row(order.sweep_id)
        recorder.recover()
        earlier = list(store.runs(order.sweep_id))
        history = History(spec, earlier, order.forgiven_before, Sitting.from_json(order.extension))
        channel.check()
        if not order.simulate:  # without persistence mode the driver takes seconds to start, for each card
            channel.emit(Beat(extra_s=(probe.START_TIMEOUTS - 1) * order.config.driver_timeout_s, in_driver=True))
        with contextlib.nullcontext(replay) if replay else _measurer(order, channel, take, plan, earlier) as measurer:
            channel.emit(Stalled(None))
            save = functools.partial(_save, measurer, recorder)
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


def _end_of(order: RunnerOrder, channel: Channel, open_sink: OpenSink, take: TakeGpus) -> RunnerEnded:
    try:
        Home.at(Path(order.home)).private("logs")
        return RunnerEnded(RunnerOutcome.DONE, serve(order, channel, open_sink(order, channel), take))
    except Interrupted as interruption:
        return RunnerEnded(interruption.outcome, str(interruption))
    except SweepctlError as error:
        outcome = next((outcome for kind, outcome in OUTCOMES.items() if isinstance(error, kind)), RunnerOutcome.FAILED)
        return RunnerEnded(outcome, str(error))
    except OSError as error:
        return RunnerEnded(RunnerOutcome.UNAVAILABLE, f"{error.strerror} ({error.filename or order.home})")
    except ImportError as error:
        return RunnerEnded(RunnerOutcome.UNAVAILABLE, f"{boot.NOT_INSTALLED} ({error})")


def main(open_sink: OpenSink = open_database, take: TakeGpus = take_custody) -> None:
    supervisor = Link.to_parent()
    supervisor.send(Beat(extra_s=LOADING_S))  # from here on, a crash is no missing installation
    order: RunnerOrder = supervisor.receive()
    channel = Channel(supervisor, Home.at(Path(order.home)).log(order.sweep_id), order.deadline)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: channel.ask_to_stop())
    processes.die_with_parent(signal.SIGTERM, order.supervisor_pid)
    processes.adopt_orphans()
    ended = _end_of(order, channel, open_sink, take)
    channel.log(f"{ended.outcome}: {ended.reason}" if ended.reason else ended.outcome)
    channel.end(ended)
