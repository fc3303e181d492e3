"""All GPUs of the node. One that is slow or stuck keeps its thread, and the others go on with another."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from queue import SimpleQueue
from threading import Lock
from typing import TYPE_CHECKING

from msgspec import structs

from nvtop_py.collectors.gpu.device import handle_address
from nvtop_py.collectors.gpu.health import without_peer_access
from nvtop_py.collectors.gpu.nvlink.links import LinkReading
from nvtop_py.collectors.gpu.presence import PresentGpu, hidden_note
from nvtop_py.collectors.gpu.reader import GpuReader, GpuReading, Xid, unidentified
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.source import Moment, Reading, Worker
from nvtop_py.core.wording import numbered
from nvtop_py.model import UNKNOWN
from nvtop_py.model.gpus import (
    COUNTERS,
    GAUGES,
    LINK_ASLEEP,
    LINK_ERRORS,
    LINK_UNREAD,
    LINK_UP,
    PROFILED,
    GpuInfo,
    GpuLayout,
    GpuSample,
)
from nvtop_py.model.messages import Event
from nvtop_py.model.wiring import classify_links

if TYPE_CHECKING:
    from nvtop_py.collectors.gpu.dcgm import Dcgm

TIMEOUT_S = 0.5
# Threads that run at once hand Python's lock to and fro at every driver call, which doubles their CPU time.
HEAD_START_S = 0.003
STUCK_AFTER_S = 3.0  # in one call
FIRST_TIMEOUT_S = STUCK_AFTER_S + 0.5
PEERS_TIMEOUT_S = 0.05


def is_chosen(choice: str | None, gpu: GpuInfo) -> bool:
    for word in choice.split(",") if choice else ():
        first, _, last = word.partition("-")
        if gpu.uuid.startswith(word) if first == "GPU" else int(first) <= gpu.index <= int(last or first):
            return True
    return not choice


def _unread(gpu: GpuInfo, mono_s: float) -> LinkReading:
    links = len(gpu.links)
    both_ways = [UNKNOWN] * (2 * links)
    errors = [UNKNOWN] * (len(LINK_ERRORS) * links)
    return LinkReading(mono_s, LINK_UNREAD * links, both_ways, [UNKNOWN] * 2, both_ways, errors)


class _Gpu:
    """A reader, and its latest reading."""

    def __init__(self, reader: GpuReader) -> None:
        self.reader = reader
        self.being_read = Lock()
        self._answers: SimpleQueue[GpuReading | Exception] = SimpleQueue()
        self.reading = GpuReading(reader.info)
        self.xids: list[Xid] = []

    @property
    def is_linked(self) -> bool:
        """It has a link up, and nothing else that is known keeps it from its peers."""
        info, links = self.reading.info, self.reading.links
        usable = not (info.mig or info.fabric_is_down or info.link_bandwidth_mode == "off")
        return usable and links is not None and bool({LINK_UP, LINK_ASLEEP} & set(links.states))

    @property
    def owes_answer(self) -> bool:
        return self.being_read.locked() or not self._answers.empty()

    def read(self, tables: bool) -> None:
        """It runs on a worker's thread."""
        self.reader.device.called_s = time.monotonic()  # or the last tick's call would seem stuck
        with self.being_read:
            try:
                self._answers.put(self.reader.read(tables))
            except Exception as error:
                self._answers.put(error)

    def collect(self) -> None:
        while not self._answers.empty():
            if isinstance(reading := self._answers.get(), Exception):
                raise reading
            self.reading = reading
            self.xids += reading.xids
        if self.being_read.locked() and time.monotonic() - self.reader.device.called_s >= STUCK_AFTER_S:
            error = f"does not answer: a driver call has taken over {STUCK_AFTER_S:g} s"
            self.reading = GpuReading(structs.replace(self.reader.info, error=error))


def _read_in_turn(task: tuple[deque[_Gpu], bool]) -> bool:
    """Waking a thread for each GPU would cost a quarter of the collector's time."""
    waiting, tables = task
    with suppress(IndexError):  # none is left
        while True:
            waiting.popleft().read(tables)
    return True


class NodeReader:
    def __init__(
        self,
        count: int,
        driver: str | None,
        cuda: str | None,
        present: Sequence[PresentGpu],
        options: Options,
    ) -> None:
        self._driver, self._cuda, self._present, self._options = driver, cuda, present, options
        self._gpus = [_Gpu(GpuReader(i, driver or "", options.gpm, self._chosen)) for i in range(count)]
        self._polled = self._gpus
        self._workers = [Worker(f"gpus{number}", _read_in_turn) for number in range(count)]
        self._timeout_s = FIRST_TIMEOUT_S
        self._dcgm: Dcgm | None = None
        self._layout = GpuLayout()
        self._layout_inputs: object = None
        self._shown: list[_Gpu | None] = []  # in the layout's order; None for one that NVML does not list
        self._link_states = ""
        # Asking about a pair needs both GPUs to answer, so it is done on a thread of its own.
        self._peer_worker = Worker("peers", without_peer_access)
        self._peers_asked: list[_Gpu] = []
        self._cut_off: set[str] = set()

    def _chosen(self, gpu: GpuInfo) -> bool:
        return is_chosen(self._options.gpus, gpu)

    def read(self, tick: Moment) -> Reading:
        deadline_s, self._timeout_s = time.monotonic() + self._timeout_s, TIMEOUT_S
        for gpu in self._polled:
            gpu.xids = []
        self._read_gpus(tick.tables, deadline_s)
        for gpu in self._polled:
            gpu.collect()
        if tick.tables:
            self._check_peer_access()
        infos = [self._with_peer_fault(self._with_dcgm(gpu)) for gpu in self._gpus]
        states = [gpu.reading.links and gpu.reading.links.states for gpu in self._gpus]
        before = self._layout
        if (infos, states) != self._layout_inputs:
            self._layout_inputs = (infos, states)
            self._set_layout(
                infos, [own or LINK_UNREAD * len(info.links) for own, info in zip(states, infos, strict=True)]
            )
        return Reading(self._layout, self._sample(tick, self._layout is not before), self._events(tick))

    def _read_gpus(self, tables: bool, deadline_s: float) -> None:
        """Another worker joins in whenever those before it have not got to a further GPU in a moment."""
        waiting, asked = deque(gpu for gpu in self._polled if not gpu.being_read.locked()), []
        for worker in self._workers:
            if waiting and (not worker.busy or worker.answer(0)):
                asked.append(worker)
                left = len(waiting) - 1  # once it has taken its first
                worker.ask((waiting, tables))
                while not worker.answer(HEAD_START_S) and len(waiting) < left:
                    left = len(waiting)
        for worker in asked:
            if worker.busy:
                worker.answer(deadline_s - time.monotonic())
        waiting.clear()

    def _check_peer_access(self) -> None:
        """Ask when the linked GPUs change, and for as long as one of them is cut off."""
        linked = [gpu for gpu in self._gpus if gpu.is_linked]
        if not self._peer_worker.busy and (linked != self._peers_asked or self._cut_off):
            self._peers_asked = linked
            self._peer_worker.ask([(gpu.reading.info, gpu.reader.device) for gpu in linked])
        if self._peer_worker.busy and (cut_off := self._peer_worker.answer(PEERS_TIMEOUT_S)) is not None:
            self._cut_off = cut_off

    def _with_peer_fault(self, info: GpuInfo) -> GpuInfo:
        cut_off = info.uuid in self._cut_off
        return structs.replace(info, faults=(*info.faults, "no peer access")) if cut_off else info

    def _events(self, tick: Moment) -> tuple[Event, ...]:
        """Returns each Xid once, under the GPU that the driver names in it."""
        xids = [(gpu, xid) for gpu in self._polled for xid in gpu.xids]
        if not xids:
            return ()
        by_handle = {
            handle_address(gpu.reader.device.handle): gpu for gpu in self._gpus if gpu.reader.device.handle
        }
        owned = dict.fromkeys((by_handle.get(xid.handle, gpu), xid.code) for gpu, xid in xids)
        return tuple(
            Event(
                "xid", tick.wall_s, f"Xid {code} on GPU {gpu.reading.info.index}", gpu.reading.info.uuid, code
            )
            for gpu, code in owned
            if gpu in self._shown
        )

    def _with_dcgm(self, gpu: _Gpu) -> GpuInfo:
        """Put DCGM's figures into the reading of a GPU without GPM, and return its description."""
        info = gpu.reading.info
        if not self._options.dcgm or info.sm_source or not gpu.reading.values:
            return info
        if self._dcgm is None:
            from nvtop_py.collectors.gpu.dcgm import Dcgm

            others = (other.reading.info for other in self._gpus)
            uuids = {other.uuid for other in others if self._chosen(other) and not other.sm_source}
            self._dcgm = Dcgm(uuids, self._options.interval_s)
        gauges = self._dcgm.gauges(info.uuid)
        gpu.reading.values.update((name, gauges.get(name)) for name in PROFILED)
        reason = (
            self._dcgm.problem if gauges.get(PROFILED[0]) is None else "DCGM does not measure it on this GPU"
        )
        missing = {name: why for name, why in info.missing.items() if name not in PROFILED}
        missing |= {name: reason for name in PROFILED if gauges.get(name) is None}
        return structs.replace(info, sm_source="dcgm", missing=missing)

    def _set_layout(self, infos: list[GpuInfo], states: list[str]) -> None:
        listed = {info.pci for info in infos}
        unlisted = [gpu for gpu in self._present if gpu.pci not in listed]
        # A GPU that we may open, or that has no driver, and that NVML does not list has failed to start.
        failed = [gpu for gpu in unlisted if gpu.access == "ours" or gpu.driver is None]
        shown: list[tuple[_Gpu | None, GpuInfo, str]] = []
        refused = sum(gpu.reader.hidden for gpu in self._gpus)
        kept_from_us = sum(gpu.access == "hidden" for gpu in unlisted)
        del failed[: max(refused - kept_from_us, 0)]  # refused by the driver alone, not failed
        for gpu, info, (own, note) in zip(self._gpus, infos, classify_links(infos, states), strict=True):
            if gpu.reader.hidden:
                continue
            if not info.pci and failed:  # NVML counts in the order of the bus
                info = _named(info, failed.pop(0))
            shown.append((gpu, structs.replace(info, link_note=note or info.link_note), own))
        for index, present in enumerate(failed, len(infos)):
            fault = "the driver does not list it" if present.driver else "has no driver"
            error = f"is on the PCI bus, but {fault}"
            shown.append((None, _named(structs.replace(unidentified(index), error=error), present), ""))
        chosen = [entry for entry in shown if self._chosen(entry[1])]
        hidden = max(refused, kept_from_us)
        note = None
        if not shown:
            note = hidden_note(hidden)
        elif not chosen:
            known = numbered("GPU", (info.index for _, info, _ in shown))
            note = f"--gpus {self._options.gpus} matches no GPU; this node has {known}."
        self._shown = [gpu for gpu, _, _ in chosen]
        self._polled = [gpu for gpu in self._gpus if gpu in self._shown or gpu.owes_answer]
        self._link_states = "".join(own for _, _, own in chosen)
        gpus = tuple(info for _, info, _ in chosen)
        layout = GpuLayout(gpus, GAUGES, COUNTERS, self._driver, self._cuda, note, hidden=hidden)
        self._layout = self._layout if layout == self._layout else layout

    def _sample(self, tick: Moment, new_layout: bool) -> GpuSample:
        """A GPU with no new reading repeats its last, with the same time."""
        infos = self._layout.gpus
        readings = [
            gpu.reading if gpu else GpuReading(info) for gpu, info in zip(self._shown, infos, strict=True)
        ]
        links = [reading.links or _unread(info, 0) for reading, info in zip(readings, infos, strict=True)]
        totals = any(info.link_counter == "total" for info in infos)
        sample = GpuSample(
            tuple([round(own.mono_s, 5) for own in links]),
            tuple(chain.from_iterable(map(reading.values.get, GAUGES) for reading in readings)),
            self._link_states,
            tuple(chain.from_iterable(own.bytes for own in links)),
            tuple(chain.from_iterable(own.total_bytes for own in links)) if totals else (),
        )
        if not (tick.tables or new_layout):
            return sample
        users = [
            (reading.users, (None,) * len(info.users)) for reading, info in zip(readings, infos, strict=True)
        ]
        sample = structs.replace(
            sample,
            user_memory_bytes=tuple(chain.from_iterable(own.memory_bytes or none for own, none in users)),
            user_busy_pct=tuple(chain.from_iterable(own.busy_pct or none for own, none in users)),
            mig_used_bytes=tuple(
                used
                for reading, info in zip(readings, infos, strict=True)
                for used in reading.mig_used_bytes or (None,) * len(info.mig_instances)
            ),
        )
        if not tick.tables:
            return sample
        counters = (reading.values.get(name) for reading in readings for name in COUNTERS)
        return structs.replace(
            sample,
            link_raw_bytes=tuple(chain.from_iterable(own.raw_bytes for own in links)),
            link_errors=tuple(chain.from_iterable(own.errors for own in links)),
            counters=tuple(UNKNOWN if count is None or count >= 2**62 else count for count in counters),
        )

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._peer_worker.close()
        if self._dcgm:
            self._dcgm.close()


def _named(info: GpuInfo, present: PresentGpu) -> GpuInfo:
    """Name a GPU that never answered from what the kernel knows of it."""
    return structs.replace(
        info, uuid=present.uuid or info.uuid, name=present.name or info.name, pci=present.pci
    )
