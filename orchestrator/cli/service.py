"""The daemon and its installation, and the body of a Slurm job."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.launch import context
from orchestrator.cli.output import Json, Simulate
from orchestrator.cli.watching import progress_line
from orchestrator.daemon.client import Client
from orchestrator.errors import InputError, UnavailableError
from orchestrator.paths import Home, shipped
from orchestrator.scheduler.spool import ACTIVE

if TYPE_CHECKING:
    from orchestrator.spec.model import Spec


def daemon(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The configuration, if not the home's.")] = None,
    simulate: Simulate = None,
) -> None:
    """Run the service in the foreground.

    \b
    sweepctl daemon --config site.toml
    sweepctl daemon --simulate h100
    """
    import asyncio

    from orchestrator.daemon import service
    from orchestrator.scheduler import admission
    from orchestrator.spec.policy import load_config

    home = Home.find()
    settings, simulate = load_config(config or home.config, required=bool(config)), admission.canonical(simulate)
    service.start_logging()
    status = asyncio.run(service.serve(home, settings, simulate))
    sys.stderr.flush()
    os._exit(status)  # a thread stuck in the database or the driver must not hold the exit up


def ping(as_json: Json = False) -> None:
    """Exit 0 if the daemon answers.

    \b
    sweepctl ping && sweepctl submit sweep.toml
    """
    answer = Client.require(Home.find()).call("ping", timeout_s=5)
    lines = [f"sweepctl {answer['version']} answers" + f" [simulated: {answer['simulate']}]" * bool(answer["simulate"])]
    lines += [f"{uuid} is quarantined: {why}" for uuid, why in answer["quarantine"].items()]
    output.tell(as_json, answer, "\n".join([*lines, *filter(None, [answer["database_problem"]])]))


def deploy(
    name: Annotated[str | None, typer.Argument(help="The file to print; without it, they are listed.")] = None,
) -> None:
    """Print the systemd unit, or another file for installing.

    \b
    sweepctl deploy sweepctl.service | sudo tee /etc/systemd/system/sweepctl.service
    """
    files = {path.name: path for path in sorted(shipped("deploy").iterdir()) if path.is_file()}
    if name is None:
        return output.say("\n".join(files))
    ours = Path(sys.executable).with_name("sweepctl")
    text = files[output.one_of("deploy", name, list(files))].read_text()
    return print(text.replace("/opt/sweepctl/bin/sweepctl", str(ours)) if ours.exists() else text, end="")


def _through_daemon(client: Client, spec: "Spec", key: str) -> tuple[list[str], int | None]:
    """The sweeps are tied to this process, so the daemon pauses them even if we are killed outright."""
    received: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    statuses = client.call("sweeps", body=context(spec=spec.to_json(), key=key, tied=True))["sweeps"]
    while active := [status["id"] for status in statuses if status["state"] in ACTIVE]:
        time.sleep(0.25)
        try:
            for sweep_id in active if received else ():
                client.call("sweeps", sweep_id, "pause", body={})
            statuses = [client.call("sweeps", status["id"]) for status in statuses]
        except (UnavailableError, InputError):  # the daemon is restarting, or the sweep has just ended
            if received:
                break
    output.say("\n".join(map(progress_line, statuses)))
    return [status["state"] for status in statuses], next(iter(received), None)


def slurm_job(path: Path) -> None:
    """What a job made by `submit --slurm` runs."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    from orchestrator.app import slurm
    from orchestrator.cli import terminal
    from orchestrator.gpu import probe
    from orchestrator.spec.load import read_document, validate
    from orchestrator.spec.model import Spec

    spec = slurm.on_allocated_gpus(validate(Spec, read_document(path)), probe.survey())
    key = slurm.job_key(spec)
    if client := Client.find(Home.find()):
        states, interruption = _through_daemon(client, spec, key)
    else:
        foreground, tickets = terminal.start(spec, None, key)
        output.say("\n".join(progress_line(ticket.record().status()) for ticket in tickets))
        states, interruption = [ticket.state for ticket in tickets], foreground.signal
    # SIGTERM may be scancel's, so only the warning before the time limit requeues.
    if interruption == signal.SIGUSR1 and "paused" in states:
        sys.stdout.flush()
        slurm.requeue()
    raise typer.Exit(int(set(states) != {"done"}))
