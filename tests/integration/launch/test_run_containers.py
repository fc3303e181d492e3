"""`run` and `wrap` around container runtimes, played by a stand-in that uses real namespaces."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import NVTOP_PY
from tests.support.paths import ROOT
from tests.support.requirements import require_user_namespaces

STARTS = {"docker": "run --rm --gpus all", "apptainer": "exec", "enroot": "start"}
MAPS = ["some/image", "cat", "/proc/self/maps"]


@pytest.fixture
def launch(tmp_path):
    """Runs a copy of nvtop-py, whose probes the containers do not have unless they are mounted."""
    require_user_namespaces()
    shutil.copytree(ROOT / "nvtop_py", tmp_path / "nvtop_py")
    (tmp_path / "bin").mkdir()
    for runtime in STARTS:
        program = tmp_path / "bin" / runtime
        program.write_text(
            f"#!{sys.executable}\n" + (ROOT / "tests/support/programs/standin_runtime.py").read_text()
        )
        program.chmod(0o755)
    given = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "STANDIN_HIDES": f"{tmp_path}/nvtop_py/collectors/probes",
    }

    def launch(*words, **variables):
        options = {"cwd": tmp_path, "env": {**os.environ, **given, **variables}, "timeout": 120, "input": ""}
        return subprocess.run([*NVTOP_PY, *words], capture_output=True, text=True, check=True, **options)

    return launch


@pytest.mark.parametrize("runtime", STARTS)
def test_the_probe_is_loaded_inside_without_a_word_from_the_loader(launch, runtime):
    done = launch("wrap", runtime, *STARTS[runtime].split(), *MAPS)
    assert ("libnvtop_py_mpi.so" in done.stdout, done.stderr) == (True, "")


@pytest.mark.parametrize(
    "given", ["-e LD_PRELOAD=libm.so.6", "--env=LD_PRELOAD=libm.so.6", "--env-file vars", ""]
)
def test_a_preload_of_the_command_or_of_the_image_is_kept(launch, tmp_path, given):
    (tmp_path / "vars").write_text("LD_PRELOAD=libm.so.6\n")
    image = json.dumps([f"LD_PRELOAD={'libz.so.1' if given else 'libm.so.6'}"])
    maps = launch(
        "wrap", "docker", "run", "--gpus", "all", *given.split(), "--rm", *MAPS, STANDIN_IMAGE=image
    ).stdout
    assert [name in maps for name in ("libm.so.6", "libnvtop_py_mpi.so", "libz.so")] == [True, True, False]


@pytest.mark.parametrize("runtime", STARTS)
def test_the_programs_own_arguments_are_not_taken_for_the_runtimes(launch, runtime):
    program = ["printf", "%s ", "-e", "LD_PRELOAD=mine", "--env=LD_PRELOAD=mine"]
    done = launch("wrap", runtime, *STARTS[runtime].split(), "some/image", *program)
    assert done.stdout == "-e LD_PRELOAD=mine --env=LD_PRELOAD=mine "


def test_a_preload_that_is_passed_by_name_alone_has_the_probes_path_inside(tmp_path):
    require_user_namespaces()
    shutil.copytree(ROOT / "nvtop_py", tmp_path / "my tools/nvtop_py")
    (tmp_path / "docker").symlink_to("/bin/echo")
    command = [*NVTOP_PY, "wrap", tmp_path / "docker", "run", "-e", "LD_PRELOAD", "image"]
    environment = {**os.environ, "LD_PRELOAD": "libm.so.6"}
    flags = subprocess.check_output(command, cwd=tmp_path / "my tools", env=environment, text=True)
    inside = f"/nvtop-py{tmp_path}/my_tools/nvtop_py/collectors/probes"
    assert flags.endswith(
        f" -e LD_PRELOAD=libm.so.6:{inside}/libnvtop_py_mpi.so:{inside}/libnvtop_py_cuda.so image\n"
    )


def test_a_job_in_a_container_that_is_gone_is_in_the_report(launch):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    code = "from mpi4py import MPI\nfor _ in range(25): MPI.COMM_WORLD.Barrier()"
    launch(
        "run",
        "--record",
        "job.zst",
        "docker",
        "run",
        "some/image",
        mpiexec,
        "-n",
        "2",
        sys.executable,
        "-c",
        code,
    )
    [job] = json.loads(launch("report", "job.zst", "--json").stdout)["jobs"]
    assert [function["calls"] for function in job["functions"] if function["name"] == "Barrier"] == [50]


def test_across_nodes_the_flags_are_only_printed_and_they_work_as_printed(launch):
    other_node = ["--via", "env NODE={host}", "-H", "node2"]
    done = launch("run", *other_node, "--", "apptainer", "exec", *MAPS)
    assert "libnvtop_py" not in done.stdout and "LD_PRELOAD cannot be preloaded" not in done.stderr
    flags = shlex.split(done.stderr.splitlines()[0].partition("add after 'apptainer exec': ")[2])
    again = launch("run", *other_node, "--", "apptainer", "exec", *flags, *MAPS)
    assert "libnvtop_py_mpi.so" in again.stdout and "add after" not in again.stderr


def test_a_probe_in_a_folder_with_a_space_gets_a_name_inside_that_ld_preload_can_hold(tmp_path):
    require_user_namespaces()
    shutil.copytree(ROOT / "nvtop_py", tmp_path / "my tools/nvtop_py")
    (tmp_path / "docker").symlink_to("/bin/echo")
    command = [*NVTOP_PY, "wrap", tmp_path / "docker", "run", "image"]
    flags = subprocess.check_output(command, cwd=tmp_path / "my tools", text=True)
    inside = f"/nvtop-py{tmp_path}/my_tools/nvtop_py/collectors/probes"
    assert f"--volume {tmp_path}/my tools/nvtop_py/collectors/probes:{inside}:ro " in flags
    assert f"--env LD_PRELOAD={inside}/libnvtop_py_mpi.so:{inside}/libnvtop_py_cuda.so " in flags
    assert "LD_LIBRARY_PATH" not in flags
