"""Prometheus metrics."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.daemon.connections import Connections
from orchestrator.errors import InputError
from orchestrator.leases.records import LeaseRecord
from orchestrator.records import ACTIVE, State
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.usage.ledger import NodeLedger
from orchestrator.usage.records import NO_JOB, TUNED

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
LABELS = ("sweep", "name", "gpu_uuid", "simulated")
PER_SWEEP = {
    "runs_done": "Finished runs of a running sweep.",
    "runs_planned": "Runs that a running sweep expects to make.",
    "time_left_seconds": "Estimated time until a running sweep ends.",
    "power_watts": "Power of a running sweep's GPUs.",
}
LEASE_LABELS = ("lease", "name", "kind", "owner", "gpu_uuid")
PER_LEASE = {
    "power_watts": "Power of a lease's GPUs.",
    "energy_joules": "Energy that a lease's borrower has measured so far.",
    "saved_joules": "Estimate of the energy that a lease has saved so far.",
}
OF_THE_ACCOUNT: dict[str, tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str]] = {
    "energy_j": ("energy", CounterMetricFamily, "Measured energy"),
    "idle_j": ("idle", CounterMetricFamily, "The part of it in which the GPU did no work"),
    "could_save_j": ("could_save", CounterMetricFamily, "Rough estimate of what tuning would have saved"),
    "saved_j": ("saved", GaugeMetricFamily, "Estimate of what adopted jobs have saved, which can be revised down"),
}


def _lease_families(leases: Sequence[LeaseRecord]) -> Iterator[GaugeMetricFamily]:
    counts = Counter(lease.state for lease in leases)
    by_state = GaugeMetricFamily("sweepctl_leases", "Leases in force or waiting.", labels=["state"])
    for state in (State.WAITING, State.RUNNING):
        by_state.add_metric([state], counts[state])
    yield by_state
    families = [
        GaugeMetricFamily(f"sweepctl_lease_{name}", text, labels=LEASE_LABELS) for name, text in PER_LEASE.items()
    ]
    settings = GaugeMetricFamily(
        "sweepctl_lease_setting", "A lease's value of a knob, in the knob's unit.", labels=[*LEASE_LABELS, "knob"]
    )
    for lease in leases:
        if lease.state != State.RUNNING:
            continue
        labels, account = [lease.id, lease.name, lease.kind, lease.owner, lease.gpu_uuid], lease.account
        for family, value in zip(families, (account.power_w, account.energy_j, account.saved_j), strict=True):
            if value is not None:
                family.add_metric(labels, value)
        for knob, knob_value in lease.setting.items():
            settings.add_metric([*labels, knob.name], knob_value)
    yield from (*families, settings)


def _account_families(ledger: NodeLedger) -> Iterator[Metric]:
    """No label names a job, and the ledger names only so many users."""
    for kind, label, totals in (("user", "user", ledger.by_user), ("gpu", "gpu_uuid", ledger.by_gpu)):
        for field, (name, family_of, text) in OF_THE_ACCOUNT.items():
            family = family_of(f"sweepctl_{kind}_{name}_joules", f"{text}, since the daemon's start.", labels=[label])
            for key, joules in totals.items():
                family.add_metric([key or NO_JOB], joules[field])
            yield family
    jobs = {share.job.id: share.note == TUNED for reading in ledger.latest.values() for share in reading.shares}
    counts = GaugeMetricFamily("sweepctl_jobs", "Jobs on the GPUs that the daemon watches.", labels=["tuned"])
    for is_tuned in (False, True):
        counts.add_metric([str(is_tuned).lower()], sum(one is is_tuned for one in jobs.values()))
    yield counts


class SupervisorCollector(Collector):
    def __init__(self, supervisor: Supervisor, ledger: NodeLedger) -> None:
        self._supervisor, self._ledger = supervisor, ledger

    def collect(self) -> Iterator[Metric]:
        queue = self._supervisor.queue
        tickets = list(queue.tickets.values())
        counts = Counter(ticket.state for ticket in tickets)
        sweeps = GaugeMetricFamily("sweepctl_sweeps", "Unfinished sweeps by state.", labels=["state"])
        for state in (*ACTIVE, State.PAUSED):
            sweeps.add_metric([state], counts[state])
        yield sweeps
        yield GaugeMetricFamily(
            "sweepctl_quarantined_gpus", "GPUs that could not be restored.", len(self._supervisor.quarantine.reasons)
        )
        yield GaugeMetricFamily(
            "sweepctl_database_up", "Whether the last write succeeded.", queue.database_problem is None
        )
        families = [GaugeMetricFamily(f"sweepctl_{name}", text, labels=LABELS) for name, text in PER_SWEEP.items()]
        for status in (queue.status(ticket) for ticket in tickets if ticket.state == State.RUNNING):
            labels = [status.id, status.name, status.gpu_uuid or "", str(status.simulated).lower()]
            power_w = status.power_w[-1] if status.power_w else None
            values = (status.runs_done, status.runs_planned, status.time_left_s, power_w)
            for family, value in zip(families, values, strict=True):
                if value is not None:
                    family.add_metric(labels, value)
        yield from families
        yield from _lease_families(self._supervisor.leases.records())
        yield from _account_families(self._ledger)


async def serve_metrics(supervisor: Supervisor, ledger: NodeLedger) -> asyncio.Server:
    """On the event loop, with the same bound on connections as the socket has. All peers count as one user."""
    where, registry = supervisor.site.config.metrics, CollectorRegistry()
    registry.register(SupervisorCollector(supervisor, ledger))

    async def answer(_: web.BaseRequest) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": TEXT_FORMAT})

    connections = Connections(web.Server(answer, access_log=None), lambda _: None)
    try:
        return await asyncio.get_running_loop().create_server(connections, where.host, where.port)
    except OSError as error:
        raise InputError(
            f"metrics: cannot listen on {where.host}:{where.port} ({error}). Choose another port."
        ) from None
