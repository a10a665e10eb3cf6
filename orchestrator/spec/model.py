"""The spec: everything a user can ask of a sweep. docs/spec.md describes each key."""

import time
from datetime import date
from datetime import time as time_of_day
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from orchestrator.documents import StoredSpec
from orchestrator.errors import suggest
from orchestrator.spec import cron, nights
from orchestrator.spec.axes import Axes
from orchestrator.spec.fields import (
    Celsius,
    Command,
    Name,
    Pattern,
    Percent,
    Seconds,
    Section,
    SweepName,
    Watts,
    listed,
)
from orchestrator.spec.template import PROVIDED, placeholders
from orchestrator.spec.workload import Rules, Workload

OBJECTIVES = ("energy", "edp", "ed2p", "time", "power")
RUN_FIGURES = ("time_s", "energy_j", "power_w", "achieved_mhz", "temperature_c", "utilization_pct")
ENERGY_PER_TOKEN = "energy_per_token_j"
"""A metric of a built-in workload that reports `tokens_per_s`."""
WORK_METRICS = ("energy_per_unit_j", "units_per_s")
ALL_GPUS = "all"
QUICK_MAX_SLOWDOWN = "5%"
Count = Annotated[StrictInt, Field(ge=1, le=10_000)]


class Repeats(Section):
    min: Count = 2
    max: Count = 8
    precision: Percent = 1.0
    """Stop repeating a point once the 95% interval of its energy is this narrow on either side."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); raise max")
        return self


class Protocol(Section):
    settle_s: Seconds = Field(1.0, alias="settle")
    warmup_runs: Annotated[StrictInt, Field(ge=0, le=100)] = 1
    min_measure_s: Seconds = Field(2.0, alias="min_measure")
    steady_timeout_s: Seconds = Field(8.0, alias="steady_timeout")
    """The longest wait, under load, for power to become steady."""
    cool_to_c: Celsius | None = Field(None, alias="cool_to")
    cool_timeout_s: Seconds = Field(300.0, alias="cool_timeout")
    retries: Annotated[StrictInt, Field(ge=0, le=20)] = 1
    max_failures: Count = 5
    """Halt after this many failures in a row."""
    when_busy: Literal["wait", "measure"] | None = None
    sample_period_s: Seconds | None = Field(None, alias="sample_period", ge=0.005, le=1)


class Goal(Section):
    minimize: str | None = None
    maximize: str | None = None
    max_slowdown_pct: Percent | None = Field(None, alias="max_slowdown")
    max_power_w: Watts | None = Field(None, alias="max_power")
    require: Rules = []
    """Limits on metrics, such as "p99_ms < 200"."""

    @field_validator("max_slowdown_pct", "max_power_w", mode="wrap")
    @classmethod
    def _or_none(cls, value: Any, read: ValidatorFunctionWrapHandler) -> Any:
        return None if value == "none" else read(value)

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if self.minimize and self.maximize:
            raise ValueError("give `minimize` or `maximize`, not both; limits go in `require`")
        return self

    @property
    def objective(self) -> str:
        name = self.maximize or self.minimize or "energy"
        plain = {"energy_j": "energy", "time_s": "time", "power_w": "power"}.get(name, name.lower())
        return plain if plain in OBJECTIVES else name


class Search(Section):
    strategy: Literal["grid", "adaptive"] = "grid"
    budget: Annotated[StrictInt, Field(ge=1, le=100)] | None = None
    within_s: Seconds | None = Field(None, alias="within", gt=0)
    """End in this time, with the best answer so far. With no setting key it searches the clock, or else the cap."""

    @model_validator(mode="before")
    @classmethod
    def _adaptive_against_the_clock(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("within") is not None:
            return {"strategy": "adaptive"} | value
        return value


class ExtraSensor(Section):
    command: Command | None = None
    """Prints watts. Leave it out to use the sensor of this name that the administrator declared."""
    regex: Pattern = r"(\d+(?:\.\d+)?)"
    period_s: Seconds = Field(1.0, alias="period", ge=0.05)


def _time_text(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date | time_of_day) else value


class Schedule(Section):
    window: Annotated[list[str], BeforeValidator(listed), Field(max_length=50)] = []
    timezone: str | None = None
    start_at: Annotated[str, BeforeValidator(_time_text)] | None = None
    stop_by: Annotated[str, BeforeValidator(_time_text)] | None = None
    cron: str | None = None
    priority: Annotated[StrictInt, Field(ge=-100, le=100)] = 0
    on_end: Command | None = None

    @model_validator(mode="after")
    def _readable(self) -> Self:
        tz, now = nights.zone(self.timezone), time.time()
        for text in self.window:
            nights.Window.parse(text)
        for text in filter(None, (self.start_at, self.stop_by)):
            nights.moment(text, now, tz)
        if self.cron is not None:
            cron.next_recurrence(self.cron, now, tz)
        return self


class Spec(Section):
    """A sweepctl campaign."""

    name: SweepName = "sweep"
    gpus: Annotated[list[StrictInt | str], BeforeValidator(listed), Field(min_length=1, max_length=64)] = [0]
    """Indices or UUIDs, or "all"."""
    together: StrictBool = False
    repeats: Repeats = Field(default_factory=lambda: Repeats(min=3, max=3))
    seed: Annotated[StrictInt, Field(ge=0, lt=2**31)] | None = None
    sweep: Axes = Field(default_factory=Axes)
    workload: Workload | None = None
    protocol: Protocol = Field(default_factory=lambda: Protocol.model_validate({}))
    goal: Goal = Field(default_factory=lambda: Goal.model_validate({}))
    search: Search = Field(default_factory=lambda: Search.model_validate({}))
    sensors: Annotated[dict[Name, ExtraSensor], Field(max_length=8)] = {}
    schedule: Schedule = Field(default_factory=Schedule)

    @model_validator(mode="before")
    @classmethod
    def _quick_search_has_a_limit(cls, value: Any) -> Any:
        """Someone who gives only a time has not thought about slowdown, and the least energy may cost a quarter."""
        search = value.get("search") if isinstance(value, dict) else None
        if isinstance(search, dict) and search.get("within") is not None and value.get("goal") in (None, {}):
            return value | {"goal": {"max_slowdown": QUICK_MAX_SLOWDOWN}}
        return value

    @field_validator("repeats", mode="before", json_schema_input_type=Count | Repeats)
    @classmethod
    def _fixed_count(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        if type(value) is not int or not 1 <= value <= 10_000:
            raise ValueError('give a whole number from 1 to 10,000, or { min = 2, max = 8, precision = "1%" }')
        return {"min": value, "max": value}

    @field_validator("gpus")
    @classmethod
    def _all_stands_alone(cls, gpus: list[int | str]) -> list[int | str]:
        if not any(str(gpu).strip().lower() == ALL_GPUS for gpu in gpus):
            return gpus
        if len(gpus) > 1:
            raise ValueError('"all" stands alone; give it, or a list of indices and UUIDs')
        return [ALL_GPUS]

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if self.workload is None:
            return self
        self.workload.check_swept(key for key, value in self.sweep if value)
        params = {*self.sweep.params, *self.workload.params}
        if both := set(self.sweep.params) & set(self.workload.params):
            raise ValueError(f"{min(both)!r} is in both sweep.params and workload.params; keep one")
        if both := params & self.metric_names():
            raise ValueError(f"{min(both)!r} names both a parameter and a metric; rename one")
        if unknown := placeholders(self.workload.templates()) - params - set(PROVIDED):
            hint = suggest(min(unknown), params | set(PROVIDED))
            raise ValueError(
                f"workload: {{{min(unknown)}}} is not a parameter. {hint} Write {{{{ and }}}} for literal braces"
            )
        once = (self.workload.setup or []) + (self.workload.teardown or [])
        if swept := placeholders(once) & set(self.sweep.params):
            raise ValueError(
                f"workload: setup and teardown run once, so they cannot use {{{min(swept)}}}; use before_run"
            )
        return self

    def metric_names(self) -> set[str]:
        """The metrics that the spec itself defines. Built-in workloads add their own."""
        names = {f"{sensor}_{figure}" for sensor in self.sensors for figure in ("power_w", "energy_j")}
        if self.workload:
            names |= {*self.workload.metrics, *(WORK_METRICS if self.workload.counts_work else ())}
        return names

    @property
    def all_gpus(self) -> bool:
        return self.gpus == [ALL_GPUS]

    @property
    def changes_settings(self) -> bool:
        return bool(self.sweep.axes())

    def to_json(self) -> StoredSpec:
        return cast(StoredSpec, self.model_dump(mode="json", by_alias=True, exclude_none=True))

    def for_the_record(self) -> StoredSpec:
        """The spec as the database keeps it: environment values may be secrets, so only their names stay."""
        data = self.to_json()
        if self.workload:
            data["workload"]["env"] = dict.fromkeys(self.workload.env, "(not recorded)")
        return data
