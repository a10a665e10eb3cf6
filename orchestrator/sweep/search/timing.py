"""Fitting a search into `search.within`."""

import math

from orchestrator.records import Point, Setting
from orchestrator.spec.plan import Plan
from orchestrator.sweep.search.history import History
from orchestrator.units import duration_text

ENDING_S = 3.0
"""Kept for what no run accounts for: starting the command line, putting the GPU back and printing the answer."""
MOST_ENDING_SHARE = 0.2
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
USE_TUNE = "`sweepctl tune -- COMMAND` finds the setting during a single run."


def ending_s(within_s: float) -> float:
    return min(ENDING_S, MOST_ENDING_SHARE * within_s)


def time_left_s(plan: Plan, history: History, share: float = 1.0) -> float:
    """Until this share of the sweep's time is gone."""
    within_s = plan.spec.search.within_s
    return math.inf if within_s is None else share * (within_s - ending_s(within_s)) - history.spent_s


def run_time_s(history: History, point: Point, plan: Plan) -> float:
    """What to allow for another run of a point: its own last run's time, or failing that its baseline's."""
    if plan.spec.search.within_s is not None:
        for like in (point, Point(Setting(), point.params)):
            if times_s := [run.wall_s for run in history.runs(like) if run.wall_s]:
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


def too_long(plan: Plan, run_s: float, spent_s: float, warmups_left: int = 0) -> str | None:
    """Why no search fits, if none does, going by the sweep's first run."""
    within_s, count = plan.spec.search.within_s, len(plan.combinations)
    runs = FEWEST_RUNS * count + warmups_left
    if within_s is None or spent_s + runs * run_s + ending_s(within_s) <= within_s:
        return None
    enough_s = spent_s + (RUNS_FOR_FULL_CONFIRMATION * count + warmups_left) * run_s + ENDING_S
    shorten = "protocol.settle and protocol.min_measure" if run_s < 2 * plan.least_run_s else "the job"
    return (
        f"The job is too long to search within {duration_text(within_s)}: one run takes {duration_text(run_s)}, and "
        f"a search needs at least {runs} more. {USE_TUNE} Or shorten {shorten}, or allow {math.ceil(enough_s / 60)}m."
    )


def nothing_in_time(within_s: float) -> str:
    return (
        f"The job is too long to search within {duration_text(within_s)}: the time ran out before a setting and the "
        f"baseline were measured. {USE_TUNE} Or shorten the job, or allow more time."
    )
