"""What counts against the limit on {run_dir}."""

import os

import pytest

from orchestrator.processes import Identity
from orchestrator.sweep.jobs.run_dirs import RunDirs

ME = Identity(os.getuid(), os.getgid(), [], "/")


@pytest.fixture
def run_dirs(tmp_path):
    return RunDirs(tmp_path / "runs/sweep", limit_mb=1)


def test_the_folders_of_all_runs_count_together(run_dirs):
    (run_dirs.make("first", ME) / "out").write_bytes(os.urandom(600_000))
    assert run_dirs.excess(thorough=True) is None
    (run_dirs.make("second", ME) / "out").write_bytes(os.urandom(600_000))
    assert "max_run_dir_mb of 1" in run_dirs.excess(thorough=True)


def test_links_and_holes_take_no_room(run_dirs, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/big").write_bytes(os.urandom(2_000_000))
    folder = run_dirs.make("run", ME)
    (folder / "data").symlink_to(tmp_path / "data")
    (folder / "big").symlink_to(tmp_path / "data/big")
    (folder / "out").write_bytes(os.urandom(600_000))
    (folder / "again").hardlink_to(folder / "out")
    with (folder / "sparse").open("wb") as file:
        file.truncate(10**9)
    assert run_dirs.excess(thorough=True) is None


def test_empty_files_count(run_dirs):
    folder = run_dirs.make("run", ME)
    for number in range(300):
        (folder / str(number)).touch()
    assert any(run_dirs.excess(thorough=True) for _ in range(300))  # a count may take several looks
