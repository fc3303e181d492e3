"""The error counts of a GPU's NVLinks, from whichever counters its generation has."""

from collections.abc import Sequence

from nvtop_py.collectors.gpu.device import Device, Fields
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import LINK_ERRORS

# What is summed into each of LINK_ERRORS. Blackwell's 220 and 222 are bit error rates, not counts,
# and 213 and 214 are the parts of 215.
_BLACKWELL_FIELDS = ((), (215,), (219, 221), (206, 207, 208, 211))
_HOPPER_FIELDS = ((161,), (162,), (163,), ())
_OLDER_COUNTERS = ((0,), (1,), (2, 3), (4,))  # each takes a call of its own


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
        self._worth_asking = {(link, counter) for link in working for counter in range(5)}

    def update(self, values: list[int | None]) -> None:
        """`values` are those of `pairs`."""
        if not self.pairs:
            values = [self._ask(link, counter) for link in self._links for counter in range(5)]
        if values != self._values:
            self._values, rest = values, iter(values)
            self.counts = [
                _known_sum([next(rest) for _ in kind]) for _ in self._links for kind in self._kinds
            ]

    def _ask(self, link: int, counter: int) -> int | None:
        if (link, counter) not in self._worth_asking:
            return None
        count: int | None = self._device.get("NvLinkErrorCounter", link, counter)
        if self._device.hopeless:
            self._worth_asking.remove((link, counter))
        return count
