"""The active window: from the GPU's first work to its last. docs/measurement.md explains the method."""

from orchestrator.meter.sensor import Sensor
from orchestrator.meter.trace import Trace, Window


def active_window(trace: Trace, sensor: Sensor, start_s: float, end_s: float) -> Window | None:
    busy = [state.t_s for state in trace.states_between(start_s, end_s) if state.utilization_pct]
    return (max(start_s, busy[0] - 0.1), busy[-1]) if busy else None
