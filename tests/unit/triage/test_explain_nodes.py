"""Pasted hardware: link states, error counts, the topology matrix and Xids."""

from functools import partial

import pytest

from tests.support.pastes import each_line, explained, link_errors, link_status, topology, uuid, xid_line

ALL_UP = "u" * 12


@pytest.fixture
def explain(tmp_path, capsys):
    return partial(explained, tmp_path, capsys)


def found(report):
    return [
        (finding["id"], finding["severity"], finding["host"], finding["gpus"])
        for finding in report["findings"]
    ]


def on(host, text):
    return each_line(host + ": {}\n")(text)


@pytest.mark.parametrize(
    ("name", "states", "summary"),
    [
        ("Tesla V100-SXM2-32GB", ["uunuuu", "uuuuuu"], "link 2 of GPU 0"),
        ("NVIDIA Z900", [ALL_UP, ALL_UP, "uuuuunuuuuuu"], "link 5 of GPU 2"),
        ("NVIDIA A100-SXM4-80GB", [ALL_UP, "n" * 12], "links 0-11 of GPU 1"),
    ],
)
def test_a_link_that_should_be_up_is_down(explain, name, states, summary):
    (finding,) = explain(link_status(states, name))["findings"]
    assert (finding["id"], finding["severity"]) == ("nvlink-down", "critical")
    assert summary in finding["summary"]


@pytest.mark.parametrize(
    "text",
    [
        link_status([ALL_UP] * 8),
        link_status(["uuuunn" * 3] * 2, "NVIDIA H100 PCIe"),
        link_status(["uuuu", "uuuu", "nnnn"], "NVIDIA RTX A6000"),
        link_errors({}),
        topology(8, lambda a, b: 18),
        topology(4, lambda a, b: 4),
        topology(4, lambda a, b: 12 if (a, b) in ((0, 1), (2, 3)) else 0),
        topology(2, lambda a, b: 0),
        topology(1, None),
    ],
)
def test_healthy_hardware_gets_no_finding(explain, text):
    report = explain(text)
    assert report["nodes"][0]["gpus"] and report["findings"] == []


def test_a_link_that_was_up_in_an_earlier_reading_is_down(explain):
    readings = link_status(["uuuu"], "NVIDIA Z900"), link_status(["unuu"], "NVIDIA Z900")
    assert found(explain(*readings)) == [("nvlink-down", "critical", None, [0])]
    assert found(explain(readings[1])) == []


def test_a_gpu_with_fewer_links_to_the_switches_has_links_down(explain):
    (finding,) = explain(topology(8, lambda a, b: 16 if 3 in (a, b) else 18))["findings"]
    assert finding["summary"] == "NVLink is down on 2 links of GPU 3."
    assert "16 of 18" in finding["evidence"] and "'nvidia-smi nvlink -s'" in finding["evidence"]


def test_the_matrix_shows_that_a_gpu_without_links_should_have_them(explain):
    status = link_status([ALL_UP] * 3 + ["n" * 12], "NVIDIA Z900")
    assert found(explain(status)) == []
    report = explain(status, topology(4, lambda a, b: 0 if b == 3 else 12))
    assert found(report) == [("nvlink-down", "critical", None, [3])]
    assert "MIG" in report["notes"][0]


@pytest.mark.parametrize(
    ("text", "subject", "command"),
    [
        (topology(4, lambda a, b: 3 if b == 1 else 4), "GPUs 0-1: fewer links", "nvidia-smi nvlink -s"),
        (link_status([ALL_UP, "uuuuu"]), "GPU 1: some links are not listed", "status --check"),
        (link_status(["n" * 12] * 8), "GPUs 0-7: no NVLink is up", "status --check"),
        (link_errors({(1, 2, "CRC Errors"): 900}), "GPU 1, link 2: 900 errors", "nvidia-smi nvlink -e"),
        (link_status(["uuuu"], uuid=lambda _: "") * 2, "GPU 0: listed more than once", "one node at a time"),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 12",
            "20034, Fatal",
            "status --check",
        ),
    ],
)
def test_what_a_paste_cannot_settle_is_said_with_the_way_to_settle_it(explain, text, subject, command):
    report = explain(text)
    (note,) = report["notes"]
    assert subject in note and command in note and report["findings"] == []
    assert "no fault" not in explain(text, flags=())


def test_a_matrix_that_is_cut_short_is_filled_in_from_its_other_half(explain):
    cut = topology(8, lambda a, b: 18).split("GPU3\tNV18")[0].rpartition("8\tPXB")[0]
    report = explain(cut)
    assert [gpu["links_up"] for gpu in report["nodes"][0]["gpus"]] == [18] * 8 and found(report) == []


def test_error_counts_are_a_fault_only_if_they_rise(explain):
    old, new = (link_errors({(0, 1, "CRC Errors"): 70, (1, 3, "Replay Errors"): n}) for n in (5, 505))
    (finding,) = explain(old, new)["findings"]
    assert (finding["id"], finding["severity"]) == ("nvlink-errors", "warning")
    assert finding["evidence"] == "Link 3 of GPU 1: replay +500"
    assert found(explain(old, old)) == []
    backwards = explain(new, old)
    assert found(backwards) == [] and "earlier reading first" in backwards["notes"][0]


def test_blackwells_raw_errors_are_no_errors_but_its_symbol_errors_are(explain):
    counters = ("Symbol Errors", "Raw Errors Lane 0", "FEC Errors - 0", "Raw BER Total")
    before = link_errors({}, counters)
    noise = {(0, 0, counter): 10**9 for counter in counters[1:]}
    assert found(explain(before, link_errors(noise, counters))) == []
    after = link_errors({(1, 0, "Symbol Errors"): 40}, counters)
    assert found(explain(before, after)) == [("nvlink-errors", "warning", None, [1])]


def test_an_xid_names_its_gpu_by_address_and_makes_up_no_index_or_time(explain):
    lost, program = explain(xid_line(13, "5e") * 3 + xid_line(79))["findings"]
    assert (lost["id"], lost["severity"], lost["gpus"]) == ("gpu-errors", "critical", [])
    assert lost["summary"] == "The GPU at 0000:3b:00 reports Xid 79 (the GPU has fallen off the bus)."
    assert program["severity"] == "info" and "3 lines" in program["evidence"]
    assert "ago" not in lost["evidence"]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        (xid_line(48, prefix="Mar  4 05:06:07 gpu-17 kernel: "), "gpu-17"),
        (xid_line(48, prefix="2025-03-04T05:06:07+0000 gpu-17 kernel: [  5.1] "), "gpu-17"),
        (xid_line(48, prefix="gpu-17: [Tue Mar  4 05:06:07 2025] "), "gpu-17"),
        (xid_line(48, prefix="kernel: ") * 2, None),
        (xid_line(48, prefix="") * 2, None),
        (xid_line(48).lower(), None),
        ("NVRM: Xid (0000:3B:00): 48, An uncorrectable double bit error", None),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 48, pid='<unknown>'", None),
    ],
)
def test_xids_are_read_from_every_kind_of_kernel_log(explain, line, host):
    assert found(explain(line)) == [("gpu-errors", "critical", host, [])]


def test_an_xid_line_that_was_cut_is_named(explain):
    report = explain(xid_line(13) + xid_line(79)[:40])
    assert len(report["findings"]) == 1 and "left out (line 2)" in report["notes"][0]


@pytest.mark.parametrize(
    ("words", "severity"), [(["Nonfatal"], "warning"), (["Fatal", "Nonfatal"], "critical")]
)
def test_a_link_error_that_the_driver_calls_fatal_is_critical(explain, words, severity):
    log = "".join(f"NVRM: Xid (PCI:0000:dc:00): 145, RLW_RXPIPE {word} XC0 i0 Link 02\n" for word in words)
    assert found(explain(log)) == [("gpu-errors", severity, None, [])]


def test_an_xid_gets_its_gpus_index_from_another_paste(explain):
    log = f"[ 812.0] NVRM: GPU at PCI:0000:3b:00: {uuid(1)}\n" + xid_line(74)
    (finding,) = explain(log, link_status([ALL_UP] * 2))["findings"]
    assert finding["gpus"] == [1] and finding["summary"].startswith("GPU 1 reports Xid 74")


def test_nodes_are_judged_apart(explain):
    sick = link_status([ALL_UP, "n" + ALL_UP[1:]])
    healthy = link_status([ALL_UP] * 2, uuid=lambda gpu: uuid(gpu + 8))
    assert found(explain(on("n1", sick) + on("n2", healthy))) == [("nvlink-down", "critical", "n1", [1])]
    assert found(explain(healthy, sick)) == [("nvlink-down", "critical", "unnamed node 2", [1])]


def test_output_without_a_host_joins_the_only_named_node(explain):
    report = explain(on("n1", link_status([ALL_UP] * 2)), topology(2, lambda a, b: 12))
    (node,) = report["nodes"]
    assert (node["host"], node["gpus"][0]["nvlinks_to"]) == ("n1", {"1": 12})
    assert "taken to be from n1" in report["notes"][0]


def test_a_lone_v100_with_five_links_is_an_open_question(explain):
    report = explain(link_status(["uunuuu"], "Tesla V100-SXM2-32GB"))
    assert (report["findings"], "part of a board" in report["notes"][0]) == ([], True)


def test_hosts_are_listed_in_order_however_they_answered(explain):
    text = explain("".join(on(f"node{n}", link_status([ALL_UP])) for n in (10, 2, 1)), flags=())
    assert [line.split()[0] for line in text.splitlines()[1:4]] == ["node1", "node2", "node10"]
