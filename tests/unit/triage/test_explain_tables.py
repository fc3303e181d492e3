import re
from functools import partial

import pytest

from tests.support.pastes import SIZES, explained, imb_table, nccl_table, osu_table, smooth_us


@pytest.fixture
def explain(tmp_path, capsys):
    return partial(explained, tmp_path, capsys)


def ids(report):
    return [finding["id"] for finding in report["findings"]]


def slower(factor, sizes):
    return lambda size: smooth_us(size) * (factor if size in sizes else 1)


def test_a_smooth_table_gets_no_finding(explain):
    assert ids(explain(imb_table("Allreduce", ranks=64))) == []


def test_an_ordinary_change_of_protocol_is_no_cliff(explain):
    assert ids(explain(imb_table("Bcast", slower(2, SIZES[17:])))) == []


def test_a_hump_is_a_cliff_and_then_an_inversion(explain):
    cliff, inversion = explain(imb_table("Alltoall", slower(12, (2048, 4096)), ranks=16))["findings"]
    assert (cliff["id"], inversion["id"]) == ("latency-cliff", "latency-inversion")
    assert re.match(r"Alltoall on 16 ranks: 2.20 µs at 1024 bytes, 28.92 µs at 2048 bytes", cliff["evidence"])
    assert re.match(r"Alltoall .* at 4096 bytes, .* at 8192 bytes", inversion["evidence"])


def test_a_row_of_no_bytes_is_left_out_of_the_comparison(explain):
    assert ids(explain(imb_table("Allreduce", slower(0.01, (0,)), least_us=slower(0.0001, (0,))))) == []


def test_rows_left_out_of_a_paste_make_no_cliff(explain):
    assert ids(explain(imb_table("Allreduce", sizes=(4, 8, 2**20)))) == []


def test_two_tables_of_one_benchmark_stay_apart(explain):
    report = explain(
        imb_table("Bcast", sizes=SIZES[:5]) + imb_table("Bcast", slower(50, SIZES), 64, sizes=SIZES[5:])
    )
    assert ([table["ranks"] for table in report["benchmarks"]], ids(report)) == ([2, 64], [])


def test_a_second_table_without_its_header_stays_apart(explain):
    rows = "\n".join(line for line in imb_table("Bcast").splitlines() if "#" not in line)
    report = explain(imb_table("Bcast") + rows)
    assert (len(report["benchmarks"]), ids(report)) == (2, [])


@pytest.mark.parametrize(
    ("name", "found"), [("Allreduce", ["timing-implausible"]), ("Bcast", []), ("Reduce", [])]
)
def test_a_tiny_minimum_is_implausible_only_where_every_rank_must_wait(explain, name, found):
    report = explain(imb_table(name, ranks=32, least_us=slower(0.02, (4, 8, 16))))
    assert ids(report) == found
    assert all("3 sizes from 4 to 16 bytes" in finding["evidence"] for finding in report["findings"])


def test_a_time_faster_than_any_memory_is_implausible(explain):
    (finding,) = explain(imb_table("Bcast", lambda size: 0.06))["findings"]
    assert finding["id"] == "timing-implausible" and "at 1048576 bytes" in finding["evidence"]


def test_ping_pong_gets_a_note_on_placement_and_no_warning(explain):
    (finding,) = explain(imb_table("PingPong"))["findings"]
    assert (finding["id"], finding["severity"]) == ("placement-unknown", "info")


def test_a_bandwidth_table_is_compared_by_time_per_message(explain):
    table = osu_table(
        "Bandwidth", "Bandwidth (MB/s)", lambda size: [f"{size / slower(5, SIZES[:10])(size):.2f}"]
    )
    report = explain(table)
    assert ids(report) == ["latency-inversion"]
    assert "at 512 bytes" in report["findings"][0]["evidence"]
    assert report["benchmarks"][0]["timings"][-1]["time_us"] == pytest.approx(211.7, abs=0.1)


def test_osu_columns_are_taken_by_name(explain):
    columns = "Avg Latency(us)   Min Latency(us)   Max Latency(us)  Iterations  Validation"
    (table,) = explain(
        osu_table("Allgather Latency", columns, lambda _: ["5.00", "4.00", "7.00", 100, "Pass"])
    )["benchmarks"]
    assert {(row["min_us"], row["mean_us"], row["max_us"]) for row in table["timings"]} == {(4, 5, 7)}
    assert len(table["timings"]) == len(SIZES)


@pytest.mark.parametrize(("printed", "bytes_per_s"), [("1048.58", 1048.58e6), ("1000.00", 1048.576e6)])
def test_megabytes_are_binary_in_old_versions_of_imb(explain, printed, bytes_per_s):
    report = explain(f"#bytes #repetitions t[usec] Mbytes/sec\n1048576 40 1000.00 {printed}")
    assert report["benchmarks"][0]["timings"][0]["bytes_per_s"] == pytest.approx(bytes_per_s)


def test_rows_that_a_mailer_wrapped_are_joined(explain):
    wrapped = re.sub(r"(?m) +(t_avg\[usec\]|[\d.]+)$", r"\n\1", imb_table("Reduce"))
    assert (
        explain(wrapped)["benchmarks"][0]["timings"]
        == explain(imb_table("Reduce"))["benchmarks"][0]["timings"]
    )


@pytest.mark.parametrize(
    "rest", ["time-out.; Time limit is over", "out-of-mem.; needed X= 2.0 GB", "500  41"]
)
def test_a_row_without_its_times_is_left_out_and_named(explain, rest):
    report = explain(imb_table("Reduce", sizes=(4, 8)) + f"16 {rest}")
    assert len(report["benchmarks"][0]["timings"]) == 2 and "line 9" in report["notes"][0]


def test_a_remark_after_a_row_does_not_cost_the_row(explain):
    table = osu_table(
        "Allreduce Latency", "Avg Latency(us)", lambda size: ["3.00", "<-- why?" * (size == 64)]
    )
    assert len(explain(table)["benchmarks"][0]["timings"]) == len(SIZES)


def test_a_header_without_rows_is_refused(explain):
    assert "no rows" in explain(imb_table("Reduce", sizes=()))


def test_the_curve_of_a_rising_table_runs_from_bottom_left_to_top_right(explain):
    lines = explain(imb_table("Bcast", lambda size: size or 1), flags=()).splitlines()
    columns = [re.search("[⠁-⣿]", line).start() for line in lines if re.search("[│┤]", line)]
    assert len(columns) == 8 and columns == sorted(set(columns), reverse=True)


@pytest.mark.parametrize(
    "table",
    [
        osu_table(
            "Bcast Latency", "Avg Latency(us)  Validation", lambda n: ["2.00", "Fail" if n == 16 else "Pass"]
        ),
        osu_table(
            "Bandwidth",
            "Bandwidth (MB/s)  Validation  P50 Tail BW(MB/s)",
            lambda n: [f"{n:.2f}", "Fail" if n == 16 else "Pass", f"{n:.2f}"],
        ),
        "#bytes #repetitions t[usec] Mbytes/sec defects\n8 1 2.00 4.00 0.00\n16 1 2.00 8.00 1.00\n",
        nccl_table(wrong=lambda size: 3 if size == 16 else 0),
        nccl_table(wrong=lambda size: "1.2e+06" if size == 16 else 0),
    ],
)
def test_a_failed_check_of_the_data_is_critical_in_every_benchmark(explain, table):
    (finding,) = explain(table)["findings"]
    assert (finding["id"], finding["severity"]) == ("data-corrupt", "critical")
    assert finding["summary"].endswith("wrong data at 16 bytes.")
    assert "look sound" not in explain(table, flags=())


def test_a_validation_error_counts_without_its_row(explain):
    table = osu_table("Bcast Latency", "Avg Latency(us)", lambda _: ["2.00"])
    assert ids(explain(table + "DATA VALIDATION ERROR: osu_bcast exited with status 1")) == ["data-corrupt"]


def test_data_that_was_not_checked_is_neither_right_nor_wrong(explain):
    (table,) = explain(nccl_table(wrong=lambda _: "N/A").replace("       0", "     N/A"))["benchmarks"]
    assert {row["correct"] for row in table["timings"]} == {None}


@pytest.mark.parametrize(("last_us", "found"), [(790, []), (800, ["bandwidth-sag"])])
def test_a_table_that_ends_at_half_its_peak_bandwidth_sags(explain, last_us, found):
    times_us = {2**17: 60, 2**18: 100, 2**19: 300, 2**20: last_us}
    report = explain(imb_table("Sendrecv", times_us.get, sizes=times_us))
    assert ids(report) == found
    for finding in report["findings"]:
        assert finding["severity"] == "info" and "cache" in finding["advice"]
        assert "2.0 times below its peak bandwidth, which is at 262144 bytes" in finding["summary"]


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("Avg Latency(us)  Transmit Size", ["1.50", 2]),
        ("Avg Latency(us)  Validation  P50 Tail Lat(us)  P99 Tail Lat(us)", ["1.50", "Pass", "1.40", "9.00"]),
    ],
)
def test_further_osu_columns_do_not_change_the_time(explain, columns, cells):
    (table,) = explain(osu_table("Latency", columns, lambda _: cells))["benchmarks"]
    assert [(row["size_bytes"], row["time_us"]) for row in table["timings"]] == [(n, 1.5) for n in SIZES]


def test_an_old_osu_title_names_its_table(explain):
    report = explain(
        osu_table("Latency", "Latency (us)", lambda _: ["3.00"]).replace("v7.3", "(Version 2.1)")
    )
    assert (report["benchmarks"][0]["benchmark"], ids(report)) == (
        "OSU MPI Latency Test",
        ["placement-unknown"],
    )


def test_the_interleaved_tables_of_two_hosts_stay_apart(explain):
    tables = imb_table("Bcast").splitlines(), imb_table("Bcast", slower(9, SIZES[10:])).splitlines()
    report = explain("".join(f"n1: {a}\nn2: {b}\n" for a, b in zip(*tables, strict=True)))
    assert [(table["host"], len(table["timings"])) for table in report["benchmarks"]] == [
        ("n1", 22),
        ("n2", 22),
    ]
    (finding,) = report["findings"]
    assert (finding["id"], finding["host"]) == ("latency-cliff", "n2") and "line 4." in finding["evidence"]
