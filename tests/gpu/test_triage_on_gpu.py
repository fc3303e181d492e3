"""`bench gpu`, `doctor` and `status --check` against a real driver."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

HOLD_A_CONTEXT = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
print(cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), flush=True)
sys.stdin.read()
"""


def nvtop_py(*words):
    return subprocess.run([sys.executable, "-m", "nvtop_py", *words], capture_output=True, text=True)


def smi(field):
    command = ["nvidia-smi", "-i", "0", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).strip()


def test_copies_with_the_host_arrive_and_pcie_counts_them():
    done = nvtop_py("bench", "gpu", "--gpus", "0", "--json")
    assert done.returncode == 0, done.stderr
    up, down = json.loads(done.stdout)["copies"]
    assert (up["source"], up["target"], down["source"], down["target"]) == (None, 0, 0, None)
    for copy, counted_bytes in ((up, up["pcie_rx_bytes"]), (down, down["pcie_tx_bytes"])):
        assert copy["intact"]
        assert 1e9 < copy["bytes_per_s"] < 500e9
        if smi("name").startswith(("NVIDIA H", "NVIDIA B")):  # these have GPM, and no C2C link to the host
            assert 0.8 < counted_bytes / copy["copied_bytes"] < 1.5  # PCIe counts its packet headers too


def test_a_gpu_that_another_process_holds_is_refused():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_CONTEXT], **pipes) as holder:
        assert holder.stdout.readline() == "0 0\n"
        done = nvtop_py("bench", "gpu")
    assert done.returncode == 1
    assert "is in use" in done.stderr and "--force" in done.stderr


def test_doctor_finds_the_driver_and_loads_the_probes():
    report = json.loads(nvtop_py("doctor", "--json").stdout)
    checks = {check["name"]: check for topic in report["checks"].values() for check in topic}
    assert f"libnvidia-ml {smi('driver_version')}" in checks["driver"]["detail"]
    assert [checks[name]["state"] for name in ("driver", "CUDA probe", "MPI probe")] == ["ok"] * 3
    assert (checks["GPM"]["state"] == "ok") == (float(smi("compute_cap")) >= 9)


def test_a_working_node_passes_the_check():
    done = nvtop_py("status", "--check")
    assert (done.returncode, done.stdout[:3]) == (0, "OK "), done.stdout + done.stderr
