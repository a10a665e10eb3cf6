"""What the benchmarks share."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from orchestrator import boot
from orchestrator.cli.output import table

DATA = Path(os.environ.get("SWEEPCTL_DATA", Path(__file__).parents[2] / "shared" / "data"))


def show(title, rows):
    table(title, list(rows[0]), [list(row.values()) for row in rows])


def cpu_s(*processes):
    """By their own CPU clocks, as clock_getcpuclockid gives them. It raises OSError once one has gone."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def sweepctl(*words, check=True):
    done = subprocess.run(boot.command("orchestrator.cli", *map(str, words)), capture_output=True, text=True)
    if check and done.returncode:
        raise SystemExit(f"sweepctl {' '.join(map(str, words))}: exit {done.returncode}\n{done.stderr}")
    return done.stdout


def sweepctl_json(command, *words):
    return json.loads(sweepctl(command, "--json", *words))


def scratch_home():
    """Keep a benchmark's sweeps out of the user's own database."""
    os.environ.pop("SWEEPCTL_DATABASE_URL", None)
    if "SWEEPCTL_HOME" not in os.environ:
        os.environ["SWEEPCTL_HOME"] = tempfile.mkdtemp(prefix="sweepctl-bench-")
    home = Path(os.environ["SWEEPCTL_HOME"])
    home.mkdir(parents=True, exist_ok=True)
    return home


@contextlib.contextmanager
def standin_machine(gpus=2):
    from tests.support import standin

    folder = Path(tempfile.mkdtemp(prefix="sweepctl-bench-"))
    machine = standin.Machine(folder, standin.build(folder / "lib"), gpus)
    try:
        yield machine
    finally:
        machine.close()
        shutil.rmtree(folder, ignore_errors=True)


def prepared(name, **params):
    from workloads import catalogue

    workload = catalogue.find(name)(params)
    workload.prepare()
    workload.execute()
    workload.synchronise()
    return workload
