"""The active window: from the GPU's first work to its last. docs/measurement.md explains the method.

Utilisation says whether the GPU works, which power cannot: a CUDA context alone raises an H100 from 72 to 123 W, and
decoding adds as little as 10 W to that. But utilisation comes late, so power says when the work began and ended.
"""

from typing import NamedTuple

import numpy as np

from orchestrator.meter.sensor import Sensor, Window
from orchestrator.meter.trace import PowerCurve, Trace

USUAL_LAG_S = 0.3
SLOW_LAG_S = 1.2
LONGEST_LAG_S = 2.2
"""Utilisation is a mean over a sixth of a second on an H100, and over up to a second on other cards. It shows a start
up to one such period late, and an end up to two."""
PAUSE_S = 0.5
"""Work that resumes within this time is one stretch."""
FAINT_SHARE = 0.1
"""Activity below this share of the job's usual level is a host that compiles or copies, and launches now and then."""
MOST_FAINT_WORK = 0.03
"""Faint activity counts after all if it adds up to more than this share of the work."""
TOUCH_SHARE = 0.25
MOST_TOUCH_WORK = 0.1
"""A lone stretch at either end, such as loading weights, is left out if it holds less than TOUCH_SHARE of the work in
a usual stretch, and all such stretches at that end hold less than MOST_TOUCH_WORK of the whole."""
CLEAR_RISE = 1.05
"""A resting board's power wanders by about 2%, so this much more is work."""
EDGE_SHARE = 0.3
"""An edge lies where power has come this share of the way from rest to work."""
HIGHEST_SHELF = 2.0
"""An open context raises idle power by up to this factor: 1.7 on an H100, and 1.05 on an A100."""
LEVEL_S = 0.3
"""Power is at a level when it stays within 2% for this long."""


class _Stretch(NamedTuple):
    """Readings that show work, by their positions and times."""

    first: int
    last: int
    start_s: float
    end_s: float
    work: float


def _usual(values: np.ndarray, work: np.ndarray) -> float:
    """The value at which the middle part of the work was done: a median weighted by work."""
    order = np.argsort(values)
    return float(values[order][np.searchsorted(np.cumsum(work[order]), work.sum() / 2)])


def _stretches(t_s: np.ndarray, work: np.ndarray, working: np.ndarray) -> list[_Stretch]:
    positions = np.flatnonzero(working)
    pauses = (np.diff(positions) > 1) & (np.diff(t_s[positions]) > PAUSE_S)
    return [
        _Stretch(part[0], part[-1], t_s[part[0]], t_s[part[-1]], work[part].sum())
        for part in np.split(positions, np.flatnonzero(pauses) + 1)
    ]


def _first_real(stretches: list[_Stretch]) -> _Stretch:
    """The first stretch, in the order given, that is more than a brief touch."""
    work = np.array([stretch.work for stretch in stretches])
    slight = (work < TOUCH_SHARE * _usual(work, work)) & (np.cumsum(work) < MOST_TOUCH_WORK * work.sum())
    return stretches[int(np.argmin(slight))]


def _core(t_s: np.ndarray, activity: np.ndarray) -> tuple[int, int]:
    """The positions of the first and last readings of real work. Some activity must be above 0."""
    work = activity * (np.gradient(t_s) if len(t_s) > 1 else 1.0)
    strong = activity >= FAINT_SHARE * _usual(activity, work)
    positions = np.flatnonzero(strong)
    working = strong.copy()
    for side in (slice(None, positions[0]), slice(positions[-1] + 1, None)):
        if work[side].sum() > MOST_FAINT_WORK * work.sum():
            working[side] = activity[side] > 0
    stretches = _stretches(t_s, work, working)
    return _first_real(stretches).first, _first_real(stretches[::-1]).last


def _percentile_w(curve: PowerCurve, start_s: float, end_s: float, percent: float) -> float | None:
    values_w = curve.between(start_s, end_s)
    return float(np.percentile(values_w, percent)) if len(values_w) else None


def _raised(curve: PowerCurve, start_s: float, end_s: float, rest_w: float | None) -> Window | None:
    """The first and last moments between two times at which power is well above rest, if it clearly rises."""
    if rest_w is None:
        return None
    inside = (curve.t_s >= start_s) & (curve.t_s <= end_s)
    raised_w = curve.power_w[inside & (curve.power_w > CLEAR_RISE * rest_w)]
    if not len(raised_w):
        return None
    times_s = curve.t_s[inside & (curve.power_w > rest_w + EDGE_SHARE * (np.median(raised_w) - rest_w))]
    return float(times_s[0]), float(times_s[-1])


def _start_s(curve: PowerCurve, idle_s: float, busy_s: float) -> float | None:
    """When power rose, given the last reading of utilisation without work and the first with it."""
    for lag_s in (USUAL_LAG_S, SLOW_LAG_S):
        rest_w = _percentile_w(curve, idle_s - lag_s - LEVEL_S, idle_s - lag_s, 90)
        if raised := _raised(curve, idle_s - lag_s, busy_s + USUAL_LAG_S / 2, rest_w):
            return raised[0]
    return None


def _end_s(curve: PowerCurve, busy_s: float, idle_s: float) -> float | None:
    """When power fell, given the last reading of utilisation with work and the first without it."""
    rest_w = _percentile_w(curve, idle_s - USUAL_LAG_S / 3, idle_s + USUAL_LAG_S / 3, 50)
    raised = _raised(curve, busy_s - LONGEST_LAG_S, idle_s, rest_w)
    return raised[1] if raised else None


def _inherited(t_s: np.ndarray, busy_pct: np.ndarray, curve: PowerCurve, quiet_s: float) -> int:
    """How many of the first readings only echo work that ended before the job began."""
    first_idle = int(np.argmin(busy_pct > 0))
    if first_idle == 0 or t_s[first_idle] > t_s[0] + LONGEST_LAG_S or not busy_pct[first_idle:].any():
        return 0
    rest_w = _percentile_w(curve, t_s[first_idle], t_s[first_idle] + LEVEL_S, 50)
    return 0 if _raised(curve, quiet_s, t_s[first_idle], rest_w) else first_idle


def _by_utilization(
    t_s: np.ndarray, busy_pct: np.ndarray, curve: PowerCurve | None, blur_s: float, job: Window
) -> Window | None:
    if not busy_pct.any():
        return None
    first, last = _core(t_s, busy_pct)
    start_s, end_s = job
    if first > 0:
        rose_s = _start_s(curve, t_s[first - 1], t_s[first]) if curve else None
        start_s = t_s[first - 1] - USUAL_LAG_S / 2 if rose_s is None else rose_s - blur_s
    if last + 1 < len(t_s):
        fell_s = _end_s(curve, t_s[last], t_s[last + 1]) if curve else None
        end_s = t_s[last + 1] - USUAL_LAG_S if fell_s is None else fell_s - blur_s / 2
        if end_s <= start_s:
            end_s = t_s[last]
    return start_s, end_s


def _rest_w(curve: PowerCurve, job: Window) -> float:
    """The power of the board at rest: with a context open if that level shows, and else its lowest."""
    _, firsts = np.unique(curve.t_s // LEVEL_S, return_index=True)
    blocks = np.split(curve.power_w, firsts[1:])
    medians_w = np.array([np.median(block) for block in blocks])
    flat = np.array([len(block) > 1 and np.ptp(block) <= 0.02 * block[0] for block in blocks])
    floor_w = float(medians_w.min())
    top_w = medians_w[curve.t_s[firsts] >= job[0]].max(initial=floor_w)
    highest_w = min(HIGHEST_SHELF * floor_w, top_w / CLEAR_RISE)
    shelves_w = medians_w[flat & (medians_w > CLEAR_RISE * floor_w) & (medians_w < highest_w)]
    return float(np.median(shelves_w)) if len(shelves_w) else floor_w


def _by_power(curve: PowerCurve, sensor: Sensor, job: Window) -> Window | None:
    blur_s = sensor.smear_s(curve.buffered)
    rest_w = _rest_w(curve, job)
    inside = (curve.t_s > job[0]) & (curve.t_s <= job[1] + blur_s)
    t_s, power_w = curve.t_s[inside], curve.power_w[inside]
    above_w = np.where(power_w > CLEAR_RISE * rest_w, power_w - rest_w, 0.0)
    if not above_w.any():
        return None
    first, last = _core(t_s, above_w)
    averaging_s = 0.0 if curve.buffered else sensor.averaging_s
    return t_s[first] - (blur_s - averaging_s), t_s[last] - averaging_s


def active_window(trace: Trace, sensor: Sensor, start_s: float, end_s: float) -> Window | None:
    """The part of a job in which this GPU worked. None if no work was seen."""
    job = (start_s, end_s)
    curve = trace.curve(start_s, end_s, margin_s=LONGEST_LAG_S + LEVEL_S)
    states = trace.states_between(start_s, end_s + USUAL_LAG_S)
    readings = [(state.t_s, state.utilization_pct) for state in states if state.utilization_pct is not None]
    window = None
    if readings:
        t_s, busy_pct = np.array(readings, dtype=float).T
        # A one-second average blurs an edge more than utilisation does.
        sharp = curve if curve and (curve.buffered or not sensor.averaging_s) else None
        blur_s = sensor.smear_s(sharp.buffered) if sharp else 0.0
        if sharp and any(state.utilization_pct for state in trace.states_between(start_s - USUAL_LAG_S, start_s)):
            busy_pct[: _inherited(t_s, busy_pct, sharp, start_s + sensor.tail_s(sharp.buffered))] = 0
        window = _by_utilization(t_s, busy_pct, sharp, blur_s, job)
    too_short_to_show = end_s - start_s < SLOW_LAG_S
    if window is None and curve and (not readings or too_short_to_show):
        window = _by_power(curve, sensor, job)
    if window is None:
        return None
    first_s, last_s = max(start_s, float(window[0])), min(end_s, float(window[1]))
    return (first_s, last_s) if first_s < last_s else None
