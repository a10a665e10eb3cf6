"""What is on this machine: gpus, workloads, doctor and restore."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json, Simulate
from orchestrator.errors import InputError
from orchestrator.gpu import probe
from orchestrator.gpu.backend import backend_for
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT


@dataclass
class WorkloadListing:
    name: str
    summary: str
    params: dict[str, dict[str, Any]]
    metrics: list[str]


def list_gpus(simulate: str | None = None) -> probe.Survey:
    """Of a model's cards, which are all alike, only the first."""
    if simulate is None:
        return probe.full_survey()
    return probe.Survey(backend_for(simulate).survey(wanted=[0]))


def workload_names() -> list[str]:
    from orchestrator.spec import builtins

    return list(builtins.catalogue().names())


def describe_workload(name: str) -> WorkloadListing:
    from orchestrator.spec import builtins

    workload = builtins.find(name)
    params = {key: param.describe() for key, param in workload.parameters().items()}
    return WorkloadListing(name, (workload.__doc__ or "").partition("\n")[0], params, list(workload.metric_names()))


def _gpu_lines(gpu: GpuInfo) -> list[str]:
    lines = [f"{gpu.uuid}, driver {gpu.driver}"]
    for memory, clocks in sorted(gpu.clocks_mhz.items(), reverse=True):
        lines.append(f"memory {memory} MHz: {len(clocks)} graphics clocks, {clocks[0]} to {clocks[-1]} MHz")
    if not gpu.clocks_mhz and gpu.graphics_clocks():
        lines.append(f"it lists no clocks; up to {gpu.max_graphics_mhz} MHz can be asked for")
    if gpu.reachable_mhz is not None:
        lines.append(f"under load it has reached {gpu.reachable_mhz} MHz at most")
    if (limits := POWER_LIMIT.allowed(gpu, {})) is None:
        lines.append("power limit not adjustable")
    else:
        lines.append(f"power limit {gpu.power_limit_w:g} W, from {limits.low:g} to {limits.high:g}")
    if GRAPHICS_CLOCK.control_on(gpu) is None or not gpu.graphics_clocks():
        lines.append("clocks cannot be set")
    else:
        lines.append(f"clocks are set by {'locks' if gpu.has_graphics_lock else 'application clocks'}")
    if gpu.temporarily_changed:
        lines.append("a sweep has changed it for now; these are the values that it returns to")
    if gpu.refusal is not None:
        lines.append(f"read-only here: {gpu.refusal}")
    return lines


def gpus(simulate: Simulate = None, as_json: Json = False) -> None:
    """List the GPUs, and the clocks and limits that each allows.

    \b
    sweepctl gpus
    sweepctl gpus --simulate v100
    """

    survey = list_gpus(simulate)
    for problem in survey.problems.values():
        output.warn(problem)
    if as_json:
        output.emit([asdict(gpu) | {"simulated": simulate is not None} for gpu in survey.gpus])
        return
    for gpu in survey.gpus:
        title = str(gpu) if simulate is None else f"{gpu} [simulated]"
        output.say("\n  ".join([title, *_gpu_lines(gpu)]))
    if not survey.gpus and not survey.problems:
        output.say("The driver is loaded and reports no GPU.")


def _print_workloads(listed: list["WorkloadListing"]) -> None:
    rows = [
        [one.name, one.summary, " ".join(f"{key}:{param['type']}" for key, param in one.params.items())]
        for one in listed
    ]
    output.table("", ["name", "work", "parameters"], rows)
    output.say("\nDefaults, choices and meanings: `sweepctl workloads NAME`")


def _print_workload(workload: "WorkloadListing") -> None:
    rows = [
        [key, "|".join(param.get("choices", [param["type"]])), str(param["default"]).lower(), param["help"]]
        for key, param in workload.params.items()
    ]
    output.table(workload.summary, ["parameter", "type", "default", "meaning"], rows)
    output.say(f"\nMetrics: {', '.join(workload.metrics)}")


def workloads(
    name: Annotated[str | None, typer.Argument(help="Show this one's parameters in full.")] = None,
    as_json: Json = False,
) -> None:
    """List the built-in workloads and their parameters.

    \b
    sweepctl workloads
    sweepctl workloads cg
    """

    listed = []
    if name is not None:
        listed.append(describe_workload(name))
    else:
        for one in workload_names():
            try:
                listed.append(describe_workload(one))
            except InputError as error:  # one broken package does not hide the rest
                output.warn(str(error))
    if as_json:
        output.emit([asdict(one) for one in listed])
    elif name is None:
        _print_workloads(listed)
    else:
        _print_workload(listed[0])


def restore(
    wait: Annotated[
        str, typer.Option(metavar="TIME", help="How long a running sweep gets to let go of its GPU.")
    ] = "2s",
    skip_busy: Annotated[
        bool, typer.Option("--skip-busy", help="A GPU in a running sweep's care is no failure.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Undo what the journals record. It is harmless to repeat.

    \b
    sweepctl restore --wait 10s
    """
    from orchestrator.gpu.restoring import restore_all

    done = restore_all(output.parsed("--wait", units.seconds, wait) or 0.0, skip_busy)
    lines = [f"{report.uuid}: {report.message.removeprefix(f'{report.uuid} is ')}" for report in done.gpus]
    output.tell(as_json, done.to_json(), "\n".join(lines) or "Nothing to restore.")
    raise typer.Exit(0 if done.clean else 1)


def doctor(
    verify_control: Annotated[
        bool, typer.Option("--verify-control", help="Set, watch under load, restore. CHANGES the GPU for some seconds.")
    ] = False,
    gpu: Annotated[
        str | None, typer.Option(metavar="N", help="The GPU for --verify-control; by default the first visible.")
    ] = None,
    as_json: Json = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where --verify-control writes its conformance record.")
    ] = None,
) -> None:
    """Check driver, rights and database, and say how to mend them.

    \b
    sweepctl doctor
    """
    from orchestrator.doctor.checks import examine

    if record is not None and not verify_control:
        raise InputError("--record needs --verify-control, whose results it holds.")
    checkup = examine(verify_control, gpu, record)
    lines = []
    for finding in checkup.findings:
        lines.append(f"{finding.level:4}  {finding.topic}: {finding.message}")
        if finding.remedy:
            lines.append(f"      → {finding.remedy}")
    output.tell(as_json, checkup.to_json(), "\n".join(lines))
    raise typer.Exit(0 if checkup.ok else 1)
