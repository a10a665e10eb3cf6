"""The jobs that the tuner is judged on: recorded programs stretched to an hour, and simulated ones."""

import csv
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import DATA
from orchestrator.gpu.device import Activity
from orchestrator.gpu.simulated.cards import CARDS, Load
from tests.support import replayed
from tests.support.paced import Job, Response, Stage, idle, modelled

HOUR_S = 3600
ROUGH = [DATA / "rough" / name for name in ("accumulate", "finetune", "rollout")]
RECORDINGS = Path(__file__).parents[1] / "recordings"
"""These were made by `benchmarks.record_uneven`."""
UNEVEN = ROUGH + [RECORDINGS / name for name in ("diffusion", "embedding", "recommender", "segmentation")]
"""The method was developed with these in view."""
HELD_OUT = [RECORDINGS / name for name in ("graph", "spectral", "speech")]
SMOOTHING_MHZ = 60
A100_LIMITS_W = (100, 400)
"""Of the SXM card. The recording has no caps, so one is taken to give the highest clock whose power fits."""
COLUMNS = ("time_s", "power_w", "graphics_pct", "sm_pct", "dram_pct", "memory_util_pct", "gpu_util_pct")
TIME, POWER, GRAPHICS, SM, DRAM, MEMORY_UTIL, GPU_UTIL = range(len(COLUMNS))


class Case(NamedTuple):
    name: str
    make: Callable[..., Job]
    """Takes overrides of the job's fields, and gives the same job afresh."""
    clocks_mhz: Sequence[int]
    limits_w: tuple[float, float]


def _smoothed(clocks, values):
    """A local line through the logs. Three repeats leave up to 9% of noise in a mean, which no clock caused."""
    weights = [np.exp(-0.25 * ((clocks - clock) / SMOOTHING_MHZ) ** 2) for clock in clocks]
    fits = [np.polyfit(clocks - clock, np.log(values), 1, w=w)[1] for clock, w in zip(clocks, weights, strict=True)]
    return np.exp(fits)


class Program:
    """One program's curves. Whatever a signal shows for each unit of work is as recorded, errors and all."""

    def __init__(self, runs, smooth):
        self.clocks = np.array(sorted(runs))
        self.repeats = [np.array(runs[clock]) for clock in self.clocks]
        rates = np.array([(1 / rows[:, TIME]).mean() for rows in self.repeats])
        self.means = np.array([rows.mean(axis=0) for rows in self.repeats])
        self.rates, self.power_w = rates, self.means[:, POWER]
        if smooth:
            self.rates = np.maximum.accumulate(_smoothed(self.clocks, rates))
            self.power_w = _smoothed(self.clocks, self.power_w)
        self._shown = self.means * (self.rates / rates)[:, None]
        self.index = cache(self._index)
        self.respond = cache(self._respond)

    def _index(self, setting):
        fits = self.clocks <= (setting.graphics_mhz or self.clocks[-1])
        if setting.power_limit_w and setting.power_limit_w < A100_LIMITS_W[1]:
            fits &= self.power_w <= setting.power_limit_w
        return int(np.flatnonzero(fits).max(initial=0))

    def _respond(self, setting):
        i = self.index(setting)
        shown = self._shown[i].tolist()
        counters = Activity(shown[GRAPHICS], shown[SM], shown[DRAM])
        pace = float(self.rates[i] / self.rates[-1])
        return Response(pace, float(self.power_w[i]), int(self.clocks[i]), counters, *shown[MEMORY_UTIL:])


class RecordedJob(Job):
    """The program again and again. Each run of it is one of the real repeats at the clock in force."""

    def __init__(self, program, **fields):
        super().__init__([Stage(program.respond, HOUR_S)], **fields)
        self._program, self._until_s, self._draw = program, 0.0, 0.0

    def advance(self, setting):
        i = self._program.index(setting)
        rows = self._program.repeats[i]
        if self.time_s >= self._until_s:
            self._until_s, self._draw = self.time_s + self._program.means[i, TIME], self.random.random()
        row = rows[int(self._draw * len(rows))]
        self._speed = float(1 / row[TIME] / (1 / rows[:, TIME]).mean())
        self._factors = (row / np.maximum(self._program.means[i], 1e-9)).tolist()
        seen = super().advance(setting)
        if not self.has_counters:
            return seen._replace(memory_util_pct=min(100, round(seen.memory_util_pct * self._factors[MEMORY_UTIL])))
        columns = zip(seen.counters, (GRAPHICS, SM, DRAM), strict=False)
        return seen._replace(counters=Activity(*[value * self._factors[column] for value, column in columns]))

    def disturbance(self, duration_s):
        return self._speed, self._factors[POWER], 1 + self.random.gauss(0, self.scatter)


@cache
def programs(smooth):
    runs = defaultdict(lambda: defaultdict(list))
    with (DATA / "pace/a100-activity.csv").open() as file:
        for row in csv.DictReader(file):
            runs[row["workload"]][int(row["graphics_mhz"])].append([float(row[name]) for name in COLUMNS])
    return {name: Program(by_clock, smooth) for name, by_clock in runs.items()}


def recorded(seed, smooth=True, **fields):
    names = sorted(programs(smooth))
    name = names[seed % len(names)]
    program = programs(smooth)[name]
    return Case(
        name, lambda **more: RecordedJob(program, seed=seed, **fields | more), program.clocks.tolist(), A100_LIMITS_W
    )


def some_work(rng, card, steps=1):
    """Anything from compute-bound to memory-bound. Over `steps`, the host's share of its time changes."""
    memory_s, activity = rng.uniform(0.15, 2.0), rng.uniform(0.3, 1.1)
    pipes = (rng.uniform(2, 25), rng.choice([0, rng.uniform(5, 70)]), rng.uniform(1, 30))
    host_s = rng.choice([0.02, 0.1, 0.3, 1.5]) * max(1.0, memory_s)
    hosts_s = host_s * np.geomspace(1, rng.uniform(0.5, 2), steps)
    return [modelled(card, Load(1.0, memory_s, float(fixed_s), activity), pipes) for fixed_s in hosts_s]


def simulated(seed, **fields):
    """Rounds of training, evaluation and a checkpoint, after a start on the host. One job in four only trains."""
    rng = random.Random(f"job {seed}")
    card = rng.choice(["h100", "a100", "v100"])
    rounds = rng.randint(4, 30)
    round_s, evaluation_share = HOUR_S / rounds, rng.uniform(0.05, 0.3)
    (evaluation,), pause_s, plain = some_work(rng, card), rng.uniform(1, 15), rng.random() < 0.25
    stages = [Stage(idle(card), rng.uniform(2, 20), counted=False)]
    for training in some_work(rng, card, rounds):
        if plain:
            stages.append(Stage(training, round_s))
        else:
            stages.append(Stage(training, round_s * (1 - evaluation_share) - pause_s))
            stages.append(Stage(evaluation, round_s * evaluation_share, counted=False))
            stages.append(Stage(idle(card), pause_s, counted=False))
    noise = {"scatter": rng.uniform(0.005, 0.05), "drift": rng.uniform(0.005, 0.04), "drift_s": 5 * 60 ** rng.random()}
    if fields.pop("counts", False):
        fields["step_s"] = 0.1 * 40 ** rng.random()
    return Case(
        card,
        lambda **more: Job(**{"stages": stages, "seed": seed} | noise | fields | more),
        CARDS[card].graphics_mhz,
        CARDS[card].limits_w,
    )


def short(seed):
    """Two silent minutes of one kind of work."""
    rng = random.Random(f"short {seed}")
    card = rng.choice(["h100", "a100", "v100"])
    stages = [Stage(idle(card), 1.0), Stage(some_work(rng, card)[0], 119.0)]
    return Case(card, lambda **more: Job(stages, seed, **more), CARDS[card].graphics_mhz, CARDS[card].limits_w)


def uneven(seed, stems=UNEVEN, hidden=(0.0, 0.0), baseline_s=HOUR_S, **fields):
    """A real job's recording, with a response to the clock that is drawn for each seed."""
    stem, rng = stems[seed % len(stems)], random.Random(f"uneven {seed}")
    stages = replayed.stages_of(replayed.recording(stem), replayed.some_physics(rng, hidden), seed, baseline_s)
    fields["switch_s"] = rng.uniform(0.01, 0.1)
    return Case(
        stem.name, lambda **more: replayed.replay(stages, seed, **fields | more), replayed.CLOCKS_MHZ, replayed.LIMITS_W
    )
