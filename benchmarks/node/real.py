"""On a GPU, read-only: a daemon that only watches, three plain PyTorch jobs, and the card's own counter.

The second and third job overlap. The counter is read here five times a second, and interpolated to the account's ends.
"""

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import cpu_s, scratch_home, show, sweepctl, sweepctl_json
from orchestrator import boot
from orchestrator.gpu.backend import backend_for

JOB = """
import time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
end_s = time.monotonic() + {seconds}
while time.monotonic() < end_s:
    model(torch.randn({rows}, 4096, device="cuda")).square().mean().backward()
    torch.cuda.synchronize()
    time.sleep({pause_s})
"""
JOBS = {"pretrain.py": (8, 8192, 0), "finetune.py": (14, 4096, 0), "evaluate.py": (8, 1024, 0.05)}


def main():
    home, (gpu,), counts = scratch_home(), backend_for().open([0]), []
    (home / "config.toml").write_text('[auto]\nmode = "watch"\nmin_job_time = "2s"\n')
    over = threading.Event()

    def count():
        while not over.wait(0.2):
            counts.append((time.time(), gpu.energy_j()))

    threading.Thread(target=count, daemon=True).start()
    daemon = subprocess.Popen(boot.command("orchestrator.cli", "daemon"))
    while not (home / "sweepctl.sock").exists():
        time.sleep(0.1)
    time.sleep(3)
    ours = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children()]
    began_s, before_s = time.monotonic(), cpu_s(*ours)
    with tempfile.TemporaryDirectory() as folder:
        for name, (seconds, rows, pause_s) in JOBS.items():
            Path(folder, name).write_text(JOB.format(seconds=seconds, rows=rows, pause_s=pause_s))
        for names in (["pretrain.py"], ["finetune.py", "evaluate.py"]):
            for job in [subprocess.Popen([sys.executable, os.path.join(folder, name)]) for name in names]:
                job.wait()
    time.sleep(2)
    cpu_pct = 100 * (cpu_s(*ours) - before_s) / (time.monotonic() - began_s)
    daemon.terminate()
    daemon.wait()
    time.sleep(0.5)
    over.set()
    print(sweepctl("savings", "--by", "job"))
    with contextlib.closing(sqlite3.connect(home / "sweepctl.db")) as database:
        ends_at = database.execute("select min(began_at), max(ended_at) from gpu_usage").fetchone()
    counter_j, rows_j = (
        np.diff(np.interp(ends_at, *np.array(counts).T))[0],
        3.6e6 * sweepctl_json("savings")["energy_kwh"],
    )
    figures = {"rows J": rows_j, "counter J": counter_j, "off by %": 100 * (rows_j / counter_j - 1)}
    show(gpu.info.name, [figures | {"% of a core": cpu_pct}])


if __name__ == "__main__":
    main()
