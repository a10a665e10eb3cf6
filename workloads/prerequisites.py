"""What CuPy needs from a machine, and what to tell the user when it is missing."""

import atexit
import os
import re
import shutil
import tempfile
from pathlib import Path

NO_CUPY = (
    "built-in workloads need CuPy: pip install 'sweepctl[cuda13]', or 'sweepctl[cuda12]' for a P100, a V100 or CUDA 12"
)
NO_TOOLKIT = "CuPy needs the CUDA toolkit: install it, or pip install 'cupy-cuda13x[ctk]' (cuda12x for CUDA 12)"
CUDA_13 = 13000
OLDEST_CAPABILITY_IN_CUDA_13 = 75


class UnsupportedError(Exception):
    """This platform cannot run the workload with these parameters."""


def ensure_kernel_cache() -> None:
    """CuPy cannot even be imported without a cache to write to, and a service account may have no home."""
    cache = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")).absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.isdir(folder))
    if not os.access(nearest, os.W_OK):
        os.environ["CUPY_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="sweepctl-kernels-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)


def check_card(cuda_version: int, compute_capability: int) -> None:
    """Versions as CUDA gives them: 13000 for 13.0, and 70 for 7.0."""
    if cuda_version >= CUDA_13 and compute_capability < OLDEST_CAPABILITY_IN_CUDA_13:
        raise RuntimeError("CUDA 13 cannot compile for this GPU: pip uninstall cupy-cuda13x, then install cupy-cuda12x")


def explain(error: Exception) -> str:
    if re.search(r"lib(nvrtc|cublas|cudart)|CUDA headers|cannot open source file \"cuda", str(error)):
        return f"{NO_TOOLKIT}. {' '.join(str(error).split())[:300]}"
    if isinstance(error, ImportError) and "cupy" in f"{error.name} {error}".lower():
        return NO_CUPY
    if isinstance(error, UnsupportedError | MemoryError):
        return str(error)
    return f"{type(error).__name__}: {error}"
