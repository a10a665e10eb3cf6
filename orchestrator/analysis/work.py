"""Which parameters change the amount of work. Points that do different work cannot compete."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.analysis.summary import Summary
from orchestrator.records import Params, Sweep, params_key
from orchestrator.spec.builtins import WHICH

RATES = ("gflops", "gbytes_per_s")
"""Built-in workloads report one of these, which gives the work in one execution."""
SAME_WITHIN = 0.01
PER_UNIT = 1.0


def workload_of(sweep: Sweep) -> str | None:
    """What was run, as text that is equal for equal work. None where only the user knows, as for an import."""
    workload = sweep.spec.get("workload")
    if not workload:
        return None
    return json.dumps([workload.get(key) or None for key in ("command", "builtin", "params")], sort_keys=True)


def _amount(summary: Summary) -> float | None:
    """The work to which the point's energy and time refer, if it is known."""
    run = summary.runs[0]
    if "units_per_s" in run.metrics:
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
