"""Arithmetic on numbers that a job printed, which may be as large as a float gets."""

import dataclasses
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

from orchestrator.records import Run

_READINGS = operator.attrgetter(*(field.name for field in dataclasses.fields(Run) if field.type == float | None))


def mean(values: Sequence[float]) -> float:
    try:
        return math.fsum(values) / len(values)
    except OverflowError:
        largest = max(map(abs, values))
        return largest * (math.fsum(value / largest for value in values) / len(values))


def finite_or_none(value: Any) -> Any:
    """A number, or any JSON value, with None in place of each infinity and NaN."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_none(item) for item in value]
    return value


def all_finite(numbers: Collection[float | None]) -> bool:
    """A finite sum settles it, and is quicker to find."""
    return math.isfinite(sum(filter(None, numbers), 0.0)) or all(map(math.isfinite, filter(None, numbers)))


def finite_run(run: Run) -> Run:
    """A stored run in which a reading that overflowed is missing."""
    if all_finite((*_READINGS(run), *run.metrics.values())):
        return run
    return Run(**{field.name: finite_or_none(getattr(run, field.name)) for field in dataclasses.fields(run)})
