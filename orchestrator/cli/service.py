"""The daemon and its installation, and the body of a Slurm job."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.output import Json, Simulate
from orchestrator.cli.progress import tell_study
from orchestrator.daemon.client import Client
from orchestrator.paths import Home, shipped
from orchestrator.records import State
from orchestrator.status import quarantine_text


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
    from orchestrator.scheduler.site import Site

    home = Home.find()
    site = Site(config.absolute() if config else home.config, required=bool(config))
    service.start_logging()
    status = asyncio.run(service.serve(home, site, admission.canonical(simulate)))
    sys.stderr.flush()
    os._exit(status)  # a thread stuck in the database or the driver must not hold the exit up


def ping(as_json: Json = False) -> None:
    """Exit 0 if the daemon answers.

    \b
    sweepctl ping && sweepctl submit sweep.toml
    """
    answer = Client.require(Home.find()).call("ping", timeout_s=5)
    simulated = f" [simulated: {answer['simulate']}]" if answer["simulate"] else ""
    lines = [f"sweepctl {answer['version']} answers{simulated}", *answer.get("problems", ())]
    lines += [quarantine_text(uuid, why) for uuid, why in answer["quarantine"].items()]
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


def slurm_job(path: Path, study: str | None = None) -> None:
    """What a job made by `submit --slurm` runs."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    from orchestrator.app import slurm, slurm_job
    from orchestrator.app.specs import build_spec
    from orchestrator.cli import terminal

    with terminal.watching() as observer:
        statuses, unfinished = slurm_job.carry_out(build_spec(path), study, observer)
    tell_study(statuses, as_json=False)
    if unfinished:
        sys.stdout.flush()
        slurm.requeue()
    raise typer.Exit(0 if all(status.state == State.DONE for status in statuses) else 1)
