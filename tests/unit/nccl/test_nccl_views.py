"""The simulated NCCL job in the pane, the findings, the reports and Prometheus."""

import re

import pytest
from msgspec import structs
from pytest import approx

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.collectors.sources import simulated_collector
from nvtop_py.model import UNKNOWN
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.kernels import TRACE_COUNTERS
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.nccl.collectives import bus_factor
from nvtop_py.ranks.rows import job_rows
from nvtop_py.ranks.timing import NcclKernels
from nvtop_py.reports.comparison_text import comparison_sections
from nvtop_py.reports.prometheus import exposition
from nvtop_py.reports.status_json import status_json
from nvtop_py.reports.summary.comparison import compare
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.reports.summary_html import summary_page
from nvtop_py.reports.summary_tables import full_sections
from nvtop_py.reports.summary_text import summary_lines
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.simulation import START_S, WALL_S, arrivals, drawn, simulate

NCCL = SCENARIOS["nccl"]
HEALTHY = structs.replace(NCCL, slow_rank=None)
# 64 MB in 260 µs among four ranks.
ALL_REDUCE_BYTES_PER_S = 64e6 / 260e-6 * 1.5


def findings(session):
    return {finding.id: finding for finding in session.findings}


def changed(scenario, change, seconds=22):
    session = Session()
    session.ingest(
        arrival._replace(message=change(arrival.message)) for arrival in arrivals(scenario, seconds)
    )
    return session


def summed_up(scenario):
    log = RunLog()
    for _ in log.play(arrivals(scenario, 12)):
        pass
    return log, summarise(log)


@pytest.mark.parametrize(
    ("function", "factor"),
    [("AllReduce", 1.75), ("AllGather", 0.875), ("ReduceScatter", 0.875), ("Broadcast", 1), ("SendRecv", 1)],
)
def test_bus_factors_among_eight_ranks_are_those_of_nccl_tests(function, factor):
    assert bus_factor(function, 8) == factor


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_healthy_job_has_no_finding(nodes):
    assert simulate(structs.replace(HEALTHY, nodes=nodes), 40).findings == []


@pytest.mark.parametrize("nodes", [1, 3])
def test_status_has_each_collective_with_its_bandwidth_beside_the_links(nodes):
    session = simulate(structs.replace(NCCL, nodes=nodes), 22)
    (job,) = status_json(session.snapshot, session.findings)["jobs"]
    assert (job["source"], job["simulated"], job["straggler"], job["overlapped_pct"]) == ("nccl", True, 5, 0)
    rows = {(row["name"], row["ranks"][0]): row for row in job["collectives"]}
    held_up, across = rows["AllReduce", 4], rows["ReduceScatter", 0]
    assert (held_up["bytes"], held_up["calls_per_s"]) == (64_000_000, approx(192))
    assert held_up["bus_bytes_per_s"] == approx(ALL_REDUCE_BYTES_PER_S, rel=0.01)
    assert held_up["link_bytes_per_s"] == 18 * 25e9
    assert across["bus_bytes_per_s"] == approx(800e6 / 1.3e-3 * (1 - 1 / (2 * nodes)), rel=0.01)
    assert across["link_bytes_per_s"] == (450e9 if nodes == 1 else None)
    assert rows["AllReduce", 0]["wait_pct"] == approx(0, abs=0.01)
    assert {"rank": 0, "peer": 1, "via": "p2p"} in job["transports"]


def test_a_link_that_is_down_lowers_what_its_communicators_could_carry():
    (job,) = job_rows(simulate(structs.replace(HEALTHY, failed_link=(1, 3)), 6).snapshot)
    capacities = {row.ranks[0]: row.link_bytes_per_s for row in job.collectives if row.name == "AllReduce"}
    assert capacities == {0: 17 * 25e9, 4: 18 * 25e9}


def test_the_panes_views_show_collectives_traffic_and_paths():
    session = simulate(NCCL, 12)
    calls, traffic = (drawn(RanksPane, session, 100, 20, keys=[key]) for key in "ct")
    assert re.search(r"AllReduce +4-7 +64.0 MB +NVLS/SIMPLE +192 +\d+% +\d+% +369 GB/s +450 GB/s", calls)
    assert "100% inside a node" in traffic and "GPU to GPU  0↔1 0↔3 0↔4" in traffic


def test_a_hang_starts_from_the_ranks_that_wait_for_the_absent_one():
    finding = findings(simulate("nccl-hang", 6))["rank-stalled"]
    assert finding.summary == "3 ranks in AllReduce 11,521 of 64.0 MB for 36 s; rank 6 has not entered it."
    assert "Ranks 0-3: in ReduceScatter 961 of 800 MB for 36 s, waiting for ranks 4-7." in finding.evidence


def test_ranks_that_spend_the_whole_window_in_one_call_show_it_among_the_collectives():
    (job,) = job_rows(simulate("nccl-hang", 12).snapshot)
    rows = {(row.name, row.ranks[0]): row for row in job.collectives}
    held_up = rows.pop(("AllReduce", 4))  # three of its four members wait for rank 6
    assert (held_up.time_pct, held_up.wait_pct) == approx((75, 75))
    assert (held_up.calls_per_s, held_up.bytes, held_up.bus_bytes_per_s) == (0, 64_000_000, None)
    assert set(rows) == {("ReduceScatter", rank) for rank in range(4)}


def test_a_rank_that_has_launched_the_collective_is_held_up_on_its_gpu():
    def launched_by_all(message):
        if not (isinstance(message, Sample) and message.ranks.launched):
            return message
        rows = list(message.ranks.launched)
        rows[6 * 12 + 2] += 1  # the sequence in the first of rank 6's two rows
        return structs.replace(message, ranks=structs.replace(message.ranks, launched=tuple(rows)))

    finding = findings(changed("nccl-hang", launched_by_all, 6))["rank-stalled"]
    assert "On rank 6 it has been launched, but earlier work on the GPU holds it up." in finding.evidence


def test_waiting_beside_other_kernels_is_no_loss():
    def always_computing(message):
        if not isinstance(message, Sample):
            return message
        counters, step = list(message.kernels.counters), len(TRACE_COUNTERS)
        counters[1::step] = map(sum, zip(counters[0::step], counters[3::step], strict=True))
        return structs.replace(message, kernels=structs.replace(message.kernels, counters=tuple(counters)))

    session = changed(NCCL, always_computing)
    (job,) = job_rows(session.snapshot)
    assert job.overlapped_pct == approx(job.imbalance_pct, abs=0.1) and job.imbalance_pct > 20
    assert "rank-imbalance" not in findings(session)
    assert "beside work" in drawn(RanksPane, session, 100, 20).splitlines()[0]


def test_without_kernels_all_waiting_counts_and_the_finding_says_so():
    def without_kernels(message):
        return structs.replace(message, kernels=None) if isinstance(message, Layout | Sample) else message

    session = changed(NCCL, without_kernels)
    assert job_rows(session.snapshot)[0].overlapped_pct is None
    assert "All waiting counts as lost" in findings(session)["rank-imbalance"].evidence


def test_without_the_probes_times_the_kernels_estimate_takes_over_and_the_pane_says_why():
    def untimed(message):
        if isinstance(message, Layout) and message.ranks:
            notes = ((message.ranks.ranks[0].job, "NCCL repeats old times"),)
            return structs.replace(message, ranks=structs.replace(message.ranks, nccl_notes=notes))
        if not isinstance(message, Sample):
            return message
        times = tuple(UNKNOWN if column % 3 else us for column, us in enumerate(message.ranks.times))
        return structs.replace(message, ranks=structs.replace(message.ranks, times=times))

    session = changed(NCCL, untimed)
    (job,) = job_rows(session.snapshot)
    assert (job.source, type(job.timing), job.straggler) == ("nccl", NcclKernels, 5)
    assert "NCCL repeats old times, so waiting is estimated" in drawn(RanksPane, session, 100, 20)


def test_idle_links_with_nccls_log_give_a_fact_and_without_it_the_advice_to_log():
    def without_logs(message):
        if isinstance(message, Layout) and message.ranks:
            return structs.replace(message, ranks=structs.replace(message.ranks, nccl_logs=()))
        return message

    idle = structs.replace(HEALTHY, links_idle=True)
    fact, guess = (
        findings(s)["nvlink-unused"] for s in (simulate(idle, 12), changed(idle, without_logs, 12))
    )
    assert fact.summary.startswith(
        "NCCL sends between GPUs 0 and 1 through host memory, though 18 NVLinks join them"
    )
    assert "--nccl-log" in guess.advice and "--nccl-log" not in fact.advice


def test_reports_and_comparisons_have_the_collectives():
    (log, summary), (_, against) = summed_up(NCCL), summed_up(structs.replace(HEALTHY, ranks=2))
    assert re.search(r"AllReduce +64.0 MB +\d+\.\d% +\d+\.\d% +369 GB/s", "\n".join(summary_lines(summary)))
    full = "\n".join(line for section in full_sections(summary) for line in section)
    assert re.search(r"AllGather +3,7 +800 MB +RING/SIMPLE +8.0 .* 333 GB/s +450 GB/s", full)
    assert "Paths, GPU to GPU: 0↔1" in full
    changes = compare(summary, against)
    text = "\n".join(line for section in comparison_sections(changes, ["a", "b"], True) for line in section)
    assert re.search(r"AllReduce 32.0 MiB\+, 4 ranks +369 GB/s +–", text)
    assert re.search(r"SendRecv 8.0 MiB\+, 2 ranks +– +229 GB/s", text)
    page = summary_page(summary, log.series, changes, "b")
    assert "NCCL collectives" in page and "NCCL bus bandwidth" in page


def test_prometheus_has_the_collectives_and_paths():
    session = simulate(HEALTHY, 12)
    text = exposition(session.snapshot, session.findings).decode()
    rates = re.findall(
        r'nvtop_py_nccl_bus_bytes_per_second\{below_bytes="67108864",.*"AllReduce".*\} (.*)', text
    )
    assert list(map(float, rates)) == approx([ALL_REDUCE_BYTES_PER_S] * 2, rel=0.01)
    assert 'nvtop_py_nccl_transport_info{job_id="slurm:4417.0",peer="1",rank="0",via="p2p"} 1.0' in text


def test_the_early_second_tick_has_its_share_of_nccl():
    """A collector's second tick comes after 0.15 s, which is less than one of the job's steps."""
    collector, session = simulated_collector(NCCL, Options()), Session()
    for age_s in (0, 0.15, 1.15, 2.15):
        messages = collector.tick(START_S + age_s, WALL_S + age_s)
        session.ingest(Arrival("sim-01", decode(encode(each)), START_S + age_s) for each in messages)
    shares = job_rows(session.snapshot)[0].timing.past_shares(10)
    assert shares[:, 0] == approx([0.35] * 3, abs=0.04)
