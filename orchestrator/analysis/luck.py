"""Points that look better than they can be."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

from orchestrator.analysis.summary import FEWEST_TO_OUTVOTE, Summary, lines
from orchestrator.knobs import every_knob

DISAGREEMENT = 0.1
"""Two repeats whose coefficient of variation is above this cannot both be right."""
SHORTEST_CURVE = 5
"""Fewer points do not show how rough a curve is."""
SHALLOWEST_DIP = 0.05
"""In log units, like every depth here."""
DIP_STEPS = 3
"""A dip is at least this many of the curve's usual steps deep."""
SHALLOWEST_END_DIP = 0.15
END_DIP_STEPS = 4
"""An end has one neighbour, and curves steepen there, so it must also fall this many times the step before it."""


def _dips(line: dict[float, Summary], name: str, sign: int) -> set[Summary]:
    """Points that lie further below each neighbour than the curve could fall over the distance between them."""
    curve = [(value, summary, mean) for value, summary in line.items() if (mean := summary.mean_of(name)) and mean > 0]
    if len(curve) < SHORTEST_CURVE:
        return set()
    positions = [value for value, _, _ in curve]
    costs = [sign * math.log(mean) for _, _, mean in curve]
    steps = [abs(b - a) for a, b in pairwise(costs)]
    usual_distance = statistics.median(b - a for a, b in pairwise(positions))
    inner_limit = max(SHALLOWEST_DIP, DIP_STEPS * statistics.median(steps))
    found = set()
    for i, (position, summary, _) in enumerate(curve):
        neighbours = [j for j in (i - 1, i + 1) if 0 <= j < len(curve)]
        if summary.count >= FEWEST_TO_OUTVOTE or costs[neighbours[0]] - costs[i] <= inner_limit:
            continue
        values = [value for value in summary.values(name) if value > 0]
        limit = inner_limit
        if len(neighbours) == 1:
            step_before = steps[1] if i == 0 else steps[-2]
            limit = max(limit, SHALLOWEST_END_DIP, END_DIP_STEPS * step_before)
        deep = all(
            costs[j] - costs[i] > limit * max(1, abs(positions[j] - position) / usual_distance) for j in neighbours
        )
        # A second run that is nearer to the dip than to the neighbours bears it out.
        halfway = (costs[i] + min(costs[j] for j in neighbours)) / 2
        borne_out = len(values) > 1 and all(sign * math.log(value) < halfway for value in values)
        if deep and not borne_out:
            found.add(summary)
    return found


def lucky_points(summaries: Sequence[Summary], name: str, sign: int = 1) -> set[Summary]:
    """Lone dips in a curve, and pairs of repeats that disagree. `sign` is -1 where more is better."""
    if all(summary.count >= FEWEST_TO_OUTVOTE for summary in summaries):
        return set()
    found = {summary for summary in summaries if summary.count == 2 and (summary.scatter(name) or 0) > DISAGREEMENT**2}
    for knob in every_knob():
        for line in lines(summaries, knob):
            found |= _dips(line, name, sign)
    return {summary for summary in found if not summary.baseline}
