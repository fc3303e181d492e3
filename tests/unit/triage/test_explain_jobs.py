"""Watchdog timeouts, p2pBandwidthLatencyTest, bandwidth against topology, and the prefixes of lines."""

from functools import partial

import pytest

from tests.support import pastes
from tests.support.pastes import each_line, link_status, nccl_table, p2p_test, topology, watchdog, xid_line

PAIRS = topology(4, lambda a, b: 12 * (a // 2 == b // 2))
SWITCHED = topology(4, lambda a, b: 12)
MESH = topology(4, lambda a, b: 4)


@pytest.fixture
def explain(tmp_path, capsys):
    return partial(pastes.explained, tmp_path, capsys)


def found(report, *keys):
    return [tuple(finding[key] for key in ("id", *keys)) for finding in report["findings"]]


def timeouts(*ranks, **call):
    return "".join(watchdog(rank, **call) for rank in ranks)


def test_the_rank_that_logged_no_timeout_is_named_with_the_collective(explain):
    (finding,) = explain(timeouts(0, 3, 1, 4))["findings"]
    assert (finding["id"], finding["ranks"]) == ("rank-stalled", [2])
    assert "for 10 min in ALLREDUCE of 4,096 elements (collective 812)" in finding["summary"]


def test_nccls_log_shows_that_the_last_rank_is_missing(explain):
    log = pastes.nccl_log("comm 0x1 rank 0 nranks 4 cudaDev 0 - Init COMPLETE")
    assert found(explain(timeouts(0, 1, 2)), "ranks") == [("rank-stalled", [])]
    assert found(explain(log + timeouts(0, 1, 2)), "ranks") == [("rank-stalled", [3])]


def test_a_rank_that_says_how_far_it_got_is_blamed_before_those_that_say_nothing(explain):
    dump = (
        "[rank2]:[E304 05:06:08.1 ProcessGroupNCCL.cpp:1743] [PG ID 0 PG GUID 0(default_pg) Rank 2] Received"
        " a dump signal from rank 0. Last enqueued NCCL work: 811, last completed NCCL work: 811.\n"
    )
    assert found(explain(timeouts(0, 5) + dump), "ranks") == [("rank-stalled", [2])]
    assert found(explain(timeouts(0), dump, timeouts(5)), "ranks") == [("rank-stalled", [2])]  # a file each
    assert "give the output of all ranks" in explain(dump)["notes"][0]


@pytest.mark.parametrize(
    "text",
    [
        timeouts(6),  # the launcher ended the others first
        "".join(watchdog(4 + n, group="7", group_rank=n) for n in range(4)),  # ranks 0-3 are no members
    ],
)
def test_silence_alone_blames_no_rank(explain, text):
    assert found(explain(text), "ranks") == [("rank-stalled", [])]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"name": "BROADCAST"}, "collective-mismatch"),
        ({"size": 4095}, "collective-mismatch"),
        ({"sequence": 811}, "rank-stalled"),
        ({"name": "RECV"}, "rank-stalled"),
    ],
)
def test_a_rank_in_another_call_is_named(explain, call, expected):
    assert found(explain(timeouts(0, 2, 3) + timeouts(1, **call)), "ranks") == [(expected, [1])]


@pytest.mark.parametrize("cut_before", ["NumelIn", "pe=", "NCCL("])
def test_a_line_that_a_terminal_has_wrapped_blames_no_rank(explain, cut_before):
    text = timeouts(0, 3, 4) + timeouts(1).replace(cut_before, f"\n{cut_before}", 1)
    assert found(explain(text), "ranks") == [("rank-stalled", [2])]


def test_the_short_line_of_an_older_pytorch_is_read(explain):
    line = "[E ProcessGroupNCCL.cpp:587] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL("
    report = explain(f"{line}OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800321 milliseconds")
    assert "30 min in BROADCAST; rank 0 logged no timeout" in report["findings"][0]["summary"]


def test_copies_that_peer_access_slows_down_point_to_acs(explain):
    report = explain(p2p_test(lambda *_: 4.0))
    (finding,) = report["findings"]
    assert finding["summary"].startswith("Every pair") and "ACS" in finding["advice"]
    first = report["peer_copies"][0]
    assert (first["peer"], first["off_bytes_per_s"], first["on_bytes_per_s"]) == (1, 20e9, 4e9)
    assert first["on_latency_s"] == pytest.approx(2e-6)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([p2p_test(lambda *_: 24.0)], []),
        ([p2p_test(lambda *_: 11.0, access=lambda *_: False)], []),
        ([p2p_test(lambda a, b: 2.0 if {a, b} == {1, 3} else 24.0)], [("peer-access-slow", [1, 3])]),
        ([p2p_test(lambda *_: 24.0, latency_us=49000)], [("peer-access-slow", [0, 1, 2, 3])]),
        ([p2p_test(lambda a, b: 270.0 if a // 2 == b // 2 else 24.0), PAIRS], []),
        ([p2p_test(lambda a, b: 270.0 if {a, b} == {0, 1} else 24.0), PAIRS], [("nvlink-unused", [2, 3])]),
        ([p2p_test(lambda *_: 24.0, gpus=2), PAIRS], []),  # which two of the four is not known
        ([p2p_test(lambda *_: 4.0) + p2p_test(lambda *_: 24.0)], [("peer-access-slow", [0, 1, 2, 3])]),
    ],
)
def test_peer_copies_are_judged_against_each_other_and_the_links(explain, texts, expected):
    assert found(explain(*texts), "gpus") == expected


def at_bus_rate(gb_per_s):
    return nccl_table(lambda size: 1.5 * size / gb_per_s / 1000, sizes=[2**power for power in range(24, 30)])


@pytest.mark.parametrize(
    ("matrix", "gb_per_s", "words"),
    [
        (PAIRS, 19, "GPUs 2-3 have no link to GPUs 0-1"),
        (SWITCHED, 21, "7% of the 300 GB/s"),
        (MESH, 75, "25% of the 300 GB/s"),
    ],
)
def test_a_bandwidth_that_the_links_should_beat_is_found(explain, matrix, gb_per_s, words):
    (finding,) = explain(matrix + at_bus_rate(gb_per_s))["findings"]
    assert (finding["id"], words in finding["summary"]) == ("nvlink-bypassed", True)


@pytest.mark.parametrize(
    "text",
    [
        SWITCHED + at_bus_rate(210),
        SWITCHED + nccl_table(),  # its messages are too small to fill the links
        SWITCHED + at_bus_rate(21).replace("node01 device  3", "node02 device  3"),
        MESH + at_bus_rate(75).replace("all_reduce_perf", "sendrecv_perf"),
        topology(4, lambda *_: 0) + at_bus_rate(19),
        PAIRS + at_bus_rate(210),  # these cannot be the topology's GPUs
    ],
)
def test_a_bandwidth_that_the_links_or_their_lack_explain_is_no_finding(explain, text):
    assert found(explain(text)) == []


@pytest.mark.parametrize(
    ("label", "host"),
    [
        ("{}: ", "task 1"),
        ("[{}] ", "task 1"),
        ("[1,{}]<stdout>:", "task 1"),
        ("[default{}]:", "task 1"),
        ("[pod/train-{}/main] ", "train-1"),
        ("train-{}  | ", "train-1"),
        ("gpu0{}/links.txt:", "gpu01"),
        ("gpu0{}.txt:", "gpu01.txt"),
    ],
)
def test_a_prefix_tells_the_interleaved_lines_of_two_nodes_apart(explain, label, host):
    nodes = link_status(["uuuu"] * 2), link_status(["uuuu", "uunu"], uuid=lambda gpu: pastes.uuid(gpu + 8))
    pairs = zip(*(text.splitlines() for text in nodes), strict=True)
    report = explain("".join(f"{label.format(n)}{line}\n" for pair in pairs for n, line in enumerate(pair)))
    assert (len(report["nodes"]), found(report, "host", "gpus")) == (2, [("nvlink-down", host, [1])])


@pytest.mark.parametrize("label", ["{}: ", "node{}/dmesg.txt:", "dmesg-node{}:"])
def test_one_xid_of_each_node_is_two_findings(explain, label):
    report = explain("".join(xid_line(79, prefix=label.format(n) + "[ 12.0] ") for n in (3, 4)))
    assert len({host for _, host in found(report, "host")}) == 2


def test_a_containers_topology_is_held_against_the_log_beside_it(explain):
    text = SWITCHED + pastes.nccl_log("Channel 00 : 0[0] -> 1[1] via SHM/direct/direct", host="3f54a1")
    assert found(explain(each_line("train-1 | {}\n")(text)), "severity") == [("nvlink-unused", "warning")]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (each_line("<odd> {}\n")(nccl_table()), "a table of nccl-tests was seen and not read; take '<odd>"),
        (each_line("<odd> {}\n")(pastes.imb_table("PingPong")), "a table of IMB or OSU was seen"),
        (each_line("<odd> {}\n")(p2p_test(lambda *_: 4.0)), "p2pBandwidthLatencyTest was seen"),
        (each_line("<odd> {}\n")(MESH), "nvidia-smi topo was seen"),
        ("# gpu pwr temp sm\n" + "0 300 61 99\n" * 3, "a table of no known kind"),
    ],
)
def test_a_table_that_was_not_read_is_named_beside_what_was_and_in_a_refusal(explain, table, words):
    assert words in " ".join(explain(table + xid_line(13))["notes"])
    assert words in explain(table)


@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
@pytest.mark.parametrize("read", [nccl_table(), pastes.imb_table("PingPong"), p2p_test(lambda *_: 4.0)])
def test_an_unknown_table_is_named_beside_a_benchmarks_table(explain, read, order):
    unknown = "# gpu pwr gtemp mtemp sm mem enc\n" + "0 300 61 70 99 45 0\n" * 3
    assert "no known kind" not in " ".join(explain(read + read)["notes"])
    assert "a table of no known kind" in " ".join(explain("".join([read, unknown][::order]))["notes"])


def test_a_kernels_log_without_errors_says_so(explain):
    report = explain(
        "[    0.000000] Linux version 6.8.0\n[    5.1] NVRM: loading NVIDIA UNIX Kernel Module\n"
    )
    assert (report["findings"], "no Xid" in report["notes"][0]) == ([], True)


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
        "NVRM: GPU at 0000:3b:00.0 has fallen off the bus.",
        "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)",
    ],
)
def test_a_gpu_that_is_lost_without_an_xid_is_found(explain, line):
    assert found(explain(f"[ 9.5] {line}\n"), "severity") == [("gpu-lost", "critical")]
    assert found(explain(xid_line(79) + f"[ 9.5] {line}\n")) == [("gpu-errors",)]
