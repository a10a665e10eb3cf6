"""Putting an answer to work: exec."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import endings, output
from orchestrator.cli.holding import Best, Cap, Clock, For, Memory
from orchestrator.errors import InputError
from orchestrator.job.programs import printable_name

if TYPE_CHECKING:
    from orchestrator.applying.executing import JobFigures

JobGpus = Annotated[
    str | None,
    typer.Option("--gpu", "--gpus", metavar="N,…", help="Indices or UUIDs; the job then sees only these."),
]
Wait = Annotated[bool, typer.Option("--wait", help="Queue for a busy GPU before the job starts.")]
Summary = Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the figures here as JSON.")]
Attach = Annotated[
    list[str] | None, typer.Option(metavar="NAME|PID", help="Another user's GPU process that is this job's.")
]


def tell_beside_job(text: str) -> None:
    """The job's streams are its own, and may have been closed."""
    with contextlib.suppress(OSError, ValueError):
        output.warn(text, "sweepctl")


def _outcome_text(outcome: "JobFigures") -> str:
    took = f"{outcome.time_s:.2f} s" if outcome.time_s < 60 else units.duration_text(outcome.time_s)
    if outcome.energy_j is not None:
        text = f"{units.energy_text(outcome.energy_j)} in {took}, {outcome.power_w:.0f} W"
        if outcome.rough:
            text = f"roughly {text}"
    elif outcome.energy_at_least_j is not None:
        text = f"at least {units.energy_text(outcome.energy_at_least_j)} in {took}"
    else:
        text = f"energy unknown, {took}"
    text += ", with nothing set" if outcome.setting.untouched else f", at {outcome.setting}"
    if outcome.ended_early is not None:
        text += f" for only {units.duration_text(outcome.held_s)} of that"
    if outcome.saved_j is not None:
        text += f". Estimated saving: {units.energy_text(outcome.saved_j)}"
        if outcome.saved_ci_j is not None:
            text += f" ({' to '.join(map(units.energy_text, outcome.saved_ci_j))})"
        text += f", going by {outcome.best}"
    return f"{text}."


def exec_(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", show_default=False)] = None,
    best: Best = None, clock: Clock = None, memory: Memory = None, cap: Cap = None, gpus: JobGpus = None,
    wait: Wait = False, duration: For = None, summary: Summary = None, attach: Attach = None,
    name: Annotated[str | None, typer.Option(help="What `status` and `savings` call it.")] = None,
    minimize: output.Minimize = None, maximize: output.Maximize = None, max_slowdown: output.MaxSlowdown = None,
    max_power: output.MaxPower = None, require: output.Require = None,
) -> None:  # fmt: skip
    """Run a command once under a setting or a sweep's answer, and put the GPU back.

    \b
    sweepctl exec --best train-clocks -- python train.py
    sweepctl exec --clock 1200 --cap 70% --gpus 1 --summary energy.json -- ./solver
    """
    from orchestrator.answers.goal_changes import GoalChanges
    from orchestrator.applying import executing
    from orchestrator.applying.choosing import AskedSetting
    from orchestrator.leases import leasing

    endings.check_named_for("--summary", summary, "json")
    leasing.check_writable("--summary", summary)
    goal = GoalChanges(minimize, maximize, max_slowdown, max_power, require or None)
    request = executing.ExecOptions(
        AskedSetting(executing.knobs_asked(clock, memory, cap), best, goal),
        gpus=None if gpus is None else gpus.split(","),
        name=name and printable_name(name, None),
        wait=wait,
        duration_s=output.parsed("--for", units.seconds, duration),
        attach=[int(word) if word.isdecimal() else word for word in attach or ()],
        summary=summary,
    )
    executed = executing.execute(command or [], request, tell_beside_job)
    tell_beside_job(_outcome_text(executed.outcome))
    if summary is not None:
        try:
            with output.replacing(summary) as file:
                print(json.dumps(executed.to_json()), file=file)
        except InputError as error:
            tell_beside_job(str(error))
    executed.exit.mirror()
