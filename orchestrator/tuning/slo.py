"""The policy for a server with percentile objectives, and the account of what it saves.

The share of requests that may be late is a budget. Percentiles are a late signal, so they only move a resting clock
slowly. The queue is an early one, and raises the clock from there at once.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.tuning.goals import BACK_OFF, RECOVERY_S
from orchestrator.tuning.ladder import BASELINE, Ladder
from orchestrator.tuning.ledger import LedgerEntry, LedgerEstimate, student_widening
from orchestrator.tuning.records import Latencies, Observation, Served, Slo, SloResult
from orchestrator.tuning.rounds import GOLDEN, Rate
from orchestrator.tuning.traits import Mean

DEEPEST = 1.05
"""The log of the top clock over the lowest that is used. A lower one saves little, and can make a KV cache thrash."""
STEP = 0.012
"""The resting depth grows by this for each late request that the objective allows, and falls by it for each that is."""
EARLY_GAIN = 5.0
EARLY_LATE = 6.0
"""The first steps are larger by EARLY_GAIN times, and by half of that once EARLY_LATE late ones have been allowed."""
KNEE_DEPTHS = (0.25, 0.45)
KNEE_SHARES = (1.6, 0.55)
"""Between these depths the voltage stops falling, and a late request buys much less. So the first share of the budget
is aimed at above them, while any is in hand, and the second below."""
FAST_RATE_HZ = 0.03
"""The depth grows by this each second while hardly any request comes near its threshold."""
LIGHT_LOAD = 0.6
LOAD_MEMORY_S = 60.0
SPARE_GAIN = 4.0
"""A card that is less busy than LIGHT_LOAD even in its bursts holds few requests at once, and hides no backlog. With
all of that share to spare, the depth grows faster by SPARE_GAIN times, and may pass DEEPEST by 1."""
MOST_RISE_HZ = 0.06
"""It falls by no more than this each second, since the late requests that follow are still the old clock's."""
SETTLING = 1000.0
LEAST_GAIN = 0.15
ALARM = 4.0
"""A steady clock saves most, so steps shrink towards LEAST_GAIN once SETTLING late requests have been allowed. They do
not while ALARM times too many are late, or the objective is being missed."""
RESERVE = 0.03
RECENT_S = 10.0
LEAST_RECENT = 10
BUDGET_OVER = 0.5
"""Budget in hand, or owed, is spread over this share of the requests so far."""
OVERDRAFT = 0.005
"""Once this share of all requests is late beyond the budget, more lateness sends the GPU to the baseline."""
QUEUE_SHARES = (0.25, 0.85)
"""The clock rises to the top as the queue would take from one to the other of the tightest threshold to serve."""
PATIENCE = 2.0
SMALL_BUDGET = 3.0
"""Those shares grow by up to PATIENCE times themselves while a budget of well over SMALL_BUDGET requests is unused."""
URGENCY = 5.0
URGENT_DEBT = 0.015
"""They shrink while the budget is overdrawn, to 1 / (1 + URGENCY) once URGENT_DEBT of all requests are owed."""
SHORT_QUEUE = 3
"""A server that meets its objective serves at least this many within that threshold."""
LONGEST_WAIT_S = 5.0
"""That threshold, where no objective counts the wait."""
BOOST_DECAY_S = 1.5
LEAST_STEPS = 3
"""The clock is lowered by no fewer levels, so that it is not set at every observation."""
SILENT_S = 3.0
"""With no page for this long, the GPU goes to the baseline."""
MOST_UNREAD = 0.05
"""No objective is said to be met if the page told nothing of this share of the work, and of 2 × SILENT_S."""
LULLS_KEPT = 20
LULL_PATIENCE = 2.0
"""Some servers count a request only at its end. A page has frozen once the card has worked this many times as long
as it lately has between two changes of the page."""
SURGE = 1.5
SURGE_REQUESTS = 2
SURGE_S = 1.5
PEAK_MEMORY_S = 600.0
"""Arrivals over SURGE_S are a surge if they pass their earlier peak SURGE times, and by so many requests more."""
SATURATED = 0.85
"""A card that is less busy than this owes its resting clock to a light load, so a surge sends that back to the top."""
STANDING_QUEUE = 0.1
"""The resting clock is not lowered while the queue would take this share of the tightest threshold to serve."""
WAKE_SHARE = 0.2
"""A wake may cost this share of the tightest threshold."""
SETTLE_S = 1.0
BLOCK_S = (1.9, 4.0)
BLOCK_SHARE = 0.008
"""A block at the baseline lasts this share of the time so far, within those bounds."""
BETWEEN_BLOCKS_S = (25.0, 400.0)
"""Blocks at the baseline are half of the time so far apart, within these bounds."""
LEAST_BLOCKS = 5
LEAST_IDLE_S = 0.05
"""Even a server that never idles is given this much, or blocks that are all alike would leave the line to chance."""
ALIKE = 0.005
"""Kinds of work whose mix differs by less than this among the blocks cannot be told apart."""
MOST_SAVED = 1.5
"""For each joule that was used."""
CARRY_OVER = 0.02
"""A block begins with the batches of a lower clock. This share of the baseline's energy is allowed for that."""


@dataclass
class _Budget:
    """One objective's requests so far. Where it is on the time between tokens, tokens stand for requests."""

    slo: Slo
    count: float = 0.0
    late: float = 0.0
    unavoidable: float = 0.0
    """Those that were late although the clock had been at the baseline for as long as they may take."""
    edge_s: float | None = None
    recent_count: float = 0.0
    recent_near: float = 0.0
    recent_late: float = 0.0

    @property
    def allowed(self) -> float:
        return 1 - self.slo.percentile / 100

    @property
    def in_hand(self) -> float:
        return self.allowed * self.count - self.late

    @property
    def patience(self) -> float:
        """The factor on QUEUE_SHARES."""
        if self.in_hand < 0:
            return 1 / (1 + URGENCY * min(1.0, -self.in_hand / self.count / URGENT_DEBT))
        budget = self.allowed * self.count
        return 1 + PATIENCE * max(0.0, budget - 2 * self.late) / (budget + SMALL_BUDGET)

    @property
    def has_room(self) -> bool:
        return self.recent_count >= LEAST_RECENT and self.recent_near <= self.allowed * self.recent_count

    @property
    def is_missed_now(self) -> bool:
        return (
            self.in_hand < -min(OVERDRAFT, self.allowed / 2) * self.count
            and self.recent_late > self.allowed * self.recent_count
        )

    def add(self, new: Latencies, duration_s: float, at_top: bool) -> None:
        self.count, self.late, self.edge_s = self.count + new.total, self.late + new.late, new.edge_s
        self.unavoidable += new.late if at_top else 0.0
        kept = math.exp(-duration_s / max(RECENT_S, 2 * self.slo.threshold_s)) if new.total else 1.0
        if self.recent_count < 2 * LEAST_RECENT:
            kept = 1.0
        self.recent_count = kept * self.recent_count + new.total
        self.recent_near = kept * self.recent_near + new.near
        self.recent_late = kept * self.recent_late + new.late

    def step(self, new: Latencies, duration_s: float, at_top: bool, depth: float, spare: float) -> float:
        """How much deeper these requests say that the resting clock may go."""
        target = (1 - RESERVE) * self.allowed + (self.in_hand - RESERVE * self.allowed * self.count) / max(
            BUDGET_OVER * self.count, 5 / self.allowed
        )
        past_knee = min(max((depth - KNEE_DEPTHS[0]) / (KNEE_DEPTHS[1] - KNEE_DEPTHS[0]), 0.0), 1.0)
        share = KNEE_SHARES[0] + past_knee * (KNEE_SHARES[1] - KNEE_SHARES[0])
        target = (share if self.in_hand > 0 else min(share, 1.0)) * min(max(target, 0.0), 2 * self.allowed)
        fastest = FAST_RATE_HZ * duration_s / math.sqrt(max(1.0, self.slo.threshold_s / 3))
        fastest *= 1 + SPARE_GAIN * spare * self.has_room
        # With many requests a second, one late one says little.
        expected = max(1.0, self.allowed * self.recent_count / 2)
        change = STEP * (target * new.total - (0.0 if at_top and self.in_hand > 0 else new.late)) / expected
        if self.recent_late <= ALARM * self.allowed * self.recent_count and not self.is_missed_now:
            change *= max(LEAST_GAIN, SETTLING / (SETTLING + self.allowed * self.count))
        change *= 1 + EARLY_GAIN * EARLY_LATE / (EARLY_LATE + self.allowed * self.count)
        if self.has_room and new.total:
            change = max(change, fastest if self.in_hand >= 0 else fastest / 4)
        return min(max(change, -MOST_RISE_HZ * duration_s / max(1.0, self.slo.threshold_s / 3)), fastest)

    def result(self, unread_s: float) -> SloResult:
        met_pct = 100 * (1 - self.late / self.count) if self.count else None
        return SloResult(self.slo.text, self.slo.percentile, met_pct, round(self.count), self.edge_s, unread_s)


class SloAccount:
    """The energy that the same tokens would have taken, from a line through short blocks at the baseline."""

    def __init__(self) -> None:
        self.blocks: deque[list[float]] = deque(maxlen=500)
        """Each is its seconds, tokens generated, tokens read and joules."""
        self._totals = [0.0] * 4
        self._block = [0.0] * 4
        self._idle, self._idle_at_baseline = Rate(), Rate()
        self._count = 0
        self._time_s = self._due_s = self._settled_s = 0.0

    @property
    def wants_baseline(self) -> bool:
        return self._time_s >= self._due_s

    def add(self, seen: Observation, at_baseline: bool) -> None:
        self._time_s += seen.duration_s
        settled = self._settled_s >= 0.9 * SETTLE_S
        self._settled_s = self._settled_s + seen.duration_s if at_baseline else 0.0
        if seen.energy_j is None:
            return
        if seen.is_idle and not seen.stirred:
            (self._idle_at_baseline if at_baseline and settled else self._idle).add(seen.energy_j, seen.duration_s)
        served = seen.served or Served()
        counted = sum(new.total for new in served.latencies if new) if seen.work is None else seen.work
        row = (seen.duration_s, counted, served.prompt_tokens, seen.energy_j)
        self._totals = [total + value for total, value in zip(self._totals, row, strict=True)]
        if self.wants_baseline and at_baseline and settled:
            self._block = [total + value for total, value in zip(self._block, row, strict=True)]
        if self._block[0] >= min(max(BLOCK_S[0], BLOCK_SHARE * self._time_s), BLOCK_S[1]):
            self.blocks.append(self._block)
            self._block, self._count = [0.0] * 4, self._count + 1
            between_s = min(max(BETWEEN_BLOCKS_S[0], self._time_s / 2), BETWEEN_BLOCKS_S[1])
            self._due_s = self._time_s + between_s * (0.75 + 0.5 * (self._count * GOLDEN % 1))

    def entry(self, parked_s: float, idle_w: float) -> LedgerEntry | None:
        """None until the blocks are enough to say how well they agree. `idle_w` is that of the baseline, or else 0.

        Blocks that all met a backlog cannot show that the baseline would have ended it sooner and then idled. So the
        line also goes through idle time, with the weight that idling has had. That overlooks how much more small
        batches cost, so the interval reaches up to the line that all but ignores it.
        """
        if len(self.blocks) < LEAST_BLOCKS:
            return None
        idle_w = idle_w or self._idle_at_baseline.value or self._idle.value or 0.0
        idling = (parked_s + self._idle.over + self._idle_at_baseline.over) / self._totals[0]
        idle_s = math.sqrt(idling * sum(block[0] ** 2 for block in self.blocks))
        most_j, saved_j = (self._saved_j(time_s, idle_w) for time_s in (LEAST_IDLE_S, max(LEAST_IDLE_S, idle_s)))
        if saved_j is None:
            return None
        return LedgerEntry(saved_j=saved_j._replace(above=max(0.0, (most_j or saved_j).value - saved_j.value)))

    @property
    def unmeasured(self) -> LedgerEntry:
        """In place of `entry`, no saving, and room for the most that is likely."""
        return LedgerEntry(saved_j=LedgerEstimate(above=MOST_SAVED * self._totals[3]))

    def _saved_j(self, idle_s: float, idle_w: float) -> LedgerEstimate | None:
        import numpy as np

        table, totals = np.array([*self.blocks, [idle_s, 0.0, 0.0, idle_s * idle_w]]), np.array(self._totals[:3])
        scales = np.maximum(np.linalg.norm(table[:, :3], axis=0), 1.0)
        terms, totals, energies_j = table[:, :3] / scales, totals / scales, table[:, 3]
        weights = totals @ np.linalg.pinv(terms, ALIKE)
        if not np.allclose(weights @ terms, totals, rtol=CARRY_OVER):  # no block has had such work
            return None
        fit, _, rank, _ = np.linalg.lstsq(terms, energies_j, ALIKE)
        freedom = len(table) - int(rank)
        noise_j = math.sqrt(((energies_j - terms @ fit) ** 2).sum() / freedom) * student_widening(freedom)
        baseline_j = float(weights @ energies_j)
        error_j = math.hypot(noise_j * float(np.linalg.norm(weights)), CARRY_OVER * baseline_j)
        return LedgerEstimate(baseline_j - self._totals[3], believed=error_j)


class _Arrivals:
    """How fast requests come, by those that ended and the change in those that are present."""

    def __init__(self) -> None:
        self._time_s = self._present = self._rate_hz = self._peak_hz = 0.0
        self._latest: deque[tuple[float, float]] = deque()
        """Times and rates that do not count towards the peak yet, or a surge would raise it as it grew."""

    def is_surging(self, served: Served, duration_s: float) -> bool:
        came = (served.requests or 0.0) + served.present - self._present
        self._rate_hz = math.exp(-duration_s / SURGE_S) * self._rate_hz + came / SURGE_S
        self._time_s, self._present = self._time_s + duration_s, served.present
        self._peak_hz *= math.exp(-duration_s / PEAK_MEMORY_S)
        self._latest.append((self._time_s, self._rate_hz))
        while self._latest[0][0] < self._time_s - 2 * SURGE_S:
            self._peak_hz = max(self._peak_hz, self._latest.popleft()[1])
        is_known = self._time_s > 6 * SURGE_S
        return is_known and bool(served.waiting) and self._rate_hz > SURGE * self._peak_hz + SURGE_REQUESTS / SURGE_S


class _Freshness:
    """Whether a page that answers still follows its server."""

    def __init__(self) -> None:
        self.last = Served()
        self._lull_s = 0.0
        self._lulls_s = deque([0.0], maxlen=LULLS_KEPT)

    def is_stale(self, served: Served, seen: Observation) -> bool:
        last, self.last = self.last, served
        if served.has_counted or (served.waiting, served.running) != (last.waiting, last.running):
            self._lulls_s.append(self._lull_s)
            self._lull_s = 0.0
            return False
        self._lull_s += 0.0 if seen.is_idle else seen.duration_s
        if served.running == 0 and not served.waiting:  # it denies the work
            return not seen.is_idle or self._lull_s > SILENT_S
        return self._lull_s > LULL_PATIENCE * max(self._lulls_s) and (not seen.is_idle or self._lull_s > SILENT_S)


class SloPolicy:
    def __init__(self, slos: Sequence[Slo]) -> None:
        self.account = SloAccount()
        self._budgets = [_Budget(slo) for slo in slos]
        self._wait_s = min((slo.threshold_s for slo in slos if slo.counts_waiting), default=LONGEST_WAIT_S)
        self._depth = self._boost = 0.0
        self._served_hz = Mean()
        self._load = Mean(LOAD_MEMORY_S)
        """The card's busy share. Like the rate of serving it is a mean over the busy time, so bursts decide it."""
        self._arrivals, self._freshness = _Arrivals(), _Freshness()
        self._deepest_allowed = math.inf
        self._at_top_s = 0.0
        """Since the baseline ended any queue that a lower clock had left to it."""
        self._inherits_queue = False
        self._silent_s = math.inf
        self._worked_s = self._unread_s = self._lost_s = 0.0
        """The card's working time, that since the last page, and that of which no later page told."""
        self._level = BASELINE

    def _add_time(self, seen: Observation, at_baseline: bool) -> None:
        is_drained = seen.served is not None and not seen.served.waiting
        self._inherits_queue = not at_baseline or (self._inherits_queue and not is_drained)
        self._at_top_s = 0.0 if self._inherits_queue else self._at_top_s + seen.duration_s
        self._boost *= math.exp(-seen.duration_s / BOOST_DECAY_S)
        self._silent_s += seen.duration_s
        self._deepest_allowed += seen.duration_s / RECOVERY_S
        if not seen.is_idle and self._silent_s < math.inf:
            self._worked_s += seen.duration_s
            self._unread_s += seen.duration_s

    def _hear(self, served: Served, was_serving: bool) -> None:
        """A page that comes back counts the requests of its absence, unless its server has started again."""
        has_gone_on = (was_serving and served.requests is not None) or any(
            new and new.total for new in served.latencies
        )
        if not self.is_heard and not has_gone_on:
            self._lost_s += self._unread_s
        self._silent_s = self._unread_s = 0.0

    def add(self, seen: Observation, at_baseline: bool) -> None:
        self._add_time(seen, at_baseline)
        was_serving = self._freshness.last.present > 0
        if (served := seen.served) is None or self._freshness.is_stale(served, seen):
            return
        if busy_s := seen.busy_share * seen.duration_s:
            self._load.add(seen.busy_share, busy_s)
            is_timed = served.requests is not None and self.is_heard
            self._served_hz.add((served.requests or 0.0) / busy_s if is_timed else None, busy_s)
        load = self._load.value or 1.0
        steps, spare = [], max(0.0, 1 - load / LIGHT_LOAD)
        for budget, new in zip(self._budgets, served.latencies, strict=False):
            if new is not None:
                at_top = self.is_heard and self._at_top_s >= budget.slo.threshold_s + seen.duration_s
                budget.add(new, seen.duration_s, at_top)
                steps.append(budget.step(new, seen.duration_s, at_top, self._depth, spare))
        queue_share = (served.waiting or 0.0) / max((self._served_hz.value or 0.0) * self._wait_s, SHORT_QUEUE)
        if len(steps) == len(self._budgets):
            self._hear(served, was_serving)
            step = min(*steps, 0.0) if queue_share > STANDING_QUEUE else min(steps)
            self._depth = min(max(self._depth + step, 0.0), DEEPEST + spare, self._deepest_allowed)
        if self._arrivals.is_surging(served, seen.duration_s) and load < SATURATED:
            self._depth = 0.0
        if served.waiting:
            low, high = (share * min(one.patience for one in self._budgets) for share in QUEUE_SHARES)
            self._boost = min(max(self._boost, (queue_share - low) / (high - low)), 2.0)

    def back_off(self) -> None:
        """The clock in force broke a requirement."""
        self._depth = self._deepest_allowed = BACK_OFF * self._depth

    @property
    def is_heard(self) -> bool:
        return self._silent_s <= SILENT_S

    @property
    def holds_back(self) -> str | None:
        """Why the GPU must be at the baseline, if it must."""
        if not self.is_heard:
            return "the objectives cannot be read"
        missed = next((budget for budget in self._budgets if budget.is_missed_now), None)
        return f"{missed.slo.text} is being missed" if missed else None

    @property
    def wake_stake_s(self) -> float:
        """A wake makes only a few tokens late, so an objective on each token binds only once its budget is spent."""
        spent_s = [budget.slo.threshold_s for budget in self._budgets if budget.in_hand <= 0]
        return 0.0 if self.holds_back else WAKE_SHARE * min([self._wait_s, *spent_s])

    def level(self, ladder: Ladder) -> int:
        """The deepest that the objectives allow now."""
        if self.holds_back or not ladder.values:
            return BASELINE
        least = ladder.values[0] * math.exp(-self._depth * max(0.0, 1 - self._boost))
        level = max((level for level, value in enumerate(ladder.values) if value >= least), default=0)
        if not level or not 0 <= level - self._level < LEAST_STEPS:
            self._level = level or BASELINE
        return self._level

    def results(self) -> tuple[SloResult, ...]:
        unread_s = self._lost_s + self._unread_s
        is_much = unread_s > max(2 * SILENT_S, MOST_UNREAD * self._worked_s)
        return tuple(budget.result(unread_s if is_much else 0.0) for budget in self._budgets)

    def notes(self) -> list[str]:
        notes = []
        for budget in self._budgets:
            slo, edge_s = budget.slo, budget.edge_s
            if edge_s is not None and edge_s < slo.threshold_s * (1 - 1e-9):
                notes.append(
                    f"{slo.text}: the histogram has no bucket that ends there, so requests over {1000 * edge_s:g} ms "
                    "counted as late."
                )
            if budget.unavoidable > budget.allowed * budget.count:
                notes.append(f"{slo.text} is missed even at the baseline. The GPU stayed there while it was.")
        return notes
