"""The veto, which holds every policy's proposal to the limit, and the guards that see whether settings take."""

import math
from typing import NamedTuple

from orchestrator.records import Setting
from orchestrator.tuning.kind import Evidence
from orchestrator.tuning.ladder import Ladder
from orchestrator.tuning.ledger import LedgerEntry
from orchestrator.tuning.records import CALM_PERIOD_S, JobKind, Observation, Options, Peers
from orchestrator.tuning.rounds import Rate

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
CLOCK_SETTLE_S = 0.2
"""The least that a change of clock is given, since the sensors refresh only every 100 ms."""
CAP_SETTLE_S = 2.0
"""A new cap can take 1.9 s to act. The clock wanders under a cap, so it cannot show that it has acted sooner."""
UNSEEN_S = 3.0
"""A change that has shown nothing after this long changes nothing, as when the card's own limit holds the clock."""
CLOCK_STEP = 0.004
"""A clock has moved when it differs by this share, which is less than any card's step."""
CAUTION = 2.0
LEAST_CAUTION = 0.3
"""Plans keep the estimate CAUTION errors below the limit plus its grace, and LEAST_CAUTION errors below the limit."""
TOLERANCE = 0.005
"""The top of the slowdown's interval may pass the limit by half a point, or by a tenth of a limit under 5%."""
PLANNED_TOLERANCE = 0.8
"""Plans use this share of it, so that the veto seldom has to act."""
RESERVE = 0.01
"""Plans leave this share of the limit unspent, even where the time lost is known exactly."""


class Settling:
    """When the setting in force took effect. A clock can take 0.5 s, so it is waited for until it is seen."""

    def __init__(self) -> None:
        self._setting = Setting()
        self._changed_s = self._settled_s = -math.inf
        self._earlier_mhz: float | None = None
        self._held_mhz: float | None = None
        """The clock at which the setting before held the card, if it is now free to rise."""

    def add(self, seen: Observation) -> float:
        """Infinite while the setting has not been seen to take effect."""
        setting, before = seen.setting, self._setting
        if setting is not before and setting != before:
            self._setting, self._changed_s, self._settled_s = setting, seen.start_s, math.inf
            self._held_mhz = None
            raised = (setting.graphics_mhz or math.inf) > (before.graphics_mhz or math.inf)
            if raised and (self._earlier_mhz or 0.0) * CLOCK_EXCESS >= (before.graphics_mhz or 0.0):
                self._held_mhz = self._earlier_mhz
            if setting.power_limit_w != before.power_limit_w:
                self._settled_s = seen.start_s + CAP_SETTLE_S
        clock_mhz = self._earlier_mhz = seen.last_mhz or seen.achieved_mhz
        if self._settled_s == math.inf and (self._shows(clock_mhz) or seen.end_s - self._changed_s >= UNSEEN_S):
            self._settled_s = max(seen.end_s, self._changed_s + CLOCK_SETTLE_S)
        return self._settled_s

    def _shows(self, clock_mhz: float | None) -> bool:
        if clock_mhz is None:
            return False
        if self._held_mhz:
            return clock_mhz > self._held_mhz * (1 + CLOCK_STEP)
        return clock_mhz <= (self._setting.graphics_mhz or math.inf) * (1 + CLOCK_STEP)


class Guards:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.ceiling_broken = False
        self._power = Rate()
        self._unapplied_s = 0.0
        self._ignored_s = self._asked_mhz = 0.0

    def check(self, seen: Observation, asked: Setting, ladder: Ladder) -> tuple[Ladder, str] | None:
        """Another ladder and the reason for it, if this one has failed."""
        watched_s = min(seen.duration_s, CALM_PERIOD_S)  # after a long silence the lease may have ended unseen
        if seen.setting is not asked and seen.setting != asked:
            self._unapplied_s += watched_s
        elif not asked.untouched:
            self._unapplied_s = 0.0
        if seen.setting.graphics_mhz and seen.achieved_mhz and ladder.is_clock:
            # A clock that is lowered step by step trails its setting, so it is held to the first of them.
            self._asked_mhz = max(seen.setting.graphics_mhz, self._asked_mhz if self._ignored_s else 0.0)
            ignored = min(seen.achieved_mhz, seen.last_mhz or math.inf) > CLOCK_EXCESS * self._asked_mhz
            self._ignored_s = self._ignored_s + watched_s if ignored else 0.0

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


def tolerance(limit: float) -> float:
    return min(TOLERANCE, limit / 10)


class Slack(NamedTuple):
    """What the job may still lose. For a server, seconds are those of the GPU's work, before any queueing."""

    job_s: float
    """The time so far that counts towards the limit."""
    rate: float
    """The share of each further second that may be lost."""
    grace: float
    in_hand_s: float
    """What plans may spend beyond that. It is negative while too much may have been lost."""
    until_veto_s: float
    """The same, up to the point at which the veto acts."""
    steady: bool
    """Whether time saved up may not be spent at once. A request would feel all of it, and so would another rank."""

    @property
    def steady_loss(self) -> float:
        return self.rate + self.grace

    def forbids(self, loss: float, period_s: float) -> bool:
        """Whether a setting that may lose this share of the time must not be in force for the next observation."""
        if self.steady and loss > self.steady_loss * (2 - PLANNED_TOLERANCE):
            return True
        return (loss - self.rate) * period_s > self.until_veto_s


def allowance(entry: LedgerEntry, evidence: Evidence, limit: float, queueing: float | None) -> Slack:
    """`queueing` multiplies what is lost next. It is None for a batch job, and where latency is measured."""
    server = evidence.kind is JobKind.REQUESTS
    job_s = evidence.busy_s if server else evidence.earning_s
    steady, queueing = queueing is not None or evidence.peers is not Peers.NONE, queueing or 1.0
    rate, most = limit / (1 + limit), (limit + tolerance(limit)) / (1 + limit + tolerance(limit))
    grace = PLANNED_TOLERANCE * (most - rate)
    lost_s, error_s = entry.lost_s.value, entry.error(entry.lost_s)
    margin_s = max(LEAST_CAUTION * error_s, CAUTION * error_s + entry.lost_s.above - grace * job_s)
    planned_s = max(lost_s + RESERVE * rate * job_s, min(lost_s + margin_s, entry.most_lost_s))
    return Slack(
        job_s=job_s,
        rate=rate / queueing,
        grace=grace / queueing,
        in_hand_s=(rate * job_s - planned_s) / queueing,
        until_veto_s=(most * job_s - entry.charged_s) / queueing,
        steady=steady,
    )


def limit_kept(slowdown_ci_pct: tuple[float, float], limit: float) -> bool | None:
    """None if the interval lies across the limit."""
    low_pct, high_pct = slowdown_ci_pct
    if high_pct <= 100 * (limit + tolerance(limit)):
        return True
    return False if low_pct > 100 * limit else None
