"""Seeded kills at random moments, on the stand-in, with SQLite and with Postgres: python -m benchmarks.chaos [KILLS]"""

import random
import sys
import time

from benchmarks.common import show, standin_machine
from tests.support.standin import until
from tests.support.standin.postgres import Postgres

VICTIMS = ("supervisor", "runner", "worker", "all")
# Each execution leaves a detached child behind.
WORK = ["sh", "-c", "setsid sleep 600 & sleep 0.15"]
SWEEP = {"graphics_mhz": "600:1800:300", "power_limit_w": [300, 500]}


def stored_runs(machine, sweeps):
    return {(sweep, run["id"]): run for sweep in sweeps for run in machine.client().call("sweeps", sweep, "runs")}


def chaos(machine, kills, seed=0):
    """Returns what went wrong, as counts, and the slowest restoration."""
    rng, daemon, sweeps, seen = random.Random(seed), machine.daemon(), [], {}
    found = dict.fromkeys(("kills under a setting", "lost", "doubled", "orphans", "left changed", "unfinished"), 0)
    slowest_s = 0.0
    for number in range(kills):
        if not sweeps or machine.status(sweeps[-1])["state"] in ("done", "failed"):
            sweeps.append(
                machine.submit(machine.spec(WORK, sweep=SWEEP, protocol={"retries": 20, "max_failures": 100}))
            )
        victim = VICTIMS[number % len(VICTIMS)]
        if rng.random() < 0.8:  # otherwise the kill may come while things are starting
            until(lambda: machine.workloads() or machine.status(sweeps[-1])["state"] in ("done", "failed"))
        time.sleep(rng.uniform(0, 0.7))
        seen |= stored_runs(machine, sweeps[-1:])
        working, runners = machine.workloads(), machine.processes("orchestrator.sweep.runner")
        found["kills under a setting"] += not machine.restored()
        targets = {"supervisor": machine.processes("orchestrator.cli"), "runner": runners, "worker": working}
        machine.kill(targets.get(victim) if victim in targets else machine.processes("orchestrator.") + working)
        killed_s = time.monotonic()
        if victim == "all":
            machine.cli("restore")  # as the unit's ExecStopPost does
            found["left changed"] += not machine.restored()
            found["orphans"] += len(machine.workloads())
        elif victim != "worker":
            until(machine.restored)
            slowest_s = max(slowest_s, time.monotonic() - killed_s)
        if victim in ("supervisor", "all"):
            daemon.wait()
            daemon = machine.daemon()
    found["unfinished"] = sum(machine.reach("done", sweep, timeout_s=120)["runs_done"] != 11 for sweep in sweeps)
    final = stored_runs(machine, sweeps)
    slots = [
        (sweep, run["graphics_mhz"], run["power_limit_w"])
        for (sweep, _), run in final.items()
        if run["status"] == "finished"
    ]
    found["lost"] = sum(final.get(key) != run for key, run in seen.items())
    found["doubled"] = len(slots) - len(set(slots))
    found["orphans"] += len(machine.workloads())
    found["left changed"] += not machine.restored() or bool(machine.journals())
    return {"kills": kills, "runs": len(slots), **found, "slowest restore s": slowest_s}


def main(kills):
    server, rows = Postgres(), []
    try:
        for engine in ("SQLite", "Postgres"):
            with standin_machine() as machine:
                machine.env |= {"SWEEPCTL_DATABASE_URL": server.new_database()} if engine == "Postgres" else {}
                rows.append({"database": engine} | chaos(machine, kills))
    finally:
        server.close()
    show("Chaos", rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
