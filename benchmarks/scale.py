"""A night of 8 GPUs × 50 Hz × 10 h in virtual time and a queue of 1,000 sweeps, each beside a tenth of itself.

Also the time between runs on the stand-in, the simulated V100 clock study, and its report.
"""

import contextlib
import itertools
import sqlite3
import statistics
import subprocess
import time

import psutil

from benchmarks.common import show, standin_machine
from orchestrator.records import Run, Sample, Sweep
from orchestrator.store.store import Store


def took_s(action):
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def status_ms(machine, *words):
    return 1000 * statistics.median(took_s(lambda: machine.cli("status", *words)) for _ in range(7))


def night(hours):
    with standin_machine() as machine:
        daemon = machine.daemon("--simulate", "h100")
        protocol = {"min_measure": "3m", "settle": "1s"}
        spec = machine.spec(
            gpus=list(range(8)), sweep={"graphics_mhz": "900:1710:45"}, repeats=hours, protocol=protocol
        )
        began_s, memory_mb = time.perf_counter(), []
        machine.submit(spec)
        while any(sweep["state"] != "done" for sweep in machine.client().call("sweeps")):
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children()]
                memory_mb.append(max(process.memory_info().rss for process in family) / 1e6)
            time.sleep(0.5)
        wall_s = time.perf_counter() - began_s
        (samples,) = sqlite3.connect(machine.home / "sweepctl.db").execute("SELECT count(*) FROM samples").fetchone()
        halves = {"first half": memory_mb[: len(memory_mb) // 2], "second": memory_mb[len(memory_mb) // 2 :]}
        row = {"hours": hours, "samples": samples, "wall s": wall_s} | {
            f"most MB, {k}": max(v) for k, v in halves.items()
        }
        store = Store(f"sqlite:///{machine.home}/sweepctl.db")
        rows = [Sample(0, 20_000 * i, 500_000 + i % 999) for i in range(9000)]
        store.add_sweeps([Sweep("rate", "rate")])
        insert_s = took_s(lambda: [store.add_run("rate", Run(repeat=n), rows) for n in range(50)])
        return row | {
            "inserts/s": 50 * len(rows) / insert_s,
            "status ms": status_ms(machine),
            "best s": took_s(lambda: machine.cli("best", "test")),
        }


def queue(sweeps):
    with standin_machine() as machine:
        daemon = machine.daemon()
        spec = machine.spec(sweep={"graphics_mhz": "all"}, schedule={"start_at": "2100-01-01 22:00"})
        row = {"sweeps": sweeps, "submit s": took_s(lambda: [machine.submit(spec) for _ in range(sweeps)])}
        time.sleep(3)
        row |= {"daemon MB": psutil.Process(daemon.pid).memory_info().rss / 1e6, "status ms": status_ms(machine)}
        return row | {"status SWEEP ms": status_ms(machine, "test"), "status --json ms": status_ms(machine, "--json")}


def overheads():
    with standin_machine() as machine:
        spec = machine.spec(["sleep", "0.1"], sweep={"graphics_mhz": "600:1800:30"}, protocol={"settle": 0})
        machine.cli("run", spec)
        runs = list(Store(f"sqlite:///{machine.home}/sweepctl.db").runs(machine.json("status", "test")["id"]))
        extra_ms = [1000 * (b.started_at - a.started_at - a.window_s) for a, b in itertools.pairwise(runs)]
        loop_ms = (
            1000 * took_s(lambda: subprocess.run(["sh", "-c", "for i in $(seq 20); do sleep 0.1; done"])) / 20 - 100
        )
        study = ("run", "--simulate=v100", "--builtin=gemm", "--param=n=10240", "--clocks=all", "--caps=250")
        return {
            "ms between runs, median": statistics.median(extra_ms),
            "most": max(extra_ms),
            "bare shell loop": loop_ms,
            "V100 study s": took_s(lambda: machine.cli(*study)),
            "its report s": took_s(lambda: machine.cli("report", "gemm")),
            "MB": (machine.root / "report.html").stat().st_size / 1e6,
        }


if __name__ == "__main__":
    show("Overheads", [overheads()])
    show("Queue", [queue(100), queue(1000)])
    show("Night", [night(1), night(10)])
