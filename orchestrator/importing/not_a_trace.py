"""Telling a table of runs from a trace. Both have times and watts."""

import numpy as np

from orchestrator.importing.columns import Column
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.timeline import SINCE_1970_S, evenly_spaced

_SETTING = "clock|freq|cap$|limit|^graphics$|^core_?f$"
_DURATION = "duration|^(run|exec|execution|total|train|training)_?time|time_per_"
_OF_A_RUN = "score|^trial|^workload|^benchmark|^app|^kernel"
SHORTEST_TRACE = 20
"""A trace's observed clock may change with every row too."""
_WORK = "(model|workload|benchmark|app|application)(_name)?"


def rows_are_runs(table: Delimited, time: Column | None, gpu: list[Column]) -> bool:
    sample = table.sample()

    def named(pattern: str) -> list[int]:
        return table.named([f".*({pattern}).*"])

    def values(index: int) -> np.ndarray:
        """A column's first numbers, for the first GPU alone."""
        rows = [row for row in sample if len(row) > max([index, *(column.index for column in gpu)])]
        own = [row for row in rows if all(row[column.index] == rows[0][column.index] for column in gpu)]
        return np.array(list(table.numbers_in(row[index] for row in own)))

    def mostly_changes(index: int) -> bool:
        return len(values(index)) > 1 and bool(np.mean(np.diff(values(index)) != 0) > 0.7)

    if time is None:
        is_short = len(sample) < SHORTEST_TRACE
        return bool(named(_DURATION) or named(_OF_A_RUN) or (is_short and any(map(mostly_changes, named(_SETTING)))))
    times = values(time.index) if time.unit else np.empty(0)
    if len(times) < 2 or times[0] > SINCE_1970_S[0]:
        # Runs have a date too. But their durations rise and fall, where a trace's could only be the time elapsed.
        if named("energy|mean|avg|average") and any((np.diff(values(i)) < 0).any() for i in named(_DURATION)):
            return True
        return any(
            len({row[i] for row in sample if i < len(row)}) > max(0.7 * len(sample), 2) for i in table.named([_WORK])
        )
    # A trace's times rise, or are shuffled ticks from near 0; and its setting does not change with every row.
    steps = np.diff(times)
    unordered = np.mean(steps < 0) > 0.2 and (steps > 0).any()
    ticks = times.min() < np.ptp(times) and evenly_spaced(np.diff(np.unique(times)), tolerance=0.1)
    if unordered and (named(_OF_A_RUN) or not ticks):
        return True
    swept = any(map(mostly_changes, named(_SETTING)))
    ticking = len(steps) > 3 and evenly_spaced(np.abs(steps[steps != 0]))
    return swept and (not ticking or bool(named(_OF_A_RUN) and not evenly_spaced(steps)))
