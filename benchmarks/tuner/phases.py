"""Phase detection on the H100 recording under SWEEPCTL_DATA, at its own 0.2 s and as coarsely as `tune` reads.

A change is one from a job or phase to another, or to idle and back. A job warms up before its first
logged step, so after a gap the truth is the first moment from which the card stays busy. A gap of under 3 s
between two jobs is not counted as idle. Any other change that is reported is false, a pause on the host included.
"""

import csv
from itertools import groupby, pairwise
from statistics import fmean

from benchmarks.common import DATA, show
from orchestrator.search.tuner.controller import Tuner
from orchestrator.search.tuner.records import Counters, Observation, Options

WITHIN_S = 3.0
BUSY_PCT = 10.0
SAME_WORK = {"gemm-random": "gemm", "gemm-zeros": "gemm"}
"""One kernel on different data, which moves only the clock that the card's limit allows."""


def read(name):
    with (DATA / "pace" / name).open() as file:
        return list(csv.DictReader(file))


def observations(rows, stride, offset):
    for first in range(offset, len(rows) - stride, stride):
        before, *group = rows[first : first + stride + 1]
        yield Observation(
            before["t_s"],
            group[-1]["t_s"],
            (group[-1]["energy_mj"] - before["energy_mj"]) / 1000,
            achieved_mhz=fmean(row["sm_mhz"] for row in group),
            counters=Counters(*(fmean(row[name] for row in group) for name in Counters._fields)),
            memory_util_pct=group[-1]["memory_util_pct"],
            gpu_util_pct=group[-1]["gpu_util_pct"],
        )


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


def judge(rows, changes, stride, offset):
    tuner = Tuner(Options())
    answers = [(seen.end_s, tuner.observe(seen).phase) for seen in observations(rows, stride, offset)]
    found = [now for before, now in pairwise(answers) if now[1] != before[1] and now[0] > changes[0][0]]
    delays, kinds = [], set()
    for start_s, job in changes:
        for at_s, phase in found:
            if 0 <= at_s - start_s <= WITHIN_S and (phase == 0) == (job == "idle"):
                delays.append(at_s - start_s)
                kinds.add((job, phase))
                break
    return {
        "period s": f"{stride * 0.207:.1f}",
        "offset": offset,
        "changes": len(changes),
        "found in 3 s": len(delays),
        "slowest s": f"{max(delays):.1f}",
        "false": len(found) - len(delays),
        "jobs given two phases": len(kinds) - len({job for job, _ in kinds}),
    }


def main():
    rows = [{name: float(value) for name, value in row.items()} for row in read("counters.csv")]
    changes = true_changes(rows)
    show("Changes of phase", [judge(rows, changes, stride, offset) for stride in (1, 2, 3) for offset in range(stride)])


if __name__ == "__main__":
    main()
