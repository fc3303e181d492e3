"""Real MPI jobs in real containers, under `run` and `wrap`."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.container_host import IMAGE_FOLDER
from tests.support.paths import PROGRAMS, ROOT
from tests.support.processes import eventually
from tests.support.requirements import program

MPIRUN = ["mpiexec.mpich", "-n", "2"]


def docker(host, client="docker", *flags):
    return [
        client,
        "run",
        "--rm",
        "-v",
        f"{host.work}:{host.work}",
        "-w",
        host.work,
        *flags,
        "localhost/debian",
    ]


def apptainer(*flags):
    return ["apptainer", "--quiet", "exec", "--userns", *flags, IMAGE_FOLDER]


def barriers(host, recording="r", user="ada"):
    (job,) = json.loads(host.run("nvtop-py", "report", "--json", recording, user=user).stdout)["jobs"]
    return sum(function["calls"] for function in job["functions"] if function["name"] == "Barrier")


@pytest.mark.parametrize(("user", "client"), [("root", "podman"), ("ada", "podman"), ("ada", "docker")])
def test_a_job_in_a_container_that_is_gone_is_measured(host, user, client):
    done = host.run(
        "nvtop-py",
        "run",
        "--record=r",
        "--",
        *docker(host, client, *["--gpus", "all"] * (client == "docker")),
        *MPIRUN,
        "./job",
        user=user,
    )
    assert barriers(host, user=user) == 50
    assert "nvtop-py:" not in done.stderr and "ld.so" not in done.stderr


def test_ranks_in_a_container_each_are_one_job(host):
    # Each container has a user namespace of its own, so UCX cannot open its peer's files through /proc.
    rank = [*apptainer("--nv", "--env=UCX_POSIX_USE_PROC_LINK=n"), "./job"]
    host.run("nvtop-py", "run", "--record=r", "--", *MPIRUN, *rank)
    assert barriers(host) == 50
    host.run(*MPIRUN, "nvtop-py", "wrap", "--record=nodes", "--", *rank)
    assert barriers(host, "nodes") == 50


def flags_in(advice):
    return shlex.split(advice.splitlines()[0].rpartition("': ")[2])


@pytest.mark.parametrize("client", ["podman", "docker"])
def test_exec_into_a_running_container_gets_its_cure_first_and_is_then_measured(host, client):
    job = ["--", client, "exec", "dev", *MPIRUN, "./job"]
    host.run(*docker(host, client, "--detach", "--name=dev"), "sleep", "300")
    advice = host.run("nvtop-py", "run", *job).stderr
    assert "ld.so" not in advice
    host.run(client, "kill", "dev")
    job[3] = "cured"
    host.run(*docker(host, client, "--detach", "--name=cured", *flags_in(advice)), "sleep", "300")
    assert "nvtop-py:" not in host.run("nvtop-py", "run", "--record=r", *job).stderr
    assert barriers(host) == 50


def test_an_instance_of_apptainer_gets_its_cure_first_and_is_then_measured(host):
    def job_in_instance(name, *flags):
        host.run("apptainer", "instance", "start", "--userns", "--no-mount=tmp", *flags, IMAGE_FOLDER, name)
        job = ["apptainer", "exec", f"instance://{name}", *MPIRUN, host.work / "job"]
        return host.run("nvtop-py", "run", f"--record={name}", "--", *job).stderr

    advice = job_in_instance("bare", "--bind", host.work)
    assert "ld.so" not in advice
    job_in_instance("cured", "--bind", host.work, *flags_in(advice))
    assert barriers(host, "cured") == 50


def test_a_script_that_starts_the_container_gets_its_cure_first_and_is_then_measured(host):
    line = shlex.join(map(str, [*docker(host), *MPIRUN, "./job"]))
    script = host.work / "job.sh"
    script.write_text(f"#!/bin/sh\n{line}\n")
    script.chmod(0o755)
    cure = "put 'nvtop-py wrap --' before 'docker run' in line 2 of ./job.sh"
    assert host.run("nvtop-py", "run", "--", "./job.sh").stderr.splitlines()[0].endswith(cure)
    script.write_text(f"#!/bin/sh\nnvtop-py wrap -- {line}\n")
    assert "nvtop-py:" not in host.run("nvtop-py", "run", "--record=r", "--", "./job.sh").stderr
    assert barriers(host) == 50


@pytest.mark.parametrize("client", ["podman", "docker"])
def test_a_container_of_a_third_user_gets_its_cure_first_and_is_then_measured(host, client):
    said = host.run("nvtop-py", "run", "--", *docker(host, client, "--user", "4321"), *MPIRUN, "./job").stderr
    cure = re.search(r"runs as user 4321, .*; give it (.*), or", said)[1].split()
    cured = host.run("nvtop-py", "run", "--record=r", "--", *docker(host, client, *cure), *MPIRUN, "./job")
    assert (barriers(host), "nvtop-py:" in cured.stderr) == (50, False)


def test_root_measures_a_container_of_any_user(host):
    job = [*docker(host, "podman", "--user", "4321"), *MPIRUN, "./job", "go"]
    with host.waiting_job("nvtop-py", "run", "--record=r", "--", *job, user="root"):
        eventually(lambda: '"probe"' in host.run("nvtop-py", "status", "--json", user="root").stdout)
    assert barriers(host, user="root") == 50


def test_the_images_own_preload_is_kept(host):
    host.run("podman", "create", "--name=base", "--env=LD_PRELOAD=libm.so.6", "debian", "true", user="root")
    host.run("podman", "commit", "base", "preloading", user="root")
    maps = host.run(
        "nvtop-py", "wrap", "docker", "run", "--rm", "localhost/preloading", "cat", "/proc/self/maps"
    ).stdout
    assert ("libm.so.6" in maps, "libnvtop_py_mpi.so" in maps) == (True, True)


@pytest.mark.parametrize("library", ["musl", "glibc 2.17"])
def test_an_image_with_another_c_library_starts_without_a_word_from_its_loader(host, library):
    root = host.work / "root"
    if library == "musl":
        compiler, libraries = [program("musl-gcc")], Path("/lib").glob("ld-musl-*")
    elif old := next(ROOT.glob(".sysroot/2.17/*/sysroot"), None):
        compiler = ["cc", f"--sysroot={old}", f"-B{old}/usr/lib64", f"-L{old}/lib64", f"-L{old}/usr/lib64"]
        libraries = (path for path in (old / "lib64").iterdir() if path.is_file())
    else:
        pytest.skip("needs container images: make container-images, with micromamba")
    (root / "lib").mkdir(parents=True)
    (root / "lib64").symlink_to("lib")
    for path in libraries:
        shutil.copy(path, root / "lib")
    subprocess.run([*compiler, PROGRAMS / "shows_preloads.c", "-ldl", "-o", root / "hello"], check=True)
    done = host.run("nvtop-py", "run", "--", "podman", "run", "--rm", "--rootfs", root, "/hello", user="root")
    assert (done.stdout, done.stderr.startswith("── nvtop-py")) == ("the probe is loaded\n", True)
