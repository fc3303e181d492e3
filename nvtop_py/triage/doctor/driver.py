"""The NVIDIA driver, its GPUs and their links."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator

import psutil

from nvtop_py.collectors.gpu.presence import kernel_driver_version
from nvtop_py.collectors.processes.proc_files import read_mapped_paths
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import numbered, plural
from nvtop_py.model.gpus import GpuInfo, GpuLayout
from nvtop_py.triage.doctor.check import Check
from nvtop_py.triage.doctor.programs import output_of

_COUNTERS = {
    "payload": "payload bytes on each link",
    "raw": "bytes on each link, protocol overhead included",
    "total": "only the sum over a GPU's links",
    "none": "the links' state, but no traffic",
}


def _grouped_by(gpus: Iterable[GpuInfo], trait: Callable[[GpuInfo], object]) -> Iterator[tuple[str, GpuInfo]]:
    """Yields the name of each group of GPUs that share a trait, and its first GPU."""
    groups = grouped((trait(gpu), gpu) for gpu in gpus)
    for group in groups.values():
        yield numbered("GPU", (gpu.index for gpu in group)), group[0]


def _library_version() -> str | None:
    """Reads it from the loaded file's name, since NVML will not say once it fails to start."""
    found = re.search(r"/libnvidia-ml\.so\.(\d+\.[\d.]+)", "\n".join(read_mapped_paths("self")))
    return found[1] if found else None


def gpu_checks(layout: GpuLayout) -> list[Check]:
    working = [gpu for gpu in layout.gpus if not gpu.error]
    activity = list(_activity(working))
    dcgm = _dcgm(needed=any(check.state == "limited" for check in activity))
    return [*_driver(layout), *_links(working), *activity, dcgm]


def _driver(layout: GpuLayout) -> Iterator[Check]:
    versions = {
        "kernel module": kernel_driver_version() or layout.driver,
        "libnvidia-ml": _library_version(),
        "CUDA up to": layout.cuda,
    }
    found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    if not layout.gpus:
        reason, _, fix = (layout.note or "NVML gave no answer. See dmesg and nvidia-smi.").partition(". ")
        yield Check("driver", "missing", f"{reason}{f' ({found})' if found else ''}", fix or None)
    else:
        yield Check("driver", "ok", found)
    for name, gpu in _grouped_by(layout.gpus, lambda gpu: (gpu.name, gpu.error, gpu.mig)):
        if gpu.error:
            fix = "'nvtop-py status --check' and dmesg say more; a lost GPU usually needs a reboot."
            yield Check("GPUs", "limited", f"{name}: {gpu.error}", fix)
            continue
        capability = gpu.compute_capability and "compute capability {}.{}".format(*gpu.compute_capability)
        facts = (gpu.name, gpu.sm_count and f"{gpu.sm_count} SMs", capability, gpu.mig and "in MIG mode")
        yield Check("GPUs", "ok", f"{name}: {', '.join(str(fact) for fact in facts if fact)}")


def _links(working: list[GpuInfo]) -> Iterator[Check]:
    for name, gpu in _grouped_by(working, lambda gpu: (len(gpu.links), gpu.link_counter, gpu.link_note)):
        if not gpu.links:
            yield Check("links", "note", f"{name}: {gpu.link_note or 'no NVLink'}")
            continue
        detail = f"{name}: {plural(len(gpu.links), 'link')}; {gpu.link_note or _COUNTERS[gpu.link_counter]}"
        if gpu.link_counter in ("payload", "raw"):
            yield Check("links", "ok", detail)
        else:
            fix = "No setting adds them; 'nvtop-py bench gpu' shows by bandwidth whether links work."
            yield Check("links", "limited", detail, fix)
    for name, gpu in _grouped_by(working, lambda gpu: gpu.fabric):
        if gpu.fabric_is_down:
            fix = "As root: systemctl start nvidia-fabricmanager, in the version of the driver."
            yield Check("fabric", "limited", f"{name}: joining the NVSwitch fabric: {gpu.fabric}", fix)


def _activity(working: list[GpuInfo]) -> Iterator[Check]:
    for name, gpu in _grouped_by(working, lambda gpu: (gpu.sm_source, gpu.missing.get("sm_active_pct"))):
        reason = gpu.missing.get("sm_active_pct")
        if gpu.sm_source == "gpm" and not reason:
            yield Check("GPM", "ok", f"{name}: SM activity, occupancy and pipes are measured")
        else:
            fix = "Start the job with 'nvtop-py run' for a bound from its grids, or watch with --dcgm."
            yield Check("GPM", "limited", f"{name}: {reason or 'it needs Hopper or later'}", fix)
    if not working:
        yield Check("GPM", "note", "no GPU to ask; it needs Hopper or later")


def _dcgm(needed: bool) -> Check:
    """Only looks for DCGM: reading a metric would lock out Nsight."""
    fix = "As root: install NVIDIA's datacenter-gpu-manager, then systemctl enable --now nvidia-dcgm."
    detail = "dcgmi is not on the PATH"
    if program := shutil.which("dcgmi"):
        version = re.search(r"\d+\.\d+\.\d+", output_of([os.path.abspath(program), "--version"]).text)
        found = f"{program}, version {version[0] if version else 'unknown'}"
        if any(process.info["name"] == "nv-hostengine" for process in psutil.process_iter(["name"])):
            detail = f"{found}, and nv-hostengine runs; --dcgm uses it, and locks out Nsight"
            return Check("DCGM", "ok", detail)
        detail = f"{found}, but no nv-hostengine is seen running"
        fix = "As root: systemctl start nvidia-dcgm."
    if not needed:
        return Check("DCGM", "note", f"{detail}; only GPUs without GPM need it")
    return Check("DCGM", "limited" if program else "missing", detail, fix)
