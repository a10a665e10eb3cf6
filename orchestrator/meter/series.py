"""The energy of several windows, of which some may follow each other too closely for the sensor to come to rest."""

import math
from collections.abc import Sequence
from itertools import pairwise

from orchestrator.meter.energy import SENSOR_LAG_S, Energy, combine, window_energy
from orchestrator.meter.sensor import Sensor
from orchestrator.meter.trace import Trace, Window


def _chains(windows: Sequence[Window], resting_s: float) -> list[list[Window]]:
    chains: list[list[Window]] = []
    for window in windows:
        if chains and 0 <= window[0] - chains[-1][-1][1] < resting_s:
            chains[-1].append(window)
        else:
            chains.append([window])
    return chains


def _chain_energy(trace: Trace, sensor: Sensor, chain: list[Window]) -> Energy:
    """The whole chain less its pauses. Taken singly, each window would mistake its neighbours for the level at rest."""
    start_s, end_s = chain[0][0], chain[-1][1]
    energy = window_energy(trace, sensor, start_s, end_s)
    pauses = [(before[1], after[0]) for before, after in pairwise(chain)]
    if not pauses:
        return energy
    whole_s = energy.time_s
    energy.time_s = sum(last_s - first_s for first_s, last_s in chain)
    if energy.energy_j is None or energy.uncertainty_j is None:
        return energy

    mean_w = energy.energy_j / whole_s
    pauses_j = mean_w * (whole_s - energy.time_s)
    blur_s = math.inf
    swing_w = mean_w - (energy.idle_power_w or 0.0)
    if curve := trace.curve(start_s, end_s):
        blur_s = sensor.smear_s(curve.buffered)
        delay_s = SENSOR_LAG_S if curve.buffered else blur_s / 2
        sampled_j = sum(curve.integral_j(first_s + delay_s, last_s + delay_s) for first_s, last_s in pauses)
        if sampled_j < energy.energy_j:
            pauses_j = sampled_j
        near_w = curve.between(start_s - 2 * blur_s, end_s + 2 * blur_s)
        swing_w = float(near_w.max(initial=mean_w) - near_w.min(initial=energy.idle_power_w or mean_w))
    # The samples cannot tell whether the GPU rested or worked within their blur of a pause's two ends.
    doubtful_s = sum(min(last_s - first_s, 2 * blur_s) for first_s, last_s in pauses)
    energy.energy_j -= pauses_j
    energy.uncertainty_j = math.hypot(energy.uncertainty_j, doubtful_s * swing_w)
    return energy


def series_energy(trace: Trace, sensor: Sensor, windows: Sequence[Window]) -> Energy:
    chains = _chains(windows, sensor.resting_s(sensor.buffer_period_s is not None))
    return combine([_chain_energy(trace, sensor, chain) for chain in chains])
