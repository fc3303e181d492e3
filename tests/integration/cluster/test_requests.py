"""Requests to real collectors. Those through ssh, srun and `serve` are in the tests of those."""

import json
import subprocess

from nvtop_py.model.requests import SampleNow, TakeStacks
from tests.support.commands import NVTOP_PY
from tests.support.stream_watch import StreamWatch, samples_after_a_request

SLOW = "--interval=3600"


def test_only_the_node_that_was_asked_samples_out_of_turn():
    with StreamWatch(SLOW, "-H", "a,b", "--via", "env NODE={host}") as watching:
        assert samples_after_a_request(watching, "b") == {"a": 2, "b": 3}


def test_a_request_is_not_sent_to_a_collector_that_does_not_list_it():
    with StreamWatch(SLOW) as watching:
        (node,) = watching.stream.expected
        assert not watching.stream.request(node, SampleNow())  # it has not said hello yet
        watching.until_samples()
        assert not watching.stream.request(node, TakeStacks(1, (1,)))  # a simulated node has no stacks
        assert not watching.stream.request("elsewhere", SampleNow())


def test_a_collector_drops_what_is_no_request_and_answers_the_next_with_its_tables():
    command = [*NVTOP_PY, "collect", "--until-eof", "--simulate=healthy", SLOW]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as collector:
        samples = (message for message in map(json.loads, collector.stdout) if message["type"] == "sample")
        next(samples), next(samples)
        collector.stdin.write(b'\xff\n{"type":"newer"}\n{"type":"stacks","id":"x"}\n' + b"x" * 2**25)
        collector.stdin.write(b'\n{"type":"sample-now"}\n')
        collector.stdin.flush()
        assert "link_errors" in next(samples)["gpus"]
        collector.stdin.close()
        assert len(list(samples)) == 1
    assert collector.returncode == 0
