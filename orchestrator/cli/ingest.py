"""Data from elsewhere, or read anew: analyze, import and extract."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json, SweepName
from orchestrator.errors import InputError
from orchestrator.records import Sweep

if TYPE_CHECKING:
    from orchestrator.importing.importer import Hints, HowRead
    from orchestrator.importing.series import LogSummary
    from orchestrator.importing.source import Progress

Period = Annotated[
    str | None, typer.Option(metavar="TIME", help="The time between samples, for a log without timestamps.")
]
PowerColumn = Annotated[str | None, typer.Option(metavar="NAME|N", help="The column that holds the power.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="The sheet to read, if a workbook has several.")]
Unit = Annotated[str | None, typer.Option(metavar="W|mW", help="The unit of the power, if the log does not say.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME[:UNIT]", help="What a column holds, as in time_s=latency:ms."),
]
LISTED_BURSTS = 30
LISTED_WARNINGS = 20
QUIET_S = 1.0
"""Work that ends sooner shows no progress."""
PROGRESS_LINE_S = 10.0
"""Without a terminal, progress is a line this often."""


@contextlib.contextmanager
def _progress() -> Iterator["Progress"]:
    """On stderr: one line that is rewritten in a terminal, or else a line now and then."""
    in_terminal = sys.stderr.isatty()
    due_s, shown = time.monotonic() + (QUIET_S if in_terminal else PROGRESS_LINE_S), False

    def show(task: str, share: float) -> None:
        nonlocal due_s, shown
        if time.monotonic() < due_s:
            return
        if in_terminal:
            print(f"\r{task}: {share:.0%}\x1b[K", end="", file=sys.stderr, flush=True)
            due_s, shown = time.monotonic() + 0.1, True
        else:
            output.warn(f"{task}: {share:.0%}", kind="")
            due_s = time.monotonic() + PROGRESS_LINE_S

    try:
        yield show
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _hints(
    columns: list[str] | None, period: str | None, power_column: str | None, unit: str | None, sheet: str | None
) -> "Hints":
    from orchestrator.importing.importer import Hints

    power_unit = None if unit is None else output.one_of("--unit", unit, ("w", "mw", "kw"))
    return Hints(columns or (), output.parsed("--period", units.seconds, period), power_column, power_unit, sheet)


def _warn(warnings: list[str]) -> None:
    for warning in warnings[:LISTED_WARNINGS]:
        output.warn(warning)
    if len(warnings) > LISTED_WARNINGS:
        output.warn(f"{len(warnings) - LISTED_WARNINGS} more warnings; --json lists them all.")


def _print_reading(reading: "HowRead") -> None:
    output.say(f"\nRead as {reading.format}: {', '.join(dict.fromkeys(map(str, reading.columns)))}.")


def _print_sweeps(sweeps: list[Sweep]) -> None:
    rows = [[sweep.id, sweep.name, sweep.runs_done, sweep.gpu_uuid or sweep.gpu_name] for sweep in sweeps]
    output.table("", ["id", "name", "runs", "GPU"], rows)


def _print_bursts(gpu: "LogSummary") -> None:
    title = f"Bursts on GPU {gpu.gpu}: {len(gpu.active)}"
    variation = zip(("stable power", "time", "energy"), astuple(gpu.variation_pct), strict=True)
    if spreads := [f"{name} {pct:.1f}%" for name, pct in variation if pct is not None]:
        title += f"; they vary in {', '.join(spreads)}"
    columns = ["start s", "stable from", "stable to", "end s", "energy J", "stable W", "idle W"]
    output.table(title, columns, [astuple(burst) for burst in gpu.active[:LISTED_BURSTS]])


def analyze(
    log: Annotated[Path, typer.Argument(help="A log of nvidia-smi, dcgmi or another tool; up to 2 GiB.")],
    period: Period = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="WATTS", help="The power above which the GPU counts as active.")
    ] = None,
    columns: Columns = None,
    power_column: PowerColumn = None,
    unit: Unit = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Energy and phases from another tool's power log.

    \b
    sweepctl analyze smi.csv
    sweepctl analyze watts.txt --period 20ms
    sweepctl analyze meter.csv --column power_w=ch1:mW --column time_s=tick:ms
    """
    from orchestrator.importing import importer

    threshold_w = output.parsed("--threshold", units.watts, threshold)
    with _progress() as progress:
        analysis = importer.analyze(log, _hints(columns, period, power_column, unit, sheet), threshold_w, progress)
    _warn(analysis.reading.warnings)
    if as_json:
        output.emit(analysis.to_json())
        return
    rows = [
        [gpu.gpu, gpu.samples, gpu.duration_s, gpu.mean_power_w, gpu.energy_j, gpu.energy_source, gpu.active_time_s]
        for gpu in analysis.gpus
    ]
    output.table("", ["GPU", "samples", "time s", "mean W", "energy J", "from", "active s"], rows)
    for gpu in analysis.gpus:
        _print_bursts(gpu)
    _print_reading(analysis.reading)


def import_(
    path: Annotated[Path, typer.Argument(help="A sweep table, a Kernel Tuner cache, or a folder of logs.")],
    pattern: Annotated[str | None, typer.Option(help="A folder's file names: '{app}-{freq}-{run}'.")] = None,
    name: Annotated[str | None, typer.Option(help="The sweep's name, or the start of several.")] = None,
    columns: Columns = None,
    by: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A column that tells workloads apart.")] = None,
    gemm_size: Annotated[int | None, typer.Option(min=1, max=10**7, help="Add GFLOP/s for a GEMM this size.")] = None,
    active: Annotated[bool, typer.Option("--active", help="Count only each log's bursts, not its idle time.")] = False,
    period: Period = None,
    power_column: PowerColumn = None,
    unit: Unit = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Store a sweep table, or a folder of logs, as sweeps.

    \b
    sweepctl import results.csv
    sweepctl import scores.csv --column rate=score --by model
    sweepctl import logs/ --pattern '{arch}-{app}-{freq}-{run}' --period 20ms
    """
    from orchestrator.importing import importer

    hints = _hints(columns, period, power_column, unit, sheet)
    if path.is_dir() and not pattern:
        raise InputError(f"{path} is a folder. Say how its files are named, like --pattern '{{app}}-{{freq}}-{{run}}'.")
    if path.is_dir() and by:
        raise InputError("--by is for a table. In a folder, {app} in --pattern tells workloads apart.")
    with _progress() as progress:
        if pattern and path.is_dir():
            stored = importer.import_folder(path, pattern, hints, name, active, gemm_size, progress)
        else:
            stored = importer.import_table(path, hints, name, by or (), gemm_size, progress)
    _warn(stored.reading.warnings)
    if as_json:
        output.emit(stored.to_json())
        return
    _print_sweeps(stored.sweeps)
    _print_reading(stored.reading)


def extract(
    sweep: SweepName,
    spec: Annotated[Path, typer.Argument(help="A spec with the corrected metrics and rules.")],
    as_json: Json = False,
) -> None:
    """Read metrics again from a sweep's kept output.

    Nothing is measured. The result is a new sweep of the same name, and the first stays as it was.

    \b
    sweepctl extract train-clocks corrected.toml
    """
    from orchestrator.results.loaded import Results, load
    from orchestrator.spec.load import read_document
    from orchestrator.spec.model import Spec
    from orchestrator.sweep.extracting import extract_again
    from orchestrator.validation import validate

    study, corrections = load(sweep), validate(Spec, read_document(spec), str(spec))
    extracted = [extract_again(Results(study.source, one.id), corrections) for one in study.sweeps]
    sweeps = [corrected for corrected, _ in extracted]
    warnings = list(dict.fromkeys(warning for _, own in extracted for warning in own))
    _warn(warnings)
    if as_json:
        output.emit({"sweeps": [one.status() for one in sweeps], "warnings": warnings})
    else:
        _print_sweeps(sweeps)
