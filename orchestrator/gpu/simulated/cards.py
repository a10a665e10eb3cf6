"""The physics of the simulated cards. docs/simulator.md says what is fitted and what is assumed."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.hardware import GpuInfo

IDLE_ACTIVITY = 0.027


class Load(NamedTuple):
    """One execution of a workload at the top clocks."""

    compute_s: float
    memory_s: float
    fixed_s: float
    activity: float
    """Switching activity of the cores; 1 is a double-precision GEMM."""


class OperatingPoint(NamedTuple):
    graphics_mhz: int
    time_s: float
    power_w: float
    capped: bool


@dataclass(frozen=True)
class CardModel:
    name: str
    graphics_mhz: tuple[int, ...]
    memory_mhz: tuple[int, ...]
    limits_w: tuple[float, float]
    static_w: float
    dynamic_w: float
    knee: float
    """The share of the top clock above which voltage rises."""
    voltage_slope: float
    memory_w: float
    tflops: dict[str, float]
    terabytes_per_s: float
    memory_gib: int
    refresh_s: float
    has_counter: bool = True
    has_graphics_lock: bool = True
    time_factor: float = 1.0
    """How long this very card takes at a given clock, against the model's usual."""

    def info(self, model: str, index: int) -> GpuInfo:
        top = [self.memory_mhz[0], self.graphics_mhz[-1]]
        return GpuInfo(
            index=index,
            uuid=f"SIM-{model}-{index}",
            name=self.name,
            driver="simulator",
            clocks_mhz={memory: list(self.graphics_mhz) for memory in self.memory_mhz},
            memory_mhz=self.memory_mhz[0],
            min_limit_w=self.limits_w[0],
            max_limit_w=self.limits_w[1],
            default_limit_w=self.limits_w[1],
            power_limit_w=self.limits_w[1],
            application_clocks_mhz=top,
            default_application_clocks_mhz=top,
            has_graphics_lock=self.has_graphics_lock,
            persistence=True,
            memory_bytes=self.memory_gib << 30,
            origin="simulated",
        )

    def _core_w(self, graphics_mhz: int, activity: float) -> float:
        share = graphics_mhz / self.graphics_mhz[-1]
        voltage = 1 + self.voltage_slope * max(0.0, share - self.knee)
        return self.static_w + self.dynamic_w * activity * share * voltage**2

    def idle_w(self, graphics_mhz: int) -> float:
        return self._core_w(graphics_mhz, IDLE_ACTIVITY)

    def operate(self, load: Load, graphics_mhz: int, memory_mhz: int, limit_w: float) -> OperatingPoint:
        """The steady state: the highest clock at or below the request that fits under the limit."""
        memory_share = memory_mhz / self.memory_mhz[0]
        memory_s = load.memory_s / memory_share
        for clock in (clock for clock in reversed(self.graphics_mhz) if clock <= graphics_mhz):
            # A soft maximum, because compute and memory traffic overlap well but not perfectly.
            compute_s = load.compute_s * self.graphics_mhz[-1] / clock
            longer_s = max(compute_s, memory_s)
            busy_s = longer_s * (1 + (min(compute_s, memory_s) / longer_s) ** 12) ** (1 / 12)
            busy_s *= self.time_factor
            time_s = busy_s + load.fixed_s
            activity = max(IDLE_ACTIVITY, load.activity * busy_s / time_s)
            power_w = self._core_w(clock, activity) + self.memory_w * memory_share * memory_s / time_s
            if power_w <= limit_w:
                break
        return OperatingPoint(clock, time_s, power_w, clock < graphics_mhz)


def _ladder(low_mhz: int, high_mhz: int, steps: int) -> tuple[int, ...]:
    return tuple(low_mhz + (high_mhz - low_mhz) * i // steps for i in range(steps + 1))


CARDS = {
    "h100": CardModel(
        "NVIDIA H100 80GB HBM3", _ladder(345, 1980, 109), (2619, 1593), (200, 700),
        static_w=100, dynamic_w=502, knee=0.70, voltage_slope=1.0, memory_w=257,
        tflops={"fp64": 62, "fp32": 49.5, "tf32": 430, "fp16": 870, "bf16": 870},
        terabytes_per_s=3.09, memory_gib=80, refresh_s=0.1,
    ),
    "a100": CardModel(
        "NVIDIA A100-PCIE-40GB", _ladder(210, 1410, 80), (1215,), (100, 250),
        static_w=32.2, dynamic_w=107, knee=0.761, voltage_slope=1.58, memory_w=90,
        tflops={"fp64": 19, "fp32": 19, "tf32": 140, "fp16": 280, "bf16": 280},
        terabytes_per_s=1.38, memory_gib=40, refresh_s=0.1,
    ),
    "v100": CardModel(
        "Tesla V100-PCIE-32GB", _ladder(135, 1380, 166), (877,), (125, 250),
        static_w=22, dynamic_w=205, knee=0.80, voltage_slope=0.6, memory_w=30,
        tflops={"fp64": 6.8, "fp32": 13.6, "tf32": 13.6, "fp16": 95}, terabytes_per_s=0.82, memory_gib=32,
        refresh_s=0.02,
    ),
    "p100": CardModel(
        "Tesla P100-PCIE-16GB", _ladder(544, 1328, 62), (715,), (125, 250),
        static_w=30, dynamic_w=135, knee=0.72, voltage_slope=0.85, memory_w=45,
        tflops={"fp64": 4.4, "fp32": 8.8, "tf32": 8.8, "fp16": 17}, terabytes_per_s=0.55, memory_gib=16, refresh_s=0.02,
        has_counter=False, has_graphics_lock=False,
    ),
}  # fmt: skip
SIMULATED_GPUS = 8
POWER_SPREAD = 0.015
TIME_SPREAD = 0.004
"""The standard deviations by which cards of one model differ. They are assumed."""
POOR_GPU = 5
POOR_POWER_FACTOR = 1.2
"""A real fleet has a tail, so one card's cores draw this much more. Under the same limit, it runs slower."""


def card_of(model: str, index: int) -> CardModel:
    """GPU 0 is the model itself. Each other card differs from it, and always in the same way."""
    card = CARDS[model]
    if index == 0:
        return card
    draw = random.Random(f"{model}/{index}")
    power_factor = POOR_POWER_FACTOR if index == POOR_GPU else draw.gauss(1, POWER_SPREAD)
    return replace(
        card,
        static_w=card.static_w * power_factor,
        dynamic_w=card.dynamic_w * power_factor,
        time_factor=draw.gauss(1, TIME_SPREAD),
    )


def survey(model: str) -> list[GpuInfo]:
    return [CARDS[model].info(model, index) for index in range(SIMULATED_GPUS)]
