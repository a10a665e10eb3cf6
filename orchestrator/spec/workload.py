"""The [workload] section: what runs, and how its work is read."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, field_validator, model_validator

from orchestrator.errors import suggest
from orchestrator.records import Scalar
from orchestrator.spec.fields import Command, Name, Pattern, Seconds, Section, listed
from orchestrator.spec.rules import Rule

_DISPLAY_SERVERS = ["X", "Xorg", "Xwayland", "Xvnc", "Xtigervnc", "weston", "sway", "Hyprland", "cosmic-comp"]
_DESKTOPS = ["gnome-shell", "mutter*", "kwin*", "plasmashell", "cinnamon", "xfwm4", "sddm-greeter*", "xdg-desktop-*"]
_REMOTE_DISPLAYS = ["gnome-remote-desktop*", "nxnode*", "dcvagent", "sunshine", "rustdesk", "anydesk"]
_MPS_AND_DCGM = ["nvidia-cuda-mps*", "nv-hostengine", "dcgm-exporter", "nvidia-persistenced", "nvidia-powerd"]
DEFAULT_RESIDENTS = [*_DISPLAY_SERVERS, *_DESKTOPS, *_REMOTE_DISPLAYS, *_MPS_AND_DCGM]
"""Programs that hold a context on a GPU for as long as they run, and do next to no work of their own on it."""
LARGEST_PID = 2**22
RUN_READINGS = ("time_s", "energy_j", "power_w", "achieved_mhz", "temperature_c", "utilization_pct")
"""What a rule may name of a run, beside its metrics and parameters."""
COUNTED_UNIT = "unit of GPU work"
Rules = Annotated[list[Annotated[str, AfterValidator(lambda text: Rule(text).text)]], BeforeValidator(listed)]


def _pid_or_pattern(value: object) -> int | str:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value):
        value = int(value)
    if type(value) is int and 0 < value <= LARGEST_PID:
        return value
    if isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable():
        return value
    raise ValueError('give process ids or name patterns, like ["vllm*", 4242]; `sweepctl doctor` lists the processes')


Attached = Annotated[StrictInt | str, BeforeValidator(_pid_or_pattern)]


class Metric(Section):
    regex: Pattern | None = None
    """A pattern whose first group is the number."""
    key: str | None = Field(None, alias="json")
    """A dotted key in JSON."""
    file: str | None = None
    """Read this file instead of the output."""
    take: Literal["last", "first", "sum", "mean", "min", "max", "count"] = "last"
    reported: StrictBool = False
    """The program reports it itself, through measure() or sweepctl.h."""
    allow_zero: StrictBool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        import regex

        if sum((self.regex is not None, self.key is not None, self.reported)) != 1:
            raise ValueError("give exactly one of `regex`, `json` and `reported = true`")
        if self.regex is not None and self.take != "count" and not regex.compile(self.regex).groups:
            raise ValueError(r"the regex needs a group around the number, like 'rate: ([\d.]+)'")
        return self


class Markers(Section):
    start: Pattern | None = None
    end: Pattern | None = None
    region: str | None = None
    """Measure only the marked regions of this name."""


class Ready(Section):
    http: str | None = None
    """A URL on this machine that answers 2xx once the server is ready."""
    port: StrictInt | str | None = None
    log: Pattern | None = None
    timeout_s: Seconds = Field(600.0, alias="timeout")


class Server(Section):
    command: Command
    ready: Ready = Field(default_factory=lambda: Ready.model_validate({"port": "{port}"}))

    @model_validator(mode="after")
    def _awaitable(self) -> Self:
        if not (self.ready.http or self.ready.port or self.ready.log):
            raise ValueError("`ready` needs one of http, port and log")
        if self.ready.http and not re.match(r"http://(localhost|127\.0\.0\.1|\[::1\])[:/]", self.ready.http):
            raise ValueError("ready.http must be on this machine: http://127.0.0.1:{port}/…")
        return self


class Progress(Section):
    regex: Pattern | None = None
    """Its first group is the running total of work. With no group, each match is one unit."""
    counters: StrictBool = False
    """For a job that prints nothing: take its work from the card's activity counters."""
    unit: str = "step"

    @model_validator(mode="before")
    @classmethod
    def _unit_of_counters(cls, value: object) -> object:
        return {"unit": COUNTED_UNIT} | value if isinstance(value, dict) and value.get("counters") is True else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.regex is not None) == self.counters:
            raise ValueError("give either `regex`, or `counters = true` for a job that prints nothing")
        if self.counters and self.unit != COUNTED_UNIT:
            raise ValueError("`unit` goes with `regex`: the counters cannot count the job's own units")
        return self


class Workload(Section):
    builtin: Annotated[list[str], BeforeValidator(listed), Field(min_length=1)] | None = None
    params: dict[Name, Scalar] = {}
    """Parameters that stay the same at every point."""
    command: Command | None = None
    server: Server | None = None
    progress: Progress | None = None
    """Makes the command one continuous job that keeps running while settings step."""
    setup: Command | None = None
    before_run: Command | None = None
    after_run: Command | None = None
    teardown: Command | None = None
    cwd: str | None = None
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Scalar] = {}
    timeout_s: Seconds = Field(3600.0, alias="timeout", gt=0)
    attach: Annotated[list[Attached], BeforeValidator(listed), Field(max_length=64)] = []
    """GPU processes, by name pattern or PID, that are this job's although it did not start them."""
    visible_devices: Literal["uuid", "index", "inherit"] = "uuid"
    """The form of the job's CUDA_VISIBLE_DEVICES."""
    window: Markers | Literal["active"] = Field(default_factory=Markers)
    """What is measured of each execution: a marked part, or "active" for the GPU's first work to its last."""
    metrics: dict[Name, Metric] = {}
    work: str | None = None
    """The metric that counts units of work, such as tokens."""
    rate: str | None = None
    """The metric that is work per second, for a job that prints no count."""
    valid_if: Rules = []
    output_limit_mb: float = Field(2.0, ge=0.01, le=16)

    @field_validator("window", mode="wrap")
    @classmethod
    def _active_or_markers(cls, value: object, _: object) -> Markers | str:
        """Chooses the form first, so that a mistake is reported once and not once for each form."""
        if value == "active":
            return "active"
        if not isinstance(value, dict | Markers):
            raise ValueError('give "active", { start = "…", end = "…" } or { region = "…" }')
        return Markers.model_validate(value)

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.builtin is None) == (self.command is None):
            raise ValueError('give either `command = […]` or `builtin = "gemm"`; see `sweepctl workloads`')
        if self.builtin and (self.server or self.progress or self.metrics or self.work or self.rate or self.attach):
            raise ValueError(
                "`server`, `progress`, `metrics`, `work`, `rate` and `attach` go with `command`, not with `builtin`"
            )
        if self.progress and (self.server or self.work or self.rate):
            raise ValueError("a continuous job takes no `server`, `work` or `rate`: `progress` counts its work")
        if self.window == "active" and (self.builtin or self.progress):
            raise ValueError('window = "active" is for a command that ends; this workload is measured under load')
        if self.work and self.rate:
            raise ValueError("give `work` (a count) or `rate` (work per second), not both")
        for key, name in (("work", self.work), ("rate", self.rate)):
            if name is not None and name not in self.metrics:
                raise ValueError(f"{key}: there is no metric {name!r}. {suggest(name, self.metrics)}")
        return self

    @property
    def markers(self) -> Markers:
        return self.window if isinstance(self.window, Markers) else Markers()

    @property
    def counts_work(self) -> bool:
        """Whether its runs have the metrics `units_per_s` and `energy_per_unit_j`."""
        return bool(self.work or self.rate or self.progress)

    def check_swept(self, keys: Iterable[str]) -> None:
        """Raises ValueError unless its work can be compared across these keys of [sweep]."""
        if self.progress and self.progress.counters and (unlike := {"memory_mhz", "params"}.intersection(keys)):
            raise ValueError(
                f"sweep.{min(unlike)} changes what the GPU's counters show of the same work, so it cannot be swept "
                "with progress.counters. Let the job print its progress, and give progress.regex"
            )

    def notes(self) -> list[str]:
        """What its owner should know before the sweep starts."""
        notes = []
        if self.progress:
            notes.append(
                "The job is killed when the sweep ends or pauses, and starts afresh on a resume or when its "
                "parameters change. Do not sweep a run whose result you need, unless it saves checkpoints."
            )
        if self.progress and self.progress.counters:
            notes.append(
                "The job's pace is estimated from the GPU's activity counters, so it must do the same kind of work "
                "throughout. A pattern in its output, with progress.regex, is exact."
            )
        if self.visible_devices == "inherit":
            notes.append(
                'With visible_devices = "inherit" the job chooses its own GPUs. Only those of the sweep are set and '
                "measured."
            )
        elif "CUDA_VISIBLE_DEVICES" in self.env:
            notes.append(
                "workload.env.CUDA_VISIBLE_DEVICES is replaced by the sweep's GPUs. Choose them with `gpus`, and "
                "their form with workload.visible_devices."
            )
        return notes

    def templates(self) -> list[str]:
        """Every text in which placeholders are filled."""
        commands = (self.command, self.setup, self.before_run, self.after_run, self.teardown)
        texts = [*(word for argv in commands for word in argv or ()), *map(str, self.env.values()), self.cwd or ""]
        if self.server:
            texts += [*self.server.command, self.server.ready.http or "", str(self.server.ready.port)]
        return texts + [metric.file for metric in self.metrics.values() if metric.file]
