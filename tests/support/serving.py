"""A language model server with continuous batching, in virtual time, and the objectives that its page would show.

It stands for about 8 billion parameters on an H100. Each step generates a token for every running request, and reads up
to a chunk of the waiting prompts.
"""

import bisect
import csv
import random
from collections import deque
from datetime import datetime
from functools import cache
from typing import NamedTuple

import numpy as np

from orchestrator.gpu.device import Activity
from orchestrator.tuning.records import HostActivity, Latencies, Observation, Served
from tests.support.paced import AS_FOUND, SIGN_S, Job
from tests.support.replayed import LIMITS_W, TOP_MHZ, Physics

HOST_S, WEIGHTS_S, CACHED_TOKEN_S, TOKEN_S = 0.001, 0.006, 4e-8, 3e-5
CHUNK, MOST_RUNNING = 2048, 128
COMPUTE_W, STALLED_W, MEMORY_W = 480.0, 170.0, 130.0
EDGES_S = {
    "ttft": (0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0),
    "itl": (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0),
    "e2e": (0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0),
}
"""vLLM's."""


class Request(NamedTuple):
    at_s: float
    prompt: int
    generated: int


@cache
def trace(path):
    with open(path) as file:
        rows = list(csv.DictReader(file))
    times_s = [datetime.fromisoformat(row["TIMESTAMP"][:26]).timestamp() for row in rows]
    return [
        Request(1 + at_s - times_s[0], max(1, int(row["ContextTokens"])), max(1, int(row["GeneratedTokens"])))
        for at_s, row in zip(times_s, rows, strict=True)
    ]


def thinned(requests, share, seed=0):
    rng = random.Random(f"thin {seed}")
    return [request for request in requests if rng.random() < share]


class ModelServer:
    def __init__(self, requests, slos=(), physics=None, seed=0, switch_s=0.05, has_page=True):
        self._arrivals, self._waiting, self._slos = deque(requests), deque(), slos
        self._physics, self._switch_s, self._has_page = physics or Physics(), switch_s, has_page
        self._running, self._steps, self._cached, self._read = [], 0, 0, 0
        """Each running request's last step, arrival and tokens, in the order of their ends."""
        self._in_force = self._asked = AS_FOUND
        self._due_s = 0.0
        self.random = random.Random(seed)
        self.latencies = {name: [] for name in EDGES_S}
        """Seconds, and how many took that."""
        self.time_s = self.energy_j = self.idle_s = self.idle_j = 0.0
        self.period_s, self.awaits_work = 0.5, False
        self._sums = [0.0] * 7

    @property
    def finished(self):
        return not (self._arrivals or self._waiting or self._running)

    def percentile_s(self, name, percentile):
        values_s, counts = np.array(sorted(self.latencies[name])).T
        return float(values_s[np.searchsorted(counts.cumsum(), percentile / 100 * counts.sum())])

    def mean_s(self, name):
        values_s, counts = np.array(self.latencies[name]).T
        return float(np.average(values_s, weights=counts))

    def met_pct(self, slo):
        values_s, counts = np.array(self.latencies[slo.metric]).T
        return float(100 * counts[values_s <= slo.threshold_s].sum() / counts.sum())

    def _cost(self, tokens, clock_mhz):
        """A step's seconds on the card, its joules beyond idling, and its seconds of memory traffic."""
        physics, ratio = self._physics, TOP_MHZ / clock_mhz
        compute_s, memory_s = tokens * TOKEN_S, WEIGHTS_S + self._cached * CACHED_TOKEN_S
        # Memory-bound kernels follow the clock a little, and wholly once it is too low to keep the memory busy.
        waiting_s = memory_s * max(1 + physics.sensitivity / 5 * (ratio - 1), 0.55 * ratio)
        busy_s = ((compute_s * ratio) ** 3 + waiting_s**3) ** (1 / 3)
        voltage = physics.squared_voltage(clock_mhz) / physics.squared_voltage(TOP_MHZ)
        cores_j = voltage * (COMPUTE_W * compute_s + STALLED_W * (busy_s / ratio - compute_s))
        return busy_s, cores_j + MEMORY_W * memory_s, memory_s

    def _clock_mhz(self, tokens):
        clock_mhz, cap_w = self._in_force.graphics_mhz or TOP_MHZ, self._in_force.power_limit_w or LIMITS_W[1]
        while cap_w < LIMITS_W[1] and clock_mhz > 400:
            busy_s, work_j, _ = self._cost(tokens, clock_mhz)
            if work_j / busy_s + self._physics.idle_w(clock_mhz) <= cap_w:
                break
            clock_mhz -= 45
        return clock_mhz

    def _pass(self, time_s, clock_mhz, *amounts):
        self.time_s += time_s
        self.energy_j += time_s * self._physics.idle_w(clock_mhz)
        for place, amount in enumerate((time_s * clock_mhz, *amounts)):
            self._sums[place] += amount

    def _step(self, until_s):
        room, started, running = CHUNK - len(self._running), [], len(self._running)
        while self._waiting and room and running + len(started) < MOST_RUNNING:
            taken = min(room, self._waiting[0].prompt - self._read)
            room, self._read = room - taken, self._read + taken
            if self._read == self._waiting[0].prompt:
                started.append(self._waiting.popleft())
                self._read = 0
        tokens = CHUNK - room
        clock_mhz = self._clock_mhz(tokens)
        busy_s, work_j, memory_s = self._cost(tokens, clock_mhz)
        step_s, steps = busy_s + HOST_S, 1
        if tokens == running:  # nothing changes until a request comes or ends
            steps = max(1, min(self._running[0][0] - self._steps, int((until_s - self.time_s) / step_s)))
        amounts = (busy_s, memory_s, tokens * TOKEN_S * TOP_MHZ / clock_mhz, running + len(started), tokens - running)
        self._pass(steps * step_s, clock_mhz, *(steps * amount for amount in amounts))
        self.energy_j += steps * work_j
        self._steps, self._cached = self._steps + steps, self._cached + steps * running
        if running:
            self.latencies["itl"].append((step_s, steps * running))
        for request in started:
            self.latencies["ttft"].append((self.time_s - request.at_s, 1))
            self._cached += request.prompt + 1
            bisect.insort(self._running, (self._steps + request.generated - 1, request))
        while self._running and self._running[0][0] <= self._steps:
            request = self._running.pop(0)[1]
            self.latencies["e2e"].append((self.time_s - request.at_s, 1))
            self._cached -= request.prompt + request.generated

    def _run_until(self, end_s):
        while self.time_s < end_s:
            if self.time_s >= self._due_s:
                self._in_force = self._asked
            while self._arrivals and self._arrivals[0].at_s <= self.time_s:
                self._waiting.append(self._arrivals.popleft())
            next_s = self._arrivals[0].at_s if self._arrivals else end_s
            until_s = min(end_s, next_s, self._due_s if self._due_s > self.time_s else end_s)
            if self._waiting or self._running:
                self._step(until_s)
                continue
            idle_s, before_j = until_s - self.time_s, self.energy_j
            self._pass(idle_s, self._in_force.graphics_mhz or TOP_MHZ)
            self.time_s, self.idle_s, self.idle_j = (
                until_s,
                self.idle_s + idle_s,
                self.idle_j + self.energy_j - before_j,
            )

    def _taken_in(self, slo, first):
        edges_s, new = EDGES_S[slo.metric], self.latencies[slo.metric][first:]
        edge_s = edges_s[bisect.bisect(edges_s, slo.threshold_s) - 1]
        near_s = edges_s[max(0, bisect.bisect(edges_s, 0.8 * edge_s) - 1)]
        counts = (sum(count for value_s, count in new if value_s > over_s) for over_s in (-1, edge_s, near_s))
        return Latencies(*counts, edge_s)

    def advance(self, setting):
        if setting != self._asked:
            self._asked, self._due_s = setting, self.time_s + self._switch_s
        start_s, start_j, self._sums = self.time_s, self.energy_j, [0.0] * 6
        firsts = {name: len(values) for name, values in self.latencies.items()}
        end_s = start_s + self.period_s * self.random.uniform(1.0, 1.06)
        work_s = start_s if self._waiting or self._running or not self._arrivals else self._arrivals[0].at_s
        stirred = self.awaits_work and (sign_s := work_s + self.random.uniform(*SIGN_S)) < end_s
        self._run_until(sign_s if stirred else end_s)
        duration_s = self.time_s - start_s
        clock, busy_s, memory_s, compute_s, generated, prompt = self._sums
        busy, traffic, tensor = (100 * time_s / duration_s for time_s in (busy_s, 0.85 * memory_s, 0.6 * compute_s))
        served = Served(
            tuple(self._taken_in(slo, firsts[slo.metric]) for slo in self._slos),
            len(self.latencies["e2e"]) - firsts["e2e"],
            generated,
            prompt,
            len(self._waiting) - bool(self._read),
            len(self._running) + bool(self._read),
        )
        return Observation(
            start_s,
            self.time_s,
            (self.energy_j - start_j) * self.random.gauss(1, 0.005),
            setting,
            clock / duration_s,
            Activity(busy, 0.9 * busy, traffic, 0.4 * busy, 0.1 * busy, tensor, 0.0, 0.02 * busy, 0.0),
            round(min(100, 1.2 * traffic)),
            round(busy),
            work=generated if self._has_page else None,
            last_mhz=self._in_force.graphics_mhz or TOP_MHZ,
            host=HostActivity(1.0, listens=True),
            served=served if self._has_page else None,
            stirred=stirred,
        )

    run = Job.run
    tuned_by = Job.tuned_by
