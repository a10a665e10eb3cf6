"""Jobs as people have them, each against its own count and clock. Needs a GPU, PyTorch, transformers and timm.

No setting is changed. Each job notes its own times, and its own reads of the energy counter, in a file that sweepctl
never sees. The counter is the same sensor, so the energies check the window and not the sensor.
"""

import argparse
import contextlib
import json
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import pynvml

ROOT = Path(__file__).parents[1]
REPEATS = 2
RESNET_STEPS, RESNET_BATCH = 60, 256
REQUESTS, ROWS = 1200, 2048
REST_S = 0.4
"""The energy counter is refreshed every 0.1 s, so it is read while the board rests."""


def first_gpu():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


@contextlib.contextmanager
def own_account(path):
    """Note a block's time and energy: the counter from a rest before to a rest after, less the draw in the rests."""
    gpu, more = first_gpu(), {}

    def after_a_rest():
        time.sleep(REST_S)
        (power,) = pynvml.nvmlDeviceGetFieldValues(gpu, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000, power.value.uiVal / 1000

    began_j, _ = after_a_rest()
    began_s = time.monotonic()
    yield more
    time_s = time.monotonic() - began_s
    ended_j, resting_w = after_a_rest()
    note(path, time_s=time_s, energy_j=ended_j - began_j - REST_S * resting_w, **more)


def note(path, **values):
    with open(path, "a") as file:
        print(json.dumps(values), file=file)


def trainer_job(path):
    """The example's Trainer, with evaluations that draw a second bar. The callback only notes the time."""
    from transformers import TrainerCallback

    build = runpy.run_path(str(ROOT / "examples/trainer.py"))["build"]

    class Stopwatch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note(path, step=state.global_step, t_s=time.monotonic())

    trainer = build(f"{path}.output", 100_000, logging_steps=20, eval_strategy="steps", eval_steps=250)
    trainer.add_callback(Stopwatch())
    trainer.train()


def resnet_job(path):
    """Long loading, no markers and no warm-up: its clock runs from its first step to its last."""
    import timm
    import torch

    model = timm.create_model("resnet50").cuda().to(memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    images = torch.randn(RESNET_BATCH, 3, 224, 224).cuda().to(memory_format=torch.channels_last)
    labels = torch.randint(0, 1000, (RESNET_BATCH,)).cuda()
    time.sleep(2)  # reading a data set
    with own_account(path) as more:
        began_s = time.monotonic()
        for step in range(RESNET_STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if step == 0:  # it loads kernels, and the GPU waits for most of it
                torch.cuda.synchronize()
                more["first_step_s"] = time.monotonic() - began_s
        torch.cuda.synchronize()
    print({"images": RESNET_STEPS * RESNET_BATCH, "loss": loss.item()})


def client_job(path, port):
    sys.argv = ["client.py", "--port", port, "--requests", str(REQUESTS), "--rows", str(ROWS)]
    with own_account(path):
        runpy.run_path(str(ROOT / "examples/client.py"))


def sweep(name, workload, *arguments, repeats=REPEATS, min_measure=0):
    """Returns each run as `show --run` gives it, and what the job noted."""
    from benchmarks.common import scratch_home, sweepctl, sweepctl_json

    notes, spec = scratch_home() / f"{name}.notes", scratch_home() / f"{name}.json"
    command = [sys.executable, "-m", "benchmarks.real_jobs", "--job", name, str(notes), *arguments]
    protocol = {"warmup_runs": 0, "min_measure": min_measure, "steady_timeout": 1, "max_failures": 1}
    workload = {"command": command, "cwd": str(ROOT), "timeout": "90s"} | workload
    spec.write_text(json.dumps({"name": name, "repeats": repeats, "workload": workload, "protocol": protocol}))
    print(sweepctl("run", spec), flush=True)
    runs = [sweepctl_json("show", name, "--run", row["run_id"]) for row in sweepctl_json("export", name)]
    return runs, [json.loads(line) for line in notes.read_text().splitlines()]


def compared(job, run, what, ours, own):
    error_pct = round(100 * (ours / own - 1), 2)
    return {
        "job": job,
        "what": what,
        "sweepctl": ours,
        "its own": own,
        "error %": error_pct,
        "flags": " ".join(run["flags"]),
    }


def check_trainer():
    runs, notes = sweep("trainer", {"progress": {"regex": r"(\d+)/\d+ \["}}, repeats=4, min_measure="4s")
    ended_s = {entry["step"]: entry["t_s"] for entry in notes}
    for run in runs:
        first, last = (int(run["details"]["progress"][end]) for end in ("from", "to"))
        own_s = (ended_s[last] - ended_s[first]) / (last - first)
        yield compared("Trainer", run, f"ms a step, {first} to {last}", 1000 * run["time_s"], 1000 * own_s)


def check_plain_command():
    runs, notes = sweep("resnet", {"metrics": {"images": {"json": "images"}}, "work": "images"})
    for run, own in zip(runs, notes, strict=True):
        assert run["metrics"]["images"] == RESNET_STEPS * RESNET_BATCH
        details, what = run["details"], f"active s of {run['time_s']:.1f}; first step {own['first_step_s']:.2f}"
        yield compared("ResNet-50", run, what, details["active_time_s"], own["time_s"])
        yield compared(
            "ResNet-50", run, f"active J of {run['energy_j']:.0f}", details["active_energy_j"], own["energy_j"]
        )


def check_resident_server():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen([sys.executable, ROOT / "examples/serve.py", "--port", str(port)])
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        # In a container the driver may list the server under a number that means nothing here.
        listed = [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(first_gpu())]
        attach = "serve.py" if server.pid in listed else "*"
        print(f"The driver lists {listed}, and the server is {server.pid}: attach = {attach}")
        workload = {"attach": [attach], "window": "active", "metrics": {"rows": {"json": "rows"}}, "work": "rows"}
        runs, notes = sweep("client", workload, str(port))
        assert server.poll() is None, "the server did not outlive the sweep"
    finally:
        server.kill()
        server.wait()
    for run, own in zip(runs, notes, strict=True):
        yield compared("server", run, "rows a second", run["metrics"]["units_per_s"], REQUESTS * ROWS / own["time_s"])
        yield compared("server", run, "J", run["energy_j"], own["energy_j"])


JOBS = {"trainer": trainer_job, "resnet": resnet_job, "client": client_job}
CHECKS = {"trainer": check_trainer, "command": check_plain_command, "server": check_resident_server}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CHECKS)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        JOBS[options.job[0]](*options.job[1:])
        return
    from benchmarks.common import show

    for name in [options.only] if options.only else CHECKS:
        show(name, list(CHECKS[name]()))


if __name__ == "__main__":
    main()
