"""One phase under tuning: what it has been through, what is believed of it, and its account in the ledger."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from orchestrator.meter.activity import Signal
from orchestrator.tuning import ranks
from orchestrator.tuning.drift import PastSlowdown, Stay
from orchestrator.tuning.goals import BACK_OFF, RECOVERY_S
from orchestrator.tuning.kind import ALWAYS, Evidence
from orchestrator.tuning.ladder import BASELINE, Ladder
from orchestrator.tuning.ledger import (
    GUESSED_FREEDOM,
    BeliefAccount,
    Ledger,
    LedgerEstimate,
    effect_of,
    student_widening,
)
from orchestrator.tuning.records import PERIOD_S, JobKind, Observation, Options, Peers, PhaseSummary
from orchestrator.tuning.rounds import GOLDEN, Contrast, Design, Gaps, JudgedObservation, Round, Tolerance, contrast
from orchestrator.tuning.signals import LEAST_DRAM_PCT, SignalVerdict, systematic_error
from orchestrator.tuning.traits import OVERDUE, Mean, Traits, bound_share
from orchestrator.tuning.veto import CAP_SETTLE_S, CAUTION

if TYPE_CHECKING:
    import numpy as np

    from orchestrator.tuning.belief import Belief, Residual
    from orchestrator.tuning.budget import PhaseDemand

WATCH_S = 1.0
"""The least time at the baseline from which a phase's signal, clock and power are judged."""
SLICE_S = (1.5, 15.0)
SERVER_SLICE_S = 5.0
UNEVEN_SLICE_S = (2.0, 10.0)
UNEVEN_SLICE_SHARE = 0.02
"""Uneven work changes its mix over seconds, so its slices grow with this share of its time, within those bounds."""
SPELL_S = 1.0
"""For about how long uneven work stays alike."""
SLICE_NOISE = 0.04
"""Slices grow until the scatter within them adds no more than this to a comparison."""
ALARM = 4.0
"""A comparison this many deviations slower than expected cancels its hold."""
MOST_CUT_SHORT = 4
BURSTIEST = 0.5
"""A cap binds on the draw while the card is busy, which is taken to be at most the mean over this."""
LEAST_CHANGE = 0.08
"""A hold ends when pace or power moves by this share and by ALARM deviations."""
CLOCK_MOVED = 0.05
POWER_MOVED = 0.15
"""When the baseline has moved by this share, every level means something else, and the belief starts again."""
STEADY_CLOCK = 0.003
RETRY_S = (20.0, 600.0)
"""A belief that no level is worth taking is dropped after as long again as the phase had run, within these bounds."""
SHORT_STEP_S = 1.0
"""Counted work can be timed around a stall only if it is reported this often."""


def _moved(now: float, then: float, share: float) -> bool:
    return abs(math.log(now / then)) > share


class Learner:
    def __init__(self, ladder: Ladder, options: Options, evidence: Evidence, ledger: Ledger) -> None:
        self._ladder, self._options, self._evidence, self._ledger = ladder, options, evidence, ledger
        self._server = evidence.kind is JobKind.REQUESTS
        self._peers = evidence.peers
        self.traits = Traits(self._server)
        self.account = BeliefAccount(evidence.kind, None, None)
        self.round: Round | None = None
        self.rest_s = 0.0
        self.time_s = 0.0
        self.working_s = 0.0
        self.comparisons = 0
        self.deepest_measured = 0.0
        self._deepest_allowed = math.inf
        self._witness: Signal | None = None
        self._probing = False
        self._cut_short = 0
        self._seconds_at: Counter[int] = Counter()
        self._scatter = Mean()
        self._retry_at_s: float | None = None
        self._stay: Stay | None = None
        self._past = PastSlowdown()

    @property
    def belief(self) -> "Belief | None":
        return self.account.belief

    @property
    def signal(self) -> Signal | None:
        return self.account.signal

    @property
    def ready(self) -> bool:
        """Whether its next round may be planned."""
        return self.round is None and self.rest_s <= 0 and self.traits.baseline_s >= WATCH_S

    @property
    def slice_s(self) -> float:
        shortest_s = SERVER_SLICE_S if self._server else SLICE_S[0]
        if self._gaps:
            shortest_s = min(max(UNEVEN_SLICE_S[0], UNEVEN_SLICE_SHARE * self.time_s), UNEVEN_SLICE_S[1])
        return min(max(shortest_s, (self._scatter.value or 0.0) / SLICE_NOISE**2), SLICE_S[1])

    @property
    def _in_flight_s(self) -> float:
        """Requests that were in flight at a change of setting belong to neither."""
        return 2 * (self.traits.mean("latency_s") or 0.0) if self.signal is Signal.LATENCY else 0.0

    @property
    def slice_cost_s(self) -> float:
        """How long a slice takes, with the wait for the setting and for reports."""
        settle_s = (PERIOD_S if self._ladder.is_clock else CAP_SETTLE_S) + self._in_flight_s
        gap_s = self.traits.work.usual_gap_s if self.signal is Signal.WORK else None
        if gap_s is None:
            return self.slice_s + settle_s
        return (math.ceil(self.slice_s / gap_s) + 1) * gap_s + settle_s

    @property
    def probe_depth(self) -> float | None:
        """How deep its signal should be tried next. A level that deep would break any requirement that binds."""
        return self.account.trust.probe_depth if self._deepest_allowed == math.inf else None

    def demand(self) -> "PhaseDemand | None":
        if (belief := self.belief) is None:
            return None
        from orchestrator.tuning.budget import LONGEST_STEP, PhaseDemand

        step = LONGEST_STEP if self._peers is Peers.NONE else ranks.LONGEST_STEP
        free = -math.log1p(-min(0.5, self._options.max_slowdown_pct / 100 / belief.busy_share))
        deepest = min(self._deepest_allowed, max(self.deepest_measured + step, free))
        # A server's node stays on whatever the clock.
        rest_w = 0.0 if self._server else self._options.rest_of_node_w * self._options.gpus
        rest_share = rest_w / (rest_w + (self.traits.mean("power_w") or math.inf))
        trust = self.account.trust
        if trust.verdict is SignalVerdict.TRUSTED:
            time, dispute = belief.time, max(0.0, trust.dispute) - (trust.hidden[0] if self._gaps else 0.0)
            return PhaseDemand(self.working_s, belief, time, time, deepest, dispute, self._cut_short, rest_share)
        hoped = belief.time if self.signal and trust.verdict is SignalVerdict.UNPROVEN else belief.bound
        return PhaseDemand(self.working_s, belief, belief.bound, hoped, deepest, 0.0, self._cut_short, rest_share)

    def worst_loss(self, level: int, in_doubt: bool) -> float:
        """The most of the time that a level may lose. While the phase is in doubt, only the bound is known."""
        assert self.belief
        bound = float(self.belief.bound.mean[level])
        if in_doubt or not self.account.trusted:
            return -math.expm1(-bound)
        time = self.belief.time
        return -math.expm1(-min(bound, time.mean[level] + CAUTION * math.sqrt(max(0.0, time.covariance[level, level]))))

    def _reference(self) -> float:
        """The clock, or the power, below which a level begins to act."""
        top = self._ladder.values[0]
        if self._ladder.is_clock:
            return self.traits.working_mhz or top
        busy = min(max(BURSTIEST, (self.traits.mean("busy_pct") or 100) / 100), 1.0)
        power_w = (self.traits.mean("power_w") or math.inf) / self._options.gpus
        return min(self._ladder.highest_cap_w or top, power_w / busy)

    def _stretching_share(self, share: float) -> float:
        """The share of the working time that follows the clock, if the card is busy for `share` of all the time."""
        # One rank's work may be what all the others wait for.
        return 1.0 if self._server or self._peers is not Peers.NONE else share

    def renew(self) -> bool:
        """Choose the signal, and begin again from the prior if the belief no longer holds. True if it did.

        This is the one way in which anything is forgotten. The ledger keeps what rested on the old belief.
        """
        signal, self._witness = self.traits.signals()
        if self._peers in (Peers.UNSYNCHRONISED, Peers.UNRELATED):
            signal = self._witness = None
        belief, old = self.belief, self.account
        if self._ladder.values and self.traits.mean("power_w") and self.traits.working_mhz:
            reference, moved = self._reference(), CLOCK_MOVED if self._ladder.is_clock else POWER_MOVED
            misled = signal is not old.signal and old.signal is not None and not old.trusted
            stale = self._retry_at_s is not None and self.time_s >= self._retry_at_s
            if not belief or misled or stale or belief.contradicted or _moved(reference, belief.reference, moved):
                belief = self._new_belief(reference)
        if belief is old.belief and signal is old.signal:
            return False
        self._open_account(signal, belief)
        return belief is not old.belief

    def _new_belief(self, reference: float) -> "Belief":
        # NumPy is loaded only here, so that a job which is merely watched never pays for it.
        from orchestrator.tuning.belief import Belief

        self.deepest_measured, self._retry_at_s = 0.0, None
        share = self._stretching_share(self.traits.mean("bound_share") or 1.0)
        is_rank = self._peers is not Peers.NONE
        return Belief(self._ladder.values, reference, self._ladder.is_clock, self._server, share, is_rank)

    def _open_account(self, signal: Signal | None, belief: "Belief | None") -> None:
        old = self.account
        self._ledger.close(old)
        self._stay = None
        self.account = BeliefAccount(old.kind, signal, belief, has_bound=self._peers is Peers.NONE)
        if signal is old.signal:
            self.account.trust = old.trust
        else:
            self._scatter = Mean()

    def reconsider(self) -> None:
        """Nothing seems worth trying, so no comparison will correct the belief. One unlucky reading can cause that."""
        if self._retry_at_s is None:
            self._retry_at_s = self.time_s + min(max(self.time_s, RETRY_S[0]), RETRY_S[1])

    @property
    def _gaps(self) -> Gaps | None:
        """Traffic that ignored the pace would seem to follow the busy time, so it is used only where it is checked."""
        if not self._witness or self._server or self._peers is not Peers.NONE:
            return None
        return self.traits.unevenness.gaps if (self.traits.mean("dram_pct") or 0) >= LEAST_DRAM_PCT else None

    @property
    def _blend(self) -> float:
        """Arithmetic is timed by the mean clock, so it can stand for the pace only while the clock is steady."""
        is_usable = (self.signal, self._witness) == (Signal.DRAM, Signal.ARITHMETIC) and not self._server
        return self.traits.unevenness.blend if is_usable and self.traits.gap_bias < STEADY_CLOCK else 0.0

    def _design(self, slice_s: float) -> Design:
        timeout_s = OVERDUE * self.slice_cost_s + SLICE_S[1]
        return Design(self.signal, self._witness, self._server, slice_s, timeout_s, self._gaps, self._blend)

    def begin(self, level: int, hold_s: float, probing: bool = False) -> None:
        self._retry_at_s, self._probing = None, probing
        variation = 0.75 + 0.5 * (self.comparisons * GOLDEN % 1)
        self.round = Round(level, hold_s * variation, self._design(self.slice_s))

    def begin_shared(self, level: int, seen: Observation) -> None:
        self._retry_at_s = None
        self.round = ranks.SharedRound(level, seen, self._design(ranks.SLICE_S - ranks.GUARD_S))

    def interrupt(self) -> None:
        self.traits.interrupt()
        if self.round:
            self.round.interrupt()

    def _bound_s(self, seen: Observation, level: int | None, working_s: float) -> float:
        """The most of an observation that its setting can have cost: the clock's fall, for the time that follows it."""
        if level is None or level == BASELINE:
            return 0.0
        baseline_mhz = self.traits.working_mhz or self._ladder.top_mhz or seen.achieved_mhz
        clock_mhz = seen.setting.graphics_mhz or math.inf
        if seen.busy_share >= ALWAYS or not self._ladder.is_clock:
            clock_mhz = min(clock_mhz, seen.achieved_mhz or math.inf)
        if not baseline_mhz or clock_mhz >= baseline_mhz:
            return 0.0
        # A cap lowers the clock only while the card is busy, so its mean clock already holds the busy share.
        busy_s = seen.duration_s * (bound_share(seen) if self._ladder.is_clock else 1.0)
        stretching_s = working_s if self._peers is not Peers.NONE else busy_s
        return min(working_s, stretching_s * (1 - clock_mhz / baseline_mhz))

    def add(self, seen: Observation, level: int | None, settled_s: float, typical: bool) -> None:
        working_s, round_ = self._evidence.working_s(seen), self.round
        bound_s = self._bound_s(seen, level, working_s)
        step = JudgedObservation(
            seen, level, settled_s + self._in_flight_s, working_s, bound_s, seen.energy_j, working_s
        )
        self.time_s += seen.duration_s
        self.working_s += working_s
        self.rest_s -= seen.duration_s
        self._deepest_allowed += seen.duration_s / RECOVERY_S
        share = self.traits.working_share(seen) if working_s == seen.duration_s else 1.0
        if typical and share == 1:
            self.traits.unevenness.add(seen)
        if self.signal is Signal.WORK and (self.traits.work.usual_gap_s or math.inf) > SHORT_STEP_S:
            share = 1.0
        if round_ and round_.design.gaps and level in (round_.level, BASELINE):
            step, share = round_.design.gaps.evened(step, round_.design.blend), 1.0
        if round_ and level == round_.level:
            round_.spent.add(step, share)
        elif level is not None and level != BASELINE:
            self.account.unmatched[level].add(step, share)
        if typical:
            self.traits.add_reports(seen)
            if level == BASELINE and seen.start_s >= step.settled_s:
                self.traits.add_baseline(seen)
            if round_ and round_.add(step, stall=share < 1):
                self._compare(round_)
        if round_ and round_.finished:
            self.close()
        elif level != BASELINE:
            self._ledger.update(self.account, round_)

    def veto(self) -> None:
        """The level in force would pass the limit."""
        if self.round and not self.round.compared:
            self._cut_short = min(self._cut_short + 1, MOST_CUT_SHORT)
        self.close()

    def back_off(self) -> None:
        """The level in force broke a requirement."""
        if self.round and self.belief:
            self._deepest_allowed = BACK_OFF * float(self.belief.depths[self.round.level])
            self.deepest_measured = min(self.deepest_measured, self._deepest_allowed)
        self.close()

    def close(self) -> None:
        """End the round in progress."""
        if (round_ := self.round) is None:
            return
        if self._stay and self.account.effect:
            self._stay = self._stay.lasting(round_)
        self.account.close(round_)
        self._seconds_at[round_.level] += round(round_.spent.time_s)
        self.round = None
        self._ledger.update(self.account, None)

    def retire(self) -> None:
        self.close()
        self._ledger.close(self.account)

    def _compare(self, round_: Round) -> None:
        slices, level, slice_s = round_.slices, round_.level, round_.design.slice_s
        bound = contrast(*(part.least_pace for part in slices))
        pace = contrast(*(part.pace for part in slices))
        power = contrast(*(part.power for part in slices))
        if (belief := self.belief) is None or bound is None or (self.signal and pace is None):
            return
        depth = float(belief.depths[level])
        # The saving is a share of what was drawn at the level, so the baseline's power in a switch would add to it.
        round_.spent.energy_j -= slices[0].settling_excess_j + slices[2].settling_excess_j
        self.comparisons += 1
        self._cut_short = 0
        self.deepest_measured = max(self.deepest_measured, depth)
        belief.bound.learn(level, -bound.log_ratio, bound, slice_s)
        drawn = belief.power.learn(level, power.log_ratio, power, slice_s) if power else None
        slowed, error = None, 0.0
        if self.signal and pace:
            was_trusted = self.account.trusted
            slowed = self._learn_pace(belief, round_, pace, -bound.log_ratio)
            if self.account.trusted != was_trusted:  # the hold was planned on other terms
                round_.hold_s = 0.0
            error = self._systematic_error(depth)
        effect = effect_of(belief, level, slowed, drawn, error)
        if slowed and drawn and self._peers is Peers.NONE:
            if stay := self._stay:
                self.account.amend(*stay.correction(Stay.at(stay.level, belief, slowed, drawn)))
            self._stay = Stay.at(level, belief, slowed, drawn)
        self._past.add(self.working_s, belief, level, -pace.log_ratio if pace and self.account.trusted else None)
        if round_.design.gaps:
            effect = effect.with_hidden(*(share * -math.expm1(bound.log_ratio) for share in self.account.trust.hidden))
        self.account.effect = effect
        if not self._server:
            noises = (curve.noise_variance**0.5 for curve in (belief.time, belief.power))
            round_.leeway = Tolerance(*(max(LEAST_CHANGE, ALARM * noise) for noise in noises))

    @property
    def past_slowdown(self) -> "np.ndarray | None":
        return self._past.mean(self.working_s)

    def _learn_pace(self, belief: "Belief", round_: Round, pace: Contrast, bound: float) -> "Residual":
        slices, trust = round_.slices, self.account.trust
        if pace.scatter_variance is not None:
            self._scatter.add(pace.scatter_variance * slices[1].measured_s, SLICE_S[0])
        slowed = belief.time.learn(round_.level, -pace.log_ratio, pace, round_.design.slice_s)
        if belief.own_time is not belief.time:
            caused = ranks.own_slowdown(pace, contrast(*(part.activity for part in slices)))
            belief.own_time.learn(round_.level, caused, pace, round_.design.slice_s)
        if slowed.surprise > ALARM:
            round_.hold_s = 0.0
        variance = max(belief.time.noise_variance, pace.scatter_variance or 0.0)
        trust.add_response(bound, -pace.log_ratio, variance, self._probing)
        # One pair of flanks can agree by chance, so uneven work is taken to be as noisy as it usually is.
        gaps, spells = round_.design.gaps, max(1.0, round_.design.slice_s / SPELL_S)
        if witness := contrast(*(part.witness for part in slices)):
            apart = 2.0 if round_.design.blend else 1.0  # a blend lies halfway to the witness
            gap = Contrast(0.0, apart * (witness.flank_gap - pace.flank_gap), None)
            least = 1.5 * gaps.mix_variance / spells if gaps else 0.0
            excess = apart * (pace.log_ratio - witness.log_ratio)
            if self._witness is Signal.ARITHMETIC:  # it is counted in cycles, and timed by the mean clock
                excess -= min(max(0.0, excess), self.traits.gap_bias)
            trust.add_check(bound, excess, max(gap.flank_variance, least), bool(round_.design.blend))
        if gaps and (evening := contrast(*(part.evening for part in slices))):
            trust.add_gaps(bound, evening.log_ratio, max(evening.flank_variance, 1.5 * gaps.variance / spells))
        return slowed

    @property
    def lost_s(self) -> float:
        """What its present account has added to the job's running time."""
        return 0.0 if self._server else self.account.entries(self.round).measured.lost_s.value

    def saving_at_j(self, level: int) -> LedgerEstimate:
        """What the whole phase is believed to save at one level."""
        demand = self.demand()
        assert demand
        belief, time = demand.belief, demand.time
        baseline_j = (self.traits.mean("power_w") or 0.0) * (self.time_s - self.lost_s)
        # A lower clock is never faster, so a belief that it is earns no energy.
        log_energy = belief.log_energy(time)[level] - (0.0 if self._server else min(0.0, time.mean[level]))
        noise = math.hypot(belief.power.deviation[level], time.deviation[level])
        noise *= student_widening(GUESSED_FREEDOM + self.comparisons)
        error = self._systematic_error(float(belief.depths[level])) if self.account.trusted else 0.0
        # Above the level at which the phase was measured most, only the prior says how soon the power falls. It falls
        # at least along the straight line to that level.
        measured, doubt = max(self._seconds_at, key=self._seconds_at.__getitem__, default=level), 0.0
        if belief.depths[measured] > belief.depths[level]:
            line = belief.power.mean[measured] * belief.depths[level] / belief.depths[measured]
            doubt = max(0.0, line - belief.power.mean[level])
        if (past := self.past_slowdown) is not None and not self._server:
            doubt += max(0.0, past[level] - time.mean[level])
        saved = LedgerEstimate(-math.expm1(log_energy), systematic=error, believed=noise, below=float(doubt))
        return saved.times(baseline_j)

    def _systematic_error(self, depth: float) -> float:
        assert self.signal
        return systematic_error(self.signal, depth, self.traits.mean("dram_pct"), self._server)

    @property
    def usual_level(self) -> int:
        """The median of the time that it was tuned. The baseline, if that was not most of its time."""
        seconds = self._seconds_at.copy()
        if self.round and self.round.compared:
            seconds[self.round.level] += round(self.round.spent.time_s)
        passed_s = 0
        for level in sorted(seconds):
            passed_s += seconds[level]
            if 2 * passed_s >= seconds.total() >= self.working_s / 3:
                return level
        return BASELINE

    @property
    def reported_signal(self) -> Signal | None:
        """The signal as users are told of it. None if it has been tried and has not earned a refund."""
        if self.signal is None or (self.comparisons and not self.account.trusted):
            return None
        return Signal.BUSY_TIME if self._server and self.signal is not Signal.LATENCY else self.signal

    def summary(self, number: int) -> PhaseSummary:
        level, demand = self.usual_level, self.demand()
        slowdown_pct = saving_pct = None
        if demand and level != BASELINE:
            slowdown_pct = 100 * math.expm1(demand.time.mean[level])
            saving_pct = -100 * math.expm1(demand.belief.log_energy(demand.time)[level])
        setting = self._ladder.setting(level)
        return PhaseSummary(number, self.time_s, self.reported_signal, setting, slowdown_pct, saving_pct)
