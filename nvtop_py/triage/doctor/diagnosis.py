"""Runs every check, and says from them what each pane can show."""

import platform
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import metadata

from msgspec import Struct

from nvtop_py import __version__
from nvtop_py.collectors.options import Options
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.reports.plain_text import paragraphs
from nvtop_py.triage.doctor import driver, mpi, probes, stacks, system
from nvtop_py.triage.doctor.check import Check
from nvtop_py.triage.doctor.gpu_watch import GpuWatch
from nvtop_py.triage.doctor.profilers import Profiler, find_profilers, profiler_checks

_PACKAGES = ("nvidia-ml-py", "textual", "numpy", "msgspec", "psutil")


class Diagnosis(Struct, frozen=True):
    platform: dict[str, str | None]
    panes: list[Check]
    checks: dict[str, list[Check]]  # by topic
    profilers: list[Profiler]


def diagnose() -> Diagnosis:
    with ThreadPoolExecutor() as pool:
        found = pool.submit(find_profilers)
        cuda, mpi_probe, nccl = (pool.submit(probes.probe_checks, kind) for kind in ("cuda", "mpi", "nccl"))
        with closing(GpuWatch(Options())) as watch:
            layout = watch.layout
        cupti = pool.submit(probes.cupti_check, layout.cuda)
        libraries = pool.submit(mpi.mpi_checks, bool(layout.gpus))
        container, folder = system.container_checks(layout), system.shared_memory_check()
        checks = {
            "GPUs": driver.gpu_checks(layout),
            "Probes": [*cuda.result(), cupti.result(), *mpi_probe.result(), *nccl.result(), folder],
            "MPI": libraries.result(),
            "Stacks": stacks.stack_checks(),
            "Permissions": [*container, system.sampling_check(), system.profiling_check()],
            "Profilers": profiler_checks(found.result()),
        }
    lacking = {
        check.name for own in checks.values() for check in own if check.state in ("limited", "missing")
    }
    return Diagnosis(_platform(), _panes(layout, lacking), checks, found.result())


def _platform() -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "Linux": f"{platform.release()} {platform.machine()}",
        "libc": platform.libc_ver()[1] or None,
        "Python": platform.python_version(),
    }
    for package in _PACKAGES:
        versions[package] = next((found.version for found in metadata.distributions(name=package)), None)
    return versions


def _panes(layout: GpuLayout, lacking: set[str]) -> list[Check]:
    def pane(name: str, shows: str, needs: tuple[str, ...], losses: dict[str, str]) -> Check:
        if absent := [need for need in needs if need in lacking]:
            return Check(name, "missing", f"cannot be measured; see {' and '.join(absent)} below")
        lost = dict.fromkeys(loss for check, loss in losses.items() if check in lacking)
        return Check(name, "limited" if lost else "ok", "; ".join([shows, *lost]))

    unprobed = "but only as an estimate by sampling, without calls or waiting"
    links = pane(
        "NVLink",
        "each link's state, traffic and errors",
        ("driver",),
        {"links": "but not every link's own traffic", "fabric": "the fabric is not up"},
    )
    if layout.gpus and not any(gpu.links for gpu in layout.gpus):
        links = Check("NVLink", "note", "only PCIe and the network: no GPU here has a link")
    probed = not lacking & {"MPI probe", "/dev/shm"}
    return [
        links,
        pane(
            "GPUs",
            "busy, SM activity, memory, power, clocks and errors",
            ("driver",),
            {
                "GPM": "SM activity only as a bound, or with --dcgm",
                "GPUs": "not for every GPU",
                "devices": "not for every GPU",
            },
        ),
        pane(
            "Kernels",
            "names, grids and times, under 'nvtop-py run' or 'wrap'",
            ("driver", "CUDA probe", "/dev/shm"),
            {
                "CUPTI": "times inside graphs only if the job brings a CUPTI",
                "tracing": "no times inside graphs",
            },
        ),
        pane(
            "Ranks",
            "MPI time, waiting and calls, under 'nvtop-py run' or 'wrap'"
            if probed
            else f"MPI time, {unprobed}",
            ()
            if probed or "perf_event_paranoid" not in lacking
            else ("MPI probe", "/dev/shm", "perf_event_paranoid"),
            {"perf_event_paranoid": "nothing for a job started without them"}
            | dict.fromkeys(("MPI probe", "/dev/shm"), "see Probes below"),
        ),
        pane("Processes", "ranks, and whoever holds a GPU", (), {"pids": "only those in this PID namespace"}),
    ]


def diagnosis_sections(diagnosis: Diagnosis) -> list[list[str]]:
    versions = ", ".join(f"{name} {version}" for name, version in diagnosis.platform.items() if version)
    sections = [paragraphs([f"nvtop-py {__version__}, {versions}"])]
    for topic, checks in {"What each pane can measure here": diagnosis.panes, **diagnosis.checks}.items():
        width = max(len(check.name) for check in checks)
        lines = [topic]
        for check in checks:
            start = f"  {check.state:8}{check.name:{width}}  "
            lines += paragraphs([check.detail], start)
            if check.fix:  # on one line, to be copied
                lines.append(f"{'':{len(start)}}fix: {check.fix}")
        sections.append(lines)
    return sections
