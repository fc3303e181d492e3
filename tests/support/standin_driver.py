"""A libnvidia-ml.so.1 of our own, for processes started with `StandIn.environment`.

    driver = StandIn(tmp_path, "dgx-a100")
    subprocess.run(["nvtop-py", "status"], env=driver.environment)
    with driver.changing() as machine:  # running processes see it at once, and counters carry on
        machine.gpus[3].status = GPU_IS_LOST

`python -m tests.support.standin_driver MACHINE COMMAND...` runs a command on one of the machines,
with traffic.
"""

import contextlib
import dataclasses
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.paths import BUILD, SUPPORT
from tests.support.standin_machines import MACHINES, Gpu, with_traffic
from tests.support.standin_machines import machine as named_machine

SOURCES = SUPPORT / "standin"


def library_folder(old_driver=False):
    """Built once for each state of the sources."""
    sources = sorted(SOURCES.glob("*.[ch]"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    library = BUILD / "standin" / f"{digest}{'-old' * old_driver}" / "libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(f"partial-{os.getpid()}")
        flags = [
            "-O2",
            "-shared",
            "-fPIC",
            "-pthread",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-Wno-unused-parameter",
        ]
        flags += [f"-Wl,-soname,{library.name},-Bsymbolic", *["-DOLD_DRIVER"] * old_driver]
        subprocess.run(["cc", *flags, *SOURCES.glob("*.c"), "-lm", "-o", partial], check=True)
        partial.replace(library)
    return library.parent


def _numbers(*values):
    return " ".join("nan" if value is None else repr(float(value)) for value in values)


def _lines(gpu):
    yield "gpu -"
    for key, value in vars(gpu).items():
        if not isinstance(value, list):
            yield f"{key} {value if isinstance(value, str) else _numbers(value)}"
    for link in gpu.links:
        counts = (*link.rates, *link.raw_rates, *link.bytes, *link.raw_bytes, *link.errors)
        yield f"link {_numbers(link.state, link.peer_type, link.peer_bus, *counts)}"
    yield from (f"user {_numbers(*dataclasses.astuple(user))}" for user in gpu.users)
    yield from (f"instance {_numbers(*dataclasses.astuple(instance))}" for instance in gpu.instances)
    yield from (f"xid {xid}" for xid in gpu.xids)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


class StandIn:
    def __init__(self, folder, machine="dgx-h100"):
        """`machine` is a name in `MACHINES`, or a `Machine`."""
        self.machine = named_machine(machine) if isinstance(machine, str) else machine
        self.root = Path(
            tempfile.mkdtemp(prefix="standin-", dir=folder)
        )  # stands for /sys, /dev, /proc/driver
        self.library = library_folder(self.machine.old_driver) / "libnvidia-ml.so.1"
        self._file = self.root / "machine"
        self._epoch_s = time.monotonic()
        self._write()
        self._plug_in()
        search_path = [str(self.library.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.variables = {
            "LD_LIBRARY_PATH": ":".join(search_path),
            "NVML_STANDIN": str(self._file),
            "NVTOP_PY_SYSTEM_ROOT": str(self.root),
        }

    @property
    def environment(self):
        return os.environ | self.variables

    @contextlib.contextmanager
    def changing(self):
        before_s, self._epoch_s = self._epoch_s, time.monotonic()
        span_s = self._epoch_s - before_s
        for gpu in self.machine.gpus:
            gpu.energy_j = gpu.energy_j and gpu.energy_j + gpu.power_w * span_s
            for link in gpu.links:
                for way in (0, 1):
                    link.bytes[way] += link.rates[way] * span_s
                    link.raw_bytes[way] += link.raw_rates[way] * span_s
        yield self.machine
        self._write()
        time.sleep(0.006)  # the library looks at the file once in 5 ms

    def _write(self):
        machine = self.machine
        quirks = (machine.process_entry_bytes, machine.xids_reach_every_set)
        head = _numbers(self._epoch_s, machine.init_status, machine.init_s, *quirks)
        lines = [f"machine {head}", f"driver {machine.driver}"]
        lines += [line for gpu in machine.gpus for line in _lines(gpu)]
        partial = self._file.with_suffix(".partial")
        partial.write_text("\n".join(lines) + "\n", errors="surrogateescape")
        partial.replace(self._file)

    def _plug_in(self):
        """What the kernel shows of the GPUs."""
        machine = self.machine
        kinds = (
            ["unlisted"] * machine.unlisted
            + ["hidden"] * machine.hidden
            + ["driverless"] * machine.driverless
        )
        further = [Gpu(uuid=f"GPU-further-{n}", bus=0xF0 + n, minor=100 + n) for n in range(len(kinds))]
        for gpu, kind in [*((gpu, "listed") for gpu in machine.gpus), *zip(further, kinds, strict=True)]:
            device = f"sys/bus/pci/devices/{gpu.pci}"
            write_files(self.root, {f"{device}/vendor": "0x10de", f"{device}/class": "0x030200"})
            if kind == "driverless":
                continue
            (self.root / device / "driver").symlink_to("../../../bus/pci/drivers/nvidia")
            facts = {"Model": ascii(gpu.name)[1:-1], "GPU UUID": gpu.uuid, "Device Minor": gpu.minor}
            files = {
                "proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX Kernel Module  {machine.driver}",
                f"proc/driver/nvidia/gpus/{gpu.pci}/information": "\n".join(
                    f"{k}: \t {v}" for k, v in facts.items()
                ),
            }
            write_files(self.root, files | ({} if kind == "hidden" else {f"dev/nvidia{gpu.minor}": ""}))


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in MACHINES:
        sys.exit(f"usage: python -m tests.support.standin_driver {'|'.join(MACHINES)} COMMAND...")
    with tempfile.TemporaryDirectory() as scratch:
        driver = StandIn(scratch, with_traffic(named_machine(sys.argv[1])))
        sys.exit(subprocess.run(sys.argv[2:], env=driver.environment).returncode)
