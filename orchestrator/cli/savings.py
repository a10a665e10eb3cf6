"""The account of what jobs used and saved: savings."""

import os
import sys
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json
from orchestrator.errors import InputError
from orchestrator.paths import SYSTEM_ROOT, Home
from orchestrator.transport import closed_socket, unreadable_results

if TYPE_CHECKING:
    from orchestrator.usage.savings import Savings
    from orchestrator.usage.totals import Total

GROUPINGS = ("user", "job", "name", "host", "gpu")
FORMATS = ("table", "csv", "json")
ALWAYS_SHOWN = ("measured kWh", "estimated saving kWh")


def _amount_text(value: float) -> str:
    """A short job is a tiny part of a kWh, which is easier to read without an exponent."""
    return units.number_text(value) if abs(value) >= 1 else f"{Decimal(f'{value:.3g}'):f}"


def _saved_text(total: "Total") -> str | None:
    if not total.has_saving:
        return None
    text = _amount_text(total.saved_kwh)
    if total.saved_ci_kwh is not None:
        text += f" ({' to '.join(map(_amount_text, total.saved_ci_kwh))})"
    return text


def _worth_text(found: "Savings", energy_kwh: float) -> str:
    cost, co2_kg = found.cost(energy_kwh), found.co2_kg(energy_kwh)
    text = "" if cost is None else f", worth {cost:,.2f}"
    return text if co2_kg is None else f"{text}, {_amount_text(co2_kg)} kg of CO2"


def _sentences(found: "Savings") -> list[str]:
    total = found.totals.overall
    used = f"{_amount_text(total.energy_kwh)} kWh{_worth_text(found, total.energy_kwh)}"
    metered, others = total.leases - total.unmetered, total.leases - total.estimated
    saved = f"{_saved_text(total)} kWh{_worth_text(found, total.saved_kwh)}"
    could = f"{_amount_text(total.could_save_kwh)} kWh{_worth_text(found, total.could_save_kwh)}"
    if total.watched_kwh:
        measured = f"Measured: the GPUs used {used}. They were idle for {_amount_text(total.idle_kwh)} kWh of that."
        estimated = f"Estimated: {total.estimated} lease{'s' * (total.estimated != 1)} saved {saved}."
    else:
        measured = f"Measured: {metered} lease{'s' * (metered != 1)} used {used}."
        estimated = f"Estimated: {total.estimated} of them saved {saved}."
    sentences = (
        (total.is_metered, measured),
        (total.has_saving, estimated),
        (total.could_save_kwh, f"Roughly estimated: tuning the jobs that were only watched might have saved {could}."),
        (
            total.shared_kwh,
            f"Jobs shared a GPU for {_amount_text(total.shared_kwh)} kWh, which is divided by their utilisation where "
            "the driver gives it, and otherwise evenly.",
        ),
        (
            others,
            f"No saving is claimed for {others} lease{'s' * (others != 1)}: set by hand, tuned too briefly, or unlike "
            "the job or baseline that was measured.",
        ),
        (total.unmetered, f"The energy of {total.unmetered} is unknown."),
    )
    return [text for holds, text in sentences if holds]


def _cells(found: "Savings", total: "Total") -> dict[str, object]:
    def amount(value: float | None) -> str | None:
        return _amount_text(value) if value else None

    cost = found.cost(total.energy_kwh) if total.is_metered else None
    is_watched = bool(found.totals.overall.watched_gpu_hours)
    return {
        "leases": None if is_watched else total.leases,
        "hours": None if is_watched else _amount_text(total.hours),
        "GPU hours": amount(total.watched_gpu_hours),
        "measured kWh": _amount_text(total.energy_kwh) if total.is_metered else None,
        "idle kWh": amount(total.idle_kwh),
        "cost": None if cost is None else f"{cost:,.2f}",
        "kg of CO2": amount(found.co2_kg(total.energy_kwh)),
        "estimated saving kWh": _saved_text(total),
        "might save kWh": amount(total.could_save_kwh),
    }


def _print_group(found: "Savings", by: str) -> None:
    title, rows, notes = "GPU" if by == "gpu" else by, [], []
    for key, total, details in found.totals.largest_first(by):
        row: dict[str, object] = {title: key[0]}
        if by == "job":
            row |= {"user": key[1] if key[1] != key[0] else None, "name": details["name"], "in": details["place"]}
            remarks = [details["note"], details["split"] and f"a shared GPU was divided {details['split']}"]
            notes += [f"{key[0]}: {remark}" for remark in remarks if remark]
        rows.append(row | _cells(found, total))
    columns = [name for name in rows[0] if name in ALWAYS_SHOWN or any(row[name] is not None for row in rows)]
    output.table(f"By {title}", columns, [[row[name] for name in columns] for row in rows])
    for note in notes:
        output.say(note)


def _own_notices() -> list[str]:
    """For a user whom the daemon's socket is closed to."""
    from orchestrator.usage import notices

    home = Home.find()
    root = home.root if os.environ.get("SWEEPCTL_HOME") else SYSTEM_ROOT
    return notices.read(root, os.geteuid()) if closed_socket(home) else []


def savings(
    since: Annotated[str | None, typer.Option(metavar="30d|DATE", help="By default, all that is on record.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="A date includes the whole of its day.")] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="|".join(GROUPINGS), help="By default user, GPU and name.")
    ] = None,
    price: Annotated[float | None, typer.Option(metavar="N", help="The price of a kWh.")] = None,
    co2: Annotated[float | None, typer.Option("--co2", metavar="GRAMS", help="Grams of CO2 for each kWh.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")] = None,
    name: Annotated[str | None, typer.Option(help="Only the jobs of this name.")] = None,
    form: Annotated[str, typer.Option("--format", metavar="|".join(FORMATS), help="CSV has one grouping.")] = "table",
    as_json: Json = False,
) -> None:
    """What jobs used and saved, by user, job, name, node or GPU.

    \b
    sweepctl savings --since 30d --price 0.25 --co2 300
    sweepctl savings --by job --since 2026-11-01 --until 2026-11-30 --format csv
    """
    from orchestrator.usage import savings as app

    words = [word.strip().lower() for text in by or () for word in text.split(",")]
    groupings = list(dict.fromkeys(output.one_of("--by", word, GROUPINGS) for word in words))
    form = "json" if as_json else output.one_of("--format", form.lower(), FORMATS)
    if form == "csv":
        # A job's row names its user, so that one table gives both.
        groupings = ["job"] if set(groupings) == {"user", "job"} else groupings or ["user"]
        if len(groupings) > 1:
            raise InputError("--by: a CSV file has one table. Give one grouping; that by job names the users too.")
    found = app.savings(since, price, co2, user, name, until, groupings or app.USUAL_GROUPINGS)
    if form == "json":
        output.emit(found.to_json())
    elif form == "csv":
        found.write_csv(sys.stdout.buffer, groupings[0])
    elif not found.totals.overall.is_empty:
        ends = [f"{word} {datetime.fromtimestamp(at):%F %H:%M}" for word, at in found.period._asdict().items() if at]
        output.say("\n".join([*filter(None, [" ".join(ends).capitalize()]), *_sentences(found)]))
        for grouping in found.totals.tables:
            _print_group(found, grouping)
    elif notices := _own_notices():
        output.say("\n".join(["Only members of the daemon's group can read its account. Of your jobs:", *notices]))
    elif unreadable := unreadable_results(Home.find()):
        output.say(unreadable)
    elif user or name:
        output.say("No job of that user or name is on record for that time. `sweepctl savings` lists those that are.")
    elif since or until:
        output.say("Nothing is on record for that time. `sweepctl savings` lists all that is.")
    else:
        output.say(
            "No lease of a real GPU is on record. `sweepctl exec --best` and `sweepctl tune` make them, and "
            "[auto] in the daemon's configuration accounts for every job."
        )
