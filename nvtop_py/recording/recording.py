"""A file, or a folder of them, read as one stream whose time starts at 0."""

import heapq
from collections.abc import Iterator
from pathlib import Path

from nvtop_py.errors import UserError
from nvtop_py.recording.clock_offsets import Landmark, clocks_ahead_s, landmarks_s
from nvtop_py.recording.file import SUFFIX
from nvtop_py.recording.track import NoRecording, Track
from nvtop_py.transport.stream import Arrival
from nvtop_py.wording import clock, duration, plural

# How many messages of a folder, over all its files, are searched for a job that they share.
_ALIGNING_MESSAGES = 2000


class Recording:
    start_s = 0.0

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.warnings: list[str] = []
        self._tracks = self._folder() if self.path.is_dir() else [Track(self.path)]
        self._names = self._distinct_names()
        ahead_s = self._clocks_ahead_s()
        self.wall_s = min(track.start_s - ahead_s[track] for track in self._tracks)  # at time 0
        self._origins_s = {track: self.wall_s + ahead_s[track] for track in self._tracks}
        self.end_s = max(track.end_s - origin_s for track, origin_s in self._origins_s.items())
        self.warnings += [
            f"{track.path} is cut off after {clock(track.end_s - track.start_s)}, or still being written;"
            " it is read up to there"
            for track in self._tracks
            if track.cut
        ]

    def read(self, from_s: float = 0.0) -> Iterator[Arrival]:
        """The samples from `from_s` on, after whatever it takes to understand them."""
        return heapq.merge(*(self._read(track, from_s) for track in self._tracks), key=lambda a: a.viewer_s)

    def verify(self) -> None:
        for track in self._tracks:
            track.verify()

    def _read(self, track: Track, from_s: float) -> Iterator[Arrival]:
        origin_s = self._origins_s[track]
        for node, message, viewer_s in track.read(from_s, origin_s):
            name = self._names[track] if node == track.node else node
            yield Arrival(name, message, max(viewer_s, track.start_s - origin_s))

    def _folder(self) -> list[Track]:
        try:
            paths = sorted(path for path in self.path.iterdir() if path.is_file() and path.name[0] != ".")
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        tracks = []
        for path in paths:
            try:
                tracks.append(Track(path))
            except NoRecording as error:
                if path.name.endswith(SUFFIX):
                    self.warnings.append(f"left out: {error}")
        if not tracks:
            reason = self.warnings[0] if self.warnings else "'nvtop-py wrap --record DIR' fills a folder"
            raise UserError(f"{self.path} holds no recording; {reason}")
        return sorted(tracks, key=lambda track: track.start_s)

    def _clocks_ahead_s(self) -> dict[Track, float]:
        found: dict[str, dict[Landmark, float]] = {name: {} for name in self._names.values()}
        if len(found) > 1:
            most_messages = max(_ALIGNING_MESSAGES // len(self._tracks), 30)
            for track, name in self._names.items():
                found[name] = landmarks_s(track.read(0.0, 0.0), track.node, most_messages) | found[name]
        ahead_s = clocks_ahead_s(found)
        if wrong := [name for name in ahead_s if ahead_s[name]]:
            worst = max(wrong, key=lambda name: abs(ahead_s[name]))
            self.warnings.append(
                f"{plural(len(wrong), 'clock')} differed from the rest, {worst}'s by"
                f" {duration(abs(ahead_s[worst]))}; the nodes are lined up by the start of their job"
            )
        return {track: ahead_s[name] for track, name in self._names.items()}

    def _distinct_names(self) -> dict[Track, str]:
        """A node's files follow each other. Two at once are from containers that share a host name."""
        names = {}
        free_from_s: dict[str, float] = {}
        for track in self._tracks:
            name = track.node
            if track.start_s < free_from_s.get(name, 0.0):
                name = f"{name} ({track.path.name.removesuffix(SUFFIX)})"
                self.warnings.append(f"two files hold {track.node} at the same time; one shows as '{name}'")
            names[track], free_from_s[name] = name, track.end_s
        return names
