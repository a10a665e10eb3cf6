"""The tables and sentences of an answer that the terminal, the report and the page all show."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.answers import finite
from orchestrator.answers.answer import Answer, Basis, Recommendation, Windows, Winner
from orchestrator.answers.compare import Comparison, Difference
from orchestrator.answers.goal import goal_of, limits_of
from orchestrator.answers.points import comparisons
from orchestrator.answers.pooled import Pooled
from orchestrator.answers.quantities import ENERGY, POWER, TIME, unit_of_work
from orchestrator.answers.summary import Summary, change_pct, metric_names, saving_pct
from orchestrator.answers.tally import Tally
from orchestrator.records import Json, Params, Point, Run, Sweep, params_text
from orchestrator.spec.model import ENERGY_PER_TOKEN
from orchestrator.units import number_text, percent_text, some_of

TIES_SHOWN = 6
HIDDEN_METRICS = ("difference", "cpu_time_s", "energy_per_unit_j")
METRICS_SHOWN = 3
LONGEST_KERNEL_NAME = 60
ROUNDING_NOISE = 1e-9
"""A spread below this share of the mean comes from arithmetic, and is not shown."""
COUNTER_HEADINGS = {
    "time_s": "time s",
    "dram_gbytes_per_s": "DRAM GB/s",
    "l2_gbytes_per_s": "L2 GB/s",
    "ipc": "IPC",
    "fp32_flops": "FP32 FLOP",
    "fp64_flops": "FP64 FLOP",
}
Cell = float | str | None


def headlines(winner: Winner) -> list[str]:
    if not winner.beats_baseline:
        return [f"{winner.point} (leave the GPU untouched)"]
    if winner.windows is None:
        return [f"{winner.point}: {winner.effect}"]
    return [f"{winner.point}", f"whole run:     {winner.windows.whole}", f"active window: {winner.windows.active}"]


def basis(winner: Winner) -> str:
    """What the winner's figures rest on."""
    if winner.basis == Basis.CARDS:
        return f"{winner.runs} runs and the spread between {winner.cards} cards"
    if winner.basis == Basis.CURVE:
        return f"{winner.runs} runs and their neighbours on the curve"
    if winner.confirmed:
        return f"{winner.runs} fresh runs"
    return "1 run" if winner.runs == 1 else f"{winner.runs} runs"


def _ties(winner: Winner) -> str:
    texts = [str(tie.setting if tie.params == winner.point.params else tie) for tie in winner.ties]
    return f"Cannot be told apart from it: {some_of(texts, TIES_SHOWN)}."


def notes(answer: Answer) -> list[str]:
    ties = [_ties(answer.winner)] if answer.winner and answer.winner.ties else []
    bound = [answer.bottleneck.text] if answer.bottleneck else []
    return [*ties, *bound, *answer.notes]


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def _with_spread(mean: float | None, spread: float | None) -> str | None:
    if mean is None:
        return None
    if not spread or spread <= ROUNDING_NOISE * abs(mean):
        return number_text(mean)
    return f"{number_text(mean)} ±{float(f'{spread:.2g}'):,g}"


def _milliseconds(time_s: float | None) -> float | None:
    return None if time_s is None else finite.finite_or_none(1000 * time_s)


def _change_text(summary: Summary, pct: float | None) -> str | None:
    if summary.baseline or pct is None:
        return None
    return percent_text(pct, sign="+") + "%"


def _phases(summaries: Sequence[Summary]) -> list[str]:
    """The names of the times that come with a standard deviation, as those of `transfer` do."""
    return [name.removesuffix("_sd_s") for name in metric_names(summaries) if name.endswith("_sd_s")]


def _shown_metrics(sweep: Sweep, summaries: Sequence[Summary]) -> list[str]:
    """Those that the goal names, the energy of a token, and the first few others."""
    goal = goal_of(sweep)
    in_goal = {goal.objective, *(name for limit in limits_of(goal) for name in limit.rule.names)}
    hidden = {*HIDDEN_METRICS, *(phase + ending for phase in _phases(summaries) for ending in ("_s", "_sd_s"))}
    metrics = metric_names(summaries)
    first = [name for name in metrics if name not in hidden][:METRICS_SHOWN]
    return [name for name in metrics if name in {*first, *in_goal, ENERGY_PER_TOKEN}]


def _point_label(summary: Summary, varied: set[str]) -> str:
    setting = summary.point.setting
    label = f"{setting} (baseline)" if summary.baseline and not setting.untouched else str(setting)
    return f"{label} {params_text({name: value for name, value in summary.point.params.items() if name in varied})}"


def points(sweep: Sweep, summaries: list[Summary]) -> Table:
    shown = _shown_metrics(sweep, summaries)
    compared = comparisons(summaries)
    first = summaries[0].point.params if summaries else {}
    varied = {name for summary in summaries for name, value in summary.point.params.items() if first.get(name) != value}
    rows: list[list[Cell]] = []
    for summary in summaries:
        rows.append(
            [
                _point_label(summary, varied),
                summary.run_count,
                summary.mean_of(TIME),
                _with_spread(summary.mean_of(ENERGY), summary.half_width(ENERGY)),
                summary.mean_of(POWER),
                _change_text(summary, saving_pct(*compared[summary])),
                _change_text(summary, change_pct(*compared[summary], TIME)),
                *map(summary.mean_of, shown),
                " ".join(summary.flags()),
            ]
        )
    unit = unit_of_work(sweep)
    title = f"Points: means per {unit}, ± the 95% interval"
    if summaries and isinstance(summaries[0], Pooled):
        title += " across cards"
    headings = ["J/token" if name == ENERGY_PER_TOKEN else name for name in shown]
    columns = ["point", "runs", f"s/{unit}", f"J/{unit}", "power W", "saving", "slowdown", *headings, "flags"]
    return Table(title, columns, rows)


def least_energy_points(sweep: Sweep, summaries: list[Summary], count: int) -> Table:
    """The rows of `points` for the baselines and the points with least energy."""
    table = points(sweep, summaries)
    lowest = set(sorted(summaries, key=lambda summary: (not summary.baseline, summary.mean_of(ENERGY) or 0))[:count])
    title = f"{table.title}. The {len(lowest)} of {len(summaries)} with least energy; `sweepctl show` has all"
    rows = [row for row, summary in zip(table.rows, summaries, strict=True) if summary in lowest]
    return Table(title, table.columns, rows)


def phase_times(summaries: Sequence[Summary]) -> Table:
    phases = _phases(summaries)
    rows = []
    for summary in summaries:
        cells = [
            _with_spread(_milliseconds(summary.mean_of(f"{phase}_s")), _milliseconds(summary.mean_of(f"{phase}_sd_s")))
            for phase in phases
        ]
        if any(cells):
            rows.append([str(summary.point), *cells])
    return Table("Phases: mean ± standard deviation, in ms", ["point", *phases], rows)


def _statistics_rows(stats: Json) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for group, title in (("startup_s", "start-up"), ("setup_s", "set-up")):
        rows += [[title, name, None, _milliseconds(time_s)] for name, time_s in stats.get(group, {}).items()]
    counted = [("in the window", name, tally) for name, tally in stats.get("counters", {}).items() if tally["count"]]
    for rank, operation in enumerate(stats.get("operations", ()), 1):
        counted.append((f"heaviest {rank}, timed apart", operation["name"], operation))
        counted += [("", f"  {name}", tally) for name, tally in operation["parts"].items()]
    return rows + [[group, name, tally["count"], _milliseconds(tally["time_s"])] for group, name, tally in counted]


def statistics(run: Run) -> Table:
    """What a built-in workload did in one run."""
    try:
        rows = _statistics_rows(run.details.get("stats") or {})
    except (KeyError, TypeError, AttributeError):
        rows = []  # a third party's worker sent statistics of another shape
    title = f"Statistics of run {run.id}, {run.point}: {run.executions or 0:g} executions"
    return Table(title, ["", "what", "count", "time ms"], rows)


def _mean_of(entries: Sequence[Json], name: str) -> float | None:
    values = [entry[name] for entry in entries if entry.get(name) is not None]
    return finite.mean(values) if values else None


def per_gpu(summaries: Sequence[Summary]) -> Table:
    rows = []
    for summary in (summary for summary in summaries if not isinstance(summary, Pooled)):
        for entries in zip(*(run.details.get("gpus", ()) for run in summary.runs), strict=False):
            means = [_mean_of(entries, name) for name in ("energy_j", "power_w", "achieved_mhz")]
            rows.append([str(summary.point), entries[0]["uuid"], *means])
    return Table("Each GPU, per execution", ["point", "GPU", "J/execution", "power W", "achieved MHz"], rows)


def excluded(tally: Tally) -> Table:
    rows: list[list[Cell]] = [[point, count, reason] for (point, reason), count in tally.left_out.items()]
    return Table("Runs left out", ["point", "runs", "reason"], rows)


def _answer_row(label: str, answer: Answer, implied: Params) -> list[Cell]:
    """Parameters that the label implies are not repeated."""
    winner = answer.winner
    if winner is None:
        return [label, "none", None, None, None, None, None, None]
    point = Point(winner.point.setting, {k: v for k, v in winner.point.params.items() if k not in implied})
    changes = [str(winner.effect.saving), str(winner.effect.slowdown)]
    return [label, str(point), *changes, winner.energy_j, winner.time_s, winner.power_w, len(winner.ties)]


def _other_window(windows: Windows) -> str:
    return f"whole run: {windows.whole}" if windows.judged_on_active else f"active: {windows.active}"


def answers(title: str, labelled: Sequence[tuple[str, Answer, Params]], units: Sequence[str]) -> Table:
    """`units` has each row's unit of work, or one for all."""
    unit = units[0] if len(set(units)) == 1 else "unit"
    columns = ["for", "best", "energy saving", "slowdown", f"J/{unit}", f"s/{unit}", "power W", "ties"]
    rows = [_answer_row(*one) for one in labelled]
    if len(set(units)) > 1:
        columns.append("unit")
        for row, own in zip(rows, units, strict=True):
            row.append(own)
    windows = [answer.winner.windows if answer.winner else None for _, answer, _ in labelled]
    if any(windows):
        columns.append("other window")
        for row, both in zip(rows, windows, strict=True):
            row.append(_other_window(both) if both else None)
    checks = [answer.winner.limits if answer.winner else [] for _, answer, _ in labelled]
    if any(checks):
        columns.append("limits")
        for row, limits in zip(rows, checks, strict=True):
            row.append("; ".join(map(str, limits)))
    return Table(title, columns, rows)


def groups(recommendation: Recommendation) -> Table:
    labelled = [(params_text(group.params), group.answer, group.params) for group in recommendation.groups]
    return answers("The best for each", labelled, [unit_of_work(recommendation.sweep)])


def trade_off(answer: Answer) -> Table:
    steps = [*answer.trade_off.steps, answer.trade_off.knee] if answer.trade_off else []
    same_params = all(step.point.params == steps[0].point.params for step in steps)
    rows: list[list[Cell]] = [
        [
            "the knee" if step.max_slowdown_pct is None else f"{step.max_slowdown_pct:g}%",
            str(step.point.setting if same_params else step.point),
            *map(str, (step.effect.saving, step.effect.slowdown)),
        ]
        for step in steps
    ]
    return Table("What a limit on slowdown buys", ["at most", "setting", "energy saving", "slowdown"], rows)


def compared(comparison: Comparison) -> Table:
    labelled = []
    units: list[str] = []
    for entry in comparison.entries:
        one = entry.recommendation
        if one.one_workload or not one.groups:
            labelled.append((entry.label, one.overall, Params()))
        else:
            labelled += [(f"{entry.label}, {params_text(g.params)}", g.answer, g.params) for g in one.groups]
        units += [unit_of_work(one.sweep)] * (len(labelled) - len(units))
    return answers("Each sweep's best", labelled, units)


def changes(difference: Difference) -> Table:
    labelled = [*((str(point), one) for point, one in difference.points), ("mean", difference.overall)]
    rows: list[list[Cell]] = [[label, str(one.energy), str(one.time)] for label, one in labelled]
    title = f"{difference.label}, against {difference.reference} at equal settings"
    if any(one.energy.interval_pct or one.time.interval_pct for _, one in labelled):
        title += ", with 95% intervals"
    return Table(title, ["point", "change in energy", "change in time"], rows)


def counters(run: Run) -> Table:
    kernels = run.details.get("counters", {})
    rows = [[name[:LONGEST_KERNEL_NAME], *map(kernel.get, COUNTER_HEADINGS)] for name, kernel in kernels.items()]
    return Table("Hardware counters; tensor-core FLOP are not counted", ["kernel", *COUNTER_HEADINGS.values()], rows)
