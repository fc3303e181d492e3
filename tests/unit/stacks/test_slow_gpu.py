import pytest
from msgspec import structs

from nvtop_py.model.messages import Layout, Sample
from nvtop_py.session.session import Session
from tests.support.simulation import arrivals

LATE_RANK = 5  # it uses the GPU of the same number


def with_clock(heard, slowed_gpu, ratio):
    for arrival in heard:
        message = arrival.message
        if isinstance(message, Layout) and message.gpus:
            names = message.gpus.gauges
        elif isinstance(message, Sample):
            gauges = list(message.gpus.gauges)
            gauges[slowed_gpu * len(names) + names.index("sm_clock_mhz")] *= ratio
            message = structs.replace(message, gpus=structs.replace(message.gpus, gauges=tuple(gauges)))
        yield arrival._replace(message=message)


@pytest.mark.parametrize(
    ("slowed_gpu", "ratio", "cause"),
    [(LATE_RANK, 0.6, "slow-gpu"), (LATE_RANK, 0.95, None), (0, 0.6, None)],
    ids=["its own GPU is slow", "a small difference", "another rank's GPU is slow"],
)
def test_a_straggler_is_explained_by_the_clock_of_its_gpu(slowed_gpu, ratio, cause):
    session = Session()
    session.ingest(with_clock(arrivals("straggler", 15), slowed_gpu, ratio))
    (finding,) = [finding for finding in session.findings if finding.id == "rank-imbalance"]
    assert (finding.ranks, finding.cause) == ((LATE_RANK,), cause)
    assert ("MHz" in finding.summary) == bool(cause)
