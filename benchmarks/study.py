"""Reading a study of 400 cards and 50,000 runs from Postgres, beside a tenth of it, and one sweep of as many runs.

The runs are the simulator's, copied to each card with a seeded spread. Each command is a new process. The floor is a
program that only fetches the same rows with the same driver.
"""

import dataclasses
import json
import os
import random
import shutil
import statistics
import subprocess
import sys

import sqlalchemy as sa

from benchmarks.common import scratch_home, show, sweepctl
from orchestrator import boot, load
from orchestrator.records import new_id
from orchestrator.store import schema
from orchestrator.store.store import Store
from tests.support.standin.postgres import Postgres

RUNS_A_CARD = 125
CARD_SPREAD = 0.02
REPEAT_SPREAD = 0.0012
"""Both as measured on a cluster of V100s."""
TRIALS = 3
METER = """
import json, os, subprocess, sys, time
began_s = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, used = os.wait4(child.pid, 0)
print(json.dumps([status, time.perf_counter() - began_s, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6]))
"""
"""A small process of its own, because a child's peak memory starts at its parent's."""
FLOOR = """
import os, psycopg, sys
query = "SELECT runs.* FROM runs JOIN sweeps ON sweeps.id = sweep_id WHERE name = %s"
psycopg.connect(os.environ["SWEEPCTL_DATABASE_URL"]).execute(query, sys.argv[1:]).fetchall()
"""


def simulated_card():
    """24 clocks and the baseline, five times each."""
    sweepctl("run", "--simulate=h100", "--builtin=gemm", "--name=card", "--clocks=945:1980:45", "--repeats=5")
    results = load("card")
    assert len(results.attempts) == RUNS_A_CARD
    return results.sweep, results.attempts


def run_rows(sweep_id, runs, factor, rng, copies=1, params=None):
    for copy in range(copies):
        for run in runs:
            noise = factor * rng.gauss(1, REPEAT_SPREAD)
            one = dataclasses.replace(run, time_s=run.time_s * noise, energy_j=run.energy_j * noise)
            if params:
                one.params = {params: copy}
            else:
                one.repeat += copy * len(runs)
            row = vars(one) | {"sweep_id": sweep_id, "point": one.point.key, "flags": ";".join(run.flags)}
            yield {name: value for name, value in row.items() if name != "id"}


def add(store, sweep, rows):
    store.add_sweeps([dataclasses.replace(sweep, runs_done=len(rows), runs_planned=len(rows))])
    with store.database.writing() as connection:
        connection.execute(sa.insert(schema.runs), rows)


def fill(store, sweep, runs, sizes):
    rng = random.Random(0)
    for cards in sizes:
        for card in range(cards):
            host, uuid = f"node{card // 8}", f"SIM-{card}"
            own = dataclasses.replace(sweep, id=new_id(), name=f"{cards}-cards", host=host, gpu_uuid=uuid)
            add(store, own, list(run_rows(own.id, runs, rng.gauss(1, CARD_SPREAD), rng)))
    for name, params in (("repeats", None), ("params", "case")):
        own = dataclasses.replace(sweep, id=new_id(), name=name)
        add(store, own, list(run_rows(own.id, runs, 1, rng, max(sizes), params)))
    with store.database.writing() as connection:
        connection.execute(sa.text("ANALYZE"))


def measured(argv):
    trials = [json.loads(subprocess.check_output([sys.executable, "-S", "-c", METER, *argv])) for _ in range(TRIALS)]
    statuses, *figures = zip(*trials, strict=True)
    if any(statuses):
        raise SystemExit(f"{argv} failed")
    return dict(zip(("wall s", "CPU s", "MB"), map(statistics.median, figures), strict=True))


def rows_for(name, runs, commands):
    lines = {
        command: boot.command("orchestrator.cli", command, *([name, name] if command == "compare" else [name]))
        for command in commands
    }
    lines["fetching alone"] = [sys.executable, "-c", FLOOR, name]
    return [{"of": name, "runs": runs, "command": command} | measured(argv) for command, argv in lines.items()]


def main(cards):
    home, server = scratch_home(), Postgres()
    try:
        sweep, runs = simulated_card()
        url = os.environ["SWEEPCTL_DATABASE_URL"] = server.new_database()
        sizes = cards // 10, cards
        fill(Store(url), sweep, runs, sizes)
        commands = ("best", "fleet", "show", "compare")
        study = [rows_for(f"{size}-cards", size * RUNS_A_CARD, commands) for size in sizes]
        show("A study", [row for rows in study for row in rows])
        one = [rows_for(name, cards * RUNS_A_CARD, ("show", "compare")) for name in ("repeats", "params")]
        show("One sweep, of 25 points or of 25 for each value of a parameter", [row for rows in one for row in rows])
    finally:
        server.close()
        if home.name.startswith("sweepctl-bench-"):
            shutil.rmtree(home)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
