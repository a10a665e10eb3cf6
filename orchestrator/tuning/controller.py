"""The tuner: a pure function of the observations that it has been given.

A policy proposes a level: each phase's learner, the schedule that ranks share, parking, or a server's objectives. The
veto holds it to the limit, going by the ledger.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from orchestrator.meter.activity import Signal
from orchestrator.records import Json, Setting
from orchestrator.tuning import ledger, ranks, veto
from orchestrator.tuning import memory as memories
from orchestrator.tuning.goals import Requirements, aim_of
from orchestrator.tuning.kind import Evidence, doubt_text
from orchestrator.tuning.ladder import BASELINE, Ladder
from orchestrator.tuning.learner import Learner
from orchestrator.tuning.ledger import Z_95, Figure, Ledger, LedgerEntry, LedgerEstimate
from orchestrator.tuning.parking import RISING_PERIOD_S, Parking
from orchestrator.tuning.phases import IDLE, Phases, Placed
from orchestrator.tuning.records import (
    CALM_PERIOD_S,
    PERIOD_S,
    Decision,
    JobKind,
    Observation,
    Options,
    Peers,
    Span,
    TunerState,
    TuningResult,
)
from orchestrator.tuning.signals import LABELS, FrozenCounters, SignalVerdict, work_done
from orchestrator.tuning.slo import MOST_UNREAD, SloPolicy
from orchestrator.tuning.timeline import Timeline
from orchestrator.tuning.traits import Mean
from orchestrator.tuning.veto import Guards, Settling
from orchestrator.units import some_of

REST_S = 2.0
"""How long a phase stays at the baseline before a refusal, or an empty budget, is looked at again."""
LONGEST_GAP_S = 5.0
"""An observation that is longer, or later, says that the observer was held up. It is counted but not compared."""
LEAST_PRINTING = 0.001
"""Printing that costs less than this share of the job's time is left out of the account."""
NO_POWER = "the card reports no power or no clock, so nothing is changed"
NO_KNOB = "no setting takes, so nothing is changed"
ONLY_PARKING = "Only parking's saving is counted. The rest takes five returns to the baseline during typical work."
NEVER_PARKED = "The idle GPU was not parked, because the job had not worked for long enough to pay for a slow wake."
DISTRUST = {
    SignalVerdict.CONTRADICTED: "At times {} disagreed with the card's other counters, so neither was trusted.",
    SignalVerdict.FLAT: "At times {} did not fall even at a very low clock, so it was not trusted.",
}


class _Fixed(NamedTuple):
    """One setting for the whole job, with what it is believed to save and to draw."""

    setting: Setting
    saving: Figure | None = None
    power_w: float | None = None


class _Tokens:
    """A server's tokens, and the energy of the work whose tokens its page never gave."""

    def __init__(self) -> None:
        self._count = self._since_count_j = self._uncounted_j = 0.0

    def add(self, seen: Observation) -> None:
        self._since_count_j += (seen.energy_j or 0.0) if self._count and not seen.is_idle else 0.0
        if seen.served and seen.served.tokens != 0:
            self._count += seen.served.tokens or 0.0
            self._uncounted_j += self._since_count_j if seen.served.tokens is None else 0.0
            self._since_count_j = 0.0

    def each_j(self, energy_j: float | None) -> float | None:
        """None unless nearly all were counted. Time without a page is spent at the baseline, so it is not typical."""
        is_whole = energy_j and self._count and self._uncounted_j + self._since_count_j <= MOST_UNREAD * energy_j
        return energy_j / self._count if energy_j and is_whole else None


class Tuner:
    def __init__(self, options: Options, memory: Json | None = None) -> None:
        """`memory` is what `memory()` gave for an earlier job of the same name."""
        self.evidence = Evidence(options.server)
        self.requirements = Requirements(options)
        self._options = options
        self._aim = aim_of(options)
        self._remembered = memories.read(memory)
        self._ladder = Ladder(options)
        self._guards = Guards(options)
        self._settling = Settling()
        self._frozen = FrozenCounters()
        self._detector = Phases()
        self._detector.expects_rhythm = any(phase.is_rhythm for phase in self._remembered)
        self._timeline = Timeline(options.most_spans)
        self._ledger = Ledger()
        self.parking = Parking()
        self._slos = SloPolicy(options.slos) if options.slos else None
        self._tokens = _Tokens()
        self._only_watching = True
        self._learners: dict[int, Learner] = {}
        self._learning_as = (self.evidence.kind, self.evidence.peers)
        self._baseline_paces: dict[int, tuple[Signal, Mean]] = {}
        self._retired_comparisons = 0
        self._notes: dict[str, None] = {}
        self._decision = Decision(Setting(), TunerState.WATCHING, "starting")
        self._time_s = self._baseline_s = self._printing_s = 0.0
        self._energy_j: float | None = None
        self._signal_s: dict[Signal | None, float] = defaultdict(float)
        self._last: Placed | None = None
        self._latest: Observation | None = None
        self._has_set = self._could_park = False

    def offer(self, options: Options, memory: Json | None = None) -> None:
        """Change what may be set, as when a lease is granted or the job starts on another GPU. The ledger stays."""
        if options != self._options:
            self._options, self._guards, self.requirements.gpus = options, Guards(options), options.gpus
            self._remembered = self._remembered or memories.read(memory)
            self._detector.expects_rhythm = any(phase.is_rhythm for phase in self._remembered)
            self._start_again(Ladder(options))

    def observe(self, seen: Observation, may_set: bool = True) -> Decision:
        """`may_set` is false while the GPUs are not ours. What has been learned then waits for their return."""
        if not seen.duration_s > 0:
            return self._decision
        seen = self._latest = self._frozen.without(seen.plausible())
        self._time_s += seen.duration_s
        self._printing_s += seen.printing_s
        self._has_set = self._has_set or not seen.setting.untouched
        if seen.energy_j is not None:
            self._energy_j = (self._energy_j or 0.0) + seen.energy_j
        if self.requirements.rules:
            self.requirements.update(seen)
        self.evidence.add(seen)
        if self._learning_as != (self.evidence.kind, self.evidence.peers):
            self._learning_as = (self.evidence.kind, self.evidence.peers)
            self._aim = aim_of(self._options, self.evidence.kind is JobKind.REQUESTS)
            self._start_again(self._ladder)
        if self.evidence.busy_s or not seen.is_idle:
            counted_s = self.evidence.busy_s if self.evidence.kind is JobKind.REQUESTS else self.evidence.earning_s
            if self.parking.add(seen, counted_s):
                seen = seen._replace(parked=True)
        self._add_served(seen)
        for placed in self._detector.place(seen):
            self._take(placed)
        if may_set and (failure := self._guards.check(seen, self._decision.setting, self._ladder)):
            self._notes[failure[1]] = None
            self._start_again(failure[0])
        self._only_watching = not may_set or not self._ladder.values
        parked = self._park(seen) if may_set else None
        if parked is None:
            self.parking.withdraw()
        self._decision = parked or (self._decide(seen) if may_set else self._watch())
        return self._decision

    def _add_served(self, seen: Observation) -> None:
        self._tokens.add(seen)
        if self._slos:
            at_baseline, was_heard = seen.setting == self._ladder.baseline, self._slos.is_heard
            self._slos.add(seen, at_baseline)
            # A page that comes back brings the tokens of a time whose energy the account lacks.
            if not seen.parked and was_heard and self._slos.is_heard:
                self._slos.account.add(seen, at_baseline)

    @property
    def awaits_work(self) -> bool:
        """Whether the next observation should end on the first sign of work. A dry run does that to show each wake."""
        return self.parking.is_resting and (self.parking.level is not None or self._only_watching)

    @property
    def period_s(self) -> float:
        """How long the next observation should be."""
        if self.parking.is_rising:
            return RISING_PERIOD_S
        if self.parking.level is not None:
            return PERIOD_S if self.parking.level == BASELINE else CALM_PERIOD_S
        if self._slos or (self.parking.is_worthwhile and not self._only_watching):
            return PERIOD_S
        number = self._detector.current
        round_ = self._learners[number].round if number in self._learners else None
        in_doubt = number is None or self._detector.held_back or (round_ and not round_.compared)
        period_s = PERIOD_S if in_doubt else self._options.calm_period_s
        if self._latest and self._ladder.values and self.evidence.peers is not Peers.NONE:
            return ranks.period_s(self._latest, period_s)
        return period_s

    def _take(self, placed: Placed) -> None:
        seen, number, typical = placed
        last, self._last = self._last, placed
        settled_s = self._settling.add(seen)
        late = last is not None and seen.end_s - last.seen.end_s > LONGEST_GAP_S
        if last and (last.phase != number or late) and last.phase in self._learners:
            self._learners[last.phase].interrupt()
        level = self._ladder.level(seen.setting)
        if level == BASELINE:
            self._baseline_s += seen.duration_s
        pace = None
        if seen.parked or not self._options.limits_slowdown:
            if number in self._learners:
                self._learners[number].interrupt()
        elif number != IDLE:
            learner = self._learner(number)
            learner.add(seen, level, settled_s, typical and not late)
            self._signal_s[learner.reported_signal] += seen.duration_s
            if learner.signal:
                pace = self._relative_pace(placed, learner.signal, level == BASELINE)
        self._timeline.add(seen, number, level == BASELINE, pace)

    def _relative_pace(self, placed: Placed, signal: Signal, at_baseline: bool) -> tuple[float, float] | None:
        """An amount of work, and the amount that the baseline would have done in the same time."""
        seen, working_s = placed.seen, self.evidence.working_s(placed.seen)
        amount = seen.latency_s and working_s / seen.latency_s if signal is Signal.LATENCY else work_done(signal, seen)
        if amount is None or not working_s:
            return None
        known = self._baseline_paces.get(placed.phase)
        if known is None or known[0] is not signal:
            known = self._baseline_paces[placed.phase] = (signal, Mean())
        usual = known[1]
        if at_baseline and placed.typical:
            usual.add(amount / working_s, working_s)
        return (amount, usual.value * working_s) if usual.value else None

    def _learner(self, number: int) -> Learner:
        if number not in self._learners:
            for forgotten in self._learners.keys() - self._detector.phases.keys():
                self._retire(forgotten)
            self._learners[number] = Learner(self._ladder, self._options, self.evidence, self._ledger)
        return self._learners[number]

    def _retire(self, number: int) -> None:
        learner = self._learners.pop(number)
        learner.retire()
        self._baseline_paces.pop(number, None)
        self._retired_comparisons += learner.comparisons

    def _start_again(self, ladder: Ladder) -> None:
        for number in list(self._learners):
            self._retire(number)
        if ladder is not self._ladder:
            self.parking.withdraw()
        self._ladder = ladder

    def _watch(self) -> Decision:
        for learner in self._learners.values():
            learner.close()
        number = self._detector.current
        if not number:
            return Decision(
                Setting(), TunerState.WATCHING if number is None else TunerState.IDLE, "only watching", number
            )
        learner = self._learner(number)
        if learner.ready:
            learner.renew()
        return Decision(Setting(), TunerState.WATCHING, "only watching", number, learner.reported_signal)

    def _park(self, seen: Observation) -> Decision | None:
        """A rank's wake would hold up the others, and a rule of `require` cannot be judged with no work."""
        ladder, evidence, parking = self._ladder, self.evidence, self.parking
        serves = evidence.kind is JobKind.REQUESTS
        if not (parking.is_resting and ladder.is_clock and ladder.values and evidence.known and self._aim.energy):
            return None
        if (
            evidence.peers is not Peers.NONE
            or self.requirements.rules
            or not (serves or self._detector.current == IDLE)
        ):
            return None
        stake_s, above = math.inf, BASELINE
        if self._slos:
            stake_s = self._slos.wake_stake_s
            above = BASELINE if self._options.limits_slowdown else self._slos.level(ladder)
        if self._options.limits_slowdown:
            slack = veto.allowance(self._entry(), evidence, self._aim.limit, self._wake_queueing)
            stake_s = min(stake_s, parking.stake_s(slack, serves))
            self._could_park = self._could_park or (serves and self._aim.limit > 0 and parking.is_worthwhile)
        mean_w = (self._energy_j or 0.0) / self._time_s + self._options.rest_of_node_w * self._options.gpus
        level = parking.propose(ladder, stake_s, mean_w, above)
        if level is None:
            return None
        if level == BASELINE:
            return Decision(ladder.baseline, TunerState.IDLE, "comparing idle power with the baseline", IDLE)
        return Decision(ladder.setting(level), TunerState.PARKED, "the GPU is idle", IDLE)

    def _unmet(self) -> str | None:
        if unmet := self.requirements.unmet:
            self._notes[f"The GPU was at the baseline whenever {unmet} was not known to hold."] = None
        return unmet

    def _serve(self, slos: SloPolicy) -> Decision:
        """The objectives are the only limit."""
        ladder, number = self._ladder, self._detector.current
        if (unmet := self._unmet()) and self._decision.state is TunerState.TUNED:
            slos.back_off()
        if reason := slos.holds_back or (unmet and f"{unmet} is not known to hold"):
            return Decision(ladder.baseline, TunerState.BASELINE, reason, number)
        if not ladder.values:
            return Decision(ladder.baseline, TunerState.REFUSED, NO_KNOB, number)
        if slos.account.wants_baseline:
            return Decision(ladder.baseline, TunerState.BASELINE, "comparing with the baseline", number)
        if (level := slos.level(ladder) if self._aim.energy else BASELINE) == BASELINE:
            return Decision(ladder.baseline, TunerState.BASELINE, "the objectives leave no room just now", number)
        return Decision(ladder.setting(level), TunerState.TUNED, "the lowest setting that the objectives allow", number)

    def _decide(self, seen: Observation) -> Decision:
        if self._slos and not self._options.limits_slowdown:
            return self._serve(self._slos)
        number, baseline = self._detector.current, self._ladder.baseline
        if number == IDLE:
            return Decision(baseline, TunerState.IDLE, "the GPU is idle", IDLE)
        if number is None:
            return Decision(baseline, TunerState.WATCHING, "learning the job at the baseline")
        learner = self._learner(number)
        if unmet := self._unmet():
            learner.back_off()
            learner.rest_s = REST_S
            return Decision(
                baseline, TunerState.BASELINE, f"{unmet} is not known to hold", number, learner.reported_signal
            )
        if learner.ready and self.evidence.known:
            self._propose(number, learner, seen)
        if self._vetoed(learner):
            learner.veto()
            if self.evidence.peers is Peers.NONE:
                learner.rest_s = REST_S
            else:  # the other ranks go on slowing the job, so this one's baseline would win nothing back
                self._propose(number, learner, seen, by_bound=True)
        return self._explained(number, learner, seen)

    def _entry(self) -> LedgerEntry:
        parked = self.parking.account.entry.queued(self._wake_queueing)
        entry = self._ledger.total(self.evidence.kind, self.evidence.queueing, parked)
        if not self._prints_much:
            return entry
        lost_s, lost_j = self._printing_s, self._printing_s * (self._energy_j or 0.0) / self._time_s
        return entry + LedgerEntry(LedgerEstimate(lost_s, below=lost_s), LedgerEstimate(-lost_j, above=lost_j), lost_s)

    @property
    def _prints_much(self) -> bool:
        has_worked = self.evidence.known and self.evidence.busy_s > 0
        return has_worked and self._printing_s > LEAST_PRINTING * self._time_s

    @property
    def _wake_queueing(self) -> float:
        evidence = self.evidence
        if evidence.kind is JobKind.BATCH:
            return 1.0
        return self.parking.delays.queueing(evidence.busy_s) or evidence.queueing

    def _allowance(self, learner: Learner) -> veto.Slack:
        of_latency = learner.signal is Signal.LATENCY and learner.account.trusted
        evidence = self.evidence
        queues = evidence.kind is JobKind.REQUESTS and not of_latency
        queueing = max(evidence.queueing, evidence.queueing_now) if queues else None
        allowance = veto.allowance(self._entry(), evidence, self._aim.limit, queueing)
        if self._prints_much:
            allowance = allowance._replace(rate=max(0.0, allowance.rate - self._printing_s / self._time_s))
        shares_baselines = self.evidence.peers is Peers.SCHEDULED and self.evidence.kind is JobKind.BATCH
        return allowance._replace(steady=False) if shares_baselines and learner.account.trusted else allowance

    def _vetoed(self, learner: Learner) -> bool:
        if learner.round is None or (level := learner.round.wanted) == BASELINE:
            return False
        if self._slos and level > self._slos.level(self._ladder):
            return True
        held_back_s = sum(seen.duration_s for seen in self._detector.held_back)
        loss = learner.worst_loss(level, in_doubt=bool(held_back_s))
        allowance = self._allowance(learner)
        if self.evidence.peers is not Peers.NONE and learner.worst_loss(level, in_doubt=True) <= allowance.steady_loss:
            return False
        return allowance.forbids(loss, self._options.calm_period_s + held_back_s)

    def _propose(self, number: int, learner: Learner, seen: Observation, by_bound: bool = False) -> None:
        """Begin the phase's next round, or leave it at the baseline. `by_bound` keeps a rank to the clock's bound."""
        fresh = learner.renew() and not learner.comparisons
        learner.rest_s = REST_S
        if fresh and memories.recall(self._remembered, self._detector.phases[number], self._ladder, learner):
            self._notes["It started from an earlier tuning; the figures are this job's own."] = None
        if (own := learner.demand()) is None:
            return
        from orchestrator.tuning import budget

        allowance, slice_s = self._allowance(learner), learner.slice_cost_s
        if (
            allowance.steady
            and self.evidence.peers is Peers.NONE
            and self.parking.is_worthwhile
            and self._ladder.is_clock
        ):
            return  # a request that pays for a wake has no time left to run slowly too
        if self._slos and learner.belief:
            lowest = self._slos.level(self._ladder)
            own = own._replace(deepest=min(own.deepest, 0.0 if lowest == BASELINE else learner.belief.depths[lowest]))
        phases_s = sum(other.working_s for other in self._learners.values() if other.belief)
        if self.evidence.peers is not Peers.NONE:
            allowance = allowance._replace(steady=allowance.steady or by_bound)
            if (level := budget.shared_level(own, self._aim, allowance, ranks.unmeasured_s(seen))) is not None:
                learner.begin_shared(level, seen)
        elif learner.probe_depth and not allowance.steady and self.evidence.kind is JobKind.BATCH:
            if plan := budget.probe(own, learner.probe_depth, allowance, slice_s):
                learner.begin(*plan, probing=True)
        elif plan := budget.plan(own, phases_s, self._aim, allowance, slice_s):
            learner.begin(*plan)
        if learner.round:
            learner.rest_s = 0.0
        elif budget.hopeless(own, self._aim):
            learner.reconsider()

    def _explained(self, number: int, learner: Learner, seen: Observation) -> Decision:
        level = learner.round.wanted if learner.round else BASELINE
        if self.evidence.peers is not Peers.NONE and ranks.at_baseline(seen):
            level = BASELINE
        if level != BASELINE:
            state, reason = TunerState.TUNED, "the best setting that the limit allows"
        elif learner.round:
            state, reason = TunerState.BASELINE, "comparing with the baseline"
        elif not self._options.clocks_mhz and not self._options.caps_w:
            state, reason = TunerState.WATCHING, "only watching"
        elif not self._ladder.values:
            state, reason = TunerState.REFUSED, NO_KNOB
        elif learner.belief:
            state, reason = TunerState.BASELINE, "no setting is worth its slowdown just now"
        elif learner.traits.baseline_s < LONGEST_GAP_S or learner.comparisons:
            state, reason = TunerState.WATCHING, "learning this phase at the baseline"
        else:
            state, reason = TunerState.REFUSED, NO_POWER
        if state is TunerState.REFUSED:
            self._notes[f"For some or all of the job, {reason}."] = None
        if learner.signal and (distrust := DISTRUST.get(learner.account.trust.verdict)):
            self._notes[distrust.format(LABELS[learner.signal])] = None
        return Decision(self._ladder.setting(level), state, reason, number, learner.reported_signal)

    def _slowdown(self, entry: LedgerEntry, signal: Signal | None) -> Figure:
        evidence = self.evidence
        if evidence.kind is JobKind.BATCH:
            figure = ledger.slowdown(entry, self._time_s)
        else:
            figure = ledger.slowdown(entry, evidence.busy_s, 1.0 if signal is Signal.LATENCY else evidence.queueing)
        if evidence.peers is Peers.NONE or not entry.lost_s.below:
            return figure
        # Without a signal this rank knows only its own bound. The others may have used all of the limit.
        low_pct, high_pct = figure.ci_pct
        return figure._replace(ci_pct=(low_pct, max(high_pct, self._options.max_slowdown_pct)))

    def _fixed(self) -> _Fixed:
        """The tuner mixes levels to spend its limit, so none of them need keep it by itself."""
        measured = [learner for learner in self._learners.values() if learner.belief]
        if not any(learner.comparisons for learner in measured):
            return _Fixed(self._ladder.baseline)
        from orchestrator.tuning import budget

        demands = [one._replace(past=learner.past_slowdown) for learner in measured if (one := learner.demand())]
        if self.requirements.rules:  # they are known to hold only as deep as a comparison has gone
            proven = min(learner.deepest_measured for learner in measured if learner.comparisons)
            demands = [demand._replace(deepest=min(demand.deepest, proven)) for demand in demands]
        longest = max(measured, key=lambda learner: learner.time_s)
        allowance = self._allowance(longest)
        unmeasured_s = max(0.0, self.evidence.busy_s - sum(demand.time_s for demand in demands))
        level = budget.fixed_level(demands, self._ladder.values, unmeasured_s, self._aim, allowance)
        if level is None:
            return _Fixed(self._ladder.baseline)
        saved = LedgerEntry(saved_j=reduce(LedgerEstimate.plus, (one.saving_at_j(level) for one in measured)))
        saved_j = saved.saved_j.value
        setting, baseline_j = self._ladder.setting(level), (self._energy_j or 0.0) + self._entry().saved_j.value
        if not 0 < saved_j < baseline_j:
            return _Fixed(setting)
        low_pct, high_pct = (100 * end_j / baseline_j for end_j in saved.interval(saved.saved_j))
        saving = Figure(100 * saved_j / baseline_j, (low_pct, high_pct))
        return _Fixed(setting, saving, (baseline_j - saved_j) / self._time_s)

    def outcome(self, metered_j: float | None = None) -> TuningResult:
        """`metered_j` is the job's energy, where that is known for more of its time than the observations cover."""
        entry, energy_j = self._entry(), metered_j or self._energy_j
        comparisons = self._retired_comparisons + sum(learner.comparisons for learner in self._learners.values())
        comparisons += self.parking.account.slices
        notes = list(self._notes)
        if self._slos and not self._options.limits_slowdown:
            account, idle = self._slos.account, self.parking.account
            if self._has_set and (served := account.entry(idle.parked_s, idle.baseline_w)):
                entry, comparisons = entry + served, comparisons + len(account.blocks)
            elif comparisons:
                entry += account.unmeasured
                notes.append(ONLY_PARKING)
        signal = max(self._signal_s, key=self._signal_s.__getitem__, default=None)
        was_slowed = (comparisons or entry.most_lost_s) and self._options.limits_slowdown
        slowdown = self._slowdown(entry, signal) if was_slowed else None
        slos = self._slos.results() if self._slos else ()
        kept = [veto.limit_kept(slowdown.ci_pct, self._aim.limit) if slowdown else True, *(slo.kept for slo in slos)]
        saving = ledger.saving(entry, energy_j) if comparisons and energy_j else None
        held_s = sum(seen.duration_s for seen in self._detector.held_back if seen.setting == self._ladder.baseline)
        fixed = self._fixed()
        result = TuningResult(
            time_s=self._time_s,
            energy_j=energy_j,
            baseline_s=self._baseline_s + held_s,
            comparisons=comparisons,
            signal=signal,
            signal_uncertainty_pct=100 * Z_95 * entry.lost_s.systematic / self._time_s if slowdown else None,
            saved_j=entry.saved_j.value if saving else None,
            energy_saving_pct=saving.pct if saving else None,
            energy_saving_ci_pct=saving.ci_pct if saving else None,
            slowdown_pct=slowdown.pct if slowdown else None,
            slowdown_ci_pct=slowdown.ci_pct if slowdown else None,
            setting=fixed.setting,
            phases=tuple(learner.summary(number) for number, learner in sorted(self._learners.items())),
            notes=(*notes, *self._meanings(signal)),
            tuned=self._has_set,
            job_kind=self.evidence.kind if self.evidence.known else None,
            limit_kept=False if False in kept else None if None in kept else True,
            fixed_saving_pct=fixed.saving.pct if fixed.saving else None,
            fixed_saving_ci_pct=fixed.saving.ci_pct if fixed.saving else None,
            fixed_power_w=fixed.power_w,
            idle=self.parking.idling if self.evidence.busy_s else None,
            slos=slos,
            energy_per_token_j=self._tokens.each_j(energy_j),
        )
        return self._with_the_node(result, entry.lost_s.value)

    def _with_the_node(self, result: TuningResult, lost_s: float) -> TuningResult:
        """Only a batch job keeps the rest of the node on for longer."""
        saved_j, gpus, rest_w = result.saved_j, self._options.gpus, self._options.rest_of_node_w
        if saved_j is None or result.energy_j is None or result.job_kind is not JobKind.BATCH:
            return result
        lost_s = max(0.0, lost_s)
        baseline_j = result.energy_j + saved_j + gpus * rest_w * (self._time_s - lost_s)
        return replace(
            result,
            rest_of_node_w=rest_w or None,
            node_saving_pct=100 * (saved_j - gpus * rest_w * lost_s) / baseline_j if rest_w else None,
            break_even_rest_of_node_w=saved_j / lost_s / gpus if saved_j > 0 and lost_s else None,
        )

    def _meanings(self, signal: Signal | None) -> list[str]:
        notes, evidence = [], self.evidence
        if not self._ladder.baseline.untouched:
            notes.append(
                f"The power ceiling comes first, so the baseline is {self._ladder.baseline}. "
                "What the ceiling itself costs and saves is not in these figures."
            )
        if names := self.requirements.unknown_names:
            notes.append(f"--require: nothing gave a value of {some_of(names)}.")
        if self._prints_much:
            notes.append(
                f"The job prints so much that --progress may itself have cost {self._printing_s / self._time_s:.1%} "
                "of its time, which counts towards the limit."
            )
        if self._guards.ceiling_broken:
            notes.append("At times nothing that could be set kept the power ceiling.")
        notes += self._slos.notes() if self._slos else ()
        if not evidence.known or not self._options.limits_slowdown:
            return notes
        if self._could_park and not self.parking.account.parked_s and self.parking.keeps_its_clock:
            notes.append(NEVER_PARKED)
        if evidence.doubt:
            notes.append(doubt_text(evidence.doubt))
        if evidence.kind is JobKind.REQUESTS and signal is Signal.LATENCY:
            notes.append("Clients set the pace, so the slowdown is that of the server's latency.")
        elif evidence.kind is JobKind.REQUESTS and evidence.busy_s and not evidence.is_notebook:
            notes.append(
                "Clients set the pace, so the slowdown is that of their latency. Queueing is taken to make that "
                f"{evidence.queueing:.1f} times the GPU's own slowdown, which errs on the high side."
            )
        if evidence.peers is Peers.SCHEDULED:
            notes.append("The job is one rank of several, so it returned to the baseline when the others did.")
        elif evidence.peers is Peers.UNRELATED:
            notes.append("Other jobs shared its GPU, so the clock was lowered by no more than the limit.")
        elif evidence.peers is Peers.UNSYNCHRONISED:
            notes.append(
                "The job is one rank of several, and this node's clock is not synchronised with theirs, so the GPU's "
                "clock was lowered by no more than the limit."
            )
        return notes

    def timeline(self) -> tuple[Span, ...]:
        return self._timeline.spans()

    def memory(self) -> Json:
        phases = self._detector.phases
        known = [(phases[number], learner) for number, learner in self._learners.items() if number in phases]
        return memories.write(self._ladder, known)
