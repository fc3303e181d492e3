"""One GPU's NVLinks: which exist, where they lead, their state, traffic and errors."""

from typing import Literal, NamedTuple

from nvtop_py.collectors.gpu.device import ALL_LINKS, Device, Fields
from nvtop_py.collectors.gpu.gpm import Gpm
from nvtop_py.collectors.gpu.nvlink.counters import (
    PAYLOAD,
    RAW,
    ByteCounters,
    LinkErrors,
    TrafficFields,
    counts_total,
    repeats_total,
    working_counters,
)
from nvtop_py.core.wording import numbered
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import (
    LINK_ASLEEP,
    LINK_DOWN,
    LINK_UNREAD,
    LINK_UNWIRED,
    LINK_UP,
    LinkCounter,
    LinkInfo,
)
from nvtop_py.model.wiring import payload_capacity

MAX_LINKS = 36
_COUNT, _STATE, _SPEED, _COMMON_SPEED, _VERSION = 91, 165, 164, 90, 166
_INACTIVE, _TRAFFIC_DISABLED = 0, 3
_STATES = {1: LINK_UP, 2: LINK_ASLEEP, _TRAFFIC_DISABLED: LINK_UP}
_VERSIONS = dict(enumerate(("1.0", "2.0", "2.2", "3.0", "3.1", "4.0", "5.0", "6.0"), 1))
# Older drivers pass on the kernel module's numbers, which skip 3.
_VERSIONS_BEFORE_565 = {number + 1 if number > 2 else number: name for number, name in _VERSIONS.items()}
_PEERS: dict[int, Literal["gpu", "cpu", "switch"]] = {0: "gpu", 1: "cpu", 2: "switch"}


class LinkReading(NamedTuple):
    mono_s: float
    states: str  # an inactive link is down if it was seen up, and else unwired until `wiring` knows better
    bytes: list[int]
    total_bytes: list[int]
    raw_bytes: list[int]  # as of the last tables, like the errors
    errors: list[int]


class Links:
    def __init__(self, device: Device, gpm: Gpm | None, driver: str) -> None:
        self._device, self._gpm = device, gpm
        major = driver.partition(".")[0]
        self._versions = _VERSIONS_BEFORE_565 if major.isdecimal() and int(major) < 565 else _VERSIONS
        count, *states = Fields([(_COUNT, 0), *((_STATE, link) for link in range(MAX_LINKS))]).read(device)
        self._state_in_fields = any(state is not None for state in states)
        if not self._state_in_fields and count != 0:
            states = [device.get("NvLinkState", link) for link in range(MAX_LINKS)]
        # The ids of a bridged card have gaps, so the count alone would miss its last links.
        end = max([count or MAX_LINKS, *(link + 1 for link, state in enumerate(states) if state)])
        self._ids = [link for link, state in enumerate(states[:end]) if state is not None and count != 0]
        self._codes = [states[link] for link in self._ids]
        self._states = ""
        self._seen: dict[int, str] = {}  # the best state that each link has had: up, or else asleep
        self.infos = tuple(LinkInfo(link) for link in self._ids)
        self._update_states(self._codes)
        if not self._seen:
            self._build_batches()

    @property
    def counter(self) -> LinkCounter:
        return "total" if self._repeats_total else self._counter

    @property
    def note(self) -> str | None:
        if not self._ids:
            return "this GPU has no NVLink"
        if disabled := [
            i for i, code in zip(self._ids, self._codes, strict=True) if code == _TRAFFIC_DISABLED
        ]:
            return f"the driver has disabled traffic on {numbered('link', disabled)}"
        if self._repeats_total:
            return "the driver answers for each link with the GPU's total"
        if self._counter == "total":
            return "the driver counts only the total over this GPU's links"
        if self._counter == "none" and self._seen:
            return "the driver has no traffic counter for this GPU's links"
        return None

    def _update_states(self, codes: list[int | None]) -> bool:
        """Returns True if a link has come up for the first time, so that the batches were rebuilt."""
        self._codes = codes
        states = {link: _STATES[code] for link, code in zip(self._ids, codes, strict=True) if code in _STATES}
        new_links = {
            link: state for link, state in states.items() if self._seen.get(link) not in (state, LINK_UP)
        }
        self._seen |= new_links
        self._states = "".join(
            states.get(link)
            or (LINK_UNREAD if code != _INACTIVE else LINK_DOWN if link in self._seen else LINK_UNWIRED)
            for link, code in zip(self._ids, codes, strict=True)
        )
        if new_links:
            self.infos = tuple(
                self._describe(info.id) if info.id in new_links else info for info in self.infos
            )
            self._build_batches()
        return bool(new_links)

    def _describe(self, link: int) -> LinkInfo:
        device = self._device
        speed, common, version = Fields([(_SPEED, link), (_COMMON_SPEED, 0), (_VERSION, link)]).read(device)
        speed = speed or common
        return LinkInfo(
            link,
            _PEERS.get(device.get("NvLinkRemoteDeviceType", link)),
            device.pci("NvLinkRemotePciInfo", link),
            self._versions.get(version or device.get("NvLinkVersion", link)),
            payload_capacity(speed) if speed else None,
        )

    def _build_batches(self) -> None:
        """Find out what the driver counts, and build one batch for a tick and one for the tables."""
        device, ids, working = self._device, self._ids, sorted(self._seen)
        usable, self._unproven_payload = working_counters(device, working)
        fields = usable[0] if usable else None
        only_total = bool(working) and fields is None and counts_total(device)
        from_gpm = bool(working and self._gpm) and fields is None
        self._counter: LinkCounter = (
            "payload"
            if fields == PAYLOAD or from_gpm
            else "raw"
            if fields
            else "total"
            if only_total
            else "none"
        )
        self._repeats_total = False
        self._before: tuple[list[int], int] | None = None
        self._gpm_bytes = [0.0] * (2 * len(ids)) if from_gpm else None
        self._gpm_started = False
        if self._gpm:
            self._gpm.count_links(ids if from_gpm else ())
        pairs = [(_STATE, link) for link in ids] if self._state_in_fields else []
        # Overhead and a reading's own delay can take a counter past the link's capacity.
        max_rate = 2 * max((info.capacity_bytes_per_s or 50e9 for info in self.infos), default=0)

        def add_counters(fields: TrafficFields | None, scopes: list[int]) -> ByteCounters | None:
            if fields is None:
                return None
            pairs.extend(added := fields.pairs(scopes))
            return ByteCounters(
                fields, len(pairs) - len(added), len(added), max_rate * len(ids) / len(scopes)
            )

        self._links = add_counters(fields, ids)
        self._total = add_counters(PAYLOAD if only_total else fields, [ALL_LINKS])
        self._tick_batch = Fields(pairs)
        self._raw = add_counters(RAW if RAW in usable else usable[1] if usable[1:] else None, ids)
        self._errors_at = len(pairs)
        self._errors = LinkErrors(device, ids, working)
        self._tables_batch = Fields(pairs + self._errors.pairs)
        self._raw_bytes = [UNKNOWN] * (2 * len(ids))

    def read(self, tables: bool) -> LinkReading:
        if tables and self._unproven_payload and any(self._unproven_payload.read(self._device)):
            self._build_batches()
        batch = self._tables_batch if tables else self._tick_batch
        now_s, values = batch.read_timed(self._device)
        codes = self._codes
        if self._state_in_fields:
            codes = values[: len(self._ids)]
        elif tables:
            codes = [self._device.get("NvLinkState", link) for link in self._ids]
        if codes != self._codes and self._update_states(codes):
            return self.read(tables)
        unknown = [UNKNOWN] * (2 * len(self._ids))
        counted = self._links.bytes(batch, values, now_s) if self._links else self._from_gpm() or unknown
        total = self._total.bytes(batch, values, now_s) if self._total else [UNKNOWN, UNKNOWN]
        if self._links and UNKNOWN not in total:
            self._check_for_total(counted, sum(total))
        if tables:
            own = counted if self._counter == "raw" else unknown
            self._raw_bytes = self._raw.bytes(batch, values, now_s) if self._raw else own
            self._errors.update(values[self._errors_at :])
        counted, raw = (unknown, unknown) if self._repeats_total else (counted, self._raw_bytes)
        return LinkReading(now_s, self._states, counted, total, raw, self._errors.counts)

    def _from_gpm(self) -> list[int] | None:
        """GPM gives rates, which are added up here so that the viewer gets a counter like any other."""
        if self._gpm is None or self._gpm_bytes is None:
            return None
        moved, first, self._gpm_started = self._gpm.link_bytes, not self._gpm_started, True
        self._gpm_bytes = [before + (more or 0) for before, more in zip(self._gpm_bytes, moved, strict=True)]
        return [
            UNKNOWN if more is None and not first else int(total)
            for total, more in zip(self._gpm_bytes, moved, strict=True)
        ]

    def _check_for_total(self, counted: list[int], total: int) -> None:
        """Change the verdict only if the counts and their last increase agree, since a wrap can mislead."""
        both_ways = zip(counted[::2], counted[1::2], self._states, strict=True)
        links = [tx + rx for tx, rx, state in both_ways if tx >= 0 and state in (LINK_UP, LINK_ASLEEP)]
        before, self._before = self._before, (links, total)
        verdict = repeats_total(links, total)
        if verdict is None or verdict == self._repeats_total:
            return
        if before is not None:
            steps = [new - old for new, old in zip(links, before[0], strict=False)]
            if repeats_total(steps, total - before[1]) != verdict:
                return
        self._repeats_total = verdict
