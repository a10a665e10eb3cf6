"""The settings that the tuner chooses among, and the baseline that it compares them with."""

import math
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.records import Setting
from orchestrator.tuning.records import Options

BASELINE = -1
"""The level of the baseline. Other levels count down the ladder from 0."""
FINEST_STEP = 0.007
"""Values closer than this share cannot be told apart in a job's pace, and would only cost memory."""
LOWEST_SHARE = 0.25
"""Of the top value. No card is known to be at its most efficient below it."""


def _thinned(values: Sequence[float]) -> list[float]:
    kept: list[float] = []
    for value in sorted(values, reverse=True):
        if not kept or kept[0] * LOWEST_SHARE <= value <= kept[-1] * (1 - FINEST_STEP):
            kept.append(value)
    return kept


class Ladder:
    """With a power ceiling the baseline is the highest cap within it, so that no comparison breaks the ceiling."""

    def __init__(self, options: Options, highest_mhz: int | None = None) -> None:
        self._options = options
        ceiling_w = options.goal.max_power_w
        self.ceiling_cap_w = None
        if ceiling_w is not None and options.caps_w and ceiling_w < max(options.caps_w):
            self.ceiling_cap_w = max((cap for cap in options.caps_w if cap <= ceiling_w), default=min(options.caps_w))
        self.highest_cap_w = self.ceiling_cap_w or max(options.caps_w, default=None)
        self.baseline = Setting(highest_mhz, None, self.ceiling_cap_w)
        self.top_mhz = highest_mhz or max(options.clocks_mhz, default=None)
        self.is_clock = bool(options.clocks_mhz)
        if self.is_clock:
            self.values = _thinned([clock for clock in options.clocks_mhz if clock < (highest_mhz or math.inf)])
            self._settings = [Setting(int(clock), None, self.ceiling_cap_w) for clock in self.values]
        else:
            self.values = _thinned([cap for cap in options.caps_w if cap < (self.ceiling_cap_w or math.inf)])
            self._settings = [Setting(power_limit_w=cap) for cap in self.values]
        self._levels = {setting: level for level, setting in enumerate(self._settings)} | {self.baseline: BASELINE}

    def setting(self, level: int) -> Setting:
        return self.baseline if level == BASELINE else self._settings[level]

    def level(self, setting: Setting) -> int | None:
        return self._levels.get(setting)

    def without_its_knob(self) -> "Ladder":
        """What is left when its settings do not take: the caps after the clocks, and nothing after the caps."""
        if self.is_clock:
            return Ladder(replace(self._options, clocks_mhz=()))
        return Ladder(replace(self._options, caps_w=()))

    def without_caps(self) -> "Ladder":
        return Ladder(replace(self._options, caps_w=()), self.baseline.graphics_mhz)

    def held_below(self, clock_mhz: float) -> "Ladder | None":
        """With a baseline no faster than this, for a ceiling that no cap keeps. None if it can go no lower."""
        lower = [clock for clock in self._options.clocks_mhz if clock < (self.baseline.graphics_mhz or math.inf)]
        if not lower:
            return None
        return Ladder(self._options, max((clock for clock in lower if clock <= clock_mhz), default=min(lower)))
