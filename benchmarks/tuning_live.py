"""`sweepctl tune` with real processes on the stand-in: a silent two-minute job, and what a kill leaves behind.

The truth is the stand-in's own energy counter and the job's wall time, against every fixed clock and cap.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import show, standin_machine
from tests.support.standin import until

LIMIT_PCT = 10
CARD = {"voltage_pct": 100}
JOBS = {
    "bound by compute": {"compute_pct": 100, "dram_pct": 25},
    "mixed": {"compute_pct": 50, "dram_pct": 50},
    "bound by memory": {"compute_pct": 10, "dram_pct": 85},
}


def shown(machine):
    return json.loads(machine.tool("show", 0))


def prepare(machine, job):
    machine.become("h100")
    machine.set(**CARD, **JOBS[job])


def best_fixed(machine):
    """The baseline's watts, and the best saving within the limit. A cap only lowers the clock."""
    machine.set(busy=1)
    baseline_w, savings = shown(machine)["power_mw"] / 1000, []
    for clock_mhz in range(1980, 344, -15):
        machine.set(lock_mhz=clock_mhz)
        state = shown(machine)
        if 1 / state["pace"] <= 1 + LIMIT_PCT / 100:
            savings.append(100 * (1 - state["power_mw"] / 1000 / state["pace"] / baseline_w))
    machine.set(busy=0, lock_mhz=0)
    return baseline_w, max(savings)


def tune(machine, seconds):
    """The job's shell reads the clock and the counter on both sides of its work."""
    look = "date +%s.%N >> truth; standin show 0 >> truth"
    script = f"{look}; standin job 0 1 {1000 * seconds}; {look}"
    return machine.start("tune", "--max-slowdown", f"{LIMIT_PCT}%", "--summary", "summary", "--", "sh", "-c", script)


def truth(machine):
    start_s, first, end_s, last = map(json.loads, (machine.root / "truth").read_text().splitlines())
    return end_s - start_s, (last["counter_uj"] - first["counter_uj"]) / 1e6


def claimed(summary, name):
    low, high = summary[f"{name}_ci_pct"]
    return f"{summary[f'{name}_pct']:.1f} ({low:.1f} to {high:.1f})"


def saving(job, seconds):
    with standin_machine(1) as machine:
        prepare(machine, job)
        baseline_w, best_pct = best_fixed(machine)
        machine.daemon()
        machine.finish(tune(machine, seconds), timeout_s=2 * seconds)
        time_s, energy_j = truth(machine)
        summary = json.loads((machine.root / "summary").read_text())
        saving_pct = 100 * (1 - energy_j / (baseline_w * seconds))
        return {
            "job": job,
            "best fixed saving %": best_pct,
            "saving %": saving_pct,
            "share of the best %": 100 * saving_pct / best_pct,
            "slowdown %": 100 * (time_s / seconds - 1),
            "claimed saving": claimed(summary, "energy_saving"),
            "claimed slowdown": claimed(summary, "slowdown"),
            "restored": machine.restored(),
        }


def kill(victim, with_daemon):
    with standin_machine(1) as machine:
        prepare(machine, "mixed")
        daemon = machine.daemon() if with_daemon else None
        tuner = tune(machine, 20)
        until(lambda: not machine.restored(), what="the first setting")
        (daemon if victim == "daemon" else tuner).kill()
        killed_s = time.monotonic()
        until(machine.restored, what="the restore")
        restored_s = time.monotonic() - killed_s
        machine.finish(tuner, status=None)
        return {
            "killed": victim,
            "lender": "daemon" if with_daemon else "the tuner itself, as root",
            "restored after s": restored_s,
            "job of 20 s ended after s": truth(machine)[0],
            "still restored": machine.restored() and not machine.journals(),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("saving", "kills"))
    parser.add_argument("--seconds", type=int, default=120)
    options = parser.parse_args()
    if options.only != "kills":
        with ThreadPoolExecutor() as pool:  # each has a machine of its own, and all of them mostly sleep
            rows = list(pool.map(lambda job: saving(job, options.seconds), JOBS))
        show(f"A silent job of {options.seconds} s under a limit of {LIMIT_PCT}%", rows)
    if options.only != "saving":
        show("SIGKILL under a setting", [kill("tuner", True), kill("daemon", True), kill("tuner", False)])


if __name__ == "__main__":
    main()
