"""Which rank died first, where clocks and launchers blur the order."""

from signal import SIGKILL, SIGSEGV, SIGTERM

import pytest

from nvtop_py.model.ranks import RankInfo
from nvtop_py.ranks.deaths import first_death


@pytest.mark.parametrize(
    ("deaths", "first"),
    [
        pytest.param([("a", None, None)], 0, id="the only one"),
        pytest.param([("a", 5.001, SIGKILL), ("a", 5.0, SIGKILL)], 1, id="one node's clock is exact"),
        pytest.param([("a", 5.0, SIGKILL), ("a", None, None)], None, id="one was not seen"),
        pytest.param([("a", 6.0, SIGKILL), ("b", 5.0, SIGKILL)], 1, id="two nodes, well apart"),
        pytest.param([("a", 5.0, SIGKILL), ("b", 5.01, SIGKILL)], None, id="two nodes, too close"),
        pytest.param([("a", 5.0, SIGKILL), ("b", 5.01, SIGSEGV)], 1, id="no launcher sends SIGSEGV"),
        pytest.param([("a", 5.0, SIGTERM), ("a", 5.001, SIGTERM)], None, id="the launcher got SIGTERM"),
        pytest.param([("a", 6.0, SIGTERM), ("a", 5.0, SIGTERM)], 1, id="one rank got SIGTERM"),
    ],
)
def test_a_rank_is_named_only_if_the_order_is_known(deaths, first):
    death = first_death(
        (RankInfo(rank=rank, ended_wall_s=wall_s, signal=number), host)
        for rank, (host, wall_s, number) in enumerate(deaths)
    )
    assert (death.rank if death else None) == first
