"""What `extend` adds to a sweep, and the spec and plan that result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from orchestrator.errors import InputError, suggest
from orchestrator.hardware import GpuInfo
from orchestrator.records import Json, Params, Setting, params_key
from orchestrator.spec.axes import UNSET, Axes
from orchestrator.spec.fields import Section
from orchestrator.spec.model import Count, Spec
from orchestrator.spec.plan import Plan, check_size, make_plan
from orchestrator.validation import validate

MOST_NAMED = 100
"""As many as the largest `search.budget`."""


class Additions(Section):
    repeats: Count | None = None
    """How many runs each point is to have in all."""
    more_repeats: Count | None = None
    sweep: Axes = Field(default_factory=Axes)
    """Values for the knobs and parameters, beside those that the sweep has."""

    @model_validator(mode="after")
    def _adds_something(self) -> Self:
        if self.repeats and self.more_repeats:
            raise ValueError("give `repeats` or `more_repeats`, not both")
        if "mechanism" in self.sweep.model_fields_set:
            raise ValueError("sweep.mechanism cannot change, since the runs would not be comparable")
        if not (self.repeats or self.more_repeats or self.sweep.axes() or self.sweep.params):
            raise ValueError("it adds nothing; give --repeats, --clocks, --memory, --caps or --param")
        return self

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)


def _repeats(spec: Spec, additions: Additions) -> Json:
    had = spec.repeats.min
    wanted = additions.repeats or had + (additions.more_repeats or 0)
    if wanted < had:
        raise InputError(
            f"--repeats is the number in all, and {spec.name} has {had} already. For {wanted} more, write +{wanted}."
        )
    return spec.repeats.model_dump(mode="json") | {"min": wanted, "max": max(wanted, spec.repeats.max)}


def _add_settings(document: Json, spec: Spec, additions: Additions) -> None:
    # The points that were measured left a new knob alone, and they stay in the sweep.
    without_the_knob = [UNSET] if spec.changes_settings else []
    for knob, axis in additions.sweep.axes().items():
        had = document["sweep"].get(knob.name, without_the_knob)
        document["sweep"][knob.name] = had + [item for item in axis if item not in had]


def _add_params(document: Json, additions: Additions) -> None:
    swept, fixed = document["sweep"]["params"], document.get("workload", {}).get("params", {})
    for name, values in additions.sweep.params.items():
        if name in fixed:
            swept[name] = [fixed.pop(name)]
        if name not in swept:
            raise InputError(
                f"--param: the sweep gave {name!r} no value, so its runs could not be told from the new ones. "
                f"{suggest(name, [*swept, *fixed])}"
            )
        swept[name] = swept[name] + values


def extended_spec(spec: Spec, additions: Additions) -> Spec:
    document: Json = {**spec.to_json(), "repeats": _repeats(spec, additions)}
    document["search"].pop("within", None)  # that time is spent
    _add_settings(document, spec, additions)
    _add_params(document, additions)
    extended = validate(Spec, document, "The extended spec")
    check_size(extended)
    return extended


@dataclass
class Extension:
    before: Plan
    after: Plan
    named: list[Setting]
    """What an adaptive search must measure. It leaves most of its candidates out, so they need not be new ones."""

    @property
    def more_repeats(self) -> int:
        return self.after.spec.repeats.min - self.before.spec.repeats.min

    @property
    def new_settings(self) -> list[Setting]:
        had = set(self.before.settings)
        return [setting for setting in self.after.settings if setting not in had]

    @property
    def new_combinations(self) -> list[Params]:
        had = set(map(params_key, self.before.combinations))
        return [params for params in self.after.combinations if params_key(params) not in had]

    @property
    def runs(self) -> int:
        """How many runs to expect, with the baselines beside them. 0 if the sweep has everything already."""
        if self.after.adaptive:
            each = len(self.named) + 2 * self.more_repeats
        else:
            each = (len(self.after.settings) + 1) * self.more_repeats
            if self.new_settings:
                each += (len(self.new_settings) + 1) * self.before.spec.repeats.min
        each_new = self.after.runs // len(self.after.combinations)
        return each * len(self.before.combinations) + each_new * len(self.new_combinations)


def _named(after: Plan, additions: Additions, recorded: Sequence[Setting] | None) -> list[Setting]:
    """The settings at the added values. Another knob keeps its one value, or if it has several is left as found."""
    added = additions.sweep.axes()
    if not after.adaptive or not added:
        return []
    searched = [knob for knob in after.spec.sweep.axes() if len({one.value(knob) for one in after.settings}) > 1]
    axes = dict.fromkeys(searched) | added
    sweep = after.spec.sweep.model_copy(update={knob.name: axis for knob, axis in axes.items()})
    named = make_plan(after.spec.model_copy(update={"sweep": sweep}), after.gpus, recorded).settings
    if len(named) > MOST_NAMED:
        raise InputError(
            f"An adaptive search measures every setting that is added, and {len(named):,} are over the limit of "
            f"{MOST_NAMED}. Add fewer, or run a grid."
        )
    return named


def plan_extension(
    spec: Spec, additions: Additions, gpus: list[GpuInfo], recorded: Sequence[Setting] | None = None
) -> Extension:
    before, after = make_plan(spec, gpus, recorded), make_plan(extended_spec(spec, additions), gpus, recorded)
    if not set(before.settings) <= set(after.settings):
        raise InputError(f"{spec.name} replays every setting of its table, so there is none to add.")
    return Extension(before, after, _named(after, additions, recorded))
