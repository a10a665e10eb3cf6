"""The [sweep] section: the knobs and parameters to vary. It has a key for every knob in the table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema, create_model

from orchestrator import units
from orchestrator.errors import suggest
from orchestrator.knobs import Knob, every_knob
from orchestrator.spec.fields import MOST_POINTS, Name, ParamValues, Section

Term = float | str
"""A number, "min", "max", or a share of the value found such as "70%"."""
Axis = list[Any]
"""Terms, and ranges {"from": Term, "to": Term, "step": Term | None}. A sweep's spec is stored in this form."""
UNSET = "unset"
"""An item of an axis that leaves its knob as it was found."""

_RANGE_KEYS = ("from", "to", "step")
_SCHEMA = WithJsonSchema(
    {"type": ["array", "object", "string", "number"], "examples": ["all", {"from": "min", "to": "max", "step": 100}]}
)


def _amount(knob: Knob, written: object) -> Term:
    if knob.takes_shares and isinstance(written, str) and written.strip().endswith("%"):
        return f"{units.percent(written):.10g}%"
    return knob.parse(written)


def _term(knob: Knob, written: object) -> Term:
    if isinstance(written, str) and (word := written.strip().lower()) in ("min", "max"):
        return word
    return _amount(knob, written)


def _range(knob: Knob, written: dict[str, object]) -> dict[str, Term | None]:
    for key in written:
        if key not in _RANGE_KEYS:
            raise ValueError(f"a range has no key {key!r}. {suggest(str(key), _RANGE_KEYS)}")
    step = None if written.get("step") is None else _amount(knob, written["step"])
    if step == "0%" or (isinstance(step, int | float) and step <= 0):
        raise ValueError("the step must be above 0")
    return {"from": _term(knob, written.get("from", "min")), "to": _term(knob, written.get("to", "max")), "step": step}


def _item(knob: Knob, written: object) -> Term | dict[str, Term | None]:
    if isinstance(written, dict):
        return _range(knob, written)
    if isinstance(written, str) and written.strip().lower() == "all":
        return _range(knob, {})
    if isinstance(written, str) and written.strip().lower() == UNSET:
        return UNSET
    if isinstance(written, str) and written.count(":") in (1, 2):
        return _range(knob, dict(zip(_RANGE_KEYS, written.split(":"), strict=False)))
    return _term(knob, written)


def _validator(knob: Knob) -> Callable[[object], Axis]:
    """Turns every way of writing an axis into the stored one."""

    def validate(written: object) -> Axis:
        items = [written]
        if isinstance(written, str):
            items = list(written.split(","))
        elif isinstance(written, list):
            items = written
        if not 0 < len(items) <= MOST_POINTS:
            raise ValueError(f"give 1 to {MOST_POINTS:,} values, or leave the key out")
        return [_item(knob, item) for item in items]

    return validate


class _AxesWithoutKnobs(Section):
    mechanism: Literal["auto", "lock", "application"] = "auto"
    """How clocks are set: locks where the card has them, or application clocks."""
    params: dict[Name, ParamValues] = {}

    def axes(self) -> dict[Knob, Axis]:
        """The knobs that are swept."""
        return {knob: axis for knob in every_knob() if (axis := getattr(self, knob.name, None)) is not None}


if TYPE_CHECKING:
    Axes = _AxesWithoutKnobs
else:
    Axes = create_model(
        "Axes",
        __base__=_AxesWithoutKnobs,
        __module__=__name__,
        **{
            knob.name: (Annotated[Axis, BeforeValidator(_validator(knob)), _SCHEMA] | None, None)
            for knob in every_knob()
        },
    )
