from unittest.mock import Mock

from msgspec import structs

from nvtop_py.widgets.base.palette import in_ascii
from nvtop_py.widgets.base.text import LEVELS
from nvtop_py.widgets.panes.nvlink.grid import GLYPHS
from nvtop_py.widgets.panes.nvlink.pane import NvlinkPane
from tests.support.link_stories import GB, Story
from tests.support.simulation import drawn


def figures(text, gpu):
    return next(line for line in text.splitlines() if line.startswith(f"{gpu:3} ")).split()[1:]


def test_eight_gpus_of_eighteen_links_fit_eighty_columns_in_both_directions():
    story = Story(("s" * 18,) * 8).watch(5, 24 * GB)
    text = drawn(NvlinkPane, story.session, 78, 9, zoomed=False)
    for gpu in range(8):
        assert figures(text, gpu)[:20] == ["█▄"] * 18 + ["432.0", "216.0"]


def test_with_room_cells_are_numbers_in_the_chosen_direction():
    session = Story(("ss",)).watch(5, lambda _, link: (link + 1) * 6 * GB).session
    assert figures(drawn(NvlinkPane, session, 78, 19), 0)[:2] == ["6.0/3.0", "12.0/6.0"]
    assert figures(drawn(NvlinkPane, session, 78, 19, keys="d"), 0)[:2] == ["6.0", "12.0"]
    assert figures(drawn(NvlinkPane, session, 78, 19, keys="dd"), 0)[:2] == ["3.0", "6.0"]
    assert figures(drawn(NvlinkPane, session, 78, 19, keys="dr"), 0)[:2] == ["9.0", "18.0"]


def test_states_differ_by_glyph_in_ascii_too():
    marks = [in_ascii(glyph) for glyph, _ in GLYPHS.values()]
    assert len(set(marks)) == 5
    assert not set(marks) & set(in_ascii(LEVELS))


def test_totals_count_from_the_mark():
    story, pane = Story(("s",)).watch(20, GB), NvlinkPane(Mock())
    assert figures(drawn(pane, story.session, 78, 19, keys="dc"), 0)[0] == "20.0"
    drawn(pane, story.session, 78, 19, keys="m")
    text = drawn(pane, story.watch(7, 2 * GB).session, 78, 19)
    assert figures(text, 0)[0] == "14.0"
    assert "GB sent in the 7.0 s since the mark" in text


def test_the_selected_link_shows_its_particulars():
    story = Story(("11", "00")).watch(2, 8 * GB)
    story.errors[1, 1] = [5, 0, 2, 0]
    text = drawn(NvlinkPane, story.watch(41).session, 78, 19, keys=["down", "right"])
    assert "GPU 1 link 1 · to GPU 0 · NVLink 3.0 · 25.0 GB/s each way · idle for 41 s" in text
    assert "8.0 GB/s peak" in text
    assert "replay 5 (+5), recovery 0, crc 2 (+2)" in text


def test_a_driver_that_gives_only_totals_shows_them_beside_unmeasured_links():
    story = Story(("ss",), link_counter="total", link_note="the driver gives only the total").watch(5, 2 * GB)
    text = drawn(NvlinkPane, story.session, 78, 5, zoomed=False)
    assert figures(text, 0)[:4] == ["–", "–", "4.0", "2.0"]
    assert "GPU 0: the driver gives only the total." in text


def test_a_gpu_without_links_is_not_called_idle():
    story = Story(("",), link_note="this GPU has no NVLink").start((0,)).watch(12)
    assert drawn(NvlinkPane, story.session, 78, 5) == "GPU 0: this GPU has no NVLink."


def test_the_topology_has_traffic_for_direct_links_and_says_that_a_switch_hides_it():
    direct = drawn(NvlinkPane, Story(("11", "00", "--")).watch(5, 3 * GB).session, 78, 19, keys="t")
    assert figures(direct, 0) == ["NV2", "6.0", "○", "6.0"]
    switched = drawn(NvlinkPane, Story().watch(5, 3 * GB).session, 200, 19, keys="t")
    assert figures(switched, 0) == ["NV4·sw"] * 3 + ["12.0"]
    assert "the switch hides the traffic per peer" in switched


def test_a_lost_gpu_does_not_keep_the_rates_that_it_had():
    story = Story(("ss", "ss")).watch(5, 24 * GB)
    story.gpus[1] = structs.replace(story.gpus[1], error="has fallen off the bus")
    text = drawn(NvlinkPane, story.watch(1, 24 * GB).session, 78, 5, zoomed=False)
    assert figures(text, 0)[2:4] == ["48.0", "24.0"]
    assert figures(text, 1)[:4] == ["–"] * 4
    assert "GPU 1 has fallen off the bus." in text


def test_raw_totals_are_unknown_until_the_first_reading_after_the_mark():
    story, pane = Story(("s",)).watch(20, GB), NvlinkPane(Mock())
    assert figures(drawn(pane, story.session, 78, 19, keys="drm"), 0)[:3] == ["–"] * 3
    assert figures(drawn(pane, story.watch(4, GB).session, 78, 19), 0)[0] == "6.0"


def test_the_totals_of_a_driver_that_counts_no_single_link_get_a_fitting_unit():
    story = Story(("ss",), link_counter="total").watch(100, 20 * GB)
    text = drawn(NvlinkPane, story.session, 78, 19, keys="c")
    assert "TB sent/received" in text
    assert figures(text, 0)[2:4] == ["4.0", "2.0"]


def test_the_topology_calls_raw_rates_raw_and_counts_unmeasured_links():
    assert "raw GB/s" in drawn(NvlinkPane, Story(link_counter="raw").watch(2).session, 78, 19, keys="t")
    story = Story(("11", "00", *["--"] * 6), link_counter="none").watch(2)
    assert figures(drawn(NvlinkPane, story.session, 78, 19, keys="t"), 0)[:2] == ["NV2", "–"]


def test_a_topology_that_does_not_fit_says_so_and_keeps_the_remark_that_matters():
    session = Story(("ss",) * 16).watch(2).session
    assert "10 of 16 GPUs" in drawn(NvlinkPane, session, 78, 11, keys="t")
    assert "the switch hides the traffic per peer" in drawn(NvlinkPane, session, 78, 19, keys="t")


def test_traffic_that_avoids_the_links_is_set_beside_what_they_could_carry():
    def shown(rate, pcie):
        story = Story().start().over_pcie((pcie, pcie)).watch(10, rate)
        return drawn(NvlinkPane, story.session, 78, 6, zoomed=False)

    assert "GPUs 0-1: 9.0 GB/s each way over PCIe, where NVLink could carry 100 GB/s" in shown(0, 9)
    assert "200 MB/s each way" in shown(0, 0.2)
    assert "over PCIe" not in shown(GB, 9)
