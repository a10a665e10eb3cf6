"""How large a new sweep may be. docs/operating.md states these limits."""

import json
import math

from orchestrator.errors import InputError
from orchestrator.spec.fields import MOST_POINTS
from orchestrator.spec.model import Spec

LARGEST_VALUE_BYTES = 128 << 10
"""Linux passes no longer argument to a program."""
LARGEST_PARAMS_BYTES = 32 << 20
LARGEST_SPEC_BYTES = 4 << 20


def check_size(spec: Spec) -> None:
    """Refuse by arithmetic what would take a long time or much memory to plan."""
    fixed = spec.workload.params if spec.workload else {}
    values = {name: [value] for name, value in fixed.items()} | spec.sweep.params
    sizes = {name: max(len(json.dumps(value)) for value in some) for name, some in values.items()}
    for name, size_bytes in sizes.items():
        if size_bytes > LARGEST_VALUE_BYTES:
            raise InputError(
                f"params.{name}: a value is over the limit of 128 KiB. Put it in a file, and pass the path."
            )
    combinations = math.prod(map(len, values.values()))
    each_bytes = sum(len(name) + size_bytes for name, size_bytes in sizes.items())
    # Too many points are refused by the plan, with their own remedy.
    if combinations <= MOST_POINTS and combinations * each_bytes > LARGEST_PARAMS_BYTES:
        raise InputError(
            f"params: {combinations:,} combinations of {each_bytes:,} bytes each are over the limit of 32 MiB. "
            "Write a long fixed value into the command or a file, or sweep fewer values."
        )
    if len(json.dumps(spec.to_json())) > LARGEST_SPEC_BYTES:
        raise InputError("With its ranges written out, the spec is over the limit of 4 MiB. Sweep fewer values.")
