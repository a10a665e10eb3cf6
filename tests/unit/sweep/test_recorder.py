from types import SimpleNamespace

import pytest

from orchestrator.paths import Home
from orchestrator.records import Run, Sweep
from orchestrator.store.store import Store
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.measuring import recorder
from orchestrator.sweep.measuring.result import Result
from orchestrator.sweep.metrics import Output


@pytest.mark.parametrize("bound", ["limit", "disk"])
def test_kept_output_is_bounded_across_restarts_and_every_run_is_still_saved(tmp_path, monkeypatch, bound):
    home, store = Home.at(tmp_path), Store(f"sqlite:///{tmp_path}/sweepctl.db")
    folder = home.private("logs") / "s1"

    def room_of_7000_bytes(_):
        return SimpleNamespace(free=7000 - sum(path.stat().st_size for path in folder.iterdir()))

    if bound == "limit":
        monkeypatch.setattr(recorder, "MOST_KEPT_OUTPUT_BYTES", 3500)
    else:
        monkeypatch.setattr(recorder.shutil, "disk_usage", room_of_7000_bytes)
    store.add_sweeps([Sweep("s1", "chatty")])
    for repeats in ((0, 1), (2, 3, 4)):
        saving = recorder.Recorder(store, home, "s1", Channel(None, home.log("s1")))
        for repeat in repeats:
            saving.save(Result(Run(repeat), outputs=[Output("x" * 1000)]), rest=pytest.fail)
    assert store.runs_done("s1") == 5 and len(list(folder.iterdir())) == 3
    assert home.log("s1").read_text().count("no longer kept") == 1
    store.database.close()
