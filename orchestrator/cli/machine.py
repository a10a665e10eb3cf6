"""What is on this machine: gpus, workloads, doctor and restore."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json, Simulate
from orchestrator.errors import InputError


def gpus(simulate: Simulate = None, as_json: Json = False) -> None:
    """List the GPUs, and the clocks and limits that each allows.

    \b
    sweepctl gpus
    sweepctl gpus --simulate v100
    """
    from orchestrator.gpu import probe
    from orchestrator.gpu.simulated import cards

    found = cards.survey(output.one_of("--simulate", simulate, list(cards.CARDS)))[:1] if simulate else probe.survey()
    if as_json:
        return output.emit([asdict(gpu) | {"simulated": bool(simulate)} for gpu in found])
    for gpu in found:
        output.say(f"{gpu}{' [simulated]' * bool(simulate)}\n  {gpu.uuid}, driver {gpu.driver}")
        for memory, clocks in sorted(gpu.clocks_mhz.items(), reverse=True):
            output.say(f"  memory {memory} MHz: {len(clocks)} graphics clocks, {clocks[0]} to {clocks[-1]} MHz")
        limits = (
            f"{gpu.power_limit_w:g} W, from {gpu.min_limit_w:g} to {gpu.max_limit_w:g}"
            if gpu.power_limit_w and gpu.min_limit_w and gpu.max_limit_w
            else "not adjustable"
        )
        output.say(
            f"  power limit {limits}\n  clocks are set by {'locks' if gpu.has_graphics_lock else 'application clocks'}"
        )
        if gpu.refusal:
            output.say(f"  read-only here: {gpu.refusal}")
    return None if found else output.say("The driver is loaded and reports no GPU.")


def _list_workloads(listed: list[dict[str, Any]]) -> None:
    rows = [
        [one["name"], one["summary"], " ".join(f"{key}:{param['type']}" for key, param in one["params"].items())]
        for one in listed
    ]
    output.table("", ["name", "work", "parameters"], rows)
    output.say("\nDefaults, choices and meanings: `sweepctl workloads NAME`")


def workloads(
    name: Annotated[str | None, typer.Argument(help="Show this one's parameters in full.")] = None,
    as_json: Json = False,
) -> None:
    """List the built-in workloads and their parameters.

    \b
    sweepctl workloads
    sweepctl workloads cg
    """
    from orchestrator.spec import builtins

    listed: list[dict[str, Any]] = []
    for one in [name] if name else builtins.catalogue().names():
        try:
            kind = builtins.find(one)
        except InputError as error:
            if name:
                raise
            output.warn(str(error))
            continue
        params = {key: param.describe() for key, param in kind.parameters().items()}
        listed.append(
            {
                "name": one,
                "summary": (kind.__doc__ or "").split("\n")[0],
                "params": params,
                "metrics": kind.metric_names(),
            }
        )
    if as_json:
        return output.emit(listed)
    if not name:
        return _list_workloads(listed)
    rows = [
        [key, "|".join(p.get("choices", [p["type"]])), str(p["default"]).lower(), p["help"]]
        for key, p in listed[0]["params"].items()
    ]
    output.table(listed[0]["summary"], ["parameter", "type", "default", "meaning"], rows)
    return output.say(f"\nMetrics: {', '.join(listed[0]['metrics'])}")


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
    from orchestrator.app.restoring import restore_all

    done = restore_all(output.parsed("--wait", units.seconds, wait) or 0.0, skip_busy)
    lines = [f"{report.uuid}: {report.message.removeprefix(f'{report.uuid} is ')}" for report in done.gpus]
    output.tell(as_json, done.to_json(), "\n".join(lines) or "Nothing to restore.")
    raise typer.Exit(0 if done.clean else 1)


def doctor(
    verify_control: Annotated[
        bool, typer.Option("--verify-control", help="Set, read back and restore. This CHANGES the GPU for a moment.")
    ] = False,
    gpu: Annotated[str, typer.Option(metavar="N", help="The GPU for --verify-control.")] = "0",
    as_json: Json = False,
) -> None:
    """Check driver, rights and database, and say how to mend them.

    \b
    sweepctl doctor
    """
    from orchestrator.app import doctor as checks

    findings = checks.examine() + (checks.verify_control(gpu) if verify_control else [])
    healthy = all(finding.level != "fail" for finding in findings)
    lines = [f"{f.level:4}  {f.topic}: {f.message}" + f"\n      → {f.remedy}" * bool(f.remedy) for f in findings]
    output.tell(as_json, {"ok": healthy, "checks": [finding._asdict() for finding in findings]}, "\n".join(lines))
    raise typer.Exit(0 if healthy else 1)
