"""Everything that qualifies an answer, in words."""

from collections import Counter
from collections.abc import Sequence

from orchestrator.answers import effects, work
from orchestrator.answers.answer import Basis, Doubt, Windows, Winner
from orchestrator.answers.contest import Contest, ContestResult
from orchestrator.answers.drift import Drift
from orchestrator.answers.goal import limits_of
from orchestrator.answers.quantities import ACTIVE_TIME, TIME
from orchestrator.answers.summary import Summary, baselines, change_pct
from orchestrator.answers.tally import Tally
from orchestrator.flags import SUSPECT, Flag
from orchestrator.knobs import Knob, every_knob
from orchestrator.records import Origin, State, Sweep
from orchestrator.spec.model import Goal
from orchestrator.units import cell_text, some_of

OUTLIERS_NAMED = 3

ORIGINS: dict[str, str] = {
    Origin.SIMULATED: "These figures are simulated. They say nothing about a real GPU.",
    Origin.REPLAYED: "These figures are simulated: replayed from a table, not measured here.",
    Origin.IMPORTED: "These figures were imported, with the top setting as the baseline unless the data had one.",
}
FLAG_CAVEATS = {
    Flag.SHARED_GPU: (
        "Another process shared the GPU in {runs}. Its energy is counted as the job's, and it may have slowed the job."
    ),
    Flag.PROCESSES_UNKNOWN: (
        "The GPU's process list could not be read in {runs}, so someone else's work may be counted as the job's."
    ),
    Flag.SAMPLING_GAP: "The driver stopped answering for a while in {runs}, so the energy of that gap is less certain.",
    Flag.GRAPHICS_CLIENT: (
        "A graphics client, such as a desktop, used the GPU in {runs}. What it drew is counted as the job's."
    ),
    Flag.OTHER_GPU_LOADED: (
        "The job also loaded a GPU outside the sweep in {runs}. That card was neither set nor measured, so the saving "
        "covers part of the job. List every card that it uses in `gpus`, with `together = true`."
    ),
}
COUNTER_CAVEATS = {
    "dram": "memory traffic, which followed the true pace within 2% on an H100",
    "cycles": "busy cycles, which take waiting for memory as work and can overstate a slowdown, by up to 18%",
}


def _how_to_count(sweep: Sweep, counted: bool) -> str:
    if sweep.origin == Origin.IMPORTED:
        return "Import it with --column rate=NAME or work=NAME, or split it --by a column. --same-work overrules this."
    if counted:
        return "Give each run the same input and seed, and check what workload.work or rate counts."
    return (
        "Count the work with workload.work or workload.rate, or give each run the same input and seed. The tokens that "
        "`ollama run --verbose` and llama.cpp print are counted by themselves."
    )


def on_unequal_work(sweep: Sweep, summaries: Sequence[Summary]) -> str | None:
    """Why no winner can be named, if the runs did not all do the same work. A built-in workload always does."""
    if sweep.spec.get("workload", {}).get("builtin") or sweep.simulated:
        return None
    if faster := work.faster_when_slowed(summaries):
        gain_pct = -(change_pct(faster, baselines(summaries)[faster.place.params_key], TIME) or 0)
        sign = f"{faster.point} took {gain_pct:.0f}% less time than the baseline, which a lower setting cannot cause"
    elif spread := work.uneven_repeats(sweep, summaries):
        sign = f"Repeats of one setting vary by {100 * spread:.0f}% in time"
    elif work.has_fixed_length(sweep, summaries):
        sign = "The runs last as long at every setting, as when each is stopped after a fixed time"
    else:
        return None
    remedy = _how_to_count(sweep, work.is_counted(summaries[0]))
    return Doubt(f"{sign}. So the work may differ from run to run, and no winner is named. {remedy}")


def on_passed_over(contest: Contest, winner: Summary) -> list[str]:
    if (better := contest.passed_over(winner)) is None or (baseline := contest.baseline_of(better)) is None:
        return []
    limit_pct = contest.goal.max_slowdown_pct
    if contest.breaks_a_limit(better):
        slowdown = effects.change(better, baseline, ACTIVE_TIME)
        return [f"{better.point} keeps the limit over the whole run, but in the active window it slows by {slowdown}."]
    return [
        f"{better.point} measured better, but the noise leaves it open whether it keeps the {limit_pct:g}% limit. "
        "More repeats would tell."
    ]


def on_no_winner(contest: Contest) -> list[str]:
    if open_point := next((one for one in contest.summaries if not contest.breaks_a_limit(one)), None):
        return [f"No point is sure to meet the goal's limits. {open_point.point} may, which more repeats would tell."]
    notes = ["No measured point meets the goal's limits, not even the baseline. Loosen them, or sweep wider."]
    for limit in limits_of(contest.goal):
        if any(limit.rule.holds(summary.mean) for summary in contest.summaries):
            continue
        ranges = []
        for name in sorted(limit.rule.names):
            if means := [mean for summary in contest.summaries if (mean := summary.mean_of(name)) is not None]:
                ranges.append(f" The mean {name} runs from {cell_text(min(means))} to {cell_text(max(means))}.")
        notes.append(f"No point keeps the limit {limit.text}.{''.join(ranges)}")
    return notes


def on_choice(choice: ContestResult) -> list[str]:
    notes = [
        f"{summary.point} looks better, but its neighbours or repeats do not bear that out: an outlier."
        for summary in choice.outliers[:OUTLIERS_NAMED]
    ]
    winner, leader = choice.winner, choice.leader
    if winner is None or leader is None or winner is leader:
        return notes
    if winner.baseline and winner.point.params == leader.point.params:
        return [*notes, f"The closest is {leader.point}, which cannot be told apart from the baseline."]
    return [*notes, f"{leader.point} measured better, but only within the noise, so the faster or simpler one wins."]


def _spans_the_card(sweep: Sweep, knob: Knob) -> bool:
    axis = sweep.spec.get("sweep", {}).get(knob.name, ())
    return any(isinstance(item, dict) and (item["from"], item["to"]) == ("min", "max") for item in axis)


def on_range(sweep: Sweep, winner: Winner, chosen: Summary, summaries: Sequence[Summary]) -> list[str]:
    notes: list[str] = []
    for knob, value in winner.point.setting.items():
        tried = {other for summary in summaries if (other := summary.point.setting.value(knob)) is not None}
        # Where a card offers only two values, either is an edge.
        if len(tried) == 1 or (len(tried) == 2 and _spans_the_card(sweep, knob)):
            continue
        if value == min(tried):
            notes.append(f"The optimum is at the edge of the range: {value:g} is the lowest {knob.name} measured.")
        elif value == max(tried) and not chosen.never_bound(knob):
            notes.append(f"The optimum is at the edge of the range: {value:g} is the highest {knob.name} measured.")
    return notes


def _on_idle(winner: Winner, windows: Windows, goal: Goal) -> list[str]:
    idle = (
        f"The GPU is idle for {windows.idle_pct:.0f}% of a run, as when a job loads, so the whole run and its active "
        "window give different results."
    )
    if windows.judged_on_active:
        return [f"{idle} The choice rests on the active window."]
    notes = [
        f"{idle} A limit on slowdown holds on both, and the choice rests on the whole run; to choose on the work "
        'alone, set workload.window = "active".'
    ]
    slowdown = windows.active.slowdown
    limit_pct = goal.max_slowdown_pct
    if (
        winner.beats_baseline
        and slowdown.interval_pct
        and limit_pct is not None
        and slowdown.interval_pct[1] > limit_pct
    ):
        notes.append(Doubt(f"In the active window the slowdown's interval reaches past the {limit_pct:g}% limit."))
    return notes


def on_result(winner: Winner, baseline: Summary | None, summaries: Sequence[Summary], goal: Goal) -> list[str]:
    notes: list[str] = []
    saving_pct = winner.effect.saving.interval_pct
    if all(summary.baseline for summary in summaries):
        notes.append("No clock or power limit has a valid run, so there is only the baseline.")
    elif not winner.beats_baseline:
        notes.append("Nothing beats the baseline under this goal: leave the GPU as it is.")
    elif baseline is None:
        notes.append(Doubt("There is no valid baseline run, so saving and slowdown are unknown."))
    elif saving_pct is None and winner.basis == Basis.CARDS:
        notes.append(Doubt("There is no interval: it takes two or more cards whose results differ."))
    elif saving_pct is None:
        notes.append(
            Doubt("Too few repeats for an interval: it takes two or more distinct runs of winner and baseline.")
        )
    elif goal.objective == "energy" and saving_pct[0] < 0 < saving_pct[1]:
        more = "cards" if winner.basis == Basis.CARDS else "repeats"
        notes.append(Doubt(f"The saving's interval includes zero. More {more} would narrow it."))
    if winner.beats_baseline and not winner.confirmed and winner.ties:
        notes.append("The winner was picked and judged on the same runs, which flatters its saving a little.")
    slowdown_pct = winner.effect.slowdown.interval_pct
    if slowdown_pct and goal.max_slowdown_pct is not None and slowdown_pct[1] > goal.max_slowdown_pct:
        notes.append(Doubt(f"The slowdown's interval reaches past the {goal.max_slowdown_pct:g}% limit."))
    notes += [(Doubt if check.breaches else str)(f"Limit {check.limit}: {check}.") for check in winner.limits]
    if winner.windows:
        notes += _on_idle(winner, winner.windows, goal)
    return notes


def on_ceilings(winner: Winner, chosen: Summary, summaries: Sequence[Summary]) -> list[str]:
    notes: list[str] = []
    for knob in (knob for knob in every_knob() if knob.unbound_flag):
        capped = [summary for summary in summaries if summary.point.setting.value(knob) is not None]
        if capped and all(summary.never_bound(knob) for summary in capped):
            notes.append("The cap never bound: the job draws less than every limit tried. Try lower caps, or clocks.")
        value = chosen.point.setting.value(knob)
        if chosen.baseline or value is None or not chosen.never_bound(knob):
            continue
        if winner.point.setting.value(knob) is None:
            notes.append(
                f"It was measured under a {knob.label} of {knob.text(value)} that never bound, so none is set."
            )
        else:
            notes.append(f"The winner's cap never bound for long: the job mostly draws less than {knob.text(value)}.")
    return notes


def _shortfalls(summary: Summary) -> list[str]:
    if Flag.CLOCK_BELOW_REQUEST not in summary.flags():
        return []
    achieved = summary.achieved()
    return [
        f"{knob.text(asked)} ran at {achieved[knob]:.0f} {knob.unit}"
        for knob, asked in summary.point.setting.items()
        if knob in achieved and round(achieved[knob]) < asked
    ]


def on_runs(chosen: Summary, baseline: Summary | None) -> list[str]:
    notes: list[str] = []
    compared = {chosen, baseline or chosen}
    if shortfalls := _shortfalls(chosen):
        notes.append(f"The winner's results are for the clock that it achieved: {'; '.join(shortfalls)}.")
    if doubts := {flag for summary in compared for flag in summary.flags() if flag in SUSPECT}:
        notes.append(Doubt(f"Some runs behind this answer are suspect: {', '.join(sorted(doubts))}."))
    if outliers := sum(summary.outlier_count for summary in compared):
        notes.append(f"Outliers left out of the winner's and the baseline's means, but not the intervals: {outliers}.")
    return notes


def _on_failures(tally: Tally, summaries: Sequence[Summary]) -> list[str]:
    if not tally.failures:
        return []
    finished: Counter[str] = Counter()
    for summary in summaries:
        finished[summary.point.key] += summary.run_count + summary.outlier_count
    counts = [
        f"{failed} of {failed + finished[key]} attempts at {tally.spoilt[key]}"
        for key, failed in sorted(tally.failures.items(), key=lambda item: (-item[1], item[0]))
    ]
    return [Doubt(f"The job failed in {some_of(counts)}. Where it fails more than at the baseline, nothing can win.")]


def on_tally(tally: Tally, summaries: Sequence[Summary]) -> list[str]:
    notes = _on_failures(tally, summaries)
    notes += [
        Doubt(caveat.format(runs=f"{tally.flags[flag]} of {tally.usable} runs ({flag})"))
        for flag, caveat in FLAG_CAVEATS.items()
        if tally.flags[flag]
    ]
    if tally.sharers:
        notes.append(Doubt(f"The GPU was shared with {some_of(list(tally.sharers))}."))
    if tally.flags[Flag.CLOCK_BELOW_REQUEST]:
        shortfalls = list(dict.fromkeys(text for summary in reversed(summaries) for text in _shortfalls(summary)))
        if shortfalls:
            notes.append(f"The card ran below the clock asked for ({Flag.CLOCK_BELOW_REQUEST}): {some_of(shortfalls)}.")
    notes += [
        Doubt(f"The job reports no progress, so time and energy per unit are estimated from the card's {text}.")
        for signal, text in COUNTER_CAVEATS.items()
        if signal in tally.signals
    ]
    if tally.invalid:
        reasons = ", ".join(sorted(tally.invalid_flags))
        notes.append(Doubt(f"Invalid runs left out: {tally.invalid}" + (f" ({reasons})." if reasons else ".")))
    return notes


def on_origin(sweep: Sweep) -> list[str]:
    return [ORIGINS[sweep.origin]] if sweep.origin in ORIGINS else []


def on_sweep(sweep: Sweep, drift: Drift | None) -> list[str]:
    notes: list[str] = []
    if sweep.state != State.DONE:
        notes.append(Doubt(f"The sweep is {sweep.state}, so this rests on part of it."))
    if sweep.provenance.get("baseline_moved"):
        notes.append(
            Doubt("The card was found at another setting part of the way through, so its runs may not compare.")
        )
    if drift and drift.significant:
        notes.append(Doubt(f"The baseline's energy drifted by {drift.energy_pct:+.1f}% during the sweep."))
    return notes


def on_different_work(names: Sequence[str], certain: bool) -> str:
    listed = " and ".join(names)
    if certain:
        return f"The amount of work changes with {listed}, so there is a best for each and none overall."
    return (
        f"The amount of work may change with {listed}, so there is a best for each and none overall. To let them "
        "compete, count the work with workload.work or rate, or give --same-work."
    )
