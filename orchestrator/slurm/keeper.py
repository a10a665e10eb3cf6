"""The process that holds and meters a Slurm job's lease, from its prolog to its epilog."""

import contextlib
import os
import queue
import re
import signal
import time
from pathlib import Path

from orchestrator.applying.choosing import Choice
from orchestrator.applying.metered_lease import LOOK_S, MeteredLease
from orchestrator.errors import InputError, SweepctlError
from orchestrator.gpu import allocation, probe
from orchestrator.gpu.standing import with_lent_watts
from orchestrator.leases.records import LeaseKind, Terms, asked_for
from orchestrator.paths import Home
from orchestrator.records import LONGEST_NAME
from orchestrator.slurm import submitting
from orchestrator.slurm.hooks import NOT_APPLIED, JobFiles
from orchestrator.spec import gate
from orchestrator.spec.policy import knob_values, load_config
from orchestrator.spec.settings import in_flags, one_setting

IN_A_STEP = re.compile(r"/step_\w+")
ASK_SLURM_S = 300.0
"""Only a job whose epilog never runs needs this, so the controller is asked seldom."""


def leave_the_jobs_cgroups(listing: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> None:
    """With PrologFlags=RunInJob the prolog runs in a step of the job, and Slurm kills all that it leaves there."""
    for line in listing.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if IN_A_STEP.search(group):
            with contextlib.suppress(OSError):  # the job then loses its setting, and the holder puts the GPU back
                (root / controllers.removeprefix("name=") / "cgroup.procs").write_text(str(os.getpid()))


def _lease_for(files: JobFiles) -> MeteredLease:
    asked, config = submitting.asked_in(os.environ["SLURM_JOB_COMMENT"]), load_config(Home.find().config)
    gpus = allocation.allocated(list(map(with_lent_watts, probe.survey(config.driver_timeout_s))))
    if not gpus:
        raise InputError("It has no GPU on this node. Ask for one with --gres=gpu:1.")
    if "SLURM_SHARDS_ON_NODE" in os.environ or any(gpu.mig for gpu in gpus):
        raise InputError("It has only a part of a card, and a setting would reach the other jobs there.")
    setting = one_setting(asked, gpus, files.tell_job)
    with in_flags():  # root asks, but for a user, whom all of the policy binds even where no daemon runs
        gate.admit(gate.Demand(gpus, knob_values([setting]), through_daemon=True), config)
    name = os.environ.get("SLURM_JOB_NAME", "").encode(errors="replace").decode()[:LONGEST_NAME]
    uuids, uid = [gpu.uuid for gpu in gpus], int(os.environ["SLURM_JOB_UID"])
    terms = Terms(name or f"slurm-{files.job}", LeaseKind.EXEC, uuids, for_uid=uid)
    return MeteredLease(terms, Choice(asked_for(setting)), gpus, files.tell_job)


def _keep(lease: MeteredLease, job: str, stops: "queue.SimpleQueue[int]") -> None:
    asked_s = time.monotonic()
    while True:
        with contextlib.suppress(queue.Empty):
            stops.get(timeout=LOOK_S)
            return
        lease.look()
        if time.monotonic() - asked_s > ASK_SLURM_S:
            asked_s = time.monotonic()
            if submitting.has_ended(job):
                return


def main() -> None:
    """A line on standard output lets the prolog, and so the job, go on."""
    leave_the_jobs_cgroups()
    files = JobFiles()
    stops: queue.SimpleQueue[int] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda number, _: stops.put(number))
    with files.keeping():
        try:
            lease = _lease_for(files)
        except SweepctlError as error:
            files.tell_job(f"{NOT_APPLIED} {error}")
            print("refused", flush=True)
            submitting.note_on(files.job, f"sweepctl: {NOT_APPLIED} {error}")
            return
        try:
            print("set", flush=True)
            _keep(lease, files.job, stops)
        finally:
            lease.finish()
