"""The Python API. Collectors run in processes of their own, so the caller's never loads NVML or CUDA."""

import os
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec
from msgspec import structs

from nvtop_py import __version__
from nvtop_py.collectors.options import MAX_INTERVAL_S, MIN_INTERVAL_S, Options
from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import plural, volume
from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.requests import SampleNow
from nvtop_py.recording.recording import Recording
from nvtop_py.reports.status_json import Status, Tick, live_ticks, recorded_ticks, status_of
from nvtop_py.reports.summary.findings import timed_findings
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import Summary, summarise
from nvtop_py.reports.summary.verdict import verdict
from nvtop_py.session.loop import look, require_an_answer
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.nodes import NodeChoice, open_stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_WINDOW_S = 200.0
_READ_EVERY_S = 0.2  # how often `measure` takes in the collector's samples

Path = str | os.PathLike[str]
Gpus = str | Iterable[int | str]


class Sources(TypedDict, total=False):
    """Which nodes to watch, and what to read there. Each is the command's flag of that name."""

    hosts: str | Iterable[str]
    job: str | int
    connect: str | Iterable[str]
    via: str
    remote_command: str
    token_file: Path
    tls_ca: Path
    gpus: Gpus
    interval_s: float
    stacks: bool  # False is --no-stacks


class Report(Summary, frozen=True, kw_only=True):
    """The totals of a recording or a measured block."""

    version: str = __version__
    verdict: str


class Measurement:
    """What `measure` gives. Its `report` is there once the block has ended."""

    def __init__(self) -> None:
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise UserError("the report is made when the 'with' block ends; read it after the block")
        return self._report


def status(*, window_s: float = 1.0, stall_s: float | None = None, **sources: "Unpack[Sources]") -> Status:
    """Watches for `window_s`, and returns what `nvtop-py status --json` prints.

    Findings about a job need a window of 10 s. Raises `UserError` if no node answers.
    """
    _check_seconds("window_s", window_s, MAX_WINDOW_S)
    stream = _open(**sources)
    session = look(stream, window_s, stall_s)
    require_an_answer(session)
    return status_of(session.snapshot, session.findings, window_s + 2 * stream.options.interval_s)


def watch(*, stall_s: float | None = None, **sources: "Unpack[Sources]") -> Generator[Tick, None, None]:
    """Yields the status at each tick. Leaving the loop, or closing the generator, ends the collectors."""
    with closing(_open(**sources)) as stream:
        yield from live_ticks(stream, stall_s)


def replay(path: Path, *, stall_s: float | None = None) -> Iterator[Tick]:
    """Yields the status at each tick of a recording, as fast as it can be read."""
    recording = Recording(os.fspath(path))
    for warning in recording.warnings:
        warnings.warn(warning, stacklevel=2)
    return recorded_ticks(recording, stall_s)


def report(path: Path, *, only: str | None = None, stall_s: float | None = None) -> Report:
    """Returns what `nvtop-py report --json` prints. `only` is the id or program of one of several jobs."""
    recording = Recording(os.fspath(path))
    recording.verify()
    log = RunLog(stall_s or recording.stall_s)
    for _ in log.play(recording.read()):
        pass
    summary = summarise(log, only, recording.warnings)
    return Report(**structs.asdict(summary), verdict=verdict(summary))


@contextmanager
def measure(*, gpus: Gpus | None = None, interval_s: float = 1.0) -> Iterator[Measurement]:
    """Measures this node's GPUs and NVLinks over a `with` block, reading the counters on entry and exit."""
    measurement, log, done = Measurement(), RunLog(), threading.Event()
    # The totals of jobs and kernels count from their own start, so we report on a run that no process is in.
    log.runs.add("measure")
    with closing(_open(gpus=gpus, interval_s=interval_s)) as stream:

        def read_samples() -> None:
            while not done.wait(_READ_EVERY_S):
                log.ingest(stream.poll(0))

        _start_log(stream, log)
        reader = threading.Thread(target=read_samples, name="nvtop-py measure", daemon=True)
        reader.start()
        try:
            yield measurement
        finally:
            done.set()
            reader.join()
            last = stream.finish()
            log.ingest(last)
            answered = any(isinstance(arrival.message, Sample) for arrival in last)
            measurement._report = _block_report(log, answered)


def to_builtins(value: object) -> Any:
    """Any result, or list of rows, as the dictionaries and lists that `json` and pandas take."""
    return msgspec.to_builtins(value)


def _start_log(stream: LiveStream, log: RunLog) -> None:
    """Returns when the log has a fresh sample with all counters. Totals count from its first sample."""
    layout, skipped = Layout(), False
    held = []
    while True:
        for arrival in (arrivals := stream.poll(0.5)):
            message = arrival.message
            if isinstance(message, Event) and message.kind in ("lost", "ended"):
                raise UserError(f"cannot measure: {message.text or 'the collector ended'}")
            if not isinstance(message, Sample):
                layout = layout.updated(message) if isinstance(message, Layout) else layout
                held.append(arrival)
            elif skipped and _has_counters(layout, message):
                later = arrivals[arrivals.index(arrival) :]
                log.ingest([*(each._replace(viewer_s=arrival.viewer_s) for each in held), *later])
                return
            else:  # the first sample is slow to take, so it is already old
                skipped = True
                stream.request(arrival.node, SampleNow())


def _has_counters(layout: Layout, sample: Sample) -> bool:
    """Also true if there are none to wait for. A driver that is starting counts as broken after a minute."""
    if layout.gpus and layout.gpus.starting:
        return False
    return not (layout.gpus and layout.gpus.gpus and sample.gpus) or sample.gpus.counters is not None


def _block_report(log: RunLog, answered: bool) -> Report:
    missing = [] if answered else ["the collector did not answer at the end, so the totals stop earlier"]
    summary = structs.replace(
        summarise(log, warnings=missing), findings=timed_findings(log, jobs=(), ids=None)
    )
    counted = [link for link in summary.links if link.state in ("active", "idle")]
    if active := [link for link in counted if link.state == "active"]:
        sent = volume(sum(link.tx_bytes or 0 for link in active))
        overhead = ", with protocol overhead" if any(link.raw for link in active) else ""
        headline = f"{plural(len(active), 'NVLink')} of {len(counted)} sent {sent}{overhead}."
    else:
        headline = "The NVLinks were idle." if counted else "No NVLink was measured."
    return Report(**structs.asdict(summary), verdict=headline)


def _open(
    hosts: str | Iterable[str] | None = None,
    job: str | int | None = None,
    connect: str | Iterable[str] | None = None,
    via: str | None = None,
    remote_command: str | None = None,
    token_file: Path | None = None,
    tls_ca: Path | None = None,
    gpus: Gpus | None = None,
    interval_s: float = 1.0,
    stacks: bool = True,
) -> LiveStream:
    _check_seconds("interval_s", interval_s, MAX_INTERVAL_S)
    choice = NodeChoice(
        hosts=_words("hosts", hosts),
        job=None if job is None else str(job),
        connect=_words("connect", connect),
        via=via,
        remote_command=remote_command,
        token_file=None if token_file is None else os.fspath(token_file),
        tls_ca=None if tls_ca is None else os.fspath(tls_ca),
    )
    return open_stream(
        choice, Options(interval_s, gpus=",".join(_words("gpus", gpus)) or None, stacks=stacks)
    )


def _words(name: str, given: int | str | Iterable[int | str] | None) -> Sequence[str]:
    """An empty list is refused, since it would silently mean the default: this node, or all GPUs."""
    if given is None:
        return ()
    words = [str(given)] if isinstance(given, int | str) else [str(word) for word in given]
    if not any(words):
        raise UserError(f"{name} is empty; name at least one, or leave it out")
    return words


def _check_seconds(name: str, seconds: float, most: float) -> None:
    if not MIN_INTERVAL_S <= seconds <= most:
        raise UserError(f"{name} must be from {MIN_INTERVAL_S:g} to {most:g} seconds, not {seconds:g}")
