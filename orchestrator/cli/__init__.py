"""The command line. Commands import what they need when they run, so that `status` stays quick."""

import importlib
import json
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from orchestrator import __version__, boot
from orchestrator.cli import output
from orchestrator.errors import SweepctlError, SweepctlWarning

TASKS = {
    "Save energy": "tuning.tune leasing.exec_ holding.hold holding.release savings.savings",
    "Measure": "measuring.measure measuring.profile ingest.analyze machine.workloads",
    "Start a sweep": "launch.init launch.plan launch.run launch.submit housekeeping.extend ingest.import_",
    "Follow and steer": (
        "watching.status watching.watch service.ui watching.wait watching.logs "
        "control.pause control.resume control.cancel"
    ),
    "Get answers": "answers.best reading.show exporting.compare study.fleet study.advise",
    "Make figures and files": "reading.report plotting.plot exporting.export",
    "Keep order": "housekeeping.tag housekeeping.rename housekeeping.delete ingest.extract",
    "Look after a node": (
        "machine.gpus machine.doctor machine.restore service.daemon service.ping service.deploy holding.slurm"
    ),
}
"""The commands, each as its module in this package and its function. They are named so that only one need load."""
WRAPPERS = ("measure", "exec", "tune")
"""Everything after the first argument of one of these belongs to the command that it runs."""


class _ByTask(TyperGroup):
    """Typer groups commands only in its rich help, which is slow to load and would fold our examples."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        shown = {name: command for name, command in self.commands.items() if not command.hidden}
        name_width = max(map(len, shown))
        for task in TASKS:
            rows = [
                (name.ljust(name_width), command.get_short_help_str(limit=200))
                for name, command in shown.items()
                if getattr(command, "rich_help_panel", None) == task
            ]
            with formatter.section(task):
                formatter.write_dl(rows)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"sweepctl {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the GPU clock and power limit at which your job uses least energy, and run it there.

    \b
    sweepctl measure -- python train.py
    sweepctl tune --max-slowdown 5% -- python train.py
    sweepctl run --clocks 900:max:105 -- python train.py
    sweepctl run --simulate h100 --caps 300:700:100 --builtin gemm
    """


def _name_of(command: str) -> str:
    return command.partition(".")[2].rstrip("_")


def _loaded(command: str) -> Any:
    module, _, name = command.partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def build_app(first_word: str | None = None) -> typer.Typer:
    """With a first word that names a command, it has that one alone."""
    from orchestrator.cli.command import Command

    every = [(task, command) for task, commands in TASKS.items() for command in commands.split()]
    named = [(task, command) for task, command in every if _name_of(command) == first_word]
    options = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(
        cls=_ByTask,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings=options,
    )
    app.callback()(_root)
    for task, command in named or every:
        name = _name_of(command)
        settings = {"allow_interspersed_args": name not in WRAPPERS}
        app.command(name, cls=Command, context_settings=settings, rich_help_panel=task)(_loaded(command))
    if not named:
        app.command("slurm-job", hidden=True)(_loaded("service.slurm_job"))
        app.add_typer(_loaded("database.app"), name="db", rich_help_panel="Look after a node")
    return app


def _fail(message: str, status: int) -> None:
    output.warn(message, "error")
    ours = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in ours and not output.emitted:
        print(json.dumps({"error": message}))
    sys.exit(status)


def main() -> None:
    boot.collect_less()
    # A stream that the caller closed gets /dev/null, lest a file of ours take its number. A job finds it closed.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        continue
    os.close(fd)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    run_command()


def run_command() -> None:
    """Carry out `sys.argv`, and exit with its status."""
    warnings.simplefilter("default", SweepctlWarning)
    warnings.showwarning = lambda message, *_, **__: output.warn(str(message))
    try:
        try:
            build_app(next(iter(sys.argv[1:]), None))(prog_name="sweepctl")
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
