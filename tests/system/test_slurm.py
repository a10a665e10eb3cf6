"""A real one-node Slurm, in a network namespace of its own."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from orchestrator import boot
from tests.conftest import needs_root
from tests.support.standin import until

pytestmark = [
    needs_root,
    pytest.mark.skipif(not all(map(shutil.which, ("slurmctld", "munged", "ip"))), reason="needs Slurm"),
]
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
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
Epilog={root}/epilog.sh
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(machine):
    """Runs a command inside the cluster. Slurm knows of one GPU, and the stand-in has two."""
    root = machine.root / "slurm"
    root.mkdir()
    (root / "slurm.conf").write_text(CONFIGURATION.format(root=root, host=socket.gethostname().split(".")[0]))
    (root / "gres.conf").write_text("Name=gpu File=/dev/full Flags=nvidia_gpu_env\n")
    (root / "key").write_bytes(os.urandom(128))
    ours = [
        f"export {name}='{machine.env[name]}'"
        for name in machine.env
        if name.startswith(("SWEEPCTL_", "STANDIN_", "LD_"))
    ]
    shebang, *epilog = machine.cli("deploy", "slurm-epilog.sh").stdout.splitlines()
    (root / "epilog.sh").write_text("\n".join([shebang, *ours, f"echo >> {root}/epilogs", *epilog, ""]))
    (root / "epilog.sh").chmod(0o755)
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

    def inside(*argv):
        entered = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net", *map(str, argv)]
        done = subprocess.run(entered, env=machine.env, cwd=machine.root, capture_output=True, text=True)
        return done.stdout + done.stderr

    until((root / "munge.sock").exists)
    until(lambda: "idle" in inside("sinfo"), what="Slurm's start")
    yield inside
    machine.kill(machine.processes())
    cluster.wait()


def submit(slurm, spec, options):
    answer = slurm(*boot.command("orchestrator.cli", "submit", str(spec), "--slurm", f"--sbatch={options}"))
    assert answer.startswith("Slurm job "), answer
    return answer.split()[2]


@pytest.mark.parametrize("through_daemon", [False, True])
def test_a_job_cut_off_by_its_time_limit_is_requeued_and_completes_its_sweep(machine, slurm, through_daemon):
    if through_daemon:
        machine.daemon()
    third_blocks = "echo >> count; test $(wc -l < count) != 3 || sleep 600; sleep 0.1"
    job = submit(slurm, machine.spec(["sh", "-c", third_blocks], sweep={"graphics_mhz": [900]}, repeats=3), "--time=10")
    until(lambda: (machine.root / "count").exists() and (machine.root / "count").read_text() == "\n" * 3)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=1")  # Slurm now warns of the limit at its next look
    until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job), timeout_s=120, what="the requeue")
    assert machine.restored()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), timeout_s=120, what="the second start")
    (sweep,) = machine.json("status")
    assert (
        sweep["state"] == "done"
        and len(machine.rows("test", "--all")) == 6
        and (machine.root / "count").read_text() == "\n" * 7
    )
    assert machine.restored() and machine.calls(1) == []


def test_the_epilog_restores_after_a_job_is_killed_outright(machine, slurm):
    submit(slurm, machine.spec(["sleep", "600"], sweep={"graphics_mhz": [900]}), "--time=10")
    machine.wait_until_changed()
    machine.kill(machine.processes(f"{sys.executable} -P"))
    until(lambda: machine.restored() and (machine.root / "slurm/epilogs").exists())


def test_a_sweep_in_the_daemon_does_not_outlive_its_job(machine, slurm):
    machine.daemon()
    submit(slurm, machine.spec(["sleep", "600"], sweep={"graphics_mhz": [900]}), "--time=10")
    machine.wait_until_changed()
    machine.kill(machine.processes("slurm-job"))
    machine.reach("paused", reason="tied")
    assert machine.restored()


def test_only_allocated_gpus_are_touched(machine, slurm):
    job = submit(slurm, machine.spec(gpus=[1], sweep={"graphics_mhz": [900]}), "--gres=gpu:1")
    until(lambda: "JobState=FAILED" in slurm("scontrol", "show", "job", job))
    assert (
        "not among the 1 that Slurm allocated" in (machine.root / f"slurm-{job}.out").read_text()
        and machine.calls(1) == []
    )
