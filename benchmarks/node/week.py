"""A simulated week of eight cards on which every job is adopted, beside GEEPAFS and the best single default.

The week's jobs are drawn from a pool, each of which is simulated once. It needs the recordings under SWEEPCTL_DATA.
"""

import argparse
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import NamedTuple

from benchmarks.common import show
from benchmarks.tuner import jobs, serving
from benchmarks.tuner.peers import geepafs
from orchestrator.auto.adoption import BUSY_MEMORY_S
from orchestrator.auto.choosing import Manner, could_save_j
from orchestrator.records import Setting
from orchestrator.spec.policy import Auto
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.records import ADOPTED_PERIOD_S, Options
from orchestrator.tuning.traits import Mean
from orchestrator.usage.records import CardReading
from tests.support.paced import AS_FOUND
from tests.support.replayed import CLOCKS_MHZ
from tests.support.serving import ModelServer

AUTO = Auto.model_validate({})
WEEK_S = 8 * 7 * 86_400
EMPTY_W = 81.0
SHARES = {"training": 0.55, "server": 0.18, "notebook": 0.12, "short": 0.05}
"""Of the cards' time. For the rest they are empty."""
POOL = {"training": 28, "server": 6, "notebook": 6, "short": 14}
DEFAULTS = [*map(Setting, range(1965, 1829, -15)), *(Setting(power_limit_w=cap_w) for cap_w in (650, 600, 550, 500))]
HINDSIGHT = "each job's best clock"
MANNERS = {"server": Manner.SERVER, "notebook": Manner.NOTEBOOK}


class Case(NamedTuple):
    make: Callable
    speed: Callable
    """How long a finished job took, or its requests or cells on average."""
    idle_w: float = 0.0
    """What a job that waits would draw while another run of it goes on."""


def case_of(kind, seed):
    rng = random.Random(f"week {kind} {seed}")
    if kind == "server":
        requests = serving.requests_of(("code", "conv")[seed % 2], serving.LOADS[seed % 3], seed)
        card = serving.card_of(seed)
        return Case(
            lambda: ModelServer(requests, has_page=False, **card),
            lambda job: job.mean_s("e2e"),
            card["physics"].idle_w(CLOCKS_MHZ[-1]),
        )
    if kind == "notebook":
        make, physics = serving.notebook_of(bool(seed % 2), "notebook", seed)
        return Case(make, lambda job: fmean(job.latencies_s), physics.idle_w(CLOCKS_MHZ[-1]))
    length_s = rng.uniform(20, 110) if kind == "short" else rng.uniform(1800, 3 * 3600)
    return Case(jobs.uneven(seed, baseline_s=length_s).make, lambda job: job.time_s)


def adopted(job, tuner):
    def decide(seen):
        if job.time_s < AUTO.min_job_time_s:
            return AS_FOUND
        setting = tuner.observe(seen).setting
        job.period_s, job.awaits_work = tuner.period_s, tuner.awaits_work
        return setting

    return job.run(decide)


def with_hindsight(case, alone):
    """The job at the lowest fixed clock that keeps its limit, from the moment at which it could be adopted."""
    low, high, best = -1, len(CLOCKS_MHZ) - 1, alone
    while high - low > 1:
        middle, job = (low + high) // 2, case.make()
        job.period_s, setting = 20, Setting(CLOCKS_MHZ[middle])
        job.run(lambda seen, job=job, setting=setting: setting if job.time_s >= AUTO.min_job_time_s else AS_FOUND)
        is_kept = 100 * (case.speed(job) / case.speed(alone) - 1) <= AUTO.max_slowdown_pct
        low, high, best = (low, middle, job) if is_kept else (middle, high, best)
    return best


def watched(job, manner):
    """The job left alone, and what the watcher would estimate of it."""
    busy, estimates_j, job.period_s = Mean(BUSY_MEMORY_S), [], ADOPTED_PERIOD_S

    def note(seen):
        if job.time_s >= AUTO.min_job_time_s:
            busy.add(seen.gpu_util_pct, seen.duration_s)
            idle_w = seen.energy_j / seen.duration_s if seen.gpu_util_pct == 0 else None
            reading = CardReading("", 0, seen.duration_s, seen.energy_j, seen.gpu_util_pct, idle_w=idle_w)
            estimates_j.append(could_save_j(reading, manner, busy.value / 100, AUTO.max_slowdown_pct))
        return AS_FOUND

    return job.run(note), sum(estimates_j)


def trial(kind_and_seed):
    """Its time and energy alone, what was claimed and estimated, and by method the joules saved and the slowdown."""
    kind, seed = kind_and_seed
    case, tuner = case_of(kind, seed), Tuner(Options(CLOCKS_MHZ, calm_period_s=ADOPTED_PERIOD_S))
    alone, estimate_j = watched(case.make(), MANNERS.get(kind, Manner.BATCH))
    runs = {"sweepctl": adopted(case.make(), tuner), "GEEPAFS": geepafs(case.make(), CLOCKS_MHZ, 5)}
    runs[HINDSIGHT] = alone if kind == "short" else with_hindsight(case, alone)
    runs |= {setting: serving.run_at(case.make(), setting) for setting in DEFAULTS}
    effects = {
        method: (
            alone.energy_j + case.idle_w * (job.time_s - alone.time_s) - job.energy_j,
            100 * (case.speed(job) / case.speed(alone) - 1),
        )
        for method, job in runs.items()
    }
    return alone.time_s, alone.energy_j, tuner.outcome().saved_j or 0.0, estimate_j, effects


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=10_000, help="the method was developed on seeds below this")
    seed = parser.parse_args().seed
    rng, cases = random.Random(seed), [(kind, seed + place) for kind in POOL for place in range(POOL[kind])]
    with ProcessPoolExecutor() as pool:
        trials = dict(zip(cases, pool.map(trial, cases), strict=True))
    used_j, claimed_j, estimated_j, count = Counter(), Counter(), Counter(), Counter()
    saved_j, slowdowns = defaultdict(Counter), defaultdict(lambda: defaultdict(list))
    for kind, share in SHARES.items():
        left_s = share * WEEK_S
        while left_s > 0:
            time_s, energy_j, claim_j, estimate_j, effects = trials[kind, seed + rng.randrange(POOL[kind])]
            left_s -= time_s
            for key in (kind, "all"):
                count[key] += 1
                used_j[key] += energy_j
                claimed_j[key] += claim_j
                estimated_j[key] += estimate_j
                for method, (one_j, slowdown_pct) in effects.items():
                    saved_j[method][key] += one_j
                    slowdowns[method][key].append(slowdown_pct)
    used_j["all"] += (1 - sum(SHARES.values())) * WEEK_S * EMPTY_W

    def best_default(keys):
        kept = [one for one in DEFAULTS if all(max(slowdowns[one][key]) <= AUTO.max_slowdown_pct for key in keys)]
        return max(kept, key=lambda one: saved_j[one]["all"], default=None)

    methods = [
        "sweepctl",
        "GEEPAFS",
        HINDSIGHT,
        *dict.fromkeys(filter(None, map(best_default, (["all"], ["training"])))),
    ]
    rows = [
        {
            "jobs": key,
            "n": count[key],
            "kWh": used_j[key] / 3.6e6,
            "method": str(method),
            "saved %": f"{100 * saved_j[method][key] / used_j[key]:.1f}",
            "worst slowdown %": f"{max(slowdowns[method][key]):.1f}",
            "a point past %": f"{100 * fmean(pct > AUTO.max_slowdown_pct + 1 for pct in slowdowns[method][key]):.0f}",
            "claimed %": f"{100 * claimed_j[key] / used_j[key]:.1f}" if method == "sweepctl" else "",
            "watch's estimate %": f"{100 * estimated_j[key] / used_j[key]:.1f}" if method == "sweepctl" else "",
        }
        for key in (*SHARES, "all")
        for method in methods
    ]
    show("A week. The defaults are the best that keep the limit on every job, and on every training job", rows)


if __name__ == "__main__":
    main()
