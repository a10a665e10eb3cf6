"""What `analyze` and `import` do."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import InputError
from orchestrator.importing import layout
from orchestrator.importing.columns import Column, ColumnChoice, parse_mapping, unit_named
from orchestrator.importing.logs import LogOptions, read_log
from orchestrator.importing.recorded import Imported
from orchestrator.importing.series import LogSummary, summarise
from orchestrator.importing.source import Progress, no_progress
from orchestrator.records import Json, Origin, Run, Sweep, new_id
from orchestrator.store.derived import finished_sweep

if TYPE_CHECKING:
    from orchestrator.importing.recorded import Recorded
    from orchestrator.store.store import SampleFields, Store


def _names(recorded: list["Recorded"], given: str | None) -> list[str]:
    """Cards that are known by UUID share their workload's name. GPUs that are known only by model do not."""
    models = ["" if one.gpu_uuid else one.gpu for one in recorded]
    if len(set(models)) == 1:
        models = [""] * len(recorded)
    own = [(model, one.workload) for model, one in zip(models, recorded, strict=True)]
    if given and len(set(own)) == 1:
        return [given] * len(recorded)
    return ["-".join(filter(None, (given, *parts))) for parts in own]


def store_imported(
    store: "Store",
    imported: "Imported",
    name: str | None,
    path: Path,
    progress: Callable[[str, float], None],
) -> list[Sweep]:
    """The sweeps of one name form a study."""
    stored, studies = [], defaultdict[str, str](new_id)
    total, count = sum(len(one.runs) for one in imported.sweeps), itertools.count(1)

    def with_samples(runs: list[Run]) -> Iterator[tuple[Run, Iterable["SampleFields"]]]:
        for run in runs:
            yield run, imported.samples_of(run)
            progress("Storing", next(count) / total)

    for one, own_name in zip(imported.sweeps, _names(imported.sweeps, name), strict=True):
        origin = Origin.SIMULATED if one.simulated else Origin.IMPORTED
        sweep = finished_sweep(own_name, origin, len(one.runs), gpu_name=one.gpu or None, gpu_uuid=one.gpu_uuid or None)
        sweep.provenance |= {
            "study": studies[own_name],
            "imported_from": path.resolve().name,
            "imported_columns": [column.to_json() for column in imported.columns],
        }
        store.add_whole(sweep, with_samples(one.runs))
        stored.append(sweep)
    return stored


@dataclass(frozen=True)
class Hints:
    """What the user says about a file."""

    columns: Sequence[str] = ()
    """Each is ROLE=NAME or ROLE=NAME:UNIT."""
    period_s: float | None = None
    power_column: str | None = None
    power_unit: str | None = None
    sheet: str | None = None

    def for_logs(self) -> LogOptions:
        if self.period_s is not None and self.period_s <= 0:
            raise InputError("--period must be above 0, like 20ms.")
        mapping = parse_mapping(self.columns, layout.ROLES)
        if self.power_column:
            mapping.setdefault("power_w", []).append(ColumnChoice(self.power_column))
        return LogOptions(self.period_s, unit_named(self.power_unit or "") or None, mapping, self.sheet)


@dataclass
class HowRead:
    """How a file was read."""

    format: str
    columns: list[Column]
    warnings: list[str]

    def to_json(self) -> Json:
        columns = [column.to_json() for column in self.columns]
        return {"warnings": self.warnings, "format": self.format, "columns": columns}


@dataclass
class Analysis:
    gpus: list[LogSummary]
    reading: HowRead

    def to_json(self) -> Json:
        return {"gpus": [gpu.to_json() for gpu in self.gpus]} | self.reading.to_json()


@dataclass
class StoredImport:
    sweeps: list[Sweep]
    reading: HowRead

    def to_json(self) -> Json:
        return {"sweeps": [sweep.status() for sweep in self.sweeps]} | self.reading.to_json()


def analyze(path: Path, hints: Hints, threshold_w: float | None = None, progress: Progress = no_progress) -> Analysis:
    log = read_log(path, hints.for_logs(), progress)
    gpus = []
    for count, series in enumerate(log.series):
        progress("Finding bursts", count / len(log.series))
        gpus.append(summarise(series, threshold_w))
    return Analysis(gpus, HowRead(log.format, log.columns, log.warnings))


def _open_store() -> "Store":
    from orchestrator.store.archive import own_store

    return own_store()


def import_table(
    path: Path,
    hints: Hints,
    name: str | None = None,
    by: Sequence[str] = (),
    gemm_size: int | None = None,
    progress: Progress = no_progress,
) -> StoredImport:
    from orchestrator.importing import roles, table

    mapping = parse_mapping(hints.columns, roles.all_roles())
    if hints.power_column:
        mapping.setdefault("power_w", []).append(ColumnChoice(hints.power_column, unit_named(hints.power_unit or "")))
    imported = table.import_table(path, table.TableOptions(mapping, by, gemm_size, hints.sheet), progress)
    if hints.period_s or (hints.power_unit and not hints.power_column):
        imported.warnings.append("--period and --unit are for logs. For a table, write `--column power_w=NAME:mW`.")
    return _stored(_open_store(), imported, name, path, progress)


def import_folder(
    folder: Path,
    pattern: str,
    hints: Hints,
    name: str | None = None,
    active_only: bool = False,
    gemm_size: int | None = None,
    progress: Progress = no_progress,
) -> StoredImport:
    from orchestrator.importing.folder import read_folder

    # The database's libraries take as long to load as a few hundred logs to read, so both happen at once.
    store = functools.cache(_open_store)
    imported = read_folder(folder, pattern, hints.for_logs(), active_only, gemm_size, progress, meanwhile=store)
    return _stored(store(), imported, name, folder, progress)


def _stored(store: "Store", imported: Imported, name: str | None, path: Path, progress: Progress) -> StoredImport:

    sweeps = store_imported(store, imported, name, path, progress)
    return StoredImport(sweeps, HowRead(imported.format, imported.columns, imported.warnings))
