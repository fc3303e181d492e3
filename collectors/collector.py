"""Reads every source once a tick and turns the readings into messages."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from nvtop_py import __version__
from nvtop_py.collectors.host_name import this_host
from nvtop_py.collectors.mark_reader import MarkReader
from nvtop_py.collectors.source import Moment, Reading, Source, Worker
from nvtop_py.core.intervals import tables_every_s
from nvtop_py.model.messages import FORMAT, Event, Hello, Layout, Message, Sample
from nvtop_py.model.requests import Request, SampleNow, request_name

# How long a tick waits for a source. The first reading starts the driver, which can take seconds.
READ_TIMEOUT_S = 1.0
FIRST_READ_TIMEOUT_S = 6.0


def local_hello(
    interval_s: float, simulated: tuple[str, ...] = (), requests: Sequence[type[Request]] = ()
) -> Hello:
    """`requests` are those that the collector's sources answer."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot = ""
    names = tuple(map(request_name, (SampleNow, *requests)))
    return Hello(FORMAT, __version__, this_host(), boot, interval_s, simulated, names)


class _Batch:
    """Some sources, read in turn on one thread: waking a thread for each would cost a sixth of a tick."""

    def __init__(self, sources: Mapping[str, Source], tick: Moment) -> None:
        self.left = dict(sources)  # those not yet started
        self.current: str | None = None
        self.began_s = time.monotonic()  # when the current one started
        self.results: dict[str, Reading | Exception] = {}
        self.lock = threading.Lock()
        self._tick = tick

    def run(self) -> bool:
        while True:
            with self.lock:
                part = self.current = next(iter(self.left), None)
                if part is None:
                    return True
                source, self.began_s = self.left.pop(part), time.monotonic()
            result: Reading | Exception
            try:
                result = source.read(self._tick)
            except Exception as error:
                result = error
            else:
                self._tick = self._tick._replace(layout=_updated_layout(self._tick.layout, part, result))
            with self.lock:
                self.results[part], self.current = result, None


def _updated_layout(layout: Layout, part: str, reading: Reading) -> Layout:
    return (
        layout
        if reading.layout is getattr(layout, part)
        else structs.replace(layout, **{part: reading.layout})
    )


class Collector:
    """`sources` are keyed by their part of `Layout`, and read in order: each sees the layouts before it.

    A source that blocks keeps the thread that it is on, and the others go on with a new one.
    """

    def __init__(self, hello: Hello, sources: Mapping[str, Source], marks: MarkReader | None = None) -> None:
        self.hello = hello
        self._marks = marks
        self._sources = sources
        self._worker = Worker("sources", _Batch.run)
        self._blocked: dict[str, _Batch] = {}
        self._layout = Layout()
        self._ticks = 0
        self._tables_due_s = 0.0
        self._faults: dict[str, str] = {}

    def tick(
        self, mono_s: float, wall_s: float, last: bool = False, requests: Sequence[Request] = ()
    ) -> list[Message]:
        """Returns the messages of one tick, the `Sample` last."""
        asked = any(isinstance(request, SampleNow) for request in requests)
        tables = last or asked or self._ticks < 2 or mono_s >= self._tables_due_s
        if tables:
            self._tables_due_s = mono_s + tables_every_s(self.hello.interval_s) - self.hello.interval_s / 2
        changed: dict[str, Any] = {}
        samples: dict[str, Any] = {}
        processes = self._layout.processes.processes if self._layout.processes else ()
        events = self._marks.read(processes) if self._marks else []
        for part, result in self._read(
            Moment(mono_s, wall_s, tables, self._layout, tuple(requests), self.hello.users)
        ):
            if isinstance(result, Exception):
                events += self._fault(part, result, wall_s)
                continue
            samples[part] = result.sample
            events += result.events
            if result.layout != getattr(self._layout, part):
                changed[part] = result.layout
            self._layout = _updated_layout(self._layout, part, result)
        messages: list[Message] = [] if self._ticks else [self.hello]
        if changed or not self._ticks:
            messages.append(Layout(**changed))
        self._ticks += 1
        return [*messages, *events, Sample(round(mono_s, 4), round(wall_s, 3), **samples)]

    def _read(self, tick: Moment) -> Iterator[tuple[str, Reading | Exception]]:
        left = {part: source for part, source in self._sources.items() if part not in self._blocked}
        for part, blocked in list(self._blocked.items()):
            if part in blocked.results:
                del self._blocked[part]
                yield part, blocked.results[part]
        while left:
            batch = _Batch(left, tick._replace(layout=self._layout))
            self._worker.ask(batch)
            results, left = self._await(batch, READ_TIMEOUT_S if self._ticks else FIRST_READ_TIMEOUT_S)
            yield from results.items()

    def _await(
        self, batch: _Batch, timeout_s: float
    ) -> tuple[dict[str, Reading | Exception], dict[str, Source]]:
        """Returns what has been read, and the sources that were waiting behind one that blocks."""
        while not self._worker.answer(max(batch.began_s + timeout_s - time.monotonic(), 0.01)):
            with batch.lock:
                if batch.current and time.monotonic() - batch.began_s >= timeout_s:
                    self._blocked[batch.current] = batch
                    self._worker.close()
                    self._worker = Worker("sources", _Batch.run)
                    left, batch.left = batch.left, {}
                    return dict(batch.results), left
        return batch.results, {}

    def _fault(self, part: str, error: Exception, wall_s: float) -> list[Event]:
        """Reports a source's exception once, as an event. The other sources carry on."""
        fault = f"reading {part} failed: {type(error).__name__}: {ascii(str(error))[1:-1]}"
        reported, self._faults[part] = self._faults.get(part), fault
        return [] if reported == fault else [Event("fault", wall_s, fault, part=part)]

    def close(self) -> None:
        if self._marks:
            self._marks.close()
        self._worker.close()
        for part, source in self._sources.items():
            if part not in self._blocked:
                source.close()
