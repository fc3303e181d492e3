"""Finds a recording's findings in a process of its own, so that the screen never waits for them."""

import contextlib
import json
import os
import subprocess
import sys
import time
from typing import Any

import msgspec

from nvtop_py.core.errors import UserError
from nvtop_py.core.settings import FindingSettings, finding_settings, judging_by
from nvtop_py.model.encoding import LineSplitter
from nvtop_py.recording.recording import Recording
from nvtop_py.session.session import Session
from nvtop_py.session.timeline import FindingInterval, evaluation_gap_s
from nvtop_py.transport.local import own_command

_PROGRESS_EVERY_S = 1.0


class Survey:
    def __init__(self, recording: Recording, stall_s: float) -> None:
        self.intervals: list[FindingInterval] = []
        self.reached_s = 0.0
        self._splitter = LineSplitter()
        self._pipe, answers = os.pipe()
        (*python, _), folder = own_command()
        settings = json.dumps([stall_s, recording.part, recording.users, finding_settings()])
        self._process = subprocess.Popen(
            [*python, __name__, recording.path.absolute(), settings],
            stdin=subprocess.DEVNULL, stdout=answers, stderr=subprocess.DEVNULL, cwd=folder,
        )  # fmt: skip
        os.close(answers)
        os.set_blocking(self._pipe, False)

    def poll(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._pipe, 2**20):
                for line in self._splitter.feed(data)[-1:]:
                    self.reached_s, self.intervals = msgspec.json.decode(
                        line, type=tuple[float, list[FindingInterval]]
                    )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._pipe)


def _survey(recording: Recording, stall_s: float) -> None:
    """Prints how far it has come, with the intervals until there. A closed pipe ends it."""
    session = Session(stall_s=stall_s)
    evaluate_at_s = tell_at_s = 0.0

    def tell(reached_s: float) -> None:
        sys.stdout.buffer.write(msgspec.json.encode((reached_s, session.log.intervals)) + b"\n")
        sys.stdout.buffer.flush()

    with contextlib.suppress(UserError):  # the player meets the same damage, and names it
        for _ in session.play(recording.read()):
            if session.now_s >= evaluate_at_s:
                session.judge()
                evaluate_at_s = session.now_s + evaluation_gap_s(session.now_s)
            if time.monotonic() >= tell_at_s:
                tell(session.now_s)
                tell_at_s = time.monotonic() + _PROGRESS_EVERY_S
    tell(recording.end_s)


def _main(path: str, stall_s: float, part: list[float] | None, users: list[str], judged: list[Any]) -> None:
    recording = Recording(path)
    recording.users = tuple(users)
    if part:
        recording.cut(*part)
    with judging_by(FindingSettings(*judged)):
        _survey(recording, stall_s)


if __name__ == "__main__":
    os.nice(10)
    _main(sys.argv[1], *json.loads(sys.argv[2]))
