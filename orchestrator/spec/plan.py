"""From a spec and the GPUs at hand to the points of a sweep."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.errors import InputError, suggest
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT, Knob, every_knob
from orchestrator.records import Origin, Params, Setting, params_key
from orchestrator.spec.builtins import builtin_combinations, builtin_metrics
from orchestrator.spec.fields import MOST_POINTS
from orchestrator.spec.model import OBJECTIVES, Spec
from orchestrator.spec.policy import Policy
from orchestrator.spec.rules import Rule
from orchestrator.spec.settings import common_range, nearest_recorded, refuse_if_many, resolve, widest_axis
from orchestrator.spec.template import placeholders
from orchestrator.spec.workload import RUN_READINGS

LARGEST_VALUE_BYTES = 128 << 10
"""Linux passes no longer argument to a program."""
LARGEST_PARAMS_BYTES = 32 << 20
LARGEST_SPEC_BYTES = 4 << 20
BUDGET_FOR_ONE_KNOB = 8
BUDGET_FOR_SEVERAL_KNOBS = 12
"""How many settings an adaptive search tries unless told otherwise. docs/benchmarks.md has what these buy."""
FEWEST_CONFIRMATIONS = 3
CONFIRMATIONS_WITH_TIME_LEFT = 8
"""A search against the clock spends spare time on narrowing its interval. Beyond this many pairs that gains little."""


def check_size(spec: Spec) -> None:
    """Refuse by arithmetic what would take a long time or much memory to plan."""
    fixed = spec.workload.params if spec.workload else {}
    values = {name: [value] for name, value in fixed.items()} | spec.sweep.params
    sizes = {name: max(len(json.dumps(value)) for value in some) for name, some in values.items()}
    for name, size_bytes in sizes.items():
        if size_bytes > LARGEST_VALUE_BYTES:
            raise InputError(
                f"params.{name}: a value is over the limit of 128 KiB. Put it in a file, and pass the path."
            )
    combinations = math.prod(map(len, values.values()))
    each_bytes = sum(len(name) + size_bytes for name, size_bytes in sizes.items())
    # Too many points are refused by the plan, with their own remedy.
    if combinations <= MOST_POINTS and combinations * each_bytes > LARGEST_PARAMS_BYTES:
        raise InputError(
            f"params: {combinations:,} combinations of {each_bytes:,} bytes each are over the limit of 32 MiB. "
            "Write a long fixed value into the command or a file, or sweep fewer values."
        )
    if len(json.dumps(spec.to_json())) > LARGEST_SPEC_BYTES:
        raise InputError("With its ranges written out, the spec is over the limit of 4 MiB. Sweep fewer values.")


@dataclass
class Plan:
    spec: Spec
    gpus: list[GpuInfo]
    settings: list[Setting]
    """Without the baseline."""
    combinations: list[Params]
    snapped: dict[str, dict[float, int]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def adaptive(self) -> bool:
        return self.spec.search.strategy == "adaptive" and bool(self.settings)

    def values(self, knob: Knob) -> list[float]:
        """The values that a knob is set to, ascending."""
        return sorted({value for setting in self.settings if (value := setting.value(knob)) is not None})

    @property
    def budget(self) -> int:
        budget = self.spec.search.budget
        if budget is None:
            varied = [knob for knob in every_knob() if len({setting.value(knob) for setting in self.settings}) > 1]
            budget = BUDGET_FOR_SEVERAL_KNOBS if len(varied) > 1 else BUDGET_FOR_ONE_KNOB
        return min(len(self.settings), budget)

    @property
    def confirmations(self) -> int:
        return max(FEWEST_CONFIRMATIONS, self.spec.repeats.min)

    @property
    def most_confirmations(self) -> int:
        if self.spec.search.within_s is None:
            return self.confirmations
        return max(CONFIRMATIONS_WITH_TIME_LEFT, self.confirmations)

    @property
    def least_run_s(self) -> float:
        return self.spec.protocol.settle_s + self.spec.protocol.min_measure_s

    @property
    def runs(self) -> int:
        """How many runs to expect. Repeats until a precision may add some; an adaptive search may need fewer."""
        if self.adaptive:
            # The search and one baseline, and then winner and baseline in turn.
            each = self.budget + 1 + 2 * self.most_confirmations
        else:
            each = (len(self.settings) + 1) * self.spec.repeats.min
        runs, within_s = len(self.combinations) * each, self.spec.search.within_s
        if within_s is None or not self.least_run_s:
            return runs
        return max(1, min(runs, int(within_s / self.least_run_s) - self.spec.protocol.warmup_runs))

    @property
    def least_time_s(self) -> float:
        return (self.runs + self.spec.protocol.warmup_runs) * self.least_run_s

    @property
    def raised_limit(self) -> str | None:
        limits_w = self.values(POWER_LIMIT)
        for gpu in self.gpus:
            if limits_w and gpu.power_limit_w is not None and limits_w[-1] > gpu.power_limit_w:
                return f"sweep.power_limit_w: {limits_w[-1]:g} W is above the {gpu.power_limit_w:g} W found on {gpu}"
        return None


def _combinations(spec: Spec, gpus: list[GpuInfo]) -> list[Params]:
    swept = spec.sweep.params
    workload = spec.workload
    refuse_if_many(math.prod(map(len, swept.values())))
    fixed = workload.params if workload else {}
    combinations = [fixed | dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]
    if workload and workload.builtin:
        if len(gpus) > 1:
            raise InputError("together: a built-in workload uses one GPU. Leave `together` out for one sweep each.")
        combinations = builtin_combinations(workload.builtin, combinations, gpus[0])
    return list({params_key(params): params for params in combinations}.values())


def _check_names(spec: Spec) -> None:
    """Rules and the goal may only name what the runs will have."""
    workload = spec.workload
    if workload is None:
        return
    metrics = spec.metric_names() | builtin_metrics(workload.builtin or [])
    known = {*metrics, *RUN_READINGS, *spec.sweep.params, *workload.params}
    for key, rules in (("workload.valid_if", workload.valid_if), ("goal.require", spec.goal.require)):
        if unknown := {name for rule in rules for name in Rule(rule).names} - known:
            name = min(unknown)
            raise InputError(f"{key}: there is no metric {name!r}. {suggest(name, known)}")
    if spec.goal.objective not in (goals := {*OBJECTIVES, *metrics}):
        raise InputError(f"goal: there is no metric {spec.goal.objective!r}. {suggest(spec.goal.objective, goals)}")


def _workload_warnings(plan: Plan) -> list[str]:
    workload = plan.spec.workload
    if workload is None or not workload.command:
        return []
    unused = sorted(set(plan.spec.sweep.params) - placeholders(workload.templates()))
    warnings = [f"sweep.params.{name} is used nowhere; write {{{name}}} in the command." for name in unused]
    if plan.gpus[0].origin == Origin.SIMULATED:
        warnings.append("The command is not run: a modelled workload stands in, and gives none of its metrics.")
    elif plan.gpus[0].origin == Origin.MEASURED:
        warnings += workload.notes()
    return warnings


def _card_warnings(plan: Plan) -> list[str]:
    warnings = []
    if raised := plan.raised_limit:
        warnings.append(f"{raised}; make sure that its power supply and cooling allow that.")
    for knob in plan.spec.sweep.axes():
        allowed = common_range(knob, plan.gpus, {})
        if (
            allowed is not None
            and allowed.reachable is not None
            and max(plan.values(knob), default=allowed.low) > allowed.reachable
        ):
            warnings.append(
                f"sweep.{knob.name}: under load this card has not passed {allowed.reachable:g} {knob.unit}, "
                'so higher values may all run alike. "max" stops there.'
            )
    warnings += [f"{gpu} is in MIG mode: settings and energy cover the whole card." for gpu in plan.gpus if gpu.mig]
    return warnings


def with_knob_to_search(spec: Spec, gpus: list[GpuInfo], policy: Policy | None = None) -> Spec:
    """A search against the clock that names no setting gets the graphics clock, or else the cap, within the policy."""
    if spec.search.within_s is None or spec.changes_settings:
        return spec
    for knob in (GRAPHICS_CLOCK, POWER_LIMIT):
        low, high = (getattr(policy, f"{end}_{knob.name}", None) for end in ("min", "max"))
        if axis := widest_axis(knob, gpus, low, high):
            return spec.model_copy(update={"sweep": spec.sweep.model_copy(update={knob.name: axis})})
    raise InputError(
        f"search.within: {gpus[0]} has no clock or power limit that may be varied here, so there is nothing to search. "
        "`sweepctl measure` measures a job as it is."
    )


def make_plan(spec: Spec, gpus: list[GpuInfo], recorded: Sequence[Setting] | None = None) -> Plan:
    """Plan one sweep on these GPUs together. A replay can offer only its `recorded` settings.

    It depends on its arguments alone, so a sweep that is resumed from its stored spec and GPUs has the same plan.
    """
    if spec.workload is None and recorded is None:
        raise InputError('workload: the spec needs a [workload] with `command = […]` or `builtin = "gemm"`.')
    if recorded is None:
        spec = with_knob_to_search(spec, gpus)
    combinations = _combinations(spec, gpus)
    _check_names(spec)
    resolved = resolve(spec.sweep, gpus, len(combinations))
    settings = resolved.settings
    if recorded is not None:
        settings = nearest_recorded(settings, recorded) if settings else list(recorded)
    plan = Plan(spec, gpus, settings, combinations, resolved.snapped)
    plan.warnings = _card_warnings(plan) + _workload_warnings(plan)
    return plan
