"""A first spec, and the schema that editors check specs against."""

from typing import Any

from orchestrator.gpu.device import GpuInfo
from orchestrator.spec.model import Spec


def json_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    for section in (schema, *schema["$defs"].values()):
        for name, key in section["properties"].items():
            if name in ("gpus", "builtin", "valid_if", "require") or (name, section["title"]) == ("window", "Schedule"):
                # One value may stand without its brackets.
                section["properties"][name] = {"anyOf": [key, {"type": ["string", "integer"]}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def starter(gpu: GpuInfo) -> str:
    clocks, lines = gpu.graphics_clocks(), []
    if len(clocks) > 1:
        low = min(clocks, key=lambda clock: abs(clock - 0.45 * clocks[-1]))
        lines.append(f'graphics_mhz = {{ from = {low}, to = "max" }}  # it allows {clocks[0]} to {clocks[-1]} MHz')
    if gpu.min_limit_w and gpu.max_limit_w and gpu.power_limit_w:
        axis = f'power_limit_w = {{ from = "min", to = {gpu.power_limit_w:g}, step = 25 }}'
        lines.append(f"{'# ' * bool(lines)}{axis}  # it allows {gpu.min_limit_w:g} to {gpu.max_limit_w:g} W")
    if len(gpu.clocks_mhz) > 1:
        lines.append(f'# memory_mhz = "all"  # {", ".join(map(str, sorted(gpu.clocks_mhz)))} MHz')
    axes = "\n".join(lines)
    return f"""\
# A sweep for {gpu}. `sweepctl plan` checks it and changes nothing.
name = "my-sweep"
gpus = [{gpu.index}]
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
