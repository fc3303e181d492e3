"""Parses a CUDA probe's file, whose layout is in probes/cuda/cuda_body.h. Its contents are untrusted."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.model.kernels import Triple

BODY_VERSION = 2
PAUSED, STARTING, TRACING, TAKEN, NO_CUPTI, REFUSED, NO_TIMES = range(7)  # what CUPTI is doing
NOT_HOOKED, COUNTING, RESTING, OLD_DRIVER = range(4)  # what the hooks on launches are doing

DEVICES = 16
SLOTS = 1024
NAME_BYTES = 512 * 1024
MAX_NAME_BYTES = 4096

HEAD = struct.Struct("=4Q2HI")
DEVICE = struct.Struct("=16s4H2I6Q")
COUNT = struct.Struct("=4Q")
SHAPE = struct.Struct("=12I")
COUNTS_OFFSET = HEAD.size + DEVICES * DEVICE.size
SHAPES_OFFSET = COUNTS_OFFSET + SLOTS * COUNT.size
NAMES_OFFSET = SHAPES_OFFSET + SLOTS * SHAPE.size
# The words of `struct cuda_control`, and its path.
WORD = struct.Struct("=I")
ON_REQUEST_OFFSET = NAMES_OFFSET + NAME_BYTES
LEASE_OFFSET, START_OFFSET, CUPTI_OFFSET = (ON_REQUEST_OFFSET + WORD.size * index for index in (1, 2, 3))
PATH_BYTES = 4096

_READ_ATTEMPTS = 3


class DeviceCounts(NamedTuple):
    uuid: bytes
    used: int
    sm_count: int
    major: int
    minor: int
    blind: int
    running_slot: int
    running_ns: int
    quiet_ns: int
    calls: int
    kernel_ns: int
    sm_ns: int
    nccl_ns: int

    @property
    def nvml_uuid(self) -> str:
        digits = self.uuid.hex()
        return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


class Body(NamedTuple):
    clock_ns: int
    sampled_ns: int
    last_serial: int
    state: int
    hooks: int
    cupti_error: int
    devices: dict[int, DeviceCounts]  # those that have run a kernel, by CUDA's ordinal
    # By slot.
    serials: Sequence[int]
    calls: Sequence[int]
    times_ns: Sequence[int]
    longest_ns: Sequence[int]

    @property
    def is_reporting(self) -> bool:
        return self.state == TRACING or self.hooks == COUNTING


class NamedShape(NamedTuple):
    name: str
    grid: Triple
    block: Triple
    registers: int
    static_shared_bytes: int
    dynamic_shared_bytes: int
    kind: int


def read_body(file: ProbeFile) -> Body | None:
    """Returns the counters, or None if the file is too short. If each read meets a write, the last counts."""
    for _ in range(_READ_ATTEMPTS):
        data = file.read(0, SHAPES_OFFSET)
        if len(data) < SHAPES_OFFSET:
            return None
        sequence, clock_ns, sampled_ns, last_serial, state, hooks, cupti_error = HEAD.unpack_from(data)
        if sequence % 2 == 0 and file.read(0, 8) == data[:8]:
            break
    fields = enumerate(DEVICE.iter_unpack(data[HEAD.size : COUNTS_OFFSET]))
    devices = {ordinal: DeviceCounts(*device) for ordinal, device in fields if device[1]}
    words = memoryview(data)[COUNTS_OFFSET:].cast("Q")
    columns = (words[column::4] for column in range(4))
    return Body(clock_ns, sampled_ns, last_serial, state, hooks, cupti_error, devices, *columns)


def read_shape(file: ProbeFile, slot: int, serial: int) -> tuple[int, NamedShape] | None:
    """Returns a slot's device and shape, or None if another shape has taken the slot since."""
    data = file.read(SHAPES_OFFSET + slot * SHAPE.size, SHAPE.size)
    count = file.read(COUNTS_OFFSET + slot * COUNT.size, COUNT.size)
    if len(data) < SHAPE.size or len(count) < COUNT.size or COUNT.unpack(count)[0] != serial:
        return None
    device, name_offset, x, y, z, *rest = SHAPE.unpack(data)
    name = file.read(NAMES_OFFSET + min(name_offset, NAME_BYTES), MAX_NAME_BYTES).partition(b"\0")[0]
    return device, NamedShape(
        name.decode(errors="replace"), (x, y, z), (rest[0], rest[1], rest[2]), *rest[3:]
    )


def traces_on_request(file: ProbeFile) -> bool:
    """Tells whether the probe heeds the functions below. Under `--trace-kernels` it always traces."""
    return any(file.read(ON_REQUEST_OFFSET, WORD.size))


def renew_lease(file: ProbeFile, lease_s: int) -> None:
    """Keep the probe tracing for so long. It pauses when the last lease has run out."""
    file.write(LEASE_OFFSET, WORD.pack(lease_s))


def request_start(file: ProbeFile, extra_cupti: str) -> None:
    file.write(CUPTI_OFFSET, os.fsencode(extra_cupti)[: PATH_BYTES - 1] + b"\0")
    file.write(START_OFFSET, WORD.pack(1))


def is_starting(file: ProbeFile) -> bool:
    if any(file.read(START_OFFSET, WORD.size)):
        return True
    body = read_body(file)
    return body is not None and body.state == STARTING
