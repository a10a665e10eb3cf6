"""NAME PARAMS_JSON FOLDER: print the difference from the reference. A misaligned load or store kills the process."""

import ctypes
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np

from workloads import catalogue
from workloads.data import Source, difference
from workloads.schedule import ZERO, Access
from workloads.source import compile_options, kernel_source

LAUNCHER = 'extern "C" void launch_{0}(void **a, Index *shape) {{ emulator::launch({0}, a, shape[0], shape[1]); }}\n'
FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")


def build(workload, folder):
    launchers = [LAUNCHER.format(name) for name in {step.kernel for step in workload.steps()} - {ZERO}]
    source = Path(__file__).with_name("cuda.hpp").read_text() + kernel_source(workload.kernel_file())
    (folder / "kernels.cpp").write_text(source + "".join(launchers))
    command = ["g++", *compile_options(workload.defines()), *FLAGS, "kernels.cpp", "-o", "kernels.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "kernels.so"))


def launch_shape(workload, threads):
    p = workload.p
    if not isinstance(threads, tuple):
        return workload.grid_size(threads), 1, p.block, 1
    block = (p.block_x, p.block_y)
    return *(p.blocks or math.ceil(count / size) for count, size in zip(threads, block, strict=True)), *block


def as_c(argument, arrays):
    if isinstance(argument, Access):
        return ctypes.c_void_p(arrays[argument.buffer][argument.slot or 0 :].ctypes.data)
    return ctypes.c_longlong(argument) if isinstance(argument, int) else ctypes.c_float(argument)


def main(name, params, folder):
    workload = catalogue.find(name)(json.loads(params))
    library = build(workload, Path(folder))
    inputs = workload.inputs(Source(workload.p))
    arrays = {name: np.full(shape, 99, dtype) for name, (shape, dtype) in workload.buffers().items()} | inputs
    for step in workload.steps():
        if step.kernel == ZERO:
            arrays[step.arguments[0].buffer].fill(0)
            continue
        values = [as_c(argument, arrays) for argument in step.arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        library[f"launch_{step.kernel}"](addresses, (ctypes.c_uint * 4)(*launch_shape(workload, step.threads)))
    print(np.max([difference(np, arrays[name], values) for name, values in workload.expected(inputs).items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
