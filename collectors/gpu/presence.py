"""The NVIDIA GPUs that the kernel knows of, whether or not NVML shows them to us."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from nvtop_py.collectors.host import read_text, system_root
from nvtop_py.core.wording import plural

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"  # NVSwitches, bridges and the audio functions of cards have other classes
_FOR_GUESTS = ("vfio", "pci-stub", "pciback", "nvgrace")

# "ours": bound to NVIDIA's driver, and we may open it. "hidden": kept from us, or given to a guest.
Access = Literal["ours", "hidden", "driverless"]


class PresentGpu(NamedTuple):
    pci: str
    access: Access
    driver: str | None = None
    name: str | None = None
    uuid: str | None = None


def pci_address(domain: int, bus: int, device: int) -> str:
    """Spells the address as sysfs does."""
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def kernel_driver_version() -> str | None:
    found = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", read_text(system_root() / "proc/driver/nvidia/version"))
    return found and found[0]


def hidden_note(hidden: int) -> str:
    return (
        f"This node has {plural(hidden, 'GPU') if hidden else 'GPUs'}, but none is visible from here: a "
        "cgroup, container, virtual machine or the mode of /dev/nvidia* keeps them. Run inside the job "
        "(--job ID) or on the host."
    )


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def present_gpus() -> list[PresentGpu]:
    root = system_root()
    bus, listed = root / "sys/bus/pci/devices", root / "proc/driver/nvidia/gpus"
    drivers: dict[str, str | None] = dict.fromkeys(_names(listed), "nvidia")
    for pci in _names(bus):
        device = f"{bus}/{pci}"
        if read_text(f"{device}/vendor") == _NVIDIA and read_text(f"{device}/class").startswith(
            _DISPLAY_CLASS
        ):
            bound = os.path.islink(f"{device}/driver")
            drivers.setdefault(pci, os.path.basename(os.readlink(f"{device}/driver")) if bound else None)
    gpus = []
    for pci, driver in sorted(drivers.items()):
        facts = dict(
            re.findall(r"^([^:\n]+):\s*(.*)$", read_text(listed / pci / "information"), re.MULTILINE)
        )
        # A device cgroup refuses `access` as it would `open`, and a container has no such file.
        ours = facts.get("GPU Excluded") != "Yes" and os.access(
            root / f"dev/nvidia{facts.get('Device Minor')}", os.R_OK | os.W_OK
        )
        in_use = driver is not None and (driver == "nvidia" or driver.startswith(_FOR_GUESTS))
        uuid = facts.get("GPU UUID", "?")  # question marks until the GPU has started once
        access: Access = "ours" if ours else "hidden" if in_use else "driverless"
        gpus.append(PresentGpu(pci, access, driver, facts.get("Model"), None if "?" in uuid else uuid))
    return gpus
