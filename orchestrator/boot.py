"""Start our own modules so that neither the working directory nor PYTHONPATH can shadow them."""

import atexit
import gc
import importlib.util
import os
import sys

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
NOT_INSTALLED = "sweepctl's own files cannot be loaded, as happens during an upgrade; it goes on once they can"


def installed() -> bool:
    return os.path.exists(os.path.join(ROOT, "orchestrator", "boot.py"))


def pin(package: str) -> None:
    """Import one of our top-level packages from beside this file."""
    if package in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(package, os.path.join(ROOT, package, "__init__.py"))
    assert spec and spec.loader
    sys.modules[package] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def collect_less() -> None:
    """Spare a process of ours the collector's walks over its libraries, as they load and again at exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def command(module: str, *arguments: str) -> list[str]:
    """The argument list that runs `module.main()` in a new interpreter."""
    return [sys.executable, "-P", os.path.abspath(__file__), module, *arguments]


if __name__ == "__main__":
    collect_less()
    pin("orchestrator")
    pin("workloads")
    importlib.import_module(sys.argv.pop(1)).main()
