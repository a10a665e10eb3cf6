import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import standin
from tests.support.browser import Browser, NoSandboxError
from tests.support.standin import postgres

# Before anything else: no process of this suite, or child of one, may set anything on a GPU that is not a stand-in.
os.environ["SWEEPCTL_SETTER_UUID_PREFIX"] = standin.UUID_PREFIX
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("SWEEPCTL_DATABASE_URL", None)
# A shell starts a background job with Ctrl-C ignored, which the processes that we send it to would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So does nohup with a hang-up. A handler that does nothing keeps its promise to this process, and is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=int(os.environ.get("EXAMPLES", 150))
)
settings.load_profile("quick")

REPOSITORY = Path(__file__).parents[1]
DATA = Path(os.environ.get("SWEEPCTL_DATA", REPOSITORY.parent / "shared" / "data"))
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.hookimpl(tryfirst=True)
def pytest_collection():
    """The garbage collector would otherwise walk every library and every test again and again."""
    gc.set_threshold(0)


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000)


def reachable_folder():
    """Unlike pytest's own folders, other users can enter it."""
    folder = Path(tempfile.mkdtemp(prefix="sweepctl-test-"))
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def library():
    folder = standin.build(reachable_folder())
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def machine(library):
    machine = standin.Machine(reachable_folder(), library)
    yield machine
    machine.close()
    shutil.rmtree(machine.root, ignore_errors=True)


@pytest.fixture(scope="session")
def postgres_server():
    if postgres.binaries() is None:
        pytest.skip("needs Postgres")
    server = postgres.Postgres()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("postgres_server").new_database()


@pytest.fixture(scope="session")
def recordings():
    """Third-party sweeps and logs, which are not part of this repository."""
    if not DATA.is_dir():
        pytest.skip("needs the public recordings; set SWEEPCTL_DATA")
    return DATA


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    try:
        browser = Browser(tmp_path)
    except NoSandboxError:
        pytest.skip("Chromium has no sandbox for this user")
    yield browser
    browser.close()
