"""A daemon that accounts for jobs which never named it, and tunes them."""

import contextlib
import csv
import io
import re
import signal
import sqlite3
import time

import pytest

from orchestrator.daemon.node import WATCHER
from tests.conftest import needs_root
from tests.support.auto import (
    KWH,
    become_h100s,
    by_job,
    configure,
    counter_j,
    is_tuned,
    notes,
    plain_job,
    until_noted,
)
from tests.support.node import FIRST, OPEN_TO_USERS, SECOND, User, as_user
from tests.support.standin import HANG, until


@pytest.fixture
def machine(machine):
    become_h100s(machine)
    return machine


def test_watching_sets_nothing_and_its_rows_add_up_to_the_counter(machine):
    configure(machine, "watch")
    daemon = machine.daemon()
    until(lambda: by_job(machine))
    idle_w, first_j, first_s = 1e-3 * machine.shown()["idle_mw"], counter_j(machine), time.monotonic()
    jobs = [plain_job(machine, "=train", seconds=7), plain_job(machine, "short", seconds=3)]
    until(lambda: notes(machine) == {"=train": "", "short": ""})
    for job in jobs:
        job.wait()
    until(lambda: not notes(machine))
    above_idle_j = counter_j(machine) - first_j - idle_w * (time.monotonic() - first_s)
    daemon.terminate()
    machine.finish(daemon)
    rows, (card, _) = by_job(machine), machine.json("savings", "--by", "gpu")["by_gpu"]
    with contextlib.closing(sqlite3.connect(machine.home / "sweepctl.db")) as database:
        span = "select max(ended_at) - min(began_at) from gpu_usage where gpu_uuid = ?"
        (watched_s,) = database.execute(span, [card["gpu_uuid"]]).fetchone()
    assert KWH * card["energy_kwh"] == pytest.approx(above_idle_j + idle_w * watched_s, rel=0.02)
    assert rows.keys() == {"=train", "short", "(no job)"} and rows["short"]["split"] == "by utilisation"
    assert rows["=train"]["energy_kwh"] > rows["short"]["energy_kwh"] > 0 and rows["(no job)"]["could_save_kwh"] is None
    assert rows["=train"]["could_save_kwh"] > 0 and rows["=train"]["saved_ci_kwh"] is None
    assert machine.calls(0) == machine.calls(1) == []
    table = list(csv.DictReader(io.StringIO(machine.read("savings", "--by", "job", "--format", "csv", "--price", 2))))
    assert table[0]["name"] == "'=train" and float(table[0]["cost"]) == pytest.approx(2 * rows["=train"]["energy_kwh"])
    assert "Roughly estimated" in machine.read("savings")


def test_a_job_is_adopted_gives_way_and_leaves_an_account(machine):
    configure(machine, "tune")
    machine.daemon()
    job = plain_job(machine)
    until(lambda: is_tuned(machine))
    assert notes(machine) == {"train": "tuned"} and "control has never been verified" in machine.cli("doctor").stdout
    mine = machine.start("exec", "--gpus", 0, "--clock", 1500, "--name", "mine", "--", "sleep", 600)
    until(lambda: notes(machine) == {"train": "not tuned: a sweep, exec or tune had its GPU"})
    until(lambda: machine.controls()["lock_mhz"] == 1500)
    (first,) = until(lambda: [one for one in machine.client().call("leases", kind="auto") if one["final"]])
    assert first["state"] == "done" and "gave way" in first["reason"]
    mine.terminate()
    until(lambda: is_tuned(machine), what="the tuning's return")
    machine.reach("done", machine.submit(machine.spec(protocol={"when_busy": "measure"})))
    until(lambda: by_job(machine)["train"]["saved_kwh"] > 0)
    job.terminate()
    until(lambda: not notes(machine))
    assert machine.restored() and not machine.journals()
    row, leases = by_job(machine)["train"], machine.client().call("leases", kind="auto")
    latest, saving = (max(leases, key=lambda one: one[key] or 0) for key in ("created_at", "saved_j"))
    assert latest["id"] != first["id"] and all(lease["final"] for lease in leases)
    assert re.match(rf"tuned on [\d-]+ [\d:]+ as {latest['id']} for ", row["note"])
    assert re.search(rf"as {saving['id']} for \w+: saving .* in that time", row["note"])
    assert KWH * row["saved_kwh"] == pytest.approx(sum(lease["saved_j"] or 0 for lease in leases))
    assert KWH * row["energy_kwh"] > sum(lease["energy_j"] for lease in leases)
    assert "The site tuned this job unasked" in machine.read("show", "train")


def test_jobs_that_opt_out_are_excepted_or_are_profiled_are_left_alone(machine):
    machine.tool("create", 5)
    become_h100s(machine, 5)
    configure(machine, "tune", except_processes=["*BENCH*"])
    machine.daemon()
    (machine.root / "nsys").symlink_to("/bin/sh")
    plain_job(machine, "shy", 0, env={"SWEEPCTL_AUTO": "Off"})
    plain_job(machine, "my-bench", 1)
    plain_job(machine, "profiled", 2, before=(machine.root / "nsys", "-c", '"$@"; true', "nsys"))
    machine.start("measure", "--", "standin", "job", 3, 1, 600_000)
    plain_job(machine, "plain", 4)
    until(lambda: is_tuned(machine, 4))
    reasons = {"shy": "SWEEPCTL_AUTO=off", "my-bench": "excepts", "profiled": "profiler", "standin": "sweepctl started"}
    for name, words in reasons.items():
        until_noted(machine, name, words)
    assert not any(machine.calls(gpu) for gpu in range(4))
    plain_job(machine, "late", 4, env={"CUDA_INJECTION64_PATH": "/opt/nsys/libToolsInjection64.so"})
    until_noted(machine, "plain", "a job that is not to be tuned")
    until(lambda: not is_tuned(machine, 4))


def test_a_cancelled_tuning_stays_cancelled_after_a_restart(machine):
    configure(machine, "tune")
    daemon, job = machine.daemon(), plain_job(machine)
    until(lambda: is_tuned(machine))
    machine.cli("cancel", "train")
    until_noted(machine, "train", "was cancelled")
    daemon.terminate()
    machine.finish(daemon)
    machine.daemon()
    until_noted(machine, "train", "was cancelled")
    assert machine.restored() and job.poll() is None


@pytest.mark.parametrize("victim", [WATCHER, "orchestrator.cli daemon", "mode"])
def test_a_kill_or_a_change_of_mode_puts_the_card_back_and_spares_the_job(machine, victim):
    configure(machine, "tune")
    machine.daemon()
    job = plain_job(machine)
    until(lambda: is_tuned(machine))
    configure(machine, "off") if victim == "mode" else machine.kill(machine.processes(victim))
    until(machine.restored, timeout_s=10)
    if victim == WATCHER:
        until(lambda: is_tuned(machine), what="a new watcher's tuning")
    else:
        until(lambda: not machine.processes(WATCHER))
    assert job.poll() is None


def test_leases_that_follow_each_other_on_a_watched_node_are_counted_once_under_their_own_names(machine):
    configure(machine, "watch")
    machine.daemon()
    until(lambda: by_job(machine))
    commands = {"first": ("exec", "--clock", 1500), "(no job)": ("exec", "--clock", 1500), "third": ("tune",)}
    for name, words in commands.items():
        steps = "standin job 0 1 7000" if name == "first" else "standin job 0 1 4000; standin job 0 1 3000; true"
        machine.cli(*words, "--gpus", 0, "--name", name, "--", "sh", "-c", steps)
    until(lambda: not notes(machine))
    found = machine.json("savings", "--by", "job,name")
    assert sorted(row["name"] for row in found["by_name"]) == ["(no job)", "(no job)", "first", "third"]
    assert sum(row["energy_kwh"] for row in found["by_name"]) == pytest.approx(found["energy_kwh"], rel=0.01)
    rows = {row["name"]: row for row in found["by_job"] if row["job"] != "(no job)"}
    assert len(found["by_job"]) == 4
    for lease in machine.client().call("leases"):
        row = rows[lease["name"]]
        whole_j = lease["energy_j"] * max(1.0, 7 / lease["time_s"])  # `tune` takes the GPU once the job is on it
        assert row["leases"] == 1 and KWH * row["energy_kwh"] == pytest.approx(whole_j, rel=0.25)
        assert row["energy_kwh"] == pytest.approx(row["watched_kwh"], rel=0.01)
    assert "No job of that user or name" in machine.read("savings", "--name", "caf\udce9")


def test_a_lease_leaves_its_owners_other_jobs_their_own_rows(machine):
    configure(machine, "watch")
    machine.daemon()
    jobs = [plain_job(machine, "before", gpu=0)]
    until(lambda: notes(machine))
    lease = machine.start("exec", "--clock", 1800, "--name", "probe", "--", "standin", "job", 0, 1, 600_000)
    until(lambda: "probe" in notes(machine))
    jobs.append(plain_job(machine, "meanwhile", gpu=1))
    until(lambda: len(notes(machine)) == 3)
    for process in (*jobs, lease):
        process.terminate()
    until(lambda: not notes(machine))
    assert {"before", "meanwhile", "probe"} <= by_job(machine).keys()


def test_a_card_that_hangs_costs_no_other_figures(machine):
    configure(machine, "watch")
    daemon = machine.daemon()
    until(lambda: by_job(machine))
    machine.fault("GetSamples", HANG)
    plain_job(machine, gpu=1, seconds=8).wait()
    until(lambda: not notes(machine))
    daemon.send_signal(signal.SIGTERM)
    machine.finish(daemon)
    assert by_job(machine)["train"]["energy_kwh"] > 0


@needs_root
def test_a_second_user_ends_the_tuning_and_each_owner_is_told_of_their_own(machine):
    configure(machine, "tune", OPEN_TO_USERS, except_users=[SECOND])
    machine.daemon()
    mine = plain_job(machine, "mine", **as_user(machine, FIRST, ()))
    until(lambda: is_tuned(machine))
    (lease,) = User(machine, FIRST).call("leases")
    assert (lease["owner"], lease["kind"]) == (str(FIRST), "auto")
    theirs = plain_job(machine, "theirs", **as_user(machine, SECOND))
    until(machine.restored, timeout_s=5)
    until_noted(machine, "mine", "another owner's job")
    until_noted(machine, "theirs", "excepts its user")
    theirs.kill()
    until(lambda: is_tuned(machine), what="the tuning's return")
    assert mine.poll() is None
    notice = until(lambda: list((machine.home / "tuned").glob("*.txt")))[0]
    assert "mine (" in notice.read_text() and (notice.stat().st_uid, notice.stat().st_mode & 0o77) == (FIRST, 0)
    users = {row["user"] for row in machine.json("savings", "--by", "user")["by_user"]}
    assert users == {str(FIRST), str(SECOND), "(no job)"}
