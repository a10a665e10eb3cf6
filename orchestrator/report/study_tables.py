"""The tables and sentences about many cards, many applications, and a year's use."""

from collections import Counter

from orchestrator.answers.advice import Advice
from orchestrator.answers.answer import Recommendation
from orchestrator.answers.budget import Budget
from orchestrator.answers.fleet import Fleet, FleetCard
from orchestrator.answers.projection import Projection, Yearly
from orchestrator.answers.quantities import unit_of_work
from orchestrator.answers.study import card_names
from orchestrator.records import Params, params_text
from orchestrator.report.tables import Cell, Table, answers
from orchestrator.units import number_text, percent_text

OUTLIERS_NAMED = 10
PLANS_SHOWN = 12


def _signed(pct: float | None) -> str | None:
    return None if pct is None else f"{percent_text(pct, '+')}%"


def cards(recommendation: Recommendation) -> Table:
    """Each card's own answer; where the work differs, one for each group."""
    labelled = []
    for name, card in zip(card_names(recommendation.sweeps), recommendation.cards, strict=False):
        label = f"{name} ({card.own.sweep.id})"
        if card.own.one_workload:
            labelled.append((label, card.own.overall, Params()))
        else:
            labelled += [(f"{label} {params_text(one.params)}", one.answer, one.params) for one in card.own.groups]
    return answers("The best for each card", labelled, [unit_of_work(recommendation.sweep)])


def cards_by_setting(recommendation: Recommendation) -> Table:
    winners = [card.own.overall.winner for card in recommendation.cards]
    counts = Counter(str(winner.point) if winner else "none" for winner in winners)
    rows: list[list[Cell]] = [[setting, count] for setting, count in counts.most_common()] if any(winners) else []
    return Table("The best for each card; `sweepctl show` names them", ["setting", "cards"], rows)


def _card_row(card: FleetCard) -> list[Cell]:
    reading = card.reading
    readings = reading.time_s, reading.power_w, reading.achieved_mhz, reading.temperature_c
    return [card.name, _signed(card.time_pct), _signed(card.energy_pct), *readings, card.cause if card.outlying else ""]


def fleet_cards(fleet: Fleet, most: int | None = None) -> Table:
    """With `most`, the slowest cards and every outlier."""
    shown = [card for place, card in enumerate(fleet.cards) if most is None or place < most or card.outlying]
    title = "Each card at the baseline, against the median card"
    if len(shown) < len(fleet.cards):
        title += f". The {len(shown)} slowest or outlying; --all shows all {len(fleet.cards)}"
    unit = unit_of_work(fleet.cards[0].reading.sweep)
    columns = ["card", "time", "energy", f"s/{unit}", "power W", "clock MHz", "°C", "outlier"]
    return Table(title, columns, list(map(_card_row, shown)))


def fleet_lines(fleet: Fleet) -> list[str]:
    spread = f"{len(fleet.cards)} cards differ by {fleet.spread_pct or 0:.2f}% in time"
    if fleet.energy_spread_pct is not None:
        spread += f" and {fleet.energy_spread_pct:.2f}% in energy"
    if fleet.repeat_spread_pct is not None:
        spread += f", and one card's repeats by {fleet.repeat_spread_pct:.2f}% in time"
    lines = [f"{spread} (coefficients of variation).", f"The worst card is {fleet.worst}."]
    outliers = sorted(fleet.outliers, key=lambda card: card is not fleet.worst)
    for card in outliers[:OUTLIERS_NAMED]:
        which = "It is an outlier" if card is fleet.worst else f"Outlier: {card}"
        lines.append(f"{which}. Likely cause: {card.cause} ({card.evidence}).")
    if len(outliers) > OUTLIERS_NAMED:
        lines.append(f"The table has {len(outliers) - OUTLIERS_NAMED} more outliers.")
    return lines if outliers else [*lines, "No card is an outlier."]


def applications(advice: Advice) -> Table:
    rows: list[list[Cell]] = [
        [one.name, f"{100 * one.share:.3g}%", str(one.at_default.saving), str(one.at_default.slowdown)]
        for one in advice.members
    ]
    return Table("Each application at the default", ["application", "weight", "energy saving", "slowdown"], rows)


def exceptions(advice: Advice) -> Table:
    rows: list[list[Cell]] = [
        [one.name, str(one.own), str(one.at_own.saving), str(one.at_own.slowdown)]
        for one in advice.exceptions
        if one.at_own
    ]
    title = f"Exceptions: at the default, each of these may be over {advice.max_slowdown_pct or 0:g}% slower"
    return Table(title, ["application", "its own setting", "energy saving", "slowdown"], rows)


def plans(budget: Budget) -> Table:
    most_work = sorted(budget.others, key=lambda plan: -plan.work)[:PLANS_SHOWN]
    rows: list[list[Cell]] = [
        [plan.gpus, str(level.setting), plan.watts, plan.work, _signed(100 * (1 / level.work - 1))]
        for plan in budget.others
        if plan in most_work
        for _, level in plan.parts
    ]
    title = f"What fits {number_text(budget.watts)} W; work is counted in untouched GPUs"
    if len(most_work) < len(budget.others):
        title += f". The {len(most_work)} of {len(budget.others)} with most work; --json has all"
    return Table(title, ["GPUs", "setting", "watts", "work", "each job's slowdown"], rows)


def _yearly_row(assuming: str, saved: Yearly, cost: str) -> list[Cell]:
    ends = f" ({' to '.join(map(number_text, saved.range_kwh))})" if saved.range_kwh else ""
    return [assuming, number_text(saved.kwh) + ends, saved.money, saved.co2_kg, cost]


def yearly(projection: Projection) -> Table:
    use, before = projection.use, number_text(projection.baseline_kwh)
    longer = f"{projection.hours_needed - use.hours:+,.0f} hours for each GPU"
    rows = [
        _yearly_row("fixed work", projection.fixed_work, longer),
        _yearly_row("fixed hours", projection.fixed_hours, f"{_signed(-projection.work_lost_pct)} work done"),
    ]
    title = f"Saved in a year, of the {before} kWh of {use.gpus:,} × {use.hours:,.0f} GPU hours"
    return Table(title, ["assuming", "kWh", "money", "kg CO2", "at the cost of"], rows)
