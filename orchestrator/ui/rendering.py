"""The page's templates, and the short texts that they use."""

import itertools
import re
import socket
import time
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape

from orchestrator import __version__, units
from orchestrator.answers.goal import goal_text
from orchestrator.gpu.device import Throttle
from orchestrator.leases.records import lease_note
from orchestrator.meter.monitor import HISTORY_S, STALE_S
from orchestrator.records import without_output
from orchestrator.report import tables
from orchestrator.status import Status, model_of, sweep_note
from orchestrator.ui.overview import Work, kind_of

THROTTLES = {
    Throttle.POWER_CAP: "at its power limit",
    Throttle.POWER_SUPPLY: "slowed by its power supply",
    Throttle.THERMAL: "slowed by heat",
    Throttle.HARDWARE: "slowed by the hardware",
}
SHORTEST_TRACE_S = 60.0
SMALL_KWH = 0.1
UUID_SHOWN = len("GPU-") + 8


def when(moment: float) -> str:
    """In the node's time zone, with no more of the date than is needed."""
    then, now = datetime.fromtimestamp(moment), datetime.now()
    if then.date() == now.date():
        return f"{then:%H:%M}"
    return f"{then.day} {then:%b %H:%M}" if then.year == now.year else f"{then.day} {then:%b %Y}"


def with_code(text: str) -> Markup:
    """Messages put commands between backticks."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def note(work: Work, whole: bool = False) -> str:
    text = sweep_note(work) if isinstance(work, Status) else lease_note(work)
    return text if whole else without_output(text) or ""


def place(work: Work, numbers: dict[str, int] | None = None) -> str:
    """Its GPU, after its node if that is another. `numbers` are those of the GPUs that the page shows, by UUID."""
    if numbers and work.uuids and not work.simulated and all(uuid in numbers for uuid in work.uuids):
        return f"GPU {','.join(str(numbers[uuid]) for uuid in work.uuids)}"
    if isinstance(work, Status):
        card = work.card
    else:
        card = model_of(work.gpu_name) or ",".join(uuid[:UUID_SHOWN] for uuid in work.uuids)
    return card if work.host in (None, "", socket.gethostname()) else f"{work.host}: {card}"


def kwh_text(*energies_kwh: float) -> str:
    """One figure, or the ends of an interval in one unit."""
    unit, scale = ("Wh", 1000) if max(map(abs, energies_kwh)) < SMALL_KWH else ("kWh", 1)
    return f"{' to '.join(units.number_text(scale * energy_kwh) for energy_kwh in energies_kwh)} {unit}"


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
        texts = (units.cell_text, units.duration_text, units.energy_text, units.number_text, units.percent_text)
        ours = (when, with_code, note, place, model_of, throttles, trace_lines, trace_span_s)
        environment.filters.update({f.__name__: f for f in (*texts, *ours, kind_of, goal_text, tables.basis)})
        environment.globals.update(link=self.link, token=token, now=time.time, zone=lambda: time.strftime("%Z"))
        environment.globals.update(host=socket.gethostname(), version=__version__, kwh_text=kwh_text)
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}

    def link(self, *parts: str, **query: object) -> str:
        """Every link carries the token. A cookie would also go to any other user's server on the same host."""
        path = "/".join(quote(part, safe="") for part in parts)
        return f"/{path}?{urlencode({'token': self._token} | query, doseq=True)}"

    def render(self, template: str, **values: object) -> str:
        return self._environment.get_template(template).render(values)
