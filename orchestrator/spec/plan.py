"""From a spec and the GPUs at hand to the points of a sweep."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError, suggest
from orchestrator.gpu.device import GpuInfo
from orchestrator.records import Params, Setting, params_key
from orchestrator.spec.builtins import builtin_combinations, builtin_metrics
from orchestrator.spec.fields import MOST_POINTS, steps
from orchestrator.spec.model import OBJECTIVES, RUN_FIGURES, Spec
from orchestrator.spec.rules import Rule
from orchestrator.spec.template import placeholders

POWER_STEP_W = 25.0


@dataclass
class Plan:
    spec: Spec
    gpus: list[GpuInfo]
    settings: list[Setting]
    """Without the baseline."""
    combinations: list[Params]
    snapped: dict[str, dict[float, int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def adaptive(self) -> bool:
        return self.spec.search.strategy == "adaptive" and bool(self.settings)

    @property
    def budget(self) -> int:
        knobs = sum(len(set(values)) > 1 for values in zip(*self.settings, strict=True))
        return min(len(self.settings), self.spec.search.budget or (8 if knobs < 2 else 12))

    @property
    def confirmations(self) -> int:
        return max(3, self.spec.repeats.min)

    @property
    def runs(self) -> int:
        """How many runs to expect. Repeats until a precision may add some; an adaptive search may need fewer."""
        grid = (len(self.settings) + 1) * self.spec.repeats.min
        return len(self.combinations) * (self.budget + 1 + 2 * self.confirmations if self.adaptive else grid)

    @property
    def least_time_s(self) -> float:
        protocol = self.spec.protocol
        return (self.runs + protocol.warmup_runs) * (protocol.settle_s + protocol.min_measure_s)

    @property
    def raised_limit(self) -> str | None:
        highest_w = max((setting.power_limit_w or 0 for setting in self.settings), default=0)
        for gpu in self.gpus:
            if gpu.power_limit_w and highest_w > gpu.power_limit_w:
                return f"sweep.power_limit_w: {highest_w:g} W is above the {gpu.power_limit_w:g} W found on {gpu}"
        return None


def _nearest(supported: Sequence[int], wanted: float) -> int:
    i = bisect_left(supported, wanted)
    return min(supported[max(0, i - 1) : i + 1], key=lambda clock: abs(clock - wanted))


def _expand(key: str, axis: list[Any], every: Sequence[float], reach: tuple[float, float], gpu: str) -> list[float]:
    """The values that an axis names. `every` serves ranges without a step; `reach` bounds the numbers."""

    def number(value: float | str) -> float:
        if isinstance(value, str):
            return every[0] if value == "min" else every[-1]
        if not reach[0] <= value <= reach[1]:
            raise InputError(
                f"sweep.{key}: {value:g} is outside the {reach[0]:g} to {reach[1]:g} that {gpu} allows. "
                'Choose within that range, or write "min" or "max".'
            )
        return value

    values: list[float] = []
    for item in axis:
        if not isinstance(item, dict):
            values.append(number(item))
            continue
        low, high = number(item["from"]), number(item["to"])
        try:
            within = [value for value in every if min(low, high) <= value <= max(low, high)]
            values += steps(low, high, item["step"]) if item.get("step") else within or [low]
        except ValueError as error:
            raise InputError(f"sweep.{key}: {error}.") from None
        _refuse_if_many(len(values))
    return values


def _refuse_if_many(points: int) -> None:
    if points > MOST_POINTS:
        raise InputError(
            f"sweep: {points:,} points are more than the limit of {MOST_POINTS:,}. Use larger steps or fewer values."
        )


def _common_clocks(gpus: list[GpuInfo]) -> dict[int, list[int]]:
    shared = {
        memory: sorted(set.intersection(*(set(gpu.clocks_mhz.get(memory, ())) for gpu in gpus)))
        for memory in gpus[0].clocks_mhz
    }
    return {memory: clocks for memory, clocks in shared.items() if clocks}


def _clock_pairs(plan: Plan, label: str) -> list[tuple[int | None, int | None]]:
    axes, gpus = plan.spec.sweep, plan.gpus
    if axes.graphics_mhz is None and axes.memory_mhz is None:
        return [(None, None)]
    key = "graphics_mhz" if axes.graphics_mhz else "memory_mhz"
    at_current = sorted(set.intersection(*(set(gpu.graphics_clocks()) for gpu in gpus)))
    clocks = _common_clocks(gpus)
    if not (clocks if axes.memory_mhz else at_current):
        raise InputError(f"sweep.{key}: {label} lists no clocks that can be set. Sweep power_limit_w instead.")
    for gpu in gpus:
        locks = (not axes.graphics_mhz or gpu.has_graphics_lock) and (not axes.memory_mhz or gpu.has_memory_lock)
        if axes.mechanism == "lock" and not locks:
            raise InputError(f'sweep.mechanism: {gpu} cannot lock these clocks. Use "auto" or "application".')
        if (axes.mechanism == "application" or not locks) and gpu.application_clocks_mhz is None:
            raise InputError(f"sweep.{key}: this needs application clocks, which {gpu} lacks. Leave the key out.")

    def snap(key: str, axis: list[Any], supported: list[int], reach: list[int]) -> list[int]:
        values = _expand(key, axis, supported, (min(reach), max(reach)), label)
        found = {value: _nearest(supported, value) for value in values}
        plan.snapped.setdefault(key, {}).update({asked: got for asked, got in found.items() if asked != got})
        return sorted(set(found.values()))

    memories = snap("memory_mhz", axes.memory_mhz, sorted(clocks), list(clocks)) if axes.memory_mhz else []
    if axes.graphics_mhz is None:
        return [(None, memory) for memory in memories]
    ladders: dict[int | None, list[int]] = {memory: clocks[memory] for memory in memories} or {None: at_current}
    reach = [clock for ladder in ladders.values() for clock in ladder]
    return [(g, m) for m, ladder in ladders.items() for g in snap("graphics_mhz", axes.graphics_mhz, ladder, reach)]


def _limits(plan: Plan, label: str) -> Sequence[float | None]:
    axis = plan.spec.sweep.power_limit_w
    if axis is None:
        return [None]
    if not all(gpu.min_limit_w and gpu.max_limit_w and gpu.power_limit_w for gpu in plan.gpus):
        raise InputError(f"sweep.power_limit_w: {label} has no adjustable power limit. Sweep graphics_mhz instead.")
    low, high = max(gpu.min_limit_w or 0 for gpu in plan.gpus), min(gpu.max_limit_w or 0 for gpu in plan.gpus)
    every = [*steps(low, high, POWER_STEP_W), high]
    return sorted({round(value, 3) for value in _expand("power_limit_w", axis, every, (low, high), label)})


def _combinations(spec: Spec, gpus: list[GpuInfo]) -> list[Params]:
    swept, workload = spec.sweep.params, spec.workload
    _refuse_if_many(math.prod(map(len, swept.values())))
    fixed = workload.params if workload else {}
    combinations = [fixed | dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]
    if workload and workload.builtin:
        if len(gpus) > 1:
            raise InputError("together: a built-in workload uses one GPU. Leave `together` out for one sweep each.")
        combinations = builtin_combinations(workload.builtin, combinations, gpus[0])
    return list({params_key(params): params for params in combinations}.values())


def _check_names(spec: Spec) -> None:
    """Rules and the goal may only name what the runs will have."""
    workload = spec.workload
    if workload is None:
        return
    metrics = spec.metric_names() | builtin_metrics(workload.builtin or [])
    known = {*metrics, *RUN_FIGURES, *spec.sweep.params, *workload.params}
    for key, rules in (("workload.valid_if", workload.valid_if), ("goal.require", spec.goal.require)):
        for name in {name for rule in rules for name in Rule(rule).names} - known:
            raise InputError(f"{key}: there is no metric {name!r}. {suggest(name, known)}")
    if spec.goal.objective not in (goals := {*OBJECTIVES, *metrics}):
        raise InputError(f"goal: there is no metric {spec.goal.objective!r}. {suggest(spec.goal.objective, goals)}")


def make_plan(spec: Spec, gpus: list[GpuInfo], recorded: Sequence[Setting] | None = None) -> Plan:
    """Plan one sweep on these GPUs together. A replay can offer only its `recorded` settings."""
    label = str(gpus[0]) if len(gpus) == 1 else f"the group of GPUs {', '.join(str(gpu.index) for gpu in gpus)}"
    if spec.workload is None and recorded is None:
        raise InputError('workload: the spec needs a [workload] with `command = […]` or `builtin = "gemm"`.')
    plan = Plan(spec, gpus, [], _combinations(spec, gpus))
    _check_names(spec)
    pairs, limits = _clock_pairs(plan, label), _limits(plan, label)
    _refuse_if_many(len(pairs) * len(limits) * len(plan.combinations))
    plan.settings = [Setting(*pair, limit) for pair in pairs for limit in limits if spec.changes_settings]
    if recorded is not None:
        plan.settings = _on_record(plan.settings, recorded) if spec.changes_settings else list(recorded)

    if plan.raised_limit:
        plan.warnings.append(f"{plan.raised_limit}; make sure that its power supply and cooling allow that.")
    if spec.workload and spec.workload.command:
        for name in set(spec.sweep.params) - placeholders(spec.workload.templates()):
            plan.warnings.append(f"sweep.params.{name} is used nowhere; write {{{name}}} in the command.")
        if gpus[0].origin == "simulated":
            plan.warnings.append(
                "The command is not run: a modelled workload stands in, and gives none of its metrics."
            )
    plan.warnings += [f"{gpu} is in MIG mode: settings and energy cover the whole card." for gpu in gpus if gpu.mig]
    return plan


def _on_record(wanted: list[Setting], recorded: Sequence[Setting]) -> list[Setting]:
    """The nearest recorded setting to each wanted one. A knob that is left alone stays at its top value."""
    tops = [max(value or 0 for value in values) for values in zip(*recorded, strict=True)]

    def distance(a: Setting, b: Setting) -> float:
        return sum(abs((x or top) - (y or top)) / top for x, y, top in zip(a, b, tops, strict=True) if top)

    exact = set(recorded)
    return list(dict.fromkeys(w if w in exact else min(recorded, key=lambda r: distance(w, r)) for w in wanted))
