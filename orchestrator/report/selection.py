"""Choosing points by the values of their knobs and parameters, as `--where` does."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from orchestrator import units
from orchestrator.errors import InputError, suggest
from orchestrator.knobs import every_knob
from orchestrator.records import Json, Point, Scalar

UNSET = "unset"
"""Stands for a knob that was left as it was found."""
VALUES_LISTED = 12


def coordinates(point: Point) -> Json:
    return point.setting.to_json() | point.params


def value_text(value: Scalar | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.10g}"
    return UNSET if value is None else str(value)


def place_text(values: Json) -> str:
    """Such as "300 W, n=512". Knobs that are not set are not named."""
    knobs = {knob.name: knob for knob in every_knob()}
    return ", ".join(
        knobs[name].text(value) if name in knobs else f"{name}={value_text(value)}"
        for name, value in values.items()
        if value is not None
    )


def _means(text: str, name: str, value: Scalar | None) -> bool:
    if text in (value_text(value), str(value)):
        return True
    number = units.finite(text)
    for knob in every_knob():
        if knob.name == name:
            with contextlib.suppress(ValueError):
                number = knob.parse(text)
    return number is not None and not isinstance(value, bool) and number == value


@dataclass(frozen=True)
class Selection:
    wanted: Mapping[str, list[Scalar | None]] = field(default_factory=dict)

    @classmethod
    def among(cls, points: Sequence[Point], pairs: Sequence[tuple[str, str]]) -> Self:
        """From names, each with one value or several between commas. Every one must occur among the points."""
        places = [coordinates(point) for point in points] if pairs else []
        names = {name for place in places for name, value in place.items() if value is not None}
        wanted: dict[str, list[Scalar | None]] = {}
        for name, listed in pairs:
            if name not in names:
                raise InputError(f"--where: no point has {name!r}. {suggest(name, names)}")
            values = list(dict.fromkeys(place[name] for place in places if name in place))
            for text in [listed] if listed in values else listed.split(","):
                if not (found := [value for value in values if _means(text.strip(), name, value)]):
                    known = units.some_of(list(map(value_text, values)), VALUES_LISTED)
                    raise InputError(f"--where: no point has {name}={text}. Choose from: {known}.")
                wanted.setdefault(name, []).extend(found)
        return cls(wanted)

    def keeps(self, place: Json, baseline: bool) -> bool:
        """A baseline stays whatever its setting, since the other points are judged against it."""
        exempt = {knob.name for knob in every_knob()} if baseline else ()
        return all(
            place[name] in values for name, values in self.wanted.items() if name in place and name not in exempt
        )
