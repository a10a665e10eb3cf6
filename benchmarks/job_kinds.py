"""Whether `tune` tells real PyTorch jobs that serve requests from those that do not, with neither named.

Needs a GPU and PyTorch, and sets nothing. The last row is plain `tune`, which runs the job untuned where it may not
set the GPU. Each energy stands beside the card's own counter, which the job's shell reads before and after the job.
"""

import argparse
import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

from benchmarks.common import cpu_s, scratch_home, show
from orchestrator import boot
from orchestrator.gpu.backend import backend_for

EXAMPLES = Path(__file__).parents[1] / "examples"
REQUESTS_PER_S = 12
READ_COUNTER = """import pynvml as nv
nv.nvmlInit()
print(nv.nvmlDeviceGetTotalEnergyConsumption(nv.nvmlDeviceGetHandleByIndex(0)))"""


def model_and_optimiser():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
    return model, torch.optim.SGD(model.parameters(), lr=1e-4)


def training(seconds):
    """Fed by a data loader with workers, which keep the GPU waiting."""
    import torch

    class Noise(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield torch.randn(1024, 4096)

    model, optimiser = model_and_optimiser()
    end_s = time.monotonic() + seconds
    for batch in torch.utils.data.DataLoader(Noise(), batch_size=None, num_workers=1):
        model(batch.cuda()).square().mean().backward()
        optimiser.step()
        if time.monotonic() > end_s:
            return


def distributed(seconds):
    """Under torchrun, which listens on sockets of its own, as NCCL does."""
    import torch

    torch.distributed.init_process_group("nccl")
    model, optimiser = model_and_optimiser()
    model, end_s = torch.nn.parallel.DistributedDataParallel(model), time.monotonic() + seconds
    while time.monotonic() < end_s:
        model(torch.randn(1024, 4096, device="cuda")).square().mean().backward()
        optimiser.step()
    torch.distributed.destroy_process_group()


def requests(seconds):
    """A plain loop with no socket, which sleeps until the next request is due."""
    import torch

    model, due_s = model_and_optimiser()[0], time.monotonic()
    end_s = due_s + seconds
    while (due_s := due_s + random.expovariate(REQUESTS_PER_S)) < end_s:
        time.sleep(max(0.0, due_s - time.monotonic()))
        with torch.inference_mode():
            model(torch.randn(4096, 4096, device="cuda")).sum().item()


def notebook(seconds):
    """A loaded model that works for a second in every five, as cells do."""
    import torch

    model, end_s = model_and_optimiser()[0], time.monotonic() + seconds
    while (began_s := time.monotonic()) < end_s:
        while time.monotonic() < began_s + 1:
            with torch.inference_mode():
                model(torch.randn(4096, 4096, device="cuda")).sum().item()
        time.sleep(4)


def ask_until(port, end_s):
    body = json.dumps({"seed": 1, "rows": 32_768}).encode()
    while time.monotonic() < end_s:
        try:
            urllib.request.urlopen(f"http://127.0.0.1:{port}/infer", body, timeout=10).close()
        except OSError:
            time.sleep(0.2)


def ours(wrapper):
    """The wrapper and its watcher, without the job."""
    return [wrapper, *(child for child in wrapper.children() if "tuning.watcher" in " ".join(child.cmdline()))]


def trial(name, command, seconds, flags=("--dry-run",), port=None):
    (gpu,) = backend_for().open([0])
    time.sleep(2)  # the job before must have left the card
    with tempfile.TemporaryDirectory() as folder:
        path, counts = Path(folder, "summary.json"), Path(folder, "counts")
        count = f"{sys.executable} -c '{READ_COUNTER}' >>{counts}"
        script = f'{count}; "$@" & trap "kill $!" TERM; wait $!; status=$?; {count}; exit $status'
        words = ("tune", *flags, "--name", name, "--summary", path, "--", "sh", "-c", script, "sh", *command)
        process = subprocess.Popen(boot.command("orchestrator.cli", *map(str, words)), stdout=subprocess.DEVNULL)
        while not (gpu.clients() and gpu.state().utilization_pct) and process.poll() is None:
            ask_until(port, time.monotonic() + 0.1) if port else time.sleep(0.1)  # a server works only when asked
        cpu_pct = None
        with contextlib.suppress(psutil.Error, OSError):
            time.sleep(1)
            processes = ours(psutil.Process(process.pid))
            began_s, used_s = time.monotonic(), cpu_s(*processes)
            ask_until(port, began_s + seconds) if port else time.sleep(seconds - 4)
            cpu_pct = 100 * (cpu_s(*processes) - used_s) / (time.monotonic() - began_s)
        if port:
            process.terminate()
        process.wait()
        summary = json.loads(path.read_text())
        figures = {key: summary[key] for key in ("job_kind", "signal", "tuned", "exit_status", "time_s", "energy_j")}
        figures |= {f"idle {key}": (summary["idle"] or {}).get(key) for key in ("time_s", "wakes")}
        first_mj, last_mj = map(int, counts.read_text().split())
        return {"job": name, **figures, "counter J": (last_mj - first_mj) / 1000, "% of a core": cpu_pct}


def main():
    jobs = {job.__name__: job for job in (training, distributed, requests, notebook)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--only", default="", help="the jobs whose names hold this")
    parser.add_argument("--job", choices=jobs, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return jobs[options.job](options.seconds)
    scratch_home()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    seconds, python = options.seconds, sys.executable
    this = ("-m", "benchmarks.job_kinds", "--seconds", seconds, "--job")
    torchrun = (python, "-m", "torch.distributed.run", "--nproc-per-node=1", "--master-addr=127.0.0.1")
    train = (python, EXAMPLES / "train.py", "--batch", 16_384, "--steps", round(50 * seconds))
    server = ("env", "A=1", python, EXAMPLES / "serve.py", "--port", port)
    trials = {
        "training with a data loader": {"command": (python, *this, "training")},
        "training under torchrun": {"command": (*torchrun, *this, "distributed")},
        "a loop of requests": {"command": (python, *this, "requests")},
        "a notebook": {"command": (python, *this, "notebook")},
        "a saturated server": {"command": server, "port": port},
        "train.py, not a dry run": {"command": train, "flags": ()},
    }
    rows = [trial(name, seconds=seconds, **how) for name, how in trials.items() if options.only in name]
    return show("Jobs that say nothing of themselves", rows)


if __name__ == "__main__":
    main()
