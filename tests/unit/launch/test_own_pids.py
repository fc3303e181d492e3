"""Which local process each of the driver's pids is, inside a container with its own pids."""

import pytest

from nvtop_py.collectors.processes.own_pids import tie_pids
from nvtop_py.model.gpus import GpuInfo, GpuLayout
from nvtop_py.model.kernels import KernelLayout, Trace
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import ProcessInfo, ProcessLayout

GPUS = GpuLayout(gpus=tuple(GpuInfo(index=index, uuid=f"GPU-{index}abc", name="H100") for index in range(4)))


def local(pid, visible=None, parent=1, command="train"):
    tuning = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    return ProcessInfo(
        pid, pid, command=(command,), ancestors=((parent, ""),), tuning=tuning, libraries=("cuda",)
    )


def tied(processes, gpu_by_host_pid, traced=()):
    holders = [
        ProcessInfo(pid, resolved=False, gpus_held=(f"GPU-{gpu}abc",)) for pid, gpu in gpu_by_host_pid.items()
    ]
    traces = tuple(Trace(pid, gpu=f"GPU-{gpu}abc") for pid, gpu in traced)
    layout = Layout(processes=ProcessLayout((*processes, *holders)), kernels=KernelLayout(traces=traces))
    return tie_pids(layout, GPUS)


def test_as_many_holders_as_local_processes_are_paired_in_the_order_of_their_start():
    assert tied([local(8), local(7)], {9001: 3, 9000: 2}) == {9000: 7, 9001: 8}


@pytest.mark.parametrize("starter", [local(5), local(5, command="torchrun")])
def test_the_process_that_started_the_workers_is_none_of_the_holders(starter):
    assert tied([starter, local(7, parent=5), local(8, parent=5)], {9000: 0, 9001: 1}) == {9000: 7, 9001: 8}


def test_visible_devices_and_traced_kernels_count_before_the_order():
    assert tied([local(7, "3"), local(8, "GPU-2")], {9000: 2, 9001: 3}) == {9001: 7, 9000: 8}
    assert tied([local(7), local(8)], {9000: 2, 9001: 3}, traced=[(7, 3), (8, 2)]) == {9001: 7, 9000: 8}


def test_beside_another_containers_process_only_what_is_unambiguous_is_tied():
    assert tied([local(7)], {9000: 0, 9001: 1}) == {}
    assert tied([local(7, "1")], {9000: 0, 9001: 1}) == {9001: 7}
    assert tied([local(7, "")], {9000: 0}) == {}
