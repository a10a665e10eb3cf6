"""Which columns of a sweep table hold what."""

import re
from dataclasses import dataclass, field

from orchestrator.errors import InputError
from orchestrator.importing.cells import quantity
from orchestrator.importing.columns import (
    JOULES,
    MEGAHERTZ,
    QUANTITIES,
    SECONDS,
    WATTS,
    Column,
    Mapping,
    Scales,
    UnitSource,
    ask_for,
    column_name,
    listed,
)
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.timestamps import is_timestamp
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT, every_knob
from orchestrator.records import RESERVED_NAMES

MEASURES: dict[str, Scales] = {
    "time_s": SECONDS,
    "power_w": WATTS,
    "energy_j": JOULES,
    "rate": {},
    "achieved_mhz": MEGAHERTZ,
    "uncertainty_j": JOULES,
    "active_time_s": SECONDS,
    "active_energy_j": JOULES,
}
LABELS = ("workload", "gpu", "gpu_uuid", "repeat", "verdict", "flags", "status", "simulated")

_SET = "(target|set|applied|requested|locked)"
_CLOCK = "(clock|clk|freq|frequency)"
_GRAPHICS = f"((gpu|core|sm|graphics|gr)_)*(app_)?{_CLOCK}"
_MEMORY = f"(memory|mem)(_app)?_{_CLOCK}"
_MEAN = "(mean|average|avg)"
# Patterns for names as `column_name` spells them, the best first. A column named like its role comes before them all.
_NAMES = {
    GRAPHICS_CLOCK.name: (f"{_SET}_{_GRAPHICS}|{_GRAPHICS}_{_SET}", f"graphics|{_GRAPHICS}"),
    MEMORY_CLOCK.name: (f"{_SET}_{_MEMORY}|{_MEMORY}_{_SET}", _MEMORY, "memory"),
    POWER_LIMIT.name: ("(gpu_)?power_?(limit|cap)|cap|limit",),
    "time_s": ("time|run_?time|duration", f"({_MEAN}|exec|execution|elapsed|wall)_time|time_{_MEAN}|elapsed"),
    "power_w": (f"({_MEAN}_)?power", f"(({_MEAN}|gpu)_)*(power|pwr)(_draw|_usage)?(_{_MEAN})?"),
    "energy_j": ("energy", f"(({_MEAN}|gpu)_)+energy|energy_{_MEAN}", "total_energy"),
    "achieved_mhz": ("achieved",),
    "uncertainty_j": ("uncertainty",),
    "workload": ("app", "sweep"),
    "gpu": ("gpu_name|gpu_model",),
}
_LIKELY = {
    GRAPHICS_CLOCK.name: "^(?!.*mem).*(clock|clk|freq|mhz|core)",
    MEMORY_CLOCK.name: "mem.*(clock|clk|freq|mhz|f$)",
    POWER_LIMIT.name: r"limit|cap|tdp|tgp|^pl(?![a-z])",
    "time_s": "^(?!.*(stamp|/s|per.s)).*(time|latency|duration|elapsed|sec|_m?s$)",
    "rate": r"score|throughput|per.s|/s|fps|tps|tok.*s|flops|rate|speed|perf|bandwidth",
    "power_w": r"^(?!.*(limit|cap|per.w|/watt)).*(pow|pwr|watt|draw|[_(\[]w\b)",
    "energy_j": r"energy|joule|[_(\[]k?(j|wh)\b",
}


def all_roles() -> dict[str, Scales]:
    knobs = {
        knob.name: next((scales for scales in QUANTITIES if next(iter(scales)) == knob.unit), {})
        for knob in every_knob()
    }
    return knobs | MEASURES | {label: {} for label in LABELS}


def is_known(cell: str) -> bool:
    words = column_name(cell)[0]
    return cell in all_roles() or any(re.fullmatch(pattern, words) for names in _NAMES.values() for pattern in names)


@dataclass
class Roles:
    columns: dict[str, Column] = field(default_factory=dict)
    repeats: list[Column] = field(default_factory=list)
    params: list[int] = field(default_factory=list)
    others: list[int] = field(default_factory=list)
    """Metrics, and whatever may tell workloads apart."""
    exported: bool = False

    @property
    def knobs(self) -> list[Column]:
        return [self.columns[knob.name] for knob in every_knob() if knob.name in self.columns]


def likely(table: Delimited, role: str, among: list[int]) -> list[str]:
    """Columns of numbers whose names suggest a role. What was asked for comes before what was observed."""
    pattern = _LIKELY.get(role, re.escape(column_name(role)[0]))
    numeric = [
        i for i in among if any(quantity(cell, table.decimal_comma)[0] is not None for cell in table.examples(i))
    ]
    names = [table.names[i] for i in numeric if re.search(pattern, table.names[i].lower())]
    return sorted(names, key=lambda name: bool(re.search("std|min|max|peak|idle|cpu|actual|observed", name.lower())))


def _holds_moments(table: Delimited, index: int) -> bool:
    return any(is_timestamp(cell) or (quantity(cell)[0] or 0) > 1e9 for cell in table.examples(index))


def _by_name(table: Delimited, role: str, scales: Scales, free: list[int]) -> int | None:
    fitting = [i for i in free if table.stated_unit(i) in ("", *scales) or role in LABELS]
    tiers = [[i for i in fitting if column_name(table.names[i]) == column_name(role) and role != "rate"]]
    tiers += [[i for i in fitting if re.fullmatch(p, column_name(table.names[i])[0])] for p in _NAMES.get(role, ())]
    if role == "time_s":  # A "time" beside a "duration" is when the run began.
        tiers = [[i for i in tier if not _holds_moments(table, i)] for tier in tiers] + tiers
    found = next(filter(None, tiers), [])
    if len(found) > 1:
        names = [table.names[i] for i in found]
        raise InputError(f"{table.path} has more than one column for {role}. {ask_for(role, names)}")
    return found[0] if found else None


def find_roles(table: Delimited, mapping: Mapping) -> Roles:
    roles, known = Roles(exported={"sweep", "repeat", "verdict"} <= set(table.names)), all_roles()
    for role, choices in mapping.choices.items():
        columns = [table.chosen(role, choice, known[role]) for choice in choices]
        if role == "repeat":
            roles.repeats = columns
        elif len(columns) > 1:
            raise InputError(f"--column: {role} is given twice. Keep one.")
        elif columns:
            roles.columns[role] = columns[0]
    taken = {column.index for column in (*roles.columns.values(), *roles.repeats)}
    free = [i for i in range(len(table.names)) if i not in taken]
    # With a rate, a run's time and energy say only how long it was left running.
    settled = {*mapping.choices, *(("time_s", "energy_j") if "rate" in roles.columns else ())}
    for role, scales in known.items():
        if role in settled or not table.header:
            continue
        if roles.exported:  # Its own columns have exact names, and all others are the user's.
            name = "sweep" if role == "workload" else role
            own = name in RESERVED_NAMES or name not in (*LABELS, "rate")
            index = table.names.index(name) if own and name in table.names else None
        else:
            index = _by_name(table, role, scales, free)
        if index is not None and index in free:
            roles.columns[role] = table.column(role, index, scales)
            free.remove(index)
    free = [i for i in free if table.names[i] not in RESERVED_NAMES and not table.names[i].startswith("Unnamed")]
    free = [i for i in free if not table.header or table.header[i]]
    if roles.exported:
        roles.params = [i for i in free if i < table.names.index("repeat")]
    else:
        roles.params = [i for i in free if table.names[i].lower() in ("n", "gemm_size")]
    roles.others = [i for i in free if i not in roles.params]
    _require(table, roles)
    return roles


def _require(table: Delimited, roles: Roles) -> None:
    """Refuse a table that lacks a setting or a cost, saying how to name them."""
    have, problems = set(roles.columns), []

    def ask(*options: str) -> str:
        found = {role: names for role in options if (names := likely(table, role, roles.others))}
        asked = [ask_for(role, names) for role, names in found.items()]
        return " ".join(asked) or ask_for(options[0], [])

    if not roles.knobs:
        knobs = [knob.name for knob in every_knob()]
        problems.append(f"It lacks a setting ({', '.join(knobs)}). {ask(*knobs)}")
    if not have & {"power_w", "energy_j"}:
        problems.append(f"It lacks power_w or energy_j. {ask('power_w', 'energy_j')}")
    if not have & {"time_s", "rate", "energy_j"}:
        problems.append(f"It lacks time_s, or a rate: work per second, such as a score. {ask('time_s', 'rate')}")
    if {"rate", "time_s"} <= have:
        problems.append("A rate takes the place of time_s. Map only one of them.")
    if problems:
        columns = f"Its columns are {listed(table.names)}." if table.header else "Its columns go by their numbers."
        raise InputError("\n".join([f"{table.path} cannot be read as a sweep table. {columns}", *problems]))
    for column in roles.columns.values():
        if roles.exported and column.unit_from == UnitSource.ASSUMED:
            column.unit_from = UnitSource.FORMAT
