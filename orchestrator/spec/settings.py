"""From a spec's axes, or from --clock, --memory and --cap, to the settings that they name on given GPUs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from orchestrator.errors import InputError, KnobError, suggest
from orchestrator.gpu.writes import avoided_by
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import (
    GRAPHICS_CLOCK,
    LOCKS,
    MEMORY_CLOCK,
    POWER_LIMIT,
    Chosen,
    Knob,
    Range,
    every_knob,
    knob_named,
)
from orchestrator.records import Setting
from orchestrator.spec.axes import UNSET, Axes, Axis, Term
from orchestrator.spec.fields import MOST_POINTS, steps
from orchestrator.validation import validate

DECIMALS = 3
"""Kept of a value that need not be one of a list. For a limit these are the driver's milliwatts."""
FEWEST_STEPS = 12
"""A range that sweepctl chooses has about this many steps at least, so that a small card's cap is worth searching."""
FLAGS = {GRAPHICS_CLOCK.name: "--clock", MEMORY_CLOCK.name: "--memory", POWER_LIMIT.name: "--cap"}


@dataclass
class Resolved:
    settings: list[Setting] = field(default_factory=list)
    snapped: dict[str, dict[float, int]] = field(default_factory=dict)
    """For each knob, the values that were asked for and the card's nearest."""


def refuse_if_many(points: int) -> None:
    if points > MOST_POINTS:
        raise InputError(
            f"sweep: {points:,} points are more than the limit of {MOST_POINTS:,}. Use larger steps or fewer values."
        )


def _label(gpus: Sequence[GpuInfo]) -> str:
    return str(gpus[0]) if len(gpus) == 1 else f"the group of GPUs {', '.join(str(gpu.index) for gpu in gpus)}"


def common_range(knob: Knob, gpus: Sequence[GpuInfo], chosen: Chosen) -> Range | None:
    """What all these GPUs allow."""
    ranges = [allowed for gpu in gpus if (allowed := knob.allowed(gpu, chosen)) is not None]
    if len(ranges) < len(gpus):
        return None
    reachable = min((one.reachable for one in ranges if one.reachable is not None), default=None)
    if ranges[0].listed:
        listed = tuple(sorted(set.intersection(*(set(one.listed) for one in ranges))))
        return Range(listed[0], listed[-1], listed, reachable=reachable) if listed else None
    low, high = max(one.low for one in ranges), min(one.high for one in ranges)
    return Range(low, high, step=ranges[0].step, reachable=reachable) if low <= high else None


def can_sweep(knob: Knob, gpus: Sequence[GpuInfo]) -> bool:
    allowed = common_range(knob, gpus, {})
    return allowed is not None and allowed.low < allowed.high and all(knob.control_on(gpu) for gpu in gpus)


def widest_axis(knob: Knob, gpus: Sequence[GpuInfo], low: float | None, high: float | None) -> Axis | None:
    """The values within these bounds, up to the one found. None if that leaves nothing to choose."""
    allowed = common_range(knob, gpus, {})
    if allowed is None or not can_sweep(knob, gpus):
        return None
    first = allowed.low if low is None else max(low, allowed.low)
    last = min(value for value in (allowed.high, high, *map(knob.found, gpus)) if value is not None)
    if allowed.listed:
        inside = [value for value in allowed.listed if first <= value <= last]
        return [{"from": inside[0], "to": inside[-1], "step": None}] if len(inside) > 1 else None
    step = min(allowed.step, math.ceil((last - first) / FEWEST_STEPS))
    return [{"from": first, "to": last, "step": step}] if first < last else None


def _lacking(knob: Knob, gpus: Sequence[GpuInfo], cause: str) -> KnobError:
    others = [other.name for other in every_knob() if other is not knob and can_sweep(other, gpus)]
    if not others:
        return KnobError(cause, "It has no other knob: sweep parameters only.", knob.name)
    flags = [FLAGS.get(name, name) for name in others]
    return KnobError(cause, f"Sweep {' or '.join(others)} instead.", knob.name, f"Use {' or '.join(flags)} instead.")


def _check_controls(knob: Knob, gpus: Sequence[GpuInfo], mechanism: str) -> None:
    for gpu in gpus:
        best = knob.control_on(gpu)
        if best is None:
            ways = " or ".join(control.label for control in knob.controls)
            raise _lacking(knob, gpus, f"{gpu} and its driver offer no {ways}")
        if mechanism == "lock" and best not in LOCKS and LOCKS & knob.controls.keys():
            raise InputError(f'sweep.mechanism: {gpu} cannot lock its {knob.label}. Use "auto" or "application".')
        if knob.control_on(gpu, avoided_by(mechanism)) is None:
            raise KnobError(f"this needs application clocks, which {gpu} lacks", 'Use "auto".', knob.name)


@dataclass
class _Expansion:
    """Turns one knob's axis into numbers."""

    knob: Knob
    gpus: Sequence[GpuInfo]
    low: float
    high: float
    """A number outside these is a mistake. One inside may still be snapped a long way, at a low memory clock."""

    def values(self, axis: Axis, allowed: Range) -> list[float]:
        every: list[float] = list(allowed.listed) or [*steps(allowed.low, allowed.high, allowed.step), allowed.high]
        top = every[-1] if allowed.reachable is None else allowed.reachable
        ends = {"min": every[0], "max": top}
        values: list[float] = []
        for item in axis:
            if not isinstance(item, dict):
                values.append(self._number(item, ends))
                continue
            first, last = self._number(item["from"], ends), self._number(item["to"], ends)
            if item.get("step") is None:
                values += [value for value in every if min(first, last) <= value <= max(first, last)] or [first]
            else:
                values += steps(first, last, self._amount(item["step"]))
            refuse_if_many(len(values))
        return values

    def _amount(self, term: Term) -> float:
        if not isinstance(term, str):
            return term
        found = min(value for gpu in self.gpus if (value := self.knob.found(gpu)) is not None)
        return found * float(term.removesuffix("%")) / 100

    def _number(self, term: Term, ends: dict[str, float]) -> float:
        if isinstance(term, str) and term in ends:
            return ends[term]
        value = self._amount(term)
        if not self.low <= value <= self.high:
            asked = f"{term} ({value:g})" if isinstance(term, str) else f"{value:g}"
            of_what = f"100% is the present {self._amount('100%'):g}, after any hold. " if isinstance(term, str) else ""
            raise KnobError(
                f"{asked} is outside the {self.low:g} to {self.high:g} that {_label(self.gpus)} allows",
                f'{of_what}Choose within that range, or write "min" or "max".',
                self.knob.name,
            )
        return value


def _nearest(listed: Sequence[int], wanted: float) -> int:
    i = bisect_left(listed, wanted)
    return min(listed[max(0, i - 1) : i + 1], key=lambda value: abs(value - wanted))


def _values_by_context(
    knob: Knob, axis: Axis, gpus: Sequence[GpuInfo], contexts: set[float | None], resolved: Resolved
) -> dict[float | None, list[float]]:
    """A knob's values at each value of the knob that it depends on."""
    ranges = {}
    for context in contexts:
        chosen = {} if knob.depends_on is None or context is None else {knob.depends_on.name: context}
        if (allowed := common_range(knob, gpus, chosen)) is not None:
            ranges[context] = allowed
    if not ranges:
        raise _lacking(knob, gpus, f"{_label(gpus)} has no adjustable {knob.label}")
    low, high = min(one.low for one in ranges.values()), max(one.high for one in ranges.values())
    values: dict[float | None, list[float]] = {}
    for context, allowed in ranges.items():
        try:
            asked = _Expansion(knob, gpus, low, high).values(axis, allowed)
        except ValueError as error:
            raise KnobError(f"{error}.", knob=knob.name) from None
        if allowed.listed:
            nearest = {value: _nearest(allowed.listed, value) for value in asked}
            moved = {value: listed for value, listed in nearest.items() if value != listed}
            resolved.snapped.setdefault(knob.name, {}).update(moved)
            values[context] = sorted(set(nearest.values()))
        else:
            values[context] = sorted({round(float(value), DECIMALS) for value in asked})
    return values


def _in_order(swept: Sequence[Knob]) -> list[Knob]:
    """Each knob after the one that it depends on."""
    ordered = []
    for knob in swept:
        if knob.depends_on is not None and knob.depends_on in swept:
            ordered.append(knob.depends_on)
        ordered.append(knob)
    return list(dict.fromkeys(ordered))


def resolve(section: Axes, gpus: Sequence[GpuInfo], combinations: int) -> Resolved:
    """Every setting of the grid. The order is part of a stored sweep, whose seed shuffles this very list."""
    axes, resolved = section.axes(), Resolved()
    grid: list[dict[str, float]] = [{}]
    for knob in _in_order(list(axes)):
        contexts = [None if knob.depends_on is None else chosen.get(knob.depends_on.name) for chosen in grid]
        axis = [item for item in axes[knob] if item != UNSET]
        values = _values_by_context(knob, axis, gpus, set(contexts), resolved)
        _check_controls(knob, gpus, section.mechanism)
        refuse_if_many(combinations * sum(len(values.get(context, ())) for context in contexts))
        left_alone = grid if UNSET in axes[knob] else []
        grid = left_alone + [
            chosen | {knob.name: value}
            for chosen, context in zip(grid, contexts, strict=True)
            for value in values.get(context, ())
        ]
    resolved.settings = [Setting.of(chosen) for chosen in grid if chosen]
    return resolved


def nearest_recorded(wanted: Sequence[Setting], recorded: Sequence[Setting]) -> list[Setting]:
    """The nearest recorded setting to each wanted one. A knob that is left alone stays at its top value."""
    tops: dict[Knob, float] = {}
    for setting in recorded:
        for knob, value in setting.items():
            tops[knob] = max(value, tops.get(knob, value))

    def position(setting: Setting) -> list[float]:
        values = tops | {knob: value for knob, value in setting.items() if knob in tops}
        return [values[knob] / (abs(top) or 1) for knob, top in tops.items()]

    positions = {setting: position(setting) for setting in recorded}

    def nearest(setting: Setting) -> Setting:
        if setting in positions:
            return setting
        aim = position(setting)
        return min(recorded, key=lambda other: sum(abs(a - b) for a, b in zip(aim, positions[other], strict=True)))

    return list(dict.fromkeys(map(nearest, wanted)))


@contextmanager
def in_flags() -> Iterator[None]:
    """The checks are a sweep's and name the keys of its spec, which someone who typed flags has never seen."""
    try:
        yield
    except KnobError as error:
        raise error.for_flag(FLAGS.get(error.knob, error.knob)) from None


def one_setting(
    written: Mapping[str, object],
    gpus: Sequence[GpuInfo],
    warn: Callable[[str], None] = lambda _: None,
    mechanism: str = "auto",
) -> Setting:
    """`written` has, by the names of the knobs, one value each as a spec takes it: 1200, "1.2GHz", "70%" or "max"."""
    given = {name: value for name, value in written.items() if value is not None}
    known = [knob.name for knob in every_knob()]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"setting: {unknown[0][:60]!r} is not a knob. {suggest(unknown[0], known)}")
    with in_flags():
        section = validate(Axes, given | {"mechanism": mechanism}, "The setting", FLAGS)
        for knob, axis in section.axes().items():
            if len(axis) != 1 or isinstance(axis[0], dict):
                raise KnobError("give one value", "To try several, use `sweepctl run`.", knob.name)
        resolved = resolve(section, gpus, combinations=1)
    for name, moved in resolved.snapped.items():
        knob = knob_named(name)
        for asked, nearest in moved.items():
            warn(f"{gpus[0]} has no {knob.label} of {asked:g} {knob.unit}; its nearest is {nearest} {knob.unit}.")
    return resolved.settings[0] if resolved.settings else Setting()
