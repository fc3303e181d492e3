"""The child of `run` that watches the job's nodes, records them, and writes the summary."""

import contextlib
import os
import select
import shlex
import time
from collections.abc import Sequence

from nvtop_py.collectors.options import Options
from nvtop_py.model.messages import Event, Sample
from nvtop_py.recording.file import RecordingFile
from nvtop_py.recording.recorder import RecordedStream
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.nodes import NodeChoice, open_stream
from nvtop_py.transport.stream import Arrival
from nvtop_py.wording import printable

# A job can be over before a remote collector, or a cold driver, has started.
FIRST_SAMPLE_PATIENCE_S = 8.0
_LONGEST_COMMAND = 4096


def watch(
    choice: NodeChoice,
    options: Options,
    stall_s: float | None,
    command: Sequence[str],
    run: str,
    file: RecordingFile | None,
    news: int,
    ready: int,
) -> str:
    """Watch until `news` tells of the job's exit, or closes. `ready` gets a line at the baseline."""
    live = open_stream(choice, options)
    stream = RecordedStream(live, file) if file else live
    watch = _Watch(stream, news, run, printable(shlex.join(command))[:_LONGEST_COMMAND])
    try:
        early: list[Arrival] = []
        deadline_s = stream.now_s() + FIRST_SAMPLE_PATIENCE_S
        while _silent(stream.expected, early) and stream.now_s() < deadline_s:
            early += watch.poll()
        with contextlib.suppress(OSError):
            os.write(ready, b"\n")

        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or numpy starts a thread on each of the job's cores
        from nvtop_py.analysis.run.log import RunLog
        from nvtop_py.analysis.run.summary import summarise
        from nvtop_py.reports.summary_text import summary_lines

        log = RunLog(stall_s)
        log.take(early)
        while not watch.over:
            log.take(watch.poll())
        log.take(stream.finish())
    finally:
        while file and not watch.over:  # a fault in the analysis must not cost the recording as well
            watch.poll()
        stream.close()
    if not watch.started:
        return ""
    remarks = [f"nvtop-py: {printable(file.problem)}"] if file and file.problem else []
    return "".join(f"{line}\n" for line in [*summary_lines(summarise(log)), *remarks])


def _silent(expected: Sequence[str], arrivals: list[Arrival]) -> set[str]:
    return set(expected) - {
        node
        for node, message, _ in arrivals
        if isinstance(message, Sample) or (isinstance(message, Event) and message.kind in ("lost", "ended"))
    }


class _Watch:
    """The stream, with the supervisor's news put into it as events."""

    def __init__(self, stream: LiveStream | RecordedStream, news: int, run: str, command: str) -> None:
        self.started = self.over = False
        self._stream = stream
        self._news = [news]
        self._run = run
        self._command = command
        self._wall_offset_s = time.time() - time.monotonic()

    def poll(self) -> list[Arrival]:
        readable = select.select([self._stream.fileno(), *self._news], [], [], 0.5)[0]
        arrivals = self._stream.poll(0)
        if self._news and self._news[0] in readable:
            lines = os.read(self._news[0], 4096).decode().splitlines()
            events = [self._event(*line.split()) for line in lines]
            arrivals += self._stream.keep(events) if isinstance(self._stream, RecordedStream) else events
            if not lines or lines[-1].startswith("exit"):
                self.over, self._news = True, []
        return arrivals

    def _event(self, kind: str, mono_s: str, status: str) -> Arrival:
        wall_s = round(float(mono_s) + self._wall_offset_s, 6)
        if kind == "start":
            self.started = True
            event = Event("start", wall_s, self._command, run=self._run)
        else:
            event = Event("exit", wall_s, code=int(status), run=self._run)
        return Arrival(self._stream.expected[0], event, self._stream.now_s())
