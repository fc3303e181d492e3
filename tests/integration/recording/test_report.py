"""The summary's text, JSON and page, and comparisons, from recordings whose contents are known."""

import json
import math

import numpy as np
import pytest
from msgspec import structs
from playwright.sync_api import sync_playwright
from rich.cells import cell_len

from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, LinkInfo
from nvtop_py.model.messages import Event, Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample
from nvtop_py.model.ranks import NO_CALL, RankInfo, RankLayout, RankSample
from nvtop_py.reports.summary.time_series import MAX_POINTS, SERIES, TimeSeries
from nvtop_py.transport.stream import Arrival
from tests.support.commands import NVTOP_PY, nvtop_py, report, report_text
from tests.support.recordings import simulated_recording, write_recording
from tests.support.requirements import program
from tests.support.simulation import SCENARIOS, START_S, WALL_S, arrivals
from tests.support.terminal import Terminal

HOSTILE = '<script>alert(1)</script><img src=x onerror=alert(2)>\x1b[2J{{7*7}}訓練"'.replace("/", "|")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for name in ("underfilled", "healthy", "hpl", "hang"):
        simulated_recording(folder / name, name, 60)
    return folder


@pytest.fixture(scope="module")
def everything_wrong(folder):
    """Three nodes with long names, several faults, a hostile program name, and no end."""
    scenario = structs.replace(
        SCENARIOS["hpl"], program=(HOSTILE,), nodes=3, failed_link=(1, 3), underfilled_gpu=2, slow_rank=3
    )
    heard = [a._replace(node=f"a-very-long-node-name-{a.node}") for a in arrivals(scenario, 40)]
    heard.append(Arrival(heard[0].node, Event("exit", WALL_S + 40, code=137), START_S + 40))
    return write_recording(folder / "wrong", heard, closed=False)


def one_gpu(busy_pct, jobs_at, down_s=()):
    """A GPU at 200 W whose link 0 sends 1 GB a second, link 1 nothing, and link 2 has no counter."""
    gpu = GpuInfo(0, "GPU-0", "A100", links=tuple(map(LinkInfo, range(3))), link_counter="payload")
    yield Arrival("n", Hello(1, "0", "n", "boot"), START_S)
    yield Arrival("n", Layout(gpus=GpuLayout((gpu,), ("busy_pct", "power_w"))), START_S)
    for second in range(101):
        jobs = jobs_at(second)
        processes = tuple(
            ProcessInfo(
                len(job), command=(job,), job=job, gpus_held=("GPU-0",), started_wall_s=WALL_S + start_s
            )
            for job, start_s in jobs.items()
        )
        counts = (5 * 10**12 + second * 10**9, 7, 9, 9, -1, -1)
        gpus = GpuSample(
            (second,),
            (busy_pct(second), 200),
            link_states="udu" if second in down_s else "uuu",
            link_bytes=counts,
        )
        yield Arrival("n", Layout(processes=ProcessLayout(processes)), START_S + second)
        yield Arrival(
            "n", Sample(second, WALL_S + second, gpus, ProcessSample((0,) * len(jobs))), START_S + second
        )


def test_json_has_the_keys_that_are_promised(folder):
    summary = report(folder / "underfilled")
    (job,) = summary["jobs"]
    assert {"version", "jobs", "links", "findings", "verdict"} <= set(summary)
    assert {"id", "source", "mpi_pct", "imbalance_pct", "load_balance", "elapsed_s", "mpi_s"} <= set(job)
    assert {"rank", "host", "pid", "mpi_pct", "call"} <= set(job["ranks"][0])
    assert {"name", "calls", "mean_s", "bytes"} <= set(job["functions"][0])
    assert {"host", "gpu", "link", "tx_bytes", "rx_bytes"} <= set(summary["links"][0])
    assert {"id", "severity", "summary", "evidence", "advice", "start_s"} <= set(summary["findings"][0])
    assert (job["straggler"], job["imbalance_s"] > 0, summary["simulated"]) == (3, True, True)


def test_links_and_energy_count_from_the_start_and_a_link_without_a_counter_is_not_idle(tmp_path):
    summary = report(write_recording(tmp_path / "r", one_gpu(lambda second: 50, lambda second: {})))
    assert [(link["tx_bytes"], link["state"]) for link in summary["links"]] == [
        (100 * 10**9, "active"), (0, "idle"), (None, "unmeasured"),
    ]  # fmt: skip
    (gpu,) = summary["gpus"]
    assert (gpu["energy_j"], gpu["busy_pct"]) == pytest.approx((20_000, 50), rel=1e-3)
    assert (gpu["sm_active_pct"], gpu["in_job"], summary["jobs"]) == (None, False, [])


def test_only_what_happened_during_a_job_is_counted_though_it_was_noticed_late(tmp_path):
    def jobs_at(second):
        return {"train": 21} if 24 <= second < 50 else {"evaluate": 70} if 70 <= second < 80 else {}

    path = write_recording(tmp_path / "r", one_gpu(lambda second: 90 * (20 < second <= 50), jobs_at))
    train = report(path, "--only", "train")
    assert (train["links"][0]["tx_bytes"], train["gpus"][0]["in_job"]) == (30 * 10**9, True)
    assert (train["gpus"][0]["energy_j"], train["gpus"][0]["busy_pct"]) == pytest.approx((6000, 90), rel=1e-3)
    assert report(path)["links"][0]["tx_bytes"] == 60 * 10**9
    assert "it has train (train), evaluate" in nvtop_py("report", path, "--only", "x", status=1).stderr


@pytest.mark.parametrize(
    ("name", "findings", "verdict"),
    [
        ("healthy", set(), "Nothing else stands out"),
        ("hpl", {"nvlink-unused"}, "NVLink went unused"),
        ("underfilled", {"gpu-underfilled", "rank-imbalance"}, "loses most to small kernels"),
        (
            "hang",
            {"rank-stalled"},
            "; rank 6 has not arrived: it is working, in find_loss_scale (train.py:97).",
        ),
    ],
)
def test_each_story_gets_its_findings_and_its_verdict(folder, name, findings, verdict):
    summary = report(folder / name)
    assert {finding["id"] for finding in summary["findings"]} == findings
    assert verdict in summary["verdict"]


def test_a_finding_has_the_times_at_which_it_held(tmp_path):
    down_s = [*range(20, 31), *range(70, 76)]
    path = write_recording(tmp_path / "r", one_gpu(lambda second: 0, lambda second: {}, down_s))
    (finding,) = report(path)["findings"]
    assert (finding["id"], np.round(finding["spans_s"]).tolist()) == ("nvlink-down", [[20, 30], [70, 75]])


def test_a_hang_that_is_shorter_than_the_chosen_stall_time_is_no_finding(folder):
    assert "rank-stalled" not in {f["id"] for f in report(folder / "hang", "--stall", 1000)["findings"]}


def test_the_text_says_all_that_aps_does_and_more_on_one_screen(folder):
    text = report_text(folder / "hpl")
    for words in (
        "xhpl", "SIMULATED", "8 ranks on 1 node, 8 per node", "Elapsed", "MPI time",
        "waiting", "Load balance",
        "MPI-IO", "Allreduce", "written", "resident", "Threads", "Straggler", "SMs active ≤",
        "energy", "all stayed idle: GPUs 0-7 links 0-11", "grid 2048×64×1", "-00:01:00 nvlink-unused",
    ):  # fmt: skip
        assert words in text


def test_the_worst_of_runs_still_fits_80_by_24_and_its_names_stay_text(everything_wrong):
    lines = report_text(everything_wrong).splitlines()
    assert len(lines) <= 23
    assert max(map(cell_len, lines)) <= 80
    assert "killed by SIGKILL" in lines[0]
    full = report_text(everything_wrong, "--full")
    assert ("\x1b" in full, r"\x1b[2J" in full, full.count("NVLink, sent, received")) == (False, True, 24)


def test_a_comparison_shows_changed_times_traffic_and_grids(folder, tmp_path):
    def with_a_wider_grid(arrival):
        return arrival._replace(message=decode(encode(arrival.message).replace(b"[8,1,1]", b"[264,1,1]")))

    mended = structs.replace(SCENARIOS["underfilled"], slow_rank=None, failed_link=(1, 3))
    path = write_recording(tmp_path / "mended", map(with_a_wider_grid, arrivals(mended, 60)))
    summary = report(path, "--against", folder / "underfilled")
    changes, now, then = summary["changes"], summary["jobs"][0], summary["against"]["jobs"][0]
    (mpi,) = [change for change in changes["totals"] if change["name"] == "MPI time"]
    assert mpi["change_pct"] == pytest.approx(100 * (now["mpi_s"] / then["mpi_s"] - 1))
    assert mpi["change_pct"] < -50
    assert (changes["links"][0]["name"], changes["links"][0]["change_pct"]) == ("GPU 1 link 3", -100)
    assert (changes["new_findings"], "rank-imbalance" in changes["gone_findings"]) == (["nvlink-down"], True)
    text = report_text(path, "--against", folder / "underfilled")
    assert "A: grid 264×1×1, block 128×1×1, at most 132 SMs\n  B: grid 8×1×1" in text


def test_the_nccl_side_of_a_job_counts_links_only_while_that_job_ran(tmp_path):
    def with_nccl_side(arrival):
        if isinstance(layout := arrival.message, Layout) and layout.processes:
            ranks = RankLayout((RankInfo("train+nccl", source="nccl"),))
            return arrival._replace(message=structs.replace(layout, ranks=ranks))
        if isinstance(sample := arrival.message, Sample):
            ranks = RankSample("r", (sample.mono_s * 10**6, 0, 0), (NO_CALL, 0, -1, -1, 0, 0))
            return arrival._replace(message=structs.replace(sample, ranks=ranks))
        return arrival

    heard = one_gpu(lambda second: 90, lambda second: {"train": 21} if 24 <= second < 50 else {})
    path = write_recording(tmp_path / "r", map(with_nccl_side, heard))
    assert report(path, "--only", "train+nccl")["links"][0]["tx_bytes"] == 30 * 10**9


def test_a_run_against_itself_has_no_change(folder):
    changes = report(folder / "hpl", "--against", folder / "hpl")["changes"]
    assert {
        change["change_pct"] for part in ("totals", "functions", "links") for change in changes[part]
    } == {0}


def test_a_long_course_keeps_few_points_and_its_mean():
    series = TimeSeries()
    for second in range(1, 20_001):
        series.add(second, 1, np.full(len(SERIES), 100.0 * (second % 4 == 0)))
    points = series.points("busy_pct")
    assert MAX_POINTS / 4 < len(points) <= MAX_POINTS
    assert math.fsum((end - start) * value for start, end, value in points) == pytest.approx(25 * 20_000)


def test_a_page_replaces_no_file_unasked(folder):
    before = (folder / "hpl").read_bytes()
    assert (
        "--overwrite" in nvtop_py("report", folder / "underfilled", "--html", folder / "hpl", status=1).stderr
    )
    for sources in ([folder / "hpl"], [folder / "underfilled", "--against", folder / "hpl"]):
        refusal = nvtop_py("report", *sources, "--html", folder / "hpl", "--overwrite", status=1).stderr
        assert "the recording itself" in refusal
    assert (folder / "hpl").read_bytes() == before


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, path, width=1200):
    """The page with no network, and whatever it asked for or complained of."""
    page, noise = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page(), []
    for event in ("console", "pageerror", "dialog", "requestfailed"):
        page.on(event, lambda what: noise.append(what))
    page.on("request", lambda request: request.url == path.as_uri() or noise.append(request))
    page.goto(path.as_uri())
    return page, noise


def test_the_page_draws_its_charts_in_a_browser_with_no_network(browser, folder, tmp_path):
    nvtop_py("report", folder / "underfilled", "--html", tmp_path / "page.html", "--against", folder / "hpl")
    page, noise = opened(browser, tmp_path / "page.html")
    summary = report(folder / "underfilled")
    assert (noise, page.inner_text("#verdict")) == ([], summary["verdict"])
    assert [line.bounding_box()["width"] > 300 for line in page.locator(".chart .line").all()] == [True] * 12
    work, whole = (
        page.locator(f".ranks {part}").nth(3).bounding_box()["width"] for part in (".bar .work", ".bar")
    )
    assert 100 * work / whole == pytest.approx(100 - summary["jobs"][0]["ranks"][3]["mpi_pct"], abs=1)
    assert page.locator("#links td.active").count() == 8 * 18
    assert "8×1×1" in page.inner_text("#kernels")
    assert "not launched" in page.locator(".changes").last.inner_text()


def test_names_stay_text_on_the_page_and_it_fits_a_phone(browser, everything_wrong, tmp_path):
    nvtop_py("report", everything_wrong, "--html", tmp_path / "page.html")
    page, noise = opened(browser, tmp_path / "page.html", width=390)
    assert page.inner_text("h1").startswith(HOSTILE.replace("\x1b", r"\x1b"))
    assert (noise, page.locator("script, img").count(), page.locator("#links td.down").count() > 0) == (
        [],
        0,
        True,
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_replay_shows_the_live_screens_and_takes_the_players_keys(folder):
    with Terminal([*NVTOP_PY, "replay", str(folder / "hang")]) as terminal:
        terminal.wait_for("train.py")
        terminal.press("space", "0", "]", "]", ".", ".", ",")
        terminal.wait_for("paused 00:00:21")
        terminal.wait_for(lambda text: "✖═" in text or "▲═" in text)
        terminal.press("}")
        terminal.wait_for("rank 6 has not arrived")
        terminal.press("+", "+", "+", "space")
        terminal.wait_for("paused 00:01:00")
        terminal.press("q")
        assert (terminal.wait_exit(), terminal.restored) == (0, True)


def test_replay_as_json_has_one_line_a_tick_for_all_nodes(everything_wrong):
    ticks = [json.loads(line) for line in nvtop_py("replay", everything_wrong, "--json").stdout.splitlines()]
    assert [(round(tick["at_s"]), len(tick["nodes"])) for tick in ticks] == [
        (second, 3) for second in range(41)
    ]
    assert "add --json" in nvtop_py("replay", everything_wrong, status=1).stderr


def test_replay_as_json_keeps_a_name_whole_and_its_controls_off_the_terminal(tmp_path):
    name = "\x9b2J\u202e訓練\U0001f680"
    path = simulated_recording(tmp_path / "r", structs.replace(SCENARIOS["healthy"], program=(name,)), 1)
    line = nvtop_py("replay", path, "--json").stdout.splitlines()[-1]
    assert (line.isascii(), json.loads(line)["jobs"][0]["program"]) == (True, name)
