"""What `plot` does."""

import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import InputError, SweepctlError, SweepctlWarning, suggest
from orchestrator.report import rendering
from orchestrator.report.charts import SANS, Chart
from orchestrator.report.gallery import Catalogue
from orchestrator.report.reading import fleet_in
from orchestrator.report.subject import BY_SWEEP, NO_PANELS, Subject, View

POINTS_IN = {"in": 72, "cm": 72 / 2.54, "mm": 72 / 25.4, "pt": 1}
SIDES_PT = 72, 2880
FAMILIES = {"sans": SANS, "serif": ("Times New Roman", "Times", "Liberation Serif", "Nimbus Roman", "DejaVu Serif")}
SAME_FAMILY = {"helvetica": "sans", "arial": "sans", "sans-serif": "sans", "times": "serif", "times new roman": "serif"}


def size_pt(text: str) -> tuple[float, float]:
    found = re.fullmatch(
        r"(\d{1,4}\.?\d*)(in|cm|mm|pt)?[x×](\d{1,4}\.?\d*)(in|cm|mm|pt)", "".join(text.lower().split())
    )
    if not found:
        raise InputError(
            f"--size: {text[:60]!r} is not a size. Write it like 3.3x2.4in or 8.5x6cm; mm and pt work too."
        )
    width_pt = round(float(found[1]) * POINTS_IN[found[2] or found[4]])
    height_pt = round(float(found[3]) * POINTS_IN[found[4]])
    if not all(SIDES_PT[0] <= side <= SIDES_PT[1] for side in (width_pt, height_pt)):
        raise InputError(f"--size: each side must be from 1 to 40 inches, and {text!r} is not.")
    return width_pt, height_pt


def font_families(name: str | None) -> tuple[str, ...]:
    """A font and those that can stand in for it. It warns if this machine has none of them."""
    if name is None:
        return SANS
    if not re.fullmatch(r"[^\W\d_][\w -]{0,80}", name):
        raise InputError(f"--font: {name[:60]!r} is not a font's name. Give serif, sans, or a name from `fc-list`.")
    families = FAMILIES.get(SAME_FAMILY.get(name.lower(), name.lower()), (name,))
    if not rendering.installed(families):
        remedy = "`fc-list : family` lists those that are."
        warnings.warn(
            f"The font {name!r} is not installed, so another is used. {remedy}", SweepctlWarning, stacklevel=2
        )
    return (*families, *SANS)


def catalogue_of(subjects: Sequence[Subject], view: View | None = None) -> Catalogue:
    view = view or View()
    places = [place for subject in subjects for place in subject.places.values()]
    known = {BY_SWEEP, NO_PANELS, *(name for place in places for name, value in place.items() if value is not None)}
    if unknown := set(view.panels) - known:
        raise InputError(f"--panels: no point has {min(unknown)!r}. {suggest(min(unknown), known)}")
    return Catalogue(subjects, view, fleet_in(subjects[0].results) if len(subjects) == 1 else None)


def chosen_charts(catalogue: Catalogue, names: Sequence[str], most: int | None = None) -> list[Chart]:
    """The charts with these names, or with none given, the first `most` of the usual ones."""
    charts = list(map(catalogue.named, dict.fromkeys(names))) or list(itertools.islice(catalogue.usual(), most))
    if not charts:
        raise SweepctlError("No setting or parameter varies and there are no samples, so there is nothing to draw.")
    return charts


def files_in(folder: Path, charts: Sequence[Chart], form: str) -> dict[Path, Chart]:
    """A file for each chart, in a folder that is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another path.") from None
    return {folder / f"{chart.name}.{form}": chart for chart in charts}
