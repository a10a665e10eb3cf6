"""Many cards and many applications: fleet and advise."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.answers import MOST_GPUS, amount
from orchestrator.cli.output import Json, RestOfNode
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.answers.advice import Advice
    from orchestrator.answers.budget import Budget

Sweeps = Annotated[
    list[str], typer.Argument(metavar="SWEEP...", help="Ids, names of studies, or patterns like 'train-*'.")
]
CARDS_SHOWN = 16


def fleet(
    sweeps: Sweeps,
    everything: Annotated[bool, typer.Option("--all", help="List every card.")] = False,
    as_json: Json = False,
) -> None:
    """Show how cards differ, which stand out, and why.

    \b
    sweepctl fleet gemm
    sweepctl fleet rack1 rack2 --all
    """
    from orchestrator.report import study_tables
    from orchestrator.results import studying

    found = studying.fleet(sweeps)
    if as_json:
        output.emit(found.to_json())
        return
    for line in study_tables.fleet_lines(found):
        output.say(line)
    output.table(*study_tables.fleet_cards(found, None if everything else CARDS_SHOWN))
    for note in found.notes:
        output.say(f"- {note}")


def _print_advice(advice: "Advice") -> None:
    from orchestrator.answers.usage import hold_line
    from orchestrator.report import study_tables

    output.table(*study_tables.applications(advice))
    output.table(*study_tables.exceptions(advice))
    limit = "" if advice.max_slowdown_pct is None else f", at most {advice.max_slowdown_pct:g}% slower on average"
    output.say(f"\nOne default for the mix{limit}{' [simulated]' if advice.simulated else ''}:")
    output.say(f"  {advice.setting}: mean {advice.effect}")
    if advice.exceptions:
        output.say(f"  with the exceptions at their own: mean {advice.with_exceptions}")
    if line := hold_line(advice.setting):
        output.say(f"  {line}", fold=False)
    for note in advice.notes:
        output.say(f"- {note}")


def _print_budget(budget: "Budget") -> None:
    from orchestrator.answers.usage import hold_line
    from orchestrator.report import study_tables

    output.table(*study_tables.plans(budget))
    plan = budget.plan
    output.say(f"\nThe most work from {units.number_text(budget.watts)} W takes {plan.gpus} GPUs:")
    gain = ""
    if budget.untouched and budget.gain_pct is not None:
        gain = f", {units.percent_text(budget.gain_pct, '+')}% on the {budget.untouched.gpus} that fit untouched"
    output.say(f"  {plan}: the work of {units.number_text(plan.work)}{gain}")
    for count, level in plan.parts:
        if line := hold_line(level.setting):
            output.say(f"  {line}  # on {count} of them" if len(plan.parts) > 1 else f"  {line}", fold=False)
    for note in budget.notes:
        output.say(f"- {note}")


def _weights(texts: list[str] | None) -> dict[str, float]:
    """A name may itself hold a parameter, as in `train batch=32=3`."""
    weights, shares = {}, set()
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise InputError(f"--weight {text}: write it as NAME=3.")
        weights[name.strip()] = amount(f"--weight {name}", value.removesuffix("%"))
        shares.add(value.endswith("%"))
    if len(shares) > 1:
        raise InputError("--weight: write all the weights as percentages, or none.")
    return weights


def advise(
    sweeps: Sweeps,
    weight: Annotated[list[str] | None, typer.Option(metavar="NAME=3", help="Its share; 1 unless given.")] = None,
    max_slowdown: Annotated[str, typer.Option(metavar="5%", help="The most mean slowdown allowed, or none.")] = "5%",
    budget: Annotated[str | None, typer.Option(metavar="4kW", help="Also plan a node or rack of this power.")] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", min=1, max=MOST_GPUS, help="The most that it holds.")] = None,
    rest_of_node: RestOfNode = None,
    as_json: Json = False,
) -> None:  # fmt: skip
    """Choose one default setting for a mix of applications, and its exceptions.

    \b
    sweepctl advise train serve lammps --weight train=3 --max-slowdown 5%
    sweepctl advise train serve --budget 4kW --gpus 8 --rest-of-node 100W
    """
    from orchestrator.answers import advice
    from orchestrator.answers.budget import plan_budget
    from orchestrator.results.studying import mix_of

    limit_pct = None if max_slowdown == "none" else output.parsed("--max-slowdown", units.percent, max_slowdown)
    budget_w = output.parsed("--budget", units.watts, budget)
    rest_w = output.parsed("--rest-of-node", units.watts, rest_of_node)
    if budget_w is None and (gpus is not None or rest_w is not None):
        raise InputError("--gpus and --rest-of-node describe a budget. Add one, like --budget 4kW.")
    mix = mix_of(sweeps, _weights(weight), shares=any(text.endswith("%") for text in weight or ()))
    given = advice.advise(mix, limit_pct)
    plan = None if budget_w is None else plan_budget(mix, budget_w, rest_w or 0.0, gpus)
    if as_json:
        output.emit(given.to_json() | {"budget": plan.to_json() if plan else None})
        return
    _print_advice(given)
    if plan:
        _print_budget(plan)
