"""Adaptive search on recorded sweeps, beside an even grid, golden-section search and Optuna's TPE.

Regret is the chosen setting's energy over the best. On the dense V100 curves both are read from a rolling median over
±45 MHz; on the others, from the table. Every method gets the top setting for free, as the baseline. The others choose
the least energy that they saw. Needs the public tables under SWEEPCTL_DATA, and `pip install optuna`.
"""

import statistics
import sys

import numpy as np

from benchmarks.common import DATA, show
from orchestrator.importing.table import read_table
from orchestrator.records import Setting
from orchestrator.spec.model import Spec
from orchestrator.spec.plan import make_plan
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.measuring.replay import Replay
from orchestrator.sweep.measuring.runner import carry_out
from orchestrator.sweep.search.history import History
from tests.support.simulated import answer_of

TPE_SEEDS = 20
OTHER_TPE_SEEDS = 3
SHORT_BUDGETS = (3, 4, 5)
"""What `search.within` often leaves room for. Every table is run at these too."""
SMOOTHING_MHZ = 45
GOLDEN_SHARE = (5**0.5 - 1) / 2
OTHERS = {"a40-zeus": 3, "p100-zeus": 3, "rtx6000-zeus": 3, "v100-zeus": 3, "rtx3090-club3090": 6}
OTHERS |= {"rtx4090-club3090": 6, "rtx5090-club3090": 6, "a100-kerneltuner": 4, "gtxtitanx-ulisboa": 8}
"""Each table, with the number of settings that a method may measure."""


class Curve:
    def __init__(self, recorded, smooth):
        self.replay = Replay(recorded.gpu, recorded.runs)
        by_setting = {run.setting: run for run in recorded.runs}
        self.settings = sorted(by_setting, key=lambda s: (s.memory_mhz or 0, s.power_limit_w or 0, s.graphics_mhz or 0))
        self.energy_j, time_s = (
            np.array([getattr(by_setting[s], n) for s in self.settings]) for n in ("energy_j", "time_s")
        )
        clocks = np.array([s.graphics_mhz or 0 for s in self.settings])
        self.true_j, self.true_s = (
            np.array([np.median(values[abs(clocks - clock) <= SMOOTHING_MHZ]) for clock in clocks])
            if smooth
            else values
            for values in (self.energy_j, time_s)
        )

    def regret_pct(self, index):
        return 100 * (self.true_j[index] / self.true_j.min() - 1)

    def least_of(self, indices):
        return min([*indices, len(self.settings) - 1], key=lambda i: self.energy_j[i])


def ours(curve, budget, **goal):
    """The whole product: search, confirmation and `best`."""
    spec = Spec.model_validate({"search": {"strategy": "adaptive", "budget": budget}, "goal": goal})
    plan = make_plan(spec, [curve.replay.info], curve.replay.settings)
    runs = []
    carry_out(plan, 0, History(spec), curve.replay, lambda result: runs.append(result.run), Channel(None, None))
    assert len({run.setting for run in runs} - {Setting()}) <= budget
    chosen = Setting.of(answer_of(runs, spec)["measured_setting"])
    return len(curve.settings) - 1 if chosen.untouched else curve.settings.index(chosen)


def even_grid(curve, budget):
    return curve.least_of(np.linspace(0, len(curve.settings) - 1, budget + 1).round().astype(int))


def golden_section(curve, budget):
    low, high = 0.0, len(curve.settings) - 1.0
    seen = set()
    while high - low > 0.5:
        left, right = high - GOLDEN_SHARE * (high - low), low + GOLDEN_SHARE * (high - low)
        if len(seen | {round(left), round(right)}) > budget:
            break
        seen |= {round(left), round(right)}
        low, high = (low, right) if curve.energy_j[round(left)] < curve.energy_j[round(right)] else (left, high)
    return curve.least_of(seen)


def tpe(curve, budget, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3))
    seen = set()
    for _ in range(5 * budget):  # a repeated setting costs it nothing
        trial = study.ask()
        seen.add(index := trial.suggest_int("index", 0, len(curve.settings) - 1))
        study.tell(trial, curve.energy_j[index])
        if len(seen) == budget:
            break
    return curve.least_of(seen)


def row(curves, budget, tpe_seeds):
    methods = {"sweepctl": ours, "even grid": even_grid, "golden": golden_section}
    found = {
        name: statistics.fmean(c.regret_pct(method(c, budget)) for c in curves) for name, method in methods.items()
    }
    tried = [c.regret_pct(tpe(c, budget, seed)) for c in curves for seed in range(tpe_seeds)]
    return {"settings": budget} | found | {"TPE": statistics.fmean(tried) if tried else None}


def main(quick):
    curves = [Curve(recorded, smooth=True) for recorded in read_table(DATA / "sweeps/v100-ttu.csv")]
    every = statistics.fmean(curve.regret_pct(curve.energy_j.argmin()) for curve in curves)
    show(
        f"Mean regret %, V100 clocks; measuring all gives {every:.2f}",
        [row(curves, n, 0 if quick else TPE_SEEDS) for n in (*SHORT_BUDGETS, 6, 8, 12)],
    )
    slowdowns = [100 * (c.true_s[ours(c, 8, max_slowdown="5%")] / c.true_s[-1] - 1) for c in curves]
    print(
        f"\nWith max_slowdown 5%: {sum(s <= 6 for s in slowdowns)} of {len(curves)} within 6%; "
        f"the worst is {max(slowdowns):.1f}%"
    )
    rows = []
    for name, budget in OTHERS.items():
        curves = [Curve(recorded, smooth=False) for recorded in read_table(DATA / f"sweeps/{name}.csv")]
        for n in sorted({*SHORT_BUDGETS, budget}):
            rows.append({"table": name, "curves": len(curves)} | row(curves, n, 0 if quick else OTHER_TPE_SEEDS))
    show("Mean regret %, other tables", rows)


if __name__ == "__main__":
    main(quick="--quick" in sys.argv)
