"""Telemetry as a file that other tools, and `analyze`, can read."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum, auto
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.records import Sample

COLUMNS = ("gpu", "t_s", "power_w", *Sample._fields[3:])


class TraceForm(StrEnum):
    CSV = auto()
    WATTS = auto()


def sample_row(sample: Sample) -> dict[str, float | None]:
    power_w = None if sample.power_mw is None else sample.power_mw / 1000
    values = (sample.gpu, sample.t_us / 1e6, power_w, *sample[3:])
    return dict(zip(COLUMNS, values, strict=True))


def write_trace(path: Path, samples: Iterable[Sample], form: str) -> None:
    """Write "csv", or "watts": bare numbers, one column for each GPU."""
    if form not in tuple(TraceForm):
        raise InputError(f"A trace is written as 'csv' or 'watts', not {form!r}.")
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if form == TraceForm.CSV:
            writer.writerow(COLUMNS)
            writer.writerows(sample_row(sample).values() for sample in samples)
            return
        columns = defaultdict(list)
        for sample in samples:
            if sample.power_mw is not None:
                columns[sample.gpu].append(sample.power_mw / 1000)
        writer.writerows(zip(*columns.values(), strict=False))
