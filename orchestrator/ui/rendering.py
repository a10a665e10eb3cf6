"""The page's templates, and the short texts that they use."""

import itertools
import re
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote, urlencode

import jinja2
from jinja2.runtime import Context
from markupsafe import Markup, escape

from orchestrator import __version__, units
from orchestrator.answers.goal import goal_text
from orchestrator.gpu.device import Throttle
from orchestrator.leases.records import SAVING_NOTE, LeaseRecord, lease_note
from orchestrator.meter.monitor import HISTORY_S, STALE_S
from orchestrator.records import without_output
from orchestrator.report import tables
from orchestrator.status import UUID_START, Status, model_of, sweep_note
from orchestrator.ui.overview import Work, gpu_numbers, kind_of
from orchestrator.usage.records import JOULES_PER_KWH

THROTTLES = {
    Throttle.POWER_CAP: "at its power limit",
    Throttle.POWER_SUPPLY: "slowed by its power supply",
    Throttle.THERMAL: "slowed by heat",
    Throttle.HARDWARE: "slowed by the hardware",
}
SHORTEST_TRACE_S = 60.0


def when(moment: float) -> str:
    """In the node's time zone, with no more of the date than is needed."""
    then, now = datetime.fromtimestamp(moment), datetime.now()
    if then.date() == now.date():
        return f"{then:%H:%M}"
    return f"{then.day} {then:%b %H:%M}" if then.year == now.year else f"{then.day} {then:%b %Y}"


def with_code(text: str) -> Markup:
    """Messages put commands between backticks."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


@jinja2.pass_context
def note(page: Context, work: Work, whole: bool = False) -> str:
    text = sweep_note(work) if isinstance(work, Status) else lease_note(work, page["unit"].of_j)
    return text if whole else without_output(text) or ""


def place(work: Work, known_numbers: Mapping[str, int] | None = None, with_model: bool = True) -> str:
    """Its GPU, after its node if that is another. `known_numbers` are those of this node's GPUs, by UUID."""
    numbers, is_here = gpu_numbers(work, known_numbers or {}), work.host in (None, "", socket.gethostname())
    number = ",".join([*map(str, numbers)] or [uuid.removeprefix("GPU-")[:UUID_START] for uuid in work.uuids])
    model = model_of(work.gpu_name) if with_model or not (numbers and is_here) or work.simulated else ""
    card = " ".join(filter(None, (number and f"GPU {number}", model))) or "an unnamed GPU"
    return card if is_here else f"{work.host}: {card}"


def why_no_saving(lease: LeaseRecord) -> str | None:
    if isinstance(told := lease.account.summary.get(SAVING_NOTE), str):
        return told
    if lease.account.saved_j is not None:
        return None
    if lease.account.basis:
        return f"No saving is claimed, although the setting came from {lease.account.basis}."
    return "No saving is claimed, because no sweep or tuning backs this setting."


class EnergyUnit(NamedTuple):
    """A page has one, so that its figures can be compared at a glance."""

    name: str
    per_kwh: float

    @classmethod
    def for_largest(cls, works: Iterable[Work] = (), *energies_kwh: float) -> "EnergyUnit":
        used_j = [work.account.energy_j or 0.0 for work in works if isinstance(work, LeaseRecord)]
        largest_kwh = max([0.0, *energies_kwh, *(energy_j / JOULES_PER_KWH for energy_j in used_j)])
        return cls("Wh", 1000) if largest_kwh < 1 else cls("kWh", 1)

    def figures(self, *energies_kwh: float) -> str:
        """One, or the ends of an interval."""
        return " to ".join(units.number_text(self.per_kwh * energy_kwh) for energy_kwh in energies_kwh)

    def of_kwh(self, *energies_kwh: float) -> str:
        return f"{self.figures(*energies_kwh)} {self.name}"

    def of_j(self, *energies_j: float) -> str:
        return self.of_kwh(*(energy_j / JOULES_PER_KWH for energy_j in energies_j))


def throttles(throttle: Throttle) -> list[str]:
    return [text for cause, text in THROTTLES.items() if cause in throttle]


def trace_span_s(power_w: Sequence[tuple[float, float]]) -> float:
    """Whole minutes, so that the line moves at an even pace."""
    oldest_s = power_w[0][0] if power_w else 0.0
    return min(HISTORY_S, SHORTEST_TRACE_S * (1 + oldest_s // SHORTEST_TRACE_S))


def trace_lines(power_w: Sequence[tuple[float, float]], top_w: float) -> list[list[tuple[float, float]]]:
    """Corners in a square of 100, from zero watts up. The line breaks where nothing was read."""
    span_s = trace_span_s(power_w)
    lines: list[list[tuple[float, float]]] = []
    for (earlier_s, _), (age_s, watts) in itertools.pairwise([(float("inf"), 0.0), *power_w]):
        if earlier_s - age_s > STALE_S:
            lines.append([])
        lines[-1].append((round(100 * (1 - age_s / span_s), 1), round(100 * (1 - watts / top_w), 1)))
    return lines


class Renderer:
    def __init__(self, token: str) -> None:
        self._token = token
        self._environment = environment = jinja2.Environment(
            loader=jinja2.PackageLoader("orchestrator.ui"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        texts = (units.cell_text, units.duration_text, units.number_text, units.percent_text)
        ours = (when, with_code, note, place, model_of, throttles, trace_lines, trace_span_s, why_no_saving)
        environment.filters.update({f.__name__: f for f in (*texts, *ours, kind_of, goal_text, tables.basis)})
        environment.globals.update(link=self.link, token=token, now=time.time, zone=lambda: time.strftime("%Z"))
        environment.globals.update(host=socket.gethostname(), version=__version__)

    def link(self, *parts: str, **query: object) -> str:
        """Every link carries the token. A cookie would also go to any other user's server on the same host."""
        path = "/".join(quote(part, safe="") for part in parts)
        return f"/{path}?{urlencode({'token': self._token} | query, doseq=True)}"

    def render(self, template: str, **values: object) -> str:
        return self._environment.get_template(template).render(values)
