import re
from functools import partial

import pytest

from nvtop_py.triage.explain.traced_kernels import gpu_model
from tests.support.pastes import STENCIL, TRACE_HEADER, explained, trace_csv, trace_rows, trace_table


@pytest.fixture
def explain(tmp_path, capsys):
    return partial(explained, tmp_path, capsys)


def european(text):
    return re.sub(r"(?<=\d)[.,](?=\d)", lambda mark: {".": ",", ",": "."}[mark[0]], text)


FORMS = {
    "table": trace_table(),
    "boxed table": "\n".join(
        f"| {re.sub('  +', ' | ', line.strip())} |" for line in trace_table().splitlines()
    ),
    "European table": european(trace_table()),
    "CSV": trace_csv(),
    "TSV": trace_csv(separator="\t"),
    "CSV saved by pandas": re.sub(r"(?<=,)\d+(?=,)", r"\g<0>.0", trace_csv()),
    "CSV with other titles, in another order": "\n".join(
        ";".join(map(str, row[::-1])) for row in ([title.upper() for title in TRACE_HEADER], *trace_rows())
    ),
    "European CSV": european(trace_csv(separator=";")),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_kernel_gets_its_grid_bound_and_waves(explain, form):
    tally, stencil = explain(FORMS[form])["kernels"]
    assert (tally["name"], tally["grid"], tally["block"]) == ("tally", [2, 4, 1], [32, 4, 1])
    assert (tally["calls"], tally["time_s"], tally["sms_at_most"]) == (2, 0.004, 8)
    # 48 KiB and the driver's 1 KiB fit three times in an A100's 164, so 108 SMs hold 324 blocks.
    assert (stencil["name"], stencil["sms_at_most"], stencil["waves"]) == (STENCIL, 108, 4)
    assert (stencil["occupancy_pct"], stencil["limiter"]) == (37.5, "shared memory")


@pytest.mark.parametrize(
    ("flags", "sms_at_most", "waves"),
    [
        ((), None, None),
        (("--sms", "54"), 54, None),
        (("--cc", "8.0"), None, None),
        (("--sms=54", "--cc=sm_80"), 54, 8),
    ],
)
def test_what_neither_name_nor_flags_give_stays_unknown(explain, flags, sms_at_most, waves):
    report = explain(trace_table(trace_rows("Graphics Device (0)")), flags=("--json", *flags))
    stencil = report["kernels"][1]
    assert (stencil["blocks"], stencil["sms_at_most"], stencil["waves"]) == (1296, sms_at_most, waves)
    assert bool(report["notes"]) == (waves is None)


def test_a_flag_overrides_the_name(explain):
    assert explain(trace_csv(), flags=("--json", "--sms", "14"))["kernels"][1]["sms_at_most"] == 14


def test_an_old_trace_gives_shared_memory_in_bytes(explain):
    header = [
        "Start(sec)",
        "Duration(nsec)",
        *TRACE_HEADER[2:10],
        "StcSMem",
        "DymSMem",
        "Bytes",
        "Device",
        "Ctx",
        "Strm",
        "Name",
    ]
    row = [
        "0.250000",
        9000,
        60,
        160,
        1,
        1,
        256,
        1,
        1,
        16,
        49152,
        0,
        "",
        "Tesla V100-SXM2-16GB (0)",
        1,
        7,
        "scan",
    ]
    (kernel,) = explain(trace_table([row], header))["kernels"]
    assert (kernel["shared_bytes"], kernel["waves"], kernel["time_s"]) == (49152, 1, 9e-6)


def test_a_row_that_was_cut_off_is_counted_not_guessed(explain):
    report = explain(trace_table() + "9,000,000  5,000  1,300  64  1  1  12")
    assert len(report["kernels"]) == 2 and "incomplete rows" in report["notes"][0]


def test_the_rows_of_the_next_report_are_no_kernels(explain):
    summary = "\nPID TID DevId Count QCount TAvg (ns) TMed (ns)\n" + "12 " * 20 + "tally\n"
    report = explain(trace_table() + summary)
    assert (len(report["kernels"]), report["notes"]) == (2, [])


def test_a_trace_of_copies_alone_is_refused(explain):
    assert "no whole row of a kernel" in explain(trace_table(trace_rows()[:1]))


@pytest.mark.parametrize("flag", ["--sms=0", "--cc=6.1", "--cc=ampere"])
def test_impossible_limits_are_refused(explain, flag):
    assert "is no" in explain(trace_csv(), flags=(flag,))


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA H100 80GB HBM3", (132, (9, 0))),
        ("NVIDIA H100 PCIe", (114, (9, 0))),
        ("NVIDIA H100", (None, (9, 0))),
        ("A100-PCIE-40GB", (108, (8, 0))),
        ("NVIDIA A10", (72, (8, 6))),
        ("NVIDIA RTX A1000", (None, (8, 6))),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", (None, (8, 0))),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (None, (8, 9))),
        ("NVIDIA GeForce RTX 3080", (None, (8, 6))),
        ("Quadro RTX 6000", (72, (7, 5))),
        ("Quadro RTX 4000", (None, (7, 5))),
        ("NVIDIA RTX 4000 Ada Generation", (None, (8, 9))),
        ("NVIDIA RTX 6000 Ada Generation", (142, (8, 9))),
        ("Tesla P100-PCIE-16GB", (None, None)),
    ],
)
def test_a_name_gives_only_the_limits_that_it_settles(name, model):
    assert gpu_model(name) == model


@pytest.mark.parametrize(("separator", "point"), [(",", "."), (";", ",")])
def test_numbers_with_an_exponent_are_read(tmp_path, capsys, separator, point):
    text = (
        trace_csv(separator=separator).replace("0.049", f"1{point}6E-02").replace("1500000", f"1{point}5E+06")
    )
    stencil = explained(tmp_path, capsys, text)["kernels"][1]
    assert (stencil["shared_bytes"], stencil["time_s"]) == (16 * 1024, 0.0015)
