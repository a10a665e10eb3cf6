"""The kernels compile, and the tiled ones give the reference's result on the CPU, with parts of tiles and warps too."""

import ctypes
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from workloads import catalogue, schedule
from workloads.base import Workload
from workloads.pipeline import Pipeline
from workloads.source import compile_options, kernel_source

PIPELINES = [name for name in catalogue.BUILT_IN if issubclass(catalogue.find(name), Pipeline)]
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


@pytest.mark.parametrize("name", [name for name in catalogue.BUILT_IN if name not in ("gemm", "decode")])
def test_every_kernel_compiles_for_a_p100(name):
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvrtc")
    if not package:
        pytest.skip("needs NVRTC")
    nvrtc = ctypes.CDLL(str(Path(package.submodule_search_locations[0], "lib/libnvrtc.so.12")))
    workload, program, log = catalogue.find(name)({}), ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    source = kernel_source(workload.kernel_file())
    options = [o.encode() for o in (*compile_options(workload.defines() if name in PIPELINES else {}), "-arch=sm_60")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.value.decode()
    assert name not in PIPELINES or all(
        step.kernel in source for step in workload.steps() if step.kernel != schedule.ZERO
    )
