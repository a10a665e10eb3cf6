"""`exec` and `orchestrator.hold` on the stand-in: the job cannot tell, and the GPU comes back."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from orchestrator.applying.executing import WATCHER
from orchestrator.errors import InputError
from orchestrator.leases.borrower import RETRY_S
from tests.support.lease_kills import LeaseKills
from tests.support.node import WE_MAY_HOLD
from tests.support.standin import CRASH, HANG, until

NOBODY_WE_KNOW = 4_000_000
SHOW = ("standin", "show", "0")
WAITING = ("sh", "-c", "touch started; until test -e go; do sleep 0.05; done; exit 7")


@pytest.fixture(params=["local", "daemon"])
def lender(request, machine):
    if request.param == "daemon":
        machine.daemon()
    return machine


def start_job(machine, *flags, command=WAITING, **options):
    process = machine.start("exec", "--gpus", 0, "--summary", "summary.json", *flags, "--", *command, **options)
    until(lambda: (machine.root / "started").exists() or process.poll() is not None, what="the job's start")
    assert process.poll() is None, process.communicate()
    return process


def end_job(machine, process):
    (machine.root / "go").touch()
    stderr = machine.finish(process, status=7).stderr
    return json.loads((machine.root / "summary.json").read_text()), stderr


def test_the_job_runs_under_the_setting_and_is_accounted(lender):
    done = lender.cli("exec", "--gpus", 0, "--clock", "0.905GHz", "--cap", "50%", "--summary", "s.json", "--", *SHOW)
    seen, summary = json.loads(done.stdout), json.loads((lender.root / "s.json").read_text())
    assert (seen["lock_mhz"], seen["limit_mw"]) == (900, 325_000)
    assert summary["setting"] == {"graphics_mhz": 900, "memory_mhz": None, "power_limit_w": 325}
    assert summary["exit_status"] == 0 and summary["restored"] and summary["saved_j"] is None
    assert "at 900 MHz, 325 W" in done.stderr
    assert lender.restored() and not lender.journals() and not lender.calls(gpu=1)
    totals = lender.json("savings")
    assert (totals["leases"], totals["estimated"], totals["by_name"][0]["name"]) == (1, 0, "standin")
    # The holder's own readings bound the account, and so short a lease may see no step of the counter.
    assert round(3.6e6 * totals["energy_kwh"], 3) <= round(summary["energy_j"], 3)


def test_with_no_setting_it_only_meters_and_needs_no_rights(machine):
    read_only = {"SWEEPCTL_READ_ONLY": "1"}
    machine.cli("exec", "--gpus", 0, "--summary", "s.json", "--", "sleep", 2, env=read_only)
    summary = json.loads((machine.root / "s.json").read_text())
    idle_w = machine.json("measure", "--gpu", 0, "--", "sleep", 0.5)["power_w"]
    assert summary["energy_j"] == pytest.approx(idle_w * summary["time_s"], rel=0.15)
    assert summary["lease"] is None and not machine.calls()


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        (["--clock", "900"], {"SWEEPCTL_READ_ONLY": "1"}, "SWEEPCTL_READ_ONLY"),
        (["--clock", "9000"], {}, "outside"),
        (["--clock", "900,1200"], {}, "give one value"),
        (["--cap", "lots"], {}, "a power"),
        (["--best", "nothing"], {}, "no sweep"),
        (["--cap", "300", "--summary", "missing/s.json"], {}, "cannot be written"),
    ],
)
def test_a_refusal_exits_2_before_the_job_starts(lender, words, env, cause):
    assert cause in lender.cli("exec", *words, "--", "touch", "ran", status=2, env=env).stderr
    assert not (lender.root / "ran").exists() and not lender.calls()


def test_streams_descriptors_and_status_are_the_jobs(machine):
    reading, writing = os.pipe()
    script = f"cat; echo own >&2; echo extra >/dev/fd/{writing}; echo $CUDA_VISIBLE_DEVICES; exit 42"
    words = ("exec", "--gpus", 1, "--cap", 300, "--", "sh", "-c", script)
    process = machine.start(*words, stdin=subprocess.PIPE, pass_fds=[writing])
    stdout, stderr = process.communicate("fed\n")
    os.close(writing)
    with open(reading) as extra:
        assert (process.returncode, stdout, extra.read()) == (42, "fed\n1\n", "extra\n")
    assert stderr.startswith("own\nsweepctl: ")


COUNTING = """
import os, signal, time
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append(1))
open("started", "w").close()
while not heard:
    time.sleep(0.01)
time.sleep(1)
print(len(heard), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once_and_its_death_is_mirrored(machine, send):
    process = start_job(machine, "--clock", 900, command=(sys.executable, "-c", COUNTING), process_group=0)
    send(process.pid, signal.SIGINT)
    assert machine.finish(process, status=-signal.SIGTERM).stdout == "1\n"
    assert json.loads((machine.root / "summary.json").read_text())["exit_status"] == 128 + signal.SIGTERM
    assert machine.restored()


def test_a_stop_is_mirrored_and_the_lease_outlasts_it(machine):
    process = start_job(machine, "--clock", 900, process_group=0)
    process.send_signal(signal.SIGTSTP)
    assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
    process.send_signal(signal.SIGCONT)
    assert end_job(machine, process)[0]["ended_early"] is None


@pytest.mark.parametrize("victims", [["holder"], ["cli daemon"], ["cli daemon", "holder"], [WATCHER]])
def test_the_job_outlives_any_of_our_processes(machine, victims):
    machine.daemon()
    process = start_job(machine, "--clock", 900, "--cap", 300)
    machine.kill([one for victim in victims for one in machine.processes(victim)])
    until(lambda: machine.restored() and not machine.journals())
    summary, stderr = end_job(machine, process)
    assert "he job runs on" in stderr and summary["ended_early"] and summary["restored"]
    assert (summary["energy_j"] is None) == (victims == [WATCHER])
    assert machine.restored()


def test_a_lease_is_regained_after_a_restart_and_keeps_one_record(machine):
    daemon = machine.daemon()
    process = start_job(machine, "--clock", 900)
    daemon.terminate()
    daemon.wait()
    assert machine.restored()
    machine.daemon()
    until(lambda: machine.controls()["lock_mhz"] == 900, what="the setting's return")
    time.sleep(1)
    summary, _ = end_job(machine, process)
    [lease] = machine.client().call("leases")
    assert (machine.root / "daemon.log").read_text().count(" holds GPU") == 2
    assert (lease["id"], lease["state"], lease["time_s"]) == (summary["lease"], "done", summary["held_s"])
    assert 0 < lease["energy_j"] < summary["energy_j"]
    assert summary["held_s"] < summary["time_s"] - 1 and "stopping" in summary["ended_early"]
    assert machine.restored()


def test_a_lease_that_is_cancelled_while_it_is_lost_is_not_regained(machine):
    machine.daemon()
    process = start_job(machine, "--clock", 900, "--name", "train")
    machine.set(foreign_pid=NOBODY_WE_KNOW)
    until(machine.restored)
    until(lambda: not machine.client().call("leases", active=1))
    machine.cli("cancel", "train")
    machine.set(foreign_pid=0)
    calls = len(machine.calls())
    time.sleep(2 * RETRY_S[0])
    end_job(machine, process)
    assert len(machine.calls()) == calls and machine.client().call("leases")[0]["state"] == "cancelled"


def test_a_job_that_waits_for_its_gpu_outlasts_a_restart(machine):
    daemon = machine.daemon()
    machine.set(foreign_pid=NOBODY_WE_KNOW)
    waiting = machine.start("exec", "--gpus", 0, "--cap", 300, "--wait", "--", *SHOW)
    until(lambda: [lease for lease in machine.client().call("leases", active=1) if lease["reason"]])
    daemon.terminate()
    daemon.wait()
    machine.set(foreign_pid=0)
    machine.daemon()
    assert json.loads(machine.finish(waiting).stdout)["limit_mw"] == 300_000


def test_exec_loads_neither_numpy_nor_the_controller(machine):
    machine.daemon()
    done = machine.cli("exec", "--cap", 300, "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    process = start_job(machine, "--cap", 300)
    [watcher] = machine.processes(WATCHER)
    assert not any("numpy" in mapped.path or "pydantic" in mapped.path for mapped in watcher.memory_maps())
    assert "applying.executing" in done.stderr and "numpy" not in done.stderr and "tuning" not in done.stderr
    end_job(machine, process)


def test_a_killed_borrower_loses_the_lease_and_not_the_job(lender):
    process = start_job(lender, "--clock", 900)
    process.kill()
    until(lambda: lender.restored() and not lender.journals())
    assert lender.processes("until test -e go")
    until(lambda: lender.json("savings")["unmetered"] == 1)


@pytest.mark.parametrize("action", [HANG, CRASH])
def test_a_failing_driver_costs_the_lease_and_not_the_job(machine, action):
    machine.configure('driver_timeout = "2s"')
    process = start_job(machine, "--clock", 900)
    machine.fault("GetComputeRunningProcesses_v3", action, times=1)
    until(lambda: machine.restored() and not machine.journals())
    assert end_job(machine, process)[0]["ended_early"]


def test_a_setting_that_reverts_is_set_again(machine):
    process = start_job(machine, "--clock", 900, "--cap", 300)
    machine.set(limit_mw=700_000, lock_mhz=0)
    until(lambda: (machine.controls()["limit_mw"], machine.controls()["lock_mhz"]) == (300_000, 900))
    end_job(machine, process)
    assert machine.restored()


def test_it_ends_at_its_deadline_or_when_policy_tightens(lender):
    lender.configure("[policy]\nmin_graphics_mhz = 600")
    process = start_job(lender, "--clock", 900)
    lender.configure("[policy]\nmin_graphics_mhz = 1200")
    until(lender.restored)
    assert "policy has changed" in end_job(lender, process)[0]["ended_early"]
    lender.configure('[policy]\nmax_lease_time = "1s"')
    stdout = lender.cli("exec", "--gpus", 0, "--cap", 300, "--", "sh", "-c", "sleep 2.5; standin show 0").stdout
    assert json.loads(stdout)["limit_mw"] == lender.found["limit_mw"]


def test_leases_and_sweeps_share_one_queue(machine):
    machine.daemon()
    first = start_job(machine, "--clock", 900, "--name", "first")
    assert "lease first" in machine.cli("exec", "--gpus", 0, "--cap", 300, "--", "true", status=2).stderr
    sweep = machine.submit(machine.spec(sweep={"graphics_mhz": [1200]}))
    status = ("sh", "-c", f"sweepctl status {sweep} --json")
    second = machine.start("exec", "--gpus", 0, "--cap", 300, "--wait", "--", *status)
    until(lambda: len(machine.client().call("leases", active=1)) == 2)
    assert machine.status()["state"] == "queued" and machine.controls()["lock_mhz"] == 900
    end_job(machine, first)
    done = machine.finish(second)
    assert json.loads(done.stdout)["state"] == "done" and "waiting" in done.stderr and machine.restored()


def test_a_lease_is_shown_and_can_be_cancelled_from_outside(machine):
    machine.daemon()
    process = start_job(machine, "--clock", 900, "--name", "train")
    [lease] = machine.json("status", "--leases")
    for words in (["status"], ["status", "train"], ["watch"], ["watch", lease["id"]]):
        shown = machine.cli(*words, env={"COLUMNS": "200"}).stdout
        assert all(part in shown for part in (lease["id"], "train", "running", "900 MHz")), shown
    someone_else = "nobody" if os.geteuid() == 0 else "root"
    assert machine.json("status", "--leases", "--user", someone_else) == machine.json("status") == []
    machine.cli("cancel", "train", status=None)
    until(machine.restored)
    assert (
        end_job(machine, process)[0]["ended_early"] == machine.json("status", "train")["reason"] == "It was cancelled."
    )


def test_a_name_means_the_lease_in_force_once_its_sweep_is_done(machine):
    machine.daemon()
    machine.reach("done", machine.submit(machine.spec(name="train")))
    process = start_job(machine, "--clock", 900, "--name", "train")
    machine.cli("exec", "--gpu", 1, "--clock", 900, "--name", "train", "--", "true")
    [lease] = machine.client().call("leases", active=1)
    assert lease["id"] in machine.cli("status", "train").stdout
    assert "is a lease" in machine.cli("logs", lease["id"], status=2).stderr
    assert machine.json("cancel", "train", status=None)["id"] == lease["id"]
    until(machine.restored)
    end_job(machine, process)
    assert machine.client().call("leases", lease["id"])["state"] == "cancelled"


def test_the_api_names_the_keys_of_a_setting(machine):
    machine.configure(WE_MAY_HOLD)
    machine.daemon()
    with pytest.raises(InputError, match="Allowed: graphics_mhz, memory_mhz, power_limit_w"):
        machine.client().call("holds", body={"holds": [{"gpu": 0, "setting": {"cap": 300}}]})


def test_a_script_with_no_interpreter_line_runs_and_closed_streams_stay_closed(machine):
    script = machine.root / "job"
    script.write_text("test -e /proc/$$/fd/1 || test -e /proc/$$/fd/2 || exit $1")
    script.chmod(0o755)
    words = ("exec", "--gpus", "all", "--clock", 900, "--", script, 7)
    machine.cli(*words, status=7, preexec_fn=lambda: os.closerange(1, 3))
    assert machine.restored() and machine.calls(gpu=0) and machine.calls(gpu=1)


def test_best_applies_a_sweeps_answer_and_estimates_the_saving(machine):
    machine.become("h100")
    machine.set(compute_pct=20, ridge_pct=0)
    work = ("standin", "job", "0", "10", "50")
    goal = {"max_slowdown": "100%"}
    machine.cli("run", machine.spec(work, sweep={"graphics_mhz": [1200]}, repeats=3, goal=goal))
    answer = machine.json("best", "test")
    machine.cli("exec", "--gpus", 0, "--best", "test", "--summary", "s.json", "--", *work[:-2], 30, 50)
    summary = json.loads((machine.root / "s.json").read_text())
    share = answer["energy_saving_pct"] / 100
    assert summary["setting"]["graphics_mhz"] == 1200
    credited_j = summary["saved_j"] * (1 - share) / share  # any idle time beyond the sweep's earns nothing
    assert summary["energy_j"] / 2 < credited_j <= summary["energy_j"] + 1e-6
    idle = machine.cli("exec", "--gpus", 0, "--best", "test", "--", "sleep", 1)
    assert "no saving is claimed" in idle.stderr
    assert "runs unchanged" in machine.cli("exec", "--best", "test", "--max-slowdown", "1%", "--", "true").stderr
    totals = machine.json("savings", "--price", 2, "--co2", 500)
    assert (totals["leases"], totals["estimated"]) == (2, 1)
    assert totals["saved_cost"] == pytest.approx(2 * summary["saved_j"] / 3.6e6)
    machine.configure(WE_MAY_HOLD)
    machine.cli("hold", "--gpus", "all", "--clock", 1200)
    assert "another hold" in machine.cli("exec", "--gpus", 0, "--best", "test", "--", *work).stderr
    machine.cli("release", "--gpus", "all")
    machine.become("a100", gpu=1)
    assert "does not carry over" in machine.cli("exec", "--gpus", 1, "--best", "test", "--", "true", status=2).stderr
    machine.cli("run", "--simulate", "h100", "--builtin", "gemm", "--caps", "400", "--name", "model")
    assert "simulated" in machine.cli("exec", "--gpus", 0, "--best", "model", "--", "true", status=2).stderr


def test_hold_in_python_restores_after_an_exception(lender):
    code = """
import json, subprocess, time, orchestrator
try:
    with orchestrator.hold(clock=900, cap="300W", gpus=0) as held:
        seen = json.loads(subprocess.check_output(["standin", "show", "0"]))
        time.sleep(0.5)
        raise KeyError
except KeyError:
    print(json.dumps([seen["lock_mhz"], seen["limit_mw"], held.energy_j > 0, held.restored]))
"""
    assert lender.python(code) == [900, 300_000, True, True]
    assert lender.restored() and not lender.journals()


def test_the_account_waits_for_a_database_that_is_away(machine):
    machine.configure(f'database_url = "postgresql://nobody@/none?host={machine.root}"')
    daemon = machine.daemon()
    machine.cli("exec", "--gpus", 0, "--clock", 900, "--", "sleep", 0.3)
    daemon.terminate()
    daemon.wait()
    machine.configure("")
    machine.daemon()
    until(lambda: not list((machine.home / "leases").iterdir()))
    [lease] = machine.client().call("leases", since=time.time() - 600)
    assert lease["final"] and lease["energy_j"] > 0 and lease["state"] == "done"


@pytest.mark.parametrize(("with_daemon", "kills"), [(True, 7), (False, 3)])
def test_no_kill_of_ours_leaves_the_gpu_changed_or_touches_the_job(machine, with_daemon, kills):
    count = LeaseKills(machine, with_daemon).run(kills)
    assert (count.left_changed, count.jobs_ended, count.jobs_restarted) == (0, 0, 0) and count.under_a_setting
