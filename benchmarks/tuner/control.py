"""The tuner on jobs whose truth is known, beside the procedures of Zeus and GEEPAFS, and a fixed cap of 70%.

`kept` is the share of jobs that ended no more than half a point past the limit, and `worst` the most by which any
passed it. `of best` is the mean saving over that of the best fixed setting within the limit, found with hindsight,
and `least` the lowest such share of any job that had 2% or more to save. `poor` is how many got under 85%.
`covered` is how often the 95% intervals of the slowdown and of the saving held the truth.
`false` is how many jobs were said to have kept the limit, and ended more than half a point past it.
GEEPAFS's best setting is chosen for each job with hindsight, among bounds from a fifth of the limit to twice it.
`behind` is how many jobs it kept the limit on and saved more than sweepctl, as published and at its best.
The recorded jobs need the public table under SWEEPCTL_DATA.
"""

import argparse
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean
from typing import NamedTuple

from benchmarks.common import show
from benchmarks.tuner import hostile, jobs
from benchmarks.tuner.peers import geepafs, zeus
from orchestrator.meter.activity import Signal
from orchestrator.records import Setting
from orchestrator.spec.model import Goal
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.records import Options, TuningResult
from tests.support.paced import Ranks, Server, at_fixed, best_fixed_pct

GRACE_PCT = 0.5
WORTHWHILE_PCT = 2.0
POOR_PCT = 85.0
FIXED_CAP = 0.7
CAP_STEPS = 50
GEEPAFS_BOUNDS = (2.0, 1.0, 0.6, 0.2)
GOOD_SIGNALS = (Signal.WORK, Signal.DRAM)


class Suite(NamedTuple):
    case: object
    limit_pct: float = 5.0
    has_clocks: bool = True
    peers: bool = False


SUITES = {
    "uneven": Suite(jobs.uneven, peers=True),
    "held-out": Suite(partial(jobs.uneven, stems=jobs.HELD_OUT), peers=True),
    "overlapped": Suite(partial(jobs.uneven, hidden=(0.0, 1.0)), peers=True),
    "recorded": Suite(jobs.recorded, peers=True),
    "simulated": Suite(jobs.simulated, peers=True),
    "counted": Suite(partial(jobs.simulated, counts=True)),
    "caps-only": Suite(jobs.simulated, has_clocks=False, peers=True),
    "recorded-unsmoothed": Suite(partial(jobs.recorded, smooth=False)),
    "recorded-no-counters": Suite(partial(jobs.recorded, has_counters=False)),
    "simulated-no-counters": Suite(partial(jobs.simulated, has_counters=False)),
    "two-minutes": Suite(jobs.short, limit_pct=10.0),
    "lossy-counts": Suite(hostile.lossy_counts),
    "biased-counters": Suite(hostile.biased_counters),
    "flat-counters": Suite(hostile.flat_counters),
    "dead-counters": Suite(hostile.dead_counters),
    "servers": Suite(hostile.servers),
    "ranks": Suite(hostile.ranks),
}


class Trial(NamedTuple):
    name: str
    best_pct: float
    outcome: TuningResult
    results: dict
    """Each method's true slowdown and saving."""


def _geepafs(case, limit_pct):
    """With the limit as its bound, and with the bound that saves most within the limit, or else passes it least."""
    runs = {share: geepafs(case.make(), case.clocks_mhz, share * limit_pct) for share in GEEPAFS_BOUNDS}
    results = {share: (job.slowdown_pct, job.saving_pct) for share, job in runs.items()}
    kept = [result for result in results.values() if result[0] <= limit_pct + GRACE_PCT]
    return results[1.0], max(kept, key=lambda result: result[1], default=min(results.values()))


def _is_behind(one, limit_pct, peer):
    slowdown_pct, saving_pct = one.results.get(peer, (0.0, -100.0))
    return slowdown_pct <= limit_pct + GRACE_PCT and saving_pct >= one.results["sweepctl"][1]


def trial(suite, seed):
    case = suite.case(seed)
    low_w, high_w = case.limits_w
    caps_w = [round(low_w + (high_w - low_w) * step / CAP_STEPS) for step in range(CAP_STEPS + 1)]
    clocks_mhz = case.clocks_mhz if suite.has_clocks else ()
    options = Options(clocks_mhz, caps_w, Goal(max_slowdown=f"{suite.limit_pct}%"))
    settings = [Setting(clock) for clock in clocks_mhz] or [Setting(power_limit_w=cap) for cap in caps_w]
    job, tuner = case.make(), Tuner(options)
    if isinstance(job, Ranks):
        tuners = [Tuner(options) for _ in job.times_s]
        job.tuned_by(tuners)
        rank = job.times_s.index(min(job.times_s))  # the last to start has waited least, so its slowdown is the worst
        results = {"sweepctl": (job.slowdown_pct(rank), job.saving_pct(rank))}
        return Trial(case.name, job.best_fixed_pct(settings, suite.limit_pct), tuners[rank].outcome(), results)
    job.tuned_by(tuner)
    results = {"sweepctl": (job.slowdown_pct, job.saving_pct)}
    if suite.peers:
        peer = zeus(case, suite.limit_pct)
        results["Zeus"] = (peer.slowdown_pct, peer.saving_pct)
        if suite.has_clocks:
            results["GEEPAFS"], results["GEEPAFS at its best"] = _geepafs(case, suite.limit_pct)
        results["70% cap"] = at_fixed(job.stages, Setting(power_limit_w=FIXED_CAP * high_w))
    best_pct = 0.0 if isinstance(job, Server) else best_fixed_pct(job.stages, settings, suite.limit_pct)
    return Trial(case.name, best_pct, tuner.outcome(), results)


def _covered(trials, which):
    intervals = [(one.outcome.slowdown_ci_pct, one.outcome.energy_saving_ci_pct)[which] for one in trials]
    truths = [one.results["sweepctl"][which] for one in trials]
    hits = [ci[0] <= truth <= ci[1] for ci, truth in zip(intervals, truths, strict=True) if ci]
    return f"{100 * fmean(hits):.1f}" if hits else "-"


def row(label, trials, limit_pct, method="sweepctl"):
    slowdowns, savings = zip(*(one.results[method] for one in trials), strict=True)
    best_pct = fmean(one.best_pct for one in trials)
    shares = [100 * one.results[method][1] / one.best_pct for one in trials if one.best_pct >= WORTHWHILE_PCT]
    past = [one for one in trials if one.results[method][0] > limit_pct + GRACE_PCT]
    ours = method == "sweepctl"
    behind = [sum(_is_behind(one, limit_pct, peer) for one in trials) for peer in ("GEEPAFS", "GEEPAFS at its best")]
    return {
        "jobs": label,
        "n": len(trials),
        "kept %": f"{100 * fmean(slowdown <= limit_pct + GRACE_PCT for slowdown in slowdowns):.1f}",
        "worst": f"{max(slowdowns) - limit_pct:+.1f}",
        "slower %": f"{fmean(slowdowns):.1f}",
        "saved %": f"{fmean(savings):.1f}",
        "of best %": f"{100 * fmean(savings) / best_pct:.0f}" if best_pct else "-",
        "least %": f"{min(shares):.0f}" if shares else "-",
        "poor": sum(share < POOR_PCT for share in shares),
        "covered %": f"{_covered(trials, 0)} / {_covered(trials, 1)}" if ours else "",
        "shown kept %": f"{100 * fmean(one.outcome.limit_kept is True for one in trials):.0f}" if ours else "",
        "false": sum(bool(one.outcome.limit_kept) for one in past) if ours else "",
        "behind": "{} / {}".format(*behind) if ours else "",
    }


def report(name, suite, trials):
    by_name, by_quality = defaultdict(list), defaultdict(list)
    for one in trials:
        by_name[f"{one.name}, {one.outcome.signal or 'no signal'}"].append(one)
        by_quality["good signal" if one.outcome.signal in GOOD_SIGNALS else "poor or none"].append(one)
    rows = [row(label, group, suite.limit_pct) for label, group in sorted(by_name.items())]
    for quality, group in sorted(by_quality.items()):
        rows += [row(f"{quality}: {method}", group, suite.limit_pct, method) for method in group[0].results]
    rows.append(row("all", trials, suite.limit_pct))
    show(f"{name}, limit {suite.limit_pct:g}%", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=10_000, help="the method was developed on seeds below this")
    parser.add_argument("--limit", type=float, help="the slowdown allowed, in percent")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    given = parser.parse_args()
    for name in given.suites or SUITES:
        suite = SUITES[name]._replace(limit_pct=given.limit or SUITES[name].limit_pct)
        suite = suite._replace(peers=suite.peers and not given.alone)
        with ProcessPoolExecutor() as pool:
            seeds = range(given.first_seed, given.first_seed + given.seeds)
            report(name, suite, list(pool.map(partial(trial, suite), seeds)))


if __name__ == "__main__":
    main()
