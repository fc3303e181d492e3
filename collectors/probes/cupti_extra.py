"""Where the `cupti` extra put NVIDIA's library, for jobs that bring none of their own."""

import os
import sys

CUPTI_VARIABLE = "NVTOP_PY_CUPTI"


def cupti_extra_path() -> str | None:
    """The wheels for CUDA 13 and for CUDA 12 use different folders."""
    for root in sys.path:
        for place in ("cu13/lib/libcupti.so.13", "cuda_cupti/lib/libcupti.so.12"):
            if os.path.isfile(path := os.path.join(os.path.abspath(root), "nvidia", place)):
                return path
    return None


def extra_cupti() -> str | None:
    """Returns the library that the user named, or else the extra's."""
    return os.environ.get(CUPTI_VARIABLE) or cupti_extra_path()
