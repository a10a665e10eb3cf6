"""Phase detection on the H100 recording under SWEEPCTL_DATA, read as often as the tuner asks, from many starts.

A change is one from a job or phase to another, or to idle and back. A job warms up before its first
logged step, so after a gap the truth is the first moment from which the card stays busy. A gap of under 3 s
between two jobs is not counted as idle. Any other change that is reported is false, a pause on the host included.
"""

import csv
from itertools import groupby, pairwise

import numpy as np

from benchmarks.common import DATA, show
from orchestrator.gpu.device import Activity
from orchestrator.tuning.controller import Tuner
from orchestrator.tuning.records import CALM_PERIOD_S, Observation, Options

WITHIN_S = 3.0
BUSY_PCT = 10.0
STARTS = 40
SAME_WORK = {"gemm-random": "gemm", "gemm-zeros": "gemm"}
"""One kernel on different data, which moves only the clock that the card's limit allows."""


def read(name):
    with (DATA / "pace" / name).open() as file:
        return list(csv.DictReader(file))


def answers(rows, start_s):
    """The phase after each observation. A row holds means since the row before, so sums can be read between rows."""
    times_s = np.array([row["t_s"] for row in rows])
    durations_s = np.diff(times_s, prepend=times_s[0])
    sums = {name: np.cumsum(durations_s * [row[name] for row in rows]) for name in rows[0]}
    sums["power_mw"] = np.array([row["energy_mj"] for row in rows])
    tuner = Tuner(Options())
    while (end_s := start_s + tuner.period_s) <= times_s[-1]:
        mean = {
            name: float(np.diff(np.interp([start_s, end_s], times_s, total))[0]) / (end_s - start_s)
            for name, total in sums.items()
        }
        seen = Observation(
            start_s,
            end_s,
            mean["power_mw"] / 1000 * (end_s - start_s),
            achieved_mhz=mean["sm_mhz"],
            counters=Activity(*(mean[name] for name in Activity._fields)),
            memory_util_pct=mean["memory_util_pct"],
            gpu_util_pct=mean["gpu_util_pct"],
        )
        yield end_s, tuner.observe(seen).phase
        start_s = end_s


def true_changes(rows):
    """When each stretch began, and what it was."""
    changes, end_s = [], 0.0
    for job, group in groupby(read("steps.csv"), key=lambda step: step["job"]):
        steps = list(group)
        start_s = float(steps[0]["start_s"])
        if start_s > end_s + 1:
            start_s = max(row["t_s"] for row in rows if row["t_s"] <= start_s and row["graphics_pct"] < BUSY_PCT)
            if changes and start_s - end_s >= WITHIN_S:
                changes.append((end_s, "idle"))
        work = SAME_WORK.get(job, job.removeprefix("phases:"))
        if not changes or work != changes[-1][1]:
            changes.append((start_s, work))
        end_s = float(steps[-1]["end_s"])
    return changes


def judge(rows, changes, first_s):
    pairs = pairwise(answers(rows, first_s))
    found = [now for before, now in pairs if now[1] != before[1] and now[0] > changes[0][0]]
    delays, kinds = [], set()
    for start_s, job in changes:
        for at_s, phase in found:
            if 0 <= at_s - start_s <= WITHIN_S and (phase == 0) == (job == "idle"):
                delays.append(at_s - start_s)
                kinds.add((job, phase))
                break
    return delays, len(found) - len(delays), len(kinds) - len({job for job, _ in kinds})


def main():
    rows = [{name: float(value) for name, value in row.items()} for row in read("counters.csv")]
    changes = true_changes(rows)
    firsts_s = rows[0]["t_s"] + np.linspace(0, CALM_PERIOD_S, STARTS, endpoint=False)
    delays, false, split = zip(*(judge(rows, changes, float(first_s)) for first_s in firsts_s), strict=True)
    delays_s = np.concatenate(delays)
    figures = {
        "changes": f"{len(changes)} × {STARTS}",
        "found in 3 s": len(delays_s),
        "median s": f"{np.median(delays_s):.1f}",
        "slowest s": f"{delays_s.max():.1f}",
        "false": sum(false),
        "jobs given two phases": sum(split),
    }
    show("Changes of phase", [figures])


if __name__ == "__main__":
    main()
