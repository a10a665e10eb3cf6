"""Putting an answer to work: exec and savings."""

import contextlib
import json
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import endings, output
from orchestrator.cli.holding import Best, Cap, Clock, For, Memory
from orchestrator.cli.output import Json
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.applying.executing import JobFigures
    from orchestrator.leases.savings import Savings, Total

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
        name=name,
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


def _amount_text(value: float) -> str:
    """A short job is a tiny part of a kWh, which is easier to read without an exponent."""
    return units.number_text(value) if abs(value) >= 1 else f"{Decimal(f'{value:.3g}'):f}"


def _saved_text(total: "Total") -> str | None:
    if not total.estimated:
        return None
    text = _amount_text(total.saved_kwh)
    if total.saved_ci_kwh is not None:
        text += f" ({' to '.join(map(_amount_text, total.saved_ci_kwh))})"
    return text


def _measured_text(total: "Total") -> str | None:
    return None if total.unmetered == total.leases else _amount_text(total.energy_kwh)


def _worth_text(found: "Savings", energy_kwh: float) -> str:
    cost, co2_kg = found.cost(energy_kwh), found.co2_kg(energy_kwh)
    text = "" if cost is None else f", worth {cost:,.2f}"
    return text if co2_kg is None else f"{text}, {_amount_text(co2_kg)} kg of CO2"


def _print_savings(found: "Savings") -> None:
    from orchestrator.leases.savings import largest_first

    totals, overall = found.totals, found.totals.overall
    used = f"{_amount_text(overall.energy_kwh)} kWh{_worth_text(found, overall.energy_kwh)}"
    if metered := overall.leases - overall.unmetered:
        output.say(f"Measured: {metered} lease{'' if metered == 1 else 's'} used {used}.")
    if overall.estimated:
        saved = f"{_saved_text(overall)} kWh{_worth_text(found, overall.saved_kwh)}"
        output.say(f"Estimated: {overall.estimated} of them saved {saved}.")
    if overall.estimated < overall.leases:
        others = overall.leases - overall.estimated
        output.say(
            f"No saving is claimed for {others}: set by hand, tuned too briefly, or unlike the job or baseline that "
            "was measured."
        )
    if overall.unmetered:
        output.say(f"The energy of {overall.unmetered} is unknown.")
    for title, group in (("user", totals.by_user), ("GPU", totals.by_gpu), ("name", totals.by_name)):
        rows = [
            [key, total.leases, _amount_text(total.hours), _measured_text(total), _saved_text(total)]
            for key, total in largest_first(group)
        ]
        output.table(f"By {title}", [title, "leases", "hours", "measured kWh", "estimated saving kWh"], rows)


def savings(
    since: Annotated[str | None, typer.Option(metavar="30d|DATE", help="By default, all that is on record.")] = None,
    price: Annotated[float | None, typer.Option(metavar="N", help="The price of a kWh.")] = None,
    co2: Annotated[float | None, typer.Option("--co2", metavar="GRAMS", help="Grams of CO2 for each kWh.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's leases.")] = None,
    name: Annotated[str | None, typer.Option(help="Only the leases of this name.")] = None,
    as_json: Json = False,
) -> None:
    """What jobs under exec and tune used and saved, by user, GPU and name.

    \b
    sweepctl savings --since 30d --price 0.25 --co2 300
    """
    from orchestrator.leases import savings as app

    found = app.savings(since, price, co2, user, name)
    if as_json:
        output.emit(found.to_json())
    elif found.totals.overall.leases:
        _print_savings(found)
    else:
        output.say(
            "No lease of a real GPU is on record for that. `sweepctl exec --best` and `sweepctl tune` make them."
        )
