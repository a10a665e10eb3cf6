"""What the tuner's decisions cost in CPU time and memory as a job with phases runs for three days."""

import argparse
import pickle
import time

from benchmarks.common import show
from orchestrator.gpu.simulated.cards import CARDS
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.records import Options
from tests.support.paced import AS_FOUND, COMPUTE, IDLE, MEMORY, Job, Stage

ROUND = [Stage(COMPUTE, 500), Stage(MEMORY, 90), Stage(IDLE, 10)]
ROUNDS_AN_HOUR = 6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=72)
    hours = parser.parse_args().hours
    job, tuner, setting = Job(ROUND * ROUNDS_AN_HOUR * hours), Tuner(Options(CARDS["h100"].graphics_mhz)), AS_FOUND
    rows = []
    for until_h in (hours / 72, hours / 3, hours):
        spent_s, count = 0.0, 0
        while job.time_s < 3600 * until_h:
            seen = job.advance(setting)
            start_s = time.process_time()
            setting = tuner.observe(seen).setting
            job.period_s = tuner.period_s
            spent_s, count = spent_s + time.process_time() - start_s, count + 1
        rows.append(
            {
                "hours": f"{until_h:g}",
                "µs an observation": f"{1e6 * spent_s / count:.0f}",
                "state kB": len(pickle.dumps(tuner)) // 1000,
                "slower %": f"{job.slowdown_pct:.2f}",
                "saved %": f"{job.saving_pct:.1f}",
            }
        )
    show("The first row includes loading NumPy and the prior", rows)


if __name__ == "__main__":
    main()
