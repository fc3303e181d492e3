"""Finds a recording's findings in a process of its own, so that the screen never waits for them."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from nvtop_py.analysis.cluster import Cluster
from nvtop_py.analysis.timeline import Episode, FindingLog, judging_gap_s
from nvtop_py.errors import UserError
from nvtop_py.findings.rules import judge
from nvtop_py.model.encoding import LineSplitter
from nvtop_py.recording.recording import Recording
from nvtop_py.recording.ticks import ticks_of
from nvtop_py.transport.local import own_command

_PROGRESS_EVERY_S = 1.0


class Survey:
    def __init__(self, path: Path, stall_s: float) -> None:
        self.episodes: list[Episode] = []
        self.reached_s = 0.0
        self._splitter = LineSplitter()
        self._pipe, answers = os.pipe()
        (*python, _), folder = own_command()
        self._process = subprocess.Popen(
            [*python, __name__, path.absolute(), str(stall_s)],
            stdin=subprocess.DEVNULL, stdout=answers, stderr=subprocess.DEVNULL, cwd=folder,
        )  # fmt: skip
        os.close(answers)
        os.set_blocking(self._pipe, False)

    def poll(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._pipe, 2**20):
                for line in self._splitter.feed(data)[-1:]:
                    self.reached_s, self.episodes = msgspec.json.decode(
                        line, type=tuple[float, list[Episode]]
                    )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._pipe)


def _survey(recording: Recording, stall_s: float) -> None:
    """Print how far it has come, with the episodes until there. A closed pipe ends it."""
    cluster, log = Cluster(), FindingLog()
    cluster.stall_s = stall_s
    judge_at_s = tell_at_s = 0.0

    def tell(reached_s: float) -> None:
        sys.stdout.buffer.write(msgspec.json.encode((reached_s, log.episodes)) + b"\n")
        sys.stdout.buffer.flush()

    with contextlib.suppress(UserError):  # the player meets the same damage, and names it
        for tick in ticks_of(recording.read()):
            for arrival in tick:
                cluster.take(*arrival)
            if cluster.now_s >= judge_at_s:
                cluster.advance(cluster.now_s)
                log.note(cluster.now_s, judge(cluster))
                judge_at_s = cluster.now_s + judging_gap_s(cluster.now_s)
            if time.monotonic() >= tell_at_s:
                tell(cluster.now_s)
                tell_at_s = time.monotonic() + _PROGRESS_EVERY_S
    tell(recording.end_s)


if __name__ == "__main__":
    os.nice(10)
    _survey(Recording(sys.argv[1]), float(sys.argv[2]))
