"""Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from orchestrator.errors import InputError
from orchestrator.scheduler.spool import ACTIVE
from orchestrator.scheduler.supervisor import Supervisor

LABELS = ("sweep", "name", "gpu_uuid", "simulated")
PER_SWEEP = {
    "runs_done": "Finished runs of a running sweep.",
    "runs_planned": "Runs that a running sweep expects to make.",
    "time_left_seconds": "Estimated time until a running sweep ends.",
    "power_watts": "Power of a running sweep's GPUs.",
}


class SupervisorCollector(Collector):
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[GaugeMetricFamily]:
        queue = self._supervisor.queue
        tickets = list(queue.tickets.values())
        counts = Counter(ticket.state for ticket in tickets)
        sweeps = GaugeMetricFamily("sweepctl_sweeps", "Unfinished sweeps by state.", labels=["state"])
        for state in (*ACTIVE, "paused"):
            sweeps.add_metric([state], counts[state])
        yield sweeps
        yield GaugeMetricFamily(
            "sweepctl_quarantined_gpus", "GPUs that could not be restored.", len(self._supervisor.quarantine)
        )
        yield GaugeMetricFamily(
            "sweepctl_database_up", "Whether the last write succeeded.", queue.database_problem is None
        )
        families = [GaugeMetricFamily(f"sweepctl_{name}", text, labels=LABELS) for name, text in PER_SWEEP.items()]
        for status in (queue.status(ticket) for ticket in tickets if ticket.state == "running"):
            labels = [status["id"], status["name"], status["gpu_uuid"], str(status["simulated"]).lower()]
            values = (
                status["runs_done"],
                status["runs_planned"],
                status["time_left_s"],
                (status["power_w"] or [None])[-1],
            )
            for family, value in zip(families, values, strict=True):
                if value is not None:
                    family.add_metric(labels, value)
        yield from families


def serve_metrics(supervisor: Supervisor) -> None:
    where, registry = supervisor.config.metrics, CollectorRegistry()
    registry.register(SupervisorCollector(supervisor))
    try:
        start_http_server(where.port, where.host, registry)
    except OSError as error:
        raise InputError(
            f"metrics: cannot listen on {where.host}:{where.port} ({error}). Choose another port."
        ) from None
