"""The traffic and error counters of a GPU's NVLinks. Which of them exist depends on the generation."""

from collections.abc import Sequence
from typing import NamedTuple

from nvtop_py.collectors.gpu.device import ALL_LINKS, Device, Fields
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import LINK_ERRORS


class TrafficFields(NamedTuple):
    fields: tuple[int, int]  # sent, received
    unit_bytes: int

    def pairs(self, scopes: Sequence[int]) -> list[tuple[int, int]]:
        return [(field, scope) for scope in scopes for field in self.fields]


PAYLOAD = TrafficFields((138, 139), 1024)
RAW = TrafficFields((140, 141), 1024)
PORT = TrafficFields((202, 204), 1)  # from NVLink 5: every byte through the port, so it counts as raw

# What is summed into each of LINK_ERRORS. Blackwell's 220 and 222 are bit error rates, not counts,
# and 213 and 214 are the parts of 215.
_BLACKWELL_FIELDS = ((), (215,), (219, 221), (206, 207, 208, 209, 210, 211))
_HOPPER_FIELDS = ((161,), (162,), (163,), ())
_OLDER_COUNTERS = ((0,), (1,), (2, 3), (4,))  # each takes a call of its own


def working_counters(device: Device, links: Sequence[int]) -> tuple[list[TrafficFields], Fields | None]:
    """Lists the traffic counters that work here, best first, and any payload fields that may yet work.

    Nobody has confirmed that Blackwell fills the payload fields. So while they are 0 and the port's are not,
    they are passed over.
    """
    batches = {fields: Fields(fields.pairs(links)) for fields in (PAYLOAD, PORT, RAW)}
    counts = {fields: batch.read(device) for fields, batch in batches.items()}
    working = [fields for fields, values in counts.items() if any(value is not None for value in values)]
    if PAYLOAD in working and any(counts[PORT]) and not any(counts[PAYLOAD]):
        return working[1:], batches[PAYLOAD]
    return working, None


def counts_total(device: Device) -> bool:
    return None not in Fields(PAYLOAD.pairs([ALL_LINKS])).read(device)


class ByteCounters:
    """Turns counters that wrap into bytes that do not. A reset still shows as a decrease."""

    def __init__(self, counter: TrafficFields, first: int, size: int, max_bytes_per_s: float) -> None:
        self._unit_bytes = counter.unit_bytes
        self._first = first  # where its values start in a batch
        self._max_bytes_per_s = max_bytes_per_s
        self._last: list[int | None] = [None] * size
        self._carried = [0] * size
        self._read_s = 0.0

    def bytes(self, batch: Fields, values: Sequence[int | None], now_s: float) -> list[int]:
        counted = []
        for index, last in enumerate(self._last):
            value = values[self._first + index]
            if value is None:
                counted.append(UNKNOWN)
                continue
            if last is None or value < last:
                self._carry(index, value, batch.modulus(self._first + index), now_s - self._read_s)
            self._last[index] = value
            counted.append((value + self._carried[index]) * self._unit_bytes)
        self._read_s = now_s
        return counted

    def _carry(self, index: int, value: int, modulus: int, span_s: float) -> None:
        last = self._last[index]
        if last is not None and (value + modulus - last) * self._unit_bytes <= self._max_bytes_per_s * span_s:
            self._carried[index] += modulus
        else:  # the viewer counts in 63 bits, so a counter that starts near its top starts from nothing
            self._carried[index] = -value if value * self._unit_bytes >= 2**62 else 0


def repeats_total(links: Sequence[int], total: int) -> bool | None:
    """Tells whether the driver reports the GPU's total for every link, or None if too little has moved.

    True per-link counts add up to the total, so no two of them can each come near it.
    """
    if total < 2**20 or len(links) < 2:
        return None
    return all(0.75 * total <= link <= 1.25 * total for link in links)


def _known_sum(values: list[int | None]) -> int:
    known = [value for value in values if value is not None]
    return sum(known) % 2**62 if known else UNKNOWN


class LinkErrors:
    def __init__(self, device: Device, links: Sequence[int], working: Sequence[int]) -> None:
        self.counts = [UNKNOWN] * (len(LINK_ERRORS) * len(links))
        self.pairs: list[tuple[int, int]] = []  # to be read in the batch of the tables
        self._device, self._links = device, links
        self._kinds: Sequence[Sequence[int]] = _OLDER_COUNTERS
        self._values: list[int | None] = []
        for kinds in (_BLACKWELL_FIELDS, _HOPPER_FIELDS):
            trial = Fields([(field, link) for link in working[:1] for kind in kinds for field in kind])
            if any(value is not None for value in trial.read(device)):
                self._kinds = kinds
                self.pairs = [(field, link) for link in links for kind in kinds for field in kind]
                break
        self._supported = {(link, counter) for link in working for counter in range(5)}

    def update(self, values: list[int | None]) -> None:
        """`values` are those of `pairs`."""
        if not self.pairs:
            values = [self._read_counter(link, counter) for link in self._links for counter in range(5)]
        if values != self._values:
            self._values, rest = values, iter(values)
            self.counts = [
                _known_sum([next(rest) for _ in kind]) for _ in self._links for kind in self._kinds
            ]

    def _read_counter(self, link: int, counter: int) -> int | None:
        if (link, counter) not in self._supported:
            return None
        count: int | None = self._device.get("NvLinkErrorCounter", link, counter)
        if self._device.unsupported:
            self._supported.remove((link, counter))
        return count
