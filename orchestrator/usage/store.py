"""Writing the account's rows, and adding them up in the database."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from orchestrator.store.database import Database
from orchestrator.store.schema import gpu_usage
from orchestrator.store.store import put_rows, storable_text
from orchestrator.usage.records import AMOUNTS, GROUPINGS, JOB_DETAILS, Period, Usage


def put_usage(database: Database, rows: Sequence[Usage]) -> None:
    put_rows(database, gpu_usage, [vars(row) for row in rows])


def summed_usage(database: Database, by: str, period: Period, wanted: dict[str, str]) -> list[str]:
    """Pages of CSV with a row for each group: the grouping's columns, by job also JOB_DETAILS, and then AMOUNTS.

    A row that lies partly within the period counts with that part.
    """
    columns = gpu_usage.c
    within = [columns[name] == storable_text(value) for name, value in wanted.items()]
    first: sa.ColumnElement[float] = columns.began_at
    last: sa.ColumnElement[float] = columns.ended_at
    cut = []
    if period.since is not None:
        within.append(columns.ended_at > period.since)
        cut.append(columns.began_at < period.since)
        first = sa.case((cut[-1], period.since), else_=first)
    if period.until is not None:
        within.append(columns.began_at < period.until)
        cut.append(columns.ended_at > period.until)
        last = sa.case((cut[-1], period.until), else_=last)

    def counted(name: str) -> sa.ColumnElement[Any]:
        if not cut or name == "tunings":
            return columns[name]
        share = (last - first) / (columns.ended_at - columns.began_at)
        return sa.case((sa.or_(*cut), columns[name] * share), else_=columns[name])

    keys = [columns[name] for name in GROUPINGS[by]]
    details = [sa.func.max(columns[name]) for name in JOB_DETAILS if by == "job"]
    amounts = [sa.func.sum(counted(name)) for name in AMOUNTS]
    return database.csv_pages(sa.select(*keys, *details, *amounts).where(*within).group_by(*keys))
