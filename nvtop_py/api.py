"""The Python API. Collectors run in processes of their own, so the caller's never loads NVML or CUDA."""

import argparse
import math
import os
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec
from msgspec import structs

from nvtop_py import __version__
from nvtop_py.cli.options import gpu_choice, known_finding_ids
from nvtop_py.collectors.options import MAX_INTERVAL_S, MIN_INTERVAL_S, Options
from nvtop_py.core.errors import UserError
from nvtop_py.core.settings import FindingSettings, judging_by, warn_at_pct
from nvtop_py.core.wording import plural, volume
from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.requests import SampleNow
from nvtop_py.recording.recording import Recording
from nvtop_py.recording.ticks import has_sample
from nvtop_py.reports.status_json import Status, Tick, live_ticks, recorded_ticks, status_of
from nvtop_py.reports.summary.findings import timed_findings
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.saved import log_of, summary_of
from nvtop_py.reports.summary.summary import Summary, summarise
from nvtop_py.reports.summary.verdict import verdict
from nvtop_py.session.watch import POLL_S, Watch, WatchSettings, look, require_an_answer, require_chosen_gpus
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.nodes import NodeChoice, open_stream
from nvtop_py.transport.stream import Arrival

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_WINDOW_S = 200.0
MIN_STALL_S = 1.0
_WARN_AT = FindingSettings().warn_at_pct
_READ_EVERY_S = 0.2  # how often `measure` takes in the collector's samples

Path = str | os.PathLike[str]
Gpus = str | Iterable[int | str]
Ids = str | Iterable[str]  # of findings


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


def status(
    *,
    window_s: float = 1.0,
    stall_s: float | None = None,
    warn_at: float = _WARN_AT,
    mute: Ids = (),
    **sources: "Unpack[Sources]",
) -> Status:
    """Watches for `window_s`, and returns what `nvtop-py status --json` prints.

    Findings about a job need a window of 10 s. Raises `UserError` if no node answers.
    """
    _check_seconds("window_s", window_s, MAX_WINDOW_S)
    with judging_by(_settings(warn_at, mute, stall_s)):
        stream = _open(**sources)
        session = look(stream, window_s, WatchSettings(stall_s))
        require_an_answer(session)
        require_chosen_gpus(session, stream)
        return status_of(session.snapshot, session.findings, window_s + 2 * stream.options.interval_s)


def watch(
    *, stall_s: float | None = None, warn_at: float = _WARN_AT, mute: Ids = (), **sources: "Unpack[Sources]"
) -> Generator[Tick, None, None]:
    """Yields the status at each tick. Leaving the loop, or closing the generator, ends the collectors."""
    settings = _settings(warn_at, mute, stall_s)
    with _closing(_open(**sources)) as stream:
        yield from _judged(live_ticks(stream, stall_s), settings)


def replay(
    path: Path, *, stall_s: float | None = None, warn_at: float = _WARN_AT, mute: Ids = ()
) -> Iterator[Tick]:
    """Yields the status at each tick of a recording, as fast as it can be read."""
    settings, recording = _settings(warn_at, mute, stall_s), Recording(os.fspath(path))
    for warning in recording.warnings:
        warnings.warn(warning, stacklevel=2)
    return _judged(recorded_ticks(recording, stall_s), settings)


def report(
    path: Path,
    *,
    only: str | None = None,
    stall_s: float | None = None,
    warn_at: float = _WARN_AT,
    mute: Ids = (),
) -> Report:
    """Returns what `nvtop-py report --json` prints. `only` is the id or program of one of several jobs."""
    with judging_by(_settings(warn_at, mute, stall_s)):
        summary, _ = summary_of(Recording(os.fspath(path)), stall_s, only)
    return Report(**structs.asdict(summary), verdict=verdict(summary))


@contextmanager
def measure(
    *, gpus: Gpus | None = None, interval_s: float = 1.0, warn_at: float = _WARN_AT, mute: Ids = ()
) -> Iterator[Measurement]:
    """Measures this node's GPUs and NVLinks over a `with` block, reading the counters on entry and exit."""
    measurement, pid, settings = Measurement(), os.getpid(), _settings(warn_at, mute)
    with _closing(_open(gpus=gpus, interval_s=interval_s)) as stream:
        first = _from_a_fresh_sample(stream)
        watch, done = Watch(stream, WatchSettings(stacks=False)), threading.Event()
        log = log_of(watch)
        # The totals of jobs and kernels count from their own start, so we report on a run with no process.
        log.runs.add("measure")
        with judging_by(settings):
            watch.analyse(first)
        require_chosen_gpus(watch.session, stream)

        def read_samples() -> None:
            with judging_by(settings):
                while not done.wait(_READ_EVERY_S):
                    watch.turn()

        reader = threading.Thread(target=read_samples, name="nvtop-py measure", daemon=True)
        reader.start()
        try:
            yield measurement
        finally:
            if os.getpid() == pid:
                done.set()
                reader.join()
                with judging_by(settings):
                    watch.finish(last := stream.finish())
                    measurement._report = _block_report(log, answered=has_sample(last))


def to_builtins(value: object) -> Any:
    """Turns any result, or list of rows, into the dictionaries and lists that `json` and pandas take."""
    return msgspec.to_builtins(value)


def _settings(warn_at: float, mute: Ids, stall_s: float | None = None) -> FindingSettings:
    """Checks all that judging takes."""
    if stall_s is not None:
        _check_seconds("stall_s", stall_s, math.inf, MIN_STALL_S)
    try:
        pct = warn_at_pct(str(warn_at))
    except ValueError as error:
        raise UserError(f"warn_at: {error}") from None
    return FindingSettings(pct, known_finding_ids(",".join(_words("mute", mute or None)), "mute"))


def _judged(ticks: Iterator[Tick], settings: FindingSettings) -> Iterator[Tick]:
    """The settings must not hold in the caller's loop, which may go through other ticks as well."""
    while True:
        with judging_by(settings):
            tick = next(ticks, None)
        if tick is None:
            return
        yield tick


@contextmanager
def _closing(stream: LiveStream) -> Iterator[LiveStream]:
    """A forked child that leaves the block must not end the collectors, which are its parent's."""
    pid = os.getpid()
    try:
        yield stream
    finally:
        if os.getpid() == pid:
            stream.close()


def _from_a_fresh_sample(stream: LiveStream) -> list[Arrival]:
    """Returns the stream's opening without the samples before a fresh one that has all counters."""
    layout, skipped = Layout(), False
    held = []
    while True:
        for arrival in (arrivals := stream.poll(POLL_S)):
            message = arrival.message
            if isinstance(message, Event) and message.kind in ("lost", "ended"):
                raise UserError(f"cannot measure: {message.text or 'the collector ended'}")
            if not isinstance(message, Sample):
                layout = layout.updated(message) if isinstance(message, Layout) else layout
                held.append(arrival)
            elif skipped and _has_counters(layout, message):
                later = arrivals[arrivals.index(arrival) :]
                return [*(each._replace(viewer_s=arrival.viewer_s) for each in held), *later]
            else:  # the first sample is slow to take, so it is already old
                skipped = True
                stream.request(arrival.node, SampleNow())


def _has_counters(layout: Layout, sample: Sample) -> bool:
    """It is also true if there are none to wait for. A driver that is starting has a minute at most."""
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
    try:
        chosen = None if gpus is None else gpu_choice(",".join(_words("gpus", gpus)))
    except argparse.ArgumentTypeError as error:
        raise UserError(f"gpus: {error}") from None
    return open_stream(choice, Options(interval_s, gpus=chosen, stacks=stacks))


def _words(name: str, given: int | str | Iterable[int | str] | None) -> Sequence[str]:
    """An empty list is refused, since it would silently mean the default: this node, or all GPUs."""
    if given is None:
        return ()
    words = [str(given)] if isinstance(given, str) or not isinstance(given, Iterable) else [*map(str, given)]
    if not any(words):
        raise UserError(f"{name} is empty; name at least one, or leave it out")
    return words


def _check_seconds(name: str, seconds: float, most: float, least: float = MIN_INTERVAL_S) -> None:
    if not (isinstance(seconds, Real) and least <= seconds <= most and math.isfinite(seconds)):
        limits = f"from {least:g} to {most:g} seconds" if most < math.inf else f"at least {least:g} s"
        raise UserError(f"{name} must be {limits}, not {seconds!r}")
