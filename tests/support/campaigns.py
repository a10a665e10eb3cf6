"""Generated sweeps whose truth is known: with crashes, shifts, unequal work, loading, limits and noise."""

import random
from dataclasses import dataclass

from orchestrator.records import SITTING, RunStatus, Sweep
from orchestrator.spec.extension import Additions, plan_extension
from orchestrator.sweep.measuring.result import blank_run
from orchestrator.sweep.measuring.runner import strategy_for
from orchestrator.sweep.search.history import FIRST_SITTING, History, Sitting
from orchestrator.validation import validate
from tests.support.simulated import plan_of

TOP_MHZ = 1980
CLOCKS_MHZ = range(1080, TOP_MHZ, 15)


@dataclass
class Job:
    compute_share: float
    noise: float
    loading_s: float
    length_spread: float
    """How much the amount of work varies from run to run."""
    counted: bool
    crashes_below_mhz: int

    def work_s(self, mhz):
        return 1 + self.compute_share * (TOP_MHZ / (mhz or TOP_MHZ) - 1)

    def slowdown_pct(self, mhz):
        return 100 * (self.work_s(mhz) - 1)

    def power_w(self, mhz):
        return 150 + 450 * ((mhz or TOP_MHZ) / TOP_MHZ) ** 3

    def saving_pct(self, mhz):
        energy_j = [self.power_w(one) * self.work_s(one) + 80 * self.loading_s for one in (mhz, None)]
        return 100 * (1 - energy_j[0] / energy_j[1])

    def run(self, step, dice, shift):
        run, mhz = blank_run(step), step.point.setting.graphics_mhz
        if mhz and mhz < self.crashes_below_mhz and dice.random() < 2 / 3:
            run.status, run.error = RunStatus.FAILED, "the command exited with status 139"
            return run
        amount = dice.lognormvariate(0, self.length_spread)
        active_s = amount * shift * self.work_s(mhz) * dice.lognormvariate(0, self.noise)
        active_j = active_s * self.power_w(mhz) * dice.lognormvariate(0, self.noise)
        loading_s = self.loading_s * dice.lognormvariate(0, self.noise)
        run.time_s, run.energy_j = active_s + loading_s, active_j + 80 * loading_s
        run.power_w, run.achieved_mhz = run.energy_j / run.time_s, mhz or TOP_MHZ
        run.details = {"active_time_s": active_s, "active_energy_j": active_j}
        run.metrics = {"p99_ms": 100 * self.work_s(mhz)}
        if self.counted:
            run.metrics |= {"units_per_s": amount / run.time_s, "energy_per_unit_j": run.energy_j / amount}
        return run


@dataclass
class Campaign:
    job: Job
    sweep: Sweep
    runs: list
    limit_pct: float

    def best_saving_pct(self):
        """Of the settings that it measured and that truly keep the goal."""
        goal = self.sweep.spec["goal"]
        most_pct = min(self.limit_pct, 4 if goal["require"] else 100)
        clocks = {run.graphics_mhz for run in self.runs} - {None}
        sound = [mhz for mhz in clocks if mhz >= self.job.crashes_below_mhz and self.job.slowdown_pct(mhz) <= most_pct]
        return max(map(self.job.saving_pct, [None, *sound]))


def _measure(plan, job, runs, dice, sitting=FIRST_SITTING, shift=1.0):
    history, strategy = History(plan.spec, runs, sitting=sitting), strategy_for(plan, 0, sitting)
    while step := strategy.next(history):
        run = job.run(step, dice, shift)
        run.details |= {SITTING: sitting.number} if sitting.number else {}
        run.started_at = 1e9 + len(runs)
        history.add(run)
        runs.append(run)


def campaign(seed, adaptive_share=0.15):
    dice = random.Random(seed)
    uneven = dice.random() < 0.2
    job = Job(
        compute_share=dice.uniform(0.05, 1),
        noise=dice.choice([0.002, 0.005, 0.01, 0.02, 0.04]),
        loading_s=0 if uneven else dice.choice([0, 0, 5]),
        length_spread=dice.choice([0.1, 0.2, 0.4]) if uneven else 0,
        counted=dice.random() < 0.4,
        crashes_below_mhz=dice.choice([0, 0, dice.choice(CLOCKS_MHZ)]),
    )
    limit_pct = dice.choice([2, 5, 5, 10, 20])
    clocks = sorted(dice.sample(CLOCKS_MHZ, dice.choice([4, 8, 12, 24])))
    workload = {"command": ["job"], "metrics": {"p99_ms": {"regex": "(1)"}, "items": {"regex": "(2)"}}}
    plan = plan_of(
        "h100",
        name=f"night-{seed}",
        sweep={"graphics_mhz": clocks},
        repeats=dice.choice([2, 3, 5]),
        workload=workload | ({"work": "items"} if job.counted else {}),
        goal={"max_slowdown": f"{limit_pct}%", "require": ["p99_ms < 104"] if dice.random() < 0.15 else []},
        search={"strategy": "adaptive" if dice.random() < adaptive_share else "grid"},
    )
    runs = []
    _measure(plan, job, runs, dice)
    if dice.random() < 0.3:
        added = {"sweep": {"graphics_mhz": dice.sample([mhz for mhz in CLOCKS_MHZ if mhz not in clocks], 3)}}
        extension = plan_extension(plan.spec, validate(Additions, added), plan.gpus, None)
        plan = extension.after
        _measure(plan, job, runs, dice, Sitting(1, tuple(extension.named)), dice.choice([0.85, 0.97, 1, 1.1]))
    gpu = {"gpu_uuid": "GPU-0", "gpu_name": "H100", "runs_done": len(runs)}
    return Campaign(
        job, Sweep(f"s{seed:010x}", plan.spec.name, "done", spec=plan.spec.to_json(), **gpu), runs, limit_pct
    )
