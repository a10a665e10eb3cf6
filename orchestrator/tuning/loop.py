"""The loop around the controller: observe, decide, apply. It is the same for a real job and a modelled one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from orchestrator.answers.goal import goal_text, with_limit
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT
from orchestrator.leases.records import SAVED_ON, Account
from orchestrator.meter.activity import Signal
from orchestrator.records import Json, Setting
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.observer import JobObserver, Wait
from orchestrator.tuning.records import Decision, JobKind, Observation, Options, TuningResult
from orchestrator.tuning.signals import LABELS
from orchestrator.tuning.stored import Tuning
from orchestrator.tuning.veto import limit_kept

CAP_STEP = 0.015
"""Caps are tried in steps of this share of the limit found."""
BASIS = "its own baseline slices"

Follower = Callable[[Observation, Decision], None]
"""Is shown each observation, with what the controller made of it."""

NOTABLE_DOUBT_PCT = 0.5


def described(options: Options) -> str:
    limit_pct = options.max_slowdown_pct if options.limits_slowdown else None
    return ", ".join([goal_text(with_limit(options.goal, limit_pct)), *(slo.text for slo in options.slos)])


class Settable(NamedTuple):
    """What may be set."""

    gpus: Sequence[GpuInfo]
    choices: Mapping[str, Sequence[float]]
    """The values of each knob."""


def options_for(asked: Options, offer: Settable) -> Options:
    """No cap above the limit found is offered."""
    (gpus, choices), goal = offer, asked.goal
    caps_w: set[float] = set()
    if allowed_w := choices.get(POWER_LIMIT.name):
        low_w = min(allowed_w)
        high_w = min([max(allowed_w), *(gpu.power_limit_w for gpu in gpus if gpu.power_limit_w)])
        steps_w = range(math.floor(high_w), 0, -max(1, round(CAP_STEP * high_w)))
        caps_w = {cap_w for cap_w in (low_w, *steps_w, math.floor(goal.max_power_w or 0)) if low_w <= cap_w <= high_w}
    clocks_mhz = [round(clock_mhz) for clock_mhz in choices.get(GRAPHICS_CLOCK.name, ())]
    return replace(asked, clocks_mhz=clocks_mhz, caps_w=sorted(map(float, caps_w)), gpus=len(gpus))


class LeaseSetter(Protocol):
    doubtful_loss_s: float
    """The most that the job may have lost while nobody knew which setting was in force."""

    @property
    def setting(self) -> Setting:
        """What is in force now."""

    def offer(self, gpus: Sequence[GpuInfo]) -> Settable | None:
        """What may be set on the GPUs on which the job now works. None while they are not ours."""

    def apply(self, setting: Setting) -> None:
        """It raises nothing. After a refusal the last setting is still in force, which the controller then sees."""


class Loop:
    """Without a setter it only watches. `recall` gives what an earlier job learned on such a GPU."""

    def __init__(
        self,
        observer: JobObserver,
        asked: Options,
        setter: LeaseSetter | None,
        recall: Callable[[GpuInfo], Json | None] = lambda gpu: None,
        dry_run: bool | None = None,
    ) -> None:
        self.observer = observer
        self.tuner = Tuner(asked)
        self._options, self._setter, self._recall = asked, setter, recall
        self._dry_run = setter is None if dry_run is None else dry_run
        self._offer: Settable | None = None
        self._asked = Setting()
        self._power_w: float | None = None

    def run(self, wait: Wait, followers: Sequence[Follower] = ()) -> None:
        """The observer must have been started."""
        setter = self._setter
        tuner = self.tuner
        while seen := self.observer.observe(
            setter.setting if setter else Setting(), wait, tuner.period_s, tuner.awaits_work
        ):
            offer = setter.offer([card.gpu.info for card in self.observer.working]) if setter else None
            if offer is not self._offer:
                self._take(offer)
            decision = self.tuner.observe(seen, may_set=offer is not None)
            if setter and offer and decision.setting != self._asked:
                self._asked = decision.setting
                setter.apply(decision.setting)
            self._power_w = seen.power_w
            for follow in followers:
                follow(seen, decision)

    def _take(self, offer: Settable | None) -> None:
        """A lease that has ended, or only just begun, leaves the GPUs as they were found."""
        self._offer, self._asked = offer, Setting()
        if offer:
            self.tuner.offer(options_for(self._options, offer), self._recall(offer.gpus[0]))

    def signal_text(self, signal: Signal | None) -> str | None:
        if signal is None:
            return None
        source, label = self.observer.source, LABELS[signal]
        if signal is Signal.WORK and source:
            return source.label
        if signal is Signal.DRAM:
            return f"{label} ({self.observer.counters_name})"
        return label

    @property
    def _energy_j(self) -> float | None:
        energies_j = [card.energy_j for card in self.observer.used]
        return sum(filter(None, energies_j)) if energies_j and None not in energies_j else None

    def _with_doubt(self, outcome: TuningResult) -> TuningResult:
        loss_s, time_s = self._setter.doubtful_loss_s if self._setter else 0.0, self.observer.time_s
        if not 0 < loss_s < time_s or not self._options.limits_slowdown:
            return outcome
        low_pct, high_pct = outcome.slowdown_ci_pct or (0.0, 0.0)
        interval_pct = low_pct, high_pct + 100 * loss_s / (time_s - loss_s)
        is_kept = limit_kept(interval_pct, self._options.max_slowdown_pct / 100)
        notes = outcome.notes
        if interval_pct[1] - high_pct >= NOTABLE_DOUBT_PCT:
            notes = (
                *notes,
                "For a while it was not known which setting was in force. The slowdown's interval allows for that.",
            )
            is_kept = None if outcome.job_kind is JobKind.REQUESTS else is_kept
        return replace(outcome, slowdown_ci_pct=interval_pct, limit_kept=outcome.limit_kept and is_kept, notes=notes)

    def tuning(self, notes: Sequence[str] = ()) -> Tuning:
        outcome = self._with_doubt(self.tuner.outcome(self._energy_j))
        return Tuning(
            outcome=replace(outcome, notes=()),
            goal=described(self._options),
            max_slowdown_pct=self._options.max_slowdown_pct if self._options.limits_slowdown else None,
            signal_text=self.signal_text(outcome.signal),
            notes=(*notes, *outcome.notes, *self.observer.notes()),
            timeline=tuple(self.tuner.timeline()),
            dry_run=self._dry_run,
            memory=self.tuner.memory(),
        )

    def account(self, tuning: Tuning) -> Account:
        cards = self.observer.used
        gpu_energy_j = {card.gpu.info.uuid: card.energy_j for card in cards if card.energy_j is not None}
        return Account(
            time_s=self.observer.time_s,
            energy_j=self._energy_j,
            gpu_energy_j=gpu_energy_j,
            power_w=self._power_w,
            saved_j=tuning.outcome.saved_j,
            saved_ci_j=tuning.saved_ci_j(),
            basis=None if tuning.outcome.saved_j is None else BASIS,
            summary=tuning.summary() | {SAVED_ON: [card.gpu.info.uuid for card in self.observer.working]},
            details=tuning.details(),
        )
