"""`sweepctl tune` with real processes on the stand-in: two-minute jobs, and what a kill leaves behind.

The truth is the stand-in's own energy counter and the job's wall time, against every fixed clock and cap.
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import show, standin_machine
from tests.support.standin import job_command, until

LIMIT_PCT = 10
CARD = {"voltage_pct": 100}
JOBS = {
    "bound by compute": {"compute_pct": 100, "dram_pct": 25},
    "mixed": {"compute_pct": 50, "dram_pct": 50},
    "bound by memory": {"compute_pct": 10, "dram_pct": 85},
}
DEFAULT_PCT = 5
LOADED_MW = 50_000
REQUEST_MS = 30
SERVERS = (("mixed", 4, 250), ("mixed", 12, 250), ("bound by compute", 12, 500), ("bound by memory", 18, 500))
WAITING_S = 300
LOOK = "date +%s.%N >> truth; standin show 0 >> truth"
COUNTED = ("--progress", "item")
MISLEADING = {
    "no signal": lambda s: ({"architecture": 7, "memory_util_pct": 40}, (), job_command("train", s)),
    "dead counters": lambda s: ({"dead_counters": 1}, (), job_command("train", s)),
    "1 kB lines in bursts of 400": lambda s: ({}, COUNTED, job_command("items", 2 * s, 500, 400)),
    "8,000 such lines a second": lambda s: ({}, COUNTED, job_command("items", 20 * s, 50, 400)),
    "bursts of requests, by mean latency": lambda s: ({}, (), job_command("bursts", s, "latencies")),
}
"""For a length in seconds, what is odd about the card, the flags, and the job."""


def shown(machine):
    return json.loads(machine.tool("show", 0))


def prepare(machine, job):
    machine.become("h100")
    machine.set(**CARD, **JOBS[job])


def best_fixed(machine, limit_pct=LIMIT_PCT):
    """The baseline's watts, and the best saving within the limit. A cap only lowers the clock."""
    machine.set(busy=1)
    baseline_w, savings = shown(machine)["power_mw"] / 1000, []
    for clock_mhz in range(1980, 344, -15):
        machine.set(lock_mhz=clock_mhz)
        state = shown(machine)
        if 1 / state["pace"] <= 1 + limit_pct / 100:
            savings.append(100 * (1 - state["power_mw"] / 1000 / state["pace"] / baseline_w))
    machine.set(busy=0, lock_mhz=0)
    return baseline_w, max(savings)


def tune(machine, seconds):
    """The job's shell reads the clock and the counter on both sides of its work."""
    script = f"{LOOK}; standin job 0 1 {1000 * seconds}; {LOOK}"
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


def as_found(machine, command, env=None):
    return subprocess.Popen(command, env=machine.env | (env or {}), cwd=machine.root, stdout=subprocess.DEVNULL)


def energy_j(machine, gpus):
    return sum(json.loads(machine.tool("show", gpu))["counter_uj"] for gpu in range(gpus)) / 1e6


def ranks_run(job, seconds, apart_s, tuned):
    """The time from the first step to the last, and both GPUs' energy for the work."""
    with standin_machine(2) as machine:
        for gpu in (0, 1):
            machine.become("h100", gpu)
            machine.set(gpu, **CARD, **JOBS[job])
        best_pct, processes = best_fixed(machine, DEFAULT_PCT)[1], []
        for rank in (0, 1):
            time.sleep(rank * apart_s)
            command = job_command("rank", 10 * seconds, 100, f"times-{rank}")
            env = {"RANK": str(rank), "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": str(rank)}
            words = ("tune", "--summary", f"summary-{rank}", "--", *command)
            processes.append(machine.start(*words, env=env) if tuned else as_found(machine, command, env))
        first_s, first_j = time.monotonic(), energy_j(machine, 2)
        for process in processes:
            process.communicate()
        began_s, ended_s = json.loads((machine.root / "times-0").read_text())
        idle_s = time.monotonic() - first_s - (ended_s - began_s)
        idle_j = 2 * idle_s * shown(machine)["idle_mw"] / 1000
        kept = all(json.loads(path.read_text())["limit_kept"] for path in machine.root.glob("summary-*"))
        return ended_s - began_s, energy_j(machine, 2) - first_j - idle_j, best_pct, kept


def ranks(job, seconds, tries):
    """Two ranks that start 1 to 8 s apart, each under its own `tune`, against the same two left alone."""
    rng = random.Random(job)
    with ThreadPoolExecutor(tries + 1) as pool:
        runs = []
        for number in range(tries + 1):
            runs.append(pool.submit(ranks_run, job, seconds, rng.uniform(1, 8), number > 0))
            time.sleep(3.1)  # the tries begin at different moments of a round, and not all on the cores at once
        (alone_s, alone_j, best_pct, _), *tuned = (run.result() for run in runs)
    slowdowns_pct = [100 * (time_s / alone_s - 1) for time_s, *_ in tuned]
    shares_pct = [100 * 100 * (1 - used_j / alone_j) / best_pct for _, used_j, *_ in tuned]
    return {
        "job": job,
        "tries": tries,
        "worst slowdown %": max(slowdowns_pct),
        "said to be kept": sum(kept for *_, kept in tuned),
        "best fixed saving %": best_pct,
        "share of it %": statistics.fmean(shares_pct),
        "least share %": min(shares_pct),
    }


def misleading(name, seconds):
    """A job that gives no signal or a wrong one, under the default limit."""
    card, words, command = MISLEADING[name](seconds)
    figures = []
    for tuned in (False, True):
        with standin_machine(1) as machine:
            prepare(machine, "bound by compute")
            machine.set(**card)
            script = f'{LOOK}; "$@"; {LOOK}'
            if tuned:
                words = ("tune", "--summary", "summary", *words, "--", "sh", "-c", script, "sh", *command)
                machine.finish(machine.start(*words, stdout=subprocess.DEVNULL), timeout_s=2 * seconds)
            else:
                as_found(machine, ["sh", "-c", script, "sh", *command]).wait()
            time_s, used_j = truth(machine)
            if (latencies := machine.root / "latencies").exists():
                time_s = statistics.fmean(json.loads(latencies.read_text()))
            figures.append((time_s, used_j, json.loads((machine.root / "summary").read_text()) if tuned else None))
    (alone_s, alone_j, _), (time_s, used_j, summary) = figures
    return {
        "job": name,
        "saving %": 100 * (1 - used_j / alone_j),
        "slowdown %": 100 * (time_s / alone_s - 1),
        "claimed slowdown": claimed(summary, "slowdown") if summary["slowdown_ci_pct"] else "nothing was set",
        "signal": summary["signal"] or "none",
        "kind": summary["job_kind"],
        "limit kept": str(summary["limit_kept"]),
    }


def at_each_clock(machine):
    """The pace, the busy watts and the watts of an idle card with a model loaded, from the top clock down."""
    machine.set(busy=1)
    for clock_mhz in range(1980, 344, -15):
        machine.set(lock_mhz=clock_mhz)
        state = shown(machine)
        above_idle = (state["power_mw"] - state["idle_mw"]) / state["demand_mw"]
        yield state["pace"], state["power_mw"] / 1000, (state["idle_mw"] + above_idle * LOADED_MW) / 1000
    machine.set(busy=0, lock_mhz=0)


def tuned_with_truth(machine, flags, command, seconds):
    script = f'{LOOK}; "$@"; {LOOK}'
    tuner = machine.start("tune", "--summary", "summary", *flags, "--", "sh", "-c", script, "sh", *command)
    machine.finish(tuner, timeout_s=2 * seconds)
    return *truth(machine), json.loads((machine.root / "summary").read_text())


def served(job, rate_hz, threshold_ms, seconds):
    """A server process with a page, against its own arrivals queued at every fixed clock."""
    with standin_machine(1) as machine, socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        free.close()
        prepare(machine, job)
        machine.set(loaded_mw=LOADED_MW)
        clocks, objective = list(at_each_clock(machine)), f"ttft p95 < {threshold_ms}ms"
        command = job_command("serve", port, seconds, rate_hz, REQUEST_MS, "served")
        time_s, used_j, summary = tuned_with_truth(machine, ("--metrics", port, "--slo", objective), command, seconds)
        arrivals_s, latencies_s = json.loads((machine.root / "served").read_text())
    fixed_j = []
    for pace, busy_w, idle_w in clocks:
        service_s, free_s, in_time = REQUEST_MS / 1000 / pace, 0.0, 0
        for arrival_s in arrivals_s:
            free_s = max(free_s, arrival_s) + service_s
            in_time += free_s - arrival_s <= threshold_ms / 1000
        if in_time >= 0.95 * len(arrivals_s):
            fixed_j.append(idle_w * time_s + (busy_w - idle_w) * service_s * len(arrivals_s))
    best_pct, saving_pct = (100 * (1 - one_j / fixed_j[0]) for one_j in (min(fixed_j), used_j))
    return {
        "work": job,
        "requests a second": rate_hz,
        "objective": objective,
        "best fixed saving %": best_pct,
        "saving %": saving_pct,
        "share of the best %": 100 * saving_pct / best_pct,
        "in time %": 100 * statistics.fmean(latency_s <= threshold_ms / 1000 for latency_s in latencies_s),
        "claimed saving": claimed(summary, "energy_saving") if summary["saved_j"] else "none",
    }


def notebook(seconds):
    """Cells of 5 s, about 30 s apart, in a process that is named as Jupyter's kernels are."""
    with standin_machine(1) as machine:
        prepare(machine, "mixed")
        machine.set(loaded_mw=LOADED_MW)
        (_, busy_w, idle_w), *_, (_, _, parked_w) = at_each_clock(machine)
        count = round(seconds / 35)
        command = job_command("cells", count, 5000, 30, "cells", "ipykernel_launcher")
        time_s, used_j, summary = tuned_with_truth(machine, (), command, seconds)
        cells_s = json.loads((machine.root / "cells").read_text())
    idle_s = time_s - sum(cells_s)
    alone_j = 5 * count * busy_w + idle_s * idle_w
    return {
        "parking could save %": 100 * idle_s * (idle_w - parked_w) / alone_j,
        "saving %": 100 * (1 - used_j / alone_j),
        "claimed saving": claimed(summary, "energy_saving"),
        "mean cell slower %": 100 * (statistics.fmean(cells_s) / 5 - 1),
        "slowest cell slower %": 100 * (max(cells_s) / 5 - 1),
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
    parser.add_argument("--only", choices=("saving", "misleading", "ranks", "waiting", "kills"))
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--tries", type=int, default=10)
    options = parser.parse_args()
    if options.only in (None, "misleading"):
        with ThreadPoolExecutor(len(MISLEADING)) as pool:
            rows = list(pool.map(lambda name: misleading(name, options.seconds), MISLEADING))
        show(f"Jobs that mislead, under a limit of {DEFAULT_PCT}%", rows)
    if options.only in (None, "ranks"):
        show(f"Two ranks under a limit of {DEFAULT_PCT}%", [ranks(job, options.seconds, options.tries) for job in JOBS])
    if options.only in (None, "saving"):
        with ThreadPoolExecutor() as pool:  # each has a machine of its own, and all of them mostly sleep
            rows = list(pool.map(lambda job: saving(job, options.seconds), JOBS))
        show(f"A silent job of {options.seconds} s under a limit of {LIMIT_PCT}%", rows)
    if options.only in (None, "waiting"):
        with ThreadPoolExecutor() as pool:
            cells = pool.submit(notebook, WAITING_S)
            rows = list(pool.map(lambda server: served(*server, WAITING_S), SERVERS))
        show(f"A server with an objective, for {WAITING_S} s", rows)
        show(f"A notebook under a limit of {DEFAULT_PCT}%", [cells.result()])
    if options.only in (None, "kills"):
        show("SIGKILL under a setting", [kill("tuner", True), kill("daemon", True), kill("tuner", False)])


if __name__ == "__main__":
    main()
