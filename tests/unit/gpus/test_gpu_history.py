"""GPU history on messages written by hand."""

import numpy as np
import pytest

from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival


def layout(*uuids, gauges=("power_w",)):
    gpus = tuple(GpuInfo(index, uuid, "GPU") for index, uuid in enumerate(uuids))
    return Layout(gpus=GpuLayout(gpus, gauges, ("energy_j",)))


def sample(second, *gauges, read_s=None, counters=None):
    return Sample(
        second, second, gpus=GpuSample(read_s or (second,) * len(gauges), gauges, counters=counters)
    )


def node_after(*messages):
    session = Session()
    for message in messages:
        session.ingest([Arrival("node", message, 0)])
    return session.snapshot.nodes["node"]


def run_mean(gpus, gauge):
    return np.divide(*gpus.run_sums(gauge))


def test_means_weigh_each_tick_by_its_length_and_skip_what_is_unknown():
    gpus = node_after(layout("a"), sample(0, None), sample(1, 100), sample(4, 500), sample(5, None)).gpus
    assert (gpus.mean("power_w")[0], run_mean(gpus, "power_w")[0], gpus.energy_j()[0]) == (400, 400, 1600)
    assert np.isnan([run_mean(gpus, "busy_pct"), gpus.run_sums("pcie_tx_bytes_per_s")[0]]).all()


def test_a_gpu_that_repeats_its_last_reading_is_unknown():
    gpus = node_after(layout("a", "b"), sample(1, 70, 80), sample(2, 70, 80, read_s=(1, 2))).gpus
    np.testing.assert_equal(gpus.latest("power_w"), [np.nan, 80])


def test_totals_follow_the_uuid_and_outlive_its_absence():
    gpus = node_after(
        *(layout("a", "b"), sample(0, 1, 2, counters=(100, 200)), sample(1, 1, 2, counters=(110, 250))),
        *(layout(), sample(2)),
        *(layout("b", "a"), sample(3, 2, 1, counters=(0, 130)), sample(4, 2, 1, counters=(7, 131))),
    ).gpus
    assert gpus.energy_j().tolist() == [57, 31]
    assert run_mean(gpus, "power_w") == pytest.approx([2, 1])


def test_gauges_of_another_version_are_matched_by_name():
    newer = layout("a", gauges=("warp_drive_pct", "busy_pct"))
    gpus = node_after(newer, sample(1, 9, 42, read_s=(1,))).gpus
    np.testing.assert_equal([gpus.latest("busy_pct")[0], gpus.latest("power_w")[0]], [42, np.nan])


def test_a_sample_that_does_not_fit_its_layout_marks_the_node():
    assert "does not fit" in node_after(layout("a", "b"), sample(1, 70)).problem
