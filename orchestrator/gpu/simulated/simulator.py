"""A modelled GPU in virtual time: capping, heat, and a sensor with refresh, lag and noise."""

import math
import random
from collections import deque

from orchestrator.clock import Clock
from orchestrator.gpu.device import POWER_CAP, THERMAL, Controls, Knob, State, UnsupportedError, Value
from orchestrator.gpu.simulated.cards import CARDS, Load, Operating

TICK_S = 0.02
SENSOR_LAG_S = 0.012
AMBIENT_C = 34.0
HEAT_LAG_S = 4.0
HEAT_AT_LIMIT_C = 30.0
LEAKAGE_PER_C = 0.0004
SLOWDOWN_C = 87.0
SAMPLE_NOISE = 0.004
RUN_POWER_NOISE = 0.005
RUN_TIME_NOISE = 0.002


def leakage_factor(temperature_c: float) -> float:
    return 1 + LEAKAGE_PER_C * (temperature_c - 60)


class SimulatedGpu:
    def __init__(self, model: str, index: int, clock: Clock, seed: int | str) -> None:
        self.card = CARDS[model]
        self.info = self.card.info(model, index)
        self.ambient_c = AMBIENT_C
        self._clock = clock
        self._random = random.Random(f"{seed}/{index}")
        self._knobs: dict[Knob, Value] = {}
        self._load: Load | None = None
        self._luck = (1.0, 1.0)
        self._t_s = clock.now()
        self._tick = math.floor(self._t_s / TICK_S) + 1
        self._temperature_c = self.ambient_c
        self._too_hot = False
        self._retune()
        self._sensed_w = self._shown_w = self.operating.power_w
        self._energy_j = self._shown_j = 1000.0
        self._buffer: deque[tuple[float, float]] = deque(maxlen=120)

    def _retune(self) -> None:
        card, knobs = self.card, self._knobs
        self._memory_mhz, asked_mhz = knobs.get("application_clocks", (card.memory_mhz[0], card.graphics_mhz[-1]))
        asked_mhz = knobs.get("graphics_lock", (asked_mhz,))[0]
        if self._too_hot:
            asked_mhz = min(asked_mhz, card.graphics_mhz[len(card.graphics_mhz) // 2])
        if self._load is None:
            self.operating = Operating(asked_mhz, math.inf, card.idle_w(asked_mhz), False)
            return
        steady = card.operate(self._load, asked_mhz, self._memory_mhz, self._limit_mw() / 1000)
        self.operating = steady._replace(time_s=steady.time_s * self._luck[0], power_w=steady.power_w * self._luck[1])

    def _limit_mw(self) -> int:
        return self._knobs.get("power_limit", (round(self.card.limits_w[1] * 1000),))[0]

    def _advance(self) -> None:
        now_s = self._clock.now()
        while self._t_s < now_s:
            tick_s = self._tick * TICK_S
            step_s = min(now_s, tick_s) - self._t_s
            power_w = self.operating.power_w * leakage_factor(self._temperature_c)
            kept = math.exp(-step_s / SENSOR_LAG_S)
            self._energy_j += power_w * step_s + (self._sensed_w - power_w) * SENSOR_LAG_S * (1 - kept)
            self._sensed_w = power_w + (self._sensed_w - power_w) * kept
            heading_c = self.ambient_c + HEAT_AT_LIMIT_C * power_w / self.card.limits_w[1]
            self._temperature_c += (heading_c - self._temperature_c) * step_s / HEAT_LAG_S
            self._t_s = min(now_s, tick_s)
            if self._t_s == tick_s:
                self._sense(tick_s)

    def _sense(self, tick_s: float) -> None:
        reading_w = self._sensed_w * self._random.gauss(1, SAMPLE_NOISE)
        self._buffer.append((tick_s, reading_w))
        if self._tick % round(self.card.refresh_s / TICK_S) == 0:
            self._shown_w, self._shown_j = reading_w, self._energy_j
        self._tick += 1
        if self._too_hot != (self._temperature_c > SLOWDOWN_C - 3 * self._too_hot):
            self._too_hot = not self._too_hot
            self._retune()

    def run(self, load: Load | None) -> None:
        """Start a load, or with None go idle. Each start draws its own run-to-run variation."""
        self._advance()
        self._load = load
        self._luck = (self._random.gauss(1, RUN_TIME_NOISE), self._random.gauss(1, RUN_POWER_NOISE))
        self._retune()

    def write(self, knob: Knob, value: Value | None) -> None:
        if knob == "memory_lock" or (knob == "graphics_lock" and not self.card.has_graphics_lock):
            raise UnsupportedError(f"{self.info} has no {knob.replace('_', ' ')}.")
        self._advance()
        self._knobs.pop(knob, None)
        if value is not None:
            self._knobs[knob] = value
        self._retune()

    def controls(self) -> Controls:
        default = tuple(self.info.default_application_clocks_mhz or ())
        return Controls(self._limit_mw(), self._limit_mw(), self._knobs.get("application_clocks", default))

    def state(self) -> State:
        self._advance()
        reasons = POWER_CAP * self.operating.capped | THERMAL * self._too_hot
        busy_pct = 0 if self._load is None else 100
        clock_mhz, temperature_c = self.operating.graphics_mhz, round(self._temperature_c)
        return State(self._t_s, self._shown_w, clock_mhz, self._memory_mhz, temperature_c, busy_pct, reasons)

    def drain(self) -> list[tuple[float, float]]:
        self._advance()
        fresh = list(self._buffer)
        self._buffer.clear()
        return fresh

    def energy_j(self) -> float | None:
        self._advance()
        return self._shown_j if self.card.has_counter else None

    def processes(self) -> list[int]:
        return []
