"""Choosing among measured points under one goal."""

import copy
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.answers.curve import Fitted
from orchestrator.answers.goal import limits_of, objective_key, with_limit
from orchestrator.answers.intervals import IDENTICAL, TAIL, f_quantile, t_quantile
from orchestrator.answers.quantities import ACTIVE_TIME, IDLE, NOTABLE_IDLE_PCT, TIME
from orchestrator.answers.summary import Summary, baselines, lines
from orchestrator.answers.work import lucky_points
from orchestrator.knobs import every_knob
from orchestrator.records import UNTOUCHED, Setting
from orchestrator.spec.model import Goal

WILD_SPREAD = 0.05
WILD_TIMES_USUAL = 5
"""Repeats that vary by more than WILD_SPREAD, and this many times the usual, do not count towards the noise."""
FEWEST_TO_BE_STEADY = 3
"""Two runs agree by chance too often."""
TOLERATED_EXCESS = 0.01
RISK = 0.05
"""A point keeps a limit on slowdown if its mean does, and the risk of an excess beyond that share is under this."""
ROUNDING = 1e-12
"""Keeps a slowdown of exactly the limit within it."""


class Slowdown(NamedTuple):
    ratio: float
    """Of the time to the baseline's."""
    margin: float = 0.0
    """How much higher the true ratio may be."""

    def mean_keeps(self, limit_pct: float | None) -> bool:
        return limit_pct is None or self.ratio <= 1 + limit_pct / 100 + ROUNDING

    def keeps(self, limit_pct: float | None) -> bool:
        return Slowdown(self.ratio + max(0.0, self.margin - TOLERATED_EXCESS)).mean_keeps(limit_pct)


class Noise:
    """The run-to-run variation of one quantity, pooled over a sweep's points."""

    def __init__(self, summaries: Sequence[Summary], name: str) -> None:
        self._name = name
        spreads = [(variance, s.freedom) for s in summaries if (variance := s.scatter(name)) is not None]
        self._wild = math.inf
        if spreads:
            # One point whose repeats are wildly apart must not blur every comparison.
            usual = statistics.median_low(variance for variance, _ in spreads)
            self._wild = max(WILD_SPREAD**2, WILD_TIMES_USUAL**2 * usual)
            spreads = [(variance, freedom) for variance, freedom in spreads if variance <= self._wild]
        self._freedom = sum(freedom for _, freedom in spreads)
        self._squares = sum(variance * freedom for variance, freedom in spreads)

    def _runs_worth(self, a: Summary, b: Summary) -> float:
        """The variance of the two points' ratio is one run's over this."""
        return 1 / sum(1 / one.weight(self._name) + one.own.levelling_variance for one in (a, b))

    def margin(self, a: Summary, b: Summary) -> float:
        """By what share the true ratio of two points exceeds the measured one at most, but for RISK."""
        fitted = isinstance(a, Fitted) and self._name in a.fits
        is_wild = any((one.scatter(self._name) or 0) > self._wild for one in (a, b))
        if (fitted or is_wild) and (ratio := a.ratio_to(b, self._name)) and ratio.error:
            return t_quantile(ratio.error.freedom, RISK) * math.sqrt(ratio.error.variance)
        if not self._freedom:
            return 0.0
        return t_quantile(self._freedom, RISK) * math.sqrt(self._squares / self._freedom / self._runs_worth(a, b))

    def apart(self, a: Summary, b: Summary, comparisons: int = 1) -> bool:
        """Whether two points differ by more than their noise, allowing for having picked from many."""
        return self._apart(a, b, self._squares, self._freedom, comparisons)

    def tied(self, a: Summary, b: Summary) -> bool:
        """Whether two points cannot be told apart. Noise elsewhere does not tie two that are clearly steadier."""
        if self.apart(a, b):
            return False
        if any(summary.weight(self._name) != summary.count for summary in (a, b)):
            return True  # a mean that is read from a curve has its neighbours' noise
        spreads = [(variance, s.freedom) for s in (a, b) if (variance := s.scatter(self._name)) is not None]
        freedom = sum(freedom for _, freedom in spreads)
        squares = sum(variance * freedom for variance, freedom in spreads)
        if not FEWEST_TO_BE_STEADY - 1 <= freedom < self._freedom or squares < IDENTICAL:
            return True
        elsewhere = (self._squares - squares) / (self._freedom - freedom)
        steadier = elsewhere > f_quantile(self._freedom - freedom, freedom) * squares / freedom
        return not (steadier and self._apart(a, b, squares, freedom))

    def _apart(self, a: Summary, b: Summary, squares: float, freedom: int, comparisons: int = 1) -> bool:
        first, second = a.mean_of(self._name), b.mean_of(self._name)
        if first is None or second is None or first == second:
            return False
        size = max(abs(first), abs(second))
        gap = abs(first / size - second / size)
        if not freedom:  # with no repeats, the meter's own uncertainty is all there is to go on
            errors = [(run.uncertainty_j or 0) / run.energy_j for run in (*a.runs, *b.runs) if run.energy_j]
            return gap > math.hypot(*errors)
        error = math.sqrt(squares / freedom / self._runs_worth(a, b))
        return gap > t_quantile(freedom, TAIL / comparisons) * error


@dataclass
class ContestResult:
    winner: Summary | None
    leader: Summary | None = None
    """The point with the best mean. A tie or the baseline may win in its place."""
    outliers: list[Summary] = field(default_factory=list)
    """Points that look better than the leader, but only by luck."""


class Contest:
    """The points that compete under one goal."""

    def __init__(self, summaries: list[Summary], goal: Goal, found: Setting = UNTOUCHED) -> None:
        """`found` is what the GPU was set to before the sweep, as far as that is known."""
        self.summaries = summaries
        self.goal = goal
        self.objective = objective_key(goal)
        self.noise = Noise(summaries, self.objective)
        self._sign = -1 if goal.maximize else 1
        self._baselines = baselines(summaries)
        all_runs = [summary.own for summary in summaries]
        self._timing = {name: Noise(all_runs, name) for name in (TIME, ACTIVE_TIME)}
        self._slowdowns: dict[Summary, list[Slowdown]] = {}
        self._lucky = lucky_points(summaries, self.objective, self._sign)
        self._lucky_in_time = lucky_points(summaries, TIME)
        rules = [limit.rule for limit in limits_of(goal)]
        known = [summary for summary in summaries if summary.mean_of(self.objective) is not None]
        sound = [summary for summary in known if not summary.fails_more_than(self.baseline_of(summary))]
        self._by_cost = sorted((s for s in sound if all(rule.holds(s.mean) for rule in rules)), key=self._cost)
        self.allowed = set(self._by_cost)
        """The points at which the job fails no more than at the baseline, and that keep all limits but slowdown."""
        self.ranked = list(filter(self._quick_enough, self._by_cost))
        """Those that keep that one too, best first."""
        self._needed = self._without_idle_knobs(found)

    def baseline_of(self, summary: Summary) -> Summary | None:
        return self._baselines.get(summary.place.params_key)

    def _slowdown(self, summary: Summary, baseline: Summary | None, name: str) -> Slowdown:
        ours, theirs = summary.mean_of(name), baseline.mean_of(name) if baseline else None
        if summary is baseline:
            return Slowdown(1.0)
        if not (ours and theirs and baseline):
            return Slowdown(math.inf)
        return Slowdown(ours / theirs, ours / theirs * self._timing[name].margin(summary, baseline))

    def slowdowns(self, summary: Summary) -> list[Slowdown]:
        """Of the whole run, and of the active window too where loading would hide a slowdown of the work."""
        if summary not in self._slowdowns:
            baseline = self.baseline_of(summary)
            is_idle = baseline is not None and (baseline.mean_of(IDLE) or 0) > NOTABLE_IDLE_PCT
            names = (TIME, ACTIVE_TIME) if is_idle else (TIME,)
            self._slowdowns[summary] = [self._slowdown(summary, baseline, name) for name in names]
        return self._slowdowns[summary]

    def _quick_enough(self, summary: Summary) -> bool:
        limit_pct = self.goal.max_slowdown_pct
        return limit_pct is None or all(one.keeps(limit_pct) for one in self.slowdowns(summary))

    def breaks_a_limit(self, summary: Summary) -> bool:
        """By its means. A point that only may break one is not ranked either."""
        limit_pct = self.goal.max_slowdown_pct
        too_slow = limit_pct is not None and not all(one.mean_keeps(limit_pct) for one in self.slowdowns(summary))
        return too_slow or summary not in self.allowed

    def passed_over(self, winner: Summary) -> Summary | None:
        """The best point that beats the winner and keeps the limit over the whole run by its mean, but no further."""
        limit_pct = self.goal.max_slowdown_pct
        for summary in self._by_cost[: self._by_cost.index(winner)] if limit_pct is not None else ():
            if self.slowdowns(summary)[0].mean_keeps(limit_pct) and not self._quick_enough(summary):
                return summary
        return None

    def within(self, max_slowdown_pct: float) -> "Contest":
        """The same contest under this limit."""
        limited = copy.copy(self)
        limited.goal = with_limit(self.goal, max_slowdown_pct)
        limited.ranked = list(filter(limited._quick_enough, self._by_cost))
        return limited

    def credible(self) -> list[Summary]:
        """The ranked points that do not owe their place to luck."""
        lucky = self._lucky if self.goal.max_slowdown_pct is None else self._lucky | self._lucky_in_time
        return [summary for summary in self.ranked if summary not in lucky]

    def _cost(self, summary: Summary) -> tuple[float, bool]:
        """On equal means, the baseline comes first."""
        mean = summary.mean_of(self.objective)
        return math.inf if mean is None else self._sign * mean, not summary.baseline

    def _without_idle_knobs(self, found: Setting) -> dict[Summary, Setting]:
        """Each point's setting, less any ceiling that never bound and that the measurements show no effect of."""
        needed = {summary: summary.point.setting for summary in self.summaries}
        for knob in (knob for knob in every_knob() if knob.unbound_flag):
            found_value = found.value(knob)
            for line in lines(self.summaries, knob):
                loosest = line[max(line)]
                for value, summary in line.items():
                    if not summary.never_bound(knob):
                        continue
                    rest = needed[summary].with_value(knob, None)
                    # A ceiling raised above the one found may be what lets the job run unhindered.
                    raised = found_value is not None and value > found_value
                    had_effect = self.noise.apart(summary, loosest, len(line))
                    if not (rest.untouched or raised or had_effect):
                        needed[summary] = rest
        return needed

    def needed_setting(self, summary: Summary) -> Setting:
        return Setting() if summary.baseline else self._needed[summary]

    def _fastest_and_simplest(self, ties: list[Summary]) -> Summary:
        """Of the points as fast as the fastest, the one with fewest knobs to set, and then the best."""
        fastest = min(ties, key=lambda summary: summary.mean_of(TIME) or math.inf)
        quick = [summary for summary in ties if not self._timing[TIME].apart(summary, fastest)]
        return min(quick, key=lambda summary: (len(self.needed_setting(summary).items()), self._cost(summary)))

    def worth_setting(self, summary: Summary, confirmed: bool = False) -> bool:
        """Whether it beats its baseline by more than the noise, allowing for the number of points tried."""
        baseline = self.baseline_of(summary)
        if baseline is None or baseline is summary or baseline not in self.allowed:
            return True
        comparisons = 1 if confirmed else max(1, len(self.ranked) - 1)
        return self._cost(summary) < self._cost(baseline) and self.noise.apart(summary, baseline, comparisons)

    def choose(self, confirmed: bool) -> ContestResult:
        """`confirmed` says that these runs are fresh ones, made after the search had picked its point."""
        credible = self.credible()
        if not credible:
            return ContestResult(None, outliers=self.ranked)
        leader = credible[0]
        outliers = self.ranked[: self.ranked.index(leader)]
        if not self.worth_setting(leader, confirmed):
            return ContestResult(self.baseline_of(leader), leader, outliers)
        if leader.baseline:
            return ContestResult(leader, leader, outliers)
        ties = [s for s in credible if self.noise.tied(s, leader) and self.worth_setting(s, confirmed)]
        return ContestResult(self._fastest_and_simplest(ties), leader, outliers)
