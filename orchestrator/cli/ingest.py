"""Data from elsewhere, or read anew: analyze, import and extract."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator import units
from orchestrator.cli import output
from orchestrator.cli.output import Json, SweepName
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.importing.logs import Log

Period = Annotated[
    str | None, typer.Option(metavar="TIME", help="The time between samples, for a log without timestamps.")
]
Column = Annotated[str | None, typer.Option(metavar="NAME|N", help="The column that holds the power.")]
Unit = Annotated[str | None, typer.Option(metavar="W|mW", help="The unit of the power, if the log does not say.")]
LISTED_BURSTS = 30


def _read(path: Path, period: str | None, power_column: str | None, unit: str | None) -> "Log":
    from orchestrator.importing.logs import read_log

    period_s = output.parsed("--period", units.seconds, period)
    if period_s == 0:
        raise InputError("--period must be above 0, like 20ms.")
    return read_log(path, period_s, power_column, unit and output.one_of("--unit", unit, ("w", "mw", "kw")))


def analyze(
    log: Annotated[Path, typer.Argument(help="nvidia-smi CSV or dmon, dcgmi dmon, or columns of watts; up to 2 GiB.")],
    period: Period = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="WATTS", help="The power above which the GPU counts as active.")
    ] = None,
    power_column: Column = None,
    unit: Unit = None,
    as_json: Json = False,
) -> None:
    """Energy and phases from another tool's power log.

    \b
    sweepctl analyze smi.csv
    sweepctl analyze watts.txt --period 20ms
    """
    from orchestrator.importing.logs import describe

    threshold_w, read = output.parsed("--threshold", units.watts, threshold), _read(log, period, power_column, unit)
    gpus = [describe(series, threshold_w) for series in read.series]
    for warning in read.warnings:
        output.warn(warning)
    if as_json:
        return output.emit({"gpus": gpus, "warnings": read.warnings})
    keys = ("gpu", "samples", "duration_s", "mean_power_w", "energy_j", "energy_source", "active_time_s")
    output.table(
        "", ["GPU", "samples", "time s", "mean W", "energy J", "from", "active s"], [[g[k] for k in keys] for g in gpus]
    )
    for gpu in gpus:
        spread = ", ".join(
            f"{name.replace('_', ' ')} {pct:.1f}%" for name, pct in gpu["variation_pct"].items() if pct is not None
        )
        title = f"Bursts on GPU {gpu['gpu']}: {len(gpu['active'])}" + f"; they vary in {spread}" * bool(spread)
        columns = ["start s", "stable from", "stable to", "end s", "energy J", "stable W", "idle W"]
        output.table(title, columns, [list(burst.values()) for burst in gpu["active"][:LISTED_BURSTS]])
    return None


def _announce(stored: list[dict[str, Any]], warnings: list[str], as_json: bool) -> None:
    for warning in warnings[:20]:
        output.warn(warning)
    if as_json:
        return output.emit({"sweeps": stored, "warnings": warnings})
    return output.table("", ["id", "name", "runs"], [[s["id"], s["name"], s["runs_done"]] for s in stored])


def import_(
    path: Annotated[Path, typer.Argument(help="A sweep table, or a folder of logs.")],
    pattern: Annotated[str | None, typer.Option(help="A folder's file names: '{app}-{freq}-{run}'.")] = None,
    name: Annotated[str | None, typer.Option(help="The sweep's name, or the start of several.")] = None,
    gemm_size: Annotated[int | None, typer.Option(min=1, max=10**7, help="Add GFLOP/s for a GEMM this size.")] = None,
    active: Annotated[bool, typer.Option("--active", help="Count only each log's bursts, not its idle time.")] = False,
    period: Period = None, power_column: Column = None, unit: Unit = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Store a sweep table, or a folder of logs, as sweeps.

    \b
    sweepctl import results.csv
    sweepctl import logs/ --pattern '{arch}-{app}-{freq}-{run}' --period 20ms
    """
    from orchestrator.importing import folder, table
    from orchestrator.results import derived

    if path.is_dir() and not pattern:
        raise InputError(f"{path} is a folder. Say how its files are named, like --pattern '{{app}}-{{freq}}-{{run}}'.")

    def read(file: Path) -> "Log":
        return _read(file, period, power_column, unit)

    if path.is_dir():
        recorded, warnings = folder.read_folder(path, pattern or "", read, active, gemm_size)
    else:
        recorded, warnings = table.read_table(path, gemm_size), []
    stored = derived.store_imported(recorded, name, path, lambda file: folder.samples_of(read(path / file)))
    _announce([sweep.status() for sweep in stored], warnings, as_json)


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
    from orchestrator.app.extracting import extract_again
    from orchestrator.results.loaded import load
    from orchestrator.spec.load import read_document, validate
    from orchestrator.spec.model import Spec

    corrected, warnings = extract_again(load(sweep), validate(Spec, read_document(spec), str(spec)))
    _announce([corrected.status()], warnings, as_json)
