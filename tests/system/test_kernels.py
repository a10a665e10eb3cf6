"""The tiled kernels give the reference's result on the CPU, at each width of load and with parts of tiles and warps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from workloads.base import Workload

CASES = [
    ("image", {"n": 44, "block_x": 7, "block_y": 5, "block": 33}),
    ("image", {"n": 18, "blocks": 1}),
    ("image", {"n": 3}),
    ("ensemble", {"n": 500, "features": 37, "classes": 7, "block": 33, "blocks": 2}),
    ("ensemble", {"n": 301}),
    ("cnn", {"n": 44, "batch": 5, "block": 100, "blocks": 2}),
    ("cnn", {"n": 9, "batch": 1}),
]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(("name", "params"), CASES)
def test_kernels_match_the_reference(name, params, tmp_path):
    command = [sys.executable, "-m", "tests.support.emulator", name, json.dumps(params), tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) <= Workload.tolerance
