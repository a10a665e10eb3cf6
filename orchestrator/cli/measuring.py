"""Measuring without a sweep: measure and profile."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json

if TYPE_CHECKING:
    from orchestrator.meter.command import CommandResult
    from orchestrator.meter.meter import Usage

INCLUDE_DIR = Path(__file__).parents[1] / "include"
_STDERR = 2


def _usage_text(usage: "Usage") -> str:
    if usage.energy_j is None or usage.uncertainty_j is None:
        return f"energy unknown, {usage.time_s:.3f} s"
    doubt_j = float(f"{usage.uncertainty_j:.2g}")
    text = f"{units.number_text(usage.energy_j)} ± {units.number_text(doubt_j)} J"
    text += f" in {usage.time_s:.3f} s, {usage.power_w:.1f} W ({usage.energy_source})"
    if usage.above_idle_j is not None:
        text += f"; {usage.above_idle_j:z.1f} J above idle"
    if usage.cpu_energy_j is not None:
        text += f"; {usage.cpu_energy_j:z.1f} J more in the CPU"
    return text


def _result_text(result: "CommandResult") -> str:
    lines = [f"{' + '.join(map(str, result.gpus))}: {_usage_text(result.whole)}"]
    if result.active and result.active.time_s < result.whole.time_s:
        lines.append(f"  active: {_usage_text(result.active)}")
    lines += [f"  region {name} ×{passes}: {_usage_text(usage)}" for name, passes, usage in result.regions]
    lines += [f"- {note}" for note in result.notes]
    return "\n".join(lines)


def measure(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", show_default=False)] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="N,…", help="Indices or UUIDs. The command then sees only these.")
    ] = None,
    period: Annotated[str | None, typer.Option(metavar="TIME", help="The time between polls.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the telemetry here.")] = None,
    trace_format: Annotated[str, typer.Option(metavar="FORMAT", help="csv, or watts for one bare column.")] = "csv",
    include_dir: Annotated[bool, typer.Option("--include-dir", help="Print the folder that holds sweepctl.h.")] = False,
    as_json: Json = False,
) -> None:
    """The energy of one command. It needs no root or daemon.

    \b
    sweepctl measure -- python train.py
    sweepctl measure --gpu 1 --trace power.csv -- ./solver
    """
    if include_dir:
        print(INCLUDE_DIR)
        return
    from orchestrator.meter.command import measure_and_trace
    from orchestrator.meter.trace import TraceForm

    result = measure_and_trace(
        command or [],
        gpus=gpu.split(",") if gpu else (),
        period_s=output.parsed("--period", units.seconds, period),
        trace=trace,
        trace_form=TraceForm(output.one_of("--trace-format", trace_format, [form.value for form in TraceForm])),
        stdout=_STDERR if as_json else None,  # with --json, standard output is ours alone
    )
    output.tell(as_json, result.to_json(), _result_text(result))
    if result.exit_status != 0:
        output.warn(f"the command ended with status {result.exit_status}", "error")
        raise typer.Exit(1)


def profile(
    workload: Annotated[str, typer.Argument(help="A built-in workload.")],
    params: Annotated[list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE")] = None,
    counters: Annotated[
        bool, typer.Option("--counters", help="Store Nsight Compute's counters (the default).")
    ] = False,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace of kernels and copies.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="N", help="An index or UUID. By default the first visible GPU.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Hardware counters or a timeline of a built-in workload.

    \b
    sweepctl profile cg -p iterations=2 --counters
    sweepctl profile image -p policy=async --timeline image.json
    """
    from orchestrator.importing.recorded import scalar
    from orchestrator.report import tables
    from orchestrator.sweep import profiling

    given = {name: scalar(text) for name, text in output.pairs("--param", params)}
    result = profiling.profile(workload, given, gpu, counters=counters or not timeline, timeline=timeline)
    if result.timeline:
        output.warn(f"Wrote {result.timeline.path}; open it in Perfetto or chrome://tracing.", "")
    if as_json:
        output.emit(result.to_json())
    elif result.stored:
        output.table(*tables.counters(result.stored.run))
        output.say(f"Stored as {result.stored.sweep_id}.")
