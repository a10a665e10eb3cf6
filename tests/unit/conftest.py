"""A unit test starts no process. That keeps `make unit` quick, and free of compilers and servers."""

import multiprocessing.process
import sys

import matplotlib.font_manager  # noqa: F401  # on a new machine this runs fc-list once
import pytest

STARTING_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec"}
_in_unit_test = False


def _refuse(*_):
    pytest.fail("A unit test must not start a process. Move it to tests/system.")


def _audit(event, _):
    if _in_unit_test and event in STARTING_EVENTS:
        _refuse()


sys.addaudithook(_audit)  # Python cannot remove one, hence the flag


# pytest calls these two only for tests in this folder, and before any fixture is made or torn down.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    global _in_unit_test
    _in_unit_test = True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    global _in_unit_test
    _in_unit_test = False


@pytest.fixture(autouse=True)
def _no_multiprocessing(monkeypatch):
    """Its "spawn" method raises no audit event."""
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", _refuse)
