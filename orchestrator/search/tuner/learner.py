"""One phase under tuning: what it has been through, what is believed of it, and its part of the account."""

import math
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.search.tuner.account import Entry, Estimate
from orchestrator.search.tuner.cycle import Cycle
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


class _Measured(NamedTuple):
    """What one comparison says of each second and each joule at its level."""

    lost: Estimate
    saved: Estimate


def _scaled(estimate: Estimate, amount: float) -> Estimate:
    return Estimate(estimate.value * amount, estimate.variance * amount**2, estimate.systematic * amount)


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
        self._measured: _Measured | None = None
        self._closed = Entry()
        self._seconds_at: Counter[int] = Counter()
        self._unmatched_s: dict[int, float] = defaultdict(float)
        self._unmatched_j: dict[int, float] = defaultdict(float)
        """What passed at each level outside any comparison, such as just after a change of phase."""
        self._scatter = Mean()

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

    def believe(self) -> "Belief":
        """Begin from the prior. NumPy is loaded only here, so that a job which is merely watched never pays for it."""
        from orchestrator.search.tuner.belief import Belief

        top = self._ladder.values[0]
        reference = self.traits.mean("achieved_mhz")
        if not self._ladder.is_clock:
            busy = max(BURSTIEST, (self.traits.mean("busy_pct") or 100) / 100)
            highest_w = self._ladder.ceiling_cap_w or top
            reference = min(highest_w, (self.traits.mean("power_w") or math.inf) / self._options.gpus / busy)
        self.belief = Belief(self._ladder.values, reference or top, self._ladder.is_clock, self._options.server)
        return self.belief

    def begin(self, level: int, hold_s: float, signal: Signal) -> None:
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
        if cycle and level == cycle.level:
            cycle.time_s += duration_s
            cycle.energy_j += seen.energy_j or 0.0
        elif level is not None and level != BASELINE:
            self._unmatched_s[level] += duration_s
            self._unmatched_j[level] += seen.energy_j or 0.0
        if not typical:
            return
        settled_s = since_s + self.settle_s
        self.traits.add_reports(seen)
        if level == BASELINE and seen.start_s >= settled_s:
            self.traits.add_baseline(seen)
        if cycle:
            if cycle.add(seen, level, settled_s):
                self._compare(cycle)
            if cycle.finished or cycle.stalled:
                self.close()

    def back_off(self) -> None:
        """The level in force broke a requirement."""
        if self.cycle and self.belief:
            self.deepest_allowed = BACK_OFF * float(self.belief.depths[self.cycle.level])
        self.close()

    def close(self) -> None:
        if (cycle := self.cycle) is None:
            return
        if self._measured:
            self._closed += self._entry_of(cycle, self._measured)
        else:
            self._unmatched_s[cycle.level] += cycle.time_s
            self._unmatched_j[cycle.level] += cycle.energy_j
        self._seconds_at[cycle.level] += round(cycle.time_s)
        if self.belief:
            self.belief.time.age(cycle.time_s)
            self.belief.power.age(cycle.time_s)
        self.cycle = self._measured = None

    def _compare(self, cycle: Cycle) -> None:
        pace = contrast(*(part.pace for part in cycle.slices))
        power = contrast(*(part.power for part in cycle.slices))
        if pace is None or self.belief is None:
            return
        belief, level = self.belief, cycle.level
        self.comparisons += 1
        self.deepest_measured = max(self.deepest_measured, float(belief.depths[level]))
        if pace.scatter_variance is not None:
            self._scatter.add(pace.scatter_variance * cycle.slices[1].measured_s, SLICE_S[0])
        log_time = -pace.log_ratio
        noise = belief.time.learn(level, log_time, pace)
        if noise.surprise > ALARM:
            cycle.hold_s = 0.0

        # Each ratio is expanded about the belief, since the exponential of a noisy log is too large on average.
        believed = float(belief.time.mean[level])
        kept = math.exp(-believed)
        systematic = self._systematic(cycle.signal, level)
        lost = Estimate(log_time - believed, noise.mean**2 + noise.variance, systematic)
        lost = _scaled(lost, kept).plus(Estimate(1 - kept))
        saved = Estimate()
        if power is not None:
            drawn = belief.power.learn(level, power.log_ratio, power)
            believed = float(belief.log_energy[level])
            saved = Estimate(believed - power.log_ratio, drawn.mean**2 + drawn.variance)
            if not self._options.server:
                variance = (drawn.mean + noise.mean) ** 2 + drawn.variance + noise.variance
                saved = Estimate(saved.value - log_time, variance, systematic)
            saved = _scaled(saved, math.exp(-believed)).plus(Estimate(math.expm1(-believed)))
        self._measured = _Measured(lost, saved)

    def _depth(self, level: int) -> float:
        if self.belief:
            return float(self.belief.depths[level])
        return math.log(self._ladder.values[0] / self._ladder.values[level])

    def _systematic(self, signal: Signal, level: int) -> float:
        return systematic_error(signal, self._depth(level), self.traits.mean("memory_util_pct") or 100.0)

    def _most_lost(self, level: int) -> float:
        """Work slows by no more than the clock does. A cap has no such bound, and nor has a queue."""
        if self._ladder.is_clock and not self._options.server:
            return -math.expm1(-self._depth(level))
        return 1.0

    def _entry_of(self, cycle: Cycle, measured: _Measured) -> Entry:
        lost, saved = _scaled(measured.lost, cycle.time_s), _scaled(measured.saved, cycle.energy_j)
        return Entry(lost, saved, cycle.time_s * self._most_lost(cycle.level), cycle.time_s**2, cycle.time_s**4)

    def _believed_entry(self, seconds: dict[int, float], joules: dict[int, float]) -> Entry:
        most_s = sum(time_s * self._most_lost(level) for level, time_s in seconds.items())
        if self.belief is None:
            # Nothing is known: the loss is anywhere up to the depth, and no saving is claimed.
            half_s = sum(time_s * self._depth(level) for level, time_s in seconds.items()) / 2
            half_j = sum(energy_j * self._depth(level) for level, energy_j in joules.items()) / 2
            return Entry(Estimate(half_s, half_s**2 / 3), Estimate(0.0, half_j**2), most_s)
        log_time, log_energy = self.belief.time.mean, self.belief.log_energy
        lost_s = sum(-time_s * math.expm1(-log_time[level]) for level, time_s in seconds.items())
        saved_j = sum(energy_j * math.expm1(-log_energy[level]) for level, energy_j in joules.items())
        lost = Estimate(lost_s, self.belief.variances(seconds)[0])
        return Entry(lost, Estimate(saved_j, self.belief.variances(joules)[1]), most_s)

    def entry(self) -> Entry:
        entry, seconds, joules = self._closed, self._unmatched_s.copy(), self._unmatched_j.copy()
        if self.cycle and self._measured:
            entry += self._entry_of(self.cycle, self._measured)
        elif self.cycle:
            seconds[self.cycle.level] += self.cycle.time_s
            joules[self.cycle.level] += self.cycle.energy_j
        return entry + self._believed_entry(seconds, joules) if seconds else entry

    @property
    def usual_level(self) -> int:
        """The median of the time that it was tuned. The baseline, if that was not most of its time."""
        seconds = self._seconds_at.copy()
        if self.cycle and self._measured:
            seconds[self.cycle.level] += round(self.cycle.time_s)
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
