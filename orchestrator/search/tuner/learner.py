"""One phase under tuning: what it has been through, what is believed of it, and its part of the account."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from orchestrator.search.tuner.account import Entry
from orchestrator.search.tuner.cycle import Cycle, Leeway
from orchestrator.search.tuner.effects import Effects, measured
from orchestrator.search.tuner.ladder import BASELINE, Ladder
from orchestrator.search.tuner.records import Observation, Options, PhaseSummary, Signal
from orchestrator.search.tuner.signals import systematic_error
from orchestrator.search.tuner.slices import contrast
from orchestrator.search.tuner.traits import OVERDUE, Mean, Traits

if TYPE_CHECKING:
    from orchestrator.search.tuner.belief import Belief

WATCH_S = 1.0
"""The least time at the baseline from which a phase's signal, clock and power are judged."""
SLICE_S = (1.5, 15.0)
SERVER_SLICE_S = 5.0
SLICE_NOISE = 0.04
"""Slices grow until the scatter within them adds no more than this to a comparison."""
GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread evenly and never repeat, so holds varied by them keep step with no rhythm of the job."""
ALARM = 4.0
"""A comparison this many deviations slower than expected cancels its hold."""
BACK_OFF = 0.7
RECOVERY_S = 3000.0
"""A broken requirement limits the depth to BACK_OFF of what broke it. The limit then rises by 1/RECOVERY_S a second."""
BURSTIEST = 0.5
"""A cap binds on the draw while the card is busy, which is taken to be at most the mean over this."""
LEAST_CHANGE = 0.08
"""A hold ends when pace or power moves by this share and by ALARM deviations."""
FORGET_S = 36_000.0
FORGET_AT_CHANGE = 0.3
"""All the prior's doubt returns over FORGET_S in a phase, and this share of it when a hold shows a change."""
CLOCK_MOVED = 0.05
POWER_MOVED = 0.15
"""When the baseline has moved by this share, every level means something else, and the belief starts again."""
RETRY_S = (20.0, 600.0)
"""A belief that no level is worth taking is dropped after as long again as the phase had run, within these bounds."""
SHORT_STEP_S = 1.0
"""Counted work can be timed around a stall only if it is reported this often."""


class Learner:
    def __init__(self, ladder: Ladder, options: Options) -> None:
        self._ladder = ladder
        self._options = options
        self.traits = Traits(options.server)
        self.signal: Signal | None = None
        self.belief: Belief | None = None
        self.cycle: Cycle | None = None
        self.rest_s = 0.0
        self.time_s = 0.0
        self.comparisons = 0
        self.deepest_measured = 0.0
        self.deepest_allowed = math.inf
        self._effects = Effects(ladder, options.server)
        self._seconds_at: Counter[int] = Counter()
        self._scatter = Mean()
        self._retry_at_s: float | None = None

    @property
    def wanted(self) -> int:
        return self.cycle.wanted if self.cycle else BASELINE

    @property
    def ready(self) -> bool:
        """For its next cycle."""
        return self.cycle is None and self.rest_s <= 0 and self.traits.baseline_s >= WATCH_S

    @property
    def slice_s(self) -> float:
        shortest_s = SERVER_SLICE_S if self._options.server else SLICE_S[0]
        return min(max(shortest_s, (self._scatter.value or 0.0) / SLICE_NOISE**2), SLICE_S[1])

    @property
    def settle_s(self) -> float:
        """Requests that were in flight at a change of setting belong to neither."""
        if self.signal is Signal.LATENCY:
            return self._ladder.settle_s + 2 * (self.traits.mean("latency_s") or 0.0)
        return self._ladder.settle_s

    @property
    def slice_cost_s(self) -> float:
        """How long a slice takes, with the wait for the setting and for reports."""
        gap_s = self.traits.work.usual_gap_s if self.signal is Signal.WORK else None
        if gap_s is None:
            return self.slice_s + self.settle_s
        return (math.ceil(self.slice_s / gap_s) + 1) * gap_s + self.settle_s

    def _reference(self) -> float:
        """The clock, or the power, below which a level begins to act."""
        top = self._ladder.values[0]
        if self._ladder.is_clock:
            return self.traits.mean("achieved_mhz") or top
        busy = min(max(BURSTIEST, (self.traits.mean("busy_pct") or 100) / 100), 1.0)
        power_w = (self.traits.mean("power_w") or math.inf) / self._options.gpus
        return min(self._ladder.highest_cap_w or top, power_w / busy)

    def renew_belief(self) -> bool:
        """Begin from the prior, if there is no belief or the baseline has moved. True if it did."""
        # NumPy is loaded only here, so that a job which is merely watched never pays for it.
        from orchestrator.search.tuner.belief import Belief

        reference = self._reference()
        if self.belief:
            moved = CLOCK_MOVED if self._ladder.is_clock else POWER_MOVED
            if abs(math.log(reference / self.belief.reference)) <= moved:
                return False
            self._effects.settle(self.belief)
        self.belief = Belief(self._ladder.values, reference, self._ladder.is_clock, self._options.server)
        self.deepest_measured = 0.0
        return True

    def reconsider(self) -> None:
        """Nothing seems worth trying, so no comparison will correct the belief. One unlucky reading can cause that."""
        if self._retry_at_s is None:
            self._retry_at_s = self.time_s + min(max(self.time_s, RETRY_S[0]), RETRY_S[1])
        elif self.time_s >= self._retry_at_s:
            self._effects.settle(self.belief)
            self.belief = self._retry_at_s = None

    def begin(self, level: int, hold_s: float, signal: Signal) -> None:
        self._retry_at_s = None
        variation = 0.75 + 0.5 * (self.comparisons * GOLDEN % 1)
        patience_s = OVERDUE * self.slice_cost_s + SLICE_S[1]
        self.cycle = Cycle(level, signal, self.slice_s, hold_s * variation, patience_s)

    def interrupt(self) -> None:
        self.traits.interrupt()
        if self.cycle:
            self.cycle.interrupt()

    def add(self, seen: Observation, level: int | None, since_s: float, typical: bool) -> None:
        """`since_s` is when that level was set."""
        duration_s, cycle = seen.duration_s, self.cycle
        self.time_s += duration_s
        self.rest_s -= duration_s
        self.deepest_allowed += duration_s / RECOVERY_S
        share = self.traits.working_share(seen)
        if self.signal is Signal.WORK and (self.traits.work.usual_gap_s or math.inf) > SHORT_STEP_S:
            share = 1.0
        if cycle and level == cycle.level:
            cycle.spent.add(seen, share)
        elif level is not None and level != BASELINE:
            self._effects.unmatched[level].add(seen, share)
        if not typical:
            return
        settled_s = since_s + self.settle_s
        self.traits.add_reports(seen)
        if level == BASELINE and seen.start_s >= settled_s:
            self.traits.add_baseline(seen)
        if cycle:
            if cycle.add(seen, level, settled_s, stall=share < 1):
                self._compare(cycle)
            if cycle.finished:
                self.close()

    def back_off(self) -> None:
        """The level in force broke a requirement."""
        if self.cycle and self.belief:
            self.deepest_allowed = BACK_OFF * float(self.belief.depths[self.cycle.level])
        self.close()

    def close(self) -> None:
        if (cycle := self.cycle) is None:
            return
        self._effects.close(cycle, self.belief)
        self._seconds_at[cycle.level] += round(cycle.spent.time_s)
        if self.belief:
            self.belief.forget(FORGET_AT_CHANGE if cycle.changed else cycle.spent.time_s / FORGET_S)
        self.cycle = None

    def _compare(self, cycle: Cycle) -> None:
        pace = contrast(*(part.pace for part in cycle.slices))
        power = contrast(*(part.power for part in cycle.slices))
        if pace is None or self.belief is None:
            return
        belief, level, slice_s = self.belief, cycle.level, cycle.slice_s
        self.comparisons += 1
        self.deepest_measured = max(self.deepest_measured, float(belief.depths[level]))
        if pace.scatter_variance is not None:
            self._scatter.add(pace.scatter_variance * cycle.slices[1].measured_s, SLICE_S[0])
        slowed = belief.time.learn(level, -pace.log_ratio, pace, slice_s)
        drawn = belief.power.learn(level, power.log_ratio, power, slice_s) if power else None
        systematic = systematic_error(cycle.signal, float(belief.depths[level]), self.traits.reading(cycle.signal))
        self._effects.measured = measured(belief, level, slowed, drawn, systematic)
        if slowed.surprise > ALARM:
            cycle.hold_s = 0.0
        if not self._options.server:
            noises = (curve.noise_variance**0.5 for curve in (belief.time, belief.power))
            cycle.leeway = Leeway(*(max(LEAST_CHANGE, ALARM * noise) for noise in noises))

    def entry(self) -> Entry:
        return self._effects.entry(self.cycle, self.belief)

    @property
    def usual_level(self) -> int:
        """The median of the time that it was tuned. The baseline, if that was not most of its time."""
        seconds = self._seconds_at.copy()
        if self.cycle and self.cycle.compared:
            seconds[self.cycle.level] += round(self.cycle.spent.time_s)
        passed_s = 0
        for level in sorted(seconds):
            passed_s += seconds[level]
            if 2 * passed_s >= seconds.total() >= self.time_s / 3:
                return level
        return BASELINE

    def summary(self, number: int) -> PhaseSummary:
        level = self.usual_level
        slowdown_pct = saving_pct = None
        if self.belief and level != BASELINE:
            slowdown_pct = 100 * math.expm1(self.belief.time.mean[level])
            if self.traits.mean("power_w"):
                saving_pct = -100 * math.expm1(self.belief.log_energy[level])
        return PhaseSummary(number, self.time_s, self.signal, self._ladder.setting(level), slowdown_pct, saving_pct)
