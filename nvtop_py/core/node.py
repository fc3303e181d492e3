"""A node's connection and clocks, and the times that its samples are given."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Floats, Ints
from nvtop_py.model.messages import Event, Hello, Layout
from nvtop_py.model.validation import EMPTY_LAYOUT

NodeState = Literal["connecting", "live", "stale", "unreachable", "ended"]
Part = TypeVar("Part")


class NodeStatus(Struct):
    name: str
    index: int  # along the first axis of the cluster's arrays
    last_seen_s: float  # the viewer's clock at its last sample
    hello: Hello | None = None
    layout: Layout = EMPTY_LAYOUT
    state: NodeState = "connecting"
    problem: str | None = None  # why it is not live
    mono_s: float | None = None  # its own clocks at its last sample
    wall_s: float | None = None
    watched_s: float = 0.0
    excused_s: float = 0.0  # the part of its present silence in which nobody listened
    samples: int = 0
    events: tuple[Event, ...] = ()
    served: Event | None = None  # the latest findings of the `serve` that it is behind
    sampled_since_hello: bool = True
    derived: dict[object, Any] = {}  # what has been computed from `layout`; a new layout gets a new one

    @property
    def simulated(self) -> tuple[str, ...]:
        return self.hello.simulated if self.hello else ()

    @property
    def interval_s(self) -> float:
        return self.hello.interval_s if self.hello else 1.0

    @property
    def cause(self) -> str:
        """Says why the node is not live. It is empty while the node is."""
        if self.state == "live":
            return ""
        if self.state == "ended":
            return self.problem or "its stream has ended"
        return self.problem or ("it has stopped sending" if self.samples else "it has not answered yet")


class SampleTime(NamedTuple):
    node: int
    mono_s: float  # the node's monotonic clock, which starts again with each boot
    watched_s: float  # since the node's first sample, by its own clock; it never goes back
    span_s: float  # since the node's sample before; 0 for the first, and the first of a new boot
    viewer_s: float  # the viewer's clock on arrival: the only time that nodes share
    rebooted: bool  # every counter has started again
    after_hello: bool = False  # a new collector's first sample, which sums up all of the past
    interval_s: float = 1.0  # the span that is usual for this node


class Batch(Generic[Part]):
    """The samples of several nodes, or one part of them. No node has more than one."""

    def __init__(self, times: Sequence[SampleTime], samples: Sequence[Part]) -> None:
        self.times, self.samples = times, samples
        nodes, _, watched_s, span_s, _, rebooted, _, interval_s = zip(*times, strict=True)
        self.nodes: Ints = np.array(nodes)
        self.watched_s: Floats = np.array(watched_s, np.float64)
        self.span_s: Floats = np.array(span_s, np.float64)
        self.rebooted: Flags = np.array(rebooted)
        self.interval_s: Floats = np.array(interval_s, np.float64)

    def of_part(self, part: str) -> "Batch[Any] | None":
        """Returns that part of the samples that have it, or None if none has."""
        parts = [getattr(sample, part) for sample in self.samples]
        if not all(parts):
            return Batch(list(compress(self.times, parts)), list(filter(None, parts))) if any(parts) else None
        batch: Batch[Any] = object.__new__(Batch)  # `copy` takes ten times as long
        vars(batch).update(vars(self), samples=parts)
        return batch

    def having(self, table: str) -> tuple[list[int], list[Any]]:
        """Returns which of the samples carry a table, and its values in each."""
        rows = [row for row, sample in enumerate(self.samples) if getattr(sample, table)]
        return rows, [getattr(self.samples[row], table) for row in rows]


class History(Protocol):
    """What the store needs of each kind of data. It is given only messages that have passed validation."""

    def set_layout(self, node: NodeStatus, layout: Any) -> None: ...

    def ingest(self, batch: Batch[Any]) -> None: ...

    def freeze(self, nodes: int) -> Any:
        """Returns a view that later messages do not change."""
