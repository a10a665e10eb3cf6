"""Measuring without a sweep: measure and profile."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.launch import pairs
from orchestrator.cli.output import Json
from orchestrator.errors import InputError


def _line(figures: dict[str, Any]) -> str:
    if figures["energy_j"] is None:
        return f"energy unknown, {figures['time_s']:.3f} s"
    doubt_j = float(f"{figures['uncertainty_j']:.2g}")
    text = f"{units.number_text(figures['energy_j'])} ± {units.number_text(doubt_j)} J"
    text += f" in {figures['time_s']:.3f} s, {figures['power_w']:.1f} W ({figures['energy_source']})"
    for key, label in (("above_idle_j", "above idle"), ("cpu_energy_j", "more in the CPU")):
        text += f"; {figures[key]:z.1f} J {label}" if figures.get(key) is not None else ""
    return text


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
        return print(Path(__file__).parents[1] / "include")
    if not command:
        raise InputError("Give a command: sweepctl measure -- python train.py")
    form, period_s = (
        output.one_of("--trace-format", trace_format, ("csv", "watts")),
        output.parsed("--period", units.seconds, period),
    )
    if trace and (trace.is_dir() or not os.access(trace if trace.exists() else trace.parent, os.W_OK)):
        raise InputError(f"--trace: cannot write {trace}. Choose another path.")
    from orchestrator.gpu.nvidia.nvml import open_gpus
    from orchestrator.meter.command import measure_command
    from orchestrator.meter.default_gpu import open_default_gpu
    from orchestrator.meter.tracefile import write_trace

    if gpu:
        gpus, doubt = open_gpus(gpu.split(",")), None
    else:
        default, doubt = open_default_gpu()
        gpus = [default]
    env = {"CUDA_VISIBLE_DEVICES": ",".join(one.info.uuid for one in gpus)} if gpu else {}
    # With --json, standard output is ours alone.
    result, samples = measure_command(command, gpus, period_s and max(0.001, period_s), env, 2 if as_json else None)
    result["notes"] += [f"{doubt}; choose with --gpu"] if doubt else []
    if trace:
        write_trace(trace, samples, form)
    lines = [f"{' + '.join(str(one.info) for one in gpus)}: {_line(result)}"]
    lines += [f"  region {region['name']} ×{region['count']}: {_line(region)}" for region in result["regions"]]
    output.tell(as_json, result, "\n".join(lines + [f"- {note}" for note in result["notes"]]))
    if result["exit_status"]:
        output.warn(f"the command ended with status {result['exit_status']}", "error")
    raise typer.Exit(int(bool(result["exit_status"])))


def profile(
    workload: Annotated[str, typer.Argument(help="A built-in workload.")],
    params: Annotated[list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE")] = None,
    counters: Annotated[
        bool, typer.Option("--counters", help="Store Nsight Compute's counters (the default).")
    ] = False,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace of kernels and copies.")
    ] = None,
    gpu: Annotated[str, typer.Option(metavar="N")] = "0",
    as_json: Json = False,
) -> None:
    """Hardware counters or a timeline of a built-in workload.

    \b
    sweepctl profile cg -p iterations=2 --counters
    sweepctl profile image -p policy=async --timeline image.json
    """
    from orchestrator.analysis import tables
    from orchestrator.gpu import probe
    from orchestrator.gpu.device import select
    from orchestrator.gpu.journal import Journal
    from orchestrator.importing.table import scalar
    from orchestrator.records import Run
    from orchestrator.results.derived import store_profile
    from orchestrator.spec.builtins import builtin_combinations
    from orchestrator.sweep import profiling

    info = select(probe.survey(), gpu)
    given = {name: scalar(text) for name, text in pairs("--param", params)}
    (chosen,) = builtin_combinations([workload], [given], info)
    Journal(info.uuid).lock()  # until we exit: a pass beside a sweep would spoil the sweep
    result: dict[str, Any] = {"workload": workload, "params": chosen}
    if timeline:
        profiling.write_timeline(workload, chosen, info.uuid, timeline.absolute())
        result |= {"timeline": str(timeline), "events": len(json.loads(timeline.read_text())["traceEvents"])}
        output.warn(f"Wrote {timeline}; open it in Perfetto or chrome://tracing.", "")
    if counters or not timeline:
        result |= profiling.read_counters(workload, chosen, info.uuid)
        metrics = {f"ncu_{name}": value for name, value in result["total"].items()}
        run = Run(
            baseline=True, params=chosen, metrics=metrics, stage="profile", details={"counters": result["kernels"]}
        )
        about = {"gpu_uuid": info.uuid, "gpu_name": info.name, "driver": info.driver}
        result["sweep"] = store_profile(f"{workload}-counters", run, **about).id
        if not as_json:
            output.table(*tables.counters(run))
            output.say(f"Stored as {result['sweep']}.")
    if as_json:
        output.emit(result)
