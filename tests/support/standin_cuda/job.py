"""A program on the stand-in driver. Each line of its input is Python; it answers with the value of `_`."""

import ctypes
import json
import sys
import time

driver = ctypes.CDLL("libcuda.so.1")
driver.standin_launch.argtypes = [ctypes.c_char_p, *[ctypes.c_uint32] * 8, ctypes.c_uint64]
names = {}  # CUPTI's records point at a name for as long as the process lives


def launch(name, time_s, blocks=8, threads=128, device=0, stream=0, registers=32, shared=0, graph=0, node=0):
    encoded = names.setdefault(name, name.encode(errors="surrogateescape"))
    time_ns = round(time_s * 1e9)
    driver.standin_launch(encoded, device, stream, blocks, threads, registers, shared, graph, node, time_ns)


def synchronize(device=0, stream=0):
    driver.standin_synchronize(device, stream)


def steps(seconds):
    """Counts up for so long, and waits for the GPU after each step."""
    end_s, step = time.monotonic() + seconds, 0
    while time.monotonic() < end_s:
        yield step
        synchronize()
        step += 1


def cupti():
    return ctypes.CDLL("libcupti.so.13")


def counter(name):
    return ctypes.c_long.in_dll(cupti(), f"standin_{name}").value


for line in sys.stdin:
    exec(json.loads(line))
    print(json.dumps(globals().pop("_", None)), flush=True)
