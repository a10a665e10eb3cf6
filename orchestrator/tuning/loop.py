"""The loop around the controller: observe, decide, apply. It is the same for a real job and a modelled one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from orchestrator.analysis.goal import goal_text
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT
from orchestrator.lease.records import Account
from orchestrator.records import Json, Setting
from orchestrator.search.tuner.controller import Tuner
from orchestrator.search.tuner.records import Decision, Observation, Options, Signal
from orchestrator.search.tuner.signals import TRUST
from orchestrator.spec.model import Goal
from orchestrator.tuning.observer import Observer, Wait
from orchestrator.tuning.record import Tuning

CAP_STEP = 0.015
"""Caps are tried in steps of this share of the limit found."""
BASIS = "its own baseline slices"

Follower = Callable[[Observation, Decision], None]
"""Is shown each observation, with what the controller made of it."""


def options_for(goal: Goal, gpus: Sequence[GpuInfo], choices: Mapping[str, Sequence[float]], server: bool) -> Options:
    """`choices` holds the values of each knob that may be set. No cap above the limit found is offered."""
    caps_w: set[float] = set()
    if allowed_w := choices.get(POWER_LIMIT.name):
        low_w = min(allowed_w)
        high_w = min([max(allowed_w), *(gpu.power_limit_w for gpu in gpus if gpu.power_limit_w)])
        steps_w = range(math.floor(high_w), 0, -max(1, round(CAP_STEP * high_w)))
        caps_w = {cap_w for cap_w in (low_w, *steps_w, math.floor(goal.max_power_w or 0)) if low_w <= cap_w <= high_w}
    clocks_mhz = [round(clock_mhz) for clock_mhz in choices.get(GRAPHICS_CLOCK.name, ())]
    return Options(clocks_mhz, sorted(map(float, caps_w)), goal, len(gpus), server)


class Setter(Protocol):
    @property
    def setting(self) -> Setting:
        """What is in force now."""

    @property
    def can_set(self) -> bool:
        """False once the GPUs have gone back for good."""

    def apply(self, setting: Setting) -> None:
        """It raises nothing. After a refusal the last setting is still in force, which the controller then sees."""


class Loop:
    """Without a setter it only watches."""

    def __init__(self, observer: Observer, options: Options, setter: Setter | None, memory: Json | None = None) -> None:
        self.observer = observer
        self.goal_text = goal_text(options.goal.model_copy(update={"max_slowdown_pct": options.max_slowdown_pct}))
        self._options = options
        self._setter = setter
        self._dry_run = setter is None
        self._tuner = Tuner(options, memory)
        self._asked = Setting()
        self._power_w: float | None = None

    @property
    def _in_force(self) -> Setting:
        return self._setter.setting if self._setter else Setting()

    def run(self, wait: Wait, followers: Sequence[Follower] = ()) -> None:
        self.observer.start()
        while seen := self.observer.observe(self._in_force, wait, self._tuner.period_s):
            if self._setter and not self._setter.can_set:
                self._setter = None
                self._tuner.stop_setting()
            decision = self._tuner.observe(seen)
            if self._setter and decision.setting != self._asked:
                self._asked = decision.setting
                self._setter.apply(decision.setting)
            self._power_w = None if seen.energy_j is None else seen.energy_j / seen.duration_s
            for follow in followers:
                follow(seen, decision)

    def signal_text(self, signal: Signal | None) -> str | None:
        if signal is None:
            return None
        source, label = self.observer.source, TRUST[signal].label
        if signal is Signal.WORK and source:
            return source.label
        if signal in (Signal.DRAM, Signal.ACTIVITY):
            return f"{label} ({self.observer.counters_name})"
        return label

    def tuning(self, notes: Sequence[str] = ()) -> Tuning:
        outcome = self._tuner.outcome()
        return Tuning(
            outcome=replace(outcome, notes=()),
            goal=self.goal_text,
            max_slowdown_pct=self._options.max_slowdown_pct,
            signal_text=self.signal_text(outcome.signal),
            notes=(*notes, *outcome.notes, *self.observer.notes()),
            timeline=tuple(self._tuner.timeline()),
            dry_run=self._dry_run,
            memory=self._tuner.memory(),
        )

    def account(self, tuning: Tuning) -> Account:
        cards = self.observer.cards
        gpu_energy_j = {card.gpu.info.uuid: card.energy_j for card in cards if card.energy_j is not None}
        return Account(
            time_s=self.observer.time_s,
            energy_j=sum(gpu_energy_j.values()) if len(gpu_energy_j) == len(cards) else None,
            gpu_energy_j=gpu_energy_j,
            power_w=self._power_w,
            saved_j=tuning.outcome.saved_j,
            saved_ci_j=tuning.saved_ci_j(),
            basis=None if tuning.outcome.saved_j is None else BASIS,
            summary=tuning.summary(),
            details=tuning.details(),
        )
