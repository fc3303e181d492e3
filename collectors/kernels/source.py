"""The collector's source of kernel statistics, read from the CUDA probe's files."""

from msgspec import structs

from nvtop_py.collectors.attach.requests import AttachRequests
from nvtop_py.collectors.kernels.file import (
    BODY_VERSION,
    COUNTING,
    TAKEN,
    DeviceCounts,
    read_body,
    renew_lease,
)
from nvtop_py.collectors.kernels.listing import KernelListing
from nvtop_py.collectors.kernels.notes import kernel_note
from nvtop_py.collectors.probe_files import ProbeFile, ProbeFiles
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.kernels import (
    TRACE_BLIND,
    TRACE_ENDED,
    TRACE_FULL,
    TRACE_PAUSED,
    TRACE_SAMPLED,
    TRACE_TAKEN,
    Entry,
    KernelLayout,
    KernelSample,
    Shape,
    Trace,
)
from nvtop_py.model.programs import program_name

# A node's processes share each maximum evenly, but every process gets at least the minimum.
MAX_LISTED, MIN_LISTED_EACH = 320, 12
MAX_SENT, MIN_SENT_EACH = 48, 3
KEEP_ENDED_S = 5.0
# An attached probe goes on for so long after the tick at which its last collector was due.
LINGER_S = 10


class KernelSource:
    def __init__(self, lease_s: int = LINGER_S) -> None:
        self._lease_s = lease_s
        self._attaches = AttachRequests(self._live_files)
        self._files = ProbeFiles("cuda", BODY_VERSION)
        self._listings: dict[ProbeFile, KernelListing] = {}
        self._ended_s: dict[ProbeFile, float] = {}
        self._traces: list[tuple[KernelListing, int]] = []
        self._layout = KernelLayout()
        self._note_inputs: tuple[object, ...] = ()
        self._first = True

    def read(self, tick: Moment) -> Reading:
        ended_now = self._read_files(tick)
        listings = self._listings.values()
        for listing in listings:
            if listing.on_request and listing.file.alive:
                renew_lease(listing.file, self._lease_s)
        processes = max(sum(bool(listing.body.devices) for listing in listings), 1)
        max_listed = max(MAX_LISTED // processes, MIN_LISTED_EACH)
        revised = [
            listing.revise(max_listed, tick.tables or listing.file in ended_now) for listing in listings
        ]
        traces = [(listing, ordinal) for listing in listings for ordinal in listing.body.devices]
        if any(revised) or traces != self._traces:
            self._traces = traces
            self._layout = self._build_layout()
        self._update_note(tick)
        if (replies := self._attaches.advance(tick)) != self._layout.attaches:
            self._layout = structs.replace(self._layout, attaches=replies)
        max_sent = None if tick.tables or ended_now else max(MAX_SENT // processes, MIN_SENT_EACH)
        return Reading(self._layout, self._sample(max_sent))

    def close(self) -> None:
        self._files.close()

    def _live_files(self) -> dict[int, ProbeFile]:
        return {file.pid: file for file in self._listings if file.alive}

    def _read_files(self, tick: Moment) -> set[ProbeFile]:
        """Read every file, and return those whose process has ended since the last tick."""
        ended_now = set()
        for file in self._files.scan(tick):
            if file in self._ended_s:
                if tick.tables and tick.mono_s - self._ended_s[file] >= KEEP_ENDED_S:
                    self._release(file)
                continue
            # A job that ended before the collector started is not reported.
            body = read_body(file) if file.alive or not self._first else None
            if body is None:
                self._release(file)
                continue
            if file in self._listings:
                self._listings[file].update(body)
            else:
                self._listings[file] = KernelListing(file, body)
            if not file.alive:
                self._ended_s[file] = tick.mono_s
                ended_now.add(file)
        self._first = False
        return ended_now

    def _release(self, file: ProbeFile) -> None:
        self._listings.pop(file, None)
        self._ended_s.pop(file, None)
        self._files.release(file)

    def _build_layout(self) -> KernelLayout:
        trace_indexes = {trace: index for index, trace in enumerate(self._traces)}
        names: dict[str, int] = {}
        shapes: dict[Shape, int] = {}
        entries = []
        for listing in self._listings.values():
            for listed in listing.listed.values():
                shape = Shape(names.setdefault(listed.shape.name, len(names)), *listed.shape[1:])
                trace = trace_indexes.get((listing, listed.device), 0)
                index = shapes.setdefault(shape, len(shapes))
                entries.append(Entry(trace, index, listed.earlier_calls, listed.earlier_us))
        traces = tuple(
            _trace(listing.file, listing.body.devices[ordinal]) for listing, ordinal in self._traces
        )
        return structs.replace(
            self._layout,
            traces=traces,
            names=tuple(names),
            shapes=tuple(shapes),
            entries=tuple(entries if traces else ()),
        )

    def _update_note(self, tick: Moment) -> None:
        alive = [listing for listing in self._listings.values() if listing.file.alive]
        states = [
            (listing, listing.body.state, listing.body.hooks, bool(listing.body.devices)) for listing in alive
        ]
        inputs = (tick.layout.gpus, tick.layout.processes, self._files.note, states)
        if inputs != self._note_inputs:
            self._note_inputs = inputs
            probed = {
                it.file.pid or -it.file.inner_pid: (program_name(it.file.command), it.body) for it in alive
            }
            note = self._files.note or kernel_note(tick.layout, probed)
            silent = tuple(pid for pid, (_, body) in probed.items() if body.is_reporting and not body.devices)
            self._layout = structs.replace(self._layout, note=note, silent_pids=silent)

    def _sample(self, max_sent: int | None) -> KernelSample:
        counts: list[int] = []
        running: list[int] = []
        index = 0
        for listing in self._listings.values() if self._traces else ():
            counts += listing.counts(index, max_sent)
            for device in listing.body.devices.values():
                if device.running_ns and _is_reporting(listing) and device.running_slot in listing.listed:
                    running += (
                        index + [*listing.listed].index(device.running_slot),
                        device.running_ns // 10**6,
                    )
            index += len(listing.listed)
        devices = [(listing, listing.body.devices[ordinal]) for listing, ordinal in self._traces]
        return KernelSample(
            "".join(_state(listing, device) for listing, device in devices),
            tuple(time_ns // 1000 for listing, device in devices for time_ns in _times_ns(listing, device)),
            tuple(device.quiet_ns // 10**8 * 100 for _, device in devices),
            tuple(running),
            tuple(counts),
            tuple(n for listing, ordinal in self._traces for n in listing.unlisted(ordinal))
            if max_sent is None and devices
            else None,
        )


def _trace(file: ProbeFile, device: DeviceCounts) -> Trace:
    return Trace(
        file.pid,
        file.start_ticks,
        device.nvml_uuid,
        device.sm_count or None,
        (device.major, device.minor) if device.major else None,
        program_name(file.command),
        file.evidence.rank if file.evidence else None,
        file.run,
        file.user,
        exact_calls=True,
    )


def _times_ns(listing: KernelListing, device: DeviceCounts) -> tuple[int, ...]:
    """Returns them in the order of TRACE_COUNTERS."""
    return listing.body.clock_ns, device.kernel_ns, device.sm_ns, device.nccl_ns, listing.body.sampled_ns


def _is_reporting(listing: KernelListing) -> bool:
    return listing.file.alive and listing.body.is_reporting


def _state(listing: KernelListing, device: DeviceCounts) -> str:
    if not listing.file.alive:
        return TRACE_ENDED
    if not _is_reporting(listing):
        return TRACE_TAKEN if listing.body.state == TAKEN else TRACE_PAUSED
    return TRACE_BLIND if device.blind else TRACE_SAMPLED if listing.body.hooks == COUNTING else TRACE_FULL
