"""Ranks' reports given straight to a rank history, with whatever times a test chooses."""

from nvtop_py.core.node import Batch, NodeStatus, SampleTime
from nvtop_py.core.table import MIN_TICKS
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.validation import EMPTY_LAYOUT, validate
from nvtop_py.ranks.history.cluster import RankHistory


class RankReports:
    def __init__(self):
        self._history = RankHistory(MIN_TICKS)
        self._nodes = {}

    def set_layout(self, name, layout):
        node = self._nodes.setdefault(name, NodeStatus(name, len(self._nodes), 0))
        node.layout = EMPTY_LAYOUT.updated(Layout(ranks=layout))
        self._history.set_layout(node, layout)

    def add(self, name, second, span_s, arrives_s, sample):
        node = self._nodes[name]
        validate(Sample(second, second, ranks=sample), node.layout)
        self._history.ingest(
            Batch([SampleTime(node.index, second, second, span_s, arrives_s, False)], [sample])
        )

    @property
    def view(self):
        return self._history.freeze(len(self._nodes))
