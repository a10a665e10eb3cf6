"""Telling a table of runs from a trace. Both have times and watts."""

import re

import numpy as np

from orchestrator.importing.cells import quantity
from orchestrator.importing.columns import Column, column_name
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.timeline import SINCE_1970_S, evenly_spaced

_SETTING = "clock|freq|cap$|limit|^graphics$"
_DURATION = "duration|^(run|exec|execution|total|train|training)_?time|time_per_"
_OF_A_RUN = "score|^trial|^workload|^benchmark|^app|^kernel"


def rows_are_runs(table: Delimited, time: Column | None, gpu: list[Column]) -> bool:
    def named(pattern: str) -> list[int]:
        return [i for i, name in enumerate(table.names) if re.search(pattern, column_name(name)[0])]

    def values(index: int) -> np.ndarray:
        """A column's first numbers, for the first GPU alone."""
        rows = [cells for cells in table.sample() if len(cells) > max([index, *(column.index for column in gpu)])]
        own = [cells for cells in rows if all(cells[column.index] == rows[0][column.index] for column in gpu)]
        found = (quantity(cells[index], table.decimal_comma)[0] for cells in own)
        return np.array([value for value in found if value is not None])

    def mostly_changes(index: int) -> bool:
        return len(values(index)) > 1 and bool(np.mean(np.diff(values(index)) != 0) > 0.7)

    if time is None:
        return bool(named(_DURATION) or (named(_SETTING) and named(_OF_A_RUN)))
    times = values(time.index) if time.unit else np.empty(0)
    if len(times) < 2 or times[0] > SINCE_1970_S[0]:
        # Runs have a date too. But their durations rise and fall, where a trace's could only be the time elapsed.
        return bool(named("energy|mean|avg|average")) and any((np.diff(values(i)) < 0).any() for i in named(_DURATION))
    steps = np.diff(times)
    unordered = np.mean(steps < 0) > 0.2 and (steps > 0).any()
    if unordered and (named(_OF_A_RUN) or not evenly_spaced(np.diff(np.unique(times)), tolerance=0.1)):
        return True
    swept = any(map(mostly_changes, named(_SETTING)))
    ticking = len(steps) > 3 and evenly_spaced(np.abs(steps[steps != 0]))
    return swept and (not ticking or bool(named(_OF_A_RUN) and not evenly_spaced(steps)))
