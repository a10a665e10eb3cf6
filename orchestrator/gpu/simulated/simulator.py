"""A modelled GPU in virtual time: capping, heat, and a sensor with refresh, lag and noise."""

import math
import random
from collections import deque
from collections.abc import Callable

from orchestrator import knobs
from orchestrator.clock import Clock
from orchestrator.gpu.device import Controls, GpuProcess, GpuState, Throttle, UnsupportedError, Writes, bits_of
from orchestrator.gpu.simulated.cards import Load, OperatingPoint, card_of
from orchestrator.knobs import APPLICATION_CLOCKS, GRAPHICS_LOCK, LIMIT, Value, control_named, every_control

TICK_S = 0.02
SENSOR_LAG_S = 0.012
AMBIENT_C = 34.0
HEAT_LAG_S = 4.0
HEAT_AT_LIMIT_C = 30.0
LEAKAGE_PER_C = 0.0004
SLOWDOWN_C = 87.0
RECOVERY_C = 84.0
SAMPLE_NOISE = 0.004
RUN_POWER_NOISE = 0.005
RUN_TIME_NOISE = 0.002

Effect = Callable[[OperatingPoint, Value], OperatingPoint]
"""What a control's value does to the steady state under load."""
_effects: dict[str, Effect] = {}


def add_knob(knob: knobs.Knob, effect: Effect) -> None:
    """Give every simulated card a knob beyond clocks and the limit."""
    knobs.register(knob)
    for control in knob.controls:
        _effects[control.name] = effect


def leakage_factor(temperature_c: float) -> float:
    return 1 + LEAKAGE_PER_C * (temperature_c - 60)


class SimulatedGpu:
    def __init__(self, model: str, index: int, clock: Clock, seed: int | str) -> None:
        self.card = card_of(model, index)
        self.info = self.card.info(model, index)
        self.ambient_c = AMBIENT_C
        self._clock = clock
        self._random = random.Random(f"{seed}/{index}")
        self._defaults = {
            control.name: value for control in every_control() if (value := control.found(self.info)) is not None
        }
        self._values: Writes = dict(self._defaults)
        self._load: Load | None = None
        self._time_factor = self._power_factor = 1.0
        self._t_s = clock.now()
        self._tick = math.floor(self._t_s / TICK_S) + 1
        self._temperature_c = self.ambient_c
        self._too_hot = False
        self._retune()
        self._sensed_w = self._shown_w = self.operating.power_w
        self._energy_j = self._shown_j = 1000.0
        self._buffer: deque[tuple[float, float]] = deque(maxlen=120)

    def _retune(self) -> None:
        card = self.card
        self._memory_mhz, asked_mhz = self._values[APPLICATION_CLOCKS.name]
        if GRAPHICS_LOCK.name in self._values:
            _, asked_mhz = self._values[GRAPHICS_LOCK.name]
        if self._too_hot:
            asked_mhz = min(asked_mhz, card.graphics_mhz[len(card.graphics_mhz) // 2])
        if self._load is None:
            self.operating = OperatingPoint(asked_mhz, math.inf, card.idle_w(asked_mhz), False)
            return
        steady = card.operate(self._load, asked_mhz, self._memory_mhz, self._limit_mw() / 1000)
        for control, effect in _effects.items():
            steady = effect(steady, self._values[control])
        self.operating = steady._replace(
            time_s=steady.time_s * self._time_factor, power_w=steady.power_w * self._power_factor
        )

    def _limit_mw(self) -> int:
        (limit_mw,) = self._values[LIMIT.name]
        return limit_mw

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
            self._shown_w = reading_w
            self._shown_j = self._energy_j
        self._tick += 1
        too_hot = self._temperature_c > (RECOVERY_C if self._too_hot else SLOWDOWN_C)
        if too_hot != self._too_hot:
            self._too_hot = too_hot
            self._retune()

    def run(self, load: Load | None) -> None:
        """Start a load, or with None go idle. Each start draws its own run-to-run variation."""
        self._advance()
        self._load = load
        self._time_factor = self._random.gauss(1, RUN_TIME_NOISE)
        self._power_factor = self._random.gauss(1, RUN_POWER_NOISE)
        self._retune()

    def write(self, control: str, value: Value | None) -> None:
        if not control_named(control).available(self.info):
            raise UnsupportedError(f"{self.info} has no {control_named(control).label}.")
        self._advance()
        if value is None:
            value = self._defaults.get(control)
        if value is None:
            self._values.pop(control, None)
        else:
            self._values[control] = value
        self._retune()

    def controls(self) -> Controls:
        readable = {name: value for name, value in self._values.items() if control_named(name).readable}
        return Controls(readable, self._limit_mw())

    def state(self) -> GpuState:
        self._advance()
        throttle = Throttle.POWER_CAP if self.operating.capped else Throttle.NONE
        if self._too_hot:
            throttle |= Throttle.THERMAL
        return GpuState(
            t_s=self._t_s,
            power_w=self._shown_w,
            graphics_mhz=self.operating.graphics_mhz,
            memory_mhz=self._memory_mhz,
            temperature_c=round(self._temperature_c),
            utilization_pct=0 if self._load is None else 100,
            event_reasons=bits_of(throttle),
        )

    def drain(self) -> list[tuple[float, float]]:
        self._advance()
        fresh = list(self._buffer)
        self._buffer.clear()
        return fresh

    def energy_j(self) -> float | None:
        self._advance()
        return self._shown_j if self.card.has_counter else None

    def has_contexts(self) -> bool:
        return False

    def clients(self) -> list[GpuProcess] | None:
        return []
