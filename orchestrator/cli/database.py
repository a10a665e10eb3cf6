"""`sweepctl db`: looking after the database."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.command import Command
from orchestrator.cli.output import Json
from orchestrator.errors import InputError
from orchestrator.paths import Home
from orchestrator.store.archive import Archive, own_store

if TYPE_CHECKING:
    from orchestrator.store.store import Store

app = typer.Typer(no_args_is_help=True, help="Upgrade, back up, copy or prune the database.", rich_markup_mode=None)


def _existing() -> "Store":
    local = Archive(Home.find())
    if not local.has_database:
        raise InputError(f"There is no database that you can read at {local.home.database}. The service's needs sudo.")
    return local.store


@app.command(cls=Command)
def upgrade(as_json: Json = False) -> None:
    """Create the schema, or bring it up to date.

    \b
    sweepctl db upgrade
    """
    database = own_store().database
    database.upgrade()
    output.tell(
        as_json,
        {"database": str(database), "revision": database.revision()},
        f"{database} has schema {database.revision()}.",
    )


@app.command(cls=Command)
def backup(path: Path, as_json: Json = False) -> None:
    """Write everything to a new SQLite file, while sweeps go on.

    \b
    sweepctl db backup sweeps.db
    """
    from orchestrator.store import maintenance

    maintenance.backup(_existing(), path)
    output.tell(as_json, {"path": str(path)}, f"Wrote {path}")


@app.command(cls=Command)
def copy(
    url: Annotated[str, typer.Argument(help="For example postgresql://sweepctl@db/sweepctl")], as_json: Json = False
) -> None:
    """Copy what another database lacks into it.

    \b
    sweepctl db copy postgresql://sweepctl@db/sweepctl
    """
    from orchestrator.store import maintenance
    from orchestrator.store.store import Store

    counts = maintenance.copy(_existing(), Store(url))
    text = f"Sweeps copied: {counts.copied}. Brought up to date: {counts.updated}. Already there: {counts.skipped}."
    output.tell(as_json, counts._asdict(), f"{text} Leases copied or brought up to date: {counts.leases}.")


@app.command(cls=Command)
def prune(
    older_than: Annotated[str, typer.Option(metavar="TIME", help="Sweeps that ended longer ago than this, like 90d.")],
    thin: Annotated[str | None, typer.Option(metavar="TIME", help="Keep one mean sample for each such period.")] = None,
    as_json: Json = False,
) -> None:
    """Delete or thin old samples. Runs and their figures stay.

    \b
    sweepctl db prune --older-than 90d --thin 1s
    """
    from orchestrator.store import maintenance

    age_s, period_s = (
        output.parsed("--older-than", units.seconds, older_than),
        output.parsed("--thin", units.seconds, thin),
    )
    if period_s == 0:
        raise InputError("--thin must be above 0, like 1s.")
    removed = maintenance.prune(_existing(), time.time() - (age_s or 0), period_s)
    output.tell(as_json, {"samples_removed": removed}, f"Samples removed: {removed:,}.")
