"""Tuning a job as it runs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import endings, output
from orchestrator.cli.holding import For
from orchestrator.cli.leasing import Attach, JobGpus, Summary, Wait, tell_beside_job
from orchestrator.cli.output import MaxPower, Require, RestOfNode
from orchestrator.errors import InputError
from orchestrator.job.programs import printable_name
from orchestrator.leases.records import LeaseRecord

if TYPE_CHECKING:
    from orchestrator.answers.goal_changes import GoalChanges
    from orchestrator.tuning.wrapper import ClosingReport


def _write(path: Path, text: str) -> None:
    """The job has run, so no failure here may replace its exit status."""
    try:
        with output.replacing(path) as file:
            file.write(text)
    except InputError as error:
        tell_beside_job(str(error))


def _conclude(closing: "ClosingReport", summary: Path | None, report: Path | None) -> None:
    tell_beside_job("\n".join(closing.lines))
    if summary is not None:
        _write(summary, json.dumps(closing.summary) + "\n")
    if report is not None and closing.page is not None:
        _write(report, closing.page)
    elif report is not None:
        tell_beside_job(f"{report} could not be drawn.")


def show_tuning(lease: LeaseRecord, run: int | None, as_json: bool) -> None:
    from orchestrator.tuning.text import closing_lines
    from orchestrator.tuning.tunings import tuning_of

    stored = tuning_of(lease)
    if run is not None:
        raise InputError(f"--run: {stored.lease.name} is a tuning, which has no runs. Leave it out.")
    output.tell(as_json, stored.to_json(), "\n".join(closing_lines(stored.lease, stored.tuning)))


def report_tuning(lease: LeaseRecord, goal: "GoalChanges", path: Path, as_json: bool) -> None:
    from orchestrator.tuning.tunings import report_page, tuning_of

    stored = tuning_of(lease)
    stored.check_unchanged(goal)
    page = report_page(stored)
    with output.replacing(path) as file:
        file.write(page)
    output.tell(as_json, {"path": str(path), "tuning": stored.to_json()}, f"Wrote {path}")


def tune(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", show_default=False)] = None,
    pid: Annotated[int | None, typer.Option("--pid", metavar="PID", help="Tune a job that already runs.")] = None,
    max_slowdown: Annotated[str | None, typer.Option(metavar="5%", help="For the whole job; 5% by default.")] = None,
    minimize: Annotated[str | None, typer.Option(metavar="WHAT", help="energy, edp, ed2p, power or time.")] = None,
    maximize: Annotated[str | None, typer.Option(hidden=True)] = None,
    max_power: MaxPower = None, require: Require = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Set nothing; show signal, pace and phases.")] = False,
    simulate: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A modelled job on an h100, a100, v100 or p100.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The next job of this name starts from this tuning.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not start from an earlier tuning.")] = False,
    progress: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Its group is the job's running total of work.")
    ] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Look for --progress here, not in output.")] = None,
    metrics: Annotated[str | None, typer.Option(metavar="PORT|URL", help="A Prometheus page on loopback.")] = None,
    work: Annotated[
        str | None, typer.Option(metavar="NAME", help="The counter there, or measure()'s count, that is the work.")
    ] = None,
    latency: Annotated[str | None, typer.Option(metavar="NAME", help="Bound this histogram or gauge there.")] = None,
    slo: Annotated[
        list[str] | None, typer.Option(metavar="OBJECTIVE", help="A percentile there, like 'ttft p99 < 500ms'.")
    ] = None,
    rest_of_node: RestOfNode = None,
    server: Annotated[
        bool | None, typer.Option("--server/--no-server", help="Whether it serves requests. By default, as it behaves.")
    ] = None,
    gpus: JobGpus = None, wait: Wait = False, duration: For = None, attach: Attach = None, summary: Summary = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the HTML report here.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every observation here as CSV.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Say every 5 s what the tuner sees.")] = False,
) -> None:  # fmt: skip
    """Save energy on a running job, within a limit on its slowdown.

    \b
    sweepctl tune --max-slowdown 5% -- python train.py
    sweepctl tune --dry-run --pid 4242
    sweepctl tune --metrics 8000 --slo 'ttft p99 < 500ms' -- vllm serve MODEL
    sweepctl tune --simulate h100 --report tuning.html
    """
    from orchestrator.answers.goal_changes import GoalChanges
    from orchestrator.leases import leasing
    from orchestrator.tuning import wrapper
    from orchestrator.tuning.sources.choice import PaceOptions

    for option, path, form in (("--summary", summary, "json"), ("--report", report, "html"), ("--trace", trace, "csv")):
        endings.check_named_for(option, path, form)
    leasing.check_writable("--summary", summary)
    leasing.check_writable("--report", report)
    request = wrapper.TuneOptions(
        command=command or (),
        pid=pid,
        simulate=simulate,
        name=name and printable_name(name, None),
        gpus=None if gpus is None else gpus.split(","),
        goal=GoalChanges(minimize, maximize, max_slowdown, max_power, require or None),
        pace=PaceOptions(progress, log, metrics, work, latency, server, tuple(slo or ())),
        rest_of_node_w=output.parsed("--rest-of-node", units.watts, rest_of_node) or 0.0,
        summary=summary,
        dry_run=dry_run,
        fresh=fresh,
        wait=wait,
        duration_s=output.parsed("--for", units.seconds, duration),
        attach=[int(word) if word.isdecimal() else word for word in attach or ()],
        trace=trace,
        verbose=verbose,
        wants_page=report is not None,
    )
    finished = wrapper.tune(request, tell_beside_job)
    _conclude(finished.closing, summary, report)
    if finished.exit:
        finished.exit.mirror()
