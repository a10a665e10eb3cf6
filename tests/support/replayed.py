"""Recordings of real jobs, replayed at any clock. The unevenness is recorded, and the response to the clock modelled."""

import csv
import random
from functools import cache
from typing import NamedTuple

import numpy as np

from orchestrator.gpu.device import Activity
from orchestrator.gpu.simulated.cards import CARDS
from tests.support.paced import Job, Response, Stage

CLOCKS_MHZ = CARDS["h100"].graphics_mhz
LIMITS_W = (200, 700)
TOP_MHZ = CLOCKS_MHZ[-1]
LOADED_IDLE_W, STATIC_W = 128.0, 78.0
"""An H200 with a model loaded at its top clock, and what is left of that with no clock at all."""
PIECES_S = (5.0, 20.0)
"""A replay joins pieces of this length from random places, so that its noise never repeats."""
WARM_UP_S = 10.0
"""The recording's first seconds of work are played only at the start."""
POWER_ROWS = 20


class Physics(NamedTuple):
    """What a recording at one clock cannot show."""

    sensitivity: float = 0.7
    """The share of the busy time that follows the clock."""
    hidden: float = 0.0
    """The share of the card's added time that falls in its gaps, where the host would have kept it waiting anyway."""
    knee: float = 0.7
    voltage_slope: float = 1.0
    memory_share: float = 0.2
    """Of the working power, the part that the clock's voltage does not touch."""

    def squared_voltage(self, clock_mhz):
        return (1 + self.voltage_slope * max(0.0, clock_mhz / TOP_MHZ - self.knee)) ** 2

    def idle_w(self, clock_mhz):
        share = clock_mhz / TOP_MHZ * self.squared_voltage(clock_mhz) / self.squared_voltage(TOP_MHZ)
        return STATIC_W + (LOADED_IDLE_W - STATIC_W) * share


def some_physics(rng, hidden=(0.0, 0.0)):
    ranges = ((0.3, 1.0), hidden, (0.6, 0.8), (0.6, 1.6), (0.1, 0.3))
    return Physics(*(rng.uniform(*one) for one in ranges))


class Row(NamedTuple):
    duration_s: float
    working_w: float
    clock_mhz: float
    counters: Activity
    memory_util_pct: float
    gpu_util_pct: float


def _working_w(table, durations_s):
    """The counter steps out of time with the rows, so its energy is shared among a few of them by their activity."""
    energies_j = np.diff(table["energy_mj"]) / 1000 - LOADED_IDLE_W * durations_s
    activity = sum(table[name][1:] for name in ("sm_pct", "dram_pct", "tensor_pct")) + 0.01
    starts = np.arange(0, len(durations_s), POWER_ROWS)
    per_activity = np.add.reduceat(energies_j, starts) / np.add.reduceat(activity * durations_s, starts)
    return activity * np.maximum(0, np.repeat(per_activity, POWER_ROWS)[: len(activity)])


@cache
def recording(stem):
    """The rows from the job's first work to its last. `stem` is the path up to `-counters.csv`."""
    with open(f"{stem}-work.csv") as file:
        logged_s = [float(line["t_s"]) for line in csv.DictReader(file)]
    table = np.genfromtxt(f"{stem}-counters.csv", delimiter=",", names=True)
    table = table[(table["t_s"] >= logged_s[0]) & (table["t_s"] <= logged_s[-1])]
    durations_s = np.diff(table["t_s"])
    return [
        Row(
            float(duration_s),
            float(power_w),
            float(line["sm_mhz"]),
            Activity(*(float(line[name]) for name in Activity._fields)),
            float(line["memory_util_pct"]),
            float(line["gpu_util_pct"]),
        )
        for duration_s, power_w, line in zip(durations_s, _working_w(table, durations_s), table[1:], strict=True)
    ]


def responder(row, physics):
    busy = row.counters.graphics_pct / 100

    def at(clock_mhz):
        ratio = row.clock_mhz / clock_mhz
        stretch = 1 + physics.sensitivity * (ratio - 1)
        added = busy * (stretch - 1)
        pace = 1 / (1 + added - min(1 - busy, physics.hidden * added * (1 - busy)))
        cores = stretch / ratio * physics.squared_voltage(clock_mhz) / physics.squared_voltage(row.clock_mhz)
        work_j = row.working_w * (physics.memory_share + (1 - physics.memory_share) * cores)
        graphics, sm, dram, occupancy, *pipes = row.counters
        held, cycles = stretch * pace, ratio * pace
        counters = Activity(graphics * held, sm * held, dram * pace, occupancy * held, *(pct * cycles for pct in pipes))
        power_w = physics.idle_w(clock_mhz) + work_j * pace
        return Response(pace, power_w, clock_mhz, counters, row.memory_util_pct * pace, row.gpu_util_pct * held)

    @cache
    def respond(setting):
        """A cap gives the highest clock whose power fits. The card's own limit is already in the recording."""
        response = at(min(row.clock_mhz, setting.graphics_mhz or TOP_MHZ))
        if setting.power_limit_w and setting.power_limit_w < LIMITS_W[1]:
            while response.power_w > setting.power_limit_w and response.clock_mhz > CLOCKS_MHZ[0]:
                response = at(max(CLOCKS_MHZ[0], response.clock_mhz - 15))
        return response

    return respond


def stages_of(rows, physics, seed, baseline_s):
    rng, each = random.Random(f"replay {seed}"), [Stage(responder(row, physics), row.duration_s) for row in rows]
    row_s = sum(row.duration_s for row in rows) / len(rows)
    warm = round(WARM_UP_S / row_s)
    stages = each[:warm]
    while len(stages) * row_s < baseline_s:
        count = round(rng.uniform(*PIECES_S) / row_s)
        first = rng.randrange(warm, len(each))
        stages += [each[warm + (place - warm) % (len(each) - warm)] for place in range(first, first + count)]
    return stages[: round(baseline_s / row_s)]


def replay(stages, seed=0, **fields):
    return Job(stages, seed, **{"scatter": 0.0, "drift": 0.0} | fields)
