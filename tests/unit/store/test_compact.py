import pytest

from nvtop_py.model import UNKNOWN
from nvtop_py.model.compact import compact, int_array
from nvtop_py.model.encoding import encode
from tests.support.simulation import arrivals


@pytest.mark.parametrize("scenario", ["underfilled", "nccl"])
def test_a_compact_message_is_recorded_as_it_was_sent(scenario):
    for _, message, _ in arrivals(scenario, 6):
        sent = encode(message)
        assert encode(compact(message)) == sent


def test_a_number_beyond_64_bits_is_unknown_and_its_neighbours_are_kept():
    assert list(int_array([1, 2**63, 2**63 - 1, -(2**70)])) == [1, UNKNOWN, 2**63 - 1, UNKNOWN]
