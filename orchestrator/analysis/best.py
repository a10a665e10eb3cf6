"""The recommendation, and everything that qualifies it."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from orchestrator.analysis import caveats
from orchestrator.analysis.goal import ENERGY, POWER, TIME, broken_limits, objective_key
from orchestrator.analysis.intervals import ratio_interval, relative_variance, t_quantile
from orchestrator.analysis.summary import Summary, baselines, change_pct, drift, lines, summarise
from orchestrator.errors import InputError, SweepctlError, suggest
from orchestrator.records import Params, Run, Setting, Sweep, params_key
from orchestrator.spec.builtins import WHICH
from orchestrator.spec.model import OBJECTIVES, Goal
from orchestrator.spec.rules import Rule


def _lucky(summaries: list[Summary], name: str, sign: int) -> set[Summary]:
    """Points that look better than they can be: a lone dip in a curve, or one of two repeats that disagree."""
    found = {s for s in summaries if len(s.runs) == 2 and (relative_variance(s.values(name)) or 0) > 0.1**2}
    for line in (line for knob in range(3) for line in lines(summaries, knob)):
        line = [summary for summary in line if (summary.mean.get(name) or 0) > 0]
        if len(line) < 5:
            continue
        logs = [sign * math.log(summary.mean[name]) for summary in line]
        steps = [abs(b - a) for a, b in pairwise(logs)]
        limit = max(0.05, 3 * statistics.median(steps))
        for i, summary in enumerate(line):
            depth = min(logs[j] - logs[i] for j in (i - 1, i + 1) if 0 <= j < len(line))
            at_end = i in (0, len(line) - 1)
            if len(summary.runs) < 3 and depth > (
                max(0.15, limit, 4 * steps[1 if i == 0 else -2]) if at_end else limit
            ):
                found.add(summary)
    return {summary for summary in found if not summary.baseline}


class _Contest:
    """The points that compete under one goal."""

    def __init__(self, summaries: list[Summary], goal: Goal) -> None:
        self.summaries, self.goal, self.key = summaries, goal, objective_key(goal)
        self.sign = -1 if goal.maximize else 1
        self._baselines = baselines(summaries)
        spreads = [(v, len(s.runs) - 1) for s in summaries if (v := relative_variance(s.values(self.key))) is not None]
        # One point whose repeats are wildly apart must not blur every comparison.
        wild = max(0.05**2, 25 * statistics.median_low(v for v, _ in spreads)) if spreads else 0
        spreads = [(v, weight) for v, weight in spreads if v <= wild]
        self._freedom = sum(weight for _, weight in spreads)
        self._variance = sum(v * weight for v, weight in spreads) / self._freedom if self._freedom else None

    def baseline_of(self, summary: Summary) -> Summary | None:
        return self._baselines.get(params_key(summary.point.params))

    def allowed(self, summary: Summary) -> bool:
        baseline = self.baseline_of(summary)
        known = isinstance(summary.mean.get(self.key), int | float)
        return known and not broken_limits(self.goal, summary.mean, baseline.mean if baseline else {})

    def cost(self, summary: Summary) -> tuple[float, bool]:
        return self.sign * summary.mean[self.key], not summary.baseline

    def apart(self, a: Summary, b: Summary, comparisons: int = 1) -> bool:
        """Whether two points differ by more than their noise, allowing for having picked from many."""
        size = max(abs(a.mean[self.key]), abs(b.mean[self.key])) or 1
        gap = abs(a.mean[self.key] - b.mean[self.key]) / size
        if self._variance is None:  # with no repeats, the meter's own uncertainty is all there is to go on
            errors = [(run.uncertainty_j or 0) / run.energy_j for run in (*a.runs, *b.runs) if run.energy_j]
            return gap > math.hypot(*errors)
        error = math.sqrt(self._variance * (1 / len(a.runs) + 1 / len(b.runs)))
        return gap > t_quantile(self._freedom, 0.025 / comparisons) * error


def _interval_pct(winner: Summary, baseline: Summary | None, name: str, saving: bool) -> list[float] | None:
    ratios = ratio_interval(winner.values(name), baseline.values(name)) if baseline and winner is not baseline else None
    return sorted(100 * (1 - ratio if saving else ratio - 1) for ratio in ratios) if ratios else None


def _pick(contest: _Contest, notes: list[str], confirmed: bool) -> Summary | None:
    lucky = _lucky(contest.summaries, contest.key, contest.sign)
    if contest.goal.max_slowdown_pct is not None:
        lucky |= _lucky(contest.summaries, TIME, 1)
    ranked = sorted(filter(contest.allowed, contest.summaries), key=contest.cost)
    winner = next((summary for summary in ranked if summary not in lucky), None)
    for summary in ranked[: ranked.index(winner) if winner else None][:3]:
        notes.append(f"{summary.point} looks better, but its neighbours or repeats do not bear that out: an outlier.")
    baseline = contest.baseline_of(winner) if winner else None
    if winner and baseline and winner is not baseline and contest.allowed(baseline):
        if contest.apart(winner, baseline, 1 if confirmed else max(1, len(ranked) - 1)):
            return winner
        notes.append(f"The closest is {winner.point}, which cannot be told apart from the baseline.")
        return baseline
    return winner


def _answer(sweep: Sweep, runs: list[Run], goal: Goal, as_searched: bool) -> dict[str, Any]:
    everything = _Contest(summarise(runs, objective_key(goal)), goal)
    fresh = summarise((run for run in runs if run.stage == "confirm"), everything.key) if as_searched else []
    confirmed = len({summary.baseline for summary in fresh}) == 2
    contest = _Contest(fresh, goal) if confirmed else everything
    notes: list[str] = []
    winner = _pick(contest, notes, confirmed)
    if winner is None:
        empty = dict.fromkeys(("energy_saving_pct", "slowdown_pct", "energy_saving_ci_pct", "slowdown_ci_pct"))
        notes.insert(
            0, "No measured point meets the goal's limits, not even the baseline. Loosen them, or sweep wider."
        )
        return {"found": False, "setting": Setting()._asdict(), "params": {}, **empty, "notes": notes}

    baseline = contest.baseline_of(winner)
    energy_pct = change_pct(winner, baseline, ENERGY)
    rivals = [s for s in everything.summaries if s.point.key != winner.point.key and everything.allowed(s)]
    answer = {
        "found": True,
        "setting": (Setting() if winner.baseline else winner.point.setting)._asdict(),
        "params": winner.point.params,
        "beats_baseline": not winner.baseline,
        "confirmed": confirmed and len(winner.runs) > 1,
        "runs": len(winner.runs),
        "objective_value": winner.mean[contest.key],
        "objective_change_pct": change_pct(winner, baseline, contest.key),
        "energy_saving_pct": energy_pct and -energy_pct,
        "energy_saving_ci_pct": _interval_pct(winner, baseline, ENERGY, saving=True),
        "slowdown_pct": change_pct(winner, baseline, TIME),
        "slowdown_ci_pct": _interval_pct(winner, baseline, TIME, saving=False),
        "energy_j": winner.mean[ENERGY],
        "time_s": winner.mean[TIME],
        "power_w": winner.mean[POWER],
        "ties": [
            {"setting": s.point.setting._asdict(), "params": s.point.params}
            for s in sorted(rivals, key=everything.cost)
            if not everything.apart(s, winner)
        ],
        **caveats.commands(sweep, winner),
    }
    return answer | {"notes": caveats.on_winner(answer, winner, baseline, everything.summaries, goal) + notes}


def check_goal(goal: Goal, runs: Sequence[Run]) -> None:
    metrics = {name for run in runs for name in run.metrics}
    if goal.objective not in (goals := {*OBJECTIVES, *metrics}):
        raise InputError(f"This sweep has no metric {goal.objective!r}. {suggest(goal.objective, goals)}")
    known = {name for summary in summarise(runs) for name in summary.mean if not name.startswith("@")}
    for name in {name for rule in goal.require for name in Rule(rule).names} - known:
        raise InputError(f"This sweep has no metric {name!r}. {suggest(name, known)}")


def goal_of(sweep: Sweep) -> Goal:
    return Goal.model_validate(sweep.spec.get("goal", {}))


def best(sweep: Sweep, runs: list[Run], goal: Goal | None = None, per: Sequence[str] = ()) -> dict[str, Any]:
    """The best point overall, and under `groups` the best for each value of the `per` parameters."""
    usable = [run for run in runs if run.usable and run.stage != "profile"]
    if not usable:
        raise SweepctlError(
            f"{sweep.name} ({sweep.state}) has no valid run to recommend. See `sweepctl show {sweep.id}`."
        )
    goal = goal or goal_of(sweep)
    check_goal(goal, usable)
    names = list(dict.fromkeys(name for run in usable for name in run.params))
    for name in set(per) - set(names):
        raise InputError(f"--per: this sweep has no parameter {name!r}. {suggest(name, names)}")

    if not per and all(run.baseline for run in usable):
        names = [name for name in names if name == WHICH]  # with no settings, parameters are all there is to choose

    def group_of(params: Params) -> Params:
        return {name: params[name] for name in per or names if name in params}

    summaries = summarise(usable)
    groups: dict[str, list[Run]] = {params_key(group_of(summary.point.params)): [] for summary in summaries}
    for run in usable:
        groups[params_key(group_of(run.params))].append(run)
    as_searched, moved = goal == goal_of(sweep), drift(summaries)
    answer = _answer(sweep, usable, goal, as_searched)
    answer["one_workload"] = len({run.params.get(WHICH) for run in usable}) == 1
    if answer["found"] and not answer["one_workload"]:
        answer |= {"ties": [], "notes": ["The workloads do different work, so only the best for each means anything."]}
    answer["notes"] += caveats.on_sweep(sweep, runs, moved, several=len({params_key(run.params) for run in usable}) > 1)
    each = [
        {"for": group_of(some[0].params)} | _answer(sweep, some, goal, as_searched)
        for some in groups.values()
        if len(groups) > 1 or per
    ]
    about = {"sweep": sweep.id, "name": sweep.name, "simulated": sweep.simulated, "origin": sweep.origin}
    return about | {"goal": caveats.goal_text(goal)} | answer | {"drift": moved, "groups": each}
