"""A program on the stand-in driver. Each line of its input is Python; it answers with the value of `_`."""

import ctypes
import functools
import json
import sys
import time

driver = ctypes.CDLL("libcuda.so.1")
Pointer = ctypes.c_void_p
driver.cuLaunchKernel.argtypes = [Pointer, *[ctypes.c_uint32] * 7, Pointer, Pointer, Pointer]
duration_ns = ctypes.c_uint64()
parameters = (Pointer * 1)(ctypes.addressof(duration_ns))


def made(function, *arguments):
    """The handle that a function of the driver puts into its first argument."""
    handle = Pointer()
    assert function(ctypes.byref(handle), *arguments) == 0
    return handle


@functools.cache
def stream_of(device=0, stream=0):
    driver.cuCtxSetCurrent(made(driver.cuDevicePrimaryCtxRetain, device))
    return made(driver.cuStreamCreate, 1)


@functools.cache
def function_of(name, registers=32):
    function = made(driver.cuModuleGetFunction, None, name.encode(errors="surrogateescape"))
    driver.standin_set_registers(function, registers)
    return function


def launch(name, time_s, blocks=8, threads=128, device=0, stream=0, registers=32, shared=0):
    duration_ns.value = round(time_s * 1e9)
    function, on = function_of(name, registers), stream_of(device, stream)
    return driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, on, parameters, None)


def synchronize(device=0, stream=0):
    driver.cuStreamSynchronize(stream_of(device, stream))


def captured(launches):
    """The graph of what a function launches on the first stream."""
    assert driver.cuStreamBeginCapture_v2(stream_of(0, 0), 0) == 0
    launches()
    graph = Pointer()
    assert driver.cuStreamEndCapture(stream_of(0, 0), ctypes.byref(graph)) == 0
    return graph


def instantiated(graph):
    return made(driver.cuGraphInstantiateWithFlags, graph, ctypes.c_uint64())


def replay(executable):
    assert driver.cuGraphLaunch(executable, stream_of(0, 0)) == 0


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
