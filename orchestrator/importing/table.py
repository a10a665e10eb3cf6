"""Sweeps recorded as a table: one row for each run, as other studies publish them or as `export` writes them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.errors import InputError, suggest
from orchestrator.importing.sheet import Sheet, column_name
from orchestrator.records import RESERVED_NAMES, Run, Scalar, params_text
from orchestrator.units import finite

MOST_ROWS = 500_000
_MHZ = {"mhz": 1.0, "ghz": 1000}
_W = {"w": 1, "mw": 1e-3, "kw": 1000}
FIELDS: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    "graphics_mhz": (("graphics", "graphics_clock", "clock", "core_clock", "sm_clock", "freq", "frequency"), _MHZ),
    "memory_mhz": (("memory", "memory_clock", "mem_clock"), _MHZ),
    "power_limit_w": (("power_limit", "power_cap", "cap", "limit"), _W),
    "time_s": (("time", "runtime", "run_time", "duration"), {"s": 1, "ms": 1e-3, "us": 1e-6}),
    "power_w": (("power", "mean_power", "average_power", "avg_power"), _W),
    "energy_j": (("energy",), {"j": 1, "mj": 1e-3, "kj": 1000, "wh": 3600}),
    "achieved_mhz": (("achieved",), _MHZ),
    "uncertainty_j": (("uncertainty",), {"j": 1}),
}
LABELS = (
    "gpu",
    "workload",
    "app",
    "sweep",
    "gpu_uuid",
    "verdict",
    "flags",
    "status",
    "simulated",
    "baseline",
    "repeat",
)
_BLANK = ("", "-", "n/a", "[n/a]", "#n/a", "na", "nan", "null", "none")


@dataclass
class Recorded:
    gpu: str
    workload: str
    runs: list[Run] = field(default_factory=list)
    simulated: bool = False


def _role(cell: str) -> str | None:
    name, unit = column_name(cell)
    roles = (role for role, (names, units) in FIELDS.items() if name in names and unit in ("", *units))
    return name if name in LABELS and not unit else next(roles, None)


def scalar(text: str) -> Scalar:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    return number if "_" not in text and (number := finite(text)) is not None else re.sub(r"^'(?=[=+\-@])", "", text)


def complete(recorded: Recorded, gemm_size: int | None = None) -> None:
    """Number the repeats, derive what follows from the rest, and name a baseline."""
    counts: Counter[str] = Counter()
    groups: dict[str, list[Run]] = {}
    for run in recorded.runs:
        key = run.point.key
        run.repeat, counts[key] = counts[key], counts[key] + 1
        run.energy_j = run.energy_j or (run.time_s and run.power_w and run.time_s * run.power_w)
        run.power_w = run.power_w or (run.energy_j and run.time_s and run.energy_j / run.time_s)
        run.time_s = run.time_s or None
        if run.energy_j is None:
            run.verdict, run.flags = "invalid", sorted({*run.flags, "energy_missing"})
        size = gemm_size or finite(run.params.get("gemm_size"))
        if size and run.time_s:
            run.metrics["gflops"] = 2 * size**3 / run.time_s / 1e9
        groups.setdefault(params_text(run.params), []).append(run)
    for runs in groups.values():
        top = max((r.setting for r in runs), key=lambda s: (s.untouched, *(v or 1e9 for v in (s[1], s[2], s[0]))))
        for run in runs:
            run.baseline = run.setting == top


class _Columns:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet, header = sheet, sheet.header or []
        roles = [_role(cell) for cell in header]
        # An export's own columns have exact names, and its parameters come before `repeat`.
        exported = {"sweep", "repeat", "verdict"} <= set(header)
        if exported:
            roles = [cell if cell in RESERVED_NAMES else None for cell in header]
        self._at = {role: roles.index(role) for role in roles if role}
        self._units = {role: column_name(header[at])[1] for role, at in self._at.items()}
        if twice := [role for role in self._at if roles.count(role) > 1]:
            raise InputError(f"{sheet.path} has more than one column for {twice[0]}. Keep one.")
        others = {i: cell for i, cell in enumerate(header) if not roles[i] and cell and cell not in RESERVED_NAMES}
        self._params = {
            i: cell
            for i, cell in others.items()
            if (i < self._at["repeat"] if exported else cell.lower() in ("n", "gemm_size"))
        }
        self._metrics = {
            i: cell for i, cell in others.items() if i not in self._params and not cell.startswith("Unnamed")
        }
        if not {"graphics_mhz", "memory_mhz", "power_limit_w"} & set(self._at) or not (
            "energy_j" in self._at or {"time_s", "power_w"} <= set(self._at)
        ):
            raise InputError(
                f"{sheet.path} is not a sweep table. It needs a header with graphics_mhz, memory_mhz or power_limit_w, "
                "and with energy_j, or time_s and power_w. For logs, import their folder with --pattern."
            )

    def text(self, cells: list[str], *roles: str) -> str:
        return next((cells[self._at[r]] for r in roles if r in self._at and self._at[r] < len(cells)), "")

    def _number(self, line: int, cells: list[str], role: str) -> float | None:
        cell, scales = self.text(cells, role), FIELDS[role][1]
        if cell.lower() in _BLANK:
            return None
        value, unit = self._sheet.quantity(cell)
        if (
            value is None
            or not 0 <= value < 1e9 * (1e6 if role.endswith(("_j", "_s")) else 1)
            or unit not in ("", *scales)
        ):
            raise InputError(
                f"{self._sheet.path}, line {line}: {cell[:40]!r} is not a value for {role}. Mend or empty it."
            )
        return value * scales.get(unit or self._units[role], 1) or None

    def take_units(self, cells: list[str]) -> bool:
        """Whether this row gives the columns' units. If so, they apply from here on."""
        given = {role: unit for role in FIELDS if (unit := self.text(cells, role).strip("[]() ").lower())}
        if not given or not all(unit in FIELDS[role][1] for role, unit in given.items()):
            return False
        self._units |= given
        return True

    def run(self, line: int, cells: list[str]) -> Run:
        run = Run(energy_source="imported", executions=1, id=line)
        for role in FIELDS:
            value = self._number(line, cells, role)
            setattr(run, role, round(value) if value and role in ("graphics_mhz", "memory_mhz") else value)
        run.params = {name: scalar(cells[i]) for i, name in self._params.items() if i < len(cells) and cells[i]}
        numbers = {name: self._sheet.quantity(cells[i])[0] for i, name in self._metrics.items() if i < len(cells)}
        run.metrics = {name: value for name, value in numbers.items() if value is not None}
        run.flags = list(filter(None, self.text(cells, "flags").split(";")))
        verdict = self.text(cells, "verdict").lower()
        run.verdict = verdict if verdict in ("suspect", "invalid") else "valid"
        return run


def read_table(path: Path, gemm_size: int | None = None) -> list[Recorded]:
    sheet = Sheet(path, lambda cells: sum(_role(cell) is not None for cell in cells))
    columns, sweeps = _Columns(sheet), dict[tuple[str, str], Recorded]()
    for count, (line, cells) in enumerate(sheet.rows()):
        if count >= MOST_ROWS:
            raise InputError(f"{path} has more than {MOST_ROWS:,} rows, which is the limit. Split it by workload.")
        filled = list(filter(None, cells))
        remark = cells[0].startswith("#") or (len(filled) == 1 and sheet.quantity(filled[0])[0] is None)
        total = filled and filled[0].lower().rstrip(":") in ("total", "sum", "mean", "average")
        if remark or total or not filled or cells == sheet.header or columns.text(cells, "status") == "failed":
            continue
        if columns.take_units(cells):
            continue
        if any(cells[len(sheet.header or ()) :]):
            raise InputError(
                f"{path}, line {line}, has more cells than the header. Quote cells that hold the separator."
            )
        key = (columns.text(cells, "gpu", "gpu_uuid"), columns.text(cells, "workload", "app", "sweep") or path.stem)
        recorded = sweeps.setdefault((key[0].lower(), key[1]), Recorded(*key))
        recorded.runs.append(columns.run(line, cells))
        recorded.simulated |= columns.text(cells, "simulated").lower() == "true"
    if not sweeps:
        raise InputError(f"{path} has a header and no rows.")
    for recorded in sweeps.values():
        complete(recorded, gemm_size)
    return list(sweeps.values())


def one_sweep(sweeps: list[Recorded], wanted: str | None, path: Path) -> Recorded:
    """One curve of a table. Its name is the workload, or the parameters where those vary."""
    curves: dict[str, Recorded] = {}
    for sweep in sweeps:
        varied = len({params_text(run.params) for run in sweep.runs}) > 1
        for run in sweep.runs:
            parts = (sweep.gpu * (len({s.gpu for s in sweeps}) > 1), sweep.workload * (len(sweeps) > 1 or not varied))
            name = " ".join(filter(None, (*parts, params_text(run.params) * varied)))
            curves.setdefault(name, Recorded(sweep.gpu or "recorded GPU", name)).runs.append(run)
    chosen = [name for name in curves if name == wanted] or [
        n for n in curves if wanted is None or n.lower() == wanted.lower()
    ]
    if len(chosen) != 1:
        problem = (
            f"has no workload {wanted!r}" if wanted else f"holds {len(curves)} workloads; add :WORKLOAD to its name"
        )
        raise InputError(f"{path} {problem}. {suggest(wanted or '', curves)}")
    return curves[chosen[0]]
