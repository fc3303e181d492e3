"""A node is fit only if its GPUs could be read."""

import pytest

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.source import Reading
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.session.health import node_health
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival


class Source:
    def __init__(self, layout):
        self.layout, self.broken = layout, False

    def read(self, tick):
        if self.broken:
            raise OSError("no answer")
        return Reading(self.layout, None)

    def close(self):
        pass


@pytest.mark.parametrize(("part", "verdict"), [("gpus", "unknown"), ("host", "ok")])
def test_only_a_failure_to_read_the_gpus_casts_doubt(part, verdict):
    sources = {"gpus": Source(GpuLayout(note="This node has no GPU.")), "host": Source(None)}
    collector, session = Collector(local_hello(1), sources), Session()
    for second in (1, 2):
        session.ingest(Arrival("node", message, second) for message in collector.tick(second, second))
        sources[part].broken = True
    collector.close()
    assert [health.verdict for health in node_health(session.snapshot, session.findings)] == [verdict]
