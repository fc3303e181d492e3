import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nvtop_py.model.gpus import GpuLayout
from nvtop_py.triage.doctor import mpi, probes, programs, system
from nvtop_py.triage.doctor.diagnosis import _panes
from nvtop_py.triage.doctor.profilers import find_profilers, profiler_checks
from tests.support.commands import NVTOP_PY
from tests.support.standin_driver import StandIn, write_files
from tests.support.standin_machines import VERSION_MISMATCH, machine


def doctor(environment):
    report = json.loads(subprocess.check_output([*NVTOP_PY, "doctor", "--json"], env=environment))
    checks = {check["name"]: check for topic in report["checks"].values() for check in topic}
    assert [name for name, c in checks.items() if c["state"] in ("limited", "missing") and not c["fix"]] == []
    return {pane["name"]: pane["state"] for pane in report["panes"]}, checks


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A machine with nothing on it."""
    monkeypatch.setenv("NVTOP_PY_SYSTEM_ROOT", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "usr/local/bin"))
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_a_hopper_node_has_gpm_and_link_counters_and_the_probes_load(tmp_path):
    panes, checks = doctor(StandIn(tmp_path, "dgx-h100").environment)
    assert (panes["NVLink"], checks["GPM"]["state"]) == ("ok", "ok")
    assert "580.65.06" in checks["driver"]["detail"] and "18 links" in checks["links"]["detail"]
    assert [checks[f"{kind} probe"]["state"] for kind in ("MPI", "CUDA", "NCCL")] == ["ok"] * 3


def test_a_v100_is_told_what_it_lacks_and_how_to_get_dcgm(tmp_path):
    panes, checks = doctor(StandIn(tmp_path, "dgx1-v100").environment | {"PATH": str(tmp_path)})
    assert (panes["NVLink"], panes["GPUs"]) == ("limited", "limited")
    assert "datacenter-gpu-manager" in checks["DCGM"]["fix"]


def test_a_broken_driver_is_named_with_its_fix(tmp_path):
    node = machine("h100x1")
    node.init_status = VERSION_MISMATCH
    panes, checks = doctor(StandIn(tmp_path, node).environment)
    assert [panes[name] for name in ("NVLink", "GPUs", "Kernels")] == ["missing"] * 3
    assert "mismatch" in checks["driver"]["detail"] and "Reboot" in checks["driver"]["fix"]


def test_it_changes_nothing(tmp_path):
    script(
        tmp_path / "home/bin/nsys", 'echo >"$HOME/.nsys"; echo >here; echo "Nsight Systems version 2024.1.1"'
    )
    (tmp_path / "tmp").mkdir()
    folders = {"HOME": "home", "TMPDIR": "tmp", "NVTOP_PY_PROBE_DIR": "probes"}
    before = sorted(tmp_path.rglob("*"))
    environment = os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}
    text = subprocess.check_output([*NVTOP_PY, "doctor"], env=environment, cwd=tmp_path, text=True)
    assert "2024.1.1" in text and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", ["mpi", "cuda", "nccl"])
def test_a_probe_that_is_there_but_does_not_load_is_missing(tmp_path, monkeypatch, kind):
    (damaged := tmp_path / "libnvtop_py_probe.so").write_text("no library" * 100)
    monkeypatch.setattr(probes, "probe_path", lambda kind: damaged)
    monkeypatch.setattr("nvtop_py.launch.environment.probe_file", lambda kind: str(damaged))
    (check,) = probes.probe_checks(kind)
    assert check.state == "missing" and "invalid ELF header" in check.detail


def test_another_injected_tool_keeps_the_cuda_probe_off(monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "/opt/other/libtool.so")
    assert probes.probe_checks("cuda")[0].fix == "unset CUDA_INJECTION64_PATH"
    monkeypatch.setenv("NCCL_PROFILER_PLUGIN", "/opt/other/libinspector.so")
    assert probes.probe_checks("nccl")[0].fix == "unset NCCL_PROFILER_PLUGIN"


def test_another_injected_tool_leaves_the_kernels_measurable(tmp_path):
    variables = {"CUDA_INJECTION64_PATH": "/opt/other/libtool.so"}
    panes, checks = doctor(StandIn(tmp_path, "h100x1").environment | variables)
    assert (checks["CUDA probe"]["state"], checks["tracing"]["state"]) == ("ok", "limited")
    assert panes["Kernels"] != "missing"


def test_cupti_is_loaded_and_must_not_be_newer_than_the_driver(tmp_path, monkeypatch):
    source = "int cuptiGetVersion(unsigned *version) { *version = 130042; return 0; }"
    library = tmp_path / "libcupti.so.13"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True)
    monkeypatch.setenv("NVTOP_PY_CUPTI", str(library))
    assert probes.cupti_check("13.0").detail == f"{library}, API version 130042"
    assert probes.cupti_check("11.8").fix == "pip install nvidia-cuda-cupti-cu11"


def test_a_cupti_that_answers_with_an_error_is_not_called_ok(tmp_path, monkeypatch):
    # CUPTI 13.5 does this on a machine without a driver.
    source = "int cuptiGetVersion(unsigned *version) { return 999; }"
    library = tmp_path / "libcupti.so.13"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode(), check=True)
    monkeypatch.setenv("NVTOP_PY_CUPTI", str(library))
    without_driver, with_driver = probes.cupti_check(None), probes.cupti_check("13.0")
    assert (without_driver.state, with_driver.state) == ("note", "limited")
    assert f"{library} loads, but answers with error 999" in with_driver.detail
    assert "nvidia-cuda-cupti==13.0.*" in with_driver.fix


def test_every_profiler_is_found_with_its_version_and_path_picks_one(root):
    old, new = root / "usr/local/cuda-11.4", root / "opt/nvidia/nsight-systems/2025.1.1"
    script(old / "bin/nsys", "echo NVIDIA Nsight Systems version 2021.2.4.12-a25c8fd")
    script(new / "target-linux-x64/nsys", "echo NVIDIA Nsight Systems version 2025.1.1.65-251135v0")
    script(
        root / "home/NVIDIA-Nsight-Compute/ncu",
        "echo Copyright 2018-2024; echo Version 2024.3.2.0 '(build 1)'",
    )
    for window in (
        new / "host-linux-x64/nsys-ui",
        old / "bin/nsight-sys",
        old / "bin/nvvp",
        root / "home/NVIDIA-Nsight-Compute/ncu-ui",
    ):
        script(window, f"echo >{root}/opened")
    (root / "usr/local/cuda").symlink_to(old)
    (root / "usr/local/bin").mkdir()
    (root / "usr/local/bin/nsys").symlink_to(old / "bin/nsys")
    found = find_profilers()
    assert [(profiler.tool, profiler.version, profiler.picked) for profiler in found] == [
        ("nsys", "2021.2.4.12", True),
        ("nsys", "2025.1.1.65", False),
        ("nsys-ui", "2025.1.1", False),
        ("nsight-sys", "2021.2.4.12", False),
        ("ncu", "2024.3.2.0", False),
        ("ncu-ui", "2024.3.2.0", False),
        ("nvvp", "of CUDA 11.4", False),
    ]
    assert not (root / "opened").exists()
    checks = profiler_checks(found)
    assert checks[0].fix == f'export PATH={new}/target-linux-x64:"$PATH"'
    assert "needs Java 8, and PATH has no Java" in checks[-1].detail


def test_a_profiler_that_fails_or_hangs_is_reported(root, monkeypatch):
    monkeypatch.setattr(programs, "TIMEOUT_S", 2)
    script(root / "usr/local/bin/nsys", "echo Error: Nsight Systems has not been installed; exit 1")
    script(root / "usr/local/bin/ncu", "exec /bin/sleep 100")
    problems = [profiler.problem for profiler in find_profilers()]
    assert problems == ["Error: Nsight Systems has not been installed", "it gave no answer in 2 s"]


@pytest.mark.parametrize(
    ("value", "said"), [(1, "profiling a kernel needs root"), (0, "profiling a kernel needs no root")]
)
def test_the_driver_decides_whether_ncu_needs_root(root, value, said):
    write_files(root, {"proc/driver/nvidia/params": f"ResmanDebugLevel: 0\nRmProfilingAdminOnly: {value}"})
    script(root / "usr/local/bin/ncu", "echo Version 2024.3.2.0")
    assert said in [check.detail for check in profiler_checks(find_profilers())]
    assert ("NVreg_RestrictProfilingToAdminUsers=0" in (system.profiling_check().fix or "")) == bool(value)


def test_a_container_s_limits_are_named(root):
    limits = {"sys/fs/cgroup/memory.max": 4 * 2**30, "sys/fs/cgroup/cpu.max": "150000 100000"}
    write_files(root, {".dockerenv": "", **limits})
    checks = {check.name: check.detail for check in system.container_checks(GpuLayout(hidden=7))}
    assert "in a container" in checks["container"] and "hides 7 GPUs" in checks["devices"]
    assert "4.0 GiB; CPU time limited to 1.5 cores" in checks["container"]


def test_a_probe_folder_that_cannot_be_made_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("NVTOP_PY_PROBE_DIR", str(tmp_path / "absent" / "probes"))
    assert system.shared_memory_check().state == "missing"


@pytest.mark.parametrize(("built", "state"), [("true", "ok"), ("false", "limited")])
def test_open_mpi_says_whether_it_is_cuda_aware(root, built, state):
    script(root / "usr/local/bin/mpiexec", "echo 'mpiexec (Open MPI) 5.0.3'")
    script(
        root / "usr/local/bin/ompi_info", f"echo mca:mpi:base:param:mpi_built_with_cuda_support:value:{built}"
    )
    found, aware, _ = mpi.mpi_checks(has_gpus=True)
    assert (found.detail.split(",")[0], aware.state) == ("Open MPI 5.0.3", state)


def test_mvapich_is_not_taken_for_the_mpich_whose_launcher_it_ships(root):
    script(root / "usr/local/bin/mpiexec", "printf 'HYDRA build details:\\n    Version:    4.3.0\\n'")
    script(root / "usr/local/bin/mpichversion", "echo 'MVAPICH Version:      4.1'")
    assert mpi.mpi_checks(has_gpus=True)[0].detail.startswith("MVAPICH 4.1, at")


def test_a_real_launcher_and_the_library_of_mpi4py_are_recognised(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    if not shutil.which("mpichversion"):
        pytest.skip("needs MPICH in the virtual environment")
    version = subprocess.check_output(["mpichversion", "--version"], text=True).split()[-1]
    found, aware, binding = mpi.mpi_checks(has_gpus=True)
    assert found.detail.startswith(f"MPICH {version}") and binding.detail.endswith(f"MPICH {version}")
    assert aware.state == "limited"


def test_a_pane_that_cannot_be_filled_says_so_and_where_to_look():
    nvlink = _panes(GpuLayout(), lacking={"driver"})[0]
    assert (nvlink.name, nvlink.detail) == ("NVLink", "cannot be measured; see driver below")
