"""The child of `run` that owns the collectors: it records, feeds the screen and writes the summary."""

import contextlib
import functools
import os
import shlex
import socket
import time
from collections.abc import Sequence

from msgspec import structs

from nvtop_py.collectors.processes.live_process import account
from nvtop_py.core.polling import readable
from nvtop_py.core.wording import printable, with_output_glyphs
from nvtop_py.launch.output_tail import last_lines
from nvtop_py.launch.recorder_process import RecorderSockets, RunSettings
from nvtop_py.model.messages import Event, Sample
from nvtop_py.model.secrets import without_secrets
from nvtop_py.recording.recorder import RecordedStream
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.shared import StreamOwner
from nvtop_py.transport.stream import Arrival

# A job can be over before a remote collector, or a cold driver, has started.
FIRST_SAMPLE_TIMEOUT_S = 8.0
POLL_S = 0.5
_MAX_COMMAND_LENGTH = 4096


def record_run(settings: RunSettings, sockets: RecorderSockets) -> str:
    """Returns the summary, once `control` has told of the job's exit or has closed."""
    control, screen, tee, alert_socket = sockets
    run_pid = os.getppid()
    live, file = LiveStream(settings.routes, settings.options), settings.file
    stream = RecordedStream(live, file, settings.stall_s) if file else live
    job = _JobStream(stream, settings, control, StreamOwner(live, screen), tee)
    try:
        early = job.first_samples()  # the job waits for these, so they come before the imports
        with contextlib.suppress(OSError):
            control.sendall(b"\n")

        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or numpy starts a thread on each of the job's cores
        from nvtop_py.reports.summary.log import RunLog
        from nvtop_py.reports.summary.saved import report_to_save
        from nvtop_py.reports.summary.summary import summarise
        from nvtop_py.reports.summary_text import summary_lines
        from nvtop_py.session.alerts import Alerts
        from nvtop_py.session.watch import Watch, WatchSettings

        watch = Watch(job, WatchSettings(settings.stall_s, True, settings.pause_for_stacks, settings.run_id))
        log = RunLog(session=watch.session)
        say = functools.partial(_send_line, alert_socket)
        watch.on_tick = log.follow
        watch.alerts = alerts = Alerts(say, settings.on_finding, run_pid, log.is_own)
        watch.analyse(early)
        watch.until(lambda: job.over)
        watch.finish(stream.finish())
        if isinstance(stream, RecordedStream):
            stream.report = report_to_save(log)
    finally:
        while not job.over:  # a fault in the analysis must cost neither the recording nor the screen
            job.poll(POLL_S)
        stream.close()
    alerts.close(job_ended=True)
    if not job.started:
        return ""
    remarks = [f"nvtop-py: {printable(file.problem)}"] if file and file.problem else []
    return with_output_glyphs("".join(f"{line}\n" for line in [*summary_lines(summarise(log)), *remarks]))


def _send_line(alert_socket: socket.socket, line: str) -> None:
    """Under the screen nobody reads these, and they are dropped once the socket is full."""
    with contextlib.suppress(OSError):
        alert_socket.send(line.encode()[:4096], socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


def _silent_nodes(expected: Sequence[str], arrivals: list[Arrival]) -> set[str]:
    return set(expected) - {
        node
        for node, message, _ in arrivals
        if isinstance(message, Sample) or (isinstance(message, Event) and message.kind in ("lost", "ended"))
    }


class _JobStream:
    """The nodes' stream with the job's start, signals and exit put into it. The screen gets a copy."""

    def __init__(
        self,
        stream: LiveStream | RecordedStream,
        settings: RunSettings,
        control: socket.socket,
        screen: StreamOwner,
        tee: socket.socket,
    ) -> None:
        self.started = self.over = False
        self.expected, self.now_s, self.request = stream.expected, stream.now_s, stream.request
        self._stream = stream
        self._settings = settings
        self._control = control
        self._screen = screen
        self._tee = tee
        self._wall_offset_s = time.time() - time.monotonic()

    def first_samples(self) -> list[Arrival]:
        """Returns all that arrives until each node has sent a sample or has failed."""
        early: list[Arrival] = []
        deadline_s = self.now_s() + FIRST_SAMPLE_TIMEOUT_S
        while _silent_nodes(self.expected, early) and self.now_s() < deadline_s:
            early += self.poll(POLL_S)
        return early

    def poll(self, timeout_s: float) -> list[Arrival]:
        watched = [self._stream.fileno()]
        if not self.over:
            watched.append(self._control.fileno())
        if self._screen.connected:
            watched.append(self._screen.fileno())
        ready = readable(watched, timeout_s)
        if self._screen.fileno() in ready:
            self._screen.take_commands()
        arrivals = self._stream.poll(0)
        if self._control.fileno() in ready:
            events = self._job_events()
            arrivals += self._stream.keep(events) if isinstance(self._stream, RecordedStream) else events
        self._screen.send(arrivals)
        return arrivals

    def _job_events(self) -> list[Arrival]:
        try:
            lines = self._control.recv(2**16).decode().splitlines()
        except ConnectionError:  # `run` was killed
            lines = []
        self.over = not lines or lines[-1].startswith("exit")
        events = [self._event(*line.split()) for line in lines]
        if self.over and (output := last_lines(self._tee, self._settings.kept_lines)):
            events.append(Event("output", time.time(), "\n".join(output)))
        ours = functools.partial(structs.replace, run=self._settings.run_id, user=account(os.getuid())[0])
        return [Arrival(self.expected[0], ours(event), self.now_s()) for event in events]

    def _event(self, kind: str, mono_s: str, code: str) -> Event:
        wall_s = round(float(mono_s) + self._wall_offset_s, 6)
        if kind != "start":
            return Event("signal" if kind == "signal" else "exit", wall_s, code=int(code))
        self.started = True
        command = printable(shlex.join(without_secrets(self._settings.command)))[:_MAX_COMMAND_LENGTH]
        return Event("start", wall_s, command)
