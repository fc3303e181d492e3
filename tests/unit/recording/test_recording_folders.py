"""Folders of files, one from each node, whose clocks may differ."""

import shutil

import pytest
from msgspec import structs

from nvtop_py.model.messages import Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.model.ranks import RankInfo, RankLayout
from nvtop_py.recording.recording import Recording
from nvtop_py.transport.stream import Arrival
from tests.support.commands import report
from tests.support.recordings import write_recording
from tests.support.simulation import SCENARIOS, START_S, WALL_S, arrivals


def write_node(folder, name, ahead_s, seconds, joined_s=None, started_s=None, file=None):
    """`seconds`, and the times of the job, are true times. The node's clock is `ahead_s` wrong."""
    boot_s, wall_s = 500 * len(name), WALL_S + ahead_s
    ranks = RankLayout((RankInfo("job", joined_s=boot_s + joined_s),)) if joined_s is not None else None
    process = ProcessInfo(1, job="job", rank=0, started_wall_s=started_s and wall_s + started_s)
    opening = [Hello(1, "0", name, name), Layout(ranks=ranks, processes=ProcessLayout((process,)))]
    heard = [Arrival(name, message, seconds[0]) for message in opening]
    heard += [Arrival(name, Sample(boot_s + second, wall_s + second), second) for second in seconds]
    return write_recording(folder / f"{file or name}.jsonl.zst", heard, offset_s=wall_s)


def first_samples_s(recording):
    samples = [arrival for arrival in recording.read() if isinstance(arrival.message, Sample)]
    return {arrival.node: round(arrival.viewer_s, 2) for arrival in reversed(samples)}


@pytest.mark.parametrize("landmark", ["joined_s", "started_s"])
def test_nodes_whose_clocks_differ_line_up_by_their_job(tmp_path, landmark):
    write_node(tmp_path, "a", 0, range(10, 20), **{landmark: 5})
    write_node(tmp_path, "bb", 3600, range(13, 20), **{landmark: 5})
    write_node(tmp_path, "ccc", -240, range(11, 20), **{landmark: 5})
    recording = Recording(tmp_path)
    assert first_samples_s(recording) == {"a": 0, "bb": 3, "ccc": 1}
    assert (recording.end_s, recording.wall_s) == pytest.approx((9, WALL_S + 10), abs=0.01)
    assert "bb's by 60 min" in recording.warnings[0]


def test_a_node_that_was_launched_late_is_not_taken_for_a_wrong_clock(tmp_path):
    write_node(tmp_path, "a", 0, range(1, 40), joined_s=21, started_s=1)
    write_node(tmp_path, "bb", 0, range(20, 40), joined_s=21.3, started_s=20)
    recording = Recording(tmp_path)
    assert (first_samples_s(recording), recording.warnings) == ({"a": 0, "bb": 19}, [])


def test_later_files_of_a_node_follow_its_first_with_the_same_correction(tmp_path):
    write_node(tmp_path, "a", 0, range(50), joined_s=0)
    write_node(tmp_path, "bb", 600, range(10), joined_s=0)
    write_node(tmp_path, "bb", 600, range(40, 50), file="bb.2")
    times_s = [
        a.viewer_s for a in Recording(tmp_path).read(20) if a.node == "bb" and type(a.message) is Sample
    ]
    assert times_s == pytest.approx(range(40, 50), abs=0.01)


def test_other_files_in_the_folder_are_passed_over_and_an_empty_recording_is_named(tmp_path):
    write_node(tmp_path, "a", 0, range(5))
    (tmp_path / "slurm-1.out").write_text("step 1 of 10\n")
    (tmp_path / "b.jsonl.zst").touch()
    (warning,) = Recording(tmp_path).warnings
    assert "b.jsonl.zst is empty" in warning


def test_two_files_of_one_host_at_one_time_stay_apart(tmp_path):
    shutil.copy(write_node(tmp_path, "a", 0, range(5)), tmp_path / "other.jsonl.zst")
    assert set(first_samples_s(Recording(tmp_path))) == {"a", "a (other)"}


def by_clock(message, ahead_s):
    if isinstance(message, Sample):
        return structs.replace(message, wall_s=message.wall_s + ahead_s)
    if isinstance(message, Layout) and message.ranks:
        ranks = tuple(structs.replace(rank, joined_s=START_S - 50) for rank in message.ranks.ranks)
        return structs.replace(message, ranks=structs.replace(message.ranks, ranks=ranks))
    return message


def test_a_folder_gives_the_report_of_one_file_with_all_its_nodes(tmp_path):
    heard = list(arrivals(structs.replace(SCENARIOS["straggler"], nodes=2, slow_rank=13), 20))
    (tmp_path / "nodes").mkdir()
    for node, ahead_s in (("sim-01", 0), ("sim-02", 900)):
        own = [a._replace(message=by_clock(a.message, ahead_s)) for a in heard if a.node == node]
        write_recording(tmp_path / "nodes" / node, own, offset_s=WALL_S - START_S + ahead_s)
    together, apart = report(write_recording(tmp_path / "one", heard)), report(tmp_path / "nodes")
    assert (apart["jobs"], apart["links"]) == (together["jobs"], together["links"])
    assert (apart["jobs"][0]["straggler"], apart["recorded_s"]) == (13, pytest.approx(20, abs=0.01))
