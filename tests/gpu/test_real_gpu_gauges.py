"""The GPU collector on real hardware, against nvidia-smi and against loads whose size is known."""

import contextlib
import os
import subprocess
import sys

import pytest

from nvtop_py.gpus import faults as gpu_faults
from nvtop_py.gpus.rows import gpu_rows
from tests.support.simulation import findings_of
from tests.support.standin_watch import StandInWatch

pytestmark = pytest.mark.gpu

SPIN = """
import sys, cupy
spin = cupy.RawKernel('''extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 100000000;);
}''', "spin")
def step():
    spin((int(sys.argv[1]),), (128,), ())
"""
COPY = """
import time, cupy, cupyx
host, device = cupyx.empty_pinned(50_000_000, "uint8"), cupy.empty(50_000_000, "uint8")
def step():  # 50 MB every 10 ms
    device.set(host)
    time.sleep(0.01 - time.monotonic() % 0.01)
"""
LOOP = """
step()
print(flush=True)
while True:
    step()
    cupy.cuda.Device().synchronize()
"""


@contextlib.contextmanager
def running(program, *arguments):
    """On the GPU that NVML counts first."""
    pytest.importorskip("cupy")
    environment = os.environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-c", program + LOOP, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as load:
        try:
            assert load.stdout.readline()
            yield
        finally:
            load.kill()


def first_row(watch):
    watch.tick().tick(1).tick(1)
    return gpu_rows(watch.node, 1)[0]


@pytest.mark.parametrize("blocks", [1, 8, 66, 132])
def test_a_spinning_kernel_is_wholly_busy_on_one_sm_per_block(blocks):
    with running(SPIN, blocks), StandInWatch(os.environ) as watch:
        row = first_row(watch)
    if row.sm_active_source != "gpm":
        pytest.skip("needs a GPU with GPM")
    assert row.busy_pct >= 99
    assert row.sm_active_pct == pytest.approx(100 * min(blocks / row.sm_count, 1), rel=0.03)


def test_pcie_rate_is_that_of_a_paced_copy_plus_its_overhead():
    with running(COPY), StandInWatch(os.environ) as watch:
        row = first_row(watch)
    assert 4.5e9 < row.pcie_rx_bytes_per_s < 7e9 or row.pcie_sampled
    assert row.pcie_tx_bytes_per_s < row.pcie_rx_bytes_per_s


def test_gauges_agree_with_nvidia_smi_and_a_healthy_gpu_shows_no_fault():
    with running(SPIN, 132), StandInWatch(os.environ) as watch:
        row = first_row(watch)
        ours = {
            "uuid": row.uuid,
            "name": row.name,
            "utilization.gpu": pytest.approx(row.busy_pct, abs=1),
            "memory.total": pytest.approx(row.memory_bytes / 2**20, abs=1),
            "memory.used": pytest.approx(row.memory_used_bytes / 2**20, abs=2),
            "power.draw": pytest.approx(row.power_w, rel=0.05),
            "enforced.power.limit": row.power_limit_w,
            "temperature.gpu": pytest.approx(row.temperature_c, abs=2),
            "clocks.sm": pytest.approx(row.sm_clock_mhz, rel=0.05),
            "clocks.mem": row.memory_clock_mhz,
            "fan.speed": row.fan_pct and pytest.approx(row.fan_pct, abs=5),
            "utilization.encoder": row.encoder_pct,
            "utilization.decoder": row.decoder_pct,
            "pcie.link.gen.current": row.pcie_generation,
            "pcie.link.width.current": row.pcie_width,
            "ecc.errors.corrected.volatile.total": row.ecc_corrected,
            "ecc.errors.uncorrected.volatile.total": row.ecc_uncorrected,
        }
        query = ["nvidia-smi", "-i", "0", f"--query-gpu={','.join(ours)}", "--format=csv,noheader,nounits"]
        words = subprocess.check_output(query, text=True).strip().split(", ")
    theirs = [None if "N/A" in word else float(word) if word[0].isdigit() else word for word in words]
    assert dict(zip(ours, theirs, strict=True)) == ours
    assert len(row.pids) == 1
    assert findings_of(watch.session, gpu_faults.RULES) == []
