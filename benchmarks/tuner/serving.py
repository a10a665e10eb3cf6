"""The tuner on servers and notebooks: percentile objectives, and parking an idle card.

The arrivals are the public traces under SWEEPCTL_DATA/requests, and the server is modelled. An objective's threshold is
a bucket's edge, the first that is so many times the baseline's own percentile.
"""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean, quantiles

from benchmarks.common import DATA, show
from benchmarks.tuner.peers import geepafs
from orchestrator.gpu.device import Activity
from orchestrator.records import Setting
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.records import Options, Slo
from tests.support import replayed, serving
from tests.support.paced import AS_FOUND, Server
from tests.support.replayed import CLOCKS_MHZ

LOADS = (0.25, 0.5, 1.0)
OBJECTIVES = (("ttft", 99, 1.2), ("ttft", 99, 3.0), ("ttft", 90, 1.5), ("itl", 99, 1.2), ("e2e", 95, 1.3))
GEEPAFS_BOUNDS_PCT = (5, 20, 50)


def requests_of(name, load, seed):
    return serving.thinned(serving.trace(DATA / f"requests/azure-{name}.csv"), load, seed)


def card_of(seed):
    rng = random.Random(f"serving {seed}")
    return {"physics": replayed.some_physics(rng), "seed": seed, "switch_s": rng.uniform(0.01, 0.1)}


def run_at(job, setting):
    job.period_s = 20
    return job.run(lambda seen: setting)


def _saving_pct(job, alone, card):
    """Both are taken over the same time, so the one that ends first idles until the other does."""
    idle_j = (job.time_s - alone.time_s) * card["physics"].idle_w(CLOCKS_MHZ[-1])
    return 100 * (1 - job.energy_j / (alone.energy_j + idle_j))


def _best_fixed(requests, slo, card):
    """The lowest clock that meets the objective, by bisection."""
    low, high, best = -1, len(CLOCKS_MHZ), None
    while high - low > 1:
        middle = (low + high) // 2
        job = run_at(serving.ModelServer(requests, **card), Setting(CLOCKS_MHZ[middle]))
        low, high, best = (low, middle, job) if job.met_pct(slo) >= slo.percentile else (middle, high, best)
    return CLOCKS_MHZ[min(high, len(CLOCKS_MHZ) - 1)], best


def objective(case):
    name, load, (metric, percentile, times), seed, with_peer = case
    requests, card = requests_of(name, load, seed), card_of(seed)
    alone = run_at(serving.ModelServer(requests, **card), AS_FOUND)
    least_s = times * alone.percentile_s(metric, percentile)
    threshold_s = next(edge_s for edge_s in serving.EDGES_S[metric] if edge_s >= least_s)
    slo = Slo(f"{metric} p{percentile} < {threshold_s:g}s", metric, percentile, threshold_s)
    tuner = Tuner(Options(CLOCKS_MHZ, server=True, slos=[slo]))
    job = serving.ModelServer(requests, [slo], **card).tuned_by(tuner)
    clock_mhz, fixed = _best_fixed(requests, slo, card)
    saving_pct, best_pct = _saving_pct(job, alone, card), _saving_pct(fixed or alone, alone, card)
    peers = [geepafs(serving.ModelServer(requests, **card), CLOCKS_MHZ, pct) for pct in GEEPAFS_BOUNDS_PCT * with_peer]
    peer_pct = [_saving_pct(peer, alone, card) for peer in peers if peer.met_pct(slo) >= percentile - 1]
    interval_pct = tuner.outcome().energy_saving_ci_pct
    return {
        "trace": name,
        "load": load,
        "objective": slo.text,
        "met %": f"{job.met_pct(slo):.2f}",
        "saved %": f"{saving_pct:.1f}",
        "claimed %": "{:.1f} to {:.1f}".format(*interval_pct) if interval_pct else "-",
        "best fixed": f"{best_pct:.1f} at {clock_mhz}",
        "of best %": round(100 * saving_pct / best_pct) if best_pct > 1 else "-",
        "GEEPAFS %": f"{max(peer_pct):.1f}" if peer_pct else "-",
    }


def _idle_row(label, job, tuner, physics, latencies_s, alone_s, peer):
    """`peer` is GEEPAFS's job and latencies."""
    waste_w = physics.idle_w(CLOCKS_MHZ[-1]) - physics.idle_w(CLOCKS_MHZ[0])

    def recovered_pct(one):
        return round(100 * (one.idle_s * physics.idle_w(CLOCKS_MHZ[-1]) - one.idle_j) / (one.idle_s * waste_w))

    def longer(values_s):
        p95_s, alone_p95_s = (quantiles(each, n=20)[-1] for each in (values_s, alone_s))
        return f"{100 * (fmean(values_s) / fmean(alone_s) - 1):.1f} / {100 * (p95_s / alone_p95_s - 1):.1f}"

    outcome = tuner.outcome()
    return {
        "job": label,
        "recovered %": recovered_pct(job),
        "mean / P95 longer %": longer(latencies_s),
        "said %": f"{outcome.slowdown_pct or 0:.1f}",
        "saved kJ": f"{(job.idle_s * physics.idle_w(CLOCKS_MHZ[-1]) - job.idle_j) / 1000:.1f}",
        "claimed kJ": f"{(outcome.idle.saved_j or 0) / 1000:.1f}",
        "GEEPAFS recovered %": recovered_pct(peer[0]),
        "its mean / P95 %": longer(peer[1]),
    }


def bursty_server(case):
    load, has_page, seed = case
    requests, card, tuner = requests_of("code", load, seed), card_of(seed), Tuner(Options(CLOCKS_MHZ))
    jobs = (
        serving.ModelServer(requests, has_page=has_page, **card).tuned_by(tuner),
        run_at(serving.ModelServer(requests, **card), AS_FOUND),
        geepafs(serving.ModelServer(requests, **card), CLOCKS_MHZ, 5),
    )
    ours_s, alone_s, peers_s = ([value_s for value_s, _ in job.latencies["e2e"]] for job in jobs)
    label = f"azure-code at {load:g}, {'--metrics' if has_page else 'no flag'}"
    return _idle_row(label, jobs[0], tuner, card["physics"], ours_s, alone_s, (jobs[2], peers_s))


def _recorded_cell():
    """The mean of the recorded notebook's rows that hold work, and how long a cell lasts."""
    rows = replayed.recording(DATA / "rough/notebook")
    working = [row for row in rows if row.counters.graphics_pct >= 0.5]
    cells = sum(before not in working and row in working for before, row in zip(rows, rows[1:], strict=False))
    means = [fmean(values) for values in zip(*((*row[:3], *row[4:], *row.counters) for row in working), strict=True)]
    return replayed.Row(*means[:3], Activity(*means[5:]), *means[3:5]), sum(row.duration_s for row in working) / cells


def notebook_of(recorded, host, seed):
    """As recorded, a light cell every 10 s; or cells of about 3 s that fill the card, after gaps of median 9 s."""
    rng, card, (row, cell_s) = random.Random(f"notebook {seed}"), card_of(seed), _recorded_cell()
    if not recorded:
        row = replayed.recording(DATA / "rough/accumulate")[50]._replace(clock_mhz=CLOCKS_MHZ[-1], working_w=450)
    physics, arrivals_s, services_s = card["physics"], [1.0], [5.0]
    while arrivals_s[-1] < 3600:
        arrivals_s.append(arrivals_s[-1] + services_s[-1] + (9.0 if recorded else 9 * rng.lognormvariate(0, 1.2)))
        services_s.append(cell_s if recorded else 3 * rng.lognormvariate(0, 1))
    respond = replayed.responder(row, physics)
    rest = replayed.responder(replayed.Row(1.0, 0.0, CLOCKS_MHZ[-1], Activity(*[0.0] * 9), 0.0, 0.0), physics)

    def made():
        return Server(respond, rest, arrivals_s, services_s, seed, host, switch_s=card["switch_s"])

    return made, physics


def notebook(case):
    (recorded, host, _), (made, physics) = case, notebook_of(*case)
    tuner = Tuner(Options(CLOCKS_MHZ))
    job, peer = made().tuned_by(tuner), geepafs(made(), CLOCKS_MHZ, 5)
    label = f"{'recorded' if recorded else 'irregular'} notebook, {'Jupyter' if host == 'notebook' else 'a script'}"
    return _idle_row(label, job, tuner, physics, job.latencies_s, job.baseline_latencies_s, (peer, peer.latencies_s))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("objectives", "idle"))
    parser.add_argument("--seed", type=int, default=10_000, help="the method was developed on seeds below this")
    parser.add_argument("--alone", action="store_true", help="leave GEEPAFS out of the objectives")
    given = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        if given.only != "idle":
            kinds = [(name, load, one) for name in ("code", "conv") for load in LOADS for one in OBJECTIVES]
            cases = [(*kind, given.seed + place, not given.alone) for place, kind in enumerate(kinds)]
            show("Objectives", list(pool.map(objective, cases)))
        if given.only != "objectives":
            seeds = range(given.seed, given.seed + 3)
            cases = [
                (kind, host, seed) for kind in (True, False) for host in ("notebook", "spinning") for seed in seeds
            ]
            servers = [(load, page, seed) for page in (True, False) for load, seed in zip(LOADS, seeds, strict=True)]
            rows = [*pool.map(notebook, cases), *pool.map(bursty_server, servers)]
            show("Parking, under a limit of 5%", rows)


if __name__ == "__main__":
    main()
