"""Zeus's power-limit optimiser, as its documentation describes it, with its selector for a greatest slowdown."""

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
