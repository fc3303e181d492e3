"""What every kind of paste has in common, and the real outputs in the captures."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvtop_py.core.errors import UserError
from nvtop_py.triage.explain.explanation import explain
from nvtop_py.triage.explain.explanation_text import explanation_sections
from nvtop_py.triage.explain.pasted import Paste, clean_lines
from tests.support import pastes
from tests.support.pastes import MANGLINGS, explained, imb_table, link_reading, osu_table, smooth_us
from tests.support.requirements import capture

SAMPLES = {
    "links": link_reading(lambda *_: 7, (0, 1)) + link_reading(lambda gpu, link: 7 + gpu + link, (0, 1)),
    "IMB": imb_table("PingPong")
    + imb_table("Allreduce", lambda size: smooth_us(size) * (9 if size > 512 else 1), 8),
    "OSU": osu_table("Latency", "Latency (us)", lambda size: [f"{smooth_us(size):.2f}"]),
    "trace": pastes.trace_table(),
    "CSV": pastes.trace_csv(),
    "status": pastes.link_status(["u" * 12, "uunuuuuuuuuu"]),
    "errors": pastes.link_errors({}) + pastes.link_errors({(1, 2, "Recovery Errors"): 3}),
    "topology": pastes.topology(4, lambda a, b: 10 if b == 3 else 12),
    "Xids": pastes.xid_line(79) + pastes.xid_line(13, "5e"),
    "nccl-tests": pastes.nccl_table(wrong=lambda size: 2 * (size == 64)),
    "NCCL log": pastes.nccl_log("Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"),
    "watchdog": "".join(map(pastes.watchdog, (0, 1, 3))),
    "p2p": pastes.p2p_test(lambda *_: 4.0),
}


def substance(report):
    """All but the line numbers and hosts."""
    tables = [(table["benchmark"], table["ranks"], table["timings"]) for table in report["benchmarks"]]
    summaries = [finding["summary"] for finding in report["findings"]]
    links = [link | {"host": None} for link in report["links"]]
    gpus = [node["gpus"] for node in report["nodes"]]
    copies = [copy | {"host": None} for copy in report["peer_copies"]]
    return links, report["kernels"], tables, gpus, report["transports"], copies, summaries, report["notes"]


@pytest.mark.parametrize("mangling", MANGLINGS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_mangled_paste_reads_like_a_clean_one(tmp_path, capsys, kind, mangling):
    clean = substance(explained(tmp_path, capsys, SAMPLES[kind]))
    assert any(clean)
    assert substance(explained(tmp_path, capsys, MANGLINGS[mangling](SAMPLES[kind]))) == clean


@pytest.mark.parametrize("ending", ["\r", "\r\n", "\r\r\n"])
def test_empty_lines_count_in_line_numbers_with_any_line_ending(ending):
    assert clean_lines(ending.join(["first", "", "", "fourth"])) == ["first", "", "", "fourth"]


def test_one_paste_can_hold_every_kind(tmp_path, capsys):
    report = explained(tmp_path, capsys, "\n".join(SAMPLES.values()))
    assert [len(report[key]) for key in ("links", "benchmarks", "kernels", "nodes", "transports")] == [
        4,
        4,
        2,
        1,
        1,
    ]
    assert [len(table["timings"]) for table in report["benchmarks"]] == [22, 22, 21, 18]
    assert [note[:13] for note in report["notes"]] == ["An Xid may be"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty; expected two readings"),
        ("GPU 0: NVIDIA A100 (UUID: )\n Link 0, P2P is supported: true\n", "expected two readings"),
        ("\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n", "expected two readings"),
        ("Link 4: <inactive>\nLink 4: <inactive>\n", "no 'GPU N:' line"),
        (pastes.nccl_table(sizes=()), "header of nccl-tests but no rows"),
        (b"\x1f\x8b\x08\x00\x00\x00\x07\x03", "is not text"),
    ],
)
def test_anything_else_is_refused_with_what_was_expected(tmp_path, capsys, content, said):
    assert said in explained(tmp_path, capsys, content)


def test_a_name_cannot_act_on_the_terminal(tmp_path, capsys):
    text = explained(tmp_path, capsys, pastes.trace_csv().replace("tally", "a\x07\x1bcb"), flags=())
    assert "a\\x07\\x1bcb" in text


@settings(max_examples=300)
@given(st.sampled_from(sorted(SAMPLES)), st.data())
def test_a_damaged_paste_is_read_or_refused_but_never_crashes(kind, data):
    words = SAMPLES[kind].split(" ")
    odd = st.sampled_from(
        ["", "0", "0.00", "-1", "9" * 15, "9" * 400, "nan", "²", "٣", ",", '"', "\n", "1e999"]
    )
    places = [place for place, word in enumerate(words) if word]
    for place in data.draw(st.lists(st.sampled_from(places), max_size=8)):
        words[place] = data.draw(odd)
    try:
        explanation = explain([Paste("paste", clean_lines(" ".join(words)))])
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert any(explanation_sections(explanation))


@pytest.fixture
def captured(tmp_path, capsys):
    return lambda *names: explained(
        tmp_path, capsys, *(capture(f"{name}.txt").read_bytes() for name in names)
    )


@pytest.mark.parametrize(
    ("name", "tables", "ids"),
    [
        ("imb_2019u5_pingpong", 1, ["placement-unknown"]),
        ("imb_2019u6_allreduce_2048", 1, []),
        ("imb_4.1_all", 17, ["placement-unknown"]),
        ("imb_2019u5_biband", 4, ["latency-inversion"]),
        ("osu_5.6.2_allreduce", 1, []),
        ("osu_5.6.2_mbw_mr", 1, []),
        ("osu_7.5_cuda_bibw_latency", 2, ["latency-inversion", "latency-inversion", "placement-unknown"]),
        (
            "imb_3.0_quoted_mail",
            2,
            ["latency-cliff", "latency-inversion", "timing-implausible", "placement-unknown"],
        ),
        ("nvlink_hpl_before_after", 0, ["nvlink-unused"]),
    ],
)
def test_each_capture_gives_its_findings(captured, name, tables, ids):
    report = captured(name)
    assert (len(report["benchmarks"]), [finding["id"] for finding in report["findings"]]) == (tables, ids)


@pytest.mark.parametrize(
    ("name", "place", "words"),
    [
        ("imb_3.0_quoted_mail", 0, ["Reduce_scatter", "32768 bytes", "65536 bytes"]),
        ("imb_3.0_quoted_mail", 1, ["Reduce_scatter", "131072 bytes", "262144 bytes"]),
        ("imb_3.0_quoted_mail", 2, ["Reduce_scatter", "from 4 to 256 bytes"]),
        ("imb_3.0_quoted_mail", 3, ["PingPong", "4194304 bytes"]),
        ("osu_7.5_cuda_bibw_latency", 0, ["Bi-Directional Bandwidth", "4096 bytes", "8192 bytes"]),
    ],
)
def test_evidence_from_the_captures_names_benchmark_and_sizes(captured, name, place, words):
    evidence = captured(name)["findings"][place]["evidence"]
    assert [word for word in words if word not in evidence] == []


def test_no_capture_of_healthy_hardware_gets_a_finding(captured):
    names = [path.stem for glob in ("topo_*", "nvlink_[se]_*") for path in capture(".").glob(glob)]
    assert len(names) == 14
    for report in map(captured, names):
        assert report["nodes"][0]["gpus"] and report["findings"] == []


def test_the_captured_link_readings_pair_or_are_refused(captured):
    before, during = "nvlink_gt_d_h800_before", "nvlink_gt_d_h800_training"
    assert captured(before, during)["links"][0]["tx_bytes"] == (1390774681 - 5863784) * 1024
    assert len(captured(before, "nvlink_gt_d_h800x8")["links"]) == 8
    assert "only one NVLink reading of 8 GPUs" in captured("nvlink_gt_d_h800x8")
    assert "cannot be paired with a raw one" in captured(during, "nvlink_gt_r_h800_training")
    assert "no rows" in captured("osu_5.6.2_cuda_ucx_noise")


def test_the_captured_dgemm_has_64_blocks_on_22_sms(captured):
    (kernel,) = captured("nsys_dgemm_default")["kernels"]
    assert (kernel["grid"], kernel["blocks"], kernel["sms_at_most"], kernel["sm_count"]) == (
        [4, 8, 2],
        64,
        22,
        22,
    )
