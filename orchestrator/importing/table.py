"""Sweeps recorded as a table: one row for each run, as other studies publish them or as `export` writes them."""

import itertools
import math
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError, suggest
from orchestrator.flags import Verdict
from orchestrator.importing import formats, kernel_tuner, plausible
from orchestrator.importing.cells import is_missing, is_value, numbers, quantity
from orchestrator.importing.columns import Column, Mapping, column_name, listed
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.recorded import Imported, Recorded, complete, scalar
from orchestrator.importing.roles import LABELS, SENSORS, all_roles, find_roles, is_known
from orchestrator.importing.rows import LeftOut, Rows, concatenated, read_rows
from orchestrator.importing.source import Progress, no_progress, text_blocks
from orchestrator.importing.timestamps import is_timestamp
from orchestrator.knobs import GRAPHICS_CLOCK
from orchestrator.records import Run, Setting, params_key, params_text

_OF_THE_WORK = re.compile(
    r"(app|application|benchmark|bench|model|network|net|kernel|program|dataset|task|precision|dtype)(_?name)?"
    r"|((batch|problem|matrix|input)_?)?size|batch|(num_)?(threads|streams|workers|gpus)|concurrency"
)
_REPEAT = re.compile(
    r"(run|trial|rep|repeat|repetition|replicate|iter|iteration|seed|round|pass|attempt|epoch|sample|step)"
    r"(_(id|idx|index|no|num|number))?|id|index|date|time_?stamp|(start|end)(ed)?_(time|at)|notes?|comments?"
)
_OBSERVED = re.compile(
    r"(^|_)(temp|temperature|util|utilization|fan|avg|mean|std|peak|used|mi?b|samples|throttl\w*|pstate)(_|$)"
)
OTHER_COST = 1.1
FULL_GRID = 0.7
"""A parameter's values come at most settings. Readings that happen to recur fill far less of that grid."""
__all__ = ["Recorded", "TableOptions", "import_table", "one_sweep", "read_table", "scalar"]
MOST_ROWS = 500_000
LARGEST_VALUE = 1e15
PROSE_WORDS = 3
_NOT_SET = ("default", "baseline", "stock", "auto", "unlimited", "unlocked", "uncapped")
_MARKED_STOCK = re.compile(r"\((stock|default|baseline)\)", re.IGNORECASE)
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "avg", "median", "stdev", "std", "sd", "stddev", "std dev"}
_REPEAT_SUMMARIES = {*_SUMMARIES, "min", "max", "minimum", "maximum"}
"""What sums up other rows where a repeat's number should stand. Elsewhere a setting may be called max."""
_FAILURES = {"failed", "fail", "failure", "error", "oom", "timeout", "crashed", "killed"}
_SUCCESSES = {"ok", "success", "succeeded", "successful", "pass", "passed", "done", "complete", "completed", "finished"}
_ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXIT_CODE = re.compile(r"(exit|return|ret)_?(code|status)|rc")


def label_key(text: str) -> str:
    """The same for labels that differ only in how they were typed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def _failures_in(path: Path, name: str, cells: Iterable[str]) -> set[str]:
    """The values of a column of statuses that mark a failed run. The column's name says how to read a number."""
    keys, words = {cell: label_key(cell) for cell in set(cells) if not is_missing(cell)}, column_name(name)[0]
    values = set(keys.values())
    if _EXIT_CODE.fullmatch(words):
        failed = {value for value in values if quantity(value)[0] != 0} - _SUCCESSES
    elif values & _SUCCESSES:
        failed = values - _SUCCESSES
    elif values <= _ANSWERS.keys() and (words in _SUCCESSES | _FAILURES or not values & {"0", "1"}):
        failed = {value for value in values if _ANSWERS[value] == (words in _FAILURES)}
    elif len(values - (failed := values & _FAILURES)) > 1:
        raise InputError(
            f"{path}: {name!r} holds {listed(sorted(values))}, and it is not clear which of them mark a failed run. "
            "Write ok and failed, or name the column exit_code or success, or drop it with `--column status=`."
        )
    return {cell for cell, key in keys.items() if key in failed}


def _costs_differ(cells: Sequence[str], places: Sequence[Hashable], costs: Sequence[float | None]) -> bool:
    """Whether rows of one point mostly differ by more than repeats do, where they differ in this column."""
    found: dict[Hashable, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for cell, place, cost in zip(cells, places, costs, strict=True):
        found[place][cell] += [cost] if cost else []
    means = ([statistics.fmean(some) for some in by_value.values() if some] for by_value in found.values())
    ratios = [max(some) / min(some) for some in means if len(some) > 1]
    return bool(ratios) and statistics.median(ratios) > OTHER_COST


def _tells_apart(
    name: str,
    cells: Sequence[str],
    groups: Sequence[Hashable],
    points: Sequence[Hashable],
    costs: Sequence[float | None],
) -> bool:
    """A column that names the work does so if it varies. Another must form curves that share their settings."""
    seen: dict[Hashable, dict[str, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
    for cell, group, point in zip(cells, groups, points, strict=True):
        seen[group][cell].add(point)
    if _OF_THE_WORK.fullmatch(name):
        return any(len(by_value) > 1 for by_value in seen.values())
    filled = possible = curves = 0
    for by_value in seen.values():
        count, all_points = sum(map(len, by_value.values())), len(set().union(*by_value.values()))
        if count > all_points:
            filled += count
            possible += all_points * len(by_value)
            curves = max(curves, sum(len(at) > 1 for at in by_value.values()))
    is_text = any(cell and quantity(cell)[0] is None for cell in set(cells))
    if curves > 1 and (is_text or filled >= FULL_GRID * possible):
        return True
    recurs = curves > 0 and 2 * len(set(zip(groups, cells, strict=True))) <= len(cells)
    return recurs and _costs_differ(cells, list(zip(groups, points, strict=True)), costs)


def pooled_labels(candidates: dict[int, tuple[str, list[str]]], groups: Sequence[Hashable]) -> list[int]:
    """Columns of recurring words that vary within a group. They may name different work, or only describe a run."""
    found = []
    for index, (name, cells) in candidates.items():
        words = {cell: label_key(cell) for cell in set(cells) if cell and not is_missing(cell) and not is_value(cell)}
        kinds = {(group, words[cell]) for group, cell in zip(groups, cells, strict=True) if cell in words}
        if len({group for group, _ in kinds}) < len(kinds) <= len(cells) / 2 and _may_divide(column_name(name)[0]):
            found.append(index)
    return found


def _may_divide(name: str) -> bool:
    return not _REPEAT.fullmatch(name) and not _OBSERVED.search(name)


def dividing_columns(
    candidates: dict[int, tuple[str, list[str]]],
    groups: Sequence[Hashable],
    points: Sequence[Hashable],
    costs: Sequence[float | None],
) -> list[int]:
    """The fewest of these named columns that leave only true repeats at each point of each group."""
    names = {i: column_name(name)[0] for i, (name, _) in candidates.items()}
    usable = [i for i, name in names.items() if _may_divide(name)]
    usable.sort(key=lambda i: not _OF_THE_WORK.fullmatch(names[i]))
    found: list[int] = []
    # A column may form a full grid only within the groups that a later one makes.
    for index in usable * 2:
        has_repeats = len(set(zip(groups, points, strict=True))) < len(points)
        if not has_repeats and not _OF_THE_WORK.fullmatch(names[index]):
            break
        keys = {cell: label_key(cell) for cell in set(candidates[index][1])}
        cells = [keys[cell] for cell in candidates[index][1]]
        if _tells_apart(names[index], cells, groups, points, costs):
            found.append(index)
            groups = list(zip(groups, cells, strict=True))
    return sorted(found)


@dataclass(frozen=True)
class TableOptions:
    mapping: Mapping = field(default_factory=dict)
    by: Sequence[str] = ()
    """Columns that tell workloads apart."""
    gemm_size: int | None = None
    sheet: str | None = None


def read_table(path: Path) -> list[Recorded]:
    return import_table(path, TableOptions()).sweeps


def import_table(path: Path, options: TableOptions, progress: Progress = no_progress) -> Imported:
    first, blocks, added_lines = text_blocks(path, progress, options.sheet)
    blocks = itertools.chain([first], blocks)
    if kernel_tuner.is_cache(first):
        if options.by or options.mapping:
            raise InputError(f"{path} is a Kernel Tuner cache, which names its own columns. Drop --column and --by.")
        imported = kernel_tuner.read_cache(path, "".join(blocks))
    else:
        # An export can hold any text that a job printed.
        formats.refuse_unread(path, "" if first.startswith("sweep,") else first)
        table = Delimited(path, first, all_roles(), is_known, added_lines)
        if table.separator == "|" and table.heading and first.count(table.heading[0]) > 1:
            raise InputError(f"{path} holds several tables, which may be of different work. Import each by itself.")
        try:
            imported = _Reader(table, blocks, options).read()
        except InputError as error:
            known = formats.recognise(first, table)
            if known is formats.OTHER or options.mapping:
                raise
            remedy = "use `sweepctl analyze`, or import a folder of logs"
            raise InputError(f"{error}\nIt looks like a log of {known.name}: {remedy}.") from None
    for recorded in imported.sweeps:
        complete(recorded, options.gemm_size)
    if unusable := sum(run.energy_j is None for recorded in imported.sweeps for run in recorded.runs):
        imported.warnings.append(f"Runs whose energy is unknown, which are stored as invalid: {unusable}.")
    return imported


class _Reader:
    def __init__(self, table: Delimited, blocks: Iterable[str], options: TableOptions) -> None:
        self._table, self._roles = table, find_roles(table, options.mapping)
        self._by = [table.find(name, "--by") for name in options.by]
        self._warnings: list[str] = []
        self._rows = self._rows_of_runs(blocks)
        self._texts: dict[int, list[str]] = {i: cells.to_pylist() for i, cells in self._rows.cells.items()}

    def read(self) -> Imported:
        path, roles = self._table.path, self._roles
        values = {role: self._numbers(column) for role, column in roles.columns.items() if role not in LABELS}
        if not roles.exported:
            for column in plausible.observed_clocks(roles, values):
                self._read_as_observed(column, values)
            plausible.check_values(path, roles, values, self._warnings)
        sweeps = self._grouped(self._runs(values))
        if not roles.exported:
            plausible.check_runs(path, roles, sweeps, self._table, self._warnings)
        filled = (column for column in roles.columns.values() if any(self._texts[column.index]))
        columns = [*filled, *roles.repeats, *(self._table.column("workload", i) for i in self._by)]
        return Imported("sweepctl export" if roles.exported else "table", columns, sweeps, self._warnings)

    def _statuses(self) -> list[int]:
        """The column with that role, or else any of exit codes. An export has verdicts for this."""
        if status := self._roles.columns.get("status"):
            return [status.index]
        others = [] if self._roles.exported else self._roles.others
        return [i for i in others if _EXIT_CODE.fullmatch(column_name(self._table.names[i])[0])]

    def _rows_of_runs(self, blocks: Iterable[str]) -> Rows:
        """All rows but remarks, totals and failures."""
        table, parts, left_out = self._table, list[Rows](), LeftOut()
        for part in read_rows(table, blocks, range(len(table.names)), left_out):
            parts.append(part)
            if sum(len(one.lines) for one in parts) > MOST_ROWS:
                raise InputError(f"{table.path} is over the limit of {MOST_ROWS:,} rows. Split it by workload.")
        if unreadable := left_out.warnings():
            raise InputError(f"{table.path}: {unreadable[0]} Mend them, and quote cells that hold the separator.")
        if table.header and any(any(cells[len(table.header) :]) for cells in table.sample()):
            raise InputError(f"{table.path} has rows with more cells than the header. Mend the header.")
        if not parts:
            raise InputError(f"{table.path} has a header and no rows.")
        rows, kept = concatenated(parts), []
        texts = [column.to_pylist() for column in rows.cells.values()]
        repeats = [i for i, name in enumerate(table.names) if _REPEAT.fullmatch(column_name(name)[0])]
        repeats += [column.index for column in [self._roles.columns.get("repeat")] if column]
        failures = {i: _failures_in(table.path, table.names[i], texts[i]) for i in self._statuses()}
        same: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for at, cells in enumerate(zip(*texts, strict=True)):
            first = next(filter(None, cells)).lower().rstrip(":.")
            if any(cells[i] in failed for i, failed in failures.items()):
                left_out.add("their status says that they failed", [rows.lines[at]])
            elif first in _SUMMARIES or any(cells[i].lower().rstrip(":.") in _REPEAT_SUMMARIES for i in repeats):
                left_out.add("they sum up other rows", [rows.lines[at]])
            elif not _is_remark(cells):
                kept.append(at)
                same[cells].append(at)
        # Rounded repeats agree here and there by chance, but only a pasted block does in most of its rows.
        if 2 * sum(len(places) > 1 for places in same.values()) > len(same):
            copies = sorted(at for places in same.values() for at in places[1:])
            left_out.add("they are copies of others, and no repeats", rows.lines[copies])
            kept = [places[0] for places in same.values()]
        if not kept:
            raise InputError(f"{table.path} has a header and no rows of finished runs.")
        self._warnings += left_out.warnings()
        return rows.take(np.array(kept))

    def _numbers(self, column: Column) -> np.ndarray:
        """A role's values, with NaN where there is none. Anything else that is no number is refused."""
        table, is_knob = self._table, column in self._roles.knobs
        values = numbers(self._rows.cells[column.index], column, table.decimal_comma)
        if column.role in SENSORS:
            return np.where((values > 0) & (values < LARGEST_VALUE), values, np.nan)
        if column.role in plausible.RANGES:
            values[(values == 0) | (values == -1)] = -np.inf
        elif not is_knob:
            values[(values >= 0) & (values < 1 / LARGEST_VALUE)] = -np.inf
        unset = values == -np.inf
        signed = is_knob and column.role not in plausible.RANGES
        for at in np.flatnonzero(~unset & ~((np.abs(values) < LARGEST_VALUE) & (signed | (values > 0)))):
            cell = self._texts[column.index][at]
            if not is_missing(cell) and not (is_knob and cell.lower() in _NOT_SET):
                remedy = f"Write a positive number of {column.unit or 'units'}, or empty the cell."
                if is_knob and values[at] < 0:
                    remedy = f"If it is an offset or a percentage, convert the column to {column.unit}."
                elif is_timestamp(cell):
                    remedy = "If the rows are samples, use `sweepctl analyze`. Durations must be numbers."
                raise InputError(
                    f"{table.path}, line {self._rows.lines[at]}: {cell[:40]!r} is not a value for {column.role}. "
                    + remedy
                )
        values[unset] = np.nan
        return values

    def _read_as_observed(self, column: Column, values: plausible.Values) -> None:
        self._warnings.append(
            f"{column.name!r} follows the power limit, so it is read as observed, not as set. "
            f"If it was set, add {column.flag()}."
        )
        clocks = values.pop(column.role)
        del self._roles.columns[column.role]
        if column.role == GRAPHICS_CLOCK.name and "achieved_mhz" not in values:
            column.role = "achieved_mhz"
            self._roles.columns[column.role], values[column.role] = column, clocks

    def _labels(self, role: str) -> list[str]:
        column = self._roles.columns.get(role)
        return self._texts[column.index] if column else [""] * len(self._rows.lines)

    def _per_unit(self, values: plausible.Values) -> plausible.Values:
        """The time and energy of one unit of work, and the power, from a rate or a count."""
        unknown = np.full(len(self._rows.lines), np.nan)
        time_s, power_w, energy_j = (values.get(role, unknown) for role in ("time_s", "power_w", "energy_j"))
        power_w = np.where(np.isnan(power_w), energy_j / time_s, power_w)
        time_s = np.where(np.isnan(time_s), energy_j / power_w, time_s)
        each_s = 1 / values["rate"] if "rate" in values else time_s / values["work"]
        if np.isnan(power_w).all():
            self._warnings.append(
                "With no power and no time, each row's energy is taken to be for the same amount of work."
            )
            return {"time_s": each_s, "energy_j": energy_j}
        return {"time_s": each_s, "power_w": power_w, "energy_j": power_w * each_s}

    def _runs(self, values: plausible.Values) -> list[Run]:
        table, roles = self._table, self._roles
        known = {role: _with_none(column) for role, column in values.items()}
        metrics = {
            table.names[i]: _with_none(numbers(self._rows.cells[i], table.column("", i), table.decimal_comma))
            for i in roles.others
        }
        if counted := roles.columns.get("rate") or roles.columns.get("work"):
            per_unit = self._per_unit(values)
            metrics |= {counted.name: known[counted.role], "units_per_s": _with_none(1 / per_unit["time_s"])}
            known |= {role: _with_none(column) for role, column in per_unit.items()}
            metrics["energy_per_unit_j"] = known["energy_j"]
        flags, verdicts, knobs, runs = self._labels("flags"), self._labels("verdict"), roles.knobs, []
        for at, line in enumerate(self._rows.lines.tolist()):
            row = {role: column[at] for role, column in known.items() if column[at] is not None}
            run = Run(energy_source="imported", executions=1, id=line)
            run.setting = Setting.of({knob.role: _as_set(knob, row.get(knob.role)) for knob in knobs})
            run.baseline = any(_MARKED_STOCK.search(self._texts[knob.index][at]) for knob in knobs)
            run.time_s, run.power_w, run.energy_j = row.get("time_s"), row.get("power_w"), row.get("energy_j")
            run.achieved_mhz, run.uncertainty_j = row.get("achieved_mhz"), row.get("uncertainty_j")
            run.temperature_c, run.enforced_limit_w = row.get("temperature_c"), row.get("enforced_limit_w")
            if run.time_s is None and run.power_w and run.energy_j:
                run.time_s = run.energy_j / run.power_w
            run.details = {role: row[role] for role in ("active_time_s", "active_energy_j") if role in row}
            run.params = {table.names[i]: scalar(self._texts[i][at]) for i in roles.params if self._texts[i][at]}
            run.metrics = {name: column[at] for name, column in metrics.items() if column[at] is not None}
            run.flags = list(filter(None, flags[at].split(";")))
            if verdicts[at].lower() in (Verdict.SUSPECT, Verdict.INVALID):
                run.verdict = Verdict(verdicts[at].lower())
            runs.append(run)
        return runs

    def _workloads(self, runs: list[Run], cards: list[tuple[str, str]]) -> list[str]:
        """Each row's workload: its label, and its values in the columns that divide the rows further."""
        table, roles, labels = self._table, self._roles, self._labels("workload")
        if roles.exported and len(set(zip(labels, cards, strict=True))) == len(set(cards)):
            labels = labels[:1] * len(labels)  # A study's export has one sweep id for each card.
        elif any(labels) and not all(labels):
            self._warnings.append(f"Rows that name no workload, and form a sweep of their own: {labels.count('')}.")
        self._by = [i for i in self._by if i not in [column.index for column in roles.columns.values()]]

        def groups() -> list[tuple[object, ...]]:
            chosen = (map(label_key, cells) for cells in (labels, *(self._texts[i] for i in self._by)))
            return list(zip(cards, *chosen, strict=True))

        if not roles.exported:
            candidates = {
                i: (table.names[i], self._texts[i]) for i in (*roles.others, *roles.reserved) if i not in self._by
            }
            points = [(run.setting, params_key(run.params)) for run in runs]
            costs = [run.time_s or run.energy_j for run in runs]
            found = dividing_columns(candidates, groups(), points, costs)
            if found:
                self._warnings.append(
                    f"Rows that differ in {listed(table.names[i] for i in found)} are stored as different workloads. "
                    "If a column is a setting or counts repeats, say so with `--column ROLE=NAME`, as in repeat=NAME."
                )
            self._by += found
            if pooled := listed(table.names[i] for i in pooled_labels(candidates, groups())):
                self._warnings.append(
                    f"Rows that differ in {pooled} are in one sweep. If their work differs, add --by."
                )

        def part(index: int, at: int) -> str:
            cell = self._texts[index][at]
            return f"{table.names[index]}={cell}" if quantity(cell)[0] is not None else cell

        names = ("-".join(filter(None, (label, *(part(i, at) for i in self._by)))) for at, label in enumerate(labels))
        return [name or table.path.stem for name in names]

    def _grouped(self, runs: list[Run]) -> list[Recorded]:
        gpus, uuids, simulated = self._labels("gpu"), self._labels("gpu_uuid"), self._labels("simulated")
        cards = [("" if uuid else label_key(gpu), uuid.lower()) for gpu, uuid in zip(gpus, uuids, strict=True)]
        sweeps: dict[tuple[tuple[str, str], str], Recorded] = {}
        spellings: dict[str, str] = {}
        for at, workload in enumerate(self._workloads(runs, cards)):
            workload = spellings.setdefault(label_key(workload), workload)
            recorded = sweeps.setdefault((cards[at], workload), Recorded(gpus[at], workload, gpu_uuid=uuids[at]))
            recorded.runs.append(runs[at])
            recorded.simulated |= simulated[at].lower() == "true"
        return list(sweeps.values())


def _is_remark(cells: Sequence[str]) -> bool:
    """A comment, or a line of prose, which may begin with a number. A spreadsheet's #DIV/0! is no comment."""
    filled = list(filter(None, cells))
    if re.match(r"#(?![A-Z/0]+[!?]$|N/A$)", filled[0]):
        return True
    is_prose = len(filled) == 1 and len(filled[0].split()) > PROSE_WORDS
    return is_prose or not any(map(is_value, filled))


def _with_none(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _as_set(knob: Column, value: float | None) -> float | None:
    """Clocks are whole megahertz."""
    return round(value) if value is not None and knob.unit.endswith("Hz") else value


def one_sweep(sweeps: list[Recorded], wanted: str | None, path: Path) -> Recorded:
    """One curve of a table. Its name holds whichever of card, workload and parameters vary."""
    curves: dict[str, Recorded] = {}
    several_cards = len({(sweep.gpu, sweep.gpu_uuid) for sweep in sweeps}) > 1
    for sweep in sweeps:
        varied = len({params_text(run.params) for run in sweep.runs}) > 1
        parts = [sweep.gpu_uuid or sweep.gpu] if several_cards else []
        if len(sweeps) > 1 or not varied:
            parts.append(sweep.workload)
        for run in sweep.runs:
            name = " ".join(filter(None, [*parts, params_text(run.params)] if varied else parts))
            curves.setdefault(name, Recorded(sweep.gpu or sweep.gpu_uuid or "recorded GPU", name)).runs.append(run)
    if wanted in curves:
        return curves[wanted]
    chosen = [name for name in curves if wanted is None or name.lower() == wanted.lower()]
    if len(chosen) != 1:
        problem = (
            f"has no workload {wanted!r}" if wanted else f"holds {len(curves)} workloads; add :WORKLOAD to its name"
        )
        raise InputError(f"{path} {problem}. {suggest(wanted or '', curves)}")
    return curves[chosen[0]]
