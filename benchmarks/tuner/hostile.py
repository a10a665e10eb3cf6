"""Jobs that mislead a tuner: wrong counts and counters, servers that do not say so, and ranks that wait for each other.

Each lasts from two minutes to an hour, on a card whose clock takes up to 0.5 s to change.
"""

import math
import random

from benchmarks.tuner import jobs
from orchestrator.gpu.device import Activity
from orchestrator.gpu.simulated.cards import CARDS, Load
from orchestrator.tuning.records import Peers
from tests.support import paced

DURATIONS_S = (120, 3600)
PIPES = ("integer_pct", "tensor_pct", "fp64_pct", "fp32_pct", "fp16_pct")


def _between(rng, low, high):
    """Evenly on a log scale."""
    return low * (high / low) ** rng.random()


def _misread(seed, distortion, **fields):
    """A simulated job, cut short at random. `distortion` takes a generator and gives the job's `distort`."""
    rng = random.Random(f"hostile {seed}")
    case = jobs.simulated(seed, switch_s=rng.uniform(0.01, 0.5), **fields)
    whole, left_s, stages = case.make(), _between(rng, *DURATIONS_S), []
    for stage in whole.stages:
        if left_s > 0:
            stages.append(stage._replace(baseline_s=min(stage.baseline_s, left_s)))
        left_s -= stage.baseline_s
    return case._replace(make=lambda: case.make(stages=stages, distort=distortion(random.Random(f"wrong {seed}"))))


def _scaled(seen, factor, *names):
    counters = seen.counters._asdict()
    return seen._replace(counters=Activity(**counters | {name: counters[name] * factor for name in names}))


def _without_pipes(seen):
    """As DCGM shows work that leaves the tensor units idle."""
    return seen._replace(counters=seen.counters._replace(**dict.fromkeys(PIPES)))


def lossy_counts(seed):
    """The faster the job goes, the more of its count is lost. Without counters, the count does not move at all."""
    has_counters = seed % 4 > 0

    def distortion(rng):
        shown = rng.uniform(0, 0.8) if has_counters else 0.0
        return lambda seen, pace: seen._replace(work=seen.work * pace ** (shown - 1))

    return _misread(seed, distortion, step_s=_between(random.Random(seed), 0.01, 1), has_counters=has_counters)


def biased_counters(seed):
    """Traffic shows only a part of the slowdown; or there is too little of it, and the rest of the counters do."""

    def distortion(rng):
        shown = rng.uniform(0.1, 0.95)

        def distort(seen, pace):
            hidden = pace ** (shown - 1)
            seen = seen._replace(memory_util_pct=min(100, round(seen.memory_util_pct * hidden)))
            if seed % 3 == 0:
                return seen._replace(counters=Activity())
            if seed % 3 == 1:
                return _scaled(_scaled(seen, hidden, "sm_pct"), 0.01, "dram_pct")
            return _scaled(seen, hidden, "dram_pct")

        return distort

    return _misread(seed, distortion)


def flat_counters(seed):
    """Traffic keeps its noise and ignores the pace, with or without other counters; or all of them freeze."""

    def distortion(rng):
        frozen = []

        def distort(seen, pace):
            if seed % 3 == 0:
                if not frozen and seen.counters.graphics_pct > 20:
                    frozen.append(seen.counters)
                return seen._replace(counters=frozen[0]) if frozen else seen
            seen = _scaled(seen, 1 / pace, "dram_pct")
            return seen if seed % 3 == 1 else _without_pipes(seen)

        return distort

    return _misread(seed, distortion)


def dead_counters(seed):
    """They read zero on a busy card, from the start or from some moment on."""

    def distortion(rng):
        dies_s = 0.0 if seed % 2 else _between(rng, 5, 1000)
        return lambda seen, pace: seen._replace(counters=Activity(*[0.0] * 9)) if seen.start_s >= dies_s else seen

    return _misread(seed, distortion)


def _gpu_work(rng, card):
    """Work with no part on the host, from bound by compute to bound by memory."""
    load = Load(1.0, rng.uniform(0.15, 2.0), 0.0, rng.uniform(0.3, 1.1))
    return paced.modelled(card, load, (rng.uniform(2, 25), rng.choice([0, rng.uniform(5, 70)]), rng.uniform(1, 30)))


def servers(seed):
    """Requests of 20 ms to 1 s at a load of 10 to 70%, singly or in bursts. Nothing says that it is a server."""
    rng = random.Random(f"server {seed}")
    card = rng.choice(["h100", "a100", "v100"])
    respond, service_s, load = _gpu_work(rng, card), _between(rng, 0.02, 1.0), rng.uniform(0.1, 0.7)
    burst, burst_load = rng.choice([1, 1, 5, 30]), rng.choice([0.8, 1.0, 2.0, 100.0])
    until_s = max(_between(rng, *DURATIONS_S), 10 * burst * service_s / load)
    arrivals_s = paced.arrivals(rng, load, service_s, until_s, burst, burst_load)
    spread = rng.choice([0.0, 0.5])
    services_s = [service_s * rng.lognormvariate(-(spread**2) / 2, spread) for _ in arrivals_s]
    host = rng.choice(["sleeping", "spinning", "polling"])

    def make():
        return paced.Server(respond, paced.idle(card), arrivals_s, services_s, seed, host)

    return jobs.Case(host, make, CARDS[card].graphics_mhz, CARDS[card].limits_w)


def ranks(seed):
    """Two to eight ranks start up to 30 s apart. One job in five runs on nodes whose wall clocks are not set."""
    rng = random.Random(f"ranks {seed}")
    card, count = rng.choice(["h100", "a100", "v100"]), rng.randint(2, 8)
    respond, baseline_s = jobs.some_work(rng, card)[0], _between(rng, DURATIONS_S[0], DURATIONS_S[1] / math.sqrt(count))
    starts_s = [rng.uniform(0, 30) for _ in range(count)]
    shares = [1.0, *(1 - rng.choice([0.0, 0.0, 0.1]) * rng.random() for _ in range(count - 1))]
    spins, peers = rng.random() < 0.7, Peers.UNSYNCHRONISED if seed % 5 == 0 else Peers.SCHEDULED

    def make():
        return paced.Ranks(respond, paced.idle(card), baseline_s, starts_s, shares, seed, spins, peers)

    return jobs.Case(str(peers), make, CARDS[card].graphics_mhz, CARDS[card].limits_w)
