"""Charts as image files: plot."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import endings, output
from orchestrator.cli.answers import Per, SameWork
from orchestrator.cli.output import Json, Maximize, MaxPower, MaxSlowdown, Minimize, Require
from orchestrator.errors import InputError

Sweeps = Annotated[list[str], typer.Argument(metavar="SWEEP...", help="Ids, or names for your newest studies.")]
Where = Annotated[
    list[str] | None, typer.Option(metavar="NAME=A,B", help="Only the points with these values of a parameter or knob.")
]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="TEXT", help="What to call each sweep, in order.")]


def plot(
    sweeps: Sweeps,
    target: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="A folder, or a file for one chart.")
    ] = "plots",
    form: Annotated[str | None, typer.Option("--format", metavar="FORMAT", help="svg, png or pdf.")] = None,
    chart: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this chart. In one file, several are panels.")
    ] = None,
    where: Where = None,
    normalise: Annotated[bool, typer.Option("--normalise", "--normalize", help="In percent of the baseline.")] = False,
    panels: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A panel for each value of this; or sweep, or none.")
    ] = None,
    across: Annotated[int | None, typer.Option(metavar="N", min=1, help="Panels in a row.")] = None,
    run: Annotated[list[int] | None, typer.Option(metavar="ID", help="This run's trace; several are overlaid.")] = None,
    size: Annotated[str | None, typer.Option(metavar="3.3x2.4in", help="The whole figure; also cm, mm, pt.")] = None,
    font: Annotated[str | None, typer.Option(metavar="NAME", help="serif, sans or an installed font.")] = None,
    font_size: Annotated[
        int | None, typer.Option(metavar="PT", min=4, max=48, help="In points; 11, or with --size 8.")
    ] = None,
    labels: Labels = None,
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="In place of the chart's own.")] = None,
    x_label: Annotated[str | None, typer.Option(metavar="TEXT", help="For the horizontal axis.")] = None,
    y_label: Annotated[str | None, typer.Option(metavar="TEXT", help="For the vertical axis.")] = None,
    no_title: Annotated[bool, typer.Option("--no-title", help="Leave out the title.")] = False,
    no_notes: Annotated[bool, typer.Option("--no-notes", help="Print the notes here, for your caption.")] = False,
    minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    max_power: MaxPower = None, require: Require = None, per: Per = None, same_work: SameWork = False,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Write the charts of one sweep or several as SVG, PNG or PDF.

    \b
    sweepctl plot train-clocks --format pdf -o charts
    sweepctl plot train-clocks --chart pareto -o pareto.png
    sweepctl plot train-clocks --chart time-vs-graphics_mhz --chart power-vs-graphics_mhz -o both.pdf
    sweepctl plot p100 v100 --normalise --panels n --size 7x3in --no-title -o caps.pdf
    sweepctl plot train-clocks --run 12 --run 40 -o traces.pdf
    """
    from orchestrator.report import plotting
    from orchestrator.report.charts import Style, together
    from orchestrator.report.subject import View, subjects_of, warnings_of
    from orchestrator.results.loaded import load

    path = Path(target)
    one_file = endings.implied_by(path) is not None and not target.endswith("/") and not path.is_dir()
    if one_file and endings.implied_by(path) not in endings.IMAGES:
        raise InputError(f"-o {path}: a chart's file ends in .svg, .png or .pdf. For a folder, end the name with /.")
    form = endings.format_for(path if one_file else None, endings.IMAGES, form)
    style = Style(
        size_pt=plotting.size_pt(size) if size else None, font=plotting.font_families(font), font_pt=font_size,
        columns=across, title="" if no_title else title, notes=not no_notes, x_label=x_label, y_label=y_label,
    )  # fmt: skip
    view = View(normalise=normalise, panels=panels or (), run_ids=run or (), style=style)
    opened = list(map(load, sweeps))
    goal = {"minimize": minimize, "maximize": maximize, "max_slowdown": max_slowdown, "max_power": max_power}
    answers = [results.recommend(per, same_work, require=require, **goal) for results in opened]
    subjects = subjects_of(opened, answers, output.pairs("--where", where), labels or (), bool(per))
    catalogue = plotting.catalogue_of(subjects, view)
    charts = plotting.chosen_charts(catalogue, chart or (), 1 if one_file else None)
    targets = (
        {path: together(charts) if charts[1:] else charts[0]} if one_file else plotting.files_in(path, charts, form)
    )
    for file_path, drawn in targets.items():
        with output.replacing(file_path, "wb") as file:
            file.write(drawn.image(form))
        if no_notes and not as_json:
            output.warn(f"For the caption of {file_path}: {'. '.join(drawn.notes)}", "")
    notes = {str(file_path): drawn.notes for file_path, drawn in targets.items()}
    for warning in () if as_json else warnings_of(subjects):
        output.warn(warning)
    output.tell(as_json, {"files": list(notes), "notes": notes, "warnings": warnings_of(subjects)}, "\n".join(notes))
