"""The value types of a spec: quantities with units, and axes to sweep along."""

import math
import re
import shlex
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StrictInt,
    WithJsonSchema,
)

from orchestrator import units
from orchestrator.errors import suggest
from orchestrator.records import LONGEST_NAME, RESERVED_NAMES, Scalar

MOST_POINTS = 100_000
LONGEST_COMMAND = 128 << 10
"""Of one that is written as a single string, whose splitting takes quadratic time."""


class Section(BaseModel):
    # The docstring under a key becomes its description in `starter.json_schema`.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _quantity(*examples: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["number", "string"], "examples": list(examples)})


Seconds = Annotated[float, BeforeValidator(units.seconds), _quantity("90s", "10m")]
Watts = Annotated[float, BeforeValidator(units.watts), _quantity("300W")]
Megahertz = Annotated[float, BeforeValidator(units.megahertz), _quantity("1200MHz")]
Celsius = Annotated[float, BeforeValidator(units.celsius), _quantity("50C")]
Percent = Annotated[float, BeforeValidator(units.percent), PlainSerializer(lambda v: f"{v}%"), _quantity("5%")]


def _checked_range(value: dict[str, Any]) -> dict[str, Any]:
    for key in value:
        if key not in ("from", "to", "step"):
            raise ValueError(f"a range has no key {key!r}. {suggest(str(key), ('from', 'to', 'step'))}")
    return value


def steps(low: float, high: float, step: float) -> list[float]:
    """From `low` towards `high`, in either direction, without passing it."""
    count = abs(high - low) / step + 1e-9
    if not count < MOST_POINTS:
        raise ValueError(f"the range has more than {MOST_POINTS:,} points; choose a larger step")
    return [round(low + i * (step if high >= low else -step), 9) for i in range(int(count) + 1)]


def _param_values(value: Any) -> list[Scalar]:
    if isinstance(value, dict):
        low, high, step = (_checked_range(value).get(key) for key in ("from", "to", "step"))
        numbers: list[Any] = [low, high, 1 if step is None else step]
        if not all(isinstance(n, int | float) and abs(n) < 1e18 for n in numbers) or numbers[2] <= 0:
            raise ValueError("a range needs the numbers `from` and `to`, and a `step` above 0")
        return list(steps(*numbers))
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(v, Scalar) for v in values):
        raise ValueError("give a number, text or true/false, a non-empty list of those, or a range")
    if any((isinstance(v, float) and not math.isfinite(v)) or (isinstance(v, str) and "\0" in v) for v in values):
        raise ValueError("a value must be a finite number, or text without NUL")
    return list({repr(v): v for v in values}.values())


ParamValues = Annotated[
    list[Scalar], BeforeValidator(_param_values), WithJsonSchema({"examples": [[32, 64], {"from": 1, "to": 8}]})
]


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", name):
        raise ValueError(f"{name[:70]!r} must be letters, digits and underscores, and not start with a digit")
    if name in RESERVED_NAMES:
        raise ValueError(f"{name!r} is already a column of the results; choose another name, such as 'my_{name}'")
    return name


Name = Annotated[str, AfterValidator(_name)]
SweepName = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME, pattern=r"^[^\x00-\x1f\x7f]+$")]


def _argv(value: Any) -> Any:
    if isinstance(value, str):
        if len(value) > LONGEST_COMMAND:
            raise ValueError("the command is over the limit of 128 KiB; put it in a script")
        value = shlex.split(value)
        if operators := {"|", "&&", "||", ";", ">", ">>", "<", "2>&1"} & set(value):
            raise ValueError(f'no shell runs this, so {min(operators)!r} would be an argument; use ["sh", "-c", "…"]')
    if not isinstance(value, list) or not value or not all(isinstance(word, Scalar) for word in value):
        raise ValueError('give the program and its arguments, like ["python", "train.py"]')
    if any("\0" in str(word) for word in value):
        raise ValueError("an argument cannot hold NUL")
    return [str(word) for word in value]


Command = Annotated[list[str], BeforeValidator(_argv), WithJsonSchema({"type": ["array", "string"]})]


def _pattern(text: str) -> str:
    import regex

    # The engine unrolls counted repeats when it compiles them.
    unrolled = math.prod(int(count) or 1 for count in re.findall(r"\{(\d{1,12})", text[:2000]))
    if len(text) > 2000 or unrolled > 1_000_000:
        raise ValueError("the regular expression is too large; shorten it, or use + in place of large {counts}")
    try:
        regex.compile(text)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise ValueError(f"not a regular expression ({error}); put a backslash before special characters") from None
    return text


Pattern = Annotated[str, AfterValidator(_pattern)]


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
UserId = Annotated[StrictInt, Field(ge=0, lt=2**32 - 1)]
"""Of a user or a group."""
