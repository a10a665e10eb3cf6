"""A first spec, and the schema that editors check specs against."""

import ast
import inspect
import itertools
import sys
from collections.abc import Iterator

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import ModelSchema

from orchestrator.hardware import GpuInfo
from orchestrator.knobs import GRAPHICS_CLOCK, POWER_LIMIT, Knob, every_knob
from orchestrator.records import Json
from orchestrator.spec.fields import Section
from orchestrator.spec.model import Spec
from orchestrator.spec.settings import can_sweep

LOWEST_USEFUL_CLOCK = 0.45
"""As a share of the top clock. Below it a job only takes longer at the same voltage."""
_LISTS = {"Spec": ["gpus"], "Workload": ["builtin", "valid_if", "attach"], "Goal": ["require"], "Schedule": ["window"]}
"""The keys whose one value may stand without its brackets."""


def _docstrings(section: type) -> Iterator[tuple[str, str]]:
    """Each field of a class that has a docstring under it."""
    for node in ast.parse(inspect.getsource(sys.modules[section.__module__])).body:
        if isinstance(node, ast.ClassDef) and node.name == section.__name__:
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        yield name, inspect.cleandoc(text)


class _Describing(GenerateJsonSchema):
    """pydantic's own `use_attribute_docstrings` reads the source as a class is made: 40 ms at every command's start."""

    def model_schema(self, schema: ModelSchema) -> Json:
        described, model = super().model_schema(schema), schema["cls"]
        for section in (base for base in model.__mro__ if issubclass(base, Section)):
            for name, text in _docstrings(section):
                described["properties"][model.model_fields[name].alias or name]["description"] = text
        return described


def json_schema() -> Json:
    schema = Spec.model_json_schema(schema_generator=_Describing)
    schema["properties"]["$schema"] = {"type": "string"}
    for section in (schema, *schema["$defs"].values()):
        for name in _LISTS.get(section.get("title", ""), ()):
            section["properties"][name] = {"anyOf": [section["properties"][name], {"type": ["string", "integer"]}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _axis_line(knob: Knob, gpu: GpuInfo) -> str:
    allowed, found = knob.allowed(gpu, {}), knob.found(gpu)
    assert allowed is not None
    axis = '"all"'
    if knob is GRAPHICS_CLOCK and found is not None:
        low_mhz = min(allowed.listed, key=lambda clock: abs(clock - LOWEST_USEFUL_CLOCK * found))
        axis = f'{{ from = {low_mhz}, to = "max" }}'
    elif knob is POWER_LIMIT:
        axis = f'{{ from = "min", to = {found:g}, step = {allowed.step:g} }}'  # never above the limit found
    comment = f"it allows {allowed.low:g} to {allowed.high:g} {knob.unit}"
    if allowed.reachable is not None:
        comment += f", and reaches {allowed.reachable:g}"
    return f"{knob.name} = {axis}  # {comment}"


def starter(gpu: GpuInfo, chosen: bool = False) -> str:
    """It sweeps the card's most useful knob, and shows the others as comments.

    It names the card only if that was `chosen`, so that otherwise Slurm or CUDA_VISIBLE_DEVICES decides.
    """
    gpus = f"gpus = [{gpu.index}]" if chosen else f'# gpus = [{gpu.index}]  # or "all"'
    knobs = [knob for knob in dict.fromkeys([GRAPHICS_CLOCK, POWER_LIMIT, *every_knob()]) if can_sweep(knob, [gpu])]
    axes = "\n# ".join(_axis_line(knob, gpu) for knob in knobs) or "# This card has no clock or limit to set."
    return f"""\
# A sweep for {gpu}. `sweepctl plan` checks it and changes nothing.
name = "my-sweep"
{gpus}
repeats = 3

[sweep]
{axes}
# params = {{ batch = [32, 64] }}  # reaches the command as {{batch}}

[workload]
builtin = "gemm"  # replace this line with your own command:
# command = ["python", "train.py", "--batch", "{{batch}}"]
timeout = "10m"
# window = {{ start = "training", end = "finished" }}  # lines of output that leave start-up out
# metrics = {{ images = {{ regex = 'saw (\\d+) images' }} }}
# work = "images"  # gives joules per image

[goal]
minimize = "energy"
max_slowdown = "5%"

[search]
strategy = "adaptive"  # a few well-chosen settings; "grid" measures them all

# [schedule]  # for `sweepctl submit`
# window = "weekdays 22:00-07:00"
"""
