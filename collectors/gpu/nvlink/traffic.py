"""Which counter of a GPU's NVLinks works, and its values as bytes that never wrap."""

from collections.abc import Sequence
from typing import NamedTuple

from nvtop_py.collectors.gpu.device import ALL_LINKS, Device, Fields
from nvtop_py.model import UNKNOWN


class Meter(NamedTuple):
    fields: tuple[int, int]  # sent, received
    unit_bytes: int

    def pairs(self, scopes: Sequence[int]) -> list[tuple[int, int]]:
        return [(field, scope) for scope in scopes for field in self.fields]


PAYLOAD = Meter((138, 139), 1024)
RAW = Meter((140, 141), 1024)
PORT = Meter((202, 204), 1)  # from NVLink 5: every byte through the port, so it counts as raw


def working_meters(device: Device, links: Sequence[int]) -> list[Meter]:
    """The meters that count on these links, best first."""
    counts = {meter: Fields(meter.pairs(links)).read(device) for meter in (PAYLOAD, PORT, RAW)}
    meters = [meter for meter, values in counts.items() if any(value is not None for value in values)]
    if any(counts[PORT]) and not any(counts[PAYLOAD]):
        # Nobody has confirmed that Blackwell fills the payload fields; zeros there may mean nothing.
        meters = [meter for meter in meters if meter != PAYLOAD]
    return meters


def counts_total(device: Device) -> bool:
    return None not in Fields(PAYLOAD.pairs([ALL_LINKS])).read(device)


class Odometer:
    """Carries counters across their wraps. A reset is passed on as a decrease: one unknown interval."""

    def __init__(self, meter: Meter, first: int, size: int, most_bytes_per_s: float) -> None:
        self._unit_bytes = meter.unit_bytes
        self._first = first  # where its values start in a batch
        self._most_bytes_per_s = most_bytes_per_s
        self._last: list[int | None] = [None] * size
        self._carried = [0] * size
        self._read_s = 0.0

    def bytes(self, batch: Fields, values: Sequence[int | None], now_s: float) -> list[int]:
        counted = []
        for place, last in enumerate(self._last):
            value = values[self._first + place]
            if value is None:
                counted.append(UNKNOWN)
                continue
            if last is None or value < last:
                self._carry(place, value, batch.modulus(self._first + place), now_s - self._read_s)
            self._last[place] = value
            counted.append((value + self._carried[place]) * self._unit_bytes)
        self._read_s = now_s
        return counted

    def _carry(self, place: int, value: int, modulus: int, span_s: float) -> None:
        last = self._last[place]
        if (
            last is not None
            and (value + modulus - last) * self._unit_bytes <= self._most_bytes_per_s * span_s
        ):
            self._carried[place] += modulus
        else:  # the viewer counts in 63 bits, so a counter that starts near its top starts from nothing
            self._carried[place] = -value if value * self._unit_bytes >= 2**62 else 0


def echoes_total(links: Sequence[int], total: int) -> bool | None:
    """Whether each link claims what the GPU moved in all. None while too little has moved to tell.

    Honest links add up to the total however even they are, so no two of them can each come near it.
    """
    if total < 2**20 or len(links) < 2:
        return None
    return all(0.75 * total <= link <= 1.25 * total for link in links)
