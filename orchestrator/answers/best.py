"""From a sweep's runs to its recommendation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.answers import caveats, effects, usage, work
from orchestrator.answers.answer import (
    Answer,
    Doubt,
    Group,
    Recommendation,
    TradeOff,
    TradeOffStep,
    Winner,
    doubts_among,
)
from orchestrator.answers.bound import Bottleneck, bottleneck
from orchestrator.answers.contest import Contest
from orchestrator.answers.drift import drift
from orchestrator.answers.goal import goal_of, limits_of, objective_key
from orchestrator.answers.points import evidence_of, is_confirmed, points_of
from orchestrator.answers.pooled import Pooled
from orchestrator.answers.quantities import ENERGY, OURS, POWER, TIME, counted_by_rate
from orchestrator.answers.sittings import shifts
from orchestrator.answers.summary import Summary, change_pct, metric_names
from orchestrator.answers.tally import Tally
from orchestrator.answers.usage import instructions_for
from orchestrator.errors import InputError, SweepctlError, suggest
from orchestrator.knobs import every_knob
from orchestrator.meter.activity import activity_from_json
from orchestrator.records import Point, Run, Setting, Sweep, params_text
from orchestrator.spec.model import OBJECTIVES, Goal
from orchestrator.spec.rules import Rule
from orchestrator.units import some_of

LIMITS_PCT = (1.0, 2.0, 5.0, 10.0, 20.0)
MOST_GROUP_DOUBTS = 8


def _step(contest: Contest, summary: Summary, limit_pct: float | None = None) -> TradeOffStep:
    point = Point(contest.needed_setting(summary), summary.point.params)
    return TradeOffStep(limit_pct, point, effects.effect(summary, contest.baseline_of(summary)))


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


@dataclass(frozen=True)
class Question:
    goal: Goal
    per: Sequence[str] = ()
    """One answer for each value of these parameters. The others compete, unless they are known to change the work."""
    same_work: bool = False
    """The user's word that work which is not counted is the same for all parameters."""
    with_trade_off: bool = True


def _found_setting(sweep: Sweep) -> Setting:
    """The lowest value of each knob that the sweep recorded for its GPUs before it began."""
    gpus = sweep.provenance.get("gpus") or ()
    recorded = {knob.name: [gpu[knob.name] for gpu in gpus if gpu.get(knob.name) is not None] for knob in every_knob()}
    return Setting.of({name: min(values, default=None) for name, values in recorded.items()})


def _ties(everything: Contest, chosen: Summary, recommended: Point) -> list[Point]:
    close = [summary for summary in everything.ranked if everything.noise.tied(summary, chosen)]
    points = [
        Point(everything.needed_setting(summary), summary.point.params)
        for summary in close
        if summary.point.key != chosen.point.key
    ]
    return list({point.key: point for point in points if point.key != recommended.key}.values())


def _bottleneck(baseline: Summary | None) -> Bottleneck | None:
    stored = [run.details["activity"] for run in baseline.runs if run.details.get("activity")] if baseline else []
    return bottleneck(activity_from_json(stored[-1])) if stored else None


def _deciding(sweep: Sweep, everything: Contest) -> Contest:
    """The contest of the points that a search confirmed, if it searched for this goal and one of them held up."""
    fresh = list(filter(is_confirmed, everything.summaries))
    held_up = any(is_confirmed(summary) and not summary.baseline for summary in everything.ranked)
    if not held_up or everything.goal != goal_of(sweep):
        return everything
    return Contest(fresh, everything.goal, _found_setting(sweep))


def answer_among(sweep: Sweep, summaries: list[Summary], question: Question) -> Answer:
    """The one judgement behind every command: the best of these points, and what qualifies it."""
    if not question.same_work and (why := caveats.on_unequal_work(sweep, summaries)):
        return Answer(None, [why])
    goal = question.goal
    everything = Contest(evidence_of(summaries), goal, _found_setting(sweep))
    contest = _deciding(sweep, everything)
    choice = contest.choose(confirmed=contest is not everything)
    chosen = choice.winner
    if chosen is None:
        return Answer(None, caveats.on_no_winner(contest) + caveats.on_choice(choice))

    baseline = contest.baseline_of(chosen)
    point = Point(everything.needed_setting(chosen), chosen.point.params)
    instructions = instructions_for(sweep, point.setting, chosen.runs[0].mechanism)
    winner = Winner(
        point=point,
        measured=chosen.point,
        beats_baseline=not chosen.baseline,
        confirmed=contest is not everything and chosen.count > 1,
        runs=chosen.run_count,
        cards=chosen.count if isinstance(chosen, Pooled) else 1,
        basis=effects.basis_of(chosen),
        objective_value=chosen.own.mean_of(contest.objective),
        objective_change_pct=change_pct(chosen, baseline, contest.objective),
        effect=effects.effect(chosen, baseline),
        windows=effects.windows(sweep, chosen, baseline),
        energy_j=chosen.own.mean_of(ENERGY),
        time_s=chosen.own.mean_of(TIME),
        power_w=chosen.own.mean_of(POWER),
        baseline_power_w=baseline.own.mean_of(POWER) if baseline else None,
        achieved={knob.name: value for knob, value in chosen.achieved().items()},
        limits=effects.check_limits(limits_of(goal), chosen),
        ties=_ties(everything, chosen, point),
        apply=instructions.apply,
        undo=instructions.undo,
    )
    notes = [
        *caveats.on_range(sweep, winner, chosen, summaries),
        *caveats.on_result(winner, baseline, summaries, goal),
        *caveats.on_ceilings(winner, chosen, summaries),
        *caveats.on_runs(chosen, baseline),
        *caveats.on_choice(choice),
        *caveats.on_passed_over(contest, chosen),
        *instructions.caveats,
    ]
    steps = trade_off(everything, chosen) if question.with_trade_off else None
    return Answer(winner, notes, steps, _bottleneck(baseline))


def check_names(question: Question, summaries: Sequence[Summary]) -> None:
    goal = question.goal
    if goal.objective not in OBJECTIVES and goal.objective not in (metrics := metric_names(summaries)):
        choices = {*OBJECTIVES, *metrics}
        raise InputError(f"This sweep has no metric {goal.objective!r}. {suggest(goal.objective, choices)}")
    if goal.require:
        known = {name for summary in summaries for run in summary.each for name in run if not name.startswith(OURS)}
        if unknown := {name for rule in goal.require for name in Rule(rule).names} - known:
            raise InputError(f"This sweep has no metric {min(unknown)!r}. {suggest(min(unknown), known)}")
    if goal.max_slowdown_pct is not None and not any(summary.mean_of(TIME) for summary in summaries):
        raise InputError(
            "This sweep has no times, so no limit on slowdown can be judged. Import it with --column time_s=NAME or "
            "rate=NAME, or leave the limit out."
        )
    params = {name for summary in summaries for name in summary.point.params}
    if unknown := set(question.per) - params:
        raise InputError(f"--per: this sweep has no parameter {min(unknown)!r}. {suggest(min(unknown), params)}")


def _doubts_of(groups: Sequence[Group]) -> list[str]:
    """Each one once, with the groups that it is about unless it is about all."""
    about: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        for doubt in doubts_among(group.answer.notes):
            about[doubt].append(params_text(group.params))
    texts = [text if len(some) == len(groups) else f"For {some_of(some)}: {text}" for text, some in about.items()]
    if len(texts) > MOST_GROUP_DOUBTS:
        texts[MOST_GROUP_DOUBTS:] = ["Other groups have warnings too, which `sweepctl best --json` gives."]
    return list(map(Doubt, texts))


def answer_points(sweep: Sweep, summaries: list[Summary], question: Question) -> Recommendation:
    """The best point overall if they all do the same work, and the best of each group. It says nothing of the runs."""
    known_to_change = work.changing_work(summaries, trusted=True)
    changing = work.changing_work(summaries, trusted=question.same_work)
    if question.per:
        names = list(dict.fromkeys([*question.per, *known_to_change]))
    elif all(summary.baseline for summary in summaries):
        names = changing  # with no settings, the other parameters are all there is to choose
    else:
        names = list({name: None for summary in summaries for name in summary.point.params})
    parts = work.split(summaries, names)
    groups = []
    if len(parts) > 1 or question.per:
        groups = [Group(params, answer_among(sweep, some, question)) for params, some in parts]
    if changing:
        overall = Answer(None, [caveats.on_different_work(changing, certain=changing == known_to_change)])
    else:
        overall = answer_among(sweep, summaries, question)
        if overall.winner and overall.winner.beats_baseline and work.varied_params(summaries):
            overall.notes.append("Each saving is against the baseline with the same parameters.")
    if changing or question.per:
        overall.notes.extend(note for note in _doubts_of(groups) if note not in overall.notes)
    return Recommendation(sweep, question.goal, overall, not changing, None, groups)


def concluded(recommendation: Recommendation, question: Question, reference: str, notes: list[str]) -> Recommendation:
    """With its `exec` line and these further notes. `reference` is how a command names the sweep or study."""
    overall, line = recommendation.overall, None
    if overall.winner and question.same_work:
        line = usage.exec_line(overall.winner.point.setting)
    elif overall.winner:
        line = usage.exec_best_line(overall.winner.point.setting, recommendation.sweep, reference, question.goal)
    return replace(recommendation, overall=replace(overall, notes=overall.notes + notes), exec_line=line)


def notes_on_runs(sweep: Sweep, runs: Sequence[Run], summaries: list[Summary], tally: Tally) -> list[str]:
    """What qualifies every answer from this sweep, whatever the goal."""
    notes = [*caveats.on_tally(tally, summaries), *caveats.on_origin(sweep), *caveats.on_sweep(sweep, drift(summaries))]
    return notes + [Doubt(shift) for shift in shifts(runs) if shift.significant]


def answer_sweep(
    sweep: Sweep, runs: Sequence[Run], summaries: list[Summary], tally: Tally, question: Question
) -> Recommendation:
    recommendation = replace(answer_points(sweep, summaries, question), drift=drift(summaries))
    return concluded(recommendation, question, sweep.id, notes_on_runs(sweep, runs, summaries, tally))


class NothingValidError(SweepctlError):
    def __init__(self, sweep: Sweep) -> None:
        super().__init__(f"{sweep.name} ({sweep.state}) has no valid run to recommend. See `sweepctl show {sweep.id}`.")


def recommend(
    sweep: Sweep,
    runs: Sequence[Run],
    goal: Goal | None = None,
    per: Sequence[str] = (),
    same_work: bool = False,
    summaries: list[Summary] | None = None,
) -> Recommendation:
    """A caller that has the `points_of` these runs for this goal's objective passes them as `summaries`."""
    question = Question(goal or goal_of(sweep), per, same_work)
    summaries = summaries or points_of(runs, objective_key(question.goal), by_rate=counted_by_rate(sweep))
    if not summaries:
        raise NothingValidError(sweep)
    check_names(question, summaries)
    return answer_sweep(sweep, runs, summaries, Tally.of(runs, summaries), question)
