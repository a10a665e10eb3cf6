"""`watch` and `ui` open the database at every look, for hours."""

import psutil

from orchestrator.records import Sweep
from orchestrator.store.store import Store


def test_a_store_that_is_let_go_closes_its_files(tmp_path):
    url = f"sqlite:///{tmp_path}/test.db"
    owner = Store(url)
    owner.add_sweeps([Sweep("s1", "one")])

    def open_after(looks):
        assert all(len(Store(url).sweeps()) == 1 for _ in range(looks))
        return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    assert open_after(1) == open_after(20)
