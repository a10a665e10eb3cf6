"""A month of nightly firings on two nodes that share Postgres. The daemons are real, and time and the runners not."""

import asyncio
import contextlib
import copy
import time
from datetime import UTC, datetime

import pytest
from aiohttp import web

from orchestrator.daemon.api import application
from orchestrator.daemon.holds import HoldsTask
from orchestrator.daemon.node import NodeTask
from orchestrator.errors import InputError
from orchestrator.gpu import probe
from orchestrator.hardware import GpuInfo
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, Run
from orchestrator.spec.policy import Site
from orchestrator.store.store import Store
from orchestrator.sweep.messages import RunnerOutcome, RunProgress
from orchestrator.sweep.scheduling import supervisor
from orchestrator.sweep.scheduling.queue import RecordedQueue
from orchestrator.sweep.scheduling.runner_process import Ending
from orchestrator.transport import Client

HOUR_S, DAY_S = 3600, 86400
NOON = datetime(2100, 3, 1, 12, tzinfo=UTC).timestamp()
NIGHTS = 30
DOWN = {"a": [(3, 9.5, 3, 13), (10, 2, 13, 1)], "b": [(6, 9, 6, 23), (20, 9, 21, 12)]}
"""From which day and hour to which. Hours count from noon, so a night is from 10 to 18."""
MISSED = {"a": {10, 11, 12}, "b": {6, 20}}
UPDATE_DAY = 15


class Node:
    def __init__(self, name, root, url):
        self.name, self.home, self.url = name, Home.at(root / name), url
        self.card = GpuInfo(0, f"GPU-{name}", "H100", "580", {2619: [900, 1980]}, 2619, 200, 700, 700, 700)
        self.supervisor = None

    async def start(self):
        site, queue = Site(self.home.config), RecordedQueue(self.home, Store(self.url))
        self.supervisor = supervisor.Supervisor(self.home, site, queue, self.url)
        await queue.adopt_spool(lambda _: True)
        holds = HoldsTask(self.home, site, None)
        node = NodeTask(self.supervisor, holds, None)
        self._api = web.AppRunner(application(self.supervisor, queue, holds, node, None))
        self._serving = asyncio.create_task(self.supervisor.serve())
        await self._api.setup()
        await web.UnixSite(self._api, str(self.home.socket)).start()

    async def stop(self):
        self.supervisor.shut_down()
        await self._serving
        await self._api.cleanup()
        self.supervisor = None

    async def call(self, *path, **body):
        return await asyncio.to_thread(Client(self.home.socket).call, "sweeps", *path, body=body)

    async def settle(self):
        def is_due(ticket):
            starts = ticket.state in ACTIVE and ticket.start_at <= time.time()
            return starts or not ticket.mirrored or (ticket.recurs_at or float("inf")) <= time.time()

        while self.supervisor and any(map(is_due, self.supervisor.queue.tickets.values())):
            self.supervisor.wake()
            await asyncio.sleep(0.005)


def test_each_night_runs_once_inside_its_hours_under_the_right_name(postgres_server, tmp_path, monkeypatch):
    url, now, ran = postgres_server.new_database(), [NOON], []
    store, nodes = Store(url), [Node(name, tmp_path, url) for name in "ab"]
    cards = {node.card.uuid: node.card for node in nodes}

    class Runner:
        def __init__(self, _module, order, hear, _silent):
            self.order, self._hear = order, hear

        async def run(self):
            (gpu,) = self.order.gpus
            assert gpu.driver == cards[gpu.uuid].driver
            ran.append((gpu.uuid[-1], now[0], self.order.spec["name"], self.order.deadline, self.order.sweep_id))
            store.add_run(self.order.sweep_id, Run(), ())
            self._hear(RunProgress(1, took_s=1))
            return Ending(RunnerOutcome.DONE, None, {})

    monkeypatch.setenv("SWEEPCTL_CUSTODY_DIR", str(tmp_path / "custody"))
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(supervisor, "RunnerProcess", Runner)
    monkeypatch.setattr("orchestrator.daemon.surveys.FRESH_S", 0)
    monkeypatch.setattr(probe, "survey", lambda _, wanted: [copy.deepcopy(cards[uuid]) for uuid in wanted])
    deleted, renamed = set(), set()

    async def housekeeping(day):
        """Each node tidies the other's nights, and its own."""
        for node in (node for node in nodes if node.supervisor):
            theirs, ours = ([run[-1] for run in ran if (run[0] == node.name) == own] for own in (False, True))
            if day % 4 == 1:
                for sweep_id in (theirs[-1], ours[-1]):
                    await node.call(sweep_id, "labels", name="kept", add=["paper"])
                    renamed.add(sweep_id)
            if day % 7 == 2:
                with pytest.raises(InputError, match="is due to recur"):
                    await node.call(theirs[-1], "delete")
                await node.call(theirs[-2], "delete")
                deleted.add(theirs[-2])

    async def month():
        for node in nodes:
            node.home.private("spool")
            await node.start()
            schedule = {"cron": "0 22 * * *", "stop_by": "06:00", "timezone": "UTC"}
            spec = {"name": f"nightly-{node.name}", "gpus": [node.card.uuid], "schedule": schedule}
            await node.call(spec=spec | {"workload": {"command": ["job"]}, "sweep": {"graphics_mhz": [900]}}, cwd="/")
        for day, hour in ((day, hour) for day in range(NIGHTS) for hour in (1, 9.6, 10, 12, 13, 23)):
            now[0] = NOON + day * DAY_S + hour * HOUR_S
            for node in nodes:
                node.card.driver = "590" if day >= UPDATE_DAY else "580"
                is_down = any(down[:2] <= (day, hour) < down[2:] for down in DOWN[node.name])
                if is_down != (node.supervisor is None):
                    await (node.stop() if is_down else node.start())
                await node.settle()
            if hour == 23:
                await housekeeping(day)
        for node in nodes:
            await node.stop()

    with contextlib.closing(store.database):
        asyncio.run(asyncio.wait_for(month(), 200))
        recorded = {sweep.id: sweep for sweep in store.sweeps()}
    for node in nodes:
        nights = [divmod(at - NOON, DAY_S) for name, at, *_ in ran if name == node.name]
        assert [day for day, _ in nights] == sorted(set(range(NIGHTS)) - MISSED[node.name])
        assert all(10 * HOUR_S <= into_s < 18 * HOUR_S for _, into_s in nights)
    assert recorded.keys() == {run[-1] for run in ran} - deleted and len(deleted) > 4
    for node_name, at, name, deadline, sweep_id in ran:
        assert name == f"nightly-{node_name}" and 0 < deadline - at <= 8 * HOUR_S
        if sweep := recorded.get(sweep_id):
            labels = ("kept", ["paper"]) if sweep_id in renamed else (name, None)
            assert (sweep.state, sweep.name, sweep.provenance["tags"]) == ("done", *labels)
            assert sweep.driver == ("590" if at > NOON + UPDATE_DAY * DAY_S else "580")
