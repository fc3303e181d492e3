"""Idle and bypassed links, judged by the traffic that takes other ways."""

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from tests.support.link_stories import GB, Story
from tests.support.simulation import simulate

PAIRS = ("11", "00", "33", "22")
ALL = (0, 1, 2, 3)


def verdicts(story):
    return [(finding.id, finding.severity) for finding in story.findings.values()]


@pytest.mark.parametrize(
    ("pcie", "tuning", "severity"),
    [
        ((9, 9), {}, "warning"),
        ((0.4, 0.4), {}, "info"),  # pipeline stages
        ((0.3, 12), {}, "info"),  # loading data
        ((12, 0.3), {}, "info"),  # writing a checkpoint
        ((0.4, 0.4), {"NCCL_P2P_DISABLE": "1"}, "warning"),
    ],
)
def test_idle_links_warn_if_much_goes_another_way_or_a_setting_is_to_blame(pcie, tuning, severity):
    story = Story().start(tuning=tuning).over_pcie(pcie).watch(10)
    assert verdicts(story) == [("nvlink-unused", severity)]


def test_the_finding_sets_the_traffic_beside_what_the_links_could_carry():
    finding = Story().start().over_pcie((9, 8)).watch(10).findings["nvlink-unused"]
    assert "8.0 GB/s over PCIe" in finding.summary
    assert "8.0 GB/s each way over PCIe, where NVLink could carry 100 GB/s" in finding.evidence


def test_gpus_that_hardly_talk_get_no_hunt_for_a_cause():
    finding = Story().start(libraries=("mpi",)).over_pcie((0.1, 0.1)).watch(10).findings["nvlink-unused"]
    assert ("hardly talk" in finding.summary, "CUDA-aware" in finding.advice) == (True, False)


def test_a_job_on_gpus_that_share_no_link_is_told_which_do():
    story = Story(PAIRS).start((0, 2)).over_pcie((9, 9)).watch(10)
    assert verdicts(story) == [("nvlink-unused", "warning")]
    assert "2 of GPUs 0-1" in story.findings["nvlink-unused"].advice


@pytest.mark.parametrize(("pcie", "severity"), [(9, "warning"), (0.1, "info")])
def test_busy_gpus_whose_processes_the_driver_hides_are_judged_together(pcie, severity):
    story = Story().over_pcie((pcie, pcie)).watch(20)
    story.unseen = (1, 3)
    assert story.watch(9).findings == {}
    finding = story.watch(2).findings["nvlink-unused"]
    assert (finding.severity, finding.gpus, finding.job) == (severity, (1, 3), None)
    assert "--pid=host" in finding.advice
    assert story.watch(1, GB).watch(60).findings == {}


def test_pids_of_the_host_that_a_container_cannot_find_are_judged_together():
    story = Story().start(job=None, job_certain=False, resolved=False, tuning=None, libraries=None)
    finding = story.over_pcie((9, 9)).watch(10).findings["nvlink-unused"]
    assert (finding.severity, finding.gpus) == ("warning", (0, 1))


def ring(story, sending, receiving):
    def on(gpus):
        return lambda gpu, link: 10 * GB * (gpu in gpus)

    return story.watch(10, on(sending), received=on(receiving))


def test_a_ring_over_two_bridged_pairs_names_its_hops_and_the_group_size_that_fits():
    story = Story(PAIRS).start(ALL).over_pcie((3, 22), (21, 3), (3, 22), (21, 3))
    [finding] = ring(story, (0, 2), (1, 3)).findings.values()
    assert (finding.id, finding.severity, finding.gpus) == ("nvlink-bypassed", "warning", ALL)
    assert "from GPU 1 to GPU 2: GPUs 2-3 have no link to GPUs 0-1" in finding.summary
    assert "from GPU 3 to GPU 0" in finding.evidence and "one way" in finding.evidence
    assert "groups of 2 stay on NVLink here: GPUs 0-1 or 2-3" in finding.advice


def test_a_card_without_a_bridge_is_named_with_the_pair_that_has_one():
    story = Story(("11", "00", "--")).start((0, 2)).over_pcie((9, 9), (0, 0), (9, 9)).watch(10)
    finding = story.findings["nvlink-bypassed"]
    assert ("GPU 2 has no link to GPU 0" in finding.summary, "GPUs 0-1" in finding.advice) == (True, True)


def test_a_chain_of_links_that_closes_no_ring_runs_one_way():
    story = Story(("11", "0022", "11")).start((0, 1, 2)).over_pcie((1, 21), (1, 1), (21, 1))
    finding = ring(story, (0, 1), (1, 2)).findings["nvlink-bypassed"]
    assert "from GPU 2 to GPU 0: its links run one way only" in finding.summary


@pytest.mark.parametrize(
    "story",
    [
        lambda: Story(PAIRS).start(ALL).over_pcie((0.4, 6)).watch(10, 10 * GB),  # replicas that load data
        lambda: ring(Story(PAIRS).start(ALL).over_pcie((0.3, 0.3)), (0, 2), (1, 3)),  # pipeline stages
        lambda: Story().start(ALL).over_pcie((9, 9)).watch(10, 10 * GB),  # offloading to the host
        lambda: Story(("--",) * 2).start().over_pcie((9, 9)).watch(10),  # no choice of GPUs would help
        lambda: Story(PAIRS).start(job="a").start((2, 3), job="b").over_pcie((9, 9)).watch(10, 10 * GB),
    ],
)
def test_no_ring_is_said_to_leave_the_links_of_a_healthy_job(story):
    assert story().findings == {}


def test_a_ring_that_leaves_for_another_node_bypasses_nothing():
    def node(**where):
        return Story(("11", "00"), **where).start().over_pcie((1, 21), (21, 1))

    first = ring(node(), (0,), (1,))
    assert list(first.findings) == ["nvlink-bypassed"]
    assert ring(node(host="other", session=first.session), (0,), (1,)).findings == {}


def test_many_simulated_nodes_each_get_their_finding():
    scenario = structs.replace(SCENARIOS["hpl"], nodes=3)
    found = [f for f in simulate(scenario, 12).findings if f.id == "nvlink-unused"]
    assert [(f.host, f.severity) for f in found] == [(f"sim-0{n}", "warning") for n in (1, 2, 3)]


@pytest.mark.parametrize(("libraries", "severity"), [(("torch",), "info"), (None, "warning")])
def test_a_sweep_that_offloads_to_the_host_is_no_job_that_avoids_nvlink(libraries, severity):
    """Processes that cannot be looked into, as in Docker, may well be the ranks of one job."""
    story = Story().start(job_certain=False, libraries=libraries).over_pcie((9, 9)).watch(10)
    assert verdicts(story) == [("nvlink-unused", severity)]


def test_a_setting_is_a_warning_even_for_processes_that_may_be_unrelated():
    story = Story().start(job_certain=False, tuning={"NCCL_P2P_DISABLE": "1"}).watch(10)
    assert verdicts(story) == [("nvlink-unused", "warning")]
