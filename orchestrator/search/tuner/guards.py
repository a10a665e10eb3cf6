"""Watching that settings take, and that the power ceiling is kept."""

import math

from orchestrator.records import Setting
from orchestrator.search.tuner.ladder import Ladder
from orchestrator.search.tuner.records import Observation, Options
from orchestrator.search.tuner.slices import Rate

UNAPPLIED_S = 10.0
"""A setting that is still not in force after this long has been refused."""
IGNORED_S = 3.0
CLOCK_EXCESS = 1.02
"""A clock that reads this much above its request for IGNORED_S, with no break, has been ignored."""
POWER_WINDOW_S = 2.0
POWER_EXCESS = 1.02
"""The ceiling is judged over POWER_WINDOW_S, in which the sensor's refreshes alone can add this much."""
CAPPED_WINDOW_S = 10.0
CAPPED_EXCESS = 1.05
"""The same where a cap should keep it, which rings for some seconds first."""


class Guards:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.ceiling_broken = False
        self._power = Rate()
        self._unapplied_s = 0.0
        self._ignored_s = 0.0

    def check(self, seen: Observation, asked: Setting, ladder: Ladder) -> tuple[Ladder, str] | None:
        """Another ladder and the reason for it, if this one has failed."""
        if seen.setting is not asked and seen.setting != asked:
            self._unapplied_s += seen.duration_s
        elif not asked.untouched:
            self._unapplied_s = 0.0
        if seen.setting.graphics_mhz and seen.achieved_mhz and ladder.is_clock:
            ignored = seen.achieved_mhz > CLOCK_EXCESS * seen.setting.graphics_mhz
            self._ignored_s = self._ignored_s + seen.duration_s if ignored else 0.0

        if (self._unapplied_s > UNAPPLIED_S or self._ignored_s > IGNORED_S) and (ladder.values or ladder.ceiling_cap_w):
            self._unapplied_s = self._ignored_s = 0.0
            if ladder.is_clock and asked.graphics_mhz is None and ladder.ceiling_cap_w is not None:
                return ladder.without_caps(), "The power limit did not take."
            knob = "clock" if ladder.is_clock else "power limit"
            return ladder.without_its_knob(), f"The {knob} did not take."
        return self._keep_ceiling(seen, ladder)

    def _keep_ceiling(self, seen: Observation, ladder: Ladder) -> tuple[Ladder, str] | None:
        ceiling_w = self._options.goal.max_power_w
        awaiting_cap = ladder.ceiling_cap_w is not None and seen.setting.power_limit_w is None
        if ceiling_w is None or seen.energy_j is None or awaiting_cap:
            return None
        self._power.add(seen.energy_j / self._options.gpus, seen.duration_s)
        capped = (ladder.highest_cap_w or math.inf) <= ceiling_w
        window_s, excess = (CAPPED_WINDOW_S, CAPPED_EXCESS) if capped else (POWER_WINDOW_S, POWER_EXCESS)
        if self._power.over < window_s:
            return None
        power_w, self._power = self._power.value or 0.0, Rate()
        if power_w <= excess * ceiling_w:
            return None
        # Power falls faster than the clock at the top of the range, so a full step would overshoot.
        lower = ladder.held_below((seen.achieved_mhz or math.inf) * (ceiling_w / power_w) ** 0.5)
        if lower is None:
            self.ceiling_broken = True
            return None
        return lower, "No power limit kept the ceiling, so the clock was lowered whenever power passed it."
