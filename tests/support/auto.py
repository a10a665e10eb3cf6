"""Plain jobs on a stand-in node whose daemon watches or tunes them."""

import json
import subprocess

from tests.support.standin import until

KWH = 3.6e6


def become_h100s(machine, count=2):
    for gpu in range(count):
        machine.become("h100", gpu)
        machine.set(gpu, voltage_pct=100, compute_pct=20, loaded_mw=50_000)
    (machine.root / "gpus").chmod(0o666)


def configure(machine, mode, before="", **keys):
    keys = {"mode": mode, "min_job_time": "1s", "max_slowdown": "20%"} | keys
    machine.configure(before + "\n[auto]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))


def plain_job(machine, name="train", gpu=0, seconds=600, env=None, before=(), **user):
    """A program of this name that knows nothing of sweepctl."""
    program = machine.root / name
    if not program.exists():
        program.symlink_to(machine.library / "standin")
    argv = [*before, program, "job", str(gpu), "1", str(round(1000 * seconds))]
    machine.started.append(subprocess.Popen(argv, env=machine.env | (env or {}), **{"cwd": machine.root} | user))
    return machine.started[-1]


def notes(machine):
    """By their names, what is being done to the jobs on the cards."""
    return {job["name"]: job["note"] for job in machine.client().call("jobs")}


def is_tuned(machine, gpu=0):
    return bool(machine.controls(gpu)["lock_mhz"])


def until_noted(machine, name, words):
    try:
        until(lambda: words in notes(machine).get(name, "?"))
    except AssertionError:
        raise AssertionError(f"{name} never had {words!r}: {notes(machine)}") from None


def counter_j(machine, gpu=0):
    return machine.shown(gpu)["counter_uj"] / 1e6


def by_job(machine):
    return {row["name"] or row["job"]: row for row in machine.json("savings", "--by", "job")["by_job"]}
