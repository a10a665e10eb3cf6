"""Choosing among measured points under one goal."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.analysis.goal import keeps_limits, objective_key
from orchestrator.analysis.intervals import TAIL, relative_variance, t_quantile
from orchestrator.analysis.luck import lucky_points
from orchestrator.analysis.quantities import TIME
from orchestrator.analysis.summary import Summary, baselines, lines
from orchestrator.knobs import every_knob
from orchestrator.records import Setting, params_key
from orchestrator.spec.model import Goal

WILD_SPREAD = 0.05
WILD_TIMES_USUAL = 5
"""Repeats that vary by more than WILD_SPREAD, and this many times the usual, do not count towards the noise."""


class Noise:
    """The run-to-run variation of one quantity, pooled over a sweep's points."""

    def __init__(self, summaries: Sequence[Summary], name: str) -> None:
        self._name = name
        spreads = [(v, len(s.runs) - 1) for s in summaries if (v := relative_variance(s.values(name))) is not None]
        if spreads:
            # One point whose repeats are wildly apart must not blur every comparison.
            usual = statistics.median_low(variance for variance, _ in spreads)
            wild = max(WILD_SPREAD**2, WILD_TIMES_USUAL**2 * usual)
            spreads = [(variance, freedom) for variance, freedom in spreads if variance <= wild]
        self._freedom = sum(freedom for _, freedom in spreads)
        self._squares = sum(variance * freedom for variance, freedom in spreads)

    def apart(self, a: Summary, b: Summary, comparisons: int = 1) -> bool:
        """Whether two points differ by more than their noise, allowing for having picked from many."""
        first, second = a.mean_of(self._name), b.mean_of(self._name)
        if first is None or second is None or first == second:
            return False
        size = max(abs(first), abs(second))
        gap = abs(first / size - second / size)
        if not self._freedom:  # with no repeats, the meter's own uncertainty is all there is to go on
            errors = [(run.uncertainty_j or 0) / run.energy_j for run in (*a.runs, *b.runs) if run.energy_j]
            return gap > math.hypot(*errors)
        error = math.sqrt(self._squares / self._freedom * (1 / len(a.runs) + 1 / len(b.runs)))
        return gap > t_quantile(self._freedom, TAIL / comparisons) * error


@dataclass
class Choice:
    winner: Summary | None
    leader: Summary | None = None
    """The point with the best mean. A tie or the baseline may win in its place."""
    outliers: list[Summary] = field(default_factory=list)
    """Points that look better than the leader, but only by luck."""


class Contest:
    """The points that compete under one goal."""

    def __init__(self, summaries: list[Summary], goal: Goal, found: Setting) -> None:
        """`found` is what the GPU was set to before the sweep, as far as that is known."""
        self.summaries = summaries
        self.goal = goal
        self.objective = objective_key(goal)
        self.noise = Noise(summaries, self.objective)
        self._sign = -1 if goal.maximize else 1
        self._baselines = baselines(summaries)
        self.ranked = sorted(filter(self._allowed, summaries), key=self._cost)
        """The points that keep the goal's limits, best first."""
        self._needed = self._without_idle_knobs(found)

    def baseline_of(self, summary: Summary) -> Summary | None:
        return self._baselines.get(params_key(summary.point.params))

    def _allowed(self, summary: Summary) -> bool:
        baseline = self.baseline_of(summary)
        known = summary.mean_of(self.objective) is not None
        return known and keeps_limits(self.goal, summary.mean, baseline.mean if baseline else {})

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
                    rest = needed[summary].with_value(knob, None)
                    # A ceiling raised above the one found may be what lets the job run unhindered.
                    raised = found_value is not None and value > found_value
                    had_effect = self.noise.apart(summary, loosest, len(line))
                    if summary.never_bound(knob) and not (rest.untouched or raised or had_effect):
                        needed[summary] = rest
        return needed

    def needed_setting(self, summary: Summary) -> Setting:
        return Setting() if summary.baseline else self._needed[summary]

    def _fastest_and_simplest(self, ties: list[Summary]) -> Summary:
        """Of the points as fast as the fastest, the one with fewest knobs to set, and then the best."""
        timing = Noise(self.summaries, TIME)
        fastest = min(ties, key=lambda summary: summary.mean_of(TIME) or math.inf)
        quick = [summary for summary in ties if not timing.apart(summary, fastest)]
        return min(quick, key=lambda summary: (len(self.needed_setting(summary).items()), self._cost(summary)))

    def choose(self, confirmed: bool) -> Choice:
        """`confirmed` says that these runs are fresh ones, made after the search had picked its point."""
        lucky = lucky_points(self.summaries, self.objective, self._sign)
        if self.goal.max_slowdown_pct is not None:
            lucky |= lucky_points(self.summaries, TIME)
        credible = [summary for summary in self.ranked if summary not in lucky]
        if not credible:
            return Choice(None, outliers=self.ranked)
        leader = credible[0]
        outliers = self.ranked[: self.ranked.index(leader)]
        comparisons = 1 if confirmed else max(1, len(self.ranked) - 1)
        allowed = set(self.ranked)

        def worth_setting(summary: Summary) -> bool:
            baseline = self.baseline_of(summary)
            if baseline is None or baseline is summary or baseline not in allowed:
                return True
            return self._cost(summary) < self._cost(baseline) and self.noise.apart(summary, baseline, comparisons)

        if not worth_setting(leader):
            return Choice(self.baseline_of(leader), leader, outliers)
        if leader.baseline:
            return Choice(leader, leader, outliers)
        ties = [summary for summary in credible if not self.noise.apart(summary, leader) and worth_setting(summary)]
        return Choice(self._fastest_and_simplest(ties), leader, outliers)
