"""profiled.py torch|jax: launches small kernels until a line of input, then profiles 2,000 of them, twice.

For each profile it prints how many kernels were seen, how many of those lie inside the time that the profile
took by the host's clock, their median ns, and the share of that time between the first and the last.
"""

import json
import os
import select
import statistics
import sys
import tempfile
import time
from pathlib import Path

LAUNCHES = 2000
SLACK_NS = 1_000_000


def timed_launches():
    began_ns = time.time_ns()
    launch(LAUNCHES)
    return began_ns, time.time_ns()


if sys.argv[1] == "torch":
    import torch

    x = torch.ones(1 << 20, device="cuda")

    def launch(count):
        for _ in range(count):
            x.neg_()
        torch.cuda.synchronize()

    def profile():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            span_ns = timed_launches()
        events = profiler.profiler.kineto_results.events()
        return span_ns, [(it.start_ns(), it.duration_ns()) for it in events if "neg_kernel" in it.name()]

else:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    negate, x = jax.jit(lambda x: -x), jax.numpy.ones(1 << 20)

    def launch(count):
        for _ in range(count):
            y = negate(x)
        y.block_until_ready()

    def profile():
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder), jax.profiler.TraceAnnotation("launches"):
                launch(LAUNCHES)
            data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        events = [
            (line.name, event) for plane in data.planes for line in plane.lines for event in line.events
        ]
        span = next(event for _, event in events if event.name == "launches")
        kernels = [it for line, it in events if line.startswith("Stream") and "negate" in it.name]
        return (span.start_ns, span.start_ns + span.duration_ns), [
            (it.start_ns, it.duration_ns) for it in kernels
        ]


while not select.select([sys.stdin], [], [], 0)[0]:
    launch(LAUNCHES)
for _ in range(2):
    (began_ns, ended_ns), kernels = profile()
    starts_ns = [start_ns for start_ns, _ in kernels] or [0]
    seen = {
        "count": len(kernels),
        "inside": sum(began_ns - SLACK_NS < start_ns < ended_ns + SLACK_NS for start_ns in starts_ns),
        "median_ns": statistics.median([time_ns for _, time_ns in kernels] or [0]),
        "spread": (max(starts_ns) - min(starts_ns)) / (ended_ns - began_ns),
    }
    print(json.dumps(seen), flush=True)
sys.stdin.read()
