"""The ledger: the time lost and the energy saved against the baseline, and how well both are known.

Each stretch of time is entered twice: at the clock's bound, and as the signal measured it. The second counts only while
that signal is trusted.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.meter.activity import Signal
from orchestrator.tuning.records import JobKind
from orchestrator.tuning.rounds import Round, Spent
from orchestrator.tuning.signals import SignalVerdict, Trust

if TYPE_CHECKING:
    from orchestrator.tuning.belief import Belief, Residual

Z_95 = NormalDist().inv_cdf(0.975)
GUESSED_FREEDOM = 2.0
"""The degrees of freedom of the noise that is guessed before any comparison has left a residual."""
DEEPEST_BOUND = 0.95
"""No card's lowest clock loses more of the time than this."""
PROVISIONAL_ROUNDS = 10
"""A signal that loses its trust loses the refunds of this many rounds. Earlier ones were confirmed by those after."""


def student_widening(freedom: float) -> float:
    """Student's t at 95% over the normal's: the first two terms of its expansion, which save importing SciPy."""
    return 1 + (Z_95**2 + 1) / (4 * freedom) + (5 * Z_95**4 + 16 * Z_95**2 + 3) / (96 * freedom**2)


class LedgerEstimate(NamedTuple):
    value: float = 0.0
    variance: float = 0.0
    systematic: float = 0.0
    """A standard error that repeats from one comparison to the next, and so does not average out."""
    believed: float = 0.0
    """The standard error of the time that no comparison measured, which only the belief speaks for."""
    below: float = 0.0
    above: float = 0.0
    """How much lower and higher the truth may lie for reasons that are no noise, as it does under a bound."""

    def plus(self, other: "LedgerEstimate") -> "LedgerEstimate":
        return LedgerEstimate(*map(float.__add__, self, other))

    def times(self, factor: float) -> "LedgerEstimate":
        value, variance, systematic, believed, below, above = self
        return LedgerEstimate(
            value * factor, variance * factor**2, systematic * factor, believed * factor, below * factor, above * factor
        )


@dataclass(frozen=True)
class LedgerEntry:
    lost_s: LedgerEstimate = LedgerEstimate()
    saved_j: LedgerEstimate = LedgerEstimate()
    most_lost_s: float = 0.0
    """The clock's bound. It is infinite where there is none."""
    squared_s: float = 0.0
    fourth_s: float = 0.0
    """Sums of powers of the time that each comparison stands for. They say how many comparisons really count."""
    log_bound_s: float = 0.0
    """The time, weighted by the log of the clock's bound. Disputes are shares of that."""

    def __add__(self, other: "LedgerEntry") -> "LedgerEntry":
        return LedgerEntry(
            self.lost_s.plus(other.lost_s),
            self.saved_j.plus(other.saved_j),
            self.most_lost_s + other.most_lost_s,
            self.squared_s + other.squared_s,
            self.fourth_s + other.fourth_s,
            self.log_bound_s + other.log_bound_s,
        )

    def error(self, estimate: LedgerEstimate) -> float:
        """The standard error, widened as Student's t is at 95% for the few comparisons behind it."""
        freedom = GUESSED_FREEDOM + (self.squared_s**2 / self.fourth_s if self.fourth_s else 0.0)
        return math.hypot(
            student_widening(freedom) * math.sqrt(estimate.variance), estimate.systematic, estimate.believed
        )

    def interval(self, estimate: LedgerEstimate) -> tuple[float, float]:
        half = Z_95 * self.error(estimate)
        return estimate.value - estimate.below - half, estimate.value + estimate.above + half

    @property
    def charged_s(self) -> float:
        """The most time that may have been lost: the top of the interval, unless the bound is lower."""
        return max(self.lost_s.value, min(self.interval(self.lost_s)[1], self.most_lost_s))

    def queued(self, factor: float) -> "LedgerEntry":
        """With the lost time as requests may have felt it: anything from once to `factor` times as much."""
        lost_s = self.lost_s.times(factor)
        least_s = self.lost_s.value - self.lost_s.below
        lost_s = lost_s._replace(below=max(lost_s.below, lost_s.value - least_s))
        return LedgerEntry(lost_s, self.saved_j, self.most_lost_s * factor, self.squared_s, self.fourth_s)


class Entries(NamedTuple):
    """One stretch of time, entered both ways."""

    bounded: LedgerEntry = LedgerEntry()
    measured: LedgerEntry = LedgerEntry()

    def plus(self, other: "Entries") -> "Entries":
        return Entries(self.bounded + other.bounded, self.measured + other.measured)


class LevelEffect(NamedTuple):
    """What one comparison says of each second and each joule at its level."""

    lost: LedgerEstimate
    saved: LedgerEstimate
    baseline_power: LedgerEstimate
    """Over the power at the level."""

    def with_hidden(self, sure: float, most: float) -> "LevelEffect":
        """The card's gaps hide from `sure` to `most` of each second's loss. No energy is credited for that."""
        lost, saved = self.lost, self.saved
        value = lost.value - min(sure, max(0.0, lost.value))
        below = max(0.0, min(value, most - max(0.0, sure)))
        gained = (lost.value - value + below) * self.baseline_power.value
        saved = saved._replace(value=saved.value + min(0.0, sure), above=max(0.0, gained))
        return self._replace(lost=lost._replace(value=value, below=below), saved=saved)


def _exponential(believed_log: float, miss: LedgerEstimate) -> LedgerEstimate:
    """exp(-x) is expanded about the belief, because the exponential of a noisy log is too large on average."""
    return LedgerEstimate(1 - miss.value, miss.value**2 + miss.variance, miss.systematic).times(math.exp(-believed_log))


def effect_of(
    belief: "Belief", level: int, time: "Residual | None", power: "Residual | None", error: float
) -> LevelEffect:
    """`error` is the signal's systematic one. With no signal the pace is left to the bound."""
    power_miss = LedgerEstimate(power.mean, power.variance) if power else LedgerEstimate()
    time_miss = LedgerEstimate(time.mean, time.variance, error) if time else LedgerEstimate()
    kept = _exponential(float(belief.time.mean[level]), time_miss)
    energy_miss = power_miss if belief.server else power_miss.plus(time_miss)
    needed = _exponential(float(belief.log_energy(belief.time)[level]), energy_miss)
    baseline_power = _exponential(float(belief.power.mean[level]), power_miss)
    return LevelEffect(kept._replace(value=1 - kept.value), needed._replace(value=needed.value - 1), baseline_power)


class BeliefAccount:
    """The part of the ledger that rests on one belief about one phase."""

    def __init__(self, kind: JobKind, signal: Signal | None, belief: "Belief | None", has_bound: bool = True) -> None:
        """`has_bound` is false where a measured slowdown may pass our own clock's ratio, as other ranks can make it."""
        self.kind = kind
        self.signal = signal
        self.belief = belief
        self.trust = Trust(signal)
        self.unmatched: dict[int, Spent] = defaultdict(Spent)
        """What passed at each level outside any comparison, such as just after a change of phase."""
        self.effect: LevelEffect | None = None
        """Of the round in progress."""
        self._has_bound = has_bound and signal is not Signal.LATENCY
        self._refunded = self._charged = self._provisional_sum = Entries()
        """Of the rounds that are no longer provisional, those that were trusted and those that were not."""
        self._provisional: deque[Entries] = deque()

    @property
    def trusted(self) -> bool:
        return self.trust.verdict is SignalVerdict.TRUSTED

    def close(self, round_: Round) -> None:
        if self.effect is None:
            self.unmatched[round_.level] += round_.spent
            return
        self._provisional.append(self._compared(round_.spent, self.effect))
        self.effect = None
        if len(self._provisional) > PROVISIONAL_ROUNDS:
            self._refunded, self._charged = self._with(self._provisional.popleft())
        self._provisional_sum = Entries()
        for entries in self._provisional:
            self._provisional_sum = self._provisional_sum.plus(entries)

    def amend(self, lost_s: float, saved_j: float) -> None:
        """Add to what was measured of the last round that was closed."""
        if self._provisional:
            more = Entries(measured=LedgerEntry(LedgerEstimate(lost_s), LedgerEstimate(saved_j)))
            self._provisional[-1] = self._provisional[-1].plus(more)
            self._provisional_sum = self._provisional_sum.plus(more)

    def entries(self, round_: Round | None) -> Entries:
        """`measured` is already the bound wherever the signal is not trusted."""
        entries, unmatched = self._provisional_sum, self.unmatched
        if round_ and self.effect:
            entries = entries.plus(self._compared(round_.spent, self.effect))
        elif round_:
            unmatched = unmatched | {round_.level: unmatched.get(round_.level, Spent()) + round_.spent}
        if unmatched:
            entries = entries.plus(self._believed(unmatched))
        refunded, charged = self._with(entries)
        return self._disputed(refunded).plus(charged)

    def _with(self, entries: Entries) -> tuple[Entries, Entries]:
        """What has been refunded and what charged at the bound, with these entries added as the signal now stands."""
        if self.trusted:
            return self._refunded.plus(entries), self._charged
        return self._refunded, self._charged.plus(Entries(entries.bounded, entries.bounded))

    def _disputed(self, entries: Entries) -> Entries:
        bounded, measured = entries
        if not (dispute := self.trust.dispute) or not bounded.most_lost_s:
            return entries
        # The figures are those of the signal that shows more slowdown, and the intervals reach to what the other says.
        lost_s = abs(dispute) * bounded.log_bound_s
        unsaved_j = bounded.saved_j.above * lost_s / bounded.most_lost_s
        is_worse = float(dispute > 0)
        doubt = LedgerEntry(
            LedgerEstimate(is_worse * lost_s, below=lost_s), LedgerEstimate(-is_worse * unsaved_j, above=unsaved_j)
        )
        return Entries(bounded, measured + doubt)

    def _bounded(self, spent: Spent, baseline_j: LedgerEstimate) -> LedgerEntry:
        """`baseline_j` is what the baseline would have drawn in the same time."""
        lost_share = 0.0 if self.kind is JobKind.REQUESTS or not spent.time_s else spent.bound_s / spent.time_s
        least_j = baseline_j.times(1 - lost_share)
        saved_j = least_j._replace(value=least_j.value - spent.energy_j, above=baseline_j.value * lost_share)
        log_bound_s = (
            -spent.time_s * math.log1p(-min(spent.bound_s / spent.time_s, DEEPEST_BOUND)) if spent.time_s else 0.0
        )
        lost_s = LedgerEstimate(spent.bound_s, below=spent.bound_s)
        return LedgerEntry(lost_s, saved_j, spent.bound_s, log_bound_s=log_bound_s)

    def _most_lost_s(self, spent: Spent) -> float:
        return spent.bound_s if self._has_bound else math.inf

    def _compared(self, spent: Spent, effect: LevelEffect) -> Entries:
        weight = LedgerEntry(squared_s=spent.time_s**2, fourth_s=spent.time_s**4)
        in_stalls_j = LedgerEstimate(above=max(0.0, effect.saved.value) * spent.stalled_j)
        saved_j = effect.saved.times(spent.energy_j).plus(in_stalls_j)
        measured = LedgerEntry(effect.lost.times(spent.time_s), saved_j, self._most_lost_s(spent))
        return Entries(self._bounded(spent, effect.baseline_power.times(spent.energy_j)) + weight, measured + weight)

    def _believed(self, unmatched: dict[int, Spent]) -> Entries:
        total = sum(unmatched.values(), Spent())
        if (belief := self.belief) is None:  # the power is not known either, so no saving is claimed
            bounded = self._bounded(total, LedgerEstimate(total.energy_j))
            return Entries(bounded, bounded)
        seconds = {level: spent.time_s for level, spent in unmatched.items()}
        joules = {level: spent.energy_j for level, spent in unmatched.items()}
        log_time, log_power, log_energy = belief.time.mean, belief.power.mean, belief.log_energy(belief.time)
        power_variance = belief.power.variance_of(joules)
        energy_variance = power_variance if belief.server else power_variance + belief.time.variance_of(joules)
        lost_s = sum(-time_s * math.expm1(-log_time[level]) for level, time_s in seconds.items())
        saved_j = sum(energy_j * math.expm1(-log_energy[level]) for level, energy_j in joules.items())
        baseline_j = sum(energy_j * math.exp(-log_power[level]) for level, energy_j in joules.items())
        measured = LedgerEntry(
            LedgerEstimate(lost_s, believed=math.sqrt(belief.time.variance_of(seconds))),
            LedgerEstimate(saved_j, believed=math.sqrt(energy_variance)),
            self._most_lost_s(total),
        )
        return Entries(self._bounded(total, LedgerEstimate(baseline_j, believed=math.sqrt(power_variance))), measured)


class _Heading(NamedTuple):
    """What decides how an account counts, should the job turn out to be of the other kind."""

    kind: JobKind
    of_latency: bool


class Ledger:
    """Every account of one job. Which kind of job it is can change with the evidence, so that is applied on reading."""

    def __init__(self) -> None:
        self._closed: dict[_Heading, Entries] = defaultdict(Entries)
        self._open: dict[BeliefAccount, Entries] = {}

    def update(self, account: BeliefAccount, round_: Round | None) -> None:
        self._open[account] = account.entries(round_)

    def close(self, account: BeliefAccount) -> None:
        self._open.pop(account, None)
        heading = _heading_of(account)
        self._closed[heading] = self._closed[heading].plus(account.entries(None))

    def total(self, kind: JobKind, queueing: float, parked: LedgerEntry) -> LedgerEntry:
        total = parked
        opened = ((_heading_of(account), entries) for account, entries in self._open.items())
        for heading, entries in (*self._closed.items(), *opened):
            if kind is JobKind.BATCH or heading.of_latency:
                total += entries.measured
            elif heading.kind is JobKind.REQUESTS:
                total += entries.measured.queued(queueing)
            else:  # it was measured as a batch job's pace, which says nothing of a server
                total += entries.bounded.queued(queueing)
        return total


def _heading_of(account: BeliefAccount) -> _Heading:
    return _Heading(account.kind, account.signal is Signal.LATENCY and account.trusted)


class Figure(NamedTuple):
    pct: float
    ci_pct: tuple[float, float]


def slowdown(entry: LedgerEntry, time_s: float, queueing: float = 1.0) -> Figure:
    """The time lost over the time that the same work would have taken at the baseline."""

    def pct(lost_s: float) -> float:
        return 100 * lost_s / max(time_s - lost_s / queueing, time_s / 100)

    # An estimate above the bound is too high by chance, so the interval must reach as far below the bound.
    least_s = entry.interval(entry.lost_s)[0] - max(0.0, entry.lost_s.value - entry.most_lost_s)
    least_s = max(least_s, min(0.0, least_s + entry.lost_s.below))
    return Figure(pct(entry.lost_s.value), (pct(least_s), pct(entry.charged_s)))


def saving(entry: LedgerEntry, energy_j: float) -> Figure:
    def pct(saved_j: float) -> float:
        return 100 * (1 - energy_j / max(energy_j + saved_j, energy_j / 100))

    low_j, high_j = entry.interval(entry.saved_j)
    return Figure(pct(entry.saved_j.value), (pct(low_j), pct(high_j)))
