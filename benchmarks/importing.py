"""Time and memory of `analyze` and `import`, beside pandas.read_csv on the same files.

    python -m benchmarks.importing [--quick]

Each side is a whole process, start-up and imports included, and the best of three with the files in the page cache.
pandas only parses. `analyze` also checks the log, finds its bursts and prints JSON; `import` also creates a database
and stores every run and sample. A start-up is the same call on a few rows. Memory is the peak over a process and its
workers together, shared pages counted once.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import show
from orchestrator import boot

QUICK = "--quick" in sys.argv
LARGE_BYTES = 50e6 if QUICK else 500e6
TRIES = 1 if QUICK else 3
FILES, ROWS_A_FILE, PERIOD_S = 200, 600, 0.02
# A real H100's power under bursts of 20 ms to 12 s. It is repeated, with fresh noise, for as long as needed.
TRACE_W = (
    np.loadtxt(Path(__file__).parents[1] / "tests/fixtures/h100-buffered.csv", delimiter=",", skiprows=1)[:, 1] / 1e3
)
DCGMI_FIELDS = ["GRACT", "SMACT", "SMOCC", "TENSO", "DRAMA", "FP64A", "FP32A", "FP16A", "PCITX", "PCIRX", "GPUTL", "MCUTL", "MUSAM", "GUSAM", "POWER", "TOTEC", "SACLK", "PSTAT", "TMPTR", "MMTMP", "SMCLK"]  # fmt: skip  # noqa: E501
DCGMI_WIDTHS = [7] * 8 + [22] * 2 + [12] * 5 + [18, 7, 7, 7, 12, 7]
DCGMI_ROWS_A_HEADER = 14
READ_CSV = "import sys, pandas; pandas.read_csv(sys.argv[1])"
READ_DCGMI = (
    "import sys, pandas\n"
    "for path in sys.argv[1:]:\n"
    "    pandas.read_csv(path, sep=r'\\s+', comment='#', header=None, skiprows=2, low_memory=False)"
)
random = np.random.default_rng(0)


def powers_w(first, count):
    return TRACE_W.take(np.arange(first, first + count), mode="wrap") + random.normal(0, 0.3, count)


def smi_rows(first, count, narrow):
    stamps = np.datetime64("2030-03-04T09:00:00.000") + np.arange(first, first + count) * int(1000 * PERIOD_S)
    for stamp, w in zip(stamps.astype(str).tolist(), powers_w(first, count).tolist(), strict=True):
        stamp = stamp.replace("-", "/").replace("T", " ")
        if narrow:
            yield f"{stamp}, 0, {w:.2f} W\n"
        else:
            state = f"1980 MHz, 2619 MHz, {40 + w // 30:.0f}, {w // 8:.0f} %"
            yield f"{stamp}, 0, NVIDIA H100 80GB HBM3, {w:.2f} W, {state}\n"


def dcgmi_rows(first, count):
    def line(start, cells):
        return start + "".join(f"{cell:>{width}}" for cell, width in zip(cells, DCGMI_WIDTHS, strict=True)) + "\n"

    units = [{"POWER": "W", "TOTEC": "mJ", "TMPTR": "C", "MMTMP": "C"}.get(name, "") for name in DCGMI_FIELDS]
    header = line("# Entity", DCGMI_FIELDS) + line("      Id", units)
    power_w = powers_w(first, count)
    counter_mj = (1e10 + 1000 * PERIOD_S * (first * 2 * TRACE_W.max() + power_w.cumsum())).astype(int).tolist()
    pcie = random.integers(1e5, 1e8, (count, 2)).tolist()
    for n, w in enumerate(power_w.tolist()):
        load = f"{w / 1000:.3f}"
        cells = [*[load] * 8, *pcie[n], int(w / 9), 3, load, load, f"{w:.3f}", counter_mj[n], 1410, 0, 41, 52, 1410]
        yield (header if n % DCGMI_ROWS_A_HEADER == 0 else "") + line("     GPU 0", cells)


def write_smi(path, narrow, least_bytes, rows_at_once):
    names = ["timestamp", "index", "power.draw [W]"]
    if not narrow:
        names[2:] = ["name", names[2], "clocks.sm [MHz]", "clocks.mem [MHz]", "temperature.gpu", "utilization.gpu [%]"]
    count = 0
    with path.open("w") as file:
        file.write(", ".join(names) + "\n")
        while not count or file.tell() < least_bytes:
            file.writelines(smi_rows(count, rows_at_once, narrow))
            count += rows_at_once
    return count


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    memory_mb: float
    stdout: bytes


def watch_memory(pid, peaks_mb, ended):
    """Only a process with workers needs watching: the kernel keeps the peak of a single one."""
    while not ended.wait(0.1):
        try:
            parent = psutil.Process(pid)
            if workers := parent.children():
                peaks_mb.append(sum(one.memory_full_info().pss for one in (parent, *workers)) / 1e6)
        except psutil.Error:
            continue


def run_once(command, scratch):
    shutil.rmtree(scratch / "home", ignore_errors=True)
    env = {name: value for name, value in os.environ.items() if name != "SWEEPCTL_DATABASE_URL"}
    peaks_mb, ended = [], threading.Event()
    with tempfile.TemporaryFile() as stdout:
        started_s = time.monotonic()
        child = subprocess.Popen(command, stdout=stdout, env=env | {"SWEEPCTL_HOME": str(scratch / "home")})
        threading.Thread(target=watch_memory, args=(child.pid, peaks_mb, ended), daemon=True).start()
        _, status, usage = os.wait4(child.pid, 0)
        wall_s = time.monotonic() - started_s
        ended.set()
        child.returncode = status
        if status:
            raise SystemExit(f"{command[:6]} failed")
        stdout.seek(0)
        memory_mb = max([usage.ru_maxrss * 1024 / 1e6, *peaks_mb])
        return Cost(wall_s, usage.ru_utime + usage.ru_stime, memory_mb, stdout.read())


def start_up_s(words, scratch):
    command = boot.command("orchestrator.cli", *map(str, words), "--json")
    return min(run_once(command, scratch).wall_s for _ in range(TRIES))


def compare(job, words, start_s, peer, paths, scratch):
    """A table's row, and what sweepctl printed. The two sides take turns, so that load falls on both alike."""
    commands = boot.command("orchestrator.cli", *map(str, words), "--json"), [sys.executable, "-c", peer, *paths]
    tries = [[run_once(command, scratch) for command in commands] for _ in range(TRIES)]
    ours, theirs = (min(side, key=lambda cost: cost.wall_s) for side in zip(*tries, strict=True))
    row = {"job": job, "MB": round(sum(path.stat().st_size for path in paths) / 1e6)}
    row |= {"wall s": ours.wall_s, "pandas wall s": theirs.wall_s, "wall ratio": ours.wall_s / theirs.wall_s}
    row |= {"start-up s": start_s, "ratio beyond it": (ours.wall_s - start_s) / theirs.wall_s}
    row |= {"CPU s": ours.cpu_s, "pandas CPU s": theirs.cpu_s, "CPU ratio": ours.cpu_s / theirs.cpu_s}
    row |= {"peak MB": round(ours.memory_mb), "pandas peak MB": round(theirs.memory_mb)}
    return row, ours.stdout


def main(scratch):
    (scratch / "logs").mkdir()
    paths = [scratch / f"logs/GA100-app{n % 4}-{510 + 15 * (n // 4)}-0" for n in range(FILES)]
    for n, path in enumerate(paths):
        path.write_text("".join(dcgmi_rows(n * ROWS_A_FILE, ROWS_A_FILE)))
    words = ["import", scratch / "logs", "--pattern", "{arch}-{app}-{freq}-{run}", "--period", f"{PERIOD_S}s"]
    (scratch / "few").mkdir()
    shutil.copy(paths[0], scratch / "few")
    start_s = start_up_s(["import", scratch / "few", *words[2:]], scratch)
    row, printed = compare(f"import {FILES} dcgmi logs", words, start_s, READ_DCGMI, paths, scratch)
    assert sum(sweep["runs_done"] for sweep in json.loads(printed)["sweeps"]) == FILES
    rows, log = [row], scratch / "smi.csv"
    for job, narrow in (("analyze nvidia-smi, 8 fields", False), ("analyze nvidia-smi, 3 fields", True)):
        write_smi(log, narrow, 1, ROWS_A_FILE)
        start_s = start_up_s(["analyze", log], scratch)
        count = write_smi(log, narrow, LARGE_BYTES, 50_000)
        label = f"{job}, {count / 1e6:.1f} million rows"
        row, printed = compare(label, ["analyze", log], start_s, READ_CSV, [log], scratch)
        assert json.loads(printed)["gpus"][0]["samples"] == count
        rows.append(row)
    show(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[1]:.1f}", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="sweepctl-importing-") as folder:
        main(Path(folder))
