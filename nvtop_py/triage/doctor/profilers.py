"""Every copy of NVIDIA's profilers on this machine: installers scatter them, and PATH picks one."""

import glob
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from nvtop_py.collectors.host import system_root
from nvtop_py.triage.doctor.check import Check
from nvtop_py.triage.doctor.programs import output_of
from nvtop_py.triage.doctor.system import counters_need_root

# Each tool, and the command-line one whose version it shares. A GUI would open if asked for its version.
TOOLS = {"nsys": "nsys", "nsys-ui": "nsys", "nsight-sys": "nsys", "ncu": "ncu", "ncu-ui": "ncu", "nvvp": None}
_PARENTS = ("usr/local", "usr/lib", "usr/lib/*-linux-gnu", "opt", "opt/nvidia", "opt/nvidia/hpc_sdk/*/*")
_HOMES = ("", ".local", "opt", "nvidia", "*conda*", "miniforge3")
_INSTALLS = (
    "[Nn][Ss]ight[-_ ]*", "[Nn][Ss]ight[-_ ]*/[0-9]*", "NVIDIA-Nsight-*", "profilers/*",
    "profilers/*/Nsight_*", "cuda*", "cuda/[0-9]*", "cuda*/nsight-*",
)  # fmt: skip
# Nsight Compute ships an nsys of its own, under host/.
_INSIDE = ("", "bin", "target-linux-*", "host-linux-*", "host/target-linux-*")
_RELEASE = re.compile(r"20\d\d\.\d+(?:\.\d+)*")


class Profiler(Struct, frozen=True):
    tool: str
    path: str
    version: str | None
    picked: bool  # it is the one that PATH gives
    problem: str | None = None


def _folders() -> list[str]:
    root, home = glob.escape(str(system_root())), glob.escape(os.path.expanduser("~"))
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX")]
    toolkits += [os.path.dirname(os.path.dirname(nvcc))] if (nvcc := shutil.which("nvcc")) else []
    own = [glob.escape(toolkit) for toolkit in toolkits if toolkit]
    parents = [*own, *(os.path.join(root, p) for p in _PARENTS), *(os.path.join(home, p) for p in _HOMES)]
    installs = [
        *own,
        home + "/.local",
        *(os.path.join(parent, name) for parent in parents for name in _INSTALLS),
    ]
    found = [
        folder
        for install in installs
        for match in sorted(glob.glob(install))
        for inside in _INSIDE
        for folder in sorted(glob.glob(os.path.join(glob.escape(match), inside)))
    ]
    return [os.path.abspath(folder) for folder in (*os.get_exec_path(), *found, os.path.expanduser("~/bin"))]


def find_profilers() -> list[Profiler]:
    paths: dict[tuple[str, str], str] = {}  # links to one file count once, under the name that comes first
    for folder in _folders():
        for tool in TOOLS:
            if os.path.isfile(path := os.path.join(folder, tool)) and os.access(path, os.X_OK):
                paths.setdefault((tool, os.path.realpath(path)), path)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(_described, [tool for tool, _ in paths], paths.values())
        return sorted(found, key=lambda profiler: list(TOOLS).index(profiler.tool))


def _described(tool: str, path: str) -> Profiler:
    real, picked = os.path.realpath(path), shutil.which(tool)
    on_path = picked is not None and os.path.realpath(picked) == real
    asked = TOOLS[tool]
    if asked is None:
        toolkit = re.search(r"cuda[-/](\d+\.\d+)", real)
        return Profiler(tool, path, toolkit and f"of CUDA {toolkit[1]}", on_path)
    by_folder = next(iter(_RELEASE.findall(real)), None)
    sibling = os.path.join(os.path.dirname(path), asked)
    # Do not run a file that is off the user's PATH and belongs to another user.
    trusted = os.path.isfile(sibling) and (on_path or os.stat(sibling).st_uid in (0, os.geteuid()))
    if not trusted or (by_folder and tool != asked):
        return Profiler(tool, path, by_folder, on_path)
    printed = output_of([sibling, "--version"], scratch_variables=("HOME",))
    # ncu prints its copyright years first.
    said = re.search(rf"[Vv]ersion:? ({_RELEASE.pattern})", printed.text) if printed.succeeded else None
    problem = None if printed.succeeded or tool != asked else printed.last_line
    return Profiler(tool, path, said[1] if said else by_folder, on_path, problem)


def profiler_checks(profilers: list[Profiler]) -> list[Check]:
    checks = []
    for tool in TOOLS:
        copies = [profiler for profiler in profilers if profiler.tool == tool]
        checks += [_copy_check(profiler, copies) for profiler in copies]
        if copies and (needs := _needs(tool, copies)):
            checks.append(needs)
    if absent := [tool for tool in TOOLS if all(profiler.tool != tool for profiler in profilers)]:
        fix = (
            "Nsight Systems (nsys) and Nsight Compute (ncu) unpack into any folder from NVIDIA's .run files."
        )
        checks.append(
            Check("not found", "note", ", ".join(absent), fix if {"nsys", "ncu"} & set(absent) else None)
        )
    return checks


def _release(profiler: Profiler) -> list[int]:
    return [] if profiler.problem else [int(part) for part in re.findall(r"\d+", profiler.version or "0")]


def _copy_check(profiler: Profiler, copies: list[Profiler]) -> Check:
    detail = f"{profiler.path}, version {profiler.version or 'unknown'}"
    if profiler.picked:
        detail += ", picked by PATH"
    best = max(copies, key=lambda copy: (_release(copy), copy.picked))
    use_best = f'export PATH={shlex.quote(os.path.dirname(best.path))}:"$PATH"'
    if profiler.problem:
        fix = "Install it again." if best.problem else use_best if profiler.picked else None
        return Check(profiler.tool, "missing", f"{detail}, does not run: {profiler.problem}", fix)
    if profiler.picked and profiler.version and not best.picked:
        return Check(profiler.tool, "note", f"{detail}, though {best.version} is installed", use_best)
    if profiler is best and not any(copy.picked for copy in copies):
        return Check(profiler.tool, "note", f"{detail}; PATH has no {profiler.tool}", use_best)
    return Check(profiler.tool, "ok" if profiler.picked else "note", detail)


def _needs(tool: str, copies: list[Profiler]) -> Check | None:
    root = {True: "needs root", False: "needs no root", None: "may need root"}[counters_need_root()]
    if tool == "nsys":
        return Check(tool, "note", f"tracing CUDA needs no root; sampling GPU metrics {root}")
    if tool == "ncu":
        return Check(tool, "note", f"profiling a kernel {root}")
    if tool != "nvvp":
        return None
    java = shutil.which("java")
    version = java and re.search(r'version "([^"]+)"', output_of([os.path.abspath(java), "-version"]).text)
    found = f"PATH has Java {version[1]}" if version else "PATH has no Java"
    detail = f"it needs Java 8, and {found}; reading metrics {root}; it cannot profile Ampere or later"
    if version and version[1].startswith("1.8"):
        return Check(tool, "note", detail)
    fix = f"Use nsys and ncu, or install Java 8 and run: {shlex.quote(copies[0].path)} -vm JAVA8/bin/java"
    return Check(tool, "limited", detail, fix)
