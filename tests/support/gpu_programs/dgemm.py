"""A DGEMM of 512 that takes turns, a second each, with and without cublasSetSmCountTarget(8)."""

import ctypes
import time
from pathlib import Path

import cupy

SIZE = 512
a, b, c = (cupy.ones((SIZE, SIZE)) for _ in range(3))
handle = ctypes.c_void_p(cupy.cuda.device.get_cublas_handle())
cublas = ctypes.CDLL(
    next(word for word in Path("/proc/self/maps").read_text().split() if "libcublas.so" in word)
)
left, right, product = (ctypes.c_void_p(matrix.data.ptr) for matrix in (a, b, c))
one, zero = ctypes.byref(ctypes.c_double(1)), ctypes.byref(ctypes.c_double(0))

for turn in range(600):
    assert cublas.cublasSetSmCountTarget(handle, 8 if turn % 2 else 0) == 0
    end_s = time.monotonic() + 1
    while time.monotonic() < end_s:
        cublas.cublasDgemm_v2(
            handle, 0, 0, SIZE, SIZE, SIZE, one, left, SIZE, right, SIZE, zero, product, SIZE
        )
    assert c[0, 0] == SIZE
