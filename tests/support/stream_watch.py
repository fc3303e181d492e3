"""A live stream and the session that it feeds, driven until something has happened."""

import argparse
from collections import Counter

from nvtop_py.cli.options import add_node_arguments, collector_options, node_choice
from nvtop_py.model.messages import Sample
from nvtop_py.model.requests import SampleNow
from nvtop_py.session.session import Session
from nvtop_py.transport.nodes import open_stream
from tests.support.processes import eventually


def parsed(*flags, **settings):
    parser = argparse.ArgumentParser()
    add_node_arguments(parser)
    args = parser.parse_args(flags, argparse.Namespace(**settings))
    return node_choice(args), collector_options(args)


class StreamWatch:
    """Takes the flags that choose nodes, or a stream. Use it in a `with`."""

    def __init__(self, *flags, stream=None, simulate="healthy"):
        self.stream = stream or open_stream(*parsed("--interval=0.2", *flags, simulate=simulate))
        self.session = Session(self.stream.expected, self.stream.now_s())
        self.arrivals = []

    @property
    def nodes(self):
        return self.session.snapshot.nodes

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stream.close()

    def take(self, arrivals):
        self.arrivals += arrivals
        self.session.ingest(arrivals, self.stream.now_s())

    def until(self, condition, timeout_s=60):
        def after_a_poll():
            self.take(self.stream.poll(0.05))
            return condition()

        if not condition():
            eventually(after_a_poll, timeout_s, pause_s=0, explain=self.describe)

    def describe(self):
        return {name: (node.state, node.cause) for name, node in self.nodes.items()}

    def until_samples(self, *names, more=2):
        """Until the named nodes, or all, have sent some more samples."""
        wanted = {name: self.nodes[name].samples + more for name in names or self.nodes}
        self.until(lambda: all(self.nodes[name].samples >= count for name, count in wanted.items()))

    def problem_of(self, name):
        self.until(lambda: self.nodes[name].problem)
        return self.nodes[name].problem

    def events(self, name, kind):
        return [a for a in self.arrivals if a.node == name and getattr(a.message, "kind", None) == kind]


def samples_after_a_request(watching, node):
    """How many samples each node has sent once `node` has answered. The interval must be long."""

    def counts():
        return Counter(a.node for a in watching.arrivals if isinstance(a.message, Sample))

    watching.until(lambda: all(counts()[name] == 2 for name in watching.stream.expected))
    assert watching.stream.request(node, SampleNow())
    watching.until(lambda: counts()[node] == 3)
    watching.take(watching.stream.poll(0.5))
    return counts()
