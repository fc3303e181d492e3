"""A driver may report a clock of zero."""

from tests.unit.gpus.test_gpu_findings import TWO_GPUS, found, watched


def test_a_loaded_gpu_with_no_clock_and_no_twin_breaks_no_rule():
    session = watched(20, lambda _: {"sm_clock_mhz": 0}, TWO_GPUS, info={"name": "Another model"})
    assert found(session) == []
