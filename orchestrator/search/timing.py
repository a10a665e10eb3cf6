"""Fitting a search into `search.within`."""

import math

from orchestrator.records import Point, Setting
from orchestrator.search.history import History
from orchestrator.spec.plan import Plan
from orchestrator.units import duration_text

ENDING_S = 3.0
"""Kept for what no run accounts for: starting the command line, putting the GPU back and printing the answer."""
MARGIN = 1.05
"""A run is begun only if it would still fit, were it this many times as long as the last of its kind."""
SHORTEST_RUN_S = 1e-3
FEWEST_RUNS = 5
"""Two settings and the baseline, and then winner and baseline once more. With fewer there is no search."""
RUNS_FOR_AN_INTERVAL = 7
"""From this many on, two pairs of runs are kept for confirming, which is the least that gives an interval."""
RUNS_FOR_FULL_CONFIRMATION = 12
"""From this many on, the plan's confirmations still leave five settings to try."""
RUNS_FOR_A_SECOND_WINNER = 16
"""From this many on, a goal with limits keeps another pair, in case the first winner breaks one."""


def time_left_s(plan: Plan, history: History, share: float = 1.0) -> float:
    """Until this share of the sweep's time is gone."""
    within_s = plan.spec.search.within_s
    return math.inf if within_s is None else share * (within_s - ENDING_S) - history.spent_s


def run_time_s(history: History, point: Point, plan: Plan) -> float:
    """What to allow for another run of a point: its own last run's time, or failing that its baseline's."""
    if plan.spec.search.within_s is not None:
        for like in (point, Point(Setting(), point.params)):
            if times_s := [attempt.took_s for attempt in history.attempts(like) if attempt.took_s]:
                return MARGIN * times_s[-1]
    return SHORTEST_RUN_S


def pairs_to_keep(runs: int, plan: Plan) -> int:
    """Of so many runs, how many pairs go to confirming the winner against the baseline."""
    goal = plan.spec.goal
    has_limits = goal.max_slowdown_pct is not None or goal.max_power_w is not None or bool(goal.require)
    if runs < RUNS_FOR_AN_INTERVAL:
        return 1
    if runs < RUNS_FOR_FULL_CONFIRMATION:
        return 2
    wanted = plan.confirmations + 1 if has_limits and runs >= RUNS_FOR_A_SECOND_WINNER else plan.confirmations
    return min(wanted, runs // 4)


def too_long(plan: Plan, run_s: float, spent_s: float, warmups_left: int = 0, ended: bool = True) -> str | None:
    """Why no search fits, going by the sweep's first run. It has not `ended` if the time ran out during it."""
    within_s = plan.spec.search.within_s
    runs = FEWEST_RUNS * len(plan.combinations) + warmups_left
    needed_s = spent_s + runs * run_s + ENDING_S
    if within_s is None or needed_s <= within_s:
        return None
    took = "takes" if ended else "takes over"
    enough = math.ceil((needed_s + (RUNS_FOR_FULL_CONFIRMATION - FEWEST_RUNS) * len(plan.combinations) * run_s) / 60)
    return (
        f"The job is too long to search within {duration_text(within_s)}: one run {took} {duration_text(run_s)}, and "
        f"a search needs {runs} more at least. `sweepctl tune -- COMMAND` finds the setting during a single run. "
        f"Or shorten the job, or allow {'about' if ended else 'over'} {enough}m."
    )
