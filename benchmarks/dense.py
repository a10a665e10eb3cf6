"""On a dense grid, the coverage and width of intervals from the curve, beside those from each point's own repeats.

A recording has no known truth, so there are three tests. The first two need pace/a100-activity.csv under SWEEPCTL_DATA.

- Shifted: a smooth curve through a program's 61 clocks is the truth. The recorded errors are moved along it, each
  clock's three together and in their order, so whatever they share stays.
- Held out: the sweep is every other clock as recorded, and the truth is the smooth curve through the rest. That truth
  is itself noisy, so this understates coverage.
- Simulated: every clock of the V100, whose curve has corners that no parabola follows.
"""

import sys

from benchmarks.common import DATA, show
from orchestrator.answers.quantities import ENERGY
from tests.support.dense import held_out, recorded_programs, rows_of, shifted
from tests.support.simulated import known_plan, runs_of, true_energy_j

RECORDING = DATA / "pace/a100-activity.csv"


def simulated(seeds):
    plan = known_plan("grid")
    truth = {mhz: true_energy_j(mhz) for mhz in (None, *(setting.graphics_mhz for setting in plan.settings))}
    return ((runs_of(plan, seed), {ENERGY: truth}) for seed in range(seeds))


def main(seeds):
    programs = recorded_programs(RECORDING) if RECORDING.exists() else {}
    rows = []
    for test, sweeps_of in (("shifted", shifted), ("held out", held_out)):
        rows += rows_of(test, (sweep for program in programs.values() for sweep in sweeps_of(program)))
    show(
        "95% intervals against the baseline; widths are medians, in points",
        rows + rows_of("simulated", simulated(seeds)),
    )
    if programs:
        show("Shifted, by program", [row for name, one in programs.items() for row in rows_of(name, shifted(one))])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
