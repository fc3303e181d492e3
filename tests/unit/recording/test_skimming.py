"""A report that passes over the steady stretches of a recording, against one that plays every tick."""

import random
from functools import cache

import msgspec
import pytest
from msgspec import structs

from nvtop_py.collectors.simulated import stacks
from nvtop_py.collectors.simulated.scenarios import SCENARIOS
from nvtop_py.model.gpus import GAUGES, LINK_DOWN
from nvtop_py.model.messages import Event, Sample
from nvtop_py.recording.recording import Recording
from nvtop_py.reports.summary import skimming
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.saved import summary_of
from nvtop_py.reports.summary.summary import summarise
from nvtop_py.session import timeline
from nvtop_py.transport.stream import Arrival
from tests.support.recordings import write_recording
from tests.support.simulation import START_S, WALL_S, arrivals

LENGTH_S = 440
AT_S = 293  # well after the first strides, and in step with neither them nor the tables
# These are worked out from one window of time after another, so they depend a little on its length.
ESTIMATES = {
    "pace_pct": {"abs": 0.5},
    "step_s": {"rel": 0.005},
    "tflops_per_s": {"rel": 0.005},
    "hot": {"abs": 1},
    "budget": {"abs": 1},
    "lost_pct": {"abs": 0.2},
}


@pytest.fixture(autouse=True)
def early_strides(monkeypatch):
    for module in (skimming, timeline):
        monkeypatch.setattr(module, "EVERY_TICK_FOR_S", 60.0)


def close_to(value, within=None):
    if isinstance(value, dict):
        return {key: close_to(own, ESTIMATES.get(key, within)) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(close_to(own, within) for own in value)
    return pytest.approx(value, **within or {"rel": 1e-9}) if isinstance(value, float) else value


def samples_taken(log):
    return sum(node.samples for node in log.session.statuses.values())


def both(told, stall_s=None):
    """Returns the summaries from skimming, which must have taken strides, and from playing."""
    told, played = list(told), RunLog(stall_s)
    list(played.play(told))
    skimmed = skimming.skimmed(RunLog(stall_s), told, lambda at_s: None)
    assert samples_taken(skimmed) < samples_taken(played) - 70
    return summarise(skimmed), summarise(played)


def the_same(told, stall_s=None):
    """Returns the ids of the findings."""
    skimmed, played = both(told, stall_s)
    assert msgspec.to_builtins(skimmed) == close_to(msgspec.to_builtins(played))
    return {finding.id for finding in played.findings}


@cache
def healthy():
    return tuple(arrivals("healthy", LENGTH_S))


def rewritten(change, from_s, seconds):
    """Gives a healthy node's arrivals. `change` gets a sample, and the time for which it has been at work."""
    for arrival in healthy():
        age_s = arrival.viewer_s - START_S - from_s
        if isinstance(arrival.message, Sample) and 0 < age_s <= seconds:
            arrival = arrival._replace(message=change(arrival.message, age_s))
        yield arrival


def of_gpus(sample, **fields):
    return structs.replace(sample, gpus=structs.replace(sample.gpus, **fields))


def first_gpu(**gauges):
    def change(sample, age_s):
        values = list(sample.gpus.gauges)
        for name, value in gauges.items():
            values[GAUGES.index(name)] = value(age_s) if callable(value) else value
        return of_gpus(sample, gauges=tuple(values))

    return change


def link_down(sample, age_s):
    return of_gpus(sample, link_states=LINK_DOWN + sample.gpus.link_states[1:])


def link_errors(sample, age_s):
    return of_gpus(sample, link_errors=sample.gpus.link_errors and (50, *sample.gpus.link_errors[1:]))


def others_wait(sample, age_s):
    """For 15 s, all ranks but the first wait for an eighth of the time."""
    times, waited_us = list(sample.ranks.times), int(min(age_s, 15) * 1e6 / 8)
    for index in range(3, len(times)):
        times[index] += waited_us if index % 3 else 0
    return structs.replace(sample, ranks=structs.replace(sample.ranks, times=tuple(times)))


@pytest.fixture(autouse=True)
def stacks_as_rarely_as_real_ones(monkeypatch):
    monkeypatch.setattr(stacks, "EVERY_S", 55.0)


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_scenario_gives_the_same_totals_and_findings(name):
    the_same(arrivals(name, 330))


def test_so_does_a_node_without_gpus():
    told = arrivals(structs.replace(SCENARIOS["straggler"], gpus=0), 330)
    assert the_same(told) == {"rank-imbalance"}


def test_so_does_a_node_whose_samples_come_unevenly():
    """A gauge counts for the time since the sample before."""
    chance, told = random.Random(1), []
    for arrival in arrivals("underfilled", 330):
        if isinstance(sample := arrival.message, Sample):
            late_s = chance.uniform(0, 0.05)
            arrival = Arrival(
                arrival.node,
                structs.replace(sample, mono_s=sample.mono_s + late_s),
                arrival.viewer_s + late_s,
            )
        told.append(arrival)
    assert the_same(told) == {"rank-imbalance", "gpu-underfilled"}


@pytest.mark.parametrize(
    ("change", "seconds", "finding"),
    [
        (link_down, 5, "nvlink-down"),
        (first_gpu(pcie_width=8), 5, "pcie-degraded"),
        (first_gpu(throttle_bits=0x40), 10, "gpu-throttled"),
        (first_gpu(sm_clock_mhz=900), 15, "gpu-slow-clock"),
        (first_gpu(sm_active_pct=5), 15, "gpu-underfilled"),
        (first_gpu(busy_pct=0), 65, "gpu-held-idle"),
        (others_wait, LENGTH_S, "rank-imbalance"),
    ],
)
def test_a_short_lived_finding_keeps_its_times_and_its_words(change, seconds, finding):
    assert finding in the_same(rewritten(change, AT_S, seconds))


@pytest.mark.parametrize(
    "change",
    [
        first_gpu(power_w=None),
        first_gpu(power_w=1e300),
        lambda sample, _: of_gpus(sample, link_bytes=(1, 2, 3)),
        lambda sample, _: structs.replace(sample, mono_s=START_S),
        lambda sample, _: of_gpus(sample, mono_s=(START_S + AT_S,) * 8),
    ],
)
def test_one_odd_sample_counts_as_it_does_in_playing(change):
    the_same(rewritten(change, AT_S, 1))


def test_a_finding_that_only_time_ends_keeps_its_end():
    assert "nvlink-errors" in the_same(rewritten(link_errors, 23, LENGTH_S))


def test_a_finding_that_only_time_begins_keeps_its_start():
    assert "rank-stalled" in the_same(arrivals("hang", 600), stall_s=333)


def test_an_xid_is_in_the_timeline():
    told = list(healthy())
    xid = Event("xid", WALL_S + AT_S, gpu=SCENARIOS["healthy"].gpu_uuid(2), code=79)
    told.insert(AT_S, told[AT_S]._replace(message=xid))
    assert "gpu-errors" in the_same(told)


@pytest.mark.parametrize(
    ("told", "finding"),
    [
        (
            lambda: arrivals(structs.replace(SCENARIOS["slowdown"], slows_after_s=AT_S), LENGTH_S),
            "job-slowed",
        ),
        (
            lambda: rewritten(first_gpu(memory_used_bytes=lambda s: 61 * 2**30 + s * 5e7), AT_S, LENGTH_S),
            "memory-growing",
        ),
    ],
)
def test_a_slowdown_or_a_leak_is_found_within_seconds_of_the_same_time(told, finding):
    skimmed, played = ([f for f in summary.findings if f.id == finding] for summary in both(told()))
    assert len(played) == 1
    assert [(f.severity, f.cause, f.start_s, f.end_s) for f in skimmed] == [
        (f.severity, f.cause, pytest.approx(f.start_s, abs=5), f.end_s) for f in played
    ]


def test_the_report_of_a_long_recording_passes_over_most_of_it(tmp_path):
    reached_s = []
    recording = Recording(write_recording(tmp_path / "long", arrivals("underfilled", 1200)))
    summary, series = summary_of(recording, on_progress=reached_s.append)
    assert reached_s[-1] == summary.recorded_s == 1200
    assert max(end_s - start_s for start_s, end_s, _ in series.points("busy_pct")) == 40
