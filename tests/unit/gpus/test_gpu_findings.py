"""The rules about GPUs, and the ordinary states that must not set them off."""

import pytest
from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import SCENARIOS, Scenario
from nvtop_py.gpus import faults as gpu_faults
from nvtop_py.gpus import low_use as gpu_use
from nvtop_py.gpus.rows import gpu_rows
from nvtop_py.model.gpus import COUNTERS, GAUGES
from nvtop_py.model.kernels import KernelLayout
from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.simulation import WALL_S, arrivals, findings_of, simulate

RULES = (*gpu_faults.RULES, *gpu_use.RULES)
ONE_GPU = Scenario("", gpus=1, links=0, ranks=1)
TWO_GPUS = Scenario("", gpus=2, ranks=2)
IDLE = {"busy_pct": 0, "sm_active_pct": 0, "throttle_bits": 1}


def watched(seconds, planted=lambda second: {}, scenario=ONE_GPU, probed=True, info=None):
    """A simulated node whose first GPU has, at each second, the gauges and counters that are planted."""
    session = Session()
    for name, message, now_s in arrivals(scenario, seconds):
        if isinstance(message, Layout):
            message = edited_layout(message, probed, info)
        elif isinstance(message, Sample):
            figures = planted(round(message.wall_s - WALL_S))
            gpus = structs.replace(
                message.gpus,
                gauges=overwritten(message.gpus.gauges, GAUGES, figures),
                counters=message.gpus.counters and overwritten(message.gpus.counters, COUNTERS, figures),
            )
            if "xid" in figures:
                session.ingest(
                    [
                        Arrival(
                            name,
                            Event("xid", message.wall_s, "", scenario.gpu_uuid(0), figures["xid"]),
                            now_s,
                        )
                    ]
                )
            message = structs.replace(message, gpus=gpus, kernels=message.kernels if probed else None)
        session.ingest([Arrival(name, message, now_s)])
    assert [node.problem for node in session.snapshot.nodes.values()] == [None]
    return session


def overwritten(values, names, figures):
    return (
        tuple(figures.get(name, value) for name, value in zip(names, values, strict=False))
        + values[len(names) :]
    )


def edited_layout(layout, probed, info):
    if info and layout.gpus:
        first, *others = layout.gpus.gpus
        gpus = structs.replace(layout.gpus, gpus=(structs.replace(first, **info), *others))
        layout = structs.replace(layout, gpus=gpus)
    return layout if probed else structs.replace(layout, kernels=KernelLayout())


def found(session):
    return [(finding.id, finding.severity) for finding in findings_of(session, RULES)]


@pytest.mark.parametrize("scenario", ["healthy", "hpl", "failed-link", "straggler"])
def test_gpus_that_work_well_give_no_finding(scenario):
    assert found(simulate(scenario, 70)) == []


@pytest.mark.parametrize(("links", "words"), [(18, "8 blocks for 132 SMs"), (12, "8 blocks for 108 SMs")])
def test_an_underfilled_gpu_is_named_with_its_kernel_by_gpm_or_by_the_grids(links, words):
    scenario = structs.replace(SCENARIOS["healthy"], underfilled_gpu=2, links=links)
    assert found(simulate(scenario, 9)) == []
    (finding,) = findings_of(simulate(scenario, 10), RULES)
    assert (finding.id, finding.severity, finding.gpus) == ("gpu-underfilled", "warning", (2,))
    assert f"reduce_rows<float> launches {words}" in finding.summary
    assert ("at most" in finding.evidence) == (links == 12)


def test_nccls_small_grids_are_no_underfilled_gpu():
    session = simulate("hang", 25)  # seven GPUs spin in an NCCL kernel
    gpus = session.snapshot.nodes["sim-01"].gpus
    assert (gpus.mean("busy_pct", 10)[0], round(gpus.mean("sm_active_pct", 10)[0])) == (100, 12)
    assert found(session) == []


@pytest.mark.parametrize(("scenario", "priced"), [(ONE_GPU, True), (TWO_GPUS, False)])
def test_without_a_probe_few_active_sms_have_a_price_only_where_nccl_cannot_be_the_cause(scenario, priced):
    session = watched(20, lambda _: {"sm_active_pct": 6}, scenario, probed=False)
    assert found(session) == [("gpu-underfilled", "info")]
    (finding,) = (finding for finding in session.findings if finding.id == "gpu-underfilled")
    assert (finding.lost_pct is not None) == priced


@pytest.mark.parametrize(
    "planted",
    [
        lambda second: {"sm_active_pct": 6} if second > 16 else {},  # a short phase of small kernels
        lambda second: {"busy_pct": 20, "sm_active_pct": 18},  # full kernels, seldom
        lambda second: {"sm_active_pct": None},
    ],
)
def test_a_short_phase_a_light_load_or_no_figure_is_no_underfilled_gpu(planted):
    assert found(watched(20, planted, probed=False)) == []


def test_an_idle_inference_server_is_mentioned_after_a_minute_but_is_no_warning():
    assert found(watched(55, lambda _: IDLE)) == []
    assert found(watched(65, lambda _: IDLE)) == [("gpu-held-idle", "info")]
    assert found(watched(100, lambda second: {} if second == 50 else IDLE)) == []


def test_a_gpu_that_was_busy_before_a_gap_in_its_samples_was_not_idle_throughout_it():
    session = watched(5)
    name, sample, now_s = list(arrivals(ONE_GPU, 300))[-1]
    gpus = structs.replace(sample.gpus, gauges=overwritten(sample.gpus.gauges, GAUGES, IDLE))
    session.ingest([Arrival(name, structs.replace(sample, gpus=gpus), now_s)])
    assert (session.snapshot.nodes[name].problem, found(session)) == (None, [])


def test_a_rank_whose_gpu_idles_beside_busy_peers_is_a_warning():
    (finding,) = findings_of(watched(65, lambda _: IDLE, TWO_GPUS), RULES)
    assert (finding.id, finding.severity, finding.gpus) == ("gpu-held-idle", "warning", (0,))


@pytest.mark.parametrize(
    ("figures", "ranks"), [(IDLE, 0), (IDLE | {"decoder_pct": 40}, 1), ({"busy_pct": None}, 1)]
)
def test_a_gpu_that_is_free_decoding_or_unmeasured_is_not_held_idle(figures, ranks):
    assert found(watched(65, lambda _: figures, structs.replace(ONE_GPU, ranks=ranks))) == []


@pytest.mark.parametrize(("bits", "words"), [(0x20, "too hot"), (0x48, "too hot"), (0x88, "power brake")])
def test_heat_or_the_power_brake_shows_by_the_second_sample(bits, words):
    (finding,) = findings_of(watched(1, lambda _: {"throttle_bits": bits, "sm_clock_mhz": 990}), RULES)
    assert (finding.id, finding.severity) == ("gpu-throttled", "warning")
    assert "990 of 1,980 MHz" in finding.summary
    assert words in finding.summary


@pytest.mark.parametrize(
    "planted",
    [
        lambda second: {"throttle_bits": 0x04, "sm_clock_mhz": 1200},  # the ordinary power cap
        lambda second: {"throttle_bits": 0x02, "sm_clock_mhz": 1200},  # locked clocks
        lambda second: {"throttle_bits": 0x24, "sm_clock_mhz": 1950},  # warm, at almost no cost
        lambda second: {"throttle_bits": 0x08 * (second == 20)},  # a change of clocks
        lambda second: IDLE | {"throttle_bits": 0x20, "sm_clock_mhz": 210},
    ],
)
def test_the_ordinary_power_cap_and_other_harmless_limits_are_no_throttling(planted):
    assert found(watched(20, planted)) == []


def test_old_error_counts_that_are_not_rising_are_no_finding():
    old = {"ecc_corrected": 90_000, "ecc_uncorrected": 3, "rows_remapped": 2, "pcie_replays": 40}
    assert found(watched(20, lambda _: old)) == []


@pytest.mark.parametrize(
    ("planted", "severity", "words"),
    [
        (lambda second: {"ecc_uncorrected": 3 + 2 * (second > 7)}, "critical", "2 new uncorrectable"),
        (lambda second: {"ecc_corrected": 1 * (second > 7)}, "info", "1 new corrected"),
        (lambda second: {"ecc_corrected": 500 * second}, "warning", "new corrected"),
        (lambda second: {"rows_remapped": 1 * (second > 7)}, "warning", "remapped"),
        (lambda second: {"xid": 48} if second == 9 else {}, "critical", "Xid 48"),
        (lambda second: {"xid": 13} if second > 9 else {}, "info", "Xid 13"),
        (lambda second: {"xid": 999} if second == 9 else {}, "warning", "Xid 999"),
    ],
)
def test_new_errors_are_found_and_weighed_by_what_they_mean(planted, severity, words):
    (finding,) = findings_of(watched(20, planted), RULES)
    assert (finding.id, finding.severity, words in finding.summary) == ("gpu-errors", severity, True)


@pytest.mark.parametrize(
    ("code", "severity", "words", "resets"),
    [
        (63, "info", "marked for repair", False),
        (92, "warning", "corrected memory errors", False),
        (94, "warning", "contained", False),
        (95, "critical", "not contained", True),
        *((code, "warning", "NVLink", True) for code in range(144, 151)),
        (155, "critical", "NVLink", True),
    ],
)
def test_an_xid_asks_for_a_reset_only_where_nvidias_catalogue_does(code, severity, words, resets):
    (finding,) = findings_of(watched(1, lambda _: {"xid": code}), RULES)
    assert (finding.severity, words in finding.summary) == (severity, True)
    assert ("reset the gpu" in finding.advice.lower()) == resets


def test_the_board_limit_and_reliability_are_named_as_limits_and_are_no_fault():
    session = watched(3, lambda _: {"throttle_bits": 0x600, "sm_clock_mhz": 1200})
    assert gpu_rows(session.snapshot.ordered[0])[0].throttle_reasons == ("board limit", "reliability")
    assert found(session) == []


@pytest.mark.parametrize(
    ("counter", "severity"), [("remap_failed", "critical"), ("remap_pending", "warning")]
)
def test_memory_that_waits_for_repair_shows_in_the_first_sample(counter, severity):
    assert found(watched(0, lambda _: {counter: 1})) == [("gpu-errors", severity)]


def test_errors_stop_being_news_after_ten_minutes():
    def planted(second):
        return {"ecc_uncorrected": 1 * (second > 2)} | ({"xid": 48} if second == 3 else {})

    assert found(watched(620, planted, probed=False)) == []


@pytest.mark.parametrize("seconds", [1, 20])
@pytest.mark.parametrize(
    ("figures", "words"), [({"pcie_width": 8}, "5 x8"), ({"pcie_generation": 3}, "3 x16")]
)
def test_a_narrow_or_slow_pcie_link_under_load_is_degraded(seconds, figures, words):
    (finding,) = findings_of(watched(seconds, lambda _: figures), RULES)
    assert finding.id == "pcie-degraded"
    assert f"Gen {words} instead of Gen 5 x16" in finding.summary


@pytest.mark.parametrize(
    ("planted", "scenario", "severity"),
    [
        (lambda second: {"pcie_width": 8}, ONE_GPU, "info"),
        (lambda second: {"pcie_width": 8}, structs.replace(TWO_GPUS, links=0), "info"),
        (lambda second: {"pcie_width": 8 if second > 5 else 16}, ONE_GPU, "warning"),
        (lambda second: {"pcie_width": 8}, TWO_GPUS, "warning"),
        (lambda second: {"pcie_width": 8} | IDLE, TWO_GPUS, "warning"),
        (lambda second: {"pcie_generation": 3}, ONE_GPU, "warning"),
    ],
)
def test_few_lanes_are_a_warning_only_if_they_fell_or_twins_behind_a_switch_have_more(
    planted, scenario, severity
):
    (finding,) = findings_of(watched(20, planted, scenario), RULES)
    assert (finding.id, finding.severity, finding.gpus) == ("pcie-degraded", severity, (0,))
    assert ("reseat" in finding.advice) == (severity == "warning")


def test_pcie_that_idles_is_only_waking_or_stands_beside_c2c_is_not_degraded():
    slow = {"pcie_generation": 1, "pcie_width": 1}
    assert found(watched(20, lambda _: slow | IDLE)) == []
    assert found(watched(20, lambda _: slow | IDLE, TWO_GPUS)) == []
    assert found(watched(20, lambda second: slow | (IDLE if second < 16 else {}))) == []
    assert found(watched(20, lambda _: slow, info={"c2c": True})) == []


@pytest.mark.parametrize(
    ("figures", "info", "words"),
    [
        ({"throttle_bits": 0}, None, "the driver gives no reason"),
        ({"throttle_bits": 0x02}, None, "set by hand"),
        ({"throttle_bits": 0x04, "power_w": 200}, {"power_limit_w": 200}, "200 W, against 700"),
        ({"throttle_bits": 0x04, "power_w": 120}, None, "power cap"),  # it is far from the cap that it claims
    ],
)
def test_a_busy_gpu_far_below_its_twins_clock_is_slow(figures, info, words):
    session = watched(1, lambda _: {"sm_clock_mhz": 345} | figures, TWO_GPUS, info=info)
    (finding,) = findings_of(session, RULES)
    assert (finding.id, finding.severity, finding.gpus) == ("gpu-slow-clock", "warning", (0,))
    assert "345 MHz" in finding.summary and words in finding.summary


@pytest.mark.parametrize(
    ("planted", "info"),
    [
        (lambda second: {"sm_clock_mhz": 345} | IDLE, None),
        (lambda second: {"sm_clock_mhz": 345} | (IDLE if second < 18 else {}), None),  # it is only waking
        (lambda second: {"sm_clock_mhz": 345} if second > 17 else {}, None),
        (lambda second: {"sm_clock_mhz": 700, "throttle_bits": 0x04, "power_w": 690}, None),
        (lambda second: {"sm_clock_mhz": 900, "throttle_bits": 0}, {"name": "A slower model"}),
    ],
)
def test_a_clock_that_idles_dips_meets_a_shared_cap_or_has_no_twin_is_not_slow(planted, info):
    assert found(watched(20, planted, TWO_GPUS, info=info)) == []


def test_a_hot_gpu_is_throttled_and_not_also_slow():
    session = watched(20, lambda _: {"sm_clock_mhz": 345, "throttle_bits": 0x48}, TWO_GPUS)
    assert found(session) == [("gpu-throttled", "warning")]


@pytest.mark.parametrize(("a_minute", "expected"), [(24, []), (60, [("gpu-errors", "warning")])])
def test_pcie_replays_warn_above_the_31_a_minute_that_gen_5_x16_allows(a_minute, expected):
    assert found(watched(120, lambda second: {"pcie_replays": second * a_minute // 60})) == expected
