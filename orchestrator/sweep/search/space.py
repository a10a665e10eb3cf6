"""The candidates of an adaptive search, as coordinates."""

import math
from collections.abc import Sequence

import numpy as np

from orchestrator import knobs
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import Knob, every_knob
from orchestrator.records import Setting
from orchestrator.sweep.search.prior import Shares

MOST_CANDIDATES = 300
"""The cost of choosing a run grows with the square of their number."""
FIRST_STEP = {knobs.GRAPHICS_CLOCK: 0.35, knobs.MEMORY_CLOCK: 0.0, knobs.POWER_LIMIT: 0.45}
"""The knobs that the prior models, and how far down its range each starts: about where optima lie."""
UNMODELLED_FIRST_STEP = 0.5


def _thinned(settings: list[Setting]) -> list[Setting]:
    """An even subset of a large grid, keeping the ends of every axis."""
    axes = {
        knob: sorted({setting.value(knob) for setting in settings}, key=lambda v: -math.inf if v is None else v)
        for knob in every_knob()
    }
    while len(settings) > MOST_CANDIDATES:
        longest, values = max(axes.items(), key=lambda axis: len(axis[1]))
        two_thirds = np.linspace(0, len(values) - 1, len(values) * 2 // 3).round().astype(int)
        axes[longest] = [values[i] for i in two_thirds]
        settings = [setting for setting in settings if setting.value(longest) in axes[longest]]
    return settings


def _column(knob: Knob, settings: list[Setting], gpu: GpuInfo) -> np.ndarray:
    """Each candidate's value. Where the knob is left alone it has the value found, or failing that its highest."""
    values = [setting.value(knob) for setting in settings]
    found = knob.found(gpu)
    if found is None:
        found = max((value for value in values if value is not None), default=1)
    column = np.array([found if value is None else value for value in values], float)
    # Asked for more than it can reach, a card runs at what it can, so those candidates are all the same.
    allowed = knob.allowed(gpu, {})
    return column if allowed is None or allowed.reachable is None else np.minimum(column, allowed.reachable)


def _share(column: np.ndarray, top: float) -> np.ndarray:
    """A replayed table gives 0 for a clock that it does not record, which then counts as being at its top."""
    return np.where(column > 0, column / (top or 1), 1.0)


def _range_share(column: np.ndarray) -> np.ndarray:
    return column / (np.ptp(column) or 1)


class Space:
    def __init__(self, settings: list[Setting], gpu: GpuInfo, kept: Sequence[Setting] = ()) -> None:
        """The `kept` settings are candidates however large the grid."""
        self.settings = list(dict.fromkeys([*_thinned(settings), *kept, Setting()]))
        self.baseline = len(self.settings) - 1
        columns = {knob: _column(knob, self.settings, gpu) for knob in every_knob()}
        core, memory, cap = (columns[knob] for knob in FIRST_STEP)
        self.shares = Shares(_share(core, core.max()), _share(memory, memory.max()), _share(cap, cap[self.baseline]))
        unmodelled = {knob: _range_share(column) for knob, column in columns.items() if knob not in FIRST_STEP}
        self.has_unmodelled_knob = any(np.ptp(column) for column in unmodelled.values())
        self._scaled = dict(zip(FIRST_STEP, self.shares, strict=True)) | unmodelled
        self.position = np.column_stack([_range_share(column) for column in self._scaled.values()])
        """A row for each candidate, in which each knob's range has a length of 1."""

    def first_choice(self) -> int:
        """The candidate to run before anything is known."""
        distance = np.zeros(len(self.settings))
        for knob, column in self._scaled.items():
            aim = column.max() - FIRST_STEP.get(knob, UNMODELLED_FIRST_STEP) * np.ptp(column)
            distance += np.abs(column - aim)
        return int(distance[: self.baseline].argmin())
