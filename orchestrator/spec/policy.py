"""The site's configuration file, and the bounds it puts on sweeps."""

import contextlib
import grp
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from orchestrator.errors import DeniedError, InputError, KnobDeniedError
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT, every_knob
from orchestrator.records import Setting
from orchestrator.spec.fields import Celsius, Megahertz, Name, Percent, Seconds, Section, Watts
from orchestrator.spec.load import read_document
from orchestrator.spec.model import ExtraSensor
from orchestrator.spec.workload import DEFAULT_RESIDENTS
from orchestrator.textfile import UNREADABLE, decode_unicode
from orchestrator.users import user_name
from orchestrator.validation import validate


def knob_values(settings: Sequence[Setting]) -> dict[str, list[float]]:
    """For each knob, the values that it takes in these settings."""
    return {
        knob.name: sorted({value for setting in settings if (value := setting.value(knob)) is not None})
        for knob in every_knob()
    }


def _group_names(gids: Collection[int]) -> set[str]:
    names = set()
    for gid in gids:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(gid).gr_name)
    return names


class Policy(Section):
    gpus: list[StrictInt | str] | None = None
    min_graphics_mhz: Megahertz | None = None
    max_graphics_mhz: Megahertz | None = None
    min_memory_mhz: Megahertz | None = None
    max_memory_mhz: Megahertz | None = None
    min_power_limit_w: Watts | None = None
    max_power_limit_w: Watts | None = None
    allow_raising_power_limit: StrictBool = False
    max_temperature_c: Celsius | None = None
    return_lock_mhz: Annotated[list[StrictInt], Field(min_length=2, max_length=2)] | None = None
    max_sweeps_per_user: StrictInt = 2000
    ignore_processes: list[str] = DEFAULT_RESIDENTS
    """Name patterns of residents that do not make a GPU busy."""
    allow_attaching_others: StrictBool = False
    """Whether a sweep through the daemon may attach another user's processes, as those that Docker starts are."""
    max_run_time_s: Seconds = Field(24 * 3600.0, alias="max_run_time", gt=0)
    """How long one run may hold a GPU at a setting, preparation included."""
    max_run_dir_mb: float = Field(10_000.0, gt=0)
    """What one sweep's {run_dir} folders may hold together."""
    max_priority: Annotated[StrictInt, Field(ge=-100, le=100)] = 100
    """A higher priority counts as this one, except root's."""
    allow_leases: StrictBool = True
    """Whether users other than root may borrow the daemon's setters for a job of their own."""
    max_lease_time_s: Annotated[Seconds, Field(gt=0)] | None = Field(None, alias="max_lease_time")
    """How long one lease may last."""
    hold_users: list[StrictInt | str] = []
    """Who, besides root, may make and release holds: names or numbers."""
    hold_groups: list[StrictInt | str] = []
    """The groups whose members may."""

    def may_hold(self, uid: int, gids: Collection[int]) -> bool:
        if uid == 0 or uid in self.hold_users or user_name(uid) in self.hold_users:
            return True
        return bool(self.hold_groups) and not {*gids, *_group_names(gids)}.isdisjoint(self.hold_groups)

    def priority_for(self, uid: int, asked: int) -> int:
        return asked if uid == 0 else min(asked, self.max_priority)

    def _lock_mhz(self, gpu: GpuInfo) -> int | None:
        """Someone else's lock is a ceiling. The one that the site names is only what the card returns to."""
        return gpu.found_lock_mhz[1] if gpu.found_lock_mhz and self.return_lock_mhz is None else None

    def lowered(self, setting: Setting, gpus: Sequence[GpuInfo]) -> Setting:
        """The setting with each value brought down to the highest that is allowed. Ending it would raise them."""
        for knob, value in setting.items():
            bounds = [getattr(self, f"max_{knob.name}", None)]
            if knob is POWER_LIMIT:
                bounds += [gpu.ceiling_w if self.allow_raising_power_limit else gpu.power_limit_w for gpu in gpus]
            if knob is GRAPHICS_CLOCK:
                bounds += map(self._lock_mhz, gpus)
            highest = min([value, *filter(None, bounds)])
            if highest < value and (allowed := knob.allowed(gpus[0], {})):
                listed = [one for one in allowed.listed if one <= highest]
                setting = setting.with_value(knob, listed[-1] if listed else max(highest, allowed.low))
        return setting

    def check(self, gpus: Sequence[GpuInfo], settings: Sequence[Setting]) -> None:
        self.check_values(gpus, knob_values(settings))

    def check_values(self, gpus: Sequence[GpuInfo], values: Mapping[str, Sequence[float]]) -> None:
        allowed = [str(one).lower() for one in self.gpus or ()]
        for gpu in gpus:
            if self.gpus is not None and str(gpu.index) not in allowed and gpu.uuid.lower() not in allowed:
                raise DeniedError(f"gpus: site policy does not allow {gpu}. Allowed: {', '.join(allowed) or 'none'}.")
            highest_w = max(values.get(POWER_LIMIT.name, ()), default=0)
            if gpu.ceiling_w is not None and highest_w > gpu.ceiling_w:
                raise DeniedError(
                    f"{highest_w:g} W is above the {gpu.ceiling_w:g} W at which {gpu} is held. "
                    "Choose a lower limit; `sweepctl hold` shows whose hold it is."
                )
            highest_mhz, lock_mhz = max(values.get(GRAPHICS_CLOCK.name, ()), default=0), self._lock_mhz(gpu)
            if lock_mhz is not None and highest_mhz > lock_mhz:
                raise DeniedError(
                    f"{highest_mhz:g} MHz is above the {lock_mhz} MHz at which someone else seems to have locked "
                    f"{gpu}. Choose a lower clock, or have the lock's owner clear it."
                )
        for name, some in values.items():
            low, high = getattr(self, f"min_{name}", None), getattr(self, f"max_{name}", None)
            for value in some:
                if (low is not None and value < low) or (high is not None and value > high):
                    limits = (("at least", low), ("at most", high))
                    bounds = " and ".join(f"{words} {bound:g}" for words, bound in limits if bound is not None)
                    raise KnobDeniedError(
                        f"site policy allows {bounds}, not {value:g}",
                        "Narrow the range.",
                        name,
                        "Choose a value that it allows.",
                    )

    def check_not_raised(self, gpus: Sequence[GpuInfo], values: Mapping[str, Sequence[float]]) -> None:
        highest_w = max(values.get(POWER_LIMIT.name, ()), default=None)
        if highest_w is None or self.allow_raising_power_limit:
            return
        for gpu in gpus:
            if gpu.power_limit_w is not None and highest_w > gpu.power_limit_w:
                raise KnobDeniedError(
                    f"{highest_w:g} W is above the {gpu.power_limit_w:g} W found on {gpu}",
                    "Choose lower limits, or ask for allow_raising_power_limit in the site policy.",
                    POWER_LIMIT.name,
                )


class Metrics(Section):
    enabled: StrictBool = False
    host: str = "127.0.0.1"
    port: Annotated[StrictInt, Field(ge=1, le=65535)] = 9835


class Auto(Section):
    """What the daemon does with jobs that never named it."""

    mode: Literal["off", "watch", "tune"] = "off"
    max_slowdown_pct: Percent = Field(5.0, alias="max_slowdown", le=100)
    min_job_time_s: Seconds = Field(120.0, alias="min_job_time")
    rest_of_node_w: Watts = Field(0.0, alias="rest_of_node", le=10_000)
    except_users: list[StrictInt | str] = []
    except_processes: list[str] = []
    """Patterns of the names of programs or scripts."""


class Config(Section):
    socket_group: str | None = None
    database_url: str | None = None
    driver_timeout_s: Seconds = Field(30.0, alias="driver_timeout", ge=1)
    hold_check_period_s: Seconds = Field(30.0, alias="hold_check_period", ge=1)
    requests_per_s: float = Field(100.0, gt=0)
    policy: Policy = Field(default_factory=lambda: Policy.model_validate({}))
    metrics: Metrics = Field(default_factory=Metrics)
    auto: Auto = Field(default_factory=lambda: Auto.model_validate({}))
    sensors: dict[Name, ExtraSensor] = {}


def load_config(path: Path, required: bool = False) -> Config:
    document = read_document(path, decode_unicode) if required or path.exists() else {}
    values = {
        f"{name}.{key}": value
        for name, part in document.items()
        if isinstance(part, dict)
        for key, value in part.items()
    }
    if keys := [key for key, value in (values | document).items() if UNREADABLE in str(value)]:
        raise InputError(f"{path}: {keys[0]} has a character that is not UTF-8. Save the file as UTF-8.")
    return validate(Config, document, str(path))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Site:
    """The site's configuration as it is at this moment."""

    def __init__(self, source: Path | Config, required: bool = False) -> None:
        """From a file, which is followed, or as a daemon has given it."""
        self._path = source if isinstance(source, Path) else None
        self._stamp = self._path and _stamp(self._path)
        self._config = load_config(source, required) if isinstance(source, Path) else source
        self.problem: str | None = None
        """Why the file's present content is not in force."""

    @property
    def config(self) -> Config:
        """An edit counts at once. A file that is missing, empty or wrong lifts nothing: the last good one holds."""
        if self._path and (stamp := _stamp(self._path)) != self._stamp:
            self._stamp = stamp
            try:
                if stamp and stamp[1] == 0:  # as it is for a moment while an editor writes it
                    raise InputError(f"{self._path} is empty.")
                self._config, self.problem = load_config(self._path, required=True), None
            except InputError as error:
                self.problem = f"The last valid configuration stays in force. {error}"
                logging.getLogger("sweepctl").error("%s", self.problem)
        return self._config
