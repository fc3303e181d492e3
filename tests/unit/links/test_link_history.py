import numpy as np
import pytest
from msgspec import structs

from nvtop_py.links.rows import LinkPath, link_paths, link_rows
from nvtop_py.nodes.ranking import node_rows
from tests.support.link_stories import GB, Story


def test_the_six_states():
    story = Story(("ssss-s",))
    story.states |= {(0, 2): "s", (0, 3): "d"}
    story.counters[0, 5] = [-(10**15), -(10**15)]
    story.watch(5, lambda _, link: {0: 1_000_000, 1: 999_000}.get(link, 0))
    states = [link.state for link in link_rows(story.node)[0]]
    assert states == ["active", "idle", "asleep", "down", "unused", "unmeasured"]


def test_the_first_sample_gives_no_rate_rather_than_zero():
    link = link_rows(Story().watch(0).node)[0][0]
    assert (link.state, link.tx_bytes_per_s) == ("unmeasured", None)


def test_a_reset_counter_costs_one_interval_and_no_spike():
    story = Story(("s",)).watch(3, GB)
    story.counters[0, 0] = [0, 0]
    links = story.watch(3, GB).node.links
    np.testing.assert_array_equal(links.rates.last(6)[:, 0, 0], [GB, GB, GB, np.nan, GB, GB])
    assert links.totals()[0, 0] == 5 * GB


def test_counters_of_a_new_boot_are_not_compared_with_the_old():
    story = Story(("s",)).watch(3, GB)
    story.boot("second")
    story.counters[0, 0] = [900 * GB, 900 * GB]
    assert story.watch(2, GB).node.links.totals()[0, 0] == 4 * GB


def test_small_steps_of_a_huge_counter_are_exact():
    story = Story(("s",))
    story.counters[0, 0] = [2**62, 2**62]
    assert story.watch(4, 3).node.links.totals().tolist() == [[12, 4]]


def test_history_follows_a_gpu_by_its_uuid_when_another_leaves():
    story = Story(("s", "s")).watch(3, lambda gpu, _: (gpu + 1) * GB)
    del story.gpus[0]
    story.counters, story.states, story.errors = (
        {(1, 0): table[1, 0]} for table in (story.counters, story.states, story.errors)
    )
    story.gpus.insert(0, Story(("",)).gpus[0])
    assert story.watch(2, 2 * GB).node.links.totals().tolist() == [[10 * GB, 5 * GB]]


def test_direct_links_give_traffic_per_peer_and_a_switch_does_not():
    direct = Story(("112", "00-", "0--")).watch(5, lambda _, link: (link + 1) * GB)
    assert link_paths(direct.node.links) == {
        (0, 1): LinkPath(2, False, 3 * GB),
        (0, 2): LinkPath(1, False, 3 * GB),
        (1, 0): LinkPath(2, False, 3 * GB),
        (2, 0): LinkPath(1, False, GB),
    }
    assert link_paths(Story(("sss", "ss-")).watch(5, GB).node.links)[0, 1] == LinkPath(2, True, None)


def test_a_nodes_traffic_leaves_out_a_gpu_as_soon_as_it_is_lost():
    story = Story().watch(5, GB)
    story.gpus[3] = structs.replace(story.gpus[3], error="fallen off the bus")
    (row,) = node_rows(story.watch(0).session.snapshot, [])
    assert row.figures["link_bytes_per_s"] == pytest.approx(3 * 4 * GB)


def test_a_gpus_first_traffic_is_kept_until_other_processes_take_it():
    story = Story().start().watch(3).watch(1, GB).watch(5).watch(1, GB)
    assert (story.node.links.gpu_first_moved_s[0], story.node.links.gpu_moved_s[0]) == (4, 10)
    assert story.start(job="next").watch(1).watch(1, GB).node.links.gpu_first_moved_s[0] == 12
