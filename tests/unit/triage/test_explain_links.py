import re
from functools import partial

import pytest

from nvtop_py.cli.main import main
from tests.support.pastes import each_line, explained, link_reading, uuid


@pytest.fixture
def explain(tmp_path, capsys):
    return partial(explained, tmp_path, capsys)


def reading(kib, **shape):
    return link_reading(lambda gpu, link: kib, **shape)


def sent(report):
    return {(link["gpu"], link["link"]): link["tx_bytes"] for link in report["links"]}


def test_bytes_are_the_difference_in_kib_for_each_gpu_link_and_direction(explain):
    after = link_reading(lambda gpu, link: 100 + 10 * gpu + link, gpus=(0, 1))
    report = explain(reading(100, gpus=(0, 1)), after)
    assert sent(report) == {(0, 0): 0, (0, 1): 1024, (1, 0): 10240, (1, 1): 11264}
    assert [link["rx_bytes"] for link in report["links"]] == [0, 2048, 20480, 22528]
    assert report["findings"] == []


def test_counters_that_stand_still_give_nvlink_unused(explain):
    (finding,) = explain(reading(5, links=(0, 11)) + "after the run:\n" + reading(5, links=(0, 11)))[
        "findings"
    ]
    assert finding["id"] == "nvlink-unused"
    assert "No listed link moved a byte" in finding["summary"] and "links 0,11" in finding["evidence"]


def test_what_is_in_only_one_reading_is_left_out_and_named(explain):
    report = explain(reading(1, gpus=(0, 1), links=(0, 1, 2)), reading(2, gpus=(1,), links=(0, 2)))
    assert sent(report) == {(1, 0): 1024, (1, 2): 1024}
    assert [note.split(":")[0] for note in report["notes"]] == ["GPU 1, link 1", "GPU 0"]


def test_of_three_readings_the_first_and_last_are_compared(explain):
    assert sent(explain(reading(1), reading(3), reading(11)))[0, 0] == 10240


def test_readings_that_a_reply_quotes_again_count_once(explain):
    assert sent(explain((reading(1) + reading(3)) * 2))[0, 0] == 2048


def test_a_gpu_that_a_container_renumbers_is_paired_by_uuid(explain):
    on_host = link_reading(lambda gpu, link: 100 * gpu, gpus=(0, 5))
    assert sent(explain(on_host, reading(501, uuid=lambda gpu: uuid(5))))[0, 0] == 1024


@pytest.mark.parametrize("masked", ["", "GPU-xxxx", uuid(0)])
def test_masked_uuids_pair_by_index(explain, masked):
    texts = (link_reading(lambda gpu, _, n=n: n * gpu, (0, 1), (0,), uuid=lambda _: masked) for n in (1, 2))
    assert sent(explain(*texts)) == {(0, 0): 0, (1, 0): 1024}


def test_a_reset_counter_is_unknown_not_zero(explain):
    report = explain(reading(50), link_reading(lambda gpu, link: [3, 60][link]))
    assert sent(report) == {(0, 0): None, (0, 1): 10240}
    assert "went down" in report["notes"][0]


def test_a_count_that_the_paste_cut_short_is_unknown(explain):
    report = explain(reading(10), reading(5000)[: -len("00 KiB\n")])
    assert (report["links"][1]["tx_bytes"], report["links"][1]["rx_bytes"]) == (4990 * 1024, None)


def test_raw_readings_say_that_idle_links_count_too(explain):
    report = explain(reading(1, kind="Raw"), reading(900, kind="Raw"))
    assert report["links"][0]["counter"] == "raw" and "idle link still counts" in report["notes"][0]


def test_payload_decides_when_both_kinds_were_read_twice(explain):
    report = explain(reading(1) + reading(1, kind="Raw"), reading(1) + reading(900, kind="Raw"))
    assert [finding["id"] for finding in report["findings"]] == ["nvlink-unused"]


def test_a_forum_that_joins_all_lines_does_no_harm(explain):
    assert sent(explain((reading(1) + reading(2)).replace("\n", " "))) == {(0, 0): 1024, (0, 1): 1024}


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        ([reading(1, gpus=(0, 1))], "only one NVLink reading of 2 GPUs"),
        ([reading(1), reading(2, kind="Raw")], "cannot be paired with a raw one"),
        ([reading(1) + reading(2, kind="Raw")], "cannot be paired with a raw one"),
        ([reading(9), reading(2)], "give the earlier reading first"),
        ([reading(1), reading(2, uuid=lambda gpu: uuid(7))], "of different GPUs"),
        ([reading(1, links=(0,)), reading(2, links=(1,))], "no link in common"),
        ([re.sub(r"\d+ KiB", "N/A", reading(1) * 2)], "N/A"),
        ([re.sub(r"GPU \d.*", "", reading(1, gpus=(0, 1)) * 2)], "no 'GPU N:' line"),
    ],
)
def test_readings_that_cannot_be_paired_are_refused_with_the_reason(explain, texts, said):
    assert said in explain(*texts)


def test_a_file_is_not_compared_with_itself(tmp_path, capsys):
    (path := tmp_path / "once.txt").write_text(reading(1))
    assert main(["explain", str(path), str(path)]) == 1
    assert "given twice" in capsys.readouterr().err


def two_nodes(first_kib, second_kib, labels, second_uuid):
    first, second = reading(first_kib), reading(second_kib, uuid=lambda gpu: second_uuid)
    return each_line(labels[0] + "{}\n")(first) + each_line(labels[1] + "{}\n")(second)


@pytest.mark.parametrize(
    ("labels", "second_uuid", "hosts"),
    [
        (("n1: ", "n2: "), uuid(9), ["n1", "n2"]),
        (("n1: ", "n2: "), uuid(0), ["n1", "n2"]),  # masked alike
        (("", ""), uuid(9), ["unnamed node 1", "unnamed node 2"]),
    ],
)
def test_gpu_0_of_two_nodes_is_two_gpus(explain, labels, second_uuid, hosts):
    texts = two_nodes(1, 5, labels, second_uuid), two_nodes(1001, 5, labels, second_uuid)
    report = explain(*texts)
    sent_bytes = [(link["host"], link["tx_bytes"]) for link in report["links"]]
    assert sent_bytes == [(hosts[0], 1024000)] * 2 + [(hosts[1], 0)] * 2
    assert [(finding["id"], finding["host"]) for finding in report["findings"]] == [
        ("nvlink-unused", hosts[1])
    ]
    assert explain(*texts, flags=()).count(" sum ") == 2
