"""Cards for a meter in virtual time: one that replays a recording, and the simulator."""

from bisect import bisect_right
from pathlib import Path

import numpy as np

from orchestrator.clock import VirtualClock
from orchestrator.gpu.device import GpuState
from orchestrator.gpu.simulated.cards import Load
from orchestrator.gpu.simulated.simulator import SimulatedGpu
from orchestrator.hardware import GpuInfo

RECORDINGS = Path(__file__).parent / "recordings"
LOAD = Load(0.5, 1.0, 0.0, 0.2)


class RecordedGpu:
    """Answers as a recorded card did at the clock's time. `polled` has rows of seconds, watts, joules and percent."""

    info = GpuInfo(0, "GPU-recorded", "Recorded", "", max_limit_w=700, origin="recorded")

    def __init__(self, polled, buffered=(), from_s=None, without=()):
        self.clock = VirtualClock()
        self._polled = np.asarray(polled)
        self._times_s = self._polled[:, 0].tolist()
        self._buffered = [] if "buffer" in without else [tuple(row) for row in np.asarray(buffered).tolist()]
        self._without = without
        self._drained = 0
        self.clock.wait(self._times_s[0] + 0.15 if from_s is None else from_s)

    def _row(self):
        return self._polled[max(0, bisect_right(self._times_s, self.clock.now() + 0.005) - 1)].tolist()

    def state(self):
        _, power_w, _, busy_pct = self._row()
        busy_pct = None if "utilisation" in self._without else int(busy_pct)
        return GpuState(self.clock.now(), power_w, 1980, 2619, 45, busy_pct, None)

    def energy_j(self):
        return None if "counter" in self._without else self._row()[2]

    def drain(self):
        first = self._drained
        self._drained = bisect_right(self._buffered, (self.clock.now(), 0))
        return self._buffered[max(first, self._drained - 120) : self._drained]


def read_h100(polled_path, buffered_path):
    """The two tables of one of our recordings, as RecordedGpu takes them."""
    table = np.genfromtxt(polled_path, delimiter=",", names=True)
    busy_pct = table["util_pct"] if "util_pct" in table.dtype.names else np.zeros(len(table))
    polled = np.column_stack((table["t_s"], table["power_instant_mw"] / 1000, table["energy_mj"] / 1000, busy_pct))
    return polled, np.loadtxt(buffered_path, delimiter=",", skiprows=1) / (1, 1000)


def simulated(model="h100"):
    clock = VirtualClock()
    gpu = SimulatedGpu(model, 0, clock, seed=1)
    clock.wait(3)
    return clock, gpu


def sleep_until(meter, t_s):
    meter.sleep(t_s - meter.clock.now())


def finish(meter, end_s):
    """What a sweep or `measure` does when a window ends."""
    meter.mark()
    sleep_until(meter, meter.close_after(end_s))
    meter.drain()
