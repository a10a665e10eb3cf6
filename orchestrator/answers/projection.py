"""What a setting would save in a year."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.answers.answer import Effect, Estimate
from orchestrator.errors import InputError
from orchestrator.records import Json

HOURS_A_YEAR = 8760.0


@dataclass(frozen=True)
class YearlyUse:
    gpus: int = 1
    hours: float = HOURS_A_YEAR
    """For how long each GPU runs this job in a year, at the baseline."""
    rest_w: float = 0.0
    """The draw of the rest of the node, for each GPU."""
    price: float | None = None
    """For a kWh."""
    co2_g: float | None = None
    """For a kWh."""


@dataclass(frozen=True)
class Yearly:
    """Savings; a loss is negative."""

    kwh: float
    range_kwh: tuple[float, float] | None
    money: float | None
    co2_kg: float | None

    def to_json(self) -> Json:
        return {
            "saved_kwh": self.kwh,
            "saved_range_kwh": self.range_kwh,
            "saved_money": self.money,
            "saved_co2_kg": self.co2_kg,
        }


@dataclass(frozen=True)
class Projection:
    use: YearlyUse
    baseline_kwh: float
    fixed_work: Yearly
    """The same jobs are done, and take longer."""
    hours_needed: float
    fixed_hours: Yearly
    """The GPUs work as long as before, and get less done."""
    work_lost_pct: float
    break_even_rest_w: float | None
    """The rest of the node's draw, for each GPU, at which the same work saves nothing."""

    def notes(self) -> list[str]:
        notes = []
        if self.fixed_work.kwh < 0:
            notes.append("For the same work this setting is a loss: the whole node runs longer than its GPUs save.")
        if self.break_even_rest_w is not None:
            counted = "" if self.use.rest_w else "Only the GPUs are counted; add the rest with --rest-of-node. "
            notes.append(
                f"{counted}The same work saves nothing once the rest of the node draws {self.break_even_rest_w:,.0f} W "
                "for each GPU."
            )
        if self.hours_needed > HOURS_A_YEAR:
            notes.append(
                f"The same work would take {self.hours_needed:,.0f} hours, more than a year has, so it needs more GPUs."
            )
        return notes

    def to_json(self) -> Json:
        use = self.use
        return {
            "gpus": use.gpus,
            "hours": use.hours,
            "rest_of_node_w": use.rest_w,
            "baseline_kwh": self.baseline_kwh,
            "fixed_work": self.fixed_work.to_json() | {"hours": self.hours_needed},
            "fixed_hours": self.fixed_hours.to_json() | {"work_lost_pct": self.work_lost_pct},
            "break_even_rest_of_node_w": self.break_even_rest_w,
            "notes": self.notes(),
        }


class _Shares(NamedTuple):
    """Of the baseline's, for the same work."""

    energy: float
    time: float


def _corners(saving: Estimate, slowdown: Estimate) -> list[_Shares]:
    return [_Shares(1 - a / 100, 1 + b / 100) for a in saving.interval_pct or () for b in slowdown.interval_pct or ()]


def _yearly(use: YearlyUse, saved_w: float, ends_w: list[float]) -> Yearly:
    kwh, *ends = (watts * use.gpus * use.hours / 1000 for watts in (saved_w, *ends_w))
    return Yearly(
        kwh,
        (min(ends), max(ends)) if ends else None,
        None if use.price is None else kwh * use.price,
        None if use.co2_g is None else kwh * use.co2_g / 1000,
    )


def project(effect: Effect, gpu_w: float | None, use: YearlyUse) -> Projection:
    """`gpu_w` is one GPU's draw at the baseline."""
    if not gpu_w or effect.saving.pct is None or effect.slowdown.pct is None or effect.slowdown.pct <= -100:
        raise InputError("A projection needs the baseline's power, time and energy, and this sweep lacks them.")
    shares = _Shares(1 - effect.saving.pct / 100, 1 + effect.slowdown.pct / 100)
    corners = [corner for corner in _corners(effect.saving, effect.slowdown) if corner.time > 0]

    def for_the_same_work_w(at: _Shares) -> float:
        return gpu_w * (1 - at.energy) - use.rest_w * (at.time - 1)

    def for_the_same_hours_w(at: _Shares) -> float:
        return gpu_w * (1 - at.energy / at.time)

    trades = shares.time > 1 and shares.energy < 1
    return Projection(
        use,
        baseline_kwh=(gpu_w + use.rest_w) * use.gpus * use.hours / 1000,
        fixed_work=_yearly(use, for_the_same_work_w(shares), list(map(for_the_same_work_w, corners))),
        hours_needed=use.hours * shares.time,
        fixed_hours=_yearly(use, for_the_same_hours_w(shares), list(map(for_the_same_hours_w, corners))),
        work_lost_pct=100 * (1 - 1 / shares.time),
        break_even_rest_w=gpu_w * (1 - shares.energy) / (shares.time - 1) if trades else None,
    )
