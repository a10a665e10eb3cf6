"""GPU Performance Monitoring: the activity counters of Hopper and newer cards.

`nvmlGpmSetStreamingEnabled` is a setter, and is never called. The counters work without it.
"""

import contextlib
import math
from typing import Any

import pynvml as nv

from orchestrator.gpu.device import Activity

METRIC_IDS = Activity(
    graphics_pct=1,
    sm_pct=2,
    occupancy_pct=3,
    integer_pct=4,
    tensor_pct=5,
    dram_pct=10,
    fp64_pct=11,
    fp32_pct=12,
    fp16_pct=13,
)
HIGHEST_PCT = 110.0
"""A share can pass 100 by a little, when a refresh falls badly. One beyond this is a counter that started again."""


def _share_pct(metric: Any) -> float | None:
    if metric.nvmlReturn != nv.NVML_SUCCESS or not math.isfinite(metric.value):
        return None
    return float(metric.value) if 0 <= metric.value <= HIGHEST_PCT else None


class GpmCounters:
    name = "GPM"

    def __init__(self, handle: Any) -> None:
        self.failure: str | None = None
        self._handle = handle
        self._samples = [nv.nvmlGpmSampleAlloc(), nv.nvmlGpmSampleAlloc()]
        self._has_earlier = False
        self._query = nv.c_nvmlGpmMetricsGet_t()
        self._query.version = nv.NVML_GPM_METRICS_GET_VERSION
        self._query.numMetrics = len(METRIC_IDS)
        for position, metric_id in enumerate(METRIC_IDS):
            self._query.metrics[position].metricId = metric_id

    def read(self) -> Activity | None:
        if not self._samples:
            return None
        self._samples.reverse()
        earlier, later = self._samples
        had_earlier = self._has_earlier
        self._has_earlier = False
        try:
            nv.nvmlGpmSampleGet(self._handle, later)
            self._has_earlier = True
            return self._between(earlier, later) if had_earlier else None
        except nv.NVMLError as error:
            # A vGPU's guest claims support and then fails, and a container can lose its permission at any time.
            self.failure = f"GPM answered {error}"
            return None

    def _between(self, earlier: Any, later: Any) -> Activity | None:
        self._query.sample1 = earlier
        self._query.sample2 = later
        nv.nvmlGpmMetricsGet(self._query)
        activity = Activity(*map(_share_pct, self._query.metrics[: len(METRIC_IDS)]))
        if activity == Activity():
            self.failure = "GPM gave no usable figure"
            return None
        self.failure = None
        return activity

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(nv.NVMLError):
                nv.nvmlGpmSampleFree(self._samples.pop())


def open_gpm(handle: Any) -> GpmCounters | None:
    """None unless the card and the driver claim to have the counters."""
    try:
        return GpmCounters(handle) if nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice else None
    except nv.NVMLError:
        return None
