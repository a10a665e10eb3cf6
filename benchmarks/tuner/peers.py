"""The published procedures of two peers, written by us.

Zeus is its power-limit optimiser, with its selector for a greatest slowdown. GEEPAFS is the daemon of Zhang, Wang, Lin,
Xu and Wang, "Improving GPU energy efficiency through an application-transparent frequency scaling policy with
performance assurance", EuroSys 2024.
"""

import numpy as np

from orchestrator.records import Setting

CAP_STEP_W = 25
WARM_UP_STEPS = 10
MEASURED_STEPS = 40
STEP_S = 0.25
"""The length of a step that Zeus is given. Longer ones would make its profiling cost more, and shorter ones noisier."""
COARSE_PERIOD_S = 5.0
"""Once it has chosen, nothing more is decided, and the job can be run in long strides."""


def zeus(case, limit_pct):
    """Time every cap from the highest down, then keep the lowest whose steps were within the limit."""
    job = case.make(step_s=STEP_S, period_s=STEP_S)
    low_w, high_w = case.limits_w
    step_times_s = {}
    for cap_w in range(int(high_w), int(low_w) - 1, -CAP_STEP_W):
        setting = Setting(power_limit_w=cap_w)
        _run_steps(job, setting, WARM_UP_STEPS)
        step_times_s[setting] = _run_steps(job, setting, MEASURED_STEPS)
    allowed_s = (1 + limit_pct / 100) * next(iter(step_times_s.values()))
    chosen = [setting for setting, time_s in step_times_s.items() if time_s <= allowed_s][-1]
    job.period_s = COARSE_PERIOD_S
    while not job.finished:
        job.advance(chosen)
    return job


def _run_steps(job, setting, count):
    """The true mean time of a step. Time outside the training loop is left out, as Zeus's callbacks leave it out."""
    steps, time_s = job.steps, job.counted_s
    while job.steps < steps + count and not job.finished:
        job.advance(setting)
    return (job.counted_s - time_s) / (job.steps - steps) if job.steps > steps else float("inf")


PROBE_SHARES = (1200 / 1980, 1455 / 1980, 1725 / 1980, 1.0)
"""Of the top clock. These did best on our H100 models."""
PROBE_S = 0.2
BETWEEN_PROBES_S = 15.0
RECENT_S = 3.0
LARGEST_MEAN_SQUARE = 100.0
"""A fit that leaves more than this, in squared points of memory utilisation, is dropped."""


def _fitted_pace(clocks_mhz, traffic):
    """Pace against the clock: one line, or two that bend downwards between the middle clocks. None if neither fits."""
    fits = []
    for corner_mhz in (None, *np.linspace(*np.unique(clocks_mhz)[1:3], 5)):

        def terms(mhz, corner_mhz=corner_mhz):
            return np.column_stack([np.ones(len(mhz)), mhz, *([np.maximum(0, mhz - corner_mhz)] if corner_mhz else [])])

        weights = np.linalg.lstsq(terms(clocks_mhz), traffic, rcond=None)[0]
        if corner_mhz is None or weights[2] < 0:
            fits.append((np.mean((terms(clocks_mhz) @ weights - traffic) ** 2), len(fits), terms, weights))
    error, _, terms, weights = min(fits)
    if error > LARGEST_MEAN_SQUARE or not traffic.any():
        return None
    return lambda mhz: np.maximum.accumulate(terms(mhz) @ weights)


def _geepafs_choice(probes, allowed_mhz, kept_share):
    clocks_mhz, traffic, busy, power_w = np.array(probes).T
    probed_mhz, shares = np.unique(clocks_mhz), clocks_mhz / allowed_mhz[-1]
    enough_mhz = max(clocks_mhz / ((1 - kept_share) * (shares + 1 / np.maximum(busy, 0.01) - 1) + shares))
    bounded_mhz, efficient_mhz = allowed_mhz[-1], probed_mhz[1]
    if pace_at := _fitted_pace(clocks_mhz, traffic):
        paces = pace_at(allowed_mhz)
        bounded_mhz = allowed_mhz[np.argmax(paces >= min(kept_share * paces[-1], paces[-1]))]
        efficiency = pace_at(probed_mhz) / [power_w[clocks_mhz == mhz].mean() for mhz in probed_mhz]
        efficient_mhz = probed_mhz[efficiency.argmax()]
    wanted_mhz = max(min(bounded_mhz, enough_mhz), efficient_mhz)
    return Setting(int(allowed_mhz[np.argmax(allowed_mhz >= wanted_mhz)]))


def geepafs(job, clocks_mhz, bound_pct):
    """Probe four clocks up and down every 15 s, and keep the most efficient clock that a fitted pace puts in bounds.

    It is given instant power, and utilisation over exactly each probe. An idle card keeps the clock that it had.
    """
    probed = [min(clocks_mhz, key=lambda mhz: abs(mhz - share * clocks_mhz[-1])) for share in PROBE_SHARES]
    allowed_mhz, setting = np.array([mhz for mhz in clocks_mhz if mhz >= probed[0]]), Setting()
    while not job.finished:
        for job.period_s in (BETWEEN_PROBES_S - RECENT_S, RECENT_S):
            seen = None if job.finished else job.advance(setting)
        job.period_s, probes = PROBE_S, []
        for clock_mhz in (*probed, *reversed(probed)) if seen and seen.gpu_util_pct else ():
            if job.finished:
                return job
            before_j, seen = job.energy_j, job.advance(Setting(clock_mhz))
            power_w = (job.energy_j - before_j) / seen.duration_s
            probes.append((clock_mhz, seen.memory_util_pct or 0, seen.gpu_util_pct / 100, power_w))
        if probes:
            setting = _geepafs_choice(probes, allowed_mhz, 1 / (1 + bound_pct / 100))
    return job
