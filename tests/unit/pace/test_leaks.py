"""Memory that keeps growing is told, and memory that levels off is not."""

import math

import pytest

from tests.support.paced_jobs import GIB, PacedJob, Stretch


@pytest.mark.parametrize(("limit_gib", "place", "left_gib"), [(None, "the node", 54), (16, "its cgroup", 6)])
def test_a_leak_is_told_with_its_rate_and_the_place_that_fills_first(limit_gib, place, left_gib):
    job = PacedJob(
        Stretch(91), held_bytes=lambda at_s: GIB + at_s * GIB / 10, limit_bytes=limit_gib and limit_gib * GIB
    )
    finding = job.finding("memory-growing")
    assert finding.severity == "warning" and f"6.0 GiB more memory each minute: {place}" in finding.summary
    assert job.pace.recently.memory_full_in_s == pytest.approx(10 * left_gib, rel=0.02)


def test_a_slow_leak_under_an_allocators_ups_and_downs_is_found():
    job = PacedJob(Stretch(1000), held_bytes=lambda at_s: GIB * (4 + at_s / 200 + math.sin(at_s)))
    assert job.pace.recently.memory_full_in_s == pytest.approx(200 * (64 - 9), rel=0.15)


@pytest.mark.parametrize(
    "held_gib",
    [
        lambda at_s: 1 + min(at_s, 12) * 3,
        lambda at_s: 1 + 30 * (1 - math.exp(-at_s / 8)),
        lambda at_s: 1 + at_s % 11,
        lambda at_s: 1 + 20 * (at_s > 50) + 10 * (at_s > 100),
        lambda at_s: 1 + at_s / 1e5,
    ],
    ids=["a warm-up", "a cache that levels off", "a sawtooth", "two jumps", "too slow to matter"],
)
def test_what_is_no_leak(held_gib):
    assert (
        PacedJob(Stretch(200), held_bytes=lambda at_s: GIB * held_gib(at_s)).times_of("memory-growing") == []
    )


def test_loading_before_the_first_step_is_no_warning_and_is_soon_forgotten():
    job = PacedJob(
        Stretch(120, calls={}), Stretch(60), held_bytes=lambda at_s: GIB * (1 + min(at_s, 120) / 3)
    )
    assert all(finding.severity == "info" and at_s < 135 for at_s, finding in job.told)


def test_a_fast_leak_is_told_within_20_s_of_the_first_step_whatever_was_loaded_before():
    job = PacedJob(
        Stretch(20, calls={}),
        Stretch(21, 0.4),
        held_bytes=lambda at_s: GIB * (40 if at_s < 12 else 5 + max(at_s - 20, 0) / 2),
    )
    assert job.finding("memory-growing").severity == "warning"


def test_what_was_loaded_is_forgotten_as_soon_as_a_long_step_is_known():
    def told_after(seconds):
        loading, stepping = Stretch(40, calls={}), Stretch(seconds, 1.4)
        job = PacedJob(loading, stepping, held_bytes=lambda at_s: GIB * (1 + min(at_s, 44) / 6))
        return job.pace.recently.step_s, job.finding("memory-growing")

    assert not any(step_s and finding for step_s, finding in map(told_after, range(4, 14)))
