"""One phase's part of the account: what its time away from the baseline lost and saved."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.search.tuner.account import Entry, Estimate
from orchestrator.search.tuner.cycle import Cycle, Spent
from orchestrator.search.tuner.ladder import Ladder

if TYPE_CHECKING:
    from orchestrator.search.tuner.belief import Belief, Residual


class Measured(NamedTuple):
    """What one comparison says of each second and each joule at its level."""

    lost: Estimate
    saved: Estimate


def measured(belief: "Belief", level: int, time: "Residual", power: "Residual | None", systematic: float) -> Measured:
    """Each ratio is expanded about the belief, because the exponential of a noisy log is too large on average."""
    kept = math.exp(-belief.time.mean[level])
    lost = Estimate(time.mean, time.mean**2 + time.variance, systematic).times(kept).plus(Estimate(1 - kept))
    if power is None:
        return Measured(lost, Estimate())
    miss = Estimate(power.mean, power.variance)
    if not belief.server:
        miss = miss.plus(Estimate(time.mean, time.variance, systematic))
    needed = math.exp(-belief.log_energy[level])
    saved = Estimate(-miss.value, miss.value**2 + miss.variance, miss.systematic)
    return Measured(lost, saved.times(needed).plus(Estimate(needed - 1)))


class Effects:
    def __init__(self, ladder: Ladder, server: bool) -> None:
        self._ladder = ladder
        self._follows_clock = ladder.is_clock and not server
        self._closed = Entry()
        self.unmatched: dict[int, Spent] = defaultdict(Spent)
        """What passed at each level outside any comparison, such as just after a change of phase."""
        self.measured: Measured | None = None
        """Of the cycle in progress."""

    def close(self, cycle: Cycle, belief: "Belief | None") -> None:
        if self.measured:
            self._closed += self._compared(cycle, self.measured, belief)
        else:
            self.unmatched[cycle.level] += cycle.spent
        self.measured = None

    def settle(self, belief: "Belief | None") -> None:
        """Before a belief is given up, close all that rests on it."""
        self._closed = self.entry(None, belief)
        self.unmatched.clear()

    def entry(self, cycle: Cycle | None, belief: "Belief | None") -> Entry:
        entry, unmatched = self._closed, self.unmatched.copy()
        if cycle and self.measured:
            entry += self._compared(cycle, self.measured, belief)
        elif cycle:
            unmatched[cycle.level] += cycle.spent
        return entry + self._believed(unmatched, belief) if unmatched else entry

    def _depth(self, level: int, belief: "Belief | None") -> float:
        if belief:
            return float(belief.depths[level])
        return math.log(self._ladder.values[0] / self._ladder.values[level])

    def _most_lost_s(self, level: int, spent: Spent, belief: "Belief | None") -> float:
        """Only busy time stretches, and by no more than the clock. A cap has no such bound, and nor has a queue."""
        return -spent.busy_s * math.expm1(-self._depth(level, belief)) if self._follows_clock else math.inf

    def _compared(self, cycle: Cycle, each: Measured, belief: "Belief | None") -> Entry:
        time_s, most_s = cycle.spent.time_s, self._most_lost_s(cycle.level, cycle.spent, belief)
        return Entry(each.lost.times(time_s), each.saved.times(cycle.spent.energy_j), most_s, time_s**2, time_s**4)

    def _believed(self, unmatched: dict[int, Spent], belief: "Belief | None") -> Entry:
        most_s = sum(self._most_lost_s(level, spent, belief) for level, spent in unmatched.items())
        seconds = {level: spent.time_s for level, spent in unmatched.items()}
        joules = {level: spent.energy_j for level, spent in unmatched.items()}
        if belief is None:
            # Nothing is known: the loss is anywhere up to the depth, and no saving is claimed.
            half_s = sum(time_s * self._depth(level, None) for level, time_s in seconds.items()) / 2
            half_j = sum(energy_j * self._depth(level, None) for level, energy_j in joules.items()) / 2
            return Entry(Estimate(half_s, believed=half_s / math.sqrt(3)), Estimate(believed=half_j), most_s)
        log_time, log_energy = belief.time.mean, belief.log_energy
        lost_s = sum(-time_s * math.expm1(-log_time[level]) for level, time_s in seconds.items())
        saved_j = sum(energy_j * math.expm1(-log_energy[level]) for level, energy_j in joules.items())
        lost = Estimate(lost_s, believed=math.sqrt(belief.variances(seconds)[0]))
        saved = Estimate(saved_j, believed=math.sqrt(belief.variances(joules)[1]))
        return Entry(lost, saved, most_s)
