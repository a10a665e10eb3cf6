"""A timeline of kernels and copies."""

from typing import NamedTuple


class Span(NamedTuple):
    """A kernel or a copy on a timeline."""

    name: str
    stream: int
    start_s: float
    end_s: float
