"""A file, or a folder of them, read as one stream whose time starts at 0."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from msgspec import structs

from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import clock, duration, plural
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.recording.chosen_users import of_users
from nvtop_py.recording.clock_offsets import JobStart, clocks_ahead_s, job_starts_s
from nvtop_py.recording.file import SUFFIX
from nvtop_py.recording.file_reader import FileReader, NoRecording
from nvtop_py.recording.time_text import span_text
from nvtop_py.transport.stream import Arrival

# How many messages of a folder, over all its files, are searched for a job that they share.
_ALIGNING_MESSAGES = 2000
# How many of a file's first messages are searched for the start of its run.
_OPENING_MESSAGES = 2000


class Recording:
    start_s = 0.0

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.warnings: list[str] = []
        self.part: tuple[float, float] | None = None  # of the whole, once it has been cut
        self.users: tuple[str, ...] = ()  # if any are named, other users' jobs are left out
        self._earlier_starts: list[Arrival] = []
        self.nodes: set[str] = set()  # those read so far, which opening makes all of them
        self._readers = self._folder() if self.path.is_dir() else [FileReader(self.path, self.nodes)]
        self._names = self._distinct_names()
        ahead_s = self._clocks_ahead_s()
        self.wall_s = min(reader.start_s - ahead_s[reader] for reader in self._readers)  # at time 0
        self._origins_s = {reader: self.wall_s + ahead_s[reader] for reader in self._readers}
        self.end_s = max(reader.end_s - origin_s for reader, origin_s in self._origins_s.items())
        self.warnings += [
            f"{reader.path} is cut off after {clock(reader.end_s - reader.start_s)}, or still being written;"
            " it is read up to there"
            for reader in self._readers
            if reader.cut
        ]

    @property
    def stall_s(self) -> float | None:
        """Returns the --stall that it was recorded with."""
        messages = (arrival.message for arrival in self._readers[0].read(0.0, 0.0))
        return next((message.stall_s for message in messages if isinstance(message, Hello)), None)

    def read(self, from_s: float = 0.0) -> Iterator[Arrival]:
        """Returns the samples from `from_s` on, after whatever it takes to understand them."""
        if self.part:
            part = _within(self._read_whole(self.part[0] + from_s), *self.part)
            arrivals: Iterator[Arrival] = chain(() if from_s else self._earlier_starts, part)
        else:
            arrivals = self._read_whole(from_s)
        return of_users(arrivals, self.users) if self.users else arrivals

    def cut(self, from_s: float, to_s: float) -> None:
        """From now on it is only this part, whose time starts at 0 again."""
        self.part = from_s, to_s
        self.wall_s, self.end_s = self.wall_s + from_s, to_s - from_s
        # A part of a run is still about that run's job alone.
        self._earlier_starts = [
            Arrival(node, structs.replace(message, wall_s=self.wall_s), 0.0)
            for reader in self._readers
            for node, message, at_s in islice(self._read(reader, 0.0), _OPENING_MESSAGES)
            if at_s < from_s and isinstance(message, Event) and message.kind == "start"
        ]
        if not any(isinstance(arrival.message, Sample) for arrival in self.read()):
            raise UserError(f"{self.path} has no sample {span_text(self.wall_s, self.end_s)}")

    def _read_whole(self, from_s: float) -> Iterator[Arrival]:
        return heapq.merge(
            *(self._read(reader, from_s) for reader in self._readers), key=lambda a: a.viewer_s
        )

    def saved_report(self) -> bytes:
        """Returns what the recorder left, if that is about just what `read` gives."""
        whole = len(self._readers) == 1 and not (self.part or self.users or self.warnings)
        return self._readers[0].saved_report() if whole else b""

    def verify(self) -> None:
        for reader in self._readers:
            reader.verify()

    def _read(self, reader: FileReader, from_s: float) -> Iterator[Arrival]:
        origin_s = self._origins_s[reader]
        for node, message, viewer_s in reader.read(from_s, origin_s):
            name = self._names[reader] if node == reader.node else node
            yield Arrival(name, message, max(viewer_s, reader.start_s - origin_s))

    def _folder(self) -> list[FileReader]:
        try:
            paths = sorted(path for path in self.path.iterdir() if path.is_file() and path.name[0] != ".")
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        readers = []
        for path in paths:
            try:
                readers.append(FileReader(path, self.nodes))
            except NoRecording as error:
                if path.name.endswith(SUFFIX):
                    self.warnings.append(f"left out: {error}")
        if not readers:
            reason = self.warnings[0] if self.warnings else "'nvtop-py wrap --record DIR' fills a folder"
            raise UserError(f"{self.path} holds no recording; {reason}")
        return sorted(readers, key=lambda reader: reader.start_s)

    def _clocks_ahead_s(self) -> dict[FileReader, float]:
        found: dict[str, dict[JobStart, float]] = {name: {} for name in self._names.values()}
        if len(found) > 1:
            max_messages = max(_ALIGNING_MESSAGES // len(self._readers), 30)
            for reader, name in self._names.items():
                found[name] = job_starts_s(reader.read(0.0, 0.0), reader.node, max_messages) | found[name]
        ahead_s = clocks_ahead_s(found)
        if wrong := [name for name in ahead_s if ahead_s[name]]:
            worst = max(wrong, key=lambda name: abs(ahead_s[name]))
            self.warnings.append(
                f"{plural(len(wrong), 'clock')} differed from the rest, {worst}'s by"
                f" {duration(abs(ahead_s[worst]))}; the nodes are lined up by the start of their job"
            )
        return {reader: ahead_s[name] for reader, name in self._names.items()}

    def _distinct_names(self) -> dict[FileReader, str]:
        """A node's files follow each other. Two at once are from containers that share a host name."""
        names = {}
        free_from_s: dict[str, float] = {}
        for reader in self._readers:
            name = reader.node
            if reader.start_s < free_from_s.get(name, 0.0):
                name = f"{name} ({reader.path.name.removesuffix(SUFFIX)})"
                self.warnings.append(f"two files hold {reader.node} at the same time; one shows as '{name}'")
            names[reader], free_from_s[name] = name, reader.end_s
        return names


def _within(arrivals: Iterable[Arrival], from_s: float, to_s: float) -> Iterator[Arrival]:
    """With times that count from `from_s`. Of what came before, only each node's latest state is left."""
    hellos: dict[str, Hello] = {}
    layouts: dict[str, Layout] = {}
    for node, message, viewer_s in arrivals:
        if viewer_s > to_s:
            break
        if viewer_s >= from_s:
            for earlier in (hellos.pop(node, None), layouts.pop(node, None)):
                if earlier:
                    yield Arrival(node, earlier, viewer_s - from_s)
            yield Arrival(node, message, viewer_s - from_s)
        elif isinstance(message, Hello):
            hellos[node] = message
        elif isinstance(message, Layout):
            layouts[node] = layouts.get(node, Layout()).updated(message)
