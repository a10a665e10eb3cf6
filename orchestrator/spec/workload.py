"""The [workload] section: what runs, and how its work is read."""

import re
from typing import Annotated, Literal, Self

import regex
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt, model_validator

from orchestrator.errors import suggest
from orchestrator.records import Scalar
from orchestrator.spec.fields import (
    Command,
    Name,
    Pattern,
    Seconds,
    Section,
    listed,
)
from orchestrator.spec.rules import Rule

DEFAULT_RESIDENTS = ["nvidia-cuda-mps-server", "nv-hostengine", "gnome-remote-desktop-daemon"]
Rules = Annotated[list[Annotated[str, AfterValidator(lambda text: Rule(text).text)]], BeforeValidator(listed)]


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
    regex: Pattern
    """Its first group is the running total of work. With no group, each match is one unit."""
    unit: str = "step"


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
    window: Markers = Field(default_factory=Markers)
    metrics: dict[Name, Metric] = {}
    work: str | None = None
    """The metric that counts units of work, such as tokens."""
    valid_if: Rules = []
    output_limit_mb: float = Field(2.0, ge=0.01, le=16)

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.builtin is None) == (self.command is None):
            raise ValueError('give either `command = […]` or `builtin = "gemm"`; see `sweepctl workloads`')
        if self.builtin and (self.server or self.progress or self.metrics or self.work):
            raise ValueError("`server`, `progress`, `metrics` and `work` go with `command`, not with `builtin`")
        if self.progress and (self.server or self.work):
            raise ValueError("a continuous job takes no `server` or `work`: `progress` counts its work")
        if self.work is not None and self.work not in self.metrics:
            raise ValueError(f"work: there is no metric {self.work!r}. {suggest(self.work, self.metrics)}")
        return self

    def templates(self) -> list[str]:
        """Every text in which placeholders are filled."""
        commands = (self.command, self.setup, self.before_run, self.after_run, self.teardown)
        texts = [*(word for argv in commands for word in argv or ()), *map(str, self.env.values()), self.cwd or ""]
        if self.server:
            texts += [*self.server.command, self.server.ready.http or "", str(self.server.ready.port)]
        return texts + [metric.file for metric in self.metrics.values() if metric.file]
