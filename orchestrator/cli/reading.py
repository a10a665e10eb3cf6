"""Reading results: best, show, export, report, plot and compare."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import output
from orchestrator.cli.output import Json, SweepName
from orchestrator.errors import InputError, SweepctlError, suggest

if TYPE_CHECKING:
    from orchestrator.results.loaded import Results

Minimize = Annotated[str | None, typer.Option(metavar="WHAT", help="energy, edp, ed2p, time, power or a metric.")]
Maximize = Annotated[str | None, typer.Option(metavar="METRIC", help="A metric to maximise instead.")]
Slowdown = Annotated[str | None, typer.Option(metavar="5%", help="The most slowdown allowed, or none.")]
Ceiling = Annotated[str | None, typer.Option(metavar="WATTS", help="The most mean power allowed, or none.")]
Require = Annotated[list[str] | None, typer.Option(metavar="RULE", help="A limit such as 'p99_ms < 200'.")]
Per = Annotated[list[str] | None, typer.Option(metavar="PARAM", help="One answer for each value of this parameter.")]
GOAL_FLAGS = ("minimize", "maximize", "max_slowdown", "max_power", "require", "per")


def _open(sweep: str) -> "Results":
    from orchestrator.results.loaded import load

    return load(sweep)


def _answer(results: "Results", flags: dict[str, Any]) -> dict[str, Any]:
    goal = {name: flags.get(name) for name in GOAL_FLAGS}
    return results.best(**goal)


def _answer_if_any(results: "Results", flags: dict[str, Any]) -> dict[str, Any] | None:
    return _answer(results, flags) if results.summaries else None


def print_points(results: "Results", most: int | None = None) -> None:
    from orchestrator.analysis import tables
    from orchestrator.analysis.goal import ENERGY

    sweep, summaries = results.sweep, results.summaries
    output.say(
        f"{sweep.title} ({sweep.id}): {sweep.state}, {sweep.runs_done} runs" + f". {sweep.reason}" * bool(sweep.reason)
    )
    title, columns, rows = tables.points(sweep, summaries)
    if most and len(rows) > most:
        lowest = set(sorted(summaries, key=lambda s: (not s.baseline, s.mean[ENERGY] or 0))[: most // 2])
        title += f". The {len(lowest)} of {len(rows)} with least energy; `sweepctl show` has all"
        rows = [row for row, summary in zip(rows, summaries, strict=True) if summary in lowest]
    for table in ((title, columns, rows), tables.phase_times(summaries), tables.excluded(results.attempts, summaries)):
        output.table(*table)


def _print_winner(answer: dict[str, Any]) -> None:
    from orchestrator.analysis import caveats

    output.say(f"  {caveats.headline(answer)}")
    if answer["energy_saving_ci_pct"]:
        output.say(f"  Brackets are 95% intervals, from {answer['runs']} {'fresh ' * answer['confirmed']}runs.")
    for what in ("apply", "undo"):
        for line in answer.get(what, ()):
            output.say(f"  {what + ':':6} {line}", fold=False)


def print_answer(results: "Results", answer: dict[str, Any]) -> None:
    from orchestrator.analysis import caveats, tables

    output.table(*tables.groups(answer))
    output.say(f"\nBest for {answer['goal']}{' [simulated]' * results.sweep.simulated}:")
    if answer["one_workload"]:
        _print_winner(answer)
    for note in [*caveats.ties_text(answer), *answer["notes"]]:
        output.say(f"- {note}")


def best(
    sweep: SweepName, minimize: Minimize = None, maximize: Maximize = None, max_slowdown: Slowdown = None,
    max_power: Ceiling = None, require: Require = None, per: Per = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Say which setting to use, and what it saves and costs.

    \b
    sweepctl best train-clocks
    sweepctl best train-clocks --minimize edp --max-slowdown 10% --per batch
    """
    results = _open(sweep)
    answer = _answer(results, locals())
    output.emit(answer) if as_json else print_answer(results, answer)
    raise typer.Exit(0 if answer["found"] else 1)


def show(
    sweep: SweepName,
    run: Annotated[int | None, typer.Option(metavar="ID", help="Show this run's figures and statistics.")] = None,
    as_json: Json = False,
) -> None:
    """Show a sweep's points and statistics as tables.

    \b
    sweepctl show train-clocks
    sweepctl show train-clocks --run 12
    """
    from orchestrator.analysis import tables

    results = _open(sweep)
    if run is not None:
        if not (chosen := [one for one in results.attempts if one.id == run]):
            raise InputError(f"--run: this sweep has no run {run}. `sweepctl export --all` lists each run_id.")
        if as_json:
            return output.emit(vars(chosen[0]) | {"simulated": results.sweep.simulated})
        row = next(row for row in results.run_rows(failed_too=True) if row["run_id"] == run)
        output.table(
            results.sweep.title, ["what", "value"], [pair for pair in row.items() if pair[1] not in (None, "")]
        )
        return output.table(*tables.statistics(chosen[0]))
    if results.sweep.origin == "profiled":
        return (
            output.emit(vars(results.attempts[0])) if as_json else output.table(*tables.counters(results.attempts[0]))
        )
    answer, detailed = _answer_if_any(results, {}), [s.runs[-1] for s in results.summaries if s.baseline]
    if as_json:
        stats = [
            {"run_id": one.id, "params": one.params, **one.details["stats"]}
            for one in detailed
            if "stats" in one.details
        ]
        whole = vars(results.sweep) | {"simulated": results.sweep.simulated}
        return output.emit(whole | {"points": results.points, "best": answer, "statistics": stats})
    print_points(results)
    for table in (tables.per_gpu(results.summaries), *map(tables.statistics, detailed[:3])):
        output.table(*table)
    if len(detailed) > 3 and "stats" in detailed[0].details:
        output.say("Any other run's statistics: --run ID")
    return print_answer(results, answer) if answer else None


def export(
    sweep: SweepName,
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="csv, json, markdown or parquet.")
    ] = None,
    what: Annotated[str, typer.Option(help="runs, points or samples.")] = "runs",
    everything: Annotated[bool, typer.Option("--all", help="Add the attempts that failed.")] = False,
    path: Annotated[Path | None, typer.Option("--output", "-o", help="A file in place of standard output.")] = None,
    as_json: Json = False,
) -> None:
    """Write runs, points or samples as data.

    \b
    sweepctl export train-clocks --format csv > runs.csv
    sweepctl export train-clocks --what samples -o samples.parquet
    """
    import contextlib

    from orchestrator.analysis import export as writers
    from orchestrator.meter.tracefile import COLUMNS

    forms = ("csv", "json", "markdown", "md", "parquet")
    implied = path.suffix[1:].lower() if path and path.suffix[1:].lower() in forms else "csv"
    form = "json" if as_json and not path else output.one_of("--format", form or implied, forms)
    what, results, types = output.one_of("--what", what, ("runs", "points", "samples")), _open(sweep), {}
    rows: Any
    if what == "samples":
        columns, rows = ["run_id", "simulated", *COLUMNS], results.sample_rows()
        types = dict.fromkeys(columns, "int64") | {"simulated": "bool", "t_s": "float64", "power_w": "float64"}
    elif what == "points":
        rows = results.points
        columns = list(dict.fromkeys(name for row in rows for name in row)) or ["sweep"]
    else:
        columns, rows = writers.run_columns(results.sweep, results.attempts), results.run_rows(everything)
    binary = form == "parquet"
    if binary and not path and sys.stdout.isatty():
        raise InputError("Parquet is binary. Name a file with -o.")
    stdout: Any = sys.stdout.buffer if binary else sys.stdout
    with output.replacing(path, "wb" if binary else "w") if path else contextlib.nullcontext(stdout) as file:
        writers.write_parquet(file, columns, rows, types) if binary else writers.write_text(file, form, columns, rows)
    if path and as_json:
        output.emit({"path": str(path)})


def report(
    sweep: SweepName,
    path: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: Slowdown = None, max_power: Ceiling = None,
    require: Require = None, per: Per = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write the answer and its charts as one offline HTML file.

    \b
    sweepctl report train-clocks -o report.html
    sweepctl report train-clocks --minimize edp --per batch
    """
    results = _open(sweep)
    answer = _answer_if_any(results, locals())
    from orchestrator.report import figures, html

    page = html.report(results, answer, figures.Figures(results, answer).all())
    with output.replacing(path) as file:
        file.write(page)
    output.tell(as_json, {"path": str(path), "best": answer}, f"Wrote {path}")


def plot(
    sweep: SweepName,
    path: Annotated[Path, typer.Option("--output", "-o", help="A folder, or a file for one chart.")] = Path("plots"),
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="svg, png or pdf.")] = "svg",
    chart: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this chart.")] = None,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: Slowdown = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write each chart as SVG, PNG or PDF.

    \b
    sweepctl plot train-clocks --format pdf -o figures
    sweepctl plot train-clocks --chart pareto -o pareto.png
    """
    results = _open(sweep)
    answer = _answer(results, locals())
    from orchestrator.report import figures, html

    forms, single = ("svg", "png", "pdf"), path.suffix.lower() in (".svg", ".png", ".pdf")
    form = output.one_of("--format", path.suffix[1:] if single else form, forms)
    drawn = {figure.name: figure for figure in figures.Figures(results, answer).all()}
    for name in set(chart or ()) - set(drawn):
        raise InputError(f"--chart: this sweep has no chart {name!r}. {suggest(name, drawn)}")
    if not drawn:
        raise SweepctlError("This sweep has one point and no samples, so there is nothing to draw.")
    if single and len(chart or ()) > 1:
        raise InputError("One file holds one chart. Give -o a folder.")
    targets = {
        name: path if single else path / f"{name}.{form}" for name in (chart or list(drawn)[: 1 if single else None])
    }
    if not single:
        path.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        with output.replacing(target, "wb") as file:
            file.write(html.image(drawn[name], form))
    files = list(map(str, targets.values()))
    output.tell(as_json, {"files": files}, "\n".join(files))


def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP SWEEP...")],
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Also write charts to this HTML file.")] = None,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: Slowdown = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Set sweeps side by side.

    \b
    sweepctl compare p100-clocks v100-clocks -o comparison.html
    """
    flags = locals()
    from orchestrator.analysis import compare as comparing
    from orchestrator.analysis import tables

    if len(sweeps) < 2:
        raise InputError("Name at least two sweeps to compare.")
    opened = list(map(_open, sweeps))
    answers = [_answer(results, flags) for results in opened]
    compared = comparing.compare([results.sweep for results in opened], answers)
    if path:
        from orchestrator.report import figures, html

        drawn = [
            (row["label"], figures.Figures(r, a)) for row, r, a in zip(compared["sweeps"], opened, answers, strict=True)
        ]
        with output.replacing(path) as file:
            file.write(html.comparison(compared, figures.comparison(drawn)))
    if as_json:
        return output.emit(compared)
    output.table(*tables.answers("", [(row["label"], row) for row in compared["sweeps"]]))
    return output.say("\n".join(f"- {note}" for note in compared["notes"]))
