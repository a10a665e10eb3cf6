"""What a job made by `submit --slurm` does on its node."""

import signal
import time

from orchestrator.app import borrowing, slurm
from orchestrator.app.allocation import counted_within_job
from orchestrator.app.running import Observer, run_spec
from orchestrator.app.submitting import submit
from orchestrator.daemon.client import Client
from orchestrator.errors import InputError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, State
from orchestrator.spec.model import Spec
from orchestrator.status import Status

OUTSIDE_THE_JOB = (
    "This sweep runs in the node's daemon, outside the job's CPU and memory limits: it uses a sensor of the site's, "
    "or the daemon lends no setters."
)


def _through_daemon(client: Client, spec: Spec, key: str, study_id: str | None) -> tuple[list[Status], int | None]:
    """The sweeps are tied to this process, so the daemon pauses them even if we are killed outright."""
    received: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    statuses = submit(client, spec, key=key, study=study_id, tied=True).statuses
    while active := [status.id for status in statuses if status.state in ACTIVE]:
        time.sleep(0.25)
        try:
            if received:
                for sweep_id in active:
                    client.call("sweeps", sweep_id, "pause", body={})
            statuses = [Status.from_json(client.call("sweeps", status.id)) for status in statuses]
        except (UnavailableError, InputError):  # the daemon is restarting, or the sweep has just ended
            if received:
                break
    return statuses, next(iter(received), None)


def _daemon_to_hand_to(spec: Spec) -> Client | None:
    """None if the sweep can run inside the job: on its own rights, or on those that it borrows."""
    home = Home.find()
    if (lender := borrowing.find_lender(home)) is not None:
        return None if lender.suits(spec) else lender.client
    client = Client.find(home)
    return client if client is not None and not borrowing.has_rights_of(client) else None


def carry_out(spec: Spec, study_id: str | None, observer: Observer) -> tuple[list[Status], bool]:
    """How the job's sweeps stand, and whether the job should requeue itself to go on with them."""
    spec = counted_within_job(spec, probe.survey())
    key = slurm.job_key(spec)
    if client := _daemon_to_hand_to(spec):
        observer.warn(OUTSIDE_THE_JOB)
        statuses, interruption = _through_daemon(client, spec, key, study_id)
    else:
        finished = run_spec(spec, None, observer, key, study_id)
        statuses, interruption = finished.statuses, finished.signal
    # SIGTERM may be scancel's, so only the warning before the time limit requeues.
    return statuses, interruption == signal.SIGUSR1 and any(status.state == State.PAUSED for status in statuses)
