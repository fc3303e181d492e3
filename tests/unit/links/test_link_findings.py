import numpy as np
import pytest

from tests.support.link_stories import GB, Story

PAIRS = ("11", "00", "33", "22")


def test_a_busy_job_with_silent_links_is_named_after_ten_seconds_and_not_before():
    story = Story().start().watch(9)
    assert story.findings == {}
    finding = story.watch(1).findings["nvlink-unused"]
    assert (finding.severity, finding.gpus, finding.job) == ("warning", (0, 1), "job")
    assert "Watched for 10 s" in finding.evidence
    assert "found none of the known causes" in finding.evidence


def test_the_time_watched_counts_from_the_start_of_the_job():
    story = Story().watch(30).start().watch(8)
    assert story.findings == {}
    assert "Watched for 14 s" in story.watch(6).findings["nvlink-unused"].evidence


def test_the_traffic_of_an_earlier_job_excuses_no_later_one():
    story = Story().start(job="first").watch(12, GB).stop().watch(2)
    assert story.start(job="second").watch(12).findings["nvlink-unused"].job == "second"


@pytest.mark.parametrize(
    ("fields", "quoted"),
    [
        ({"tuning": {"NCCL_P2P_DISABLE": "1"}}, "NCCL_P2P_DISABLE=1 is set in the environment of pid 100"),
        ({"tuning": {"NCCL_P2P_DISABLE": "1"}, "settings_from": 7}, "environment of its parent, pid 7"),
        ({"tuning": {"NCCL_P2P_LEVEL": "LOC"}}, "NCCL_P2P_LEVEL=LOC"),
        ({"tuning": {"NCCL_P2P_LEVEL": "0"}}, "NCCL_P2P_LEVEL=0"),
        ({"nccl_files": {"/etc/nccl.conf": {"NCCL_P2P_DISABLE": "1"}}}, "=1 is set in /etc/nccl.conf"),
        ({"tuning": {"UCX_TLS": "sm,self,cuda_copy"}}, "UCX_TLS=sm,self,cuda_copy"),
        ({"tuning": {"UCX_TLS": "^cuda_ipc"}}, "UCX_TLS=^cuda_ipc"),
        ({"tuning": {"UCX_TLS": "^tcp,cuda"}}, "UCX_TLS=^tcp,cuda"),
        ({"tuning": {"HPL_P2P_AS_BCAST": "3"}}, "HPL_P2P_AS_BCAST=3"),
        ({"libraries": ("mpi", "cuda")}, "no NCCL, NVSHMEM, libuct_cuda or smcuda"),
        (
            {"each": lambda rank: {"cgroup": f"/task_{rank}", "gpus_allowed": 1}},
            "2 cgroups that each see one",
        ),
        ({"each": lambda rank: {"shm_device": f"0:{rank}"}}, "2 different /dev/shm mounts"),
        ({"tuning": None, "libraries": None, "user": "root"}, "Could not read the environment"),
    ],
)
def test_a_cause_in_the_job_is_quoted(fields, quoted):
    evidence = Story().start(**fields).watch(10).findings["nvlink-unused"].evidence
    assert quoted in evidence
    assert "found none" not in evidence


@pytest.mark.parametrize(
    "fields",
    [
        {"each": lambda rank: {"tuning": {"CUDA_VISIBLE_DEVICES": str(rank)}}},
        {"tuning": {"NCCL_P2P_DISABLE": "0"}},
        {"tuning": {"NCCL_P2P_LEVEL": "NVL"}},
        {"tuning": {"NCCL_P2P_DISABLE": "0"}, "nccl_files": {"/etc/nccl.conf": {"NCCL_P2P_DISABLE": "1"}}},
        {"tuning": {"UCX_TLS": "rc,cuda"}},
        {"tuning": {"UCX_TLS": "all"}},
        {"tuning": {"UCX_TLS": "^tcp"}},
        {"tuning": {"HPL_P2P_AS_BCAST": "1"}},
        {"libraries": ("mpi", "uct_cuda")},
        {"libraries": ("mpi", "nccl"), "tuning": {"UCX_TLS": "tcp"}},
        {"each": lambda rank: {"ipc_namespace": str(rank), "shm_device": "0:26"}},
        {"each": lambda rank: {"cgroup": f"/task_{rank}", "gpus_allowed": 4}},
    ],
)
def test_what_is_no_cause_is_not_blamed(fields):
    assert "found none" in Story().start(**fields).watch(10).findings["nvlink-unused"].evidence
    assert Story().start(**fields).watch(10, GB).findings == {}


@pytest.mark.parametrize(
    ("story", "state", "busy_pct", "quoted"),
    [
        (lambda: Story(fabric="in progress").start(), "u", 99, "fabric state of GPUs 0-1 is 'in progress'"),
        (lambda: Story(fabric="not started").start(), "n", 99, "fabric state of GPUs 0-1 is 'not started'"),
        (lambda: Story(link_bandwidth_mode="off").start(), "s", 99, "bandwidth mode of GPUs 0-1 is 'off'"),
        (lambda: Story(mig=True).start(), "n", None, "MIG is on for GPUs 0-1"),
        (lambda: Story().start(), "d", 99, "Links are down on GPUs 0-1"),
        (lambda: Story(PAIRS).start((0, 2)), "u", 99, "share no link"),
    ],
)
def test_a_cause_in_the_machine_is_named(story, state, busy_pct, quoted):
    story = story()
    story.states = dict.fromkeys(story.links, state)
    assert quoted in story.watch(10, busy_pct=busy_pct).findings["nvlink-unused"].evidence


def test_processes_that_may_be_unrelated_get_only_a_note():
    finding = Story().start(job_certain=False).watch(10).findings["nvlink-unused"]
    assert finding.severity == "info"
    assert "may be unrelated" in finding.evidence


def test_a_driver_that_gives_only_totals_still_shows_an_idle_job():
    assert "nvlink-unused" in Story(link_counter="total").start().watch(10).findings
    assert Story(link_counter="total").start().watch(10, GB).findings == {}


def test_protocol_traffic_on_raw_counters_is_not_taken_for_use():
    assert "nvlink-unused" in Story(link_counter="raw").start().watch(10, 2**20).findings


def test_raw_counters_say_what_they_cannot_see_below():
    story = Story(("s" * 18,) * 2, link_counter="raw").start().watch(10, 2_000_000)
    evidence = story.findings["nvlink-unused"].evidence
    assert ("under 90.0 MB/s a GPU" in evidence, "carried nothing" in evidence) == (True, False)


def test_an_mpis_own_setting_is_the_cause_and_its_build_is_not_doubted():
    story = Story().start(libraries=("mpi",), tuning={"MPICH_GPU_IPC_ENABLED": "0"}).watch(10)
    finding = story.findings["nvlink-unused"]
    assert ("MPICH_GPU_IPC_ENABLED=0" in finding.summary, "CUDA-aware" in finding.advice) == (True, False)


def _asleep():
    story = Story()
    story.states = dict.fromkeys(story.links, "s")
    return story.start((0,)).watch(30)


def _unrelated():
    story = Story(("ssss",) * 8)
    for gpu in range(8):
        story.start((gpu,), job=f"job {gpu}")
    return story.watch(30)


def _one_gpu_on_each_of_two_nodes():
    first = Story().start((0,)).watch(30)
    return Story(host="other", session=first.session).start((1,), rank=1).watch(30)


HEALTHY = {
    "a job with one GPU on each of two nodes": _one_gpu_on_each_of_two_nodes,
    "an idle machine": lambda: Story().watch(30),
    "a job that holds its GPUs idle": lambda: Story().start().watch(30, busy_pct=0),
    "eight unrelated jobs": _unrelated,
    "rare bursts": lambda: Story().start().watch(3).watch(1, GB).watch(120),
    "a trickle of small messages": lambda: Story().start().watch(30, 100_000),
    "a pause for a checkpoint": lambda: Story().start().watch(20, GB).watch(400),
    "cards with no bridge": lambda: Story(("----",) * 2, link_counter="none").start().watch(30),
    "a card with no bridge beside a pair": lambda: Story(("11", "00", "--")).start((0, 2)).watch(30),
    "MIG on cards with no bridge": lambda: Story(("--",) * 2, name="A100-PCIE", mig=True).start().watch(30),
    "the bridged H100": lambda: Story(("1111--" * 3, "0000--" * 3)).start().watch(30, GB),
    "sleeping links": _asleep,
    "a V100 without counters": lambda: Story(link_counter="none").start().watch(30),
    "direct links to an uninvolved GPU": lambda: (
        Story(("1122", "0022", "0011")).start().watch(30, lambda gpu, link: GB * (gpu < 2 and link < 2))
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm_for(name):
    assert HEALTHY[name]().findings == {}


def test_one_slack_link_among_busy_ones_to_the_same_peer_is_uneven():
    story = Story().start().watch(10, lambda gpu, link: GB if (gpu, link) == (1, 2) else 10 * GB)
    assert list(story.findings) == ["nvlink-uneven"]
    assert "Link 2 of GPU 1: at most 1.0 GB/s" in story.findings["nvlink-uneven"].evidence


def test_a_link_that_is_down_shows_at_once_and_is_not_also_uneven():
    story = Story().start()
    story.states[1, 3] = "d"
    finding = story.watch(0).findings["nvlink-down"]
    assert (finding.severity, finding.summary) == ("critical", "NVLink is down on link 3 of GPU 1.")
    assert "3 of 4 are up" in finding.evidence
    assert list(story.watch(20, 10 * GB).findings) == ["nvlink-down"]


@pytest.mark.parametrize(
    ("wired", "down", "severity"),
    [
        ("1111----", range(4, 8), "warning"),
        ("11111111", range(4, 8), "critical"),
        ("1111111-", [7], "critical"),
    ],
    ids=["a bridge that was never seen", "a bridge that went down", "part of a bridge"],
)
def test_a_card_that_may_only_lack_a_bridge_is_not_critical(wired, down, severity):
    story = Story((wired, wired.replace("1", "0")), name="NVIDIA A100-PCIE-40GB")
    story.states.update({(gpu, link): "d" for gpu in (0, 1) for link in down})
    assert story.watch(0).findings["nvlink-down"].severity == severity


def test_only_rising_error_counts_are_a_finding_and_it_lapses():
    story = Story()
    story.errors[2, 1] = [4000, 3, 50, 0]
    assert story.watch(5).findings == {}
    story.errors[2, 1][0] += 2
    assert story.watch(1).findings["nvlink-errors"].severity == "info"
    story.errors[2, 1][1] += 1
    finding = story.watch(1).findings["nvlink-errors"]
    assert finding.severity == "warning"
    assert "Link 1 of GPU 2: replay +2, recovery +1" in finding.evidence
    assert story.watch(310).findings == {}


def test_full_links_are_a_note():
    assert Story().start().watch(10, 20 * GB).findings == {}
    finding = Story().start().watch(10, 23 * GB).findings["nvlink-saturated"]
    assert finding.severity == "info"
    assert "92% of 25.0 GB/s" in finding.evidence


@pytest.mark.parametrize(
    ("name", "value", "blamed"),
    [
        ("NCCL_P2P_DISABLE", "1  # for the old nodes", True),
        ("NCCL_P2P_DISABLE", "0x1", True),
        ("NCCL_P2P_DISABLE", "0 # was 1", False),
        ("NCCL_P2P_DISABLE", "+-1", False),
        ("NCCL_P2P_DISABLE", '"1"', False),
        ("NCCL_P2P_DISABLE", "", False),
        ("NCCL_P2P_LEVEL", "0 # off", True),
        ("NCCL_P2P_LEVEL", "0x2", False),
    ],
)
def test_numbers_are_read_as_strtoll_reads_them(name, value, blamed):
    story = Story().start(nccl_files={"/etc/nccl.conf": {name: value}}).watch(10)
    assert (name in story.findings["nvlink-unused"].summary) == blamed


def test_links_that_wait_for_the_fabric_are_not_said_to_lead_elsewhere():
    story = Story(fabric="not started").start()
    story.states = dict.fromkeys(story.links, "n")
    finding = story.watch(10).findings["nvlink-unused"]
    assert "the fabric is not up" in finding.summary
    assert "share no link" not in finding.evidence


def test_one_link_down_does_not_hide_the_setting_that_idles_all_the_others():
    story = Story().start(tuning={"NCCL_P2P_DISABLE": "1"})
    story.states[1, 3] = "d"
    finding = story.watch(10).findings["nvlink-unused"]
    assert "NCCL_P2P_DISABLE=1" in finding.summary
    assert "Some links are down on GPU 1" in finding.evidence


def test_a_container_for_each_gpu_is_named_before_its_cgroup():
    story = Story().start(each=lambda n: {"cgroup": f"/docker/{n}", "gpus_allowed": 1, "shm_device": str(n)})
    assert "separate containers" in story.watch(10).findings["nvlink-unused"].summary


def test_full_links_are_seen_in_a_total_too():
    assert Story(("ss-",) * 2, link_counter="total").start().watch(10, 20 * GB).findings == {}
    finding = (
        Story(("ss-",) * 2, link_counter="total").start().watch(10, 23 * GB).findings["nvlink-saturated"]
    )
    assert "92% of 25.0 GB/s" in finding.evidence


@pytest.mark.parametrize(
    ("mode", "state", "words"),
    [("2 links", "s", "reduced (2 links)"), ("half", "u", "reduced (half)"), (None, "s", "bandwidth mode")],
)
def test_links_that_rest_beside_busy_ones_name_the_bandwidth_mode_and_blame_nothing(mode, state, words):
    story = Story(link_bandwidth_mode=mode).start()
    story.states |= {(gpu, link): state for gpu, link in story.links if link >= 2}
    [finding] = story.watch(10, lambda gpu, link: 10 * GB * (link < 2)).findings.values()
    assert (finding.id, finding.severity, words in finding.summary) == ("nvlink-uneven", "info", True)


@pytest.mark.parametrize("counter", ["payload", "total"])
def test_a_counter_far_past_the_links_capacity_is_unknown(counter):
    story = Story(link_counter=counter).start().watch(2, GB).watch(12, 53 * 25 * GB)
    assert story.findings == {}
    assert np.isnan(story.node.links.gpu_mean()).all()
    assert story.watch(1, GB).node.links.gpu_totals()[0].tolist() == [3 * 4 * GB, 3 * 2 * GB]


@pytest.mark.parametrize(
    ("capability", "replays", "severity"),
    [((9, 0), 0, "info"), ((10, 0), 0, "warning"), (None, -1, "warning")],
)
def test_one_symbol_error_is_a_warning_on_nvlink_5(capability, replays, severity):
    story = Story(compute_capability=capability)
    story.errors[0, 1] = [replays, 0, 40, 0]
    story.watch(1).errors[0, 1][2] += 1
    assert story.watch(1).findings["nvlink-errors"].severity == severity


def test_a_gpu_with_no_link_up_beside_directly_linked_twins_is_only_a_note():
    [finding] = Story(("1122--", "0022--", "0011--", "------")).watch(0).findings.values()
    assert (finding.id, finding.severity, finding.gpus) == ("nvlink-down", "info", (3,))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"fabric": "not started"}, [("fabric-down", "critical")]),
        ({"fabric": "in progress"}, [("fabric-down", "critical")]),
        ({"fabric": "failed", "fabric_faults": ("a route is unhealthy",)}, [("fabric-down", "critical")]),
        ({"fabric": "done", "fabric_faults": ("bandwidth is degraded",)}, [("fabric-degraded", "warning")]),
        ({"fabric": "done"}, []),
        ({"fabric": "not started", "mig": True}, []),
    ],
)
def test_the_fabric_is_judged_on_an_idle_node_from_its_first_sample(fields, expected):
    findings = Story(**fields).watch(0).findings.values()
    assert [(finding.id, finding.severity) for finding in findings] == expected
    assert all(fault in f.evidence for f in findings for fault in fields.get("fabric_faults", ()))
