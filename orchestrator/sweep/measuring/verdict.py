"""Judging a run: what was asked for against what the GPU did, and its metrics against the spec's rules."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.flags import Flag, Verdict, verdict_of
from orchestrator.gpu.device import Controls, GpuState, Throttle, Writes
from orchestrator.gpu.writes import LIMIT_ROUNDING_MW, UNENFORCED_RATIO, differ
from orchestrator.hardware import ASSUMED_STEP_MHZ, GpuInfo
from orchestrator.job.numbers import LARGEST, is_usable
from orchestrator.knobs import APPLICATION_CLOCKS, GRAPHICS_LOCK, LIMIT, MEMORY_LOCK, control_named
from orchestrator.records import Run, RunStatus
from orchestrator.spec.model import ENERGY_PER_TOKEN
from orchestrator.spec.rules import Rule
from orchestrator.spec.workload import RUN_READINGS, Workload

ROUNDING_MHZ = 4
"""Clocks are listed and read in whole MHz, and the two can be rounded differently."""
GRAPHICS_SHORTFALL_MHZ = 35
"""Blackwell RTX cards read up to 30 MHz under a lock, and give no reason."""
MEMORY_SHORTFALL = 0.04
"""CUDA holds a GeForce in P2, where memory runs about 2.5% under its top clock, locked or not."""
LOWEST_CEILING = 0.7
"""A clock that levels off above this share of the card's top has met the card's own ceiling. One that lists 3105 MHz
reaches 2730."""
CEILING_DRIFT = 0.05
"""How far a clock at its ceiling moves as the card warms."""
FOLLOWING_SHARE = 0.9
"""The share of readings that must agree with a request."""
NEAR_LIMIT = 0.95
THROTTLED_SHARE = 0.1
HOT_SHARE = 0.02
BURST_READINGS = 10
BURST_POWER_RATIO = 1.15
_POWER = Throttle.POWER_CAP | Throttle.POWER_SUPPLY
_SLOWING = _POWER | Throttle.THERMAL | Throttle.HARDWARE
METRIC_FLAGS = (Flag.METRIC_MISSING, Flag.METRIC_UNREADABLE, Flag.RULE_FAILED)


@dataclass
class RunObservation:
    """One GPU during one run."""

    writes: Writes
    found: Controls
    before: Controls
    after: Controls
    states: Sequence[GpuState]
    power_w: float | None
    idle_power_w: float | None
    info: GpuInfo | None = None

    @property
    def busy(self) -> Sequence[GpuState]:
        """The readings under load. A card that reports no utilisation, as under MIG, is given the benefit."""
        return [state for state in self.states if state.utilization_pct != 0]

    def median(self, reading: str) -> float | None:
        values = [value for state in self.busy or self.states if (value := getattr(state, reading)) is not None]
        return statistics.median(values) if values else None

    def share(self, throttle: Throttle) -> float:
        states = self.busy or self.states
        return sum(1 for state in states if state.throttle & throttle) / max(1, len(states))


@dataclass
class _Clock:
    """One clock's request, and its readings during a run."""

    wanted_mhz: int
    readings_mhz: list[int]
    rounding_mhz: float
    shortfall_mhz: float
    top_mhz: int | None = None

    def at_ceiling(self) -> bool:
        level_mhz = statistics.median(self.readings_mhz)
        return (
            self.top_mhz is not None
            and LOWEST_CEILING * self.top_mhz <= level_mhz
            and max(self.readings_mhz) <= min(self.wanted_mhz + self.rounding_mhz, (1 + CEILING_DRIFT) * level_mhz)
        )


def _requested_clocks(seen: RunObservation) -> list[_Clock]:
    memory_mhz: int | None = None
    graphics_mhz: int | None = None
    if APPLICATION_CLOCKS.name in seen.writes:
        memory_mhz, graphics_mhz = seen.writes[APPLICATION_CLOCKS.name]
    if MEMORY_LOCK.name in seen.writes:
        _, memory_mhz = seen.writes[MEMORY_LOCK.name]
    if GRAPHICS_LOCK.name in seen.writes:
        _, graphics_mhz = seen.writes[GRAPHICS_LOCK.name]
    states, clocks = seen.busy or seen.states, []
    if memory_mhz is not None:
        readings = [state.memory_mhz for state in states if state.memory_mhz is not None]
        clocks.append(_Clock(memory_mhz, readings, MEMORY_SHORTFALL * memory_mhz / 4, MEMORY_SHORTFALL * memory_mhz))
    if graphics_mhz is not None:
        readings = [state.graphics_mhz for state in states if state.graphics_mhz is not None]
        clocks.append(_Clock(graphics_mhz, readings, ROUNDING_MHZ, GRAPHICS_SHORTFALL_MHZ))
        if seen.info is not None:
            clocks[-1].top_mhz = max(seen.info.graphics_clocks(), default=None)
            if not seen.info.clocks_mhz:  # the driver takes the nearest clock of a list that we cannot see
                clocks[-1].rounding_mhz = ASSUMED_STEP_MHZ
    return [clock for clock in clocks if clock.readings_mhz]


def _may_sag(seen: RunObservation) -> bool:
    """Whether something known explains a clock under its request."""
    if not seen.busy or seen.share(_SLOWING) > 0:  # the reasons lag the clock, so any in the run will do
        return True
    if seen.power_w is None:
        return False
    if all(state.utilization_pct is None for state in seen.states) and not _draws_more_than_idle(seen):
        return True
    limit_mw = seen.after.enforced_limit_mw
    return limit_mw is not None and seen.power_w > NEAR_LIMIT * limit_mw / 1000


def _clock_flags(clock: _Clock, may_sag: bool) -> set[Flag]:
    """A clock follows its request if it is never above it, and below it only a little, for a reason, or at its top."""
    lowest_mhz = 0 if may_sag else clock.wanted_mhz - clock.shortfall_mhz
    follows = [lowest_mhz <= reading <= clock.wanted_mhz + clock.rounding_mhz for reading in clock.readings_mhz]
    late_by_one = follows.count(False) == 1 and follows[-1]
    if follows.count(True) >= FOLLOWING_SHARE * len(follows) or late_by_one or clock.at_ceiling():
        falls_short = statistics.median(clock.readings_mhz) < clock.wanted_mhz - clock.rounding_mhz
        return {Flag.CLOCK_BELOW_REQUEST} if falls_short and not may_sag else set()
    return {Flag.SETTINGS_CHANGED} if any(follows[:2]) else {Flag.CLOCK_NOT_APPLIED}


def _read_back_flags(seen: RunObservation) -> set[Flag]:
    flags = set()
    for control, value in seen.before.values.items():
        if control in seen.writes:
            if differ(control, value, seen.writes[control]):
                flags.add(control_named(control).not_applied)
        elif differ(control, value, seen.found.values.get(control)):
            flags.add(Flag.SETTINGS_CHANGED)
        if differ(control, value, seen.after.values.get(control)):
            flags.add(Flag.SETTINGS_CHANGED)
    return flags


def _limit_overridden(seen: RunObservation) -> bool:
    """Whether another limiter enforced something else than our cap, or with no cap than at first, at any time."""
    expected_mw = seen.writes[LIMIT.name][0] if LIMIT.name in seen.writes else seen.found.enforced_limit_mw
    if expected_mw is None:
        return False
    enforced_mw = [state.enforced_limit_mw for state in seen.states if state.enforced_limit_mw is not None]
    if LIMIT.name in seen.writes and seen.after.enforced_limit_mw is not None:
        enforced_mw.append(seen.after.enforced_limit_mw)
    if LIMIT.name in seen.writes:
        return any(abs(limit_mw - expected_mw) >= LIMIT_ROUNDING_MW for limit_mw in enforced_mw)
    return any(limit_mw <= expected_mw - LIMIT_ROUNDING_MW for limit_mw in enforced_mw)


def _power_flags(seen: RunObservation) -> set[Flag]:
    if seen.share(_POWER) > THROTTLED_SHARE:
        return {Flag.POWER_THROTTLED}
    if LIMIT.name in seen.writes and seen.power_w is not None:
        (limit_mw,) = seen.writes[LIMIT.name]
        if seen.power_w < NEAR_LIMIT * limit_mw / 1000:
            return {Flag.CAP_NOT_BINDING}
        if seen.power_w > UNENFORCED_RATIO * limit_mw / 1000 and not seen.share(_POWER):
            return {Flag.CAP_NOT_APPLIED}
    return set()


def _draws_more_than_idle(seen: RunObservation) -> bool:
    if seen.power_w is None or seen.idle_power_w is None:
        return False
    return seen.power_w > BURST_POWER_RATIO * seen.idle_power_w


def _was_idle(seen: RunObservation) -> bool:
    # Utilisation is slow to notice a short burst, so there power has a say too.
    burst = len(seen.states) < BURST_READINGS and _draws_more_than_idle(seen)
    return bool(seen.states) and not seen.busy and not burst


def gpu_flags(seen: RunObservation) -> set[Flag]:
    flags = _read_back_flags(seen)
    if not flags and _limit_overridden(seen):
        flags.add(Flag.CAP_OVERRIDDEN)
    flags |= _power_flags(seen)
    for clock in _requested_clocks(seen):
        # An idle GPU leaves its application clocks, in either direction. A lock holds at idle too.
        if seen.busy or APPLICATION_CLOCKS.name not in seen.writes:
            flags |= _clock_flags(clock, _may_sag(seen))
    if seen.share(Throttle.THERMAL) > HOT_SHARE:
        flags.add(Flag.THERMAL_THROTTLED)
    if _was_idle(seen):
        flags.add(Flag.GPU_IDLE)
    return flags


def conclude(run: Run) -> None:
    finished = run.status == RunStatus.FINISHED
    flags = set(map(str, run.flags))
    if finished and run.energy_j is None:
        flags.add(Flag.ENERGY_MISSING.value)
    run.flags = sorted(flags)
    run.verdict = (verdict_of(flags) if finished else Verdict.INVALID).value


def _can_be_work(value: float | None) -> bool:
    return value is not None and 1 / LARGEST <= value <= LARGEST


def _working_power_w(run: Run) -> float | None:
    """The power that goes with a rate which the job reports itself. That rate leaves the job's loading out."""
    if run.active_energy_j is not None and run.active_time_s:
        return run.active_energy_j / run.active_time_s
    return run.power_w


def _add_work_metrics(run: Run, workload: Workload) -> None:
    counted_by = workload.rate or workload.work
    amount = run.metrics.get(counted_by) if counted_by else 1.0  # a continuous job's execution is one unit
    run.metrics |= {"energy_per_unit_j": None, "units_per_s": None}
    if amount is None or not _can_be_work(amount):
        return
    if workload.rate:
        power_w = _working_power_w(run)
        run.metrics["energy_per_unit_j"] = power_w / amount if power_w else None
        run.metrics["units_per_s"] = amount
    else:
        run.metrics["energy_per_unit_j"] = run.energy_j / amount if run.energy_j else None
        run.metrics["units_per_s"] = amount / run.time_s if run.time_s else None


def judge_metrics(run: Run, workload: Workload, unreadable: Mapping[str, float]) -> None:
    """Derive the work metrics, and flag what is missing, is no usable number or breaks a rule."""
    unreadable = dict(unreadable)
    for name, value in run.metrics.items():
        if value is not None and not is_usable(value):
            unreadable[name] = value
            run.metrics[name] = None
    if workload.counts_work:
        _add_work_metrics(run, workload)
    elif workload.builtin and (tokens_per_s := run.metrics.get("tokens_per_s")):
        run.metrics[ENERGY_PER_TOKEN] = run.power_w / tokens_per_s if run.power_w else None
    values = {name: getattr(run, name) for name in RUN_READINGS} | run.params | run.metrics
    problems = {
        f"metric {name} is {value:g}, which is no usable number": Flag.METRIC_UNREADABLE
        for name, value in unreadable.items()
    }
    for name, metric in workload.metrics.items():
        value = run.metrics.get(name)
        if value is None and name not in unreadable:
            problems[f"metric {name} was not found in the output"] = Flag.METRIC_MISSING
        elif value == 0 and not metric.allow_zero and not _expects_zero(workload, name, values):
            problems[f"metric {name} is 0 (set allow_zero if that is right)"] = Flag.METRIC_MISSING
        elif value and name in (workload.work, workload.rate) and not _can_be_work(value):
            problems[f"metric {name} is {value:g}, which is no amount of work"] = Flag.METRIC_UNREADABLE
    for rule in workload.valid_if:
        if not Rule(rule).holds(values):
            problems[f"{rule} does not hold"] = Flag.RULE_FAILED
    run.flags += problems.values()
    run.error = "; ".join(problems) or None


def _expects_zero(workload: Workload, name: str, values: Mapping[str, object]) -> bool:
    """A rule such as "errors == 0" says by itself that zero is a good value. No work is never good."""
    rules = [rule for rule in map(Rule, workload.valid_if) if name in rule.names]
    return name not in (workload.work, workload.rate) and bool(rules) and all(rule.holds(values) for rule in rules)
