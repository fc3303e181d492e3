"""Chooses which of a process's launch shapes are sent to viewers.

The choice should seldom change, because each change sends the whole layout again.
"""

import heapq
from typing import NamedTuple

from nvtop_py.collectors.kernels.file import Body, NamedShape, read_shape, traces_on_request
from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.model.kernels import GRAPH_KIND

# A shape replaces a listed one only if it has this share of the kernel time, and twice the other's time.
MIN_SHARE_TO_LIST = 0.005
MAX_CALLS = 2**55  # so that sums stay inside 64 bits even if the file is damaged


class ListedShape(NamedTuple):
    serial: int
    device: int
    shape: NamedShape
    earlier_calls: int
    earlier_us: int


class KernelListing:
    def __init__(self, file: ProbeFile, body: Body) -> None:
        self.file = file
        self.body = body
        self.on_request = traces_on_request(file)
        self.listed: dict[int, ListedShape] = {}  # by slot
        self._previous: Body | None = None  # at the previous tick
        self._ranked: Body | None = None  # at the last tick with tables
        self._sent: dict[int, tuple[int, int]] = {}  # by slot: the time in ns, and the calls

    def update(self, body: Body) -> None:
        self._previous, self.body = self.body, body

    def revise(self, limit: int, rerank: bool) -> bool:
        """List up to `limit` shapes. With `rerank`, busier ones replace others. True if the list changed."""
        body = self.body
        if not rerank and (len(self.listed) >= limit or len(self.listed) == body.last_serial):
            return False
        before = dict(self.listed)
        if rerank:
            self.listed = {slot: it for slot, it in before.items() if body.serials[slot] == it.serial}
        if len(self.listed) != body.last_serial or len(self.listed) > limit:
            self._choose(limit, rerank)
        if rerank:
            self._ranked = body
        return self.listed != before

    def _choose(self, limit: int, rerank: bool) -> None:
        body = self.body
        since = self._ranked if self.file.alive else None  # at the end, the whole run decides
        gains_ns = {
            slot: body.times_ns[slot]
            - (since.times_ns[slot] if since and since.serials[slot] == serial else 0)
            for slot, serial in enumerate(body.serials)
            if serial
        }
        min_gain_ns = sum(gains_ns.values()) * MIN_SHARE_TO_LIST

        def priority(slot: int) -> tuple[int, ...]:
            """Calls decide among the kernels of graphs, which have no time."""
            listed, gain_ns, calls = slot in self.listed, gains_ns[slot], body.calls[slot]
            if not rerank:
                return listed, gain_ns, calls
            return (
                listed or gain_ns > min_gain_ns,
                2 * gain_ns if listed else gain_ns,
                body.times_ns[slot],
                calls,
            )

        kept = {
            slot: self.listed.get(slot) or self._read_shape(slot)
            for slot in heapq.nlargest(limit, gains_ns, priority)
        }
        ordered = [*self.listed, *kept]
        self.listed = {slot: listed for slot in ordered if (listed := kept.get(slot))}

    def _read_shape(self, slot: int) -> ListedShape | None:
        serial, before = self.body.serials[slot], self._previous
        found = read_shape(self.file, slot, serial)
        if found is None or found[0] not in self.body.devices:
            return None
        self._sent.pop(slot, None)
        if before and before.serials[slot] == serial:
            return ListedShape(serial, *found, before.calls[slot] % MAX_CALLS, before.times_ns[slot] // 1000)
        return ListedShape(serial, *found, 0, 0)

    def counts(self, first_index: int, limit: int | None) -> list[int]:
        """`KernelSample.counts` for the `limit` shapes with the most unsent time; None means all."""
        body = self.body
        serials, times_ns, calls = body.serials, body.times_ns, body.calls
        unsent = []
        for index, (slot, listed) in enumerate(self.listed.items(), first_index):
            sent_ns, sent_calls = self._sent.get(slot, (-1, -1))
            gains = times_ns[slot] - sent_ns, calls[slot] - sent_calls
            if (any(gains) or limit is None) and serials[slot] == listed.serial:
                unsent.append((gains, index, slot))
        if limit is not None and len(unsent) > limit:
            unsent = sorted(unsent)[-limit:]
        counts: list[int] = []
        for _, index, slot in unsent:
            self._sent[slot] = times_ns[slot], calls[slot]
            counts += (index, calls[slot] % MAX_CALLS, times_ns[slot] // 1000, body.longest_ns[slot] % 2**62)
        return counts

    def unlisted(self, ordinal: int) -> tuple[int, int]:
        """Returns a device's launches that belong to no listed shape, and their time in µs."""
        body, device = self.body, self.body.devices[ordinal]
        slots = [slot for slot, listed in self.listed.items() if listed.device == ordinal]
        calls = device.calls - sum(
            body.calls[slot] for slot in slots if self.listed[slot].shape.kind != GRAPH_KIND
        )
        time_ns = device.kernel_ns - sum(body.times_ns[slot] for slot in slots)
        return max(calls, 0) % MAX_CALLS, max(time_ns, 0) // 1000
