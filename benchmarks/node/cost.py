"""What the daemon costs on a stand-in node of eight cards: busy ones, a flood of short jobs, and a month of accounts.

CPU time is that of all our processes, and memory counts shared pages once.
"""

import argparse
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.common import cpu_s, show, standin_machine
from orchestrator.daemon.node import STORE_PERIOD_S
from orchestrator.usage.ledger import NodeLedger
from orchestrator.usage.records import CardReading, NodeJob, Share
from tests.support.auto import KWH, become_h100s, configure, counter_j, is_tuned, notes, plain_job
from tests.support.standin import until

GPUS = 8
SETTLE_S = 240
"""A tuning compares settings most often in its first minutes."""


def ours(daemon):
    process = psutil.Process(daemon.pid)
    return [process, *process.children(recursive=True)]


def memory_mb(daemon):
    return sum(process.memory_full_info().pss for process in ours(daemon)) / 1e6


def busy(mode, seconds):
    with standin_machine(GPUS) as machine:
        become_h100s(machine, GPUS)
        configure(machine, mode, max_slowdown="5%")
        daemon = machine.daemon()
        for gpu in range(GPUS):
            plain_job(machine, f"train-{gpu}", gpu, 10 * seconds + 600)
        if mode == "tune":
            until(lambda: all(machine.calls(gpu) for gpu in range(GPUS)), timeout_s=120)
        time.sleep(SETTLE_S if mode == "tune" else 15)
        processes, began_s = ours(daemon), time.monotonic()
        before_s = list(map(cpu_s, processes))
        time.sleep(seconds)
        shares = [
            100 * (now - then) / (time.monotonic() - began_s)
            for now, then in zip(map(cpu_s, processes), before_s, strict=True)
        ]
        return {
            "mode": mode,
            "% of a core": sum(shares),
            "daemon": shares[0],
            "watcher": sum(shares[1:2]),
            "holders": sum(shares[2:]),
            "MB": memory_mb(daemon),
            "cards tuned now": sum(is_tuned(machine, gpu) for gpu in range(GPUS)),
        }


def flood(jobs):
    with standin_machine(GPUS) as machine:
        become_h100s(machine, GPUS)
        configure(machine, "tune", min_job_time="2m")
        daemon = machine.daemon()
        until(lambda: machine.json("savings")["energy_kwh"])
        first_mb, first_j, began_s = (
            memory_mb(daemon),
            sum(counter_j(machine, gpu) for gpu in range(GPUS)),
            time.monotonic(),
        )
        before_s = cpu_s(*ours(daemon))

        def one_after_another(gpu):
            for _ in range(jobs // GPUS):
                plain_job(machine, f"short-{gpu}", gpu, 1).wait()

        with ThreadPoolExecutor(GPUS) as pool:
            list(pool.map(one_after_another, range(GPUS)))
        ended_s, used_j = time.monotonic(), sum(counter_j(machine, gpu) for gpu in range(GPUS)) - first_j
        cpu_pct = 100 * (cpu_s(*ours(daemon)) - before_s) / (ended_s - began_s)
        until(lambda: not notes(machine))
        caught_up_s = time.monotonic() - ended_s
        rows = [row for row in machine.json("savings", "--by", "job")["by_job"] if row["name"]]
        return {
            "jobs": jobs,
            "found": len(rows),
            "of their energy %": 100 * KWH * sum(row["energy_kwh"] for row in rows) / used_j,
            "setter calls": sum(len(machine.calls(gpu)) for gpu in range(GPUS)),
            "caught up after s": caught_up_s,
            "% of a core": cpu_pct,
            "MB before": first_mb,
            "after": memory_mb(daemon),
        }


def month():
    """The daemon's ledger, with a reading of each card for each time that it is stored, and a new job in ten."""
    rng, ledger, jobs, rows = random.Random(0), NodeLedger("node"), [NodeJob()] * GPUS, []
    tracemalloc.start()
    for day in range(1, 32):
        for step in range(round(86_400 / STORE_PERIOD_S)):
            now = 1.8e9 + 86_400 * day + STORE_PERIOD_S * step
            for gpu in range(GPUS):
                if rng.random() < 0.1:
                    jobs[gpu] = NodeJob(f"j{day}-{step}-{gpu}", f"user{rng.randrange(500)}", "train.py")
                ledger.enter(CardReading(f"GPU-{gpu}", now, STORE_PERIOD_S, 1e4, 90, [Share(jobs[gpu])]))
            ledger.stored(ledger.to_store(), now)
        if day in (1, 15, 31):
            rows.append({"day": day, "kB": tracemalloc.get_traced_memory()[0] / 1000})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("off", "watch", "tune", "flood", "month"))
    parser.add_argument("--seconds", type=int, default=120)
    given = parser.parse_args()
    if modes := [mode for mode in ("off", "watch", "tune") if given.only in (None, mode)]:
        show("Eight busy cards", [busy(mode, given.seconds) for mode in modes])
    if given.only in (None, "flood"):
        show("Jobs of one second", [flood(1000)])
    if given.only in (None, "month"):
        show("The ledger's memory over a month", month())


if __name__ == "__main__":
    main()
