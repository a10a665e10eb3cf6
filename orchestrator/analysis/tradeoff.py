"""What each amount of slowdown buys, and where more of it stops paying."""

from orchestrator.analysis import effects
from orchestrator.analysis.answer import Step, TradeOff
from orchestrator.analysis.contest import Contest
from orchestrator.analysis.quantities import TIME
from orchestrator.analysis.summary import Summary, change_pct
from orchestrator.records import Point

LIMITS_PCT = (1.0, 2.0, 5.0, 10.0, 20.0)


def _step(contest: Contest, summary: Summary, limit_pct: float | None = None) -> Step:
    point = Point(contest.needed_setting(summary), summary.point.params)
    return Step(limit_pct, point, effects.effect(summary, contest.baseline_of(summary)))


def _knee(contest: Contest, winner: Summary) -> Summary:
    """The point that lies furthest above the straight line from the baseline to the winner."""
    baseline = contest.baseline_of(winner)

    def cost_and_gain(summary: Summary) -> tuple[float, float]:
        gain_pct = change_pct(summary, baseline, contest.objective) or 0.0
        return change_pct(summary, baseline, TIME) or 0.0, gain_pct if contest.goal.maximize else -gain_pct

    most_cost, most_gain = cost_and_gain(winner)
    if most_cost <= 0:
        return winner

    def lead(summary: Summary) -> float:
        cost, gain = cost_and_gain(summary)
        return gain - most_gain * max(0.0, cost) / most_cost

    on_the_way = [
        summary
        for summary in contest.within(most_cost).credible()
        if contest.baseline_of(summary) is baseline and summary is not baseline and contest.worth_setting(summary)
    ]
    return max([winner, *on_the_way], key=lead)


def trade_off(contest: Contest, winner: Summary) -> TradeOff | None:
    """Each step is the answer that its limit would give. None where the goal has a limit, or nothing to trade."""
    if contest.goal.max_slowdown_pct is not None or contest.objective == TIME:
        return None
    if winner.baseline or contest.baseline_of(winner) is None:
        return None
    chosen = {limit_pct: contest.within(limit_pct).choose(confirmed=False).winner for limit_pct in LIMITS_PCT}
    steps = [_step(contest, summary, limit_pct) for limit_pct, summary in chosen.items() if summary]
    return TradeOff(steps, _step(contest, _knee(contest, winner)))
