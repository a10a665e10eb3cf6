"""What others have set stays, only the job's own card is touched, and one user's report stays theirs."""

import json
import shutil
import subprocess
import time

import pytest

from orchestrator.errors import InputError
from orchestrator.leases.records import LeaseKind, LeaseRecord
from orchestrator.leases.store import put_lease
from orchestrator.records import State
from orchestrator.store.database import Database
from tests.conftest import needs_root
from tests.support.borrower import borrower
from tests.support.chaos import HOLDER
from tests.support.node import FIRST, GATED, OPEN_TO_USERS, SECOND, User, as_user, go
from tests.support.standin import HANG, until

SHOW = ("standin", "show", "0")


def leased(machine, *flags):
    job = machine.start("exec", "--gpus", 0, "--summary", "s.json", *flags, "--", *GATED)
    until(lambda: not machine.restored() and machine.processes("until test -e go")[1:], what="the job's start")
    return job


def ended(machine, job):
    go(machine)
    stderr = machine.finish(job).stderr
    return json.loads((machine.root / "s.json").read_text()), stderr


def test_a_limit_that_someone_lowers_during_a_lease_stays_lowered(machine):
    job = leased(machine, "--cap", 500, "--clock", 900)
    machine.set(limit_mw=250_000)
    until(lambda: "SetPowerManagementLimit 250000 0" in machine.calls())
    assert "has set the power limit to 250 W" in ended(machine, job)[1]
    assert machine.controls() == machine.found | {"limit_mw": 250_000}
    assert sum("500000" in call or "650000" in call for call in machine.calls()) == 1


@pytest.mark.parametrize("busy", [0, 1])
def test_someone_elses_lock_is_the_ceiling_and_is_there_afterwards(machine, busy):
    machine.set(busy=busy, lock_mhz=1200)
    assert "locked" in machine.cli("exec", "--gpus", 0, "--clock", 1500, "--", "true", status=2).stderr
    assert json.loads(machine.cli("exec", "--gpus", 0, "--clock", 900, "--", *SHOW).stdout)["lock_mhz"] == 900
    assert machine.controls()["lock_mhz"] == 1200


def test_a_tuning_under_someone_elses_lock_takes_that_for_its_baseline(machine):
    machine.become("h100")
    machine.set(lock_mhz=1200, voltage_pct=100, compute_pct=30)
    machine.cli("tune", "--max-slowdown", "10%", "--", "standin", "job", 0, 1, 8000)
    locks = [call.split() for call in machine.calls() if "Locked" in call]
    assert locks and all(call == "SetGpuLockedClocks" and int(high) <= 1200 for call, _, high in locks)
    assert machine.controls()["lock_mhz"] == 1200


def test_an_empty_card_idles_under_a_jobs_clock(machine):
    machine.set(busy=0)
    seen = json.loads(machine.cli("exec", "--gpus", 0, "--clock", 900, "--", *SHOW).stdout)
    assert (seen["lock_mhz"], seen["clock_mhz"]) == (900, 345)


def test_the_gpu_goes_back_although_both_its_holder_and_its_journal_are_lost(machine):
    job = leased(machine, "--cap", 300)
    (holder,) = machine.processes(HOLDER)
    holder.suspend()
    machine.journals()[0].unlink()
    holder.kill()
    assert ended(machine, job)[0]["restored"] and machine.restored()


def test_with_unlike_cards_a_number_means_cudas_card_or_is_refused(machine):
    machine.set(architecture=7)
    words, first = ("exec", "--cap", 300, "--", "true"), {"CUDA_VISIBLE_DEVICES": "0"}
    assert "The GPUs here differ" in machine.cli(*words, env=first, status=2).stderr
    machine.install_cuda()
    machine.cli(*words, env=first)
    assert machine.calls(1) and not machine.calls(0)


def test_a_lost_gpu_does_not_keep_a_healthy_one_from_being_restored(machine):
    leased(machine, "--clock", 900)
    machine.kill(machine.processes())
    machine.set(gpu=1, lost=1)
    machine.fault("GetSupportedMemoryClocks", HANG)
    machine.cli("restore")
    assert machine.restored()


def test_a_card_that_is_busy_with_an_unlisted_process_is_left_alone(machine):
    machine.set(used_mb=20_000)
    assert "not listed" in machine.cli("exec", "--gpus", 0, "--clock", 900, "--", "true", status=2).stderr
    machine.cli("run", machine.spec(sweep={"graphics_mhz": [900]}), status=2)
    assert machine.calls() == []


@needs_root
def test_another_users_mps_server_is_their_work(machine):
    program = shutil.copy(shutil.which("sleep"), machine.root / "nvidia-cuda-mps-server")
    machine.started.append(server := subprocess.Popen([program, "60"], user=SECOND))
    machine.add_client(server.pid)
    assert "in use by" in machine.cli("exec", "--gpus", 0, "--clock", 900, "--", "true", status=2).stderr


def test_a_cap_that_is_not_enforced_spoils_a_run_and_is_told_to_a_job(machine):
    machine.set(ignores_limit=1)
    machine.cli("run", machine.spec(["sleep", "0.4"], sweep={"power_limit_w": [300]}), status=None)
    assert {row["verdict"] for row in machine.rows("test", "--all") if row["power_limit_w"]} == {"invalid"}
    assert "does not enforce" in machine.cli("exec", "--gpus", 0, "--cap", 300, "--", "sleep", 2.2).stderr


def test_a_power_profile_is_part_of_the_card_as_found(machine):
    machine.set(power_profile=3)
    assert [gpu["power_profiles"] for gpu in machine.json("gpus")] == [[3], []]


def test_a_lease_that_has_ended_meters_no_more(machine):
    summary = ("--summary", "s.json")
    machine.cli("exec", "--gpus", 0, "--cap", 300, "--for", "1s", *summary, "--", "sleep", 4)
    assert json.loads((machine.root / "s.json").read_text())["energy_j"] > 1500
    assert machine.json("savings")["energy_kwh"] * 3.6e6 == pytest.approx(400, abs=200)


def test_a_false_account_harms_nobody_and_counts_for_no_more_than_the_daemon_saw(machine):
    machine.daemon()
    began_s, job = time.monotonic(), leased(machine, "--cap", 300)
    (lease,) = until(lambda: [one for one in machine.client().call("leases") if one["granted_at"]])

    def report(**account):
        machine.client().call("leases", lease["id"], "account", body=account)

    for summary in ({"deep": json.loads("[" * 600 + "]" * 600)}, {"slowdown_pct": 10**400}):
        with pytest.raises(InputError, match=r"nested|beyond"):
            report(summary=summary)
    report(energy_j=1e15, saved_j=1e15, summary={"lent": {"energy_j": {lease["gpu_uuid"]: 1e15}}}, final=True)
    ended(machine, job)
    totals = machine.json("savings")
    assert totals["saved_kwh"] == 0 and totals["energy_kwh"] * 3.6e6 < 600 * (time.monotonic() - began_s)


@needs_root
def test_with_the_daemon_down_a_user_is_not_told_that_there_are_no_results(machine):
    machine.configure(OPEN_TO_USERS)
    daemon = machine.daemon()
    machine.reach("done", machine.submit(machine.spec()))
    daemon.terminate()
    daemon.wait()
    for words in (["best", "test"], ["status"], ["savings"]):
        done = machine.cli(*words, status=None, **as_user(machine, FIRST))
        assert "No daemon is running, so the results in" in " ".join((done.stdout + done.stderr).split())


def test_a_long_list_of_leases_comes_whole_and_in_order(machine):
    machine.daemon()
    machine.client().call("leases")
    database = Database(f"sqlite:///{machine.home}/sweepctl.db")
    for number in range(500):
        put_lease(database, LeaseRecord(f"l{number:04}", "x", LeaseKind.EXEC, State.DONE, "a", "h", "G", number // 7))
    database.close()
    newest_first = [f"l{number:04}" for number in reversed(range(500))]
    assert [lease["id"] for lease in machine.client().call("leases")] == newest_first
    assert [lease["id"] for lease in machine.client().call("leases", limit=300)] == newest_first[:300]


@needs_root
def test_roots_tuning_of_a_users_process_is_that_users(machine):
    machine.daemon()
    machine.started.append(job := subprocess.Popen(["sleep", "60"], user=FIRST))
    machine.add_client(job.pid)
    machine.cli("tune", "--pid", job.pid, "--for", "3s")
    assert [one["user"] for one in machine.json("savings")["by_user"]] == [str(FIRST)]


@needs_root
def test_another_users_arguments_are_hidden_and_their_answer_is_taken_only_by_id(machine):
    first, second = borrower(machine, FIRST), borrower(machine, SECOND)
    machine.configure(OPEN_TO_USERS)
    machine.daemon()
    command = ["sh", "-c", "sleep 0.15", "--api-key", "swordfish", "HF_TOKEN=opensesame", "--lr=0.125"]
    machine.cli("submit", machine.spec(command, sweep={"power_limit_w": [400]}), **first)
    sweep_id = machine.reach("done")["id"]
    assert User(machine, FIRST).call("sweeps", sweep_id, "record")["spec"]["workload"]["command"] == command
    other = User(machine, SECOND)
    for record in (other.call("sweeps", sweep_id, "record"), *other.call("records", body={"sweeps": [sweep_id]})):
        assert record["spec"]["workload"]["command"] == ["sh", "(hidden)"] and "swordfish" not in json.dumps(record)
    machine.read("report", sweep_id, "-o", machine.root / "report.html")
    page = (machine.root / "report.html").read_text()
    assert "--lr=0.125" in page and "swordfish" not in page and "opensesame" not in page
    assert sweep_id in machine.cli("exec", "--best", "test", "--gpus", 0, "--", "true", status=2, **second).stderr
    machine.cli("exec", "--best", sweep_id, "--gpus", 0, "--", "true", **second)


def test_a_lease_that_began_with_no_daemon_is_regained_from_one(machine):
    job = leased(machine, "--cap", 300)
    machine.daemon()
    machine.kill(machine.processes(HOLDER))
    until(machine.restored)
    until(lambda: not machine.restored())
    assert ended(machine, job)[0]["restored"] and machine.restored()


def test_a_lock_that_someone_sets_after_a_crash_outlasts_the_restore(machine):
    machine.set(busy=0)
    leased(machine, "--clock", 1395)
    machine.kill(machine.processes())
    machine.set(lock_mhz=900, lock_floor_mhz=0)
    machine.cli("restore")
    assert machine.controls()["lock_mhz"] == 900 and not machine.journals()


def test_the_loss_of_a_card_that_a_command_does_not_use_costs_it_nothing(machine):
    for gpu in (0, 1):
        machine.set(gpu, busy=0)
    for script in ("standin set 0 lost 1; standin work 1 0.5", "standin work 1 0.5"):
        assert machine.json("measure", "--", "sh", "-c", script)["energy_j"] > 250


def test_runs_after_someone_has_locked_the_clock_are_not_pooled_with_those_before(machine):
    job = "echo >>runs; test $(wc -l <runs) = 2 && standin set 0 lock_mhz 900; sleep 0.15"
    machine.cli("run", machine.spec(["sh", "-c", job], repeats=4), status=None)
    verdicts = [row["verdict"] for row in machine.rows("test", "--all")]
    assert verdicts[0] != "invalid" and set(verdicts[1:]) == {"invalid"}


def test_time_without_the_lease_is_not_counted_as_time_under_it(machine):
    machine.cli("exec", "--gpus", 0, "--cap", 300, "--for", "1.1s", "--summary", "s.json", "--", "sleep", 3)
    [lease] = machine.json("status", "--leases")
    assert lease["energy_j"] / lease["time_s"] < 350
