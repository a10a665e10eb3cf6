"""Stretches in which sampling stood still, because the driver stalled or the process did not run."""

import math

SHORTEST_GAP_S = 0.5
"""A busy machine delays a poll by tens of milliseconds, which does no harm."""
_SERVING_S = 0.05
"""The time within which the loop reads the output that piled up during a gap."""


class Gaps:
    def __init__(self) -> None:
        self._gaps: list[tuple[float, float]] = []
        self._due_s = math.inf

    def expect(self, due_s: float) -> None:
        """The next sign of life should come by this time."""
        self._due_s = due_s

    def note(self, now_s: float, holding_up_output: bool = False) -> None:
        """A sign of life. A gap that held up a job's output also spoils the times of the markers read just after it."""
        if now_s - self._due_s > SHORTEST_GAP_S:
            self._gaps.append((self._due_s, now_s + _SERVING_S if holding_up_output else now_s))
        self._due_s = now_s

    def touching_s(self, windows: list[tuple[float, float]]) -> float:
        """The whole length of the gaps that overlap any of these windows."""
        return sum(
            gap_end_s - gap_start_s
            for gap_start_s, gap_end_s in self._gaps
            if any(gap_start_s < end_s and start_s < gap_end_s for start_s, end_s in windows)
        )

    def forget_before(self, t_s: float) -> None:
        self._gaps = [(start_s, end_s) for start_s, end_s in self._gaps if end_s >= t_s]
