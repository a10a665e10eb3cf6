"""Modelled jobs for the tuner, in virtual time, that know their true slowdown and saving."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from orchestrator.gpu.simulated.cards import CARDS, Load
from orchestrator.records import Setting
from orchestrator.search.tuner.records import Counters, Observation

REFRESH_S = 0.1
"""The energy counter moves only this often."""
SWITCH_S = 0.05
"""A new setting takes effect this long after it is asked for."""
AS_FOUND = Setting()


class Response(NamedTuple):
    """One kind of work at one setting."""

    pace: float
    """1 at the baseline."""
    power_w: float
    clock_mhz: float
    counters: Counters
    memory_util_pct: float


class Stage(NamedTuple):
    respond: Callable[[Setting], Response]
    baseline_s: float
    """Its amount of work, as the time that it takes at the baseline."""
    counted: bool = True
    """Whether its steps are reported, in a job that reports any."""


def modelled(card_name, load, pipes=(14.0, 13.0, 2.0)):
    """Work on a simulated card. `pipes` is its integer, tensor and FP32 activity at the baseline."""
    card = CARDS[card_name]

    def operate(setting):
        clock_mhz = setting.graphics_mhz or card.graphics_mhz[-1]
        return card.operate(load, clock_mhz, card.memory_mhz[0], setting.power_limit_w or card.limits_w[1])

    found = operate(AS_FOUND)

    @cache
    def respond(setting):
        now = operate(setting)
        pace, busy = found.time_s / now.time_s, 1 - load.fixed_s / now.time_s
        integer, tensor, fp32 = (pipe * pace * found.graphics_mhz / now.graphics_mhz for pipe in pipes)
        dram = 90 * load.memory_s / now.time_s
        counters = Counters(100 * busy, 92 * busy, dram, 50 * busy, integer, tensor, 0.0, fp32, 0.0)
        return Response(pace, now.power_w, now.graphics_mhz, counters, min(100, 1.3 * dram))

    return respond


def idle(card_name):
    card = CARDS[card_name]

    @cache
    def respond(setting):
        clock_mhz = setting.graphics_mhz or card.graphics_mhz[-1]
        return Response(1.0, card.idle_w(clock_mhz), clock_mhz, Counters(*[0.0] * 9), 0.0)

    return respond


COMPUTE = modelled("h100", Load(1.0, 0.3, 0.03, 0.55))
MEMORY = modelled("h100", Load(0.5, 1.0, 0.02, 0.3), pipes=(3.0, 0.0, 1.0))
IDLE = idle("h100")


@dataclass
class Job:
    """Runs its stages once. Noise is a function of time alone, and the truth is what the same work would have taken."""

    stages: list[Stage]
    seed: int = 0
    period_s: float = 0.5
    scatter: float = 0.02
    """Of a counter, from one observation to the next."""
    drift: float = 0.01
    drift_s: float = 30.0
    """The pace wanders by `drift` and forgets over `drift_s`. Power follows it by half."""
    step_s: float | None = None
    """It reports each step of this length. None is a silent job."""
    has_counters: bool = True
    time_s: float = 0.0
    energy_j: float = 0.0
    baseline_s: float = 0.0
    baseline_j: float = 0.0
    settings: list[Setting] = field(default_factory=lambda: [AS_FOUND])

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self._stage, self._left_s = 0, self.stages[0].baseline_s
        self._wander = self.random.gauss(0, self.drift)
        self.steps = self.counted_s = self._unshown_j = 0.0

    @property
    def finished(self):
        return self._stage == len(self.stages)

    @property
    def slowdown_pct(self):
        return 100 * (self.time_s / self.baseline_s - 1)

    @property
    def saving_pct(self):
        return 100 * (1 - self.energy_j / self.baseline_j)

    def disturbance(self, duration_s):
        """Factors on the pace, the power and the counters for the next observation."""
        kept = math.exp(-duration_s / self.drift_s)
        self._wander = kept * self._wander + self.random.gauss(0, self.drift * math.sqrt(1 - kept**2))
        speed = math.exp(self._wander)
        return speed, math.sqrt(speed), speed * (1 + self.random.gauss(0, self.scatter))

    def _pieces(self, setting, duration_s, speed):
        """Stretches of one stage at one setting."""
        spans = [(setting, duration_s)]
        if setting is not self.settings[-1] and setting != self.settings[-1]:
            spans = [(self.settings[-1], SWITCH_S), (setting, duration_s - SWITCH_S)]
            self.settings.append(setting)
        for in_force, left_s in spans:
            while left_s > 1e-9 and not self.finished:
                stage = self.stages[self._stage]
                response = stage.respond(in_force)
                piece_s = min(left_s, self._left_s / (response.pace * speed))
                yield stage, response, piece_s
                left_s -= piece_s
                self._left_s -= piece_s * response.pace * speed
                if self._left_s < 1e-9:
                    self._stage += 1
                    self._left_s = 0.0 if self.finished else self.stages[self._stage].baseline_s

    def advance(self, setting):
        duration_s = self.period_s * self.random.uniform(1.0, 1.06)
        speed, draw, shown = self.disturbance(duration_s)
        start_s, start_j, steps, reported_s = self.time_s, self.energy_j, int(self.steps), None
        sums, memory_util = [0.0] * 9, 0.0
        for stage, response, piece_s in self._pieces(setting, duration_s, speed):
            self.time_s += piece_s
            self.energy_j += piece_s * response.power_w * draw
            self.baseline_s += piece_s * response.pace
            self.baseline_j += piece_s * response.pace * stage.respond(AS_FOUND).power_w * draw
            sums = [total + piece_s * (value or 0.0) for total, value in zip(sums, response.counters, strict=True)]
            memory_util += piece_s * response.memory_util_pct
            if self.step_s and stage.counted:
                rate = response.pace * speed / self.step_s
                self.steps += piece_s * rate
                self.counted_s += piece_s
                if self.steps % 1 < piece_s * rate:
                    reported_s = self.time_s - self.steps % 1 / rate
        scale = shown / (self.time_s - start_s)
        counters = Counters(*[total * scale for total in sums])
        unshown_j, self._unshown_j = self._unshown_j, self.time_s % REFRESH_S * response.power_w * draw
        return Observation(
            start_s,
            self.time_s,
            max(0.0, self.energy_j - start_j + unshown_j - self._unshown_j),
            setting,
            response.clock_mhz,
            counters if self.has_counters else Counters(),
            min(100, round(memory_util * scale)),
            min(100, round(sums[0] * scale)),
            int(self.steps) - steps if self.step_s else None,
            reported_s and reported_s + abs(self.random.gauss(0, 0.003)),
        )

    def run(self, decide):
        """`decide` takes an observation and gives the next setting."""
        setting = AS_FOUND
        while not self.finished:
            setting = decide(self.advance(setting))
        return self

    def tuned_by(self, tuner):
        """It is observed as often as the tuner asks."""

        def decide(seen):
            setting = tuner.observe(seen).setting
            self.period_s = tuner.period_s
            return setting

        return self.run(decide)


def at_fixed(stages, setting):
    """The slowdown and the saving of one setting throughout, in percent."""
    times = [stage.baseline_s / stage.respond(setting).pace for stage in stages]
    energy_j = sum(time_s * stage.respond(setting).power_w for time_s, stage in zip(times, stages, strict=True))
    baseline_j = sum(stage.baseline_s * stage.respond(AS_FOUND).power_w for stage in stages)
    return 100 * (sum(times) / sum(stage.baseline_s for stage in stages) - 1), 100 * (1 - energy_j / baseline_j)


def best_fixed_pct(stages, settings, limit_pct):
    """The greatest saving of any one setting within the limit."""
    results = [at_fixed(stages, setting) for setting in (AS_FOUND, *settings)]
    return max(saving for slowdown, saving in results if slowdown <= limit_pct)
