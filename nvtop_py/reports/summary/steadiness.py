"""Tells from a node's samples alone, without running the rules, whether it goes on as it did before."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from nvtop_py.core.arrays import Floats
from nvtop_py.core.grouping import grouped
from nvtop_py.core.node import NodeStatus
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.model.host import HostSample
from nvtop_py.model.kernels import KernelLayout
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.processes import USAGE
from nvtop_py.model.ranks import CALL
from nvtop_py.model.validation import validate
from nvtop_py.transport.thinning import has_tables


class Leeway(NamedTuple):
    """A figure may stray from its usual value by the larger of these at most, however much it wavers."""

    share: float
    amount: float


_GAUGE = Leeway(0.1, 4)
_TIME_PCT = Leeway(0.25, 4)
_MEMORY = Leeway(0.01, 0)
_COUNT = Leeway(0.1, 0)
_LINK_TRAFFIC = Leeway(0.5, 0)
_OTHER_TRAFFIC = Leeway(0.5, 1e7)
_ABSURD = 1e100  # sums of larger numbers could overflow
_STATE = None  # it must stay between its earlier extremes
# A mean of these would be a value that the GPU never had.
_STATE_GAUGES = ("throttle_bits", "pcie_generation", "pcie_width")
# Within its leeway, a figure may stray twice as far as it has before, and in any case by a part of it.
_TIMES_AS_FAR, _LEAST_OF_LEEWAY = 2, 0.1


class Signs(NamedTuple):
    """What a node showed over a stretch of samples. Each array has a row for every few seconds."""

    form: object  # the states of its links and processes, and how many there are of each figure
    figures: list[tuple[Leeway | None, Floats]]


def signs_of(node: NodeStatus, samples: Sequence[Sample]) -> Signs | None:
    """Returns None if any of the samples must be played: a bad one, a late one, or one that stands out."""
    try:
        for sample in samples:
            validate(sample, node.layout)
        states, spans_s = set(map(_states, samples)), np.diff([sample.mono_s for sample in samples])
        regular = (spans_s > 0).all() and (spans_s <= 2 * node.interval_s).all()
        # Waiting across nodes is not cumulative.
        spans_nodes = any(sample.ranks and (sample.ranks.covered or sample.ranks.paces) for sample in samples)
        tables = [index for index, sample in enumerate(samples) if has_tables(sample)]
        if len(states) > 1 or not regular or spans_nodes or len(tables) < 2:
            return None
        figures = [*_of_gauges(node.layout, samples, tables), *_of_tables(node.layout, samples, tables)]
    except (ValueError, OverflowError):  # a bad message, arrays of different lengths, or an absurd number
        return None
    return Signs((states, [values.shape[1:] for _, values in figures]), figures)


def _states(sample: Sample) -> tuple[object, ...]:
    gpus, ranks, kernels = sample.gpus, sample.ranks, sample.kernels
    return gpus and gpus.link_states, ranks and ranks.states, kernels and kernels.states


def _floats(rows: Iterable[Sequence[float | None] | None]) -> Floats:
    return np.array([row or () for row in rows], np.float64).clip(-_ABSURD, _ABSURD)


def _gauges(layout: GpuLayout, samples: Sequence[Sample]) -> Floats:
    """Gives [sample, GPU, gauge]."""
    values = _floats(sample.gpus.gauges if sample.gpus else () for sample in samples)
    return values.reshape(len(samples), len(layout.gpus), len(layout.gauges))


def merged(layout: Layout, samples: Sequence[Sample]) -> Sample:
    """Returns the last sample, with the mean of its gauges over the time since the first."""
    if not (layout.gpus and (last := samples[-1].gpus)):
        return samples[-1]
    gauges = _gauges(layout.gpus, samples[1:])
    means = np.average(gauges, 0, np.diff([sample.mono_s for sample in samples]))
    values = np.where([name in _STATE_GAUGES for name in layout.gpus.gauges], gauges[-1], means)
    return structs.replace(samples[-1], gpus=structs.replace(last, gauges=tuple(values.ravel().tolist())))


def _of_gauges(
    layout: Layout, samples: Sequence[Sample], tables: list[int]
) -> Iterator[tuple[Leeway | None, Floats]]:
    names, gauges = (layout.gpus or GpuLayout()).gauges, _gauges(layout.gpus or GpuLayout(), samples)
    starts = [0, *(index + 1 for index in tables[1:-1])]
    means = np.add.reduceat(gauges, starts) / np.diff([*starts, len(gauges)])[:, None, None]
    for leeway, columns in grouped((_leeway_of(name), column) for column, name in enumerate(names)).items():
        yield leeway, means[..., columns]
    yield _STATE, gauges[..., [name in _STATE_GAUGES for name in names]]
    read_s = _floats(sample.gpus.mono_s if sample.gpus else () for sample in samples)
    yield _STATE, np.sign(np.diff(read_s, axis=0))  # whether each GPU has answered


def _leeway_of(gauge: str) -> Leeway:
    return (
        _OTHER_TRAFFIC if gauge.endswith("_bytes_per_s") else _MEMORY if gauge.endswith("_bytes") else _GAUGE
    )


def _of_tables(
    layout: Layout, samples: Sequence[Sample], tables: list[int]
) -> Iterator[tuple[Leeway | None, Floats]]:
    """Counters are cumulative, so the samples with tables tell all that the rules see of them."""
    samples = [samples[index] for index in tables]
    spans_s = np.diff([sample.mono_s for sample in samples])[:, None]

    def values(part: str, field: str) -> Floats:
        return _floats(getattr(getattr(sample, part), field, None) for sample in samples)

    def per_s(counts: Floats) -> Floats:
        rates: Floats = np.diff(counts, axis=0) / spans_s
        return rates

    threads = [sample.stacks.scheduling if sample.stacks else () for sample in samples]
    threads_us = _floats([us for row in rows for us in (row.on_core_us, row.queued_us)] for rows in threads)
    times_us = values("ranks", "times"), values("kernels", "counters"), 1000 * values("processes", "cpu_ms")
    yield _TIME_PCT, per_s(np.hstack([*times_us, threads_us])) / 1e4
    calls = values("ranks", "calls")[:, CALL.index("calls_made") :: len(CALL)]
    launches = _launches(layout.kernels or KernelLayout(), samples)
    yield (
        _COUNT,
        per_s(np.hstack([calls, launches, values("gpus", "counters"), values("gpus", "link_errors")])),
    )
    yield _LINK_TRAFFIC, per_s(np.hstack([values("gpus", "link_bytes"), values("gpus", "link_total_bytes")]))
    yield _OTHER_TRAFFIC, per_s(values("host", "network_bytes"))
    usage, hosts = values("processes", "usage"), [sample.host or HostSample() for sample in samples]
    yield _STATE, usage[:, USAGE.index("threads") :: len(USAGE)]
    yield _STATE, _floats([host.oom_kills] for host in hosts)
    yield _MEMORY, usage[:, USAGE.index("resident_bytes") :: len(USAGE)]
    yield _MEMORY, _floats([cgroup.used_bytes for cgroup in host.cgroups] for host in hosts)


def _launches(layout: KernelLayout, samples: Sequence[Sample]) -> Floats:
    """Gives each trace's count of launches. A single rare kernel would never look steady."""
    trace_of = np.array([entry.trace for entry in layout.entries], np.int64)
    traces = len(layout.traces)
    counts = (sample.kernels.counts if sample.kernels else () for sample in samples)
    return np.array([np.bincount(trace_of[[*own[::4]]], _floats([own[1::4]])[0], traces) for own in counts])


class Habit:
    """The range in which each figure has lain, over some stretches of one form."""

    def __init__(self, earlier: Sequence[Signs]) -> None:
        self._form = earlier[0].form
        self._ranges = [
            _range(alike[0][0], np.concatenate([values for _, values in alike]))
            for alike in zip(*(signs.figures for signs in earlier), strict=True)
        ]

    def covers(self, signs: Signs | None) -> bool:
        """A figure that was unknown must still be so, and no other may be."""
        if signs is None or signs.form != self._form:
            return False
        return all(
            np.where(np.isnan(low), np.isnan(values), (values >= low) & (values <= high)).all()
            for (low, high), (_, values) in zip(self._ranges, signs.figures, strict=True)
        )


def _range(leeway: Leeway | None, values: Floats) -> tuple[Floats, Floats]:
    if leeway is None:
        return values.min(0), values.max(0)
    usual = np.sort(values, 0)[len(values) // 2]
    most = np.maximum(leeway.share * abs(usual), leeway.amount)
    margin = np.clip(_TIMES_AS_FAR * abs(values - usual).max(0), _LEAST_OF_LEEWAY * most, most)
    return usual - margin, usual + margin
