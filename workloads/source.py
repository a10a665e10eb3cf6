"""Kernel source as the compiler sees it."""

from pathlib import Path

Defines = dict[str, int | float | str]
"""Macros, by name."""
HERE = Path(__file__).parent


def kernel_source(path: Path) -> str:
    return (HERE / "common.cuh").read_text() + path.read_text()


def compile_options(defines: Defines) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))
