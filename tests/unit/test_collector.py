import threading

from nvtop_py.collectors import collector
from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.source import Reading
from nvtop_py.model.gpus import GpuLayout, GpuSample
from nvtop_py.model.kernels import KernelLayout, KernelSample
from nvtop_py.model.messages import Event, Layout
from nvtop_py.model.ranks import RankLayout, RankSample


class Source:
    def __init__(self, layout, sample):
        self.reading, self.before_read, self.seen = Reading(layout, sample), lambda: None, []

    def read(self, tick):
        self.before_read()
        self.seen.append(tick.layout)
        return self.reading

    def close(self):
        pass


def three_sources():
    sources = {
        "gpus": Source(GpuLayout(driver="580"), GpuSample()),
        "ranks": Source(RankLayout(), RankSample()),
        "kernels": Source(KernelLayout(), KernelSample()),
    }
    return Collector(local_hello(1), sources), sources


def parts(messages):
    return [part for part in ("gpus", "ranks", "kernels") if getattr(messages[-1], part) is not None]


def test_a_source_sees_this_ticks_layouts_and_only_changes_are_sent_again():
    node, sources = three_sources()
    node.tick(1, 1)
    assert sources["kernels"].seen[0].gpus.driver == "580"
    assert len(node.tick(2, 2)) == 1
    sources["ranks"].reading = Reading(RankLayout(note="new"), RankSample())
    assert node.tick(3, 3)[0] == Layout(ranks=RankLayout(note="new"))


def test_a_source_that_blocks_costs_only_its_own_part_and_its_late_reading_is_kept(monkeypatch):
    monkeypatch.setattr(collector, "READ_TIMEOUT_S", 0.3)
    node, sources = three_sources()
    node.tick(1, 1)
    released = threading.Event()
    sources["ranks"].before_read = released.wait
    assert [parts(node.tick(second, second)) for second in (2, 3)] == [["gpus", "kernels"]] * 2
    released.set()
    ticks = 3
    while "ranks" not in parts(node.tick(ticks + 1, ticks + 1)):
        ticks += 1
    assert (len(sources["ranks"].seen), len(sources["kernels"].seen)) == (2, ticks + 1)
    assert parts(node.tick(ticks + 2, ticks + 2)) == ["gpus", "ranks", "kernels"]


def test_a_source_that_fails_is_told_of_once_and_the_others_go_on():
    node, sources = three_sources()
    sources["gpus"].before_read = lambda: 1 / 0
    ticks = [node.tick(second, second) for second in (1, 2)]
    faults = [message.text for tick in ticks for message in tick if isinstance(message, Event)]
    assert faults == ["reading gpus failed: ZeroDivisionError: division by zero"]
    assert list(map(parts, ticks)) == [["ranks", "kernels"]] * 2
