"""The daemon and its installation, the live page, and the body of a Slurm job."""

import os
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import output
from orchestrator.cli.board import tell_study
from orchestrator.cli.output import Json, Simulate
from orchestrator.errors import InputError
from orchestrator.paths import Home
from orchestrator.records import State
from orchestrator.status import quarantine_text
from orchestrator.transport import Client
from orchestrator.users import caller_name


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

    from orchestrator.daemon import main
    from orchestrator.spec.policy import Site
    from orchestrator.sweep import admission

    home = Home.find()
    site = Site(config.absolute() if config else home.config, required=bool(config))
    main.start_logging()
    status = asyncio.run(main.serve(home, site, admission.canonical(simulate)))
    sys.stderr.flush()
    os._exit(status)  # a thread stuck in the database or the driver must not hold the exit up


def ping(as_json: Json = False) -> None:
    """Exit 0 if the daemon answers.

    \b
    sweepctl ping && sweepctl submit sweep.toml
    """
    health = Client.require(Home.find()).ping(timeout_s=5)
    simulated = f" [simulated: {health.simulate}]" if health.simulate else ""
    lines = [f"sweepctl {health.version} answers{simulated}", *health.problems]
    lines += [quarantine_text(uuid, why) for uuid, why in health.quarantine.items()]
    output.tell(as_json, vars(health), "\n".join([*lines, *filter(None, [health.database_problem])]))


def deploy(
    name: Annotated[str | None, typer.Argument(help="The file to print; without it, they are listed.")] = None,
    install: Annotated[bool, typer.Option("--install", help="Install and start the service. Safe to repeat.")] = False,
) -> None:
    """Install the service, or print one of its files.

    \b
    sudo sweepctl deploy --install
    sweepctl deploy slurm-epilog.sh
    """
    from orchestrator.doctor import installing

    if install and name is not None:
        raise InputError("--install installs all that the service needs. Leave out the file's name.")
    if install:
        from orchestrator.cli.machine import doctor

        installing.install(output.say, output.warn)
        output.say()
        doctor()
    elif name is None:
        output.say("\n".join(installing.file_names()))
    else:
        print(installing.file_text(output.one_of("deploy", name, installing.file_names())), end="")


def slurm_job(path: Path, study: str | None = None) -> None:
    """What a job made by `submit --slurm` runs."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    from orchestrator.cli import terminal
    from orchestrator.slurm import submitting
    from orchestrator.spec.building import build_spec

    with terminal.watching() as observer:
        statuses, unfinished = submitting.carry_out(build_spec(path), study, observer)
    tell_study(statuses, as_json=False)
    if unfinished:
        sys.stdout.flush()
        submitting.requeue()
    raise typer.Exit(0 if all(status.state == State.DONE for status in statuses) else 1)


def ui(
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="By default 8642 if it is free. 0 takes any.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Watch GPUs, queue, results and savings in a browser. It only reads.

    \b
    sweepctl ui
    sweepctl ui --port 9000
    """
    import asyncio

    from orchestrator.ui import server

    listener = server.listen(port)
    chosen = listener.getsockname()[1]

    def announce(url: str) -> None:
        tunnel = f"ssh -N -L {chosen}:{server.LOOPBACK}:{chosen} {caller_name()}@{socket.gethostname()}"
        if as_json:
            output.emit({"url": url, "port": chosen, "tunnel": tunnel})
        else:
            output.say(f"{url}\nFrom another computer, first run there: {tunnel}", fold=False)
            output.say("Whoever has the address can read what you can. Ctrl-C ends it.")
        sys.stdout.flush()

    asyncio.new_event_loop().run_until_complete(server.serve(listener, announce))
    sys.stderr.flush()
    os._exit(0)  # a thread that waits for the daemon or the database must not hold the exit up
