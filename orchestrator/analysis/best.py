"""From a sweep's runs to its recommendation."""

import dataclasses
from collections.abc import Sequence

from orchestrator.analysis import caveats, effects
from orchestrator.analysis.answer import Answer, Group, Recommendation, Winner
from orchestrator.analysis.contest import Contest
from orchestrator.analysis.drift import drift
from orchestrator.analysis.goal import goal_of, limits_of, objective_key
from orchestrator.analysis.quantities import ENERGY, OURS, POWER, TIME
from orchestrator.analysis.summary import Summary, change_pct, summarise
from orchestrator.errors import InputError, SweepctlError, suggest
from orchestrator.gpu.instructions import instructions_for
from orchestrator.knobs import every_knob
from orchestrator.records import Params, Point, Run, Setting, Stage, Sweep, params_key
from orchestrator.spec.builtins import WHICH
from orchestrator.spec.model import OBJECTIVES, Goal
from orchestrator.spec.rules import Rule


def _found_setting(sweep: Sweep) -> Setting:
    """The lowest value of each knob that the sweep recorded for its GPUs before it began."""
    gpus = sweep.provenance.get("gpus") or ()
    recorded = {knob.name: [gpu[knob.name] for gpu in gpus if gpu.get(knob.name) is not None] for knob in every_knob()}
    return Setting.of({name: min(values, default=None) for name, values in recorded.items()})


def _ties(everything: Contest, chosen: Summary, recommended: Point) -> list[Point]:
    close = [summary for summary in everything.ranked if not everything.noise.apart(summary, chosen)]
    points = [
        Point(everything.needed_setting(summary), summary.point.params)
        for summary in close
        if summary.point.key != chosen.point.key
    ]
    return list({point.key: point for point in points if point.key != recommended.key}.values())


def _answer(sweep: Sweep, runs: list[Run], goal: Goal) -> Answer:
    objective = objective_key(goal)
    everything = Contest(summarise(runs, objective), goal, _found_setting(sweep))
    # Confirming runs are a fair test only of the goal that the search pursued.
    fresh = summarise((run for run in runs if run.stage == Stage.CONFIRM and goal == goal_of(sweep)), objective)
    confirmed = {summary.baseline for summary in fresh} == {True, False}
    contest = Contest(fresh, goal, _found_setting(sweep)) if confirmed else everything
    choice = contest.choose(confirmed)
    chosen = choice.winner
    if chosen is None:
        return Answer(None, caveats.on_no_winner(contest) + caveats.on_choice(choice))

    baseline = contest.baseline_of(chosen)
    all_runs = next(summary for summary in everything.summaries if summary.point.key == chosen.point.key)
    point = Point(everything.needed_setting(all_runs), chosen.point.params)
    instructions = instructions_for(sweep, point.setting, chosen.runs[0].mechanism)
    winner = Winner(
        point=point,
        measured=chosen.point,
        beats_baseline=not chosen.baseline,
        confirmed=confirmed and len(chosen.runs) > 1,
        runs=len(chosen.runs),
        objective_value=chosen.mean_of(objective),
        objective_change_pct=change_pct(chosen, baseline, objective),
        effect=effects.effect(chosen, baseline),
        windows=effects.windows(sweep, chosen, baseline),
        energy_j=chosen.mean_of(ENERGY),
        time_s=chosen.mean_of(TIME),
        power_w=chosen.mean_of(POWER),
        achieved={knob.name: value for knob, value in chosen.achieved().items()},
        limits=[effects.check_limit(limit, chosen, all_runs.runs + all_runs.outliers) for limit in limits_of(goal)],
        ties=_ties(everything, chosen, point),
        apply=instructions.apply,
        undo=instructions.undo,
    )
    notes = [
        *caveats.on_range(sweep, winner, chosen, everything.summaries),
        *caveats.on_result(winner, baseline, everything.summaries, goal),
        *caveats.on_ceilings(winner, chosen, everything.summaries),
        *caveats.on_runs(chosen, baseline),
        *caveats.on_choice(choice),
        *instructions.caveats,
    ]
    return Answer(winner, notes)


def _check_names(goal: Goal, per: Sequence[str], summaries: Sequence[Summary]) -> None:
    objectives = {*OBJECTIVES, *(name for summary in summaries for run in summary.runs for name in run.metrics)}
    if goal.objective not in objectives:
        raise InputError(f"This sweep has no metric {goal.objective!r}. {suggest(goal.objective, objectives)}")
    known = {name for summary in summaries for name in summary.mean if not name.startswith(OURS)}
    if unknown := {name for rule in goal.require for name in Rule(rule).names} - known:
        raise InputError(f"This sweep has no metric {min(unknown)!r}. {suggest(min(unknown), known)}")
    params = {name for summary in summaries for name in summary.point.params}
    if unknown := set(per) - params:
        raise InputError(f"--per: this sweep has no parameter {min(unknown)!r}. {suggest(min(unknown), params)}")


def _groups(sweep: Sweep, runs: list[Run], summaries: list[Summary], goal: Goal, per: Sequence[str]) -> list[Group]:
    if per:
        names = list(per)
    elif all(run.baseline for run in runs):
        names = [WHICH]  # with no settings, the other parameters are all there is to choose
    else:
        names = list(dict.fromkeys(name for run in runs for name in run.params))

    def shared(params: Params) -> Params:
        return {name: params[name] for name in names if name in params}

    members: dict[str, list[Run]] = {params_key(shared(summary.point.params)): [] for summary in summaries}
    if len(members) == 1 and not per:
        return []
    for run in runs:
        members[params_key(shared(run.params))].append(run)
    return [Group(shared(some[0].params), _answer(sweep, some, goal)) for some in members.values()]


def recommend(sweep: Sweep, runs: list[Run], goal: Goal | None = None, per: Sequence[str] = ()) -> Recommendation:
    """The best point overall, and the best for each value of the `per` parameters."""
    usable = [run for run in runs if run.usable and run.stage != Stage.PROFILE]
    if not usable:
        raise SweepctlError(
            f"{sweep.name} ({sweep.state}) has no valid run to recommend. See `sweepctl show {sweep.id}`."
        )
    goal = goal or goal_of(sweep)
    summaries = summarise(usable)
    _check_names(goal, per, summaries)
    overall = _answer(sweep, usable, goal)
    one_workload = len({run.params.get(WHICH) for run in usable}) == 1
    if overall.winner and not one_workload:
        note = "The workloads do different work, so only the best for each means anything."
        overall = Answer(dataclasses.replace(overall.winner, ties=[]), [note])
    moved = drift(summaries)
    overall = Answer(overall.winner, overall.notes + caveats.on_sweep(sweep, runs, summaries, moved))
    return Recommendation(sweep, goal, overall, one_workload, moved, _groups(sweep, usable, summaries, goal, per))
