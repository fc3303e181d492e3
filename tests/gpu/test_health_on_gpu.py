"""The driver's health flags on a real GPU, against nvidia-smi."""

import ctypes
import re
import subprocess
import time

import pynvml
import pytest

from nvtop_py.collectors.gpu import health
from nvtop_py.collectors.gpu.device import Device, Fields
from tests.support.commands import NVTOP_PY

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    pynvml.nvmlInit()
    yield Device(pynvml.nvmlDeviceGetHandleByIndex(0))
    pynvml.nvmlShutdown()


def reported(label):
    text = subprocess.check_output(["nvidia-smi", "-q", "-i", "0"], text=True)
    found = re.search(rf"^\s*{label}\s*: (.*)", text, re.MULTILINE)
    return found[1].strip() if found and found[1].strip() != "N/A" else None


def test_the_recovery_action_and_the_memorys_temperature_are_nvidia_smis(device):
    action, memory_c = Fields([(health._RECOVERY_ACTION, 0), (health._MEMORY_TEMPERATURE, 0)]).read(device)
    assert (action == 0) == (reported("GPU Recovery Action") == "None")
    theirs = reported("Memory Current Temp")
    assert memory_c == (theirs and pytest.approx(int(theirs.split()[0]), abs=3))


@pytest.mark.parametrize(("fault", "function", "size", "flags"), health._FLAGS)
def test_the_driver_accepts_the_layout_of_each_struct(device, fault, function, size, flags):
    words = (ctypes.c_uint * size)(4 * size | 1 << 24)
    answered = device.call_c(function, device.handle, words)
    print(f"{function}: {list(words) if answered else device.reason}")
    assert answered or device.unsupported, device.reason


def test_a_healthy_gpu_has_no_fault(device):
    faults, temperature_c = health.Faults(device), device.get("Temperature", 0)
    for what, may_read_flash in (("first read", False), ("with the InfoROM", True), ("later reads", True)):
        began_s = time.monotonic()
        assert faults.read(temperature_c, True, may_read_flash) == ()
        print(f"{what}: {(time.monotonic() - began_s) * 1e3:.1f} ms")


def test_a_healthy_node_passes_the_check():
    done = subprocess.run([*NVTOP_PY, "status", "--check"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[0]) == (0, "OK"), done.stdout
