"""Points that look better than they can be, by luck or because they did less work. They cannot compete."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from orchestrator.answers.quantities import ENERGY, TIME, unit_of_work
from orchestrator.answers.summary import FEWEST_TO_OUTVOTE, Summary, baselines, change_pct, lines, typical_spread
from orchestrator.flags import Flag
from orchestrator.knobs import every_knob
from orchestrator.records import Origin, Params, Sweep, params_key
from orchestrator.spec.builtins import WHICH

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
RATES = ("gflops", "gbytes_per_s")
"""Built-in workloads report one of these, which gives the work in one execution."""
SAME_WITHIN = 0.01
PER_UNIT = 1.0
UNNAMED_UNIT = "unit of work"
CLEARLY_FASTER_PCT = 10.0
"""A lower setting can gain a few percent, by sparing the card its throttling."""
FIXED_LENGTH_PCT = 0.3
UNEVEN_SPREAD = 0.15
"""Repeats of a command whose times vary by this much do not do the same work."""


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


def workload_of(sweep: Sweep) -> str | None:
    """What was run, as text that is equal for equal work. None where only the user knows, as for an import."""
    workload = sweep.spec.get("workload")
    if not workload:
        return None
    return json.dumps([workload.get(key) or None for key in ("command", "builtin", "params")], sort_keys=True)


def is_counted(summary: Summary) -> bool:
    return "units_per_s" in summary.runs[0].metrics


def measure_of(sweep: Sweep, example: Summary) -> str:
    """What its joules and seconds are for, in words that are equal where those can be compared."""
    if not is_counted(example):
        window = sweep.spec.get("workload", {}).get("window")
        return "active window" if window == "active" else "marked window" if window else "execution"
    return UNNAMED_UNIT if sweep.origin == Origin.IMPORTED else unit_of_work(sweep)


def _is_clearly_faster(summary: Summary, other: Summary) -> bool:
    return (change_pct(summary, other, TIME) or 0) < -CLEARLY_FASTER_PCT


def _is_below(summary: Summary, baseline: Summary) -> bool:
    """A card as found may run below its top clock, and a higher setting is then rightly faster."""
    achieved = baseline.achieved()
    tops = [(baseline.point.setting.value(knob) or achieved.get(knob), v) for knob, v in summary.point.setting.items()]
    return all(top is not None and value <= top for top, value in tops)


def faster_when_slowed(summaries: Sequence[Summary]) -> Summary | None:
    """A point that is clearly faster than the baseline at a lower setting, and is no lone dip in a smooth curve."""
    references = baselines(summaries)
    faster = {
        summary: baseline
        for summary in summaries
        if (baseline := references.get(summary.place.params_key))
        and _is_clearly_faster(summary, baseline)
        and Flag.THERMAL_THROTTLED not in baseline.flags()
    }
    if not faster:
        return None
    lower = {summary for summary, baseline in faster.items() if _is_below(summary, baseline)}
    for line in (line for knob in every_knob() for line in lines(summaries, knob)):
        lower |= {one for one in line.values() if one in faster and _is_clearly_faster(one, line[max(line)])}
    lower -= lucky_points(summaries, TIME)
    return min(lower, key=lambda summary: change_pct(summary, faster[summary], TIME) or 0, default=None)


def uneven_repeats(sweep: Sweep, summaries: Sequence[Summary]) -> float | None:
    """The usual variation in time between repeats, if that is too much for equal work."""
    if sweep.origin == Origin.MEASURED and is_counted(summaries[0]):
        return None
    spread = typical_spread(summaries, TIME)
    return spread if spread and spread > UNEVEN_SPREAD else None


def has_fixed_length(sweep: Sweep, summaries: Sequence[Summary]) -> bool:
    """Whether imported runs last as long at every setting, although their energy differs, as fixed windows do."""
    if sweep.origin != Origin.IMPORTED or is_counted(summaries[0]):
        return False
    references = baselines(summaries)
    pairs = [(one, references.get(one.place.params_key)) for one in summaries if not one.baseline]
    times_pct, energies_pct = ([change_pct(*pair, name) for pair in pairs] for name in (TIME, ENERGY))
    is_flat = all(pct is not None and abs(pct) < FIXED_LENGTH_PCT for pct in times_pct)
    return is_flat and any(abs(pct or 0) > CLEARLY_FASTER_PCT for pct in energies_pct)


def _amount(summary: Summary) -> float | None:
    """The work to which the point's energy and time refer, if it is known."""
    run = summary.runs[0]
    if is_counted(summary):
        return PER_UNIT
    rate = next((run.metrics[name] for name in RATES if run.metrics.get(name)), None)
    return rate * run.time_s if rate and run.time_s else None


def shared(params: Params, names: Sequence[str]) -> Params:
    return {name: params[name] for name in names if name in params}


def varied_params(summaries: Sequence[Summary]) -> list[str]:
    combinations = list({summary.place.params_key: summary.point.params for summary in summaries}.values())
    names = {name: None for params in combinations for name in params}
    return [name for name in names if len({repr(params.get(name)) for params in combinations}) > 1]


def _explains(names: Sequence[str], amounts: Sequence[tuple[Params, float]]) -> bool:
    """Whether points that agree in these parameters do the same work."""
    by_values = defaultdict(list)
    for params, amount in amounts:
        by_values[params_key(shared(params, names))].append(amount)
    return all(math.isclose(min(some), max(some), rel_tol=SAME_WITHIN) for some in by_values.values())


def changing_work(summaries: Sequence[Summary], trusted: bool = False) -> list[str]:
    """Where work is not counted, any parameter may change it, unless the user is `trusted` to know better."""
    names = varied_params(summaries)
    examples = {summary.place.params_key: summary for summary in summaries}.values()
    amounts = [(summary.point.params, amount) for summary in examples if (amount := _amount(summary))]
    if len(amounts) < len(examples) and not trusted:
        return names
    for name in reversed(names.copy()):
        if name != WHICH and _explains([other for other in names if other != name], amounts):
            names.remove(name)
    return names


def split(summaries: Sequence[Summary], names: Sequence[str]) -> list[tuple[Params, list[Summary]]]:
    """The points that share each combination of these parameters."""
    keys: dict[str, str] = {}
    members: dict[str, list[Summary]] = defaultdict(list)
    for summary in summaries:
        if summary.place.params_key not in keys:
            keys[summary.place.params_key] = params_key(shared(summary.point.params, names))
        members[keys[summary.place.params_key]].append(summary)
    return [(shared(some[0].point.params, names), some) for some in members.values()]
