"""The policy for an idle card: lower its clock, wake on the first sign of work, and charge each wake to the limit.

A card with a model loaded keeps its top clock. The sign of work comes a tenth of a second late, so the work that ends a
gap begins slowly. The time in hand is spent on that at those ages of a gap at which a wake is least likely.
"""

import bisect
import itertools
import math
from collections import deque

from orchestrator.records import Setting
from orchestrator.tuning.ladder import BASELINE, LOWEST_SHARE, Ladder
from orchestrator.tuning.ledger import LedgerEntry, LedgerEstimate, student_widening
from orchestrator.tuning.records import CALM_PERIOD_S, Idling, Observation
from orchestrator.tuning.traits import Mean, bound_share
from orchestrator.tuning.veto import Slack

GAPS_KEPT = 200
SIGN_S = 0.25
"""The longest that work runs before power or utilisation shows it."""
BINDING_S = CALM_PERIOD_S + SIGN_S
"""A parked clock meets any work that comes within this time of its choice."""
FIRST_EXPOSURE_S = 0.3
EXPOSURES_KEPT = 8
"""A wake's exposure is the busy time that ran at the parked clock. The next may be the longest of these last."""
RISING_PERIOD_S = 0.2
MOST_STAKE = 0.8
"""The share of the time in hand that one wake may lose."""
SPEND_OVER_GAPS = 30
"""Time in hand beyond half of an exposure, or owed, is spread over this many wakes."""
ENDS_AHEAD = 8
"""How likely a gap is to end now is judged by so many of the gaps that ended next after this age."""
FIRST_GAP_S = 10.0
"""The longest gap, until there have been some."""
ENOUGH_GAPS = 15
RARE = 0.02
"""The share of the wakes that may pass the limit on the 95th percentile of latency."""
TAIL = 0.95
LEAST_STEP = 0.04
"""The parked clock moves by no less than this share of the top."""
CLOCKED_IDLE = 0.35
VOLTAGE_KNEE = 0.7
"""For choosing a depth: the share of idle power that follows the clock, and where its voltage begins to rise."""
PLANNED_SHARES = (1.0, 0.9, 0.8, VOLTAGE_KNEE, LOWEST_SHARE)
TIME_PRICE = 2.0
"""A lost second is worth this many seconds of the job's mean power, which the learner could have bought with it."""
BETWEEN_SLICES_S = (3.0, 60.0)
"""Parked time between two looks at the idle power at the baseline. It grows as half of the parked time so far."""
SLICE_NOISE = 0.015
"""Of such a look, until there are several. A third of it is taken to be systematic."""
WORTHWHILE_SHARE = 0.25
LEAST_REQUESTS = 20


def _clocked_share(clock_share: float) -> float:
    return clock_share * ((1 + max(0.0, clock_share - VOLTAGE_KNEE)) / (2 - VOLTAGE_KNEE)) ** 2


class IdleAccount:
    """Parked time against idle time at the baseline. Slices are taken within gaps, when the chip is as warm."""

    def __init__(self) -> None:
        self.slices = 0
        self.parked_s = self.lost_s = 0.0
        self._parked_j = self._doubt_j = 0.0
        self._pending_s = 0.0
        """Parked time since the last slice."""
        self.baseline_w = 0.0
        """The idle power in the last slice."""
        self._baseline_j = self._squared_s = self._squared_steps_w = 0.0

    @property
    def slice_is_due(self) -> bool:
        return self._pending_s >= min(max(BETWEEN_SLICES_S[0], self.parked_s / 2), BETWEEN_SLICES_S[1])

    def add_parked(self, time_s: float, power_w: float) -> None:
        self.parked_s += time_s
        self._pending_s += time_s
        self._parked_j += time_s * power_w

    def add_slice(self, power_w: float) -> None:
        if self.slices:
            self._squared_steps_w += (power_w - self.baseline_w) ** 2
        self.slices += 1
        self.baseline_w = power_w
        self._baseline_j += self._pending_s * power_w
        self._squared_s += self._pending_s**2
        self._pending_s = 0.0

    def add_unmeasured(self, time_s: float, power_w: float) -> None:
        """Time in which the clock was changing, or work had begun, and so an unknown part of the power was saved."""
        self._doubt_j += time_s * CLOCKED_IDLE * power_w

    @property
    def saved_j(self) -> float | None:
        return self._baseline_j + self._pending_s * self.baseline_w - self._parked_j if self.slices else None

    @property
    def entry(self) -> LedgerEntry:
        lost_s = LedgerEstimate(self.lost_s, below=self.lost_s)
        if (saved_j := self.saved_j) is None:
            return LedgerEntry(lost_s, LedgerEstimate(above=CLOCKED_IDLE * 2 * self._parked_j), self.lost_s)
        guess_w = SLICE_NOISE * self.baseline_w
        noise_w = math.sqrt((guess_w**2 + self._squared_steps_w / 2) / self.slices) * student_widening(self.slices + 2)
        error_j = math.hypot(noise_w * math.sqrt(self._squared_s + self._pending_s**2), guess_w / 3 * self.parked_s)
        saved = LedgerEstimate(saved_j - self.lost_s * self.baseline_w, believed=error_j, above=self._doubt_j)
        return LedgerEntry(lost_s, saved, self.lost_s)


class Delays:
    """What wakes have cost the requests of a server whose page counts them.

    A wake delays each request by no more than it lost, until the server is next empty. The time that all requests took
    is the number in the server, summed over time.
    """

    def __init__(self) -> None:
        self._lost_s = self._open_s = self._felt_s = self._latency_s = self._present = 0.0
        self._requests = 0.0
        self._stretches = 1

    def add_wake(self, lost_s: float) -> None:
        self._lost_s += lost_s
        self._open_s += lost_s

    def add(self, seen: Observation) -> None:
        if (served := seen.served) is None or served.requests is None or served.running is None:
            return
        self._present = served.present
        self._latency_s += self._present * seen.duration_s
        self._felt_s += self._open_s * served.requests
        self._requests += served.requests
        # The page may have been read just before the work that ended the gap.
        if not self._present and not seen.stirred:
            self._stretches += bool(served.requests)
            self._open_s = 0.0

    def queueing(self, busy_s: float) -> float | None:
        """How many times more a wake adds to the mean latency than to the busy time. None until it is known."""
        if self._requests < LEAST_REQUESTS or not self._latency_s:
            return None
        felt_s = self._felt_s + self._open_s * self._present + FIRST_EXPOSURE_S * self._requests / self._stretches
        return felt_s / (self._lost_s + FIRST_EXPOSURE_S) * busy_s / self._latency_s


class GapLengths:
    """The lengths of the last gaps, and from them how much idle time each age of a gap gives for one wake."""

    def __init__(self) -> None:
        self._in_order_s: deque[float] = deque(maxlen=GAPS_KEPT)
        self._sorted_s: list[float] = []
        self._at_ends_s: list[float] = []
        """`worth_s` at the last choice of each gap, in ascending order."""

    def add(self, gap_s: float) -> None:
        self._in_order_s.append(gap_s)
        self._sorted_s = sorted(self._in_order_s)
        self._at_ends_s = sorted(self.worth_s(max(0.0, one_s - BINDING_S)) for one_s in self._sorted_s)

    def worth_s(self, age_s: float) -> float:
        """Where few gaps were longer, one more is imagined, that lasts as long again."""
        first = bisect.bisect(self._sorted_s, age_s)
        ended = max(ENDS_AHEAD, bisect.bisect(self._sorted_s, age_s + BINDING_S) - first)
        next_s = self._sorted_s[first : first + ended]
        outlasting = len(self._sorted_s) - first - len(next_s)
        idle_s = sum(next_s) - len(next_s) * age_s
        if outlasting:
            return (idle_s + outlasting * (next_s[-1] - age_s)) / len(next_s)
        return (idle_s + age_s) / (len(next_s) + 1)

    def seldom_ends(self, age_s: float) -> bool:
        if len(self._sorted_s) < ENOUGH_GAPS:
            return age_s > 2 * max(self._sorted_s, default=FIRST_GAP_S)
        return self.worth_s(age_s) > self._at_ends_s[-1 - int(RARE * len(self._at_ends_s))]

    def least_yield_s(self, depth: float) -> float:
        """What a step down must yield, for the clock to be this share below the top at the mean wake.

        A step's yield is the idle time for each wake, times the share of the clocked power that it saves for each
        share of the clock.
        """
        steps = sorted(
            (worth_s * (_clocked_share(high) - _clocked_share(low)) / (high - low), high - low)
            for worth_s in self._at_ends_s
            for high, low in itertools.pairwise(PLANNED_SHARES)
        )
        left = depth * len(self._at_ends_s)
        for yield_s, step in reversed(steps):
            if (left := left - step) < 0:
                return yield_s
        return 0.0


class Parking:
    def __init__(self) -> None:
        self.account = IdleAccount()
        self.delays = Delays()
        self.gap_s = 0.0
        """How long the card has been idle. It is 0 while the card works."""
        self.wakes = 0
        self.level: int | None = None
        """What it last asked for. None if the setting is left to the other policies."""
        self._setting: Setting | None = None
        self._idle_s = 0.0
        self._idle_share = Mean(600.0)
        self._gaps = GapLengths()
        self._least_yield_s: float | None = None
        """It is worked out once for each gap."""
        self._stretches_s: deque[float] = deque(maxlen=GAPS_KEPT)
        """The work between two gaps, in the seconds that count towards the limit."""
        self._exposures_s = deque([FIRST_EXPOSURE_S], maxlen=EXPOSURES_KEPT)
        self._counted_s = 0.0
        self._resting_mhz: float | None = None
        self._resting_w = self._parked_w = 0.0
        self._low_mhz: float | None = None
        """The parked clock, until the card is seen to have left it."""
        self._waking = self._stirred = False
        self._rising_s = self._top_mhz = 0.0

    @property
    def is_rising(self) -> bool:
        """Whether work may be running at the parked clock."""
        return self._waking and self._low_mhz is not None

    @property
    def is_resting(self) -> bool:
        return self.gap_s > 0 and not self._stirred

    @property
    def is_worthwhile(self) -> bool:
        """Whether the job idles enough for its time to be better spent on wakes than on slower work."""
        return (self._idle_share.value or 0.0) >= WORTHWHILE_SHARE

    @property
    def keeps_its_clock(self) -> bool:
        """Whether the idle card stays near the top by itself."""
        return (self._resting_mhz or 0.0) > VOLTAGE_KNEE * self._top_mhz

    @property
    def idling(self) -> Idling:
        account = self.account
        return Idling(self._idle_s, self.wakes, account.parked_s, account.saved_j)

    def add(self, seen: Observation, counted_s: float) -> bool:
        """True if the observation was under a setting of ours. `counted_s` is the limit's time so far."""
        ours = self._setting is not None and seen.setting == self._setting
        self._stirred = seen.stirred
        if ours and self.level != BASELINE:
            self._add_parked(seen, self._top_mhz)
        elif self._low_mhz is not None:
            self._add_rise(seen, self._low_mhz, self._top_mhz)
        elif ours and seen.is_idle and not seen.stirred and seen.power_w:
            self.account.add_slice(seen.power_w)
        if seen.is_idle and not seen.stirred and seen.setting.graphics_mhz is None and self._low_mhz is None:
            self._resting_mhz = seen.last_mhz or seen.achieved_mhz
        self._add_time(seen, counted_s)
        self.delays.add(seen)
        return ours

    def _add_time(self, seen: Observation, counted_s: float) -> None:
        self._idle_share.add(float(seen.is_idle and self.gap_s > 0), seen.duration_s)
        if seen.is_idle:
            if not self.gap_s:
                self._stretches_s.append(counted_s - self._counted_s)
            self.gap_s += seen.duration_s
            self._idle_s += seen.duration_s
            self._resting_w = max(seen.power_w or 0.0, self._resting_w if self.level is not None else 0.0)
            self._counted_s = counted_s
        elif self.gap_s:
            self._gaps.add(self.gap_s + (seen.duration_s if seen.stirred else seen.duration_s / 2))
            self.gap_s, self.wakes, self._least_yield_s = 0.0, self.wakes + 1, None

    def _add_parked(self, seen: Observation, top_mhz: float) -> None:
        parked_mhz = self._low_mhz = seen.setting.graphics_mhz or top_mhz
        self._rising_s = 0.0
        if seen.is_idle and not seen.stirred:
            self._waking = False
            if seen.power_w:
                self._parked_w = seen.power_w
                self.account.add_parked(seen.duration_s, seen.power_w)
            return
        exposed_s = seen.duration_s * bound_share(seen)
        if seen.counters.graphics_pct is None:  # utilisation alone comes too late to say
            exposed_s = max(exposed_s, min(seen.duration_s, SIGN_S))
        self._charge(exposed_s, parked_mhz / top_mhz)
        quiet_s = max(0.0, seen.duration_s - SIGN_S) if seen.stirred and self._parked_w else 0.0
        self.account.add_parked(quiet_s, self._parked_w)
        self.account.add_unmeasured(seen.duration_s - quiet_s, seen.power_w or 0.0)

    def _add_rise(self, seen: Observation, low_mhz: float, top_mhz: float) -> None:
        self._rising_s += seen.duration_s
        if not seen.is_idle:
            mean_mhz = min(top_mhz, max(low_mhz, seen.achieved_mhz or 0.0))
            low_share = (top_mhz - mean_mhz) / (top_mhz - low_mhz) if low_mhz < top_mhz else 0.0
            self._charge(seen.duration_s * min(low_share, bound_share(seen)), low_mhz / top_mhz)
        self.account.add_unmeasured(min(seen.duration_s, RISING_PERIOD_S), seen.power_w or 0.0)
        asked_mhz = seen.setting.graphics_mhz or math.inf
        if (seen.last_mhz or seen.achieved_mhz or 0.0) > 1.01 * low_mhz or asked_mhz <= low_mhz or self._rising_s > 3:
            self._low_mhz, self._waking = None, False

    def _charge(self, exposed_s: float, clock_share: float) -> None:
        if not self._waking:
            self._exposures_s.append(0.0)
        self._waking = True
        self._exposures_s[-1] += exposed_s
        self.account.lost_s += exposed_s * (1 - clock_share)
        self.delays.add_wake(exposed_s * (1 - clock_share))

    def stake_s(self, slack: Slack, serves: bool) -> float:
        """The time that the wake may lose.

        If the job `serves`, all but the rarest wakes cost no more than the limit's share of a long stretch of work, so
        that the limit holds for the 95th percentile of latency as well as for its mean.
        """
        stretches_s = self._stretches_s
        if self._least_yield_s is None:
            exposure_s = sum(self._exposures_s) / len(self._exposures_s)
            spare_s = (slack.in_hand_s - self._longest_exposure_s / 2) / SPEND_OVER_GAPS
            each_s = slack.rate * sum(stretches_s) / len(stretches_s) + spare_s
            self._least_yield_s = self._gaps.least_yield_s(each_s / exposure_s) if exposure_s else 0.0
        stake_s = MOST_STAKE * slack.in_hand_s
        if not serves or self._gaps.seldom_ends(self.gap_s):
            return stake_s
        return min(stake_s, slack.rate * sorted(stretches_s)[int(TAIL * (len(stretches_s) - 1))])

    @property
    def _longest_exposure_s(self) -> float:
        """A wake cannot slow more work than comes before the next gap."""
        if len(self._stretches_s) < ENOUGH_GAPS:
            return max(self._exposures_s)
        return min(max(self._exposures_s), max(itertools.islice(reversed(self._stretches_s), ENOUGH_GAPS)))

    def _best_level(self, ladder: Ladder, stake_s: float, mean_w: float) -> int | None:
        top_mhz, exposure_s = self._top_mhz, self._longest_exposure_s
        resting_share = min(1.0, (self._resting_mhz or top_mhz) / top_mhz)
        clocked_w = CLOCKED_IDLE * self._resting_w
        at_stake_j = clocked_w * self._gaps.worth_s(self.gap_s)
        wake_j = max(TIME_PRICE * mean_w * exposure_s, clocked_w * (self._least_yield_s or 0.0))
        best, best_j = None, 0.0
        for level, clock_mhz in enumerate(ladder.values):
            share = clock_mhz / top_mhz
            if exposure_s * (1 - share) > stake_s:
                break
            gain_j = at_stake_j * (_clocked_share(resting_share) - _clocked_share(share)) - wake_j * (1 - share)
            if gain_j > best_j and share <= resting_share - LEAST_STEP:
                best, best_j = level, gain_j
        held = self.level
        if best is not None and held is not None and BASELINE < held < best:
            return best if ladder.values[held] - ladder.values[best] >= LEAST_STEP * top_mhz else held
        return best

    def propose(self, ladder: Ladder, stake_s: float, mean_w: float, above: int = BASELINE) -> int | None:
        """The level for the card at rest, if there is a better one than `above`. `mean_w` is the job's mean power."""
        self._top_mhz = ladder.top_mhz or ladder.values[0]
        level = self._best_level(ladder, stake_s, mean_w) if stake_s > 0 else None
        if level is not None and level <= above:
            level = None
        if level is not None and self.account.slice_is_due:
            level = BASELINE
        self.level, self._setting = level, None if level is None else ladder.setting(level)
        return level

    def withdraw(self) -> None:
        self.level = self._setting = None
