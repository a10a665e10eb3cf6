"""A real one-node Slurm, in a network namespace of its own."""

import json
import os
import pwd
import re
import shlex
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from orchestrator import boot
from tests.conftest import REPOSITORY, needs_root
from tests.support.auto import become_h100s, configure
from tests.support.borrower import borrower
from tests.support.standin import until

pytestmark = [
    needs_root,
    pytest.mark.filterwarnings("ignore:You have no sweep named"),
    pytest.mark.skipif(not all(map(shutil.which, ("slurmctld", "munged", "ip"))), reason="needs Slurm"),
]
NOBODY = 65534
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.sock,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/ctld.pid
SlurmdPidFile={root}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
VSizeFactor=100
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
Prolog={root}/prolog.sh
TaskProlog={root}/task-prolog.sh
Epilog={root}/epilog.sh
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=64000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(machine):
    """Runs a command inside the cluster. Slurm knows of one GPU, and the stand-in has two."""
    root = machine.root / "slurm"
    root.mkdir()
    host = socket.gethostname().split(".")[0]
    (root / "slurm.conf").write_text(CONFIGURATION.format(root=root, host=host, cpus=os.cpu_count()))
    (root / "gres.conf").write_text("Name=gpu File=/dev/full Flags=nvidia_gpu_env\n")
    (root / "key").write_bytes(os.urandom(128))
    ours = [
        f"export {name}='{machine.env[name]}'"
        for name in machine.env
        if name.startswith(("SWEEPCTL_", "STANDIN_", "LD_"))
    ]
    sweepctl = shlex.join(boot.command("orchestrator.cli"))  # this checkout's, whichever one is installed
    for name in ("prolog", "task-prolog", "epilog"):
        shipped = (REPOSITORY / f"deploy/slurm-{name}.sh").read_text()
        shebang, *lines = shipped.replace("/opt/sweepctl/bin/sweepctl", sweepctl).splitlines()
        counted = [f"echo >> {root}/epilogs"] if name == "epilog" else []
        (root / f"{name}.sh").write_text("\n".join([shebang, *ours, *counted, *lines, ""]))
        (root / f"{name}.sh").chmod(0o755)
    machine.env["SLURM_CONF"] = str(root / "slurm.conf")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    script = f"""ip link set lo up; ip addr add 127.0.0.2/8 dev lo
munged -F -f --key-file key --socket {root}/munge.sock --pid-file m.pid --seed-file m.seed &
until test -S munge.sock; do sleep 0.1; done; slurmctld -D & slurmd -D & wait"""
    with (root / "log").open("w") as log:
        cluster = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], cwd=root, env=machine.env, stdout=log, stderr=log
        )

    def inside(*argv, user=None):
        who = [] if user is None else [f"--setuid={user['user']}", f"--setgid={user['group']}"]
        entered = [*inside.entering, *who, *map(str, argv)]
        env, cwd = (machine.env, machine.root) if user is None else (machine.env | user["env"], user["cwd"])
        done = subprocess.run(entered, env=env, cwd=cwd, capture_output=True, text=True)
        return done.stdout + done.stderr

    inside.entering = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net"]
    until((root / "munge.sock").exists)
    until(lambda: "idle" in inside("sinfo"), what="Slurm's start")
    yield inside
    machine.kill(machine.processes())
    cluster.wait()


@pytest.fixture
def user(machine):
    """Slurm wants a user with a name."""
    machine.configure(f'socket_group = "{NOBODY}"\n')
    return borrower(machine, NOBODY)


def submit(slurm, spec, options, user=None):
    answer = slurm(*boot.command("orchestrator.cli", "submit", str(spec), "--slurm", f"--sbatch={options}"), user=user)
    assert answer.startswith("Slurm job "), answer
    return answer.split()[2]


@pytest.mark.parametrize("through_daemon", [False, True])
def test_a_job_cut_off_by_its_time_limit_is_requeued_and_completes_its_sweep(machine, slurm, user, through_daemon):
    count = (user["cwd"] if through_daemon else machine.root) / "count"
    if through_daemon:
        machine.daemon()
    third_blocks = "echo >> count; test $(wc -l < count) != 3 || sleep 600; sleep 0.1"
    spec = machine.spec(["sh", "-c", third_blocks], sweep={"graphics_mhz": [900]}, repeats=3)
    job = submit(slurm, spec, "--time=10", user if through_daemon else None)
    until(lambda: count.exists() and count.read_text() == "\n" * 3)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=1")  # Slurm now warns of the limit at its next look
    until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job), timeout_s=120, what="the requeue")
    assert machine.restored()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), timeout_s=120, what="the second start")
    (sweep,) = machine.json("status")
    assert sweep["state"] == "done" and len(machine.rows("test", "--all")) == 6 and count.read_text() == "\n" * 7
    assert machine.restored() and machine.calls(1) == []


def test_the_epilog_restores_after_a_job_is_killed_outright(machine, slurm):
    submit(slurm, machine.spec(["sleep", "600"], sweep={"graphics_mhz": [900]}), "--time=10")
    machine.wait_until_changed()
    machine.kill(machine.processes(f"{sys.executable} -P"))
    until(lambda: machine.restored() and (machine.root / "slurm/epilogs").exists())


@pytest.mark.parametrize(("policy", "reason"), [("", "interrupted"), ("allow_leases = false", "tied")])
def test_a_sweep_on_the_daemons_rights_does_not_outlive_its_job(machine, slurm, user, policy, reason):
    machine.configure(f'socket_group = "{NOBODY}"\n[policy]\n{policy}')
    machine.daemon()
    job = submit(slurm, machine.spec(["sleep", "600"], sweep={"graphics_mhz": [900]}), "--time=10", user)
    machine.wait_until_changed()
    machine.kill(machine.processes("slurm-job"))
    machine.reach("paused", reason=reason)
    until(machine.restored)
    assert ("outside the job's" in (user["cwd"] / f"slurm-{job}.out").read_text()) == bool(policy)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a CPU to leave out")
def test_a_sweeps_workload_has_its_jobs_cpus_and_limits(machine, slurm, user):
    daemon = psutil.Process(machine.daemon().pid)
    script = "echo $(ulimit -n) $(ulimit -v) > draft; mv draft limits; sleep 600"
    spec = machine.spec(["sh", "-c", script], sweep={"graphics_mhz": [900]})
    # `submit --slurm` asks for a whole node, so this job is made by hand, with one CPU of it.
    command = shlex.join(boot.command("orchestrator.cli", "slurm-job", str(spec)))
    options = ["--gres=gpu:1", "--cpus-per-task=1", "--mem=8000", f"--wrap=exec {command}"]
    slurm("prlimit", "--nofile=777", "sbatch", *options, user=user)
    machine.wait_until_changed()
    (job,), workload = machine.processes("slurm-job"), machine.workloads()[0]
    assert job in workload.parents() and workload.uids().real == NOBODY
    assert len(workload.cpu_affinity()) == 1 < len(daemon.cpu_affinity())
    assert workload.cpu_affinity() == job.cpu_affinity()
    until((user["cwd"] / "limits").exists)
    assert (user["cwd"] / "limits").read_text().split() == ["777", str(8000 << 10)]
    assert machine.status()["owner"] == workload.username()


def with_comment(slurm, user, comment, script="standin show 0"):
    """Run a batch job to the end of its epilog, and return its output."""
    job = slurm("sbatch", "--parsable", "--gres=gpu:1", f"--comment={comment}", f"--wrap={script}", user=user).strip()
    until(lambda: not slurm("squeue", "--noheader"), what="the job's end")
    assert "idle" in slurm("sinfo")
    return (user["cwd"] / f"slurm-{job}.out").read_text()


@pytest.mark.parametrize("with_daemon", [False, True])
def test_the_prolog_gives_a_job_its_setting_and_the_epilog_returns_to_the_hold(machine, slurm, user, with_daemon):
    if with_daemon:
        machine.daemon()
    machine.cli("hold", "--cap", "500", "--gpus", "0")
    held = machine.controls()
    seen = json.loads(with_comment(slurm, user, "nightly sweepctl:clock=1.2GHz,cap=80%"))
    assert (seen["lock_mhz"], seen["limit_mw"]) == (1200, 400_000)
    assert machine.controls() == held and machine.calls(1) == [] and machine.processes("slurm.keeper") == []
    if with_daemon:
        (lease,) = machine.client().call("leases")
        assert (lease["owner"], lease["state"]) == (pwd.getpwuid(NOBODY).pw_name, "done") and lease["energy_j"] > 0


def test_a_job_that_cannot_have_its_setting_is_told_and_runs_and_the_node_is_not_drained(machine, slurm, user):
    for comment, why in (("sweepctl:cap=700", "above the 650 W"), ("sweepctl:clok=$(id)", "'clok=$(id)' is not")):
        output = with_comment(slurm, user, comment, "echo ran")
        assert "WITHOUT the setting" in output and why in output and output.endswith("ran\n")
    assert with_comment(slurm, user, "no wish", "echo ran") == "ran\n" and machine.calls() == []


def test_a_plain_job_is_adopted_unless_its_comment_says_otherwise_and_is_told_its_energy(machine, slurm, user):
    become_h100s(machine)
    configure(machine, "tune", f'socket_group = "{NOBODY}"')
    for name in ("squeue", "scontrol"):  # the daemon is outside the cluster's network
        (machine.root / name).write_text(f'#!/bin/sh\nexec {shlex.join(slurm.entering)} {shutil.which(name)} "$@"\n')
        (machine.root / name).chmod(0o755)
    machine.daemon(env={"PATH": f"{machine.root}:{machine.env['PATH']}"})
    output = with_comment(slurm, user, "nightly sweepctl:off", "standin job 0 1 6000")
    assert re.fullmatch(r"sweepctl: On \S+ this job used .*J in .* not tuned: its comment says sweepctl:off.\n", output)
    assert machine.calls() == []
    until_tuned = (
        "standin job 0 1 100000 & until standin show 0 | grep -q '\"lock_mhz\": [1-9]'; do sleep 0.2; done; kill $!"
    )
    tuned = r"It was tuned on [\d-]{10} [\d:]{8} as l"
    assert re.search(tuned, with_comment(slurm, user, "plain", until_tuned))
    configure(machine, "watch", f'socket_group = "{NOBODY}"')
    assert re.search(tuned, with_comment(slurm, user, "sweepctl:tune", until_tuned))
    with_comment(slurm, user, "sweepctl:clock=900", "standin job 0 1 4000")
    rows = machine.json("savings", "--by", "job", "--user", pwd.getpwuid(NOBODY).pw_name)["by_job"]
    assert sorted(row["place"] for row in rows) == [f"Slurm job {job}" for job in (1, 2, 3, 4)] and machine.restored()
    assert [row["job"] for row in rows if row["note"].startswith("run at 900 MHz")] == ["slurm-4"]


def test_the_epilog_restores_after_all_that_held_a_jobs_setting_is_killed(machine, slurm, user):
    slurm("sbatch", "--gres=gpu:1", "--comment=sweepctl:clock=900", "--wrap=touch began; sleep 600", user=user)
    until((user["cwd"] / "began").exists)
    machine.kill(machine.processes(f"{sys.executable} -P"))
    assert machine.controls()["lock_mhz"] == 900 and "RUNNING" in slurm("squeue", "--format=%T")
    slurm("scancel", f"--user={NOBODY}")
    until(machine.restored)


def test_only_allocated_gpus_are_touched(machine, slurm):
    job = submit(slurm, machine.spec(gpus=[1], sweep={"graphics_mhz": [900]}), "--gres=gpu:1")
    until(lambda: "JobState=FAILED" in slurm("scontrol", "show", "job", job))
    assert (
        "not among the 1 that Slurm allocated" in (machine.root / f"slurm-{job}.out").read_text()
        and machine.calls(1) == []
    )
