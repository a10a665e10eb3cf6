"""CPU package energy, where the kernel lets this user read RAPL."""

import os
from bisect import bisect_left
from pathlib import Path

import numpy as np

POLL_PERIOD_S = 5.0


class CpuMeter:
    """Sums the packages' counters. They wrap within minutes, so `read` must be called every few seconds."""

    def __init__(self) -> None:
        self._packages: list[tuple[Path, int]] = []
        self._last_uj: list[int] = []
        self._t_s: list[float] = []
        self._total_j: list[float] = []
        root = Path(os.environ.get("SWEEPCTL_RAPL_DIR", "/sys/class/powercap"))
        try:
            for zone in sorted(root.glob("intel-rapl:*")):
                if (zone / "name").read_text().startswith("package"):
                    self._last_uj.append(int((zone / "energy_uj").read_text()))
                    self._packages.append((zone / "energy_uj", int((zone / "max_energy_range_uj").read_text())))
        except (OSError, ValueError):
            self._packages = []

    def read(self, now_s: float) -> None:
        if not self._packages:
            return
        try:
            now_uj = [int(path.read_text()) for path, _ in self._packages]
        except (OSError, ValueError):
            return
        steps = zip(now_uj, self._last_uj, self._packages, strict=True)
        gained_j = sum((now - last) % wrap for now, last, (_, wrap) in steps) / 1e6
        self._last_uj = now_uj
        self._t_s.append(now_s)
        self._total_j.append(gained_j + (self._total_j[-1] if self._total_j else 0.0))

    def poll(self, now_s: float) -> None:
        if not self._t_s or now_s - self._t_s[-1] > POLL_PERIOD_S:
            self.read(now_s)

    def forget_before(self, t_s: float) -> None:
        cut = max(0, bisect_left(self._t_s, t_s) - 1)
        del self._t_s[:cut], self._total_j[:cut]

    def energy_j(self, start_s: float, end_s: float) -> float | None:
        if len(self._t_s) < 2:
            return None
        start_j, end_j = np.interp((start_s, end_s), self._t_s, self._total_j)
        return float(end_j - start_j) or None
