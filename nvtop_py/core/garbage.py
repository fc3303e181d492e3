"""Python's garbage collector, tuned for our own commands. The Python API leaves it as it is."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_garbage() -> Iterator[None]:
    """Stops the collector during imports. What they make lives to the end, so it would find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def quick_imports() -> Iterator[None]:
    """Does what `no_garbage` does, and keeps numpy from starting BLAS threads for our small arrays."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with no_garbage():
        yield


def collect_less_often(nodes: int) -> None:
    """A tick leaves hardly any cycles behind, and a full collection stops the keys for 30 ms at 128 nodes."""
    gc.set_threshold(10_000 + 100 * nodes, 20, 100)
