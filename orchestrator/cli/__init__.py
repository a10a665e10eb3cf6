"""The command line. Commands import what they need when they run, so that `status` stays quick."""

import json
import os
import sys
import warnings
from typing import Annotated

import typer

from orchestrator import __version__, boot
from orchestrator.cli import (
    control,
    database,
    holding,
    housekeeping,
    ingest,
    launch,
    leasing,
    machine,
    measuring,
    output,
    plotting,
    reading,
    service,
    study,
    tuning,
    watching,
)
from orchestrator.errors import SweepctlError, SweepctlWarning

COMMANDS = (
    *(launch.init, launch.plan, launch.run, launch.submit, control.pause, control.resume, control.cancel),
    *(watching.status, watching.watch, watching.wait, watching.logs),
    *(reading.best, reading.show, reading.report, plotting.plot, reading.compare, reading.export, ingest.extract),
    *leasing.COMMANDS,
    *tuning.COMMANDS,
    *holding.COMMANDS,
    *study.COMMANDS,
    *housekeeping.COMMANDS,
    *(measuring.measure, measuring.profile, ingest.analyze, ingest.import_),
    *(machine.gpus, machine.doctor, machine.workloads, machine.restore, service.daemon, service.ping, service.deploy),
)
WRAPPERS = ("measure", "exec", "tune")
"""Everything after the first argument of one of these belongs to the command that it runs."""


def _version(wanted: bool) -> None:
    if wanted:
        print(f"sweepctl {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the GPU clock and power limit at which your job uses least energy.

    \b
    sweepctl measure -- python train.py
    sweepctl run --clocks 900:max:105 -- python train.py
    sweepctl run --simulate h100 --caps 300:700:100 --builtin gemm
    """


def build_app() -> typer.Typer:
    options = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(
        no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, context_settings=options
    )
    app.callback()(_root)
    for command in COMMANDS:
        name = command.__name__.rstrip("_")
        app.command(name, context_settings={"allow_interspersed_args": name not in WRAPPERS})(command)
    app.command("slurm-job", hidden=True)(service.slurm_job)
    app.add_typer(database.app, name="db")
    return app


def _dispatch(words: list[str]) -> None:
    """Scripts poll `status`, and Typer's parsing would be over a third of its time, so its plain forms go direct."""
    names = [word for word in words[1:] if word not in ("--json", "--all")]
    if words[:1] == ["status"] and len(names) < 2 and not "".join(names).startswith("-"):
        watching.status(next(iter(names), None), everything="--all" in words, as_json="--json" in words)
    else:
        build_app()(prog_name="sweepctl")


def _fail(message: str, status: int) -> None:
    output.warn(message, "error")
    ours = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in ours and not output.emitted:
        print(json.dumps({"error": message}))
    sys.exit(status)


def main() -> None:
    boot.collect_less()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    warnings.simplefilter("default", SweepctlWarning)
    warnings.showwarning = lambda message, *_, **__: output.warn(str(message))
    try:
        try:
            _dispatch(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except SweepctlError as error:
        _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain again as it exits
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename or 'A system call failed'}: {error.strerror or error}", 2 if error.filename else 1)
