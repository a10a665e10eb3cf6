"""The tables that the terminal and the report both show."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from orchestrator.analysis import caveats
from orchestrator.analysis.goal import ENERGY, POWER, TIME
from orchestrator.analysis.summary import Summary, point_rows
from orchestrator.records import Run, Sweep, params_text
from orchestrator.units import number_text

HIDDEN_METRICS = ("difference", "cpu_time_s", "energy_per_unit_j")


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def _with_spread(mean: float | None, spread: float | None) -> str | None:
    return None if mean is None else number_text(mean) + (f" ±{spread:.2g}" if spread else "")


def unit_of_work(sweep: Sweep) -> str:
    workload = sweep.spec.get("workload", {})
    return workload.get("work") or workload.get("progress", {}).get("unit") or "execution"


def points(sweep: Sweep, summaries: list[Summary]) -> Table:
    metrics = list(dict.fromkeys(name for summary in summaries for run in summary.runs for name in run.metrics))
    shown = [name for name in metrics if name not in HIDDEN_METRICS and not name.endswith("_sd_s")]
    phases = [name for name in shown if name.removesuffix("_s") + "_sd_s" in metrics]
    shown = [name for name in shown if name not in phases][:3]
    varied = {
        name
        for a in summaries
        for name, value in a.point.params.items()
        if summaries[0].point.params.get(name) != value
    }
    rows = [
        [
            f"{summary.point.setting}{' (baseline)' * (summary.baseline and not summary.point.setting.untouched)} "
            + params_text({name: value for name, value in summary.point.params.items() if name in varied}),
            len(summary.runs),
            summary.mean[TIME],
            _with_spread(summary.mean[ENERGY], summary.half_width(ENERGY)),
            summary.mean[POWER],
            *(
                None if summary.baseline or row[key] is None else f"{row[key]:+z.1f}%"
                for key in ("energy_saving_pct", "slowdown_pct")
            ),
            *(summary.mean.get(name) for name in shown),
            " ".join(summary.flags()),
        ]
        for summary, row in zip(summaries, point_rows(summaries), strict=True)
    ]
    title = f"Points: means per {unit_of_work(sweep)}, ± the 95% interval"
    return Table(title, ["point", "runs", "time s", "energy J", "power W", "saving", "slowdown", *shown, "flags"], rows)


def phase_times(summaries: list[Summary]) -> Table:
    """Metrics that come with a standard deviation, as those of `transfer` do."""
    phases = list(dict.fromkeys(n.removesuffix("_sd_s") for s in summaries for n in s.mean if n.endswith("_sd_s")))
    rows = [
        [
            str(s.point),
            *(_with_spread(*(v and 1000 * v for v in (s.mean.get(f"{p}_s"), s.mean.get(f"{p}_sd_s")))) for p in phases),
        ]
        for s in summaries
        if phases and f"{phases[0]}_s" in s.mean
    ]
    return Table("Phases: mean ± standard deviation, in ms", ["point", *phases], rows)


def statistics(run: Run) -> Table:
    """What a built-in workload did in one run."""
    stats, rows = run.details.get("stats") or {}, list[list[Any]]()
    try:
        for group, title in (("startup_s", "start-up"), ("setup_s", "set-up")):
            rows += [[title, name, None, 1000 * time_s] for name, time_s in stats.get(group, {}).items()]
        counted = [
            ("in the window", name, tally) for name, tally in stats.get("counters", {}).items() if tally["count"]
        ]
        for rank, operation in enumerate(stats.get("operations", ()), 1):
            counted.append((f"heaviest {rank}, timed apart", operation["name"], operation))
            counted += [("", f"  {name}", tally) for name, tally in operation["parts"].items()]
        rows += [
            [group, name, tally["count"], tally["time_s"] and 1000 * tally["time_s"]] for group, name, tally in counted
        ]
    except (KeyError, TypeError, AttributeError):
        rows = []  # a third party's worker sent statistics of another shape
    title = f"Statistics of run {run.id}, {run.point}: {run.executions or 0:g} executions"
    return Table(title, ["", "what", "count", "time ms"], rows)


def per_gpu(summaries: list[Summary]) -> Table:
    rows = []
    for summary in summaries:
        for entries in zip(*(run.details.get("gpus", ()) for run in summary.runs), strict=False):
            means = [
                sum(entry[name] or 0 for entry in entries) / len(entries) or None
                for name in ("energy_j", "power_w", "achieved_mhz")
            ]
            rows.append([str(summary.point), entries[0]["uuid"], *means])
    return Table("Each GPU, per execution", ["point", "GPU", "energy J", "power W", "achieved MHz"], rows)


def excluded(runs: Sequence[Run], summaries: list[Summary]) -> Table:
    counts = Counter((str(run.point), run.error or " ".join(run.flags)) for run in runs if not run.usable)
    counts.update((str(s.point), "outlier: far from the point's other repeats") for s in summaries for _ in s.outliers)
    return Table(
        "Runs left out", ["point", "runs", "reason"], [[point, n, reason] for (point, reason), n in counts.items()]
    )


def answers(title: str, labelled: Sequence[tuple[str, dict[str, Any]]]) -> Table:
    rows = [
        [label, caveats.setting_text(answer) if answer["found"] else "none"]
        + [caveats.percent_text(answer, name) for name in ("energy_saving", "slowdown")]
        + [answer.get(name) for name in ("energy_j", "time_s", "power_w")]
        + [len(answer["ties"]) if answer["found"] else None]
        for label, answer in labelled
    ]
    return Table(title, ["for", "best", "energy saving", "slowdown", "energy J", "time s", "power W", "ties"], rows)


def groups(answer: dict[str, Any]) -> Table:
    """The best for each value of the parameters, without repeating those in the setting."""
    labelled = [
        (
            params_text(group["for"]),
            group | {"params": {k: v for k, v in group["params"].items() if k not in group["for"]}},
        )
        for group in answer["groups"]
    ]
    return answers("The best for each", labelled)


def counters(run: Run) -> Table:
    keys = {"time_s": "time s", "dram_gbytes_per_s": "DRAM GB/s", "l2_gbytes_per_s": "L2 GB/s", "ipc": "IPC"}
    keys |= {"fp32_flops": "FP32 FLOP", "fp64_flops": "FP64 FLOP"}
    rows = [[name[:60], *map(kernel.get, keys)] for name, kernel in run.details.get("counters", {}).items()]
    return Table("Hardware counters; tensor-core FLOP are not counted", ["kernel", *keys.values()], rows)
