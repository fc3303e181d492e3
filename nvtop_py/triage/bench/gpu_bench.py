"""Copies a known number of bytes, and reads the monitor's counters before and after."""

import ctypes
import shutil
import time
from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np

from nvtop_py.core.errors import UserError
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import known, numbered
from nvtop_py.links.rows import link_paths
from nvtop_py.model.gpus import GpuInfo
from nvtop_py.triage.bench.cuda_driver import CHECKED_BYTES, Cuda, GpuBuffer
from nvtop_py.triage.bench.gpu_results import Copy, GpuResults, LinkComparison, LinkCount
from nvtop_py.triage.doctor.gpu_watch import GpuWatch
from nvtop_py.triage.doctor.programs import output_of
from nvtop_py.triage.explain.link_readings import PastedCounters, link_readings, link_traffic
from nvtop_py.triage.explain.pasted import Paste, clean_lines

BUSY_PCT = 5
# NVML averages its utilization over up to a second, so a program that has just ended still shows.
BUSY_READINGS = 10
_SENT, _UNTOUCHED = 0xA5, 0x00

Progress = Callable[[str, int, int], None]


def bench_gpus(
    watch: GpuWatch, size_bytes: int, seconds: float, force: bool, progress: Progress
) -> GpuResults:
    if not watch.layout.gpus:
        reason = (watch.layout.note or "the driver gave no answer").partition(". ")[0].removesuffix(".")
        raise UserError(f"no GPU to measure: {reason}; 'nvtop-py doctor' says more")
    cuda = Cuda()
    devices = cuda.devices()
    left_out = {gpu.index: why for gpu in watch.layout.gpus if (why := _unusable(gpu, devices))}
    notes = [f"GPU {index} is left out: it {why}." for index, why in left_out.items()]
    gpus = [gpu for gpu in watch.layout.gpus if gpu.index not in left_out]
    if not gpus:
        raise UserError(f"no GPU to measure: {notes[0]}")
    if taken := _in_use(watch, gpus):
        free = ",".join(str(gpu.index) for gpu in gpus if gpu.index not in taken)
        if not force:
            raise UserError(
                f"GPU {min(taken)} is in use ({taken[min(taken)]}), and copies would disturb that work; "
                f"{f'keep to the free GPUs with --gpus {free}' if free else 'wait for it'}, or add --force"
            )
        notes.append(f"Others were using {numbered('GPU', taken)}: their traffic is in these counts too.")
    return _Experiment(watch, cuda, {gpu.index: devices[gpu.uuid] for gpu in gpus}, size_bytes, seconds).run(
        progress, notes
    )


def _unusable(gpu: GpuInfo, devices: dict[str, int]) -> str | None:
    if gpu.error:
        return gpu.error
    if gpu.mig:
        return "is in MIG mode, which has no peer access"
    return None if gpu.uuid in devices else "is not visible to CUDA (see CUDA_VISIBLE_DEVICES)"


def _in_use(watch: GpuWatch, gpus: list[GpuInfo]) -> dict[int, str]:
    """A display server does not count. A container may hide other processes, but not their load."""
    held = {
        gpu.index: numbered("pid", pids)
        for gpu in gpus
        if (pids := [user.pid for user in gpu.users if not user.graphics])
    }
    busy = {gpu.index: "" for gpu in gpus if gpu.index not in held}
    for _ in range(BUSY_READINGS):
        loads = zip(watch.layout.gpus, watch.node.gpus.latest("busy_pct"), strict=True)
        busy = {gpu.index: f"{pct:.0f}% busy" for gpu, pct in loads if gpu.index in busy and pct >= BUSY_PCT}
        if not busy:
            break
        watch.read()
    return held | busy


class _Experiment:
    def __init__(
        self, watch: GpuWatch, cuda: Cuda, devices: dict[int, int], size_bytes: int, seconds: float
    ) -> None:
        self._watch, self._size_bytes, self._seconds = watch, size_bytes, seconds
        self._gpus = {gpu.index: gpu for gpu in watch.layout.gpus}
        self._buffers = {index: GpuBuffer(cuda, device, size_bytes) for index, device in devices.items()}
        self._host = cuda.pinned(size_bytes)
        indices = list(self._gpus)
        self._routes = {
            (indices[a], indices[b]): route.links for (a, b), route in link_paths(watch.node.links).items()
        }

    def run(self, progress: Progress, notes: list[str]) -> GpuResults:
        steps = [partial(self._with_host, index) for index in self._buffers]
        steps += [partial(self._between, *pair) for pair in combinations(self._buffers, 2)]
        raw = any(self._gpus[index].link_counter == "raw" for index in self._buffers)
        command = ["nvidia-smi", "nvlink", "-gt", "r" if raw else "d"]
        compared = any(self._gpus[index].links for index in self._buffers)
        theirs = _smi_readings(command) if compared else []
        self._watch.read()
        ours = self._link_bytes()
        copies: list[Copy] = []
        for done, step in enumerate(steps):
            progress("Copies", done, len(steps))
            copies += step()
        progress("Copies", len(steps), len(steps))
        comparison: tuple[LinkComparison, ...] = ()
        try:
            if compared:
                comparison = _comparison(self._links_since(ours), theirs + _smi_readings(command))
        except UserError as error:
            notes.append(f"No comparison with '{' '.join(command)}': {error}.")
        gpus = tuple(self._gpus[index] for index in self._buffers)
        return GpuResults(
            {gpu.index: gpu.name for gpu in gpus},
            self._watch.layout.driver,
            self._size_bytes,
            tuple(copies),
            " ".join(command),
            comparison,
            (*notes, *_counter_notes(gpus)),
        )

    def _with_host(self, index: int) -> list[Copy]:
        buffer, last = self._buffers[index], self._host + self._size_bytes - CHECKED_BYTES
        ctypes.memset(self._host, _SENT, self._size_bytes)
        buffer.fill(_UNTOUCHED)
        up = self._measure(None, index, partial(buffer.copy_from_host, self._host), buffer.ends)
        ctypes.memset(self._host, _UNTOUCHED, self._size_bytes)
        buffer.fill(_SENT)

        def host_ends() -> bytes:
            return ctypes.string_at(self._host, CHECKED_BYTES) + ctypes.string_at(last, CHECKED_BYTES)

        return [up, self._measure(index, None, partial(buffer.copy_to_host, self._host), host_ends)]

    def _between(self, first: int, second: int) -> list[Copy]:
        ways = [(a, b, self._buffers[a], self._buffers[b]) for a, b in ((first, second), (second, first))]
        direct = all(source.can_access(target) for _, _, source, target in ways)
        for _, _, source, target in ways if direct else ():
            source.enable_peer_access(target)
        copies = []
        for a, b, source, target in ways:
            source.fill(_SENT)
            target.fill(_UNTOUCHED)
            copies.append(self._measure(a, b, partial(source.copy_to, target), target.ends, direct))
        for _, _, source, target in ways if direct else ():
            source.disable_peer_access(target)
        return copies

    def _measure(
        self,
        source: int | None,
        target: int | None,
        copy: Callable[[], None],
        arrived: Callable[[], bytes],
        peer_access: bool | None = None,
    ) -> Copy:
        links, before = self._link_bytes(), self._gpu_bytes()
        copy()  # counted, but not timed: the first sets the path up
        timed, start_s = 0, time.perf_counter()
        while (spent_s := time.perf_counter() - start_s) < self._seconds or not timed:
            copy()
            timed += 1
        self._watch.read()
        counted = {key: _whole(now - before.get(key, np.nan)) for key, now in self._gpu_bytes().items()}
        return Copy(
            source=source,
            target=target,
            copied_bytes=(timed + 1) * self._size_bytes,
            bytes_per_s=round(timed * self._size_bytes / spent_s),
            intact=set(arrived()) == {_SENT},
            peer_access=peer_access,
            wired_links=0 if source is None or target is None else self._routes.get((source, target), 0),
            raw=any(self._gpus[gpu].link_counter == "raw" for gpu in (source, target) if gpu is not None),
            nvlink_tx_bytes=counted.get((source, "nvlink_tx")),
            nvlink_rx_bytes=counted.get((target, "nvlink_rx")),
            pcie_tx_bytes=counted.get((source, "pcie_tx")),
            pcie_rx_bytes=counted.get((target, "pcie_rx")),
            links=tuple(link for link in self._links_since(links) if link.gpu in (source, target)),
        )

    def _gpu_bytes(self) -> dict[tuple[int | None, str], float]:
        """Returns the bytes so far, by GPU and way. Before Hopper, PCIe is only sampled."""
        node, counts = self._watch.node, dict[tuple[int | None, str], float]()
        for way, over_links in zip(("tx", "rx"), node.links.gpu_totals().T, strict=True):
            over_pcie = node.gpus.run_sums(f"pcie_{way}_bytes_per_s")[0]
            for gpu, nvlink, pcie in zip(self._watch.layout.gpus, over_links, over_pcie, strict=True):
                counts[gpu.index, f"nvlink_{way}"] = nvlink
                counts[gpu.index, f"pcie_{way}"] = np.nan if gpu.pcie_sampled else pcie
        return counts

    def _link_bytes(self) -> dict[tuple[int, int], list[float]]:
        keys = [(gpu.index, link.id) for gpu in self._watch.layout.gpus for link in gpu.links]
        return dict(zip(keys, self._watch.node.links.totals().tolist(), strict=True))

    def _links_since(self, before: dict[tuple[int, int], list[float]]) -> list[LinkCount]:
        return [
            LinkCount(*key, _whole(now[0] - before[key][0]), _whole(now[1] - before[key][1]))
            for key, now in self._link_bytes().items()
            if key in before and key[0] in self._buffers
        ]


def _whole(count: float) -> int | None:
    return None if known(count) is None else round(count)


def _smi_readings(command: list[str]) -> list[PastedCounters]:
    printed = output_of(command).text if shutil.which(command[0]) else ""
    return link_readings(Paste(command[0], clean_lines(printed)))


def _comparison(ours: list[LinkCount], readings: list[PastedCounters]) -> tuple[LinkComparison, ...]:
    if not readings:
        raise UserError("it printed no counters" if shutil.which("nvidia-smi") else "it is not on the PATH")
    links = (each for each in link_traffic(readings) if not isinstance(each, str))
    theirs = {(link.gpu, link.link): (link.tx_bytes, link.rx_bytes) for link in links}
    rows = (
        LinkComparison(
            own.gpu, own.link, own.tx_bytes, own.rx_bytes, *theirs.get((own.gpu, own.link), (None, None))
        )
        for own in ours
    )
    return tuple(
        row for row in rows if {row.tx_bytes, row.rx_bytes, row.smi_tx_bytes, row.smi_rx_bytes} != {None}
    )


def _counter_notes(gpus: tuple[GpuInfo, ...]) -> list[str]:
    reasons = grouped((gpu.link_note, gpu.index) for gpu in gpus if gpu.link_note)
    notes = [f"{numbered('GPU', indices)}: {note}" for note, indices in reasons.items()]
    if any(gpu.pcie_sampled for gpu in gpus):
        notes.append("Without GPM the driver gives only a 20 ms glimpse of PCIe, so its bytes are unknown.")
    if len(gpus) == 1:
        notes.append("One GPU has no pair to copy between, so this says nothing about NVLink's counters.")
    return notes
