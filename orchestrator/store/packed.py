"""Runs as plain rows, in which a study's many thousands are read and sent. Only the standard library loads here."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from orchestrator.records import Run

RUN_FIELDS = tuple(field.name for field in dataclasses.fields(Run))
JSON_FIELDS = ("params", "metrics", "details")
RECURRING_FIELDS = (
    *("stage", "status", "verdict", "mechanism", "energy_source", "graphics_mhz", "memory_mhz", "power_limit_w"),
    *("achieved_memory_mhz", "enforced_limit_w"),
)
"""These have few values, of which the runs of a page share one copy."""
PAGE = 2500
SAMPLES_IN_A_PAGE = 20_000
MOST_SWEEPS = 500
"""How many sweeps are asked for at once."""

PackedRun = Sequence[Any]
"""The sweep's id, then RUN_FIELDS as they are stored: JSON_FIELDS as text, and the flags joined by semicolons."""


def unpack(page: Sequence[PackedRun]) -> list[tuple[str, Run]]:
    """Each run with its sweep's id."""
    if not page:
        return []
    sweep_ids, *values = zip(*page, strict=True)
    columns: dict[str, Sequence[Any]] = dict(zip(RUN_FIELDS, values, strict=True))
    for name in JSON_FIELDS:
        # As one document, a column is parsed several times faster, and its rows share their keys in memory.
        columns[name] = json.loads(f"[{','.join(columns[name])}]", parse_constant=lambda _: None)
    for name in RECURRING_FIELDS:
        first: dict[Any, Any] = {}
        columns[name] = list(map(first.setdefault, columns[name], columns[name]))
    columns["flags"] = [text.split(";") if text else [] for text in columns["flags"]]
    return list(zip(sweep_ids, map(Run, *columns.values()), strict=True))
