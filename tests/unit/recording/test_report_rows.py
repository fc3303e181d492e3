"""One row type for any window: the last seconds, a part of a recording, and the whole run."""

import json
import re
from pathlib import Path

import pytest
from pytest import approx

import nvtop_py
from nvtop_py.cli.main import main
from nvtop_py.core.columns import figure
from nvtop_py.core.wording import number
from nvtop_py.jobs import columns
from nvtop_py.model.messages import Event, Layout
from nvtop_py.ranks.rows import job_rows
from nvtop_py.reports.status_text import status_sections
from nvtop_py.widgets.panes.ranks.pane import RanksPane
from tests.support.job_json import job_json
from tests.support.job_stories import JobStory
from tests.support.recordings import simulated_recording, write_recording
from tests.support.simulation import WALL_S, arrivals, drawn, simulate, without_mpi

# Recordings of one real job of two ranks. In its first 300 steps rank 1 sleeps 40 ms before each Allreduce,
# and rank 0 20 ms. In the next 300 rank 0 sleeps 40 ms before each Barrier, and rank 1 4 ms.
# Two are named for the commit that made them. Beside each is its job as bec25d2 reported it.
RELEASED = Path(__file__).with_name("released")
PHASES = RELEASED / "phases.jsonl.zst"  # made while each rank had a core, so the sleeps give its times


def printed(capsys, *words):
    assert main(["report", *map(str, words)]) == 0
    return capsys.readouterr().out


def reported(capsys, *words):
    return json.loads(printed(capsys, *words, "--json"))


def assert_holds(found, released):
    """Everything that was released is still there. There may be more keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(found[key], value)
    elif isinstance(released, list):
        for pair in zip(found, released, strict=True):
            assert_holds(*pair)
    else:
        assert found == (approx(released) if isinstance(released, float) else released)


@pytest.mark.parametrize("commit", ["1a402a2", "bec25d2"])
def test_a_recording_of_an_earlier_release_gives_the_same_totals(capsys, commit):
    (job,) = reported(capsys, RELEASED / f"{commit}.jsonl.zst")["jobs"]
    assert_holds(job, json.loads((RELEASED / f"{commit}.json").read_text()))


@pytest.mark.parametrize(
    ("part", "function", "straggler", "waiting_pct"),
    [(["--from", "2s", "--to", "12s"], "Allreduce", 1, 25), (["--from", "14s"], "Barrier", 0, 45)],
)
def test_a_part_of_a_run_has_its_own_mpi_totals(capsys, part, function, straggler, waiting_pct):
    report = reported(capsys, PHASES, *part)
    (job,), (first_s, last_s) = report["jobs"], report["part_s"]
    assert job["elapsed_s"] == approx(last_s - first_s, abs=1.1)
    assert (job["straggler"], job["imbalance_pct"]) == (straggler, approx(waiting_pct, abs=1.5))
    longest = job["functions"][0]
    assert (longest["name"], longest["mean_s"]) == (function, approx(job["mpi_s"], rel=0.01))
    assert longest["calls"] == approx(2 * job["elapsed_s"] / 0.04, rel=0.05)
    assert job["read_bytes"] is None and "ends before the job did" not in report["verdict"]


def test_a_time_as_the_report_prints_it_is_that_far_from_the_start(capsys):
    assert reported(capsys, PHASES, "--from", "00:00:03")["part_s"][0] == 3
    assert main(["report", str(PHASES), "--from", "00:05:00"]) == 2
    assert "leave nothing" in capsys.readouterr().err


def test_two_parts_of_one_recording_can_be_compared(capsys):
    parts = "--from", "14s", "--against-from", "2s", "--against-to", "12s"
    changes = {row["name"]: row for row in reported(capsys, PHASES, *parts)["changes"]["totals"]}
    assert [changes["Imbalance share"][key] for key in ("value", "against")] == approx([45, 25], abs=1.5)
    text = printed(capsys, PHASES, *parts)
    assert re.search(r"^B: .* from 00:00:02 to 00:00:12$", text, re.M) and "not recorded" not in text


@pytest.mark.parametrize("timed_by", ["MPI probe", "NCCL probe", "NCCL kernels"])
def test_the_parts_of_a_run_add_up_to_what_was_watched(capsys, tmp_path, timed_by):
    heard = arrivals("nccl" if timed_by == "NCCL probe" else "straggler", 60)
    if timed_by == "NCCL kernels":
        heard = (one._replace(message=without_mpi(one.message)) for one in heard)
    path = write_recording(tmp_path / "run.zst", heard)
    ends = ("10", "30"), ("30", "60"), ("10", "60")
    early, late, both = (reported(capsys, path, "--from", first, "--to", last) for first, last in ends)
    assert [part["jobs"][0]["elapsed_s"] for part in (early, late, both)] == approx([20, 30, 50])
    for figure_of in (
        lambda part: part["jobs"][0]["mpi_s"],
        lambda part: part["kernels"][0]["time_s"],
        lambda part: part["kernels"][0]["calls"],
    ):
        assert figure_of(early) + figure_of(late) == approx(figure_of(both), rel=0.001)
    # Eight GPUs that are 99 % busy run kernels for about eight times the part's length.
    assert sum(kernel["time_s"] for kernel in both["kernels"]) == approx(8 * 50, rel=0.05)


def test_status_and_report_have_the_same_keys(tmp_path):
    path = simulated_recording(tmp_path / "run.zst", "nccl", 12)
    report, (*_, status) = nvtop_py.report(path), nvtop_py.replay(path)
    now, whole = status.jobs[0], report.jobs[0]
    gpu = status.nodes[0].gpus[0]
    pairs = [
        (now, whole),
        (now.ranks[0], whole.ranks[0]),
        (now.functions[0], whole.functions[0]),
        (gpu.links[0], report.links[0]),
        (gpu.kernels[0], report.kernels[0]),
    ]
    assert all(type(live) is type(total) for live, total in pairs) and isinstance(gpu, type(report.gpus[0]))
    assert (now.elapsed_s, now.mpi_s) == approx((5, 5 * now.mpi_pct / 100))
    assert report.gpus[0].power_w == approx(report.gpus[0].energy_j / 12, rel=0.1)  # the meter lags
    assert report.links[0].tx_bytes_per_s == approx(report.links[0].tx_bytes / 12)


def test_a_sampled_job_has_its_waiting_in_json():
    story = JobStory(2, source="sampled").waits([0], 0.7, 0).waits([1], 0.06, 0).watch(12)
    job = job_json(story.row)
    assert (job["imbalance_pct"], job["estimated_waiting_pct"]) == (None, approx(32))


def test_a_rank_has_its_memory_io_and_cores():
    layouts = (one.message for one in arrivals("healthy", 0) if isinstance(one.message, Layout))
    process = next(layout.processes for layout in layouts if layout.processes).processes[0]
    rank = job_rows(simulate("healthy", 12).snapshot)[0].rank_row(0)
    assert (rank.pid, rank.cores, rank.gpus) == (process.pid, f"{process.cores[0]}-{process.cores[-1]}", [0])
    assert 0 < rank.resident_bytes <= rank.peak_resident_bytes and 0 < rank.read_bytes_per_s < rank.read_bytes


def test_one_more_column_of_a_job_reaches_the_screen_the_text_and_the_page(capsys, tmp_path, monkeypatch):
    doubled = figure("twice the ranks", "", 4, lambda job: 2 * job.size, number)
    monkeypatch.setattr(columns, "JOB_COLUMNS", (*columns.JOB_COLUMNS, doubled))
    session, path = simulate("straggler", 12), simulated_recording(tmp_path / "run.zst", "straggler", 12)
    printed(capsys, path, "--html", tmp_path / "page.html")
    for text in (
        drawn(RanksPane, session, 120, 20),
        " ".join(line for lines in status_sections(session.snapshot, [], 5) for line in lines),
        printed(capsys, path),
        re.sub("<[^>]*>", " ", (tmp_path / "page.html").read_text()),
    ):
        assert re.search(r"[Tt]wice\s+the\s+ranks\s+16\b", text)


def test_a_report_says_what_it_left_out(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("nvtop_py.reports.summary.events.MAX_KEPT", 2)
    heard = list(arrivals("healthy", 12))
    marks = [heard[-1]._replace(message=Event("mark", WALL_S + 12, f"epoch {epoch}")) for epoch in range(5)]
    report = reported(capsys, write_recording(tmp_path / "run.zst", [*heard, *marks]))
    assert [entry["text"] for entry in report["timeline"] if entry["kind"] == "mark"] == [
        "epoch 3",
        "epoch 4",
    ]
    assert "left out, since there were too many: 3 of the earliest marks or Xids" in report["warnings"]
