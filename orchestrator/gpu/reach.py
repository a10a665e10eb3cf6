"""Remembering the highest clock that a card reaches. Many list clocks that they never attain."""

import contextlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from orchestrator.hardware import GpuInfo
from orchestrator.paths import SYSTEM_ROOT, Home, write_durably


def _path(root: Path, gpu: GpuInfo) -> Path:
    return root / "cards" / (re.sub(r"[^\w-]", "_", gpu.uuid) + ".json")


def remember(home: Home, gpu: GpuInfo, reachable_mhz: int | None) -> None:
    """None says that the card reaches the top of its list. This is only a hint, so a failure to write is ignored."""
    path = _path(home.root, gpu)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, {"driver": gpu.driver, "reachable_mhz": reachable_mhz}, 0o644)


def with_reach(home: Home, gpu: GpuInfo) -> GpuInfo:
    """The card with what was learned under its present driver: in this home, or else by the system's daemon."""
    roots = [home.root] if os.environ.get("SWEEPCTL_HOME") else [home.root, SYSTEM_ROOT]
    for root in roots:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            known = json.loads(_path(root, gpu).read_text())
            if known["driver"] == gpu.driver:
                clock_mhz = known["reachable_mhz"]
                return replace(gpu, reachable_mhz=clock_mhz if type(clock_mhz) is int and clock_mhz > 0 else None)
    return gpu
