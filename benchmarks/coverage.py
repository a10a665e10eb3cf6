"""On the simulated V100, whose truth is known: an adaptive sweep's regret, GPU time and interval coverage."""

import statistics
import sys

from benchmarks.common import show
from orchestrator.gpu.simulated import cards, simulator
from orchestrator.sweep.jobs.simulated import load_of
from tests.support.simulated import answer_of, plan_of, timed_runs_of

CARD, PARAMS = cards.CARDS["v100"], {"n": 10240}


def true_energy_j(graphics_mhz):
    """Without noise, and at the temperature that this load would settle at."""
    steady = CARD.operate(load_of(CARD, "gemm", PARAMS), graphics_mhz or CARD.graphics_mhz[-1], CARD.memory_mhz[0], 250)
    temperature_c = simulator.AMBIENT_C + simulator.HEAT_AT_LIMIT_C * steady.power_w / 250
    return steady.time_s * steady.power_w * simulator.leakage_factor(temperature_c)


def sweep(strategy, seed):
    """The answer, and the GPU time that it took."""
    workload = {"builtin": "gemm", "params": PARAMS}
    plan = plan_of("v100", sweep={"graphics_mhz": "all"}, workload=workload, search={"strategy": strategy})
    runs, took_s = timed_runs_of(plan, seed)
    return answer_of(runs, plan.spec), took_s


def main(seeds):
    least_j, full_s = min(map(true_energy_j, CARD.graphics_mhz)), sweep("grid", 0)[1]
    regrets, shares, covered = [], [], 0
    for seed in range(seeds):
        answer, took_s = sweep("adaptive", seed)
        chosen_j, (low, high) = true_energy_j(answer["setting"]["graphics_mhz"]), answer["energy_saving_ci_pct"]
        regrets.append(100 * (chosen_j / least_j - 1))
        shares.append(took_s / full_s)
        covered += answer["confirmed"] and low <= 100 * (1 - chosen_j / true_energy_j(None)) <= high
    figures = {"seeds": seeds, "mean regret %": statistics.fmean(regrets), "worst %": max(regrets)}
    figures |= {"within 1%": sum(regret <= 1 for regret in regrets), "most GPU time": f"1/{1 / max(shares):.0f}"}
    show("Adaptive search against the full study", [figures | {"coverage %": 100 * covered / seeds}])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
