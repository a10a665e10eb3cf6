"""Printing points and answers, and `best`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json, Maximize, MaxPower, MaxSlowdown, Minimize, Require, RestOfNode, SweepName
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.answers.answer import Recommendation, Winner
    from orchestrator.answers.projection import YearlyUse
    from orchestrator.results.loaded import Results

Per = Annotated[list[str] | None, typer.Option(metavar="PARAM", help="One answer for each value of this parameter.")]
SameWork = Annotated[bool, typer.Option("--same-work", help="The parameters do not change the work, so they compete.")]
CARDS_SHOWN = 16
MOST_LINES = 4
"""Of nvidia-smi. A study's are longer, and `--format` prints them."""
LARGEST_AMOUNT = 1e12
MOST_GPUS = 10_000_000


def amount(option: str, text: str) -> float:
    value = units.finite(text)
    if value is None or not 0 <= value <= LARGEST_AMOUNT:
        raise InputError(f"{option}: {text[:60]!r} is not a number from 0 to {LARGEST_AMOUNT:g}.")
    return value


def print_points(results: "Results", most: int | None = None) -> None:
    from orchestrator.answers.answer import title_of
    from orchestrator.report import tables

    sweep, sweeps, summaries = results.sweep, results.sweeps, results.summaries
    states = ", ".join(dict.fromkeys(one.state for one in sweeps))
    runs = sum(one.runs_done for one in sweeps)
    if len(sweeps) > 1:
        output.say(f"{title_of(sweeps)}: {states}, {runs} runs")
    else:
        output.say(f"{sweep.title} ({sweep.id}): {states}, {runs} runs" + (f". {sweep.reason}" if sweep.reason else ""))
    if most and len(summaries) > most:
        output.table(*tables.least_energy_points(sweep, summaries, most // 2))
    else:
        output.table(*tables.points(sweep, summaries))
    output.table(*tables.phase_times(summaries))
    output.table(*tables.excluded(results.tally))


def _print_winner(recommendation: "Recommendation", winner: "Winner") -> None:
    from orchestrator.report import tables

    for line in tables.headlines(winner):
        output.say(f"  {line}")
    if winner.effect.saving.interval_pct:
        output.say(f"  Brackets are 95% intervals, from {tables.basis(winner)}.")
    if recommendation.exec_line:
        output.say(f"  run:   {recommendation.exec_line}", fold=False)
    if len(winner.apply) > MOST_LINES:
        output.say("  `sweepctl best` with --format nvidia-smi has the lines for each card.")
        return
    for line in winner.apply:
        output.say(f"  apply: {line}", fold=False)
    for line in winner.undo:
        output.say(f"  undo:  {line}", fold=False)


def print_recommendation(
    recommendation: "Recommendation", most_cards: int | None = CARDS_SHOWN, more_notes: Sequence[str] = ()
) -> None:
    from orchestrator.answers.goal import goal_text
    from orchestrator.report import study_tables, tables

    output.table(*tables.groups(recommendation))
    if most_cards is None or len(recommendation.cards) <= most_cards:
        output.table(*study_tables.cards(recommendation))
    else:
        output.table(*study_tables.cards_by_setting(recommendation))
    over = "on all" if recommendation.goal.max_slowdown_pct is None else "on average over"
    cards = f" {over} {len(recommendation.cards)} cards" if recommendation.cards else ""
    mark = " [simulated]" if recommendation.sweep.simulated else ""
    output.say(f"\nBest for {goal_text(recommendation.goal)}{cards}{mark}:")
    if winner := recommendation.overall.winner:
        _print_winner(recommendation, winner)
    elif not recommendation.found:
        is_unequal = recommendation.overall.notes[0] in recommendation.warnings
        output.say("  no winner" if is_unequal else "  no point meets the limits")
    for note in [*tables.notes(recommendation.overall), *more_notes]:
        output.say(f"- {note}")
    output.table(*tables.trade_off(recommendation.overall))


def _use(
    gpus: int | None, hours: str | None, price: str | None, co2: str | None, rest: str | None
) -> "YearlyUse | None":
    from orchestrator.answers.projection import HOURS_A_YEAR, YearlyUse

    if all(given is None for given in (gpus, hours, price, co2, rest)):
        return None
    busy_hours = HOURS_A_YEAR if hours is None else amount("--hours", hours.removesuffix("h"))
    if busy_hours > HOURS_A_YEAR + 24:
        raise InputError(f"--hours is for each GPU in a year, which has {HOURS_A_YEAR:g}. Count the GPUs with --gpus.")
    return YearlyUse(
        gpus=gpus or 1,
        hours=busy_hours,
        rest_w=output.parsed("--rest-of-node", units.watts, rest) or 0.0,
        price=None if price is None else amount("--price", price),
        co2_g=None if co2 is None else amount("--co2", co2),
    )


def best(
    sweep: SweepName, minimize: Minimize = None, maximize: Maximize = None, max_slowdown: MaxSlowdown = None,
    max_power: MaxPower = None, require: Require = None, per: Per = None, same_work: SameWork = False,
    form: Annotated[
        str | None, typer.Option("--format", metavar="FORMAT", help="exec, hold, nvidia-smi, slurm or systemd.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", min=1, max=MOST_GPUS, help="Project a year.")] = None,
    hours: Annotated[str | None, typer.Option(metavar="8760", help="Each GPU's hours on this job in a year.")] = None,
    price: Annotated[str | None, typer.Option(metavar="0.25", help="The price of a kWh.")] = None,
    co2: Annotated[str | None, typer.Option(metavar="300", help="Grams of CO2 for a kWh.")] = None,
    rest_of_node: RestOfNode = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Say which setting to use, and what it saves and costs.

    \b
    sweepctl best train-clocks
    sweepctl best train-clocks --minimize edp --max-slowdown 10% --per batch
    sweepctl best train-clocks --format slurm
    sweepctl best train-clocks --gpus 64 --hours 6000 --price 0.25 --co2 300 --rest-of-node 150W
    """
    from orchestrator.report import formats, study_tables
    from orchestrator.report.reading import projection_of
    from orchestrator.results.loaded import load

    form = form and output.one_of("--format", form, list(formats.FORMATS))
    use = _use(gpus, hours, price, co2, rest_of_node)
    if form and use and not as_json:
        raise InputError("--format prints only the setting. Leave it out to see the projection.")
    results = load(sweep)
    recommendation = results.recommend(
        per, same_work, minimize=minimize, maximize=maximize, max_slowdown=max_slowdown, max_power=max_power,
        require=require,
    )  # fmt: skip
    text = formats.formatted(recommendation, form) if form and recommendation.found else None
    projection = projection_of(recommendation, use) if use and recommendation.found else None
    if as_json:
        asked_for = {"formatted": text, "projection": projection.to_json() if projection else None}
        output.emit(recommendation.to_json() | {key: value for key, value in asked_for.items() if value})
    elif text is not None:
        output.say(text, fold=False)
        for warning in recommendation.warnings:
            output.warn(warning)
    elif form:
        output.warn(" ".join(recommendation.overall.notes), "error")
    else:
        print_recommendation(recommendation)
        if projection:
            output.table(*study_tables.yearly(projection))
            for note in projection.notes():
                output.say(f"- {note}")
    raise typer.Exit(0 if recommendation.found else 1)
