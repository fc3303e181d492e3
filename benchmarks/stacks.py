"""What taking stacks costs the collector with 8 ranks, and what it costs the job."""

import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.ranks.perf_events import PERIOD_NS, ThreadSampler
from nvtop_py.collectors.stacks.native_sampler import SHAPE
from nvtop_py.model.requests import TakeStacks
from nvtop_py.session.stack_requester import MAX_RANKS, PEERS, SAMPLING_S
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route
from tests.support.planted_causes import planted
from tests.support.processes import collectors_below

QUIET_TARGET_PCT, LOOKING_TARGET_PCT, JOB_TARGET_PCT = 2.0, 10.0, 0.2
ROUNDS = 40
# At the real rate the cost drowns in noise, so it is measured at a multiple and scaled back.
FASTER = 20


def collector_cost(language):
    """Per cent of a core, with the processes that it starts: at rest, for a straggler, and for a stall."""
    with (
        tempfile.TemporaryDirectory() as folder,
        planted(language, "healthy", Path(folder), ranks=MAX_RANKS) as pids,
        closing(LiveStream([local_route()], Options())) as stream,
    ):

        def cost_pct(seconds, pids=()):
            (collector,) = collectors_below()
            before_s, began_s = sum(collector.cpu_times()[:4]), time.monotonic()
            if pids:
                assert stream.request(*stream.expected, TakeStacks(1, tuple(pids), SAMPLING_S))
            while time.monotonic() < began_s + seconds or psutil.Process(collector.pid).children():
                stream.poll(0.2)
            return 100 * (sum(collector.cpu_times()[:4]) - before_s) / (time.monotonic() - began_s)

        cost_pct(3)
        return cost_pct(8), cost_pct(SAMPLING_S, pids[: 1 + PEERS]), cost_pct(SAMPLING_S, pids)


def job_cost_pct():
    """While its stacks are sampled. A job under no suspicion is not sampled at all."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "load")
        subprocess.run(["cc", "-O1", Path(__file__).with_name("sampling_load.c"), "-o", program], check=True)
        with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:

            def slice_s():
                job.stdin.write(b".")
                return float(job.stdout.readline())

            def sampled_slice_s():
                # The ring holds the whole slice, so that the kernel copies every stack.
                with closing(ThreadSampler(job.pid, PERIOD_NS // FASTER, SHAPE._replace(ring_bytes=2**23))):
                    return slice_s()

            return (
                100 * (statistics.median(sampled_slice_s() / slice_s() for _ in range(ROUNDS)) - 1) / FASTER
            )


def main():
    cost_pct = job_cost_pct()
    print(f"A rank's CPU time while it is sampled: {cost_pct:+.2f} %. Target: under {JOB_TARGET_PCT} %.")
    print(
        f"Collector, in % of a core. Targets: {QUIET_TARGET_PCT:g} at rest, {LOOKING_TARGET_PCT:g} at work."
    )
    missed = cost_pct >= JOB_TARGET_PCT
    for language in ("c", "python"):
        quiet, few, many = collector_cost(language)
        print(f"  {language}: at rest {quiet:.1f}, sampling 3 ranks {few:.1f}, sampling 8 ranks {many:.1f}")
        missed |= quiet >= QUIET_TARGET_PCT or max(few, many) > LOOKING_TARGET_PCT
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
