"""Whether `tune --dry-run` follows a job's pace from the card's counters alone, and what the watching costs.

Needs a GPU, PyTorch and transformers, or else --standin. No setting is changed. The jobs know nothing of sweepctl.
Each pauses on the host by a schedule, and notes its steps in a file that sweepctl never sees. Then it runs flat out
while the tuner is stopped and continued in turn. --keep FOLDER saves the readings, and --judge FOLDER reads them again.
"""

import argparse
import contextlib
import csv
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[1]
WARM_UP_S = 3.0
WINDOW_S = 5.0
PAUSE_SHARES = (0.0, 0.1, 0.25, 0.03, 0.18, 0.0)
"""For one window each, the pause after a step as a share of that step's time."""
FOLLOWING_S = WINDOW_S * len(PAUSE_SHARES)
SLICE_S = 1.0
WATCHED = (True, False, False, True)
"""In this order a steady drift cancels."""
READING_S = 0.005
"""The tuner has made all its calls into the driver this long after an observation's end."""
LOADING_S = 60.0
ENDING_S = 8.0
ATTACHED = {"training": False, "decoding": True, "normalising": True}
RAW = "pace-readings.json"


def training():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(0, 50_000, (8, 1024)).cuda()
    while True:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        yield


def normalising():
    import torch
    from torch.nn import functional

    rows = torch.randn(65_536, 4096, device="cuda")
    while True:
        for _ in range(8):
            rows = functional.layer_norm(rows + functional.gelu(rows), (4096,))
        torch.cuda.synchronize()
        yield


def decoding():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda().eval().requires_grad_(False)
    while True:
        tokens, cache = torch.randint(0, 50_000, (16, 1)).cuda(), None
        for _ in range(64):
            answer = model(input_ids=tokens, past_key_values=cache, use_cache=True)
            tokens, cache = answer.logits[:, -1:].argmax(-1), answer.past_key_values
            torch.cuda.synchronize()
            yield


def standin():
    while True:
        subprocess.run(["standin", "job", "0", "1", "100"], check=True)
        yield


JOBS = {job.__name__: job for job in (training, normalising, decoding, standin)}


def work(name, path, cost_s):
    """Loads, says so, and waits for a line before it starts."""
    steps = JOBS[name]()
    next(steps)
    print("ready", flush=True)
    begin_s = float(sys.stdin.readline()) + WARM_UP_S
    spans = []
    while (start_s := time.monotonic()) < begin_s + FOLLOWING_S + float(cost_s):
        next(steps)
        spans.append((start_s, time.monotonic()))
        if begin_s <= start_s < begin_s + FOLLOWING_S:
            pause_s = PAUSE_SHARES[int((start_s - begin_s) / WINDOW_S)] * (spans[-1][1] - start_s)
            time.sleep(pause_s)
    Path(path).write_text(json.dumps(spans))


def sleep_until(t_s):
    time.sleep(max(0.0, t_s - time.monotonic()))


class Trial:
    """One job, as the tuner's command or attached to by its PID."""

    def __init__(self, name, attached, folder, cost_s, env):
        self.name, self._attached, self._cost_s, self._env = name, attached, cost_s, env
        self._files = {kind: folder / f"{name}-{attached}.{kind}" for kind in ("steps", "trace", "summary")}
        job = [sys.executable, "-m", "benchmarks.pace", "--job", name, str(self._files["steps"]), str(cost_s)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._job = subprocess.Popen(job if attached else self._tune("--", *job), cwd=ROOT, env=env, **pipes)
        self._tuner = self._job
        self.ready = False

    def _tune(self, *words):
        from orchestrator import boot

        files = ["--trace", str(self._files["trace"]), "--summary", str(self._files["summary"])]
        return boot.command("orchestrator.cli", "tune", "--dry-run", "--gpus", "0", "--name", self.name, *files, *words)

    def load(self, until_s):
        if select.select([self._job.stdout], [], [], max(0.0, until_s - time.monotonic()))[0]:
            self.ready = "ready\n" in self._job.stdout

    def _trace(self):
        path = self._files["trace"]
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    def _alternate(self, watcher, from_s):
        slices = []
        for number in range(int(self._cost_s / SLICE_S) // len(WATCHED) * len(WATCHED)):
            watched = WATCHED[number % len(WATCHED)]
            watcher.send_signal(signal.SIGCONT if watched else signal.SIGSTOP)
            start_s = time.monotonic()
            sleep_until(from_s + (number + 1) * SLICE_S)
            slices.append((start_s, time.monotonic(), watched))
        return slices

    def run(self):
        import psutil

        if self._attached:
            self._tuner = subprocess.Popen(self._tune("--pid", str(self._job.pid)), env=self._env)
        until_s = time.monotonic() + ENDING_S
        while not self._trace():
            if self._tuner.poll() is not None or time.monotonic() > until_s:
                raise RuntimeError("the tuner observed nothing")
            time.sleep(0.1)
        wrapper = psutil.Process(self._tuner.pid)
        (watcher,) = (child for child in wrapper.children() if "tuning.watcher" in " ".join(child.cmdline()))
        print(go_s := time.monotonic(), file=self._job.stdin, flush=True)
        sleep_until(begin_s := go_s + WARM_UP_S)
        cpu_s = sum(sum(one.cpu_times()[:2]) for one in (wrapper, watcher))
        sleep_until(begin_s + FOLLOWING_S)
        cpu_s = sum(sum(one.cpu_times()[:2]) for one in (wrapper, watcher)) - cpu_s
        memory_mb = sum(one.memory_full_info().pss for one in (wrapper, watcher)) / 1e6
        slices = self._alternate(watcher, begin_s + FOLLOWING_S)
        self._job.wait(ENDING_S)
        self._tuner.wait(ENDING_S)
        return {
            "job": self.name + (" (--pid)" if self._attached else ""),
            "begin_s": begin_s,
            "cpu_s": cpu_s,
            "memory_mb": memory_mb,
            "slices": slices,
            "steps": json.loads(self._files["steps"].read_text()),
            "trace": self._trace(),
            "summary": json.loads(self._files["summary"].read_text()),
        }

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self._job.stdin.close()  # a job that still waits for its line ends at this
        for process in (self._tuner, self._job):
            process.kill()
            process.wait()


def steps_between(raw, starts_s, ends_s):
    """A step counts bit by bit while it runs."""
    import numpy as np

    times_s = np.ravel(raw["steps"])
    done = (np.arange(len(times_s)) + 1) // 2
    return np.interp(ends_s, times_s, done) - np.interp(starts_s, times_s, done)


def following(raw):
    """Every 5 s of observations, scaled by the first and the last, in which the job does not pause."""
    import numpy as np

    rows = [row for row in raw["trace"] if 0 <= float(row["start_s"]) - raw["begin_s"] < FOLLOWING_S - 0.5]

    def column(name):
        return np.array([float(row[name] or "nan") for row in rows])

    durations_s = column("end_s") - column("start_s")
    window = np.ones(int(WINDOW_S / np.median(durations_s) + 0.1))
    true = np.convolve(steps_between(raw, column("start_s"), column("end_s")), window, "valid")
    paces = {
        "dram": column("dram_pct"),
        "activity": column("sm_pct") * column("achieved_mhz"),
        "memory_util": column("memory_util_pct"),
    }
    chosen = raw["summary"]["signal"]
    for name, pace in paces.items():
        ratios = np.convolve(pace * durations_s, window, "valid") / true
        errors_pct = 100 * np.abs(ratios / ratios[[0, -1]].mean() - 1)
        yield {
            "job": raw["job"],
            "signal": f"{name} (chosen)" if name == chosen else name,
            "mean": float(pace.mean()),
            "true pace fell by %": float(100 * (1 - true.min() / true.max())),
            "median error %": float(np.median(errors_pct)),
            "worst error %": float(errors_pct.max()),
            "phases seen": len({row["phase"] for row in rows} - {""}),
        }


def with_interval(values):
    from scipy import stats

    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{statistics.fmean(values):.3f} ± {half:.3f}"


def slowdown_by_slices(raw):
    rates = [steps_between(raw, start_s, end_s) / (end_s - start_s) for start_s, end_s, _ in raw["slices"]]
    rounds = zip(*[iter(rates)] * len(WATCHED), strict=True)
    return with_interval([100 * ((b + c) / (a + d) - 1) for a, b, c, d in rounds])


def slowdown_by_readings(raw):
    """What the steps that met a reading took beyond their neighbours, as a share of the time between readings."""
    import numpy as np

    starts_s, ends_s = np.transpose(raw["steps"])
    shares_pct = []
    for row in raw["trace"]:
        read_s, period_s = float(row["end_s"]), float(row["end_s"]) - float(row["start_s"])
        first, last = np.searchsorted(ends_s, read_s), np.searchsorted(starts_s, read_s + READING_S)
        if raw["begin_s"] < read_s and period_s < SLICE_S and 0 < first < last < len(ends_s):
            before_s, *met_s, after_s = (ends_s - starts_s)[first - 1 : last + 1]
            shares_pct.append(100 * (sum(met_s) - len(met_s) * (before_s + after_s) / 2) / period_s)
    return with_interval(shares_pct)


def judge(raws):
    from benchmarks.common import show

    show("Following the pace, over 5 s", [row for raw in raws for row in following(raw)])
    costs = [
        {
            "job": raw["job"],
            "% of a core": 100 * raw["cpu_s"] / FOLLOWING_S,
            "MB": raw["memory_mb"],
            "slowdown %, watched against not": slowdown_by_slices(raw),
            "slowdown %, from the steps that met a reading": slowdown_by_readings(raw),
        }
        for raw in raws
    ]
    show("The cost of watching, with 95% intervals", costs)


def measure(jobs, folder, cost_s, env):
    """Each job is a name, and whether to use --pid. All load at once, and then work one after another."""
    raws = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        trials = [Trial(name, attached, Path(scratch), cost_s, env) for name, attached in jobs]
        for trial in trials:
            stack.callback(trial.close)
        until_s = time.monotonic() + LOADING_S
        for trial in trials:
            trial.load(until_s)
        for trial in trials:
            if not trial.ready:
                print(f"{trial.name} did not start, and is left out")
                continue
            try:
                raws.append(trial.run())
            except Exception:  # one job's failure must not cost the others' readings
                traceback.print_exc()
                trial.close()
            if folder:
                (folder / RAW).write_text(json.dumps(raws))
    return raws


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--standin", action="store_true", help="try the benchmark itself, with no GPU")
    parser.add_argument("--cost", type=float, default=60.0, metavar="SECONDS", help="of stopping and continuing")
    parser.add_argument("--only", action="append", choices=ATTACHED)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--judge", type=Path, metavar="FOLDER")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        work(*options.job)
    elif options.judge:
        judge(json.loads((options.judge / RAW).read_text()))
    elif options.standin:
        from benchmarks.common import standin_machine

        with standin_machine(1) as machine:
            machine.become("h100")
            judge(measure([("standin", False), ("standin", True)], options.keep, options.cost, machine.env))
    else:
        jobs = [(name, ATTACHED[name]) for name in options.only or ATTACHED]
        judge(measure(jobs, options.keep, options.cost, dict(os.environ)))


if __name__ == "__main__":
    main()
