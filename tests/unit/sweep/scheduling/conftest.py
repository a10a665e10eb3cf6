import pytest

from orchestrator.paths import Home
from orchestrator.store.spool import Spool
from orchestrator.store.store import Store
from orchestrator.sweep.scheduling.queue import RecordedQueue
from tests.support.tickets import tickets_of


@pytest.fixture
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_CUSTODY_DIR", str(tmp_path / "custody"))
    return Spool(Home.at(tmp_path))


@pytest.fixture
def new_ticket(spool):
    return lambda **keys: tickets_of(spool, **keys)[0]


@pytest.fixture
def queue(spool, tmp_path):
    queue = RecordedQueue(Home.at(tmp_path), Store(f"sqlite:///{tmp_path}/sweepctl.db"))
    yield queue
    queue.close()
    queue.store.database.close()
