"""A goal of `best`, in the terms that the tuner works in."""

from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.spec.rules import Rule
from orchestrator.tuning.records import Observation, Options
from orchestrator.tuning.traits import Mean

JUDGED_OVER_S = 5.0
"""One observation's power and pace are too rough to hold a rule to."""
BACK_OFF = 0.7
RECOVERY_S = 3000.0
"""A broken requirement limits the depth to BACK_OFF of what broke it. The limit then rises by 1/RECOVERY_S a second."""
LOWERED = {
    "energy": (1, 0),
    "energy_per_unit_j": (1, 0),
    "edp": (1, 1),
    "ed2p": (1, 2),
    "power": (1, -1),
    "time": (0, 1),
}
RAISED = {"units_per_s": (0, 1)}
"""Each objective as powers of energy and time, for a fixed amount of work."""


class Objective(NamedTuple):
    energy: float
    time: float
    """The weights of log energy and log time in what is minimised."""
    limit: float
    """The slowdown allowed, as a share."""


def aim_of(options: Options, server: bool = False) -> Objective:
    goal = options.goal
    weights = (RAISED if goal.maximize else LOWERED).get(goal.objective)
    if weights is None:
        raise InputError(
            f"A running job cannot be tuned to {'maximize' if goal.maximize else 'minimize'} {goal.objective!r}. "
            f"Minimize one of {', '.join(LOWERED)}, and put limits on other metrics in --require."
        )
    if server and goal.objective == "power":
        weights = LOWERED["energy"]
    return Objective(*weights, options.max_slowdown_pct / 100)


class Requirements:
    """The goal's `require`, judged on the latest value of each name."""

    def __init__(self, options: Options) -> None:
        self.rules = [Rule(text) for text in options.goal.require]
        self.gpus = options.gpus
        self._values: dict[str, float] = {}
        self._power_w, self._units_per_s = Mean(JUDGED_OVER_S), Mean(JUDGED_OVER_S)

    @property
    def unmet(self) -> str | None:
        """A rule that does not hold, or that cannot be judged yet."""
        return next((rule.text for rule in self.rules if not rule.holds(self._values)), None)

    @property
    def unknown_names(self) -> list[str]:
        """Those that the rules use, and that have never had a value."""
        return sorted({name for rule in self.rules for name in rule.names} - self._values.keys())

    def update(self, seen: Observation) -> None:
        for mean, amount in ((self._power_w, seen.energy_j), (self._units_per_s, seen.work)):
            mean.add(None if amount is None else amount / seen.duration_s, seen.duration_s)
        power_w, units_per_s = self._power_w.value, self._units_per_s.value
        own = {
            "power_w": power_w and power_w / self.gpus,
            "units_per_s": units_per_s,
            "energy_per_unit_j": power_w / units_per_s if power_w and units_per_s else None,
            "achieved_mhz": seen.achieved_mhz,
            "utilization_pct": seen.gpu_util_pct,
        }
        self._values.update({name: value for name, value in own.items() if value is not None})
        self._values.update(seen.metrics or {})
