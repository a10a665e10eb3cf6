"""How many GPUs, at which caps, get the most work from a node's or a rack's watts."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.answers import usage
from orchestrator.answers.advice import Mix
from orchestrator.answers.finite import finite_or_none
from orchestrator.answers.quantities import POWER
from orchestrator.errors import InputError
from orchestrator.records import UNTOUCHED, Json, Setting

WORTH_MIXING = 1.01
"""Two different caps are more trouble than one, so they must get this much more work."""


class GpuLevel(NamedTuple):
    """One GPU at one setting."""

    setting: Setting
    watts: float
    """What must be set aside for it, with its part of the rest of the node."""
    work: float
    """As a share of an untouched GPU's."""


@dataclass(frozen=True)
class RackPlan:
    parts: list[tuple[int, GpuLevel]]
    """How many GPUs run at each level."""

    @property
    def gpus(self) -> int:
        return sum(count for count, _ in self.parts)

    @property
    def watts(self) -> float:
        return sum(count * level.watts for count, level in self.parts)

    @property
    def work(self) -> float:
        """In untouched GPUs."""
        return sum(count * level.work for count, level in self.parts)

    def __str__(self) -> str:
        return " and ".join(f"{count} at {level.setting}" for count, level in self.parts)

    def to_json(self) -> Json:
        caps = [
            {
                "gpus": count,
                "setting": level.setting.to_json(),
                "slowdown_pct": 100 * (1 / level.work - 1),
                "hold": usage.hold_line(level.setting),
            }
            for count, level in self.parts
        ]
        return {"gpus": self.gpus, "caps": caps, "power_w": self.watts, "work": self.work}


@dataclass(frozen=True)
class Budget:
    watts: float
    plan: RackPlan
    untouched: RackPlan | None
    """As many GPUs as fit with nothing set."""
    others: list[RackPlan]
    """The best single setting for each number of GPUs."""
    notes: list[str]

    @property
    def gain_pct(self) -> float | None:
        return 100 * (self.plan.work / self.untouched.work - 1) if self.untouched else None

    def to_json(self) -> Json:
        return finite_or_none(
            {
                "budget_w": self.watts,
                **self.plan.to_json(),
                "gain_pct": self.gain_pct,
                "untouched": self.untouched.to_json() if self.untouched else None,
                "others": [plan.to_json() for plan in self.others],
                "notes": self.notes,
            }
        )


def _highest_draw_w(mix: Mix, setting: Setting) -> float | None:
    """Of one GPU, under the application that draws most."""
    draws_w = [
        (curve.costs[setting].summary.mean_of(POWER) or math.inf) / curve.sweep.gpu_count for curve in mix.curves
    ]
    return finite_or_none(max(draws_w))


def _limit_found_w(mix: Mix) -> float | None:
    recorded = [gpu.get("power_limit_w") for curve in mix.curves for gpu in curve.sweep.provenance.get("gpus") or ()]
    recorded += [curve.baseline.point.setting.power_limit_w for curve in mix.curves]
    return max(filter(None, recorded), default=None)


def _levels(mix: Mix, rest_w: float, capped: bool) -> list[GpuLevel]:
    """Cheapest first, without those that cost more and do no more."""
    levels = []
    for setting in mix.settings:
        if not capped:
            watts = _highest_draw_w(mix, setting)
        else:
            watts = _limit_found_w(mix) if setting.untouched else setting.power_limit_w
        if watts:
            levels.append(GpuLevel(setting, watts + rest_w, 1 / mix.time(setting)))
    return sorted(levels, key=lambda level: (level.watts, -level.work))


def _worthwhile(levels: list[GpuLevel]) -> list[GpuLevel]:
    kept: list[GpuLevel] = []
    for level in levels:
        if not kept or level.work > kept[-1].work:
            kept.append(level)
    return kept


def _mixed(gpus: int, low: GpuLevel, high: GpuLevel, watts: float) -> RackPlan | None:
    raised = int((watts - gpus * low.watts) // (high.watts - low.watts))
    return RackPlan([(gpus - raised, low), (raised, high)]) if 0 < raised < gpus else None


def plan_budget(mix: Mix, watts: float, rest_w: float = 0.0, most_gpus: int | None = None) -> Budget:
    """`rest_w` is the draw of the rest of the node, for each GPU. Jobs are taken to be independent, one to a GPU."""
    capped = any(setting.power_limit_w for setting in mix.settings)
    every = _levels(mix, rest_w, capped)
    if not every:
        raise InputError("--budget: these sweeps have neither a cap in common nor a measured power.")

    def all_at(level: GpuLevel) -> RackPlan:
        return RackPlan([(int(min(watts // level.watts, most_gpus or math.inf)), level)])

    levels = _worthwhile(every)
    even = {plan.gpus: plan for plan in map(all_at, levels) if plan.gpus}
    if not even:
        raise InputError(
            f"--budget: {watts:g} W is under the {levels[0].watts:.0f} W of one GPU at its lowest setting."
        )
    plan = max(even.values(), key=lambda plan: (plan.work, -plan.gpus))
    counts = {count for gpus in even for count in (gpus, gpus + 1) if count <= (most_gpus or count)}
    pairs = itertools.product(sorted(counts), itertools.combinations(levels, 2))
    uneven = max(filter(None, (_mixed(gpus, *pair, watts) for gpus, pair in pairs)), key=lambda p: p.work, default=plan)
    if uneven.work > WORTH_MIXING * plan.work:
        plan = uneven
    notes = ["Jobs are taken to run one to a GPU. One that spans GPUs goes at the pace of the slowest."]
    if not capped:
        notes.append(
            "They share no cap, so this rests on the highest mean draw measured. Only a cap keeps to a budget: "
            "sweep --caps before relying on it."
        )
    if not rest_w:
        notes.append("Only the GPUs are counted; add the rest with --rest-of-node.")
    untouched = next((all_at(level) for level in every if level.setting == UNTOUCHED), None)
    return Budget(watts, plan, untouched if untouched and untouched.gpus else None, list(even.values()), notes)
