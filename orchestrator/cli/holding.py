"""Settings that a site keeps: hold and release, and one for each Slurm job."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.launch import Gpus
from orchestrator.cli.output import Json
from orchestrator.errors import InputError
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT

if TYPE_CHECKING:
    from orchestrator.holds.records import Holdings

Best = Annotated[str | None, typer.Option(metavar="SWEEP", help="The setting that this sweep recommends.")]
Clock = Annotated[str | None, typer.Option(metavar="MHZ", help="The graphics clock.")]
Memory = Annotated[str | None, typer.Option(metavar="MHZ", help="The memory clock.")]
Cap = Annotated[str | None, typer.Option(metavar="WATTS", help="The power limit, or a share of it like 70%.")]
For = Annotated[str | None, typer.Option("--for", metavar="TIME", help="Release it after this long, like 8h.")]


def _wanted(gpus: str | None) -> list[int | str] | None:
    return None if gpus is None else [word.strip() for word in gpus.split(",")]


def _tell(found: "Holdings", as_json: bool, if_none: str) -> None:
    for warning in found.warnings:
        output.warn(warning)
    output.tell(as_json, found.to_json(), "\n".join(f"{status}." for status in found.holds) or if_none)


def show_holds() -> None:
    """The lines with which `status` ends. A daemon that is too busy to say is no reason for it to fail."""
    from orchestrator.errors import SweepctlError
    from orchestrator.holds import holding

    try:
        found = holding.current()
    except SweepctlError as error:
        return output.warn(f"The holds cannot be listed. {error}")
    if found.holds or found.warnings:
        output.say()
        _tell(found, as_json=False, if_none="")
    return None


def hold(
    best: Best = None, clock: Clock = None, memory: Memory = None, cap: Cap = None, duration: For = None,
    gpus: Gpus = None, minimize: output.Minimize = None, maximize: output.Maximize = None,
    max_slowdown: output.MaxSlowdown = None, max_power: output.MaxPower = None, require: output.Require = None,
    total: Annotated[
        str | None, typer.Option(metavar="WATTS", help="Caps that add up to this, like 4kW. Busy GPUs get more.")
    ] = None,
    window: Annotated[
        list[str] | None, typer.Option(metavar="HOURS", help="Only in these hours, like 'weekdays 17:00-19:00'.")
    ] = None,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Keep GPUs at a setting, across restarts and reboots. Alone, it lists the holds.

    \b
    sudo sweepctl hold --cap 400
    sudo sweepctl hold --best train-clocks --max-slowdown 3% --gpus 0,1 --for 8h
    sudo sweepctl hold --total 4kW --window 17:00-19:00
    sweepctl hold
    """
    from orchestrator.answers.goal_changes import GoalChanges
    from orchestrator.holds import holding
    from orchestrator.holds.records import HoldState, HoldTerms

    written = {GRAPHICS_CLOCK.name: clock, MEMORY_CLOCK.name: memory, POWER_LIMIT.name: cap}
    goal = GoalChanges(minimize, maximize, max_slowdown, max_power, require or None)
    has_setting = any(value is not None for value in (best, *written.values())) or bool(goal.given())
    if not has_setting and not window and all(value is None for value in (duration, gpus, total)):
        return _tell(holding.current(), as_json, "No GPU is held.")
    terms = HoldTerms(
        output.parsed("--for", units.seconds, duration), window or (), output.parsed("--total", units.watts, total)
    )
    if total is None:
        requests = holding.requests_for(written, best, goal, _wanted(gpus), output.warn)
    elif has_setting:
        raise InputError("--total sets the caps by itself. Make any other hold with a command of its own.")
    else:
        requests = holding.requests_for_total(_wanted(gpus))
    placed = holding.place(requests, terms)
    _tell(placed, as_json, "No hold was made.")
    raise typer.Exit(1 if any(status.state == HoldState.UNSET for status in placed.holds) else 0)


def release(
    gpus: Gpus = None,
    window: Annotated[list[str] | None, typer.Option(metavar="HOURS", help="Only the holds for these hours.")] = None,
    total: Annotated[bool, typer.Option("--total", help="Only the holds that were made with --total.")] = False,
    as_json: Json = False,
) -> None:
    """End the holds on these GPUs, or on all, and put back what was there before.

    \b
    sudo sweepctl release
    sudo sweepctl release --gpus 0,1
    sudo sweepctl release --window 17:00-19:00
    """
    from orchestrator.holds import holding
    from orchestrator.holds.records import HoldState

    released = holding.release(_wanted(gpus), window or (), total)
    _tell(released, as_json, "There is no such hold." if gpus or window or total else "No GPU is held.")
    raise typer.Exit(0 if all(status.state == HoldState.RELEASED for status in released.holds) else 1)


def slurm(stage: Annotated[str, typer.Argument(help="prolog or epilog.")]) -> None:
    """For Slurm's scripts: give a job the setting that its comment asks for, and take it back.

    \b
    sweepctl slurm prolog
    sweepctl slurm epilog
    """
    from orchestrator.slurm import hooks

    stages = {"prolog": hooks.prolog, "epilog": hooks.epilog}
    stages[output.one_of("slurm", stage, list(stages))]()
