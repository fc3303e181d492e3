import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model import UNKNOWN
from nvtop_py.model.compact import compact, int_array
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Layout
from tests.support.simulation import arrivals


@pytest.mark.parametrize("scenario", ["underfilled", "nccl"])
def test_a_compact_message_is_recorded_as_it_was_sent(scenario):
    for _, message, _ in arrivals(scenario, 6):
        sent = encode(message)
        assert encode(compact(message)) == sent


def test_nodes_share_what_their_layouts_have_in_common_and_keep_what_differs():
    layouts = [message for _, message, _ in arrivals(structs.replace(SCENARIOS["healthy"], nodes=2), 0)]
    sent = [encode(message) for message in layouts if isinstance(message, Layout)]
    first, second = (compact(decode(line)) for line in sent)
    assert first.kernels.names is second.kernels.names
    assert first.gpus.gpus[0].links is second.gpus.gpus[7].links
    assert [encode(first), encode(second)] == sent


def test_a_number_beyond_64_bits_is_unknown_and_its_neighbours_are_kept():
    assert list(int_array([1, 2**63, 2**63 - 1, -(2**70)])) == [1, UNKNOWN, 2**63 - 1, UNKNOWN]
