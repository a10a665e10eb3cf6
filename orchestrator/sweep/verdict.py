"""Judging a run: what was asked for against what the GPU did."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.gpu import device
from orchestrator.gpu.device import Controls, Knob, State, Value
from orchestrator.records import Run

INVALID = {
    *("clock_not_applied", "cap_not_applied", "settings_changed", "foreign_process", "metric_missing"),
    *("rule_failed", "wrong_result", "energy_missing"),
}
SUSPECT = {"thermal_throttled", "gpu_idle", "sensor_disagreement", "short_window", "not_cooled", "cap_overridden"}
CLOCK_TOLERANCE_MHZ = 4
_POWER_REASONS = device.POWER_CAP | device.POWER_BRAKE | device.BOARD_LIMIT
_SLOWING_REASONS = _POWER_REASONS | device.THERMAL | device.HARDWARE_SLOWDOWN | device.RELIABILITY


@dataclass
class Observation:
    """One GPU during one run."""

    writes: dict[Knob, Value]
    found: Controls
    before: Controls
    after: Controls
    states: Sequence[State]
    power_w: float | None
    idle_power_w: float | None

    @property
    def busy(self) -> Sequence[State]:
        return [state for state in self.states if state.utilization_pct != 0]

    def median(self, reading: str) -> float | None:
        values = [value for state in self.busy or self.states if (value := getattr(state, reading)) is not None]
        return statistics.median(values) if values else None

    def share(self, reasons: int) -> float:
        states = self.busy or self.states
        return sum(bool((state.event_reasons or 0) & reasons) for state in states) / max(1, len(states))


def _clock_flags(seen: Observation, reading: str, wanted_mhz: int, locked: bool) -> set[str]:
    # An idle GPU drops below its application clocks. A lock holds at idle too.
    states = [state for state in seen.busy or (seen.states if locked else ()) if getattr(state, reading)]
    limit_w = (seen.after.enforced_limit_mw or 0) / 1000
    # Event bits lag the clock, so any of them in the run explains a sag; so does power at the limit.
    may_sag = seen.share(_SLOWING_REASONS) > 0 or (limit_w and (seen.power_w or 0) > 0.95 * limit_w)

    def obeys(state: State) -> bool:
        off_mhz = getattr(state, reading) - wanted_mhz
        slack_mhz = CLOCK_TOLERANCE_MHZ if reading == "graphics_mhz" else 0.02 * wanted_mhz
        return abs(off_mhz) <= slack_mhz or (off_mhz < 0 and bool(may_sag or not seen.busy))

    obeyed = [obeys(state) for state in states]
    if not obeyed or sum(obeyed) >= 0.9 * len(obeyed) or (sum(obeyed) == len(obeyed) - 1 and obeyed[-1]):
        return set()
    return {"settings_changed" if any(obeyed[:2]) else "clock_not_applied"}


def _limit_flags(seen: Observation) -> set[str]:
    flags = set()
    asked_mw = seen.writes.get("power_limit", (None,))[0]
    set_mw, enforced_mw = seen.before.power_limit_mw, seen.after.enforced_limit_mw
    expected_mw = asked_mw or seen.found.power_limit_mw
    if set_mw and expected_mw and abs(set_mw - expected_mw) >= 1000:
        flags.add("cap_not_applied" if asked_mw else "settings_changed")
    if set_mw and seen.after.power_limit_mw not in (set_mw, None):
        flags.add("settings_changed")
    elif asked_mw and enforced_mw and not flags and abs(enforced_mw - asked_mw) >= 1000:
        flags.add("cap_overridden")
    if seen.share(_POWER_REASONS) > 0.1:
        flags.add("power_throttled")
    elif asked_mw and seen.power_w and seen.power_w < 0.95 * asked_mw / 1000:
        flags.add("cap_not_binding")
    return flags


def gpu_flags(seen: Observation) -> set[str]:
    flags = _limit_flags(seen)
    asked = seen.writes.get("application_clocks")
    before, after = seen.before.application_clocks_mhz, seen.after.application_clocks_mhz
    if before and before != (asked or seen.found.application_clocks_mhz or before):
        flags.add("clock_not_applied" if asked else "settings_changed")
    if before and after and before != after:
        flags.add("settings_changed")
    for position, reading in enumerate(("memory_mhz", "graphics_mhz")):
        if lock := seen.writes.get("graphics_lock" if position else "memory_lock"):
            flags |= _clock_flags(seen, reading, lock[0], locked=True)
        elif asked:
            flags |= _clock_flags(seen, reading, asked[position], locked=False)
    if seen.share(device.THERMAL) > 0.02:
        flags.add("thermal_throttled")
    # Utilisation is slow to notice a short burst, so power has a say too.
    raised = seen.power_w and seen.idle_power_w and seen.power_w > 1.15 * seen.idle_power_w
    if seen.states and not seen.busy and not (raised and len(seen.states) < 10):
        flags.add("gpu_idle")
    return flags


def conclude(run: Run) -> None:
    flags = set(run.flags) | ({"energy_missing"} if run.energy_j is None and run.status == "finished" else set())
    run.flags = sorted(flags)
    run.verdict = (
        "invalid" if flags & INVALID or run.status != "finished" else "suspect" if flags & SUSPECT else "valid"
    )
