"""Tables of nccl-tests, and NCCL's log."""

import re
from functools import partial

import pytest

from tests.support.pastes import SIZES, each_line, explained, nccl_log, nccl_table, smooth_us, topology

SHM = "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"
P2P = "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"
SWITCHED = topology(4, lambda a, b: 12)


@pytest.fixture
def explain(tmp_path, capsys):
    return partial(explained, tmp_path, capsys)


def found(report):
    return [(finding["id"], finding["severity"]) for finding in report["findings"]]


def test_a_table_gives_its_name_ranks_times_and_both_bandwidths(explain):
    report = explain(nccl_table(lambda size: 100, sizes=[1_000_000]))
    (table,) = report["benchmarks"]
    (row,) = table["timings"]
    assert (table["benchmark"], table["ranks"], found(report)) == ("all_reduce_perf (float sum)", 4, [])
    assert (row["time_us"], row["bytes_per_s"], row["bus_bytes_per_s"], row["correct"]) == (
        100,
        10e9,
        15e9,
        True,
    )


def test_a_cliff_in_a_table_is_not_also_a_sag(explain):
    (finding,) = explain(nccl_table(lambda size: smooth_us(size) * (5 if size == 2**20 else 1)))["findings"]
    assert finding["id"] == "latency-cliff" and "at 1048576 bytes as at 524288" in finding["summary"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "type redop time algbw busbw error time algbw busbw error",
            "float sum 9.0 1.0 1.5 2e-07 8.0 1.0 1.5 2e-07",
        ),
        (
            "type redop time algbw busbw error time algbw busbw error",
            "float 8.0 1.0 1.5 0e+00 9.0 1.0 1.5 N/A",
        ),
        (
            "type root time algbw busbw error time algbw busbw error",
            "half 0 8.0 1.0 1.5 0e+00 9.0 1.0 1.5 0e+00",
        ),
        (
            "type redop root cputime algbw busbw #wrong cputime algbw busbw #wrong",
            "int8 none -1 2 1.0 1.5 0 2 1.0 1.5 0",
        ),
        (
            "type redop root time algbw busbw #wrong time algbw busbw #wrong timestamp",
            "float sum -1 8.00 1.00 1.50 0 8.10 0.99 1.48 0 2026-01-02 03:04:05",
        ),
        (
            "type redop root" + " time algbw busbw #wrong i_min i_max i_p99 i_cv%" * 2,
            "float sum -1" + " 8.00 1.00 1.50 0 7.00 9.00 9.00 3.1" * 2,
        ),
    ],
)
def test_the_columns_of_every_version_are_read(explain, header, row):
    report = explain(f"# size count {header}\n8000 2000 {row}\n")
    (timing,) = report["benchmarks"][0]["timings"]
    assert (timing["time_us"], timing["bus_bytes_per_s"], found(report)) == (8, 1.5e9, [])


def test_an_old_table_is_corrupt_by_its_last_line(explain):
    table = "# size count type time algbw busbw error\n8 2 float 8.0 0.00 0.00 4e+00\n"
    assert found(explain(table + "# Out of bounds values : 1 FAILED")) == [("data-corrupt", "critical")]


def test_each_type_has_its_own_table_and_only_the_wrong_one_is_corrupt(explain):
    half = [line for line in nccl_table(kind="half max").splitlines() if "#" not in line]
    report = explain(
        nccl_table(wrong=lambda size: int(size == 8)).replace("# Out", "\n".join([*half, "# Out"]))
    )
    assert [len(table["timings"]) for table in report["benchmarks"]] == [18, 18]
    assert [finding["summary"][:27] for finding in report["findings"]] == ["all_reduce_perf (float sum)"]


def test_sizes_too_small_for_the_ranks_do_not_split_the_table(explain):
    assert len(explain(nccl_table(sizes=[0, 0, 0, *SIZES[6:]]))["benchmarks"]) == 1


@pytest.mark.parametrize("after", [r"-1", r"-1 +[\d. ]+ 0(?= )"])
@pytest.mark.parametrize("host", ["node01", "3f54a1"])
def test_a_row_that_the_log_interrupts_is_read_whole(explain, after, host):
    log = nccl_log(P2P, "Connected all rings", host=host)
    report = explain(re.sub(after, lambda cells: cells[0] + log, nccl_table(), count=1))
    assert report["benchmarks"][0]["timings"] == explain(nccl_table())["benchmarks"][0]["timings"]
    assert [transport["host"] for transport in report["transports"]] == [host]


def test_a_row_at_which_the_test_died_is_named(explain):
    table = nccl_table(sizes=[8, 16]).rpartition("-1")[0] + "-1\n"
    report = explain(table + "node01: Test NCCL failure common.cu:401 'unhandled system error'\n")
    assert found(report) == [("nccl-warning", "warning")] and "line 10" in report["notes"][0]


def test_shared_memory_between_linked_gpus_is_a_warning_with_its_cause(explain):
    (finding,) = explain(nccl_log("NCCL_P2P_DISABLE set by environment to 1", SHM), SWITCHED)["findings"]
    assert finding["summary"] == "NCCL chose shared memory for GPUs 0 and 1, though 12 NVLinks join them."
    assert [finding[key] for key in ("id", "severity", "host", "gpus")] == [
        "nvlink-unused",
        "warning",
        "node01",
        [0, 1],
    ]
    assert "NCCL_P2P_DISABLE=1" in finding["evidence"]


def test_the_log_alone_cannot_tell_whether_nvlink_is_bypassed(explain):
    report = explain(nccl_log(SHM))
    assert found(report) == [("nvlink-unused", "info")] and "topo -m" in report["findings"][0]["advice"]
    assert "topo -m" in explain(nccl_log(P2P))["notes"][0]
    assert "NCCL_DEBUG=INFO" in explain(nccl_log("Using network IB"))["notes"][0]


def test_the_best_transport_that_the_wiring_allows_is_no_finding(explain):
    bridged_pairs = topology(4, lambda a, b: 12 if (a, b) in ((0, 1), (2, 3)) else 0)
    report = explain(nccl_log(P2P, "Channel 00 : 1[1] -> 2[2] via SHM/direct/direct"), bridged_pairs)
    assert found(report) == [] and "GPUs 1 and 2 that no NVLink joins" in report["notes"][0]
    assert "shows no fault" in explain(nccl_log(P2P), SWITCHED, flags=())


def test_gpus_are_named_by_their_own_index_and_not_by_rank(explain):
    pair = topology(4, lambda a, b: 4 if (a, b) == (2, 3) else 0)
    (finding,) = explain(nccl_log("Channel 00 : 0[2] -> 1[3] via SHM/direct"), pair)["findings"]
    assert "GPUs 2 and 3, though 4 NVLinks" in finding["summary"]


def test_an_old_log_names_ranks_and_is_judged_if_all_pairs_are_alike(explain):
    (finding,) = explain(nccl_log("Channel 00 : 0[7000] -> 1[f000] via direct shared memory"), SWITCHED)[
        "findings"
    ]
    assert "ranks 0 and 1, though 12 NVLinks" in finding["summary"] and finding["gpus"] == []


def test_ranks_that_each_see_one_gpu_are_named_as_the_cause(explain):
    (finding,) = explain(nccl_log("Channel 00 : 0[0] -> 1[0] via SHM/direct/direct"))["findings"]
    assert "each sees only its own" in finding["evidence"] and "--gpu-bind=none" in finding["advice"]


@pytest.mark.parametrize(
    ("receiver", "findings"), [("node01", [("nvlink-unused", "warning")]), ("node02", [])]
)
def test_the_network_bypasses_nvlink_only_within_a_node(explain, receiver, findings):
    line = "Channel 00/0 : 0[0] -> 1[1] [{}] via NET/Socket/0"
    report = explain(
        nccl_log(line.format("send")) + nccl_log(line.format("receive"), host=receiver), SWITCHED
    )
    assert found(report) == findings and "TCP sockets" in report["notes"][0]


def test_a_log_is_not_judged_by_another_hosts_topology(explain):
    for host, severity in (("node01.cluster", "warning"), ("node02", "info")):
        report = explain(nccl_log(SHM), each_line(host + ": {}\n")(SWITCHED))
        assert found(report) == [("nvlink-unused", severity)]


def test_a_warning_that_every_rank_repeats_is_quoted_once_with_advice(explain):
    line = "n1:7{0}:8{0} [{0}] shmutils.cc:72 NCCL WARN failed to extend /dev/shm/nccl-{0}x to 96 bytes\n"
    (finding,) = explain("".join(map(line.format, range(4))))["findings"]
    assert (finding["id"], finding["host"]) == ("nccl-warning", "n1") and "4 warnings" in finding["summary"]
    assert "\n" not in finding["evidence"] and "--shm-size" in finding["advice"]
