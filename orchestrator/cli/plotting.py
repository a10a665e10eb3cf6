"""Charts as image files: plot."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.goals import Maximize, MaxSlowdown, Minimize
from orchestrator.cli.output import Json, SweepName
from orchestrator.errors import InputError

IMAGE_FORMATS = ("svg", "png", "pdf")


def format_of(path: Path | None, formats: tuple[str, ...]) -> str | None:
    """The format that a file's name implies."""
    suffix = path.suffix[1:].lower() if path else None
    return suffix if suffix in formats else None


def plot(
    sweep: SweepName,
    path: Annotated[Path, typer.Option("--output", "-o", help="A folder, or a file for one chart.")] = Path("plots"),
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="svg, png or pdf.")] = "svg",
    chart: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this chart.")] = None,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write each chart as SVG, PNG or PDF.

    \b
    sweepctl plot train-clocks --format pdf -o charts
    sweepctl plot train-clocks --chart pareto -o pareto.png
    """
    from orchestrator.app.plotting import chosen_charts, files_in
    from orchestrator.results.loaded import load

    single_format = format_of(path, IMAGE_FORMATS)
    form = single_format or output.one_of("--format", form, IMAGE_FORMATS)
    if single_format and len(chart or ()) > 1:
        raise InputError("One file holds one chart. Give -o a folder.")
    results = load(sweep)
    recommendation = results.recommend(minimize=minimize, maximize=maximize, max_slowdown=max_slowdown)
    charts = chosen_charts(results, recommendation, chart or ())
    targets = {path: charts[0]} if single_format else files_in(path, charts, form)
    for target, drawn in targets.items():
        with output.replacing(target, "wb") as file:
            file.write(drawn.image(form))
    files = list(map(str, targets))
    output.tell(as_json, {"files": files}, "\n".join(files))
