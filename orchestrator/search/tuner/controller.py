"""The tuner: a pure function of the observations that it has been given."""

import math
from collections import defaultdict

from orchestrator.records import Json, Setting
from orchestrator.search.tuner import account
from orchestrator.search.tuner import memory as memories
from orchestrator.search.tuner.account import Z_95, Entry
from orchestrator.search.tuner.goals import Requirements, aim_of
from orchestrator.search.tuner.guards import Guards
from orchestrator.search.tuner.ladder import BASELINE, Ladder
from orchestrator.search.tuner.learner import Learner
from orchestrator.search.tuner.phases import IDLE, Detector, Placed
from orchestrator.search.tuner.records import (
    CALM_PERIOD_S,
    PERIOD_S,
    Decision,
    Observation,
    Options,
    Outcome,
    Signal,
    Span,
    State,
)
from orchestrator.search.tuner.signals import SATURATED_PCT, TRUST
from orchestrator.search.tuner.slices import pace_parts
from orchestrator.search.tuner.timeline import Timeline
from orchestrator.search.tuner.traits import Mean

REST_S = 2.0
"""How long a phase stays at the baseline before a refusal, or an empty budget, is looked at again."""
LONGEST_GAP_S = 5.0
"""An observation that is longer, or later, says that the observer was held up. It is counted but not compared."""
NO_SIGNAL = "no signal can bound the slowdown, so nothing is changed; a count of the job's work would be one"
NO_SERVER_SIGNAL = (
    "no signal can bound the slowdown, so nothing is changed; a server needs a latency metric, "
    "or a count of its work and some idle time"
)
NO_POWER = "the card reports no power, so nothing is changed"
NO_KNOB = "no setting takes, so nothing is changed"


class Tuner:
    def __init__(self, options: Options, memory: Json | None = None) -> None:
        """`memory` is what `memory()` gave for an earlier job of the same name."""
        self._options = options
        self._aim = aim_of(options)
        self._requirements = Requirements(options)
        self._remembered = memories.read(memory)
        self._ladder = Ladder(options)
        self._guards = Guards(options)
        self._detector = Detector()
        self._timeline = Timeline()
        self._learners: dict[int, Learner] = {}
        self._baseline_paces: dict[int, tuple[Signal, Mean, Mean]] = {}
        self._retired = Entry()
        self._retired_comparisons = 0
        self._notes: dict[str, None] = {}
        self._decision = Decision(Setting(), State.WATCHING, "starting")
        self._time_s = self._idle_s = self._baseline_s = 0.0
        self._energy_j: float | None = None
        self._signal_s: dict[Signal, float] = defaultdict(float)
        self._last: Placed | None = None
        self._setting_since_s = -math.inf
        self._busy_pct = Mean(REST_S)
        self._stopped = False

    def observe(self, seen: Observation) -> Decision:
        if not seen.duration_s > 0:
            return self._decision
        seen = seen.plausible()
        self._time_s += seen.duration_s
        if seen.energy_j is not None:
            self._energy_j = (self._energy_j or 0.0) + seen.energy_j
        for placed in self._detector.place(seen):
            self._take(placed)
        if not self._stopped and (failure := self._guards.check(seen, self._decision.setting, self._ladder)):
            self._ladder, note = failure
            self._notes[note] = None
            for number in list(self._learners):
                self._retire(number)
        self._decision = self._watch() if self._stopped else self._decide(seen)
        return self._decision

    @property
    def period_s(self) -> float:
        """How long the next observation should be."""
        number = self._detector.current
        if number is None or self._detector.held_back:
            return PERIOD_S
        cycle = self._learners[number].cycle if number in self._learners else None
        return PERIOD_S if cycle and not cycle.compared else CALM_PERIOD_S

    def stop_setting(self) -> None:
        """The GPU has gone back for good. Only watch from now on, and keep the account and the memory."""
        self._stopped = True
        for learner in self._learners.values():
            learner.close()

    def _take(self, placed: Placed) -> None:
        seen, number, typical = placed
        last, self._last = self._last, placed
        if last and last.seen.setting is not seen.setting and last.seen.setting != seen.setting:
            self._setting_since_s = seen.start_s
        late = last is not None and seen.end_s - last.seen.end_s > LONGEST_GAP_S
        if last and (last.phase != number or late) and last.phase in self._learners:
            self._learners[last.phase].interrupt()
        level = self._ladder.level(seen.setting)
        if level == BASELINE:
            self._baseline_s += seen.duration_s
        pace = None
        if number == IDLE:
            self._idle_s += seen.duration_s
        else:
            learner = self._learner(number)
            learner.add(seen, level, self._setting_since_s, typical and not late)
            if learner.signal:
                self._signal_s[learner.signal] += seen.duration_s
                pace = self._relative_pace(placed, learner.signal, level == BASELINE)
        self._timeline.add(seen, number, level == BASELINE, pace)

    def _relative_pace(self, placed: Placed, signal: Signal, at_baseline: bool) -> tuple[float, float] | None:
        if (parts := pace_parts(signal, placed.seen)) is None:
            return None
        known = self._baseline_paces.get(placed.phase)
        if known is None or known[0] is not signal:
            known = self._baseline_paces[placed.phase] = (signal, Mean(), Mean())
        _, amount, over = known
        if at_baseline and placed.typical:
            amount.add(parts[0], placed.seen.duration_s)
            over.add(parts[1], placed.seen.duration_s)
        return (parts[0], parts[1] * amount.value / over.value) if amount.value and over.value else None

    def _learner(self, number: int) -> Learner:
        if number not in self._learners:
            for forgotten in self._learners.keys() - self._detector.phases.keys():
                self._retire(forgotten)
            self._learners[number] = Learner(self._ladder, self._options)
        return self._learners[number]

    def _retire(self, number: int) -> None:
        learner = self._learners.pop(number)
        self._baseline_paces.pop(number, None)
        self._retired += learner.entry()
        self._retired_comparisons += learner.comparisons

    def _watch(self) -> Decision:
        number = self._detector.current
        if not number:
            return Decision(Setting(), State.WATCHING if number is None else State.IDLE, "only watching", number)
        learner = self._learner(number)
        learner.signal = learner.traits.signal()
        return Decision(Setting(), State.WATCHING, "only watching", number, learner.signal)

    def _decide(self, seen: Observation) -> Decision:
        number, baseline = self._detector.current, self._ladder.baseline
        if number is None:
            return Decision(baseline, State.WATCHING, "learning the job at the baseline")
        if number == IDLE:
            return Decision(baseline, State.IDLE, "the GPU is idle", IDLE)
        learner = self._learner(number)
        if objection := self._objection(seen, learner):
            learner.back_off()
            learner.rest_s = REST_S
            return Decision(baseline, State.BASELINE, objection, number, learner.signal)
        if learner.ready:
            self._plan(number, learner)
        return self._explained(number, learner)

    def _objection(self, seen: Observation, learner: Learner) -> str | None:
        if self._requirements.rules:
            self._requirements.update(seen)
            if unmet := self._requirements.unmet:
                self._notes[f"The GPU was at the baseline whenever {unmet} was not known to hold."] = None
                return f"{unmet} is not known to hold"
        if learner.signal is Signal.BUSY_TIME:
            self._busy_pct.add(seen.busy_pct, seen.duration_s)
            if (self._busy_pct.value or 0.0) > SATURATED_PCT:
                return "the server has no time to spare"
        return None

    def _plan(self, number: int, learner: Learner) -> None:
        learner.signal = learner.traits.signal()
        learner.rest_s = REST_S
        if learner.signal is None or not self._ladder.values or not learner.traits.mean("power_w"):
            return
        from orchestrator.search.tuner import budget

        mark = self._detector.phases[number].mark
        fresh = learner.renew_belief() and not learner.comparisons
        if fresh and memories.recall(self._remembered, mark, self._ladder, learner):
            self._notes["It started from an earlier tuning; the figures are this job's own."] = None
        demands = {
            key: budget.Demand(
                other.time_s, other.belief, min(other.deepest_allowed, other.deepest_measured + budget.LONGEST_STEP)
            )
            for key, other in self._learners.items()
        }
        own = demands.pop(number)
        rest = budget.Demand(max(0.0, self._counted_s - sum(o.time_s for o in self._learners.values())), None, 0.0)
        in_hand_s = budget.slack_s(self._entry(), self._counted_s, self._aim.limit)
        if plan := budget.plan(own, [*demands.values(), rest], self._aim, in_hand_s, learner.slice_cost_s):
            learner.begin(plan.level, plan.hold_s, learner.signal)
            learner.rest_s = 0.0
        elif budget.hopeless(own, self._aim):
            learner.reconsider()

    def _explained(self, number: int, learner: Learner) -> Decision:
        if learner.wanted != BASELINE:
            state, reason = State.TUNED, "the best setting that the limit allows"
        elif learner.cycle:
            state, reason = State.BASELINE, "comparing with the baseline"
        elif not learner.traits.baseline_s or (learner.signal is None and learner.time_s < LONGEST_GAP_S):
            state, reason = State.WATCHING, "learning this phase at the baseline"
        elif learner.signal is None:
            state, reason = State.REFUSED, NO_SERVER_SIGNAL if self._options.server else NO_SIGNAL
        elif not self._options.clocks_mhz and not self._options.caps_w:
            state, reason = State.WATCHING, "only watching"
        elif not self._ladder.values:
            state, reason = State.REFUSED, NO_KNOB
        elif not learner.traits.mean("power_w"):
            state, reason = State.REFUSED, NO_POWER
        else:
            state, reason = State.BASELINE, "no setting is worth its slowdown just now"
        if state is State.REFUSED:
            self._notes[f"For some or all of the job, {reason}."] = None
        return Decision(self._ladder.setting(learner.wanted), state, reason, number, learner.signal)

    @property
    def _counted_s(self) -> float:
        """A server's idle time makes no request faster, so it earns nothing."""
        return self._time_s - self._idle_s if self._options.server else self._time_s

    def _entry(self) -> Entry:
        return sum((learner.entry() for learner in self._learners.values()), self._retired)

    def outcome(self) -> Outcome:
        entry = self._entry()
        comparisons = self._retired_comparisons + sum(learner.comparisons for learner in self._learners.values())
        signal = max(self._signal_s, key=self._signal_s.__getitem__, default=None)
        slowdown = account.slowdown(entry, self._counted_s) if comparisons and self._counted_s > 0 else None
        saving = account.saving(entry, self._energy_j) if comparisons and self._energy_j else None
        phases = tuple(learner.summary(number) for number, learner in sorted(self._learners.items()))
        longest = max(phases, key=lambda phase: phase.time_s, default=None)
        held_s = sum(seen.duration_s for seen in self._detector.held_back if seen.setting == self._ladder.baseline)
        return Outcome(
            time_s=self._time_s,
            energy_j=self._energy_j,
            baseline_s=self._baseline_s + held_s,
            comparisons=comparisons,
            signal=signal,
            signal_uncertainty_pct=100 * Z_95 * entry.lost_s.systematic / self._counted_s if slowdown else None,
            saved_j=entry.saved_j.value if saving else None,
            energy_saving_pct=saving.pct if saving else None,
            energy_saving_ci_pct=saving.ci_pct if saving else None,
            slowdown_pct=slowdown.pct if slowdown else None,
            slowdown_ci_pct=slowdown.ci_pct if slowdown else None,
            setting=longest.setting if longest else self._ladder.baseline,
            phases=phases,
            notes=(*self._notes, *self._meanings(signal)),
        )

    def _meanings(self, signal: Signal | None) -> list[str]:
        notes = []
        if not self._ladder.baseline.untouched:
            notes.append(
                f"The power ceiling comes first, so the baseline is {self._ladder.baseline}. "
                "What the ceiling itself costs and saves is not in these figures."
            )
        if self._guards.ceiling_broken:
            notes.append("At times nothing that could be set kept the power ceiling.")
        if self._options.server and signal:
            notes.append(f"Clients set the pace, so the slowdown is that of {TRUST[signal].label}.")
        return notes

    def timeline(self) -> tuple[Span, ...]:
        return self._timeline.spans()

    def memory(self) -> Json:
        phases = self._detector.phases
        known = [(phases[number].mark, learner) for number, learner in self._learners.items() if number in phases]
        return memories.write(self._ladder, known)
