"""Matrix products through cuBLAS in each number format: what `gemm` and `decode` share."""

from typing import NamedTuple

import numpy as np

from workloads.base import UnsupportedError
from workloads.data import Array, Source

CHECKED_ROWS = 32
AMPERE = 80
"""The compute capability that brought bf16 and tf32."""
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1  # CUBLAS_GEMM_DEFAULT


class Format(NamedTuple):
    dtype: str
    """NumPy has no bf16, so its bits are held as uint16."""
    tolerance: float
    cuda_type: int
    """A cudaDataType_t."""
    compute_type: int = _COMPUTE_32F

    @property
    def size_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def wide_dtype(self) -> str:
        """What sums are kept in."""
        return "float64" if self.dtype == "float64" else "float32"

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Finite values, rounded to the nearest of this format, and ties to even."""
        if self.dtype != "uint16":
            return values.astype(self.dtype, copy=False)
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """In double precision."""
        if self.dtype == "uint16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float64, copy=False)

    def draw(self, source: Source, shape: tuple[int, ...], bound: float = 1) -> np.ndarray:
        return self.encode(source.uniform(shape, -bound, bound, np.dtype(self.wide_dtype)))


FORMATS = {
    "fp64": Format("float64", 1e-11, cuda_type=1, compute_type=_COMPUTE_64F),
    "fp32": Format("float32", 1e-4, cuda_type=0),
    "tf32": Format("float32", 5e-3, cuda_type=0, compute_type=_COMPUTE_TF32),
    "fp16": Format("float16", 5e-3, cuda_type=2),
    "bf16": Format("uint16", 2e-2, cuda_type=14),
}


def format_on(compute_capability: int, precision: str) -> Format:
    """A format as this card computes it. Before Ampere, tf32 is plain fp32."""
    if compute_capability < AMPERE and precision == "bf16":
        raise UnsupportedError("bf16 needs an Ampere or newer GPU; use precision=fp16")
    if compute_capability < AMPERE and precision == "tf32":
        return FORMATS["fp32"]
    return FORMATS[precision]


def checked_rows(count: int) -> np.ndarray:
    """A whole product would take the CPU minutes. These rows of its first factor still use all of the second."""
    return np.unique(np.linspace(0, count - 1, CHECKED_ROWS).astype(int))


class Multiplier:
    """Queues products of row-major matrices on the device, with sums in at least single precision."""

    def __init__(self, precision: str) -> None:
        from workloads.cuda import cupy

        device = cupy.cuda.Device()
        self._format = format_on(int(device.compute_capability), precision)
        self._handle = device.cublas_handle
        self._gemm = cupy.cuda.cublas.gemmEx
        self._one, self._zero = (np.array(value, self._format.wide_dtype) for value in (1, 0))

    def __call__(self, a: Array, b: Array, out: Array, transpose_b: bool = False) -> None:
        rows, columns = out.shape
        kind = self._format.cuda_type
        # cuBLAS is column-major, and (AB)ᵀ = BᵀAᵀ.
        self._gemm(
            self._handle, int(transpose_b), 0, columns, rows, a.shape[1],
            self._one.ctypes.data, b.data.ptr, kind, b.shape[1], a.data.ptr, kind, a.shape[1],
            self._zero.ctypes.data, out.data.ptr, kind, columns,
            self._format.compute_type, _DEFAULT_ALGORITHM,
        )  # fmt: skip
