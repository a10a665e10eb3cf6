"""Which columns of a sweep table hold what."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.errors import InputError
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
    unit_named,
)
from orchestrator.importing.delimited import Delimited
from orchestrator.importing.timeline import SINCE_1970_S
from orchestrator.knobs import GRAPHICS_CLOCK, MEMORY_CLOCK, POWER_LIMIT, every_knob
from orchestrator.records import KNOBS, RESERVED_NAMES

MEASURES: dict[str, Scales] = {"time_s": SECONDS, "power_w": WATTS, "energy_j": JOULES, "rate": {}, "work": {}}
MEASURES |= {"uncertainty_j": JOULES, "active_time_s": SECONDS, "active_energy_j": JOULES}
SENSORS: dict[str, Scales] = {"achieved_mhz": MEGAHERTZ, "temperature_c": {}, "enforced_limit_w": WATTS}
"""Readings that explain a result. No table is refused over them, and they remain metrics too."""
LABELS = ("workload", "gpu", "gpu_uuid", "repeat", "verdict", "flags", "status", "simulated")

ASKED_FOR = ("(target|set|requested|locked)", "applied")
"""Words that mark a clock as a setting and not as a reading."""
_CLOCK = "(clock|clk|freq|frequency)"
_GRAPHICS = f"((gpu|core|sm|graphics|gr)_)*(app_)?{_CLOCK}"
_MEMORY = f"(memory|mem)(_app)?_{_CLOCK}"
_MEAN = "(mean|average|avg)"
# Patterns for names as `column_name` spells them, the best first. A column named like its role comes before them all.
_NAMES = {
    GRAPHICS_CLOCK.name: (*(f"{w}_{_GRAPHICS}|{_GRAPHICS}_{w}" for w in ASKED_FOR), f"graphics|{_GRAPHICS}|core_?f"),
    MEMORY_CLOCK.name: (*(f"{w}_{_MEMORY}|{_MEMORY}_{w}" for w in ASKED_FOR), _MEMORY, "memory|mem_?f"),
    POWER_LIMIT.name: ("(gpu_)?power_?(limit|cap)|cap|limit",),
    "time_s": ("time|run_?time|duration", f"({_MEAN}|exec|execution|elapsed|wall)_time|time_{_MEAN}|elapsed"),
    "power_w": (f"({_MEAN}_)?power", f"(({_MEAN}|gpu)_)*(power|pwr)(_draw|_usage)?(_{_MEAN})?"),
    "energy_j": ("energy", f"(({_MEAN}|gpu)_)+energy|energy_{_MEAN}", "total_energy"),
    "achieved_mhz": (f"({_MEAN}|actual|achieved)_{_GRAPHICS}|{_GRAPHICS}_({_MEAN}|actual)",),
    # A bare "temperature" can be a language model's.
    "temperature_c": (f"(({_MEAN}|gpu|core)_)*(temp(_c)?|temperature_c)|(({_MEAN}|gpu)_)+temperature|temperature_gpu",),
    "workload": ("app", "sweep"),
    "gpu": ("gpu_name|gpu_model",),
    "gpu_uuid": ("uuid",),
}
_WHOLE_RUN = f"(total|e_2_e|end_to_end|train|training|inference|kernel|compute|{_MEAN})"
_OTHER_TIMES = (f"({_WHOLE_RUN}_?)*(latency|time|run_?time|duration)(_{_WHOLE_RUN})?|window",)
"""Names that give the time of a table which has no other way to it."""
_WORK = "tok(en)?s?|t|im(g|age)s?|samples?|it(er(ation)?)?s?|steps?|frames?|req(uest)?s?|items?|queries|[kmg]h|[gt]flop"
_PLAIN_RATE = re.compile(
    rf"(.*[^a-z])?(({_WORK})[ _]?(/|per[ _])s(ec(ond)?)?|throughput|hash.?rate|[ft]ps|[gt]flops)\W*"
)
_NOT_THE_MEAN = re.compile("std|min|max|peak|idle|cpu|p\\d\\d")
_LIKELY = {
    GRAPHICS_CLOCK.name: "^(?!.*mem).*(clock|clk|freq|mhz|core)",
    MEMORY_CLOCK.name: "mem.*(clock|clk|freq|mhz|f$)",
    POWER_LIMIT.name: r"limit|cap|tdp|tgp|^pl(?![a-z])",
    "time_s": "^(?!.*(stamp|/s|per.s)).*(time|latency|duration|elapsed|sec|_m?s$)",
    "rate": r"^(?!.*(joule|watt|/[jw]\b)).*"
    r"(score|throughput|per.s|/s|[ft]ps|tok\w*_s(ec)?$|flops|rate(?!d)|speed|perf|bandwidth)",
    "work": r"^(?!.*(/|per.|rate(?!d)|time|latency|joule|energy|_m?s$|max|limit|prompt|input)).*"
    r"(tokens|images|samples|iter(ation)?s|steps|frames|requests|items|ops|completed|work)",
    "power_w": r"^(?!.*(limit|cap|per.w|/w)).*(pow|pwr|watt|draw|[ _(\[]w\b)",
    "energy_j": r"^(?!.*(per.|/)j).*(energy|joule|[_(\[]k?(j|wh)\b)",
}
_RANGE = re.compile(r"\d ?(?:[-\u2013~/]|to) ?\d|^[~\u2248]")
_LAST_RESORTS: Sequence[tuple[str, list[set[str]]]] = (
    (POWER_LIMIT.name, []),
    ("power_w", [{"energy_j"}]),
    ("time_s", [{"rate", "power_w"}, {"power_w", "energy_j"}]),
    ("rate", [{"time_s"}, {"energy_j"}, {"work"}]),
)
"""Each role, with the sets of others that make it needless."""
MOST_LEVELS = 256
HIGHEST_GHZ = 4


def all_roles() -> dict[str, Scales]:
    knobs = {k.name: next((scales for scales in QUANTITIES if scales.get(k.unit) == 1), {}) for k in every_knob()}
    return knobs | MEASURES | SENSORS | {label: {} for label in LABELS}


def is_known(cell: str) -> bool:
    words = column_name(cell)[0]
    return cell in all_roles() or any(re.fullmatch(pattern, words) for names in _NAMES.values() for pattern in names)


@dataclass
class Roles:
    columns: dict[str, Column]
    repeats: list[Column]
    params: list[int]
    others: list[int]
    """Metrics, and whatever may tell workloads apart."""
    exported: bool
    reserved: list[int]
    """Columns named like one of a run's own. They cannot be metrics, but may tell workloads apart."""

    @property
    def knobs(self) -> list[Column]:
        return [self.columns[knob.name] for knob in every_knob() if knob.name in self.columns]


def are_levels(values: Iterable[float]) -> bool:
    """Whether these count a card's settings, as P-states do, and are no clocks or watts in any unit."""
    distinct = set(values)
    is_small = len(distinct) > 2 and all(value.is_integer() and 0 <= value < MOST_LEVELS for value in distinct)
    return is_small and min(distinct) <= 1 and (0 in distinct or max(distinct) > HIGHEST_GHZ)


def levels_text(name: str, values: Sequence[float]) -> str:
    return (
        f"{name!r} holds {min(values):g} to {max(values):g}, which are numbers of levels and no setting. Replace each "
        "by its clock or its watts."
    )


def _sampled(table: Delimited, index: int) -> list[float]:
    return list(table.numbers_in(row[index] for row in table.sample() if index < len(row)))


def likely(table: Delimited, role: str, among: list[int]) -> list[str]:
    """Columns of numbers whose names suggest a role. What was asked for comes before what was observed."""
    pattern, scales = _LIKELY.get(role, re.escape(column_name(role)[0])), all_roles()[role]

    def fits(i: int) -> bool:
        unit = unit_named(table.stated_unit(i))
        return table.has_numbers(i) and (not scales or not unit or unit in scales)

    names = [table.names[i] for i in among if re.search(pattern, table.names[i].lower()) and fits(i)]
    if role == "time_s":
        names = [name for name in names if not _PLAIN_RATE.fullmatch(name.lower())]
    return sorted(
        names, key=lambda name: bool(_NOT_THE_MEAN.search(name.lower()) or re.search("actual|observed", name.lower()))
    )


def is_plain_rate(table: Delimited, index: int) -> bool:
    """By its name, or by the unit beside its numbers."""
    texts = (table.names[index], table.stated_unit(index))
    return any(_PLAIN_RATE.fullmatch(text.lower()) for text in texts) and table.has_numbers(index)


def _only_plain(table: Delimited, role: str, free: list[int]) -> list[int]:
    """The one column that can fill a role which the table cannot do without, if its name or unit leaves no doubt."""
    if role == "time_s":
        found = table.named(_OTHER_TIMES, lambda i: i in free and table.stated_unit(i) in SECONDS)
    elif role == "rate":
        found = [i for i in free if is_plain_rate(table, i)]
    else:
        names = [name for name in likely(table, role, free) if not _NOT_THE_MEAN.search(name.lower())]
        names = [name for name in names if "enforced" not in name.lower()]
        found = [i for i in map(table.names.index, names) if table.stated_unit(i) in WATTS]
        found = [i for i in found if role == "power_w" or len(set(_sampled(table, i))) > 1]
    return found if len(found) == 1 else []


def _by_name(table: Delimited, role: str, scales: Scales, free: list[int]) -> list[int]:
    def fits(i: int) -> bool:
        if table.names[i].lower() == "uuid":  # It could also be a run's.
            return i in free and all(cell.startswith("GPU-") for cell in table.examples(i))
        if role in KNOBS and any(map(_RANGE.search, table.examples(i))):  # what the card did, and no setting
            return False
        return i in free and (not scales or table.stated_unit(i) in ("", *scales))

    def is_duration(i: int) -> bool:
        """A "time" beside a "duration" can be when the run began."""
        return fits(i) and 0 < max(table.numbers_in(table.examples(i)), default=0) < SINCE_1970_S[0]

    words, unit = column_name(role)
    own = (
        []
        if role in ("rate", "work")
        else table.named([words], lambda i: fits(i) and column_name(table.names[i])[1] == unit)
    )
    patterns = _NAMES.get(role, ())
    if role == "time_s" and (found := list(filter(is_duration, own)) or table.named(patterns, is_duration)):
        return found
    return own or table.named(patterns, fits)


def _in_export(table: Delimited, role: str, free: list[int]) -> list[int]:
    """An export's own columns have exact names, and all others are the user's."""
    name = "sweep" if role == "workload" else role
    return [
        i for i in free if table.names[i] == name and (name in RESERVED_NAMES or name not in (*LABELS, "rate", "work"))
    ][:1]


def _needs_them(table: Delimited, columns: dict[str, Column], free: list[int]) -> bool:
    """Whether the power can only come from energy over time."""
    return "power_w" not in columns and not _by_name(table, "power_w", WATTS, free) + _only_plain(
        table, "power_w", free
    )


def find_roles(table: Delimited, mapping: Mapping) -> Roles:
    exported = {"sweep", "repeat", "verdict"} <= set(table.names)
    mapped = table.mapped(mapping, repeatable=("repeat",))
    taken = {column.index for chosen in mapped.values() for column in chosen}
    free = [i for i in range(len(table.names)) if i not in taken]
    repeats = mapped.pop("repeat", [])
    columns = {role: chosen[0] for role, chosen in mapped.items() if chosen}
    problems = []
    for role, scales in all_roles().items():
        found = _in_export(table, role, free) if exported else _by_name(table, role, scales, free)
        # With a rate, a run's time and energy say only how long it was left running, and at what power.
        is_needless = role in ("time_s", "energy_j") and "rate" in columns and not _needs_them(table, columns, free)
        if role in mapping or is_needless or not found:
            continue
        if len(found) > 1 and role not in SENSORS:
            problems.append(f"It has more than one column for {role}. {ask_for(role, [table.names[i] for i in found])}")
        columns[role] = table.column(role, found[0])
        if role not in SENSORS:
            free.remove(found[0])
        if exported and columns[role].assumed:
            columns[role].unit_from = UnitSource.FORMAT
    for role, enough in () if exported else _LAST_RESORTS:
        is_lacking = role not in {*mapping, *columns} and not any(roles <= columns.keys() for roles in enough)
        for index in _only_plain(table, role, free) if is_lacking else ():
            columns[role] = table.column(role, index)
            free.remove(index)
    reserved = [] if exported else [i for i in free if table.names[i] in RESERVED_NAMES]
    free = [i for i in free if table.names[i] not in RESERVED_NAMES and not table.names[i].startswith("Unnamed")]
    free = [i for i in free if not table.header or any(table.header[i : i + 1])]
    if exported:
        params = [i for i in free if i < table.names.index("repeat")]
    else:
        params = [i for i in free if table.names[i].lower() in ("n", "gemm_size")]
    roles = Roles(columns, repeats, params, [i for i in free if i not in params], exported, reserved)
    if problems := problems + _lacking(table, roles):
        raise InputError("\n".join([f"{table.path} cannot be read as a sweep table. {table.overview()}", *problems]))
    return roles


def _lacking(table: Delimited, roles: Roles) -> list[str]:
    """A table needs a setting and a cost. For each that it lacks, how to name it."""
    knobs = [knob.name for knob in every_knob()]
    needs = (
        (f"a setting ({', '.join(knobs)})", knobs),
        ("power_w or energy_j", ["power_w", "energy_j"]),
        ("time_s, or a rate: work per second, such as a score", ["time_s", "rate", "energy_j"]),
    )
    problems, have = [], set(roles.columns)
    for need, options in needs:
        if have.isdisjoint(options):
            asked = [text for role in options if (text := _offer(table, role, roles.others))]
            problems.append(f"It lacks {need}. {' '.join(asked) or ask_for(options[0], [])}")
    if {"rate", "work"} <= have or {"rate", "time_s", "power_w"} <= have:
        problems.append("A rate takes the place of time_s and work. Map only one of them.")
    if "work" in have and "time_s" not in have and not {"power_w", "energy_j"} <= have:
        problems.append(f"The work needs the time in which it was done. {ask_for('time_s', [])}")
    return problems


def _offer(table: Delimited, role: str, among: list[int]) -> str | None:
    """The flag that would fill a role, unless what it would read is no such thing."""
    values = {name: _sampled(table, table.names.index(name)) for name in likely(table, role, among)}
    levels = [name for name in values if role in KNOBS and are_levels(values[name])]
    if names := [name for name in values if name not in levels]:
        return ask_for(role, names)
    return levels_text(levels[0], values[levels[0]]) if levels else None
