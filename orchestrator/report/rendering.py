"""The one way to vl-convert, whose JavaScript engine ends the process if it cannot reserve its address space."""

import functools
import importlib.util
import re
import resource
from types import ModuleType

import psutil

from orchestrator.errors import SweepctlError
from orchestrator.records import Json

GIB = 2**30
RESERVED_GIB = 65
"""V8 maps 64 GiB for its heap as it starts, and touches almost none of it."""
PNG_DPI = 300


class CannotDrawError(SweepctlError):
    """Charts cannot be drawn in this process, though everything else works."""


@functools.cache  # once the engine runs, its reservation would count against itself
def obstacle() -> str | None:
    """Why no chart can be drawn here, if that is so."""
    if importlib.util.find_spec("vl_convert") is None:
        return "Charts cannot be drawn, because this Python lacks their engine. Run `pip install vl-convert-python`."
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    needed = psutil.Process().memory_info().vms + RESERVED_GIB * GIB
    if limit == resource.RLIM_INFINITY or limit >= needed:
        return None
    return (
        f"Charts cannot be drawn under `ulimit -v` of {limit / GIB:.3g} GiB: their engine, V8, reserves "
        f"{needed / GIB:.0f} GiB of addresses, though it uses little memory. Run this where there is no such limit, as "
        "in a job on a compute node, or take the file of `sweepctl export` to another machine and `sweepctl import` it."
    )


def check() -> None:
    if reason := obstacle():
        raise CannotDrawError(reason)


def _engine() -> ModuleType:
    """Loaded only to draw, so that tables and exports need none of it."""
    check()
    return importlib.import_module("vl_convert")


def _svg(spec: Json) -> str:
    return _engine().vegalite_to_svg(spec)


def size_pt(spec: Json) -> tuple[float, float]:
    """With its title, axes and legend."""
    width, height = re.findall(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', _svg(spec))[0]
    return float(width), float(height)


def image(spec: Json, form: str) -> bytes:
    """As svg, pdf or png."""
    if form == "svg":
        return _svg(spec).encode()
    if form == "pdf":
        return _engine().vegalite_to_pdf(spec)
    return _engine().vegalite_to_png(spec, ppi=PNG_DPI)


@functools.cache
def vega_library() -> str:
    """The script with which a page draws charts."""
    return _engine().javascript_bundle()


def has_font(families: str) -> bool:
    """A missing font is replaced in silence, so its text is drawn with two fallbacks, which then differ."""
    marks = [{"type": "text", "text": "Ag", "font": f"{families}, {other}"} for other in ("monospace", "sans-serif")]
    first, second = (_engine().vegalite_to_png({"data": {"values": [{}]}, "mark": mark}) for mark in marks)
    return first == second
