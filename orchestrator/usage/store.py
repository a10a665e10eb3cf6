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


def _sums(by: str, period: Period, wanted: dict[str, str]) -> sa.Executable:
    """Rows that lie partly within the period are summed apart, with their times, so that they can be cut to it."""
    columns = gpu_usage.c
    within, whole = list[sa.ColumnElement[bool]](), list[sa.ColumnElement[bool]]()
    if period.since is not None:
        within.append(columns.ended_at > period.since)
        whole.append(columns.began_at >= period.since)
    if period.until is not None:
        within.append(columns.began_at < period.until)
        whole.append(columns.ended_at <= period.until)
    within += [columns[name] == storable_text(value) for name, value in wanted.items()]
    keys = [columns[name] for name in GROUPINGS[by]]
    figures: list[sa.ColumnElement[Any]] = [sa.func.max(columns[name]) for name in JOB_DETAILS if by == "job"]
    figures += [sa.func.sum(columns[name]) for name in AMOUNTS]
    times = [columns.began_at, columns.ended_at]
    inner = sa.select(sa.null(), sa.null(), *keys, *figures).where(*within, *whole).group_by(*keys)
    if period == Period():
        return inner
    edges = sa.select(*times, *keys, *figures).where(*within, ~sa.and_(*whole)).group_by(*times, *keys)
    return sa.union_all(edges, inner)


def summed_usage(database: Database, by: str, period: Period, wanted: dict[str, str]) -> list[Sequence[Any]]:
    """Each row has the grouping's columns, by job also JOB_DETAILS, and then AMOUNTS. A group may have several."""
    with database.reading() as connection:
        found: Sequence[Sequence[Any]] = connection.execute(_sums(by, period, wanted)).all()
    rows: list[Sequence[Any]] = []
    for began_at, ended_at, *row in found:
        if began_at is not None:
            share, first = period.share_of(began_at, ended_at), len(row) - len(AMOUNTS)
            amounts = zip(AMOUNTS, row[first:], strict=True)
            row[first:] = [value if name == "tunings" else value and share * value for name, value in amounts]
        rows.append(row)
    return rows
