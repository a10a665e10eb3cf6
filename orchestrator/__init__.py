"""sweepctl's Python interface: `measure` some code, `run` a sweep, `load` its results, or `hold` a setting."""

import importlib
from typing import Any

__version__ = "0.3.0"
__all__ = ["hold", "load", "measure", "run"]

_HOMES = {
    "measure": "orchestrator.meter.regions",
    "load": "orchestrator.results.loaded",
    "hold": "orchestrator.applying.executing",
    "run": "orchestrator.sweep.running",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts without NumPy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
