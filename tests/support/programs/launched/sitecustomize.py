"""Python runs this first in each process of a job. Collecting garbage is a quarter of importing PyTorch."""

import gc

gc.set_threshold(1_000_000)
