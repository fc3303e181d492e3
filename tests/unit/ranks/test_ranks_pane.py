"""The Ranks pane."""

import itertools
import re
from unittest.mock import Mock

import pytest

from nvtop_py.collectors.simulated.scenarios import Scenario
from nvtop_py.session.session import Session
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.job_stories import JobStory
from tests.support.simulation import drawn, simulate


@pytest.fixture(scope="module")
def straggling():
    return simulate("straggler", 12)


@pytest.fixture(scope="module")
def large():
    return simulate(Scenario("", gpus=0, ranks=256, nodes=16, slow_rank=1717), 6)


def test_the_smallest_overview_has_column_titles_the_straggler_the_balance_and_the_count(straggling):
    title, summary, titles, first, _, caption = drawn(RanksPane, straggling, 38, 4, zoomed=False).splitlines()
    assert re.fullmatch(r"MPI \d\d%", title)
    assert re.fullmatch(r"waiting \d\d% · load balance 0\.\d\d", summary)
    assert (titles.split(), caption) == (["rank", "time", "MPI", "now"], "1-2 of 8")
    assert first.split()[0] == "5◀"


def test_bars_divide_as_the_time_does_and_come_worst_first():
    story = JobStory(3).waits([0], 0.5, 0.25).waits([1], 0, 0).waits([2], 0.75, 0.75).watch(6)
    rows = [line.split()[:2] for line in drawn(RanksPane, story.session, 100, 4, False).splitlines()[2:5]]
    assert [rank for rank, _ in rows] == ["1◀", "0", "2"]
    shares = [bar.count(glyph) / len(bar) for _, bar in rows for glyph in "█░▒"]
    assert shares == pytest.approx([1, 0, 0, 0.5, 0.25, 0.25, 0.25, 0.75, 0], abs=0.03)


def test_a_rank_shows_its_host_gpu_cores_threads_memory_and_io(straggling):
    row = next(line for line in drawn(RanksPane, straggling, 158, 19).splitlines() if "5◀" in line)
    assert re.search(r"sim-01 +5 +41005 +20-23 +\d+% +12 +6\.3 GiB +40\.0 MB/s +0 B/s$", row)


def test_what_a_narrow_table_leaves_out_is_given_for_the_selected_rank(straggling):
    text = " ".join(drawn(RanksPane, straggling, 78, 19).split())
    assert re.search(r"rank 5: .*pid 41005 .*memory 6\.3 GiB · read 40\.0 MB/s · written 0 B/s", text)


def test_waiting_dead_and_silent_ranks_say_so():
    story = JobStory(2, nodes=2).watch(2).stand([0], "Recv", lambda _: 1)
    story.states[1] = "d"
    story.silent.add("job-node1")
    rows = drawn(RanksPane, story.watch(40).session, 100, 5, False).splitlines()[2:6]
    assert ["✕ died" in rows[0], "Recv 40 s for 1" in rows[1], "stale" in rows[2]] == [True] * 3
    assert "%" not in rows[0] + rows[2]


def test_one_slow_rank_of_4096_stands_out_in_the_heat_map(large):
    rows = drawn(RanksPane, large, 78, 19, keys="h").splitlines()[3:-1]
    assert [row.split()[0] for row in rows if "█" in row] == ["1536-1791"]
    assert (len(rows), rows[-1].split()[0]) == (16, "3840-4095")
    assert rows[6].endswith("◀ 1717")


def test_the_heat_map_shows_a_slow_rank_that_changes():
    story = JobStory(2).waits([0], 0.8, 0.8).waits([1], 0, 0).watch(3)
    story.waits([0], 0, 0).waits([1], 0.8, 0.8).watch(2)
    rows = drawn(RanksPane, story.session, 78, 19, keys="h").splitlines()[5:9:3]  # each is three lines tall
    assert [row.split()[1] for row in rows] == ["·" * 12 + "█" * 8, "█" * 12 + "·" * 8]


def test_the_maps_do_not_use_the_glyphs_for_waiting_and_transfer(straggling, large):
    for session, view in itertools.product((straggling, large), "ht"):
        assert not {*drawn(RanksPane, session, 78, 19, keys=view)} & {*"░▒▓"}


def test_functions_come_with_time_calls_and_sizes(straggling):
    rows = drawn(RanksPane, straggling, 118, 19, keys="c").splitlines()[3:8]
    # The last table is from second 11 of a job that had run for 60, at 12 steps a second on 8 ranks.
    assert re.match(r"Allreduce .* 6\.8k .* 28\.6 GB +4-8 MiB", rows[0])
    assert " 480 " in drawn(RanksPane, straggling, 118, 19, keys="cw").splitlines()[3]


def test_the_traffic_matrix_gives_the_share_that_stays_inside_a_node():
    # On two nodes of 8, of the 80 % to the next rank 1 in 8 crosses, and of the 20 % four ranks away half.
    lines = drawn(RanksPane, simulate(Scenario("", nodes=2), 2), 198, 30, keys="t").splitlines()
    assert re.match(r"[\d.]+ GB in collectives, most in Allreduce", lines[2])
    assert "80% inside a node" in lines[3]
    cells = re.findall(r"·|[\d.]+ [MG]B", lines[5])
    assert [peer for peer, cell in enumerate(cells) if cell != "·"] == [1, 4, 12, 15]


def test_views_that_need_the_probe_say_so():
    session = JobStory(2, source="sampled").watch(2).session
    assert all("needs the MPI probe" in drawn(RanksPane, session, 98, 19, keys=key) for key in "ct")
    assert drawn(RanksPane, session, 38, 3, zoomed=False).startswith("sampled")


def test_jobs_stay_apart_and_a_key_moves_between_them():
    first = JobStory(3, job="a", programs=["ocean"] * 3).watch(2)
    JobStory(2, job="b", programs=["ice"] * 2, session=first.session).watch(2)
    pane, seen = RanksPane(Mock(spec=Shell)), []
    for _ in range(3):
        lines = drawn(pane, first.session, 98, 9, zoomed=False).splitlines()
        seen.append((lines[0].split()[-1], len(lines) - 3))
        pane.next_job()
    assert seen == [("ocean", 3), ("ice", 2), ("ocean", 3)]


def test_enter_opens_the_selected_ranks_node(large):
    shell = Mock(spec=Shell)
    drawn(RanksPane(shell), large, 78, 19, keys=["g"])
    shell.open_node.assert_called_once_with("sim-07")


def test_without_a_job_the_pane_says_what_to_do():
    session = Session(["node"])
    assert "nvtop-py run" in drawn(RanksPane, session, 98, 2)


def test_no_size_view_or_key_breaks_it(straggling, large):
    clusters = (straggling, large, simulate("hang", 0), JobStory(1).session, JobStory(2, source=None).session)
    for session, (width, height) in itertools.product(
        clusters, [(1, 1), (9, 2), (38, 0), (78, 19), (198, 55)]
    ):
        drawn(RanksPane, session, width, height, zoomed=False)
        pane = RanksPane(Mock(spec=Shell))
        drawn(pane, session, width, height, keys=[*">>>>>>>I", "end", *"hxc>w", "down", "t", "left", "right"])
        pane.click(3, 2)


def test_the_selected_rank_can_be_signalled(large):
    shell = Mock(spec=Shell)
    drawn(RanksPane(shell), large, 78, 19, keys="k")
    prompt, _, answered = shell.ask.call_args.args
    answered("usr1")
    assert prompt == "signal for rank 1717 (Enter: TERM)"
    shell.signal.assert_called_once_with("sim-07", 41_181, 100_181, 10)  # the 181st of that node's 256


def test_a_dead_rank_or_one_that_is_not_shown_gets_no_signal(straggling):
    story, shell = JobStory(2).watch(2), Mock(spec=Shell)
    story.states[1] = "d"
    drawn(RanksPane(shell), story.watch(1).session, 78, 19, keys="k")
    drawn(RanksPane(shell), straggling, 78, 19, keys="hk")
    assert (shell.notify.call_count, shell.ask.call_count) == (2, 0)
