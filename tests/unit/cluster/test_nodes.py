"""Nodes beside their peers and through their faults, on a made-up clock."""

from unittest.mock import Mock

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.gpus import GAUGES, GpuInfo, GpuLayout, GpuSample, LinkInfo
from nvtop_py.model.messages import FORMAT, Event, Hello, Layout, Sample
from nvtop_py.nodes.peers import differences
from nvtop_py.nodes.ranking import node_rows
from nvtop_py.ranks.rows import job_rows
from nvtop_py.session.playback.backlog import without_backlog
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.nodes import NodesPane
from tests.support.simulation import START_S, arrivals, drawn, simulate


def greeting(gpus=2, model="H100", driver="550.54", power_w=700, hidden=0, boot="first", **_):
    links = (LinkInfo(0), LinkInfo(1))
    infos = [
        GpuInfo(n, f"GPU-{n}", model, power_limit_w=power_w, links=links, link_counter="payload")
        for n in range(gpus)
    ]
    return [
        Hello(FORMAT, "0.1.0", "", boot),
        Layout(GpuLayout(tuple(infos), GAUGES, driver=driver, hidden=hidden)),
    ]


def sample(mono_s, wall_s=1e9, gpus=2, links="uu", width=16, busy=90, sent=0, **_):
    """`links` and `width` are those of the last GPU."""
    rows = [{"busy_pct": busy, "pcie_width": width if gpu == gpus - 1 else 16} for gpu in range(gpus)]
    gauges = tuple(row.get(name) for row in rows for name in GAUGES)
    states = "uu" * (gpus - 1) + links if gpus else ""
    return Sample(mono_s, wall_s, GpuSample((mono_s,) * gpus, gauges, states, (int(sent),) * 4 * gpus))


def cluster_of(*settings):
    session = Session()
    for number, own in enumerate(settings, 1):
        for message in (*greeting(**own), sample(1, **own), sample(2, **own)):
            session.ingest([Arrival(f"n{number}", message, 0)])
    return session


def told(session):
    return [f"{difference.host}: {difference.text}" for difference in differences(session.snapshot)]


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"gpus": 1}, "GPU count 1, against 2 on 2 peers"),
        ({"gpus": 0}, "GPU count 0, against 2 on 2 peers"),
        ({"links": "ud"}, "NVLinks up 1 on GPU 1, against 2 on 2 peers"),
        ({"driver": "570.1"}, "driver 570.1, against 550.54 on 2 peers"),
        ({"power_w": 400}, "power limit 400 W on GPUs 0-1, against 700 W on 2 peers"),
        ({"width": 8}, "PCIe width x8 on GPU 1, against x16 on 2 peers"),
    ],
)
def test_the_node_that_differs_from_its_peers_is_pointed_out(odd, text):
    assert told(cluster_of({}, odd, {})) == [f"n2: {text}"]


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"links": "us"},
        {"links": "u?"},
        {"width": None},
        {"gpus": 1, "hidden": 1},
        {"model": "A100", "power_w": 400},
    ],
)
def test_sleeping_unread_hidden_and_other_models_are_no_difference(other):
    assert told(cluster_of({}, other, {})) == []


def test_of_two_nodes_the_lesser_is_named():
    assert told(cluster_of({"driver": "550.9"}, {"driver": "550.54"})) == [
        "n1: driver 550.9, against 550.54 on 1 peer"
    ]


def test_nodes_without_gpus_are_not_blamed_where_they_are_the_rule():
    assert told(cluster_of({"gpus": 0}, {"gpus": 0}, {})) == []


@pytest.mark.parametrize(
    ("busy", "outliers"),
    [([90, 92, 40, 91], {"n3": 90.5}), ([90, 92, 84, 91], {}), ([10, 35, 60, 85, 100], {}), ([90, 10], {})],
)
def test_only_a_figure_far_from_agreeing_peers_is_an_outlier(busy, outliers):
    rows = node_rows(cluster_of(*({"busy": value} for value in busy)).snapshot, [])
    assert {row.node.name: round(row.outliers["busy_pct"], 3) for row in rows if row.outliers} == outliers


def test_clocks_that_differ_by_minutes_or_jump_change_no_rate():
    session = Session()
    for name, mono_s, wall_s, jump_s in [("a", 5, 1e9, 0), ("b", 9e6, 1e9 + 420, 0), ("c", 77, 1e9, -600)]:
        ticks = [sample(mono_s + t, wall_s + t + jump_s * (t > 2), sent=t * 1e9) for t in range(6)]
        for message in (*greeting(), *ticks):
            session.ingest([Arrival(name, message, 0)])
    assert [row.figures["link_bytes_per_s"] for row in node_rows(session.snapshot, [])] == pytest.approx(
        [4e9] * 3
    )


@pytest.mark.parametrize("boot", ["second", "first"])
def test_a_reboot_costs_one_interval_and_makes_no_spike_even_if_the_boot_id_stays(boot):
    session = Session()
    for message in (*greeting(), sample(9000, sent=1e9), sample(9001, sent=2e9)):
        session.ingest([Arrival("a", message, 0)])
    session.ingest((), 100)
    assert session.snapshot.nodes["a"].state == "unreachable"
    for message in (*greeting(boot=boot), sample(30, sent=500e9), sample(31, sent=501e9)):
        session.ingest([Arrival("a", message, 100)])
    node = session.snapshot.nodes["a"]
    assert (node.state, node.links.peaks.max(), node.links.totals().max()) == ("live", 1e9, 2e9)


def test_a_node_whose_samples_never_fit_turns_stale_and_then_unreachable():
    session, states = cluster_of({}), []
    for second in range(1, 30):
        session.ingest([Arrival("n1", sample(2 + second, gpus=3), second)])
        session.ingest((), second)
        states.append(session.snapshot.nodes["n1"].state)
    assert states == ["stale"] * 16 + ["unreachable"] * 13


def test_nodes_that_fail_for_one_cause_share_a_finding_and_ended_ones_have_none():
    session = cluster_of({}, {}, {}, {})
    session.ingest([Arrival("n4", Event("ended", 0, "job 7 has ended"), 1)])
    for name, cause in [("n1", "no route to n1"), ("n2", "no route to n2"), ("n3", "ssh key refused")]:
        session.ingest([Arrival(name, Event("lost", 0, cause), 1)])
    assert session.findings == []
    session.ingest((), 40)
    assert [finding.summary for finding in session.findings] == [
        "n1 and 1 other node are unreachable: no route to n1.",
        "n3 is unreachable: ssh key refused.",
    ]


@pytest.mark.parametrize("silent_s", [2, 5, 20, 60])
def test_the_ranks_of_a_silent_node_are_never_stragglers_or_stalled(silent_s):
    session = Session()
    for arrival in arrivals(structs.replace(SCENARIOS["healthy"], nodes=3), 15 + silent_s):
        if arrival.node != "sim-02" or arrival.viewer_s <= START_S + 15:
            session.ingest([arrival])
    session.ingest((), session.now_s)
    assert [row.straggler for row in job_rows(session.snapshot)] == [None]
    assert {finding.id for finding in session.findings} <= {"node-unreachable"}


def test_a_node_that_is_slow_as_a_whole_is_named_and_listed_first():
    session, pending = Session(), []
    # In the first job every rank waits for one that does not exist; in the second, none waits.
    for slow_rank, wanted in [(-1, ("sim-01", "sim-02", "sim-04")), (None, ("sim-03",))]:
        for arrival in arrivals(structs.replace(SCENARIOS["healthy"], nodes=4, slow_rank=slow_rank), 20):
            if arrival.node in wanted:
                pending.append(arrival)
    session.ingest(sorted(pending, key=lambda arrival: arrival.viewer_s))
    first = drawn(NodesPane, session, 200, 12).splitlines()[2]
    assert first[2:8] == "sim-03"
    assert "as a whole" in first


def test_a_viewer_that_is_far_behind_passes_over_most_samples_and_loses_no_total():
    scenario = structs.replace(SCENARIOS["healthy"], nodes=20, gpus=2, ranks=2)
    everything, session = list(arrivals(scenario, 53)), Session()
    assert without_backlog(everything[:200]) == everything[:200]
    session.ingest(without_backlog(everything))
    first, *_, last = (a.message for a in everything if a.node == "sim-07" and isinstance(a.message, Sample))
    node = session.snapshot.nodes["sim-07"]
    assert (node.state, node.samples) == ("live", 3)  # the first, the last with tables, and the last
    assert node.links.totals()[0, 0] == last.gpus.link_bytes[0] - first.gpus.link_bytes[0]


def troubled_cluster():
    session = cluster_of({}, {"busy": 20}, {"width": 8}, {}, {}, {})
    for name in ("n1", "n2", "n3", "n4"):
        session.ingest(
            [Arrival(name, sample(3, busy=20 if name == "n2" else 90, width=8 if name == "n3" else 16), 30)]
        )
    session.ingest([Arrival("n5", sample(3), 24)])
    session.ingest([Arrival("n6", Event("lost", 0, "ssh key refused"), 30)])
    session.ingest((), 30)
    return session


def test_the_view_lists_the_worst_first_with_ages_and_marks_and_no_old_figures():
    title, _, *rows = drawn(NodesPane, troubled_cluster(), 160, 7).splitlines()[:8]
    assert title == "6 nodes · 1 unreachable · 1 stale · 4 live"
    assert [row[:4] for row in rows] == ["✕ n6", "? n5", "◇ n3", "◇ n2", "● n1", "● n4"]
    assert "unreachable for 30 s: ssh key refused" in rows[0]
    assert "stale for 6.0 s" in rows[1]
    assert "%" not in rows[0] + rows[1]
    assert "PCIe width x8 on GPU 1" in rows[2]
    assert "↓20%" in rows[3]


@pytest.mark.parametrize(("keys", "name"), [([], "n6"), (["down", "down"], "n3"), (["c", "right"], "n5")])
def test_enter_opens_the_node_under_the_cursor(keys, name):
    shell = Mock(spec=Shell)
    drawn(NodesPane(shell), troubled_cluster(), 78, 19, keys=[*keys, "enter"])
    shell.open_node.assert_called_once_with(name)


def test_a_thousand_nodes_fit_a_small_screen_as_cells():
    cells = drawn(NodesPane, cluster_of(*[{}] * 999, {"width": 8}), 78, 19, keys=["c"]).splitlines()[1:]
    assert "".join(cells).partition("─")[0] == "◇" + "█" * 999


@pytest.mark.parametrize("keys", [[], ["c"]])
def test_no_size_breaks_the_view(keys):
    session = simulate(structs.replace(SCENARIOS["failed-link"], nodes=2), 3)
    for size in [(0, 0), (1, 1), (3, 2), (38, 3), (5, 12), (198, 55)]:
        assert len(drawn(NodesPane, session, *size, keys=keys).splitlines()) <= size[1] + 2
