"""Changing stored sweeps: extend, tag, rename and delete."""

import os
import sys
from typing import Annotated, NoReturn

import typer

from orchestrator.cli import launch, output
from orchestrator.cli.board import study_json
from orchestrator.cli.output import Json, SweepName, pairs
from orchestrator.errors import InputError
from orchestrator.leases import leasing
from orchestrator.leases.finding import find
from orchestrator.leases.records import TUNINGS, LeaseRecord
from orchestrator.records import Json as Document
from orchestrator.records import Origin
from orchestrator.results.sources import find_study
from orchestrator.status import Status
from orchestrator.sweep import control


def _repeats(text: str | None) -> Document:
    if text is None:
        return {}
    digits = text.strip().removeprefix("+")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
        raise InputError(f"--repeats: {text[:60]!r} is not a count. Write 5 for five in all, or +2 for two more.")
    return {"more_repeats" if text.strip().startswith("+") else "repeats": int(digits)}


def _environment(texts: list[str] | None) -> dict[str, str]:
    inherited = [text for text in texts or () if "=" not in text]
    if unset := [name for name in inherited if name not in os.environ]:
        raise InputError(f"--env {unset[0]}: it is not set here. Export it, or write {unset[0]}=VALUE.")
    written = pairs("--env", [text for text in texts or () if "=" in text])
    return {name: os.environ[name] for name in inherited} | dict(written)


def extend(
    sweep: SweepName,
    repeats: Annotated[str | None, typer.Option(metavar="N|+N", help="Runs of each point: 5 in all, or +2.")] = None,
    clocks: launch.Clocks = None, memory: launch.Memory = None, caps: launch.Caps = None, params: launch.Params = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="A value of workload.env, which is not kept.")
    ] = None,
    accept_changes: launch.AcceptChanges = False, as_json: Json = False,
) -> None:  # fmt: skip
    """Add repeats, settings or parameter values to a finished study. Only what is new is measured.

    \b
    sweepctl extend dgemm --repeats +2 --clocks 1005,1200,1305
    sweepctl extend train --caps 70% -p batch=128
    """
    from orchestrator.cli import terminal

    axes = {"graphics_mhz": clocks, "memory_mhz": memory, "power_limit_w": caps, "params": launch.swept(params)}
    additions = _repeats(repeats) | {"sweep": {key: value for key, value in axes.items() if value}}
    with terminal.watching() as observer:
        outcome = control.extend(sweep, additions, _environment(env), accept_changes, observer)
    terminal.conclude(outcome, as_json)


def tag(
    sweep: SweepName,
    tags: Annotated[list[str] | None, typer.Argument(metavar="TAG…", show_default=False)] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take these tags off.")] = False,
    as_json: Json = False,
) -> None:
    """Tag a study, for `status --tag` to find. With no tag, list those that it has.

    \b
    sweepctl tag dgemm paper driver=580
    sweepctl tag dgemm paper --remove
    """

    if tags:
        statuses = control.label(sweep, remove=tags) if remove else control.label(sweep, add=tags)
    elif remove:
        raise InputError("--remove: name the tags to take off.")
    else:
        statuses = find_study(sweep).statuses
    lines = (f"{status.label}: {', '.join(status.tags) or 'no tags'}" for status in statuses)
    output.tell(as_json, study_json(statuses), "\n".join(lines))


def rename(sweep: SweepName, name: Annotated[str, typer.Argument(metavar="NAME")], as_json: Json = False) -> None:
    """Give a study another name. Its ids stay.

    \b
    sweepctl rename python resnet-clocks
    """

    statuses = control.label(sweep, name=name)
    meant = find_study(name).statuses[-1]
    if meant.id not in {status.id for status in statuses}:
        output.warn(f"{name!r} means {meant.id}, which is newer. Use an id for this one, or another name.")
    output.tell(as_json, study_json(statuses), "\n".join(f"{status.id} is now {name}" for status in statuses))


def _ask(statuses: list[Status]) -> bool:
    listed = "\n".join(f"  {one.label}: {one.runs_done} runs, {one.owner}'s, on {one.card}" for one in statuses)
    output.warn(f"This deletes for good, with samples, logs and output:\n{listed}", "")
    return _agreed()


def _agreed() -> bool:
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        raise InputError("Nobody answered, so nothing is deleted. In a script, add --yes.")
    return answer.strip().lower() in ("y", "yes")


def _delete_tuning(lease: LeaseRecord, yes: bool, as_json: bool) -> NoReturn:

    label = f"{lease.name} ({lease.id})"

    def ask() -> bool:
        counted = "" if lease.simulated else ", and takes it out of `savings`"
        output.warn(f"This deletes {lease.owner}'s tuning {label} for good{counted}.", "")
        return _agreed()

    gone = leasing.delete_tuning(lease, lambda: yes or ask())
    output.tell(
        as_json, {"deleted": [lease.id] if gone else []}, f"Deleted {label}." if gone else "Nothing is deleted."
    )
    raise typer.Exit(0 if gone else 1)


def delete(
    sweep: SweepName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a study that has ended, with its runs, samples, logs and output, or a tuning. It asks first.

    \b
    sweepctl delete first-try
    sweepctl delete s3fa9 --yes
    """

    found = find(sweep, TUNINGS)
    if isinstance(found, LeaseRecord):
        _delete_tuning(found, yes, as_json)
    deleted = control.delete(found, lambda statuses: yes or _ask(statuses))
    for status in deleted:
        if status.origin == Origin.MEASURED and status.elsewhere:
            output.warn(f"The log and output of {status.id} stay on {status.host}, in its logs folder.")
    text = "\n".join(f"Deleted {status.label}." for status in deleted) or "Nothing is deleted."
    output.tell(as_json, {"deleted": [status.id for status in deleted]}, text)
    raise typer.Exit(0 if deleted else 1)
