"""Watching that settings take, and that the power ceiling is kept."""

from orchestrator.records import Setting
from orchestrator.search.tuner.ladder import Ladder
from orchestrator.search.tuner.records import Observation, Options
from orchestrator.search.tuner.traits import Mean

UNAPPLIED_S = 10.0
"""A setting that is still not in force after this long has been refused."""
IGNORED_S = 3.0
CLOCK_EXCESS = 1.02
"""A clock that reads this much above its request for IGNORED_S, with no break, has been ignored."""
POWER_MEMORY_S = 2.0
POWER_EXCESS = 1.02
"""Over POWER_MEMORY_S the sensor's refreshes alone can add this much."""


class Guards:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.power_w = Mean(POWER_MEMORY_S)
        """For each GPU."""
        self._unapplied_s = 0.0
        self._ignored_s = 0.0

    def check(self, seen: Observation, asked: Setting, ladder: Ladder) -> tuple[Ladder, str] | None:
        """Another ladder and the reason for it, if this one has failed."""
        duration_s = seen.duration_s
        if seen.energy_j is not None:
            self.power_w.add(seen.energy_j / duration_s / self._options.gpus, duration_s)
        if seen.setting is not asked and seen.setting != asked:
            self._unapplied_s += duration_s
        elif asked is not ladder.baseline or not asked.untouched:
            self._unapplied_s = 0.0
        if seen.setting.graphics_mhz and seen.achieved_mhz and ladder.is_clock:
            ignored = seen.achieved_mhz > CLOCK_EXCESS * seen.setting.graphics_mhz
            self._ignored_s = self._ignored_s + duration_s if ignored else 0.0

        if (self._unapplied_s > UNAPPLIED_S or self._ignored_s > IGNORED_S) and ladder.values:
            self._unapplied_s = self._ignored_s = 0.0
            if ladder.is_clock and asked.graphics_mhz is None and ladder.ceiling_cap_w is not None:
                return ladder.without_caps(), "The power limit did not take."
            knob = "clock" if ladder.is_clock else "power limit"
            return ladder.without_its_knob(), f"The {knob} did not take."
        return self._keep_ceiling(seen, ladder)

    def _keep_ceiling(self, seen: Observation, ladder: Ladder) -> tuple[Ladder, str] | None:
        ceiling_w, power_w = self._options.goal.max_power_w, self.power_w.value
        if ceiling_w is None or power_w is None or self.power_w.time_s < POWER_MEMORY_S or not seen.achieved_mhz:
            return None
        if power_w <= POWER_EXCESS * ceiling_w or self.capped(ladder):
            return None
        # Power falls faster than the clock at the top of the range, so a full step would overshoot.
        lower = ladder.held_below(seen.achieved_mhz * (ceiling_w / power_w) ** 0.5)
        if lower is None:
            return None
        self.power_w = Mean(POWER_MEMORY_S)
        return lower, "No power limit keeps the ceiling, so the clock was lowered whenever power passed it."

    def capped(self, ladder: Ladder) -> bool:
        """Whether the card itself keeps the ceiling."""
        ceiling_w = self._options.goal.max_power_w
        limit_w = ladder.ceiling_cap_w or max(self._options.caps_w, default=None)
        if ceiling_w is None or limit_w is None:
            return False
        return limit_w <= ceiling_w
