"""Real MPI jobs in real containers, under `run` and `wrap`."""

import json

import pytest

from tests.support.container_host import IMAGE_FOLDER

MPIRUN = ["mpiexec.mpich", "-n", "2"]


def docker(host, client="docker", *flags):
    return [client, "run", "--rm", "-v", f"{host.work}:{host.work}", "-w", host.work, *flags, "localhost/debian"]


def apptainer(*flags):
    return ["apptainer", "--quiet", "exec", "--userns", *flags, IMAGE_FOLDER]


def barriers(host, recording="r", user="ada"):
    (job,) = json.loads(host.run("nvtop-py", "report", "--json", recording, user=user).stdout)["jobs"]
    return sum(function["calls"] for function in job["functions"] if function["name"] == "Barrier")


@pytest.mark.parametrize(("user", "client"), [("root", "podman"), ("ada", "podman"), ("ada", "docker")])
def test_a_job_in_a_container_that_is_gone_is_measured(host, user, client):
    done = host.run("nvtop-py", "run", "--record=r", "--", *docker(host, client), *MPIRUN, "./job", user=user)
    assert barriers(host, user=user) == 50
    assert "nvtop-py:" not in done.stderr and "ld.so" not in done.stderr


def test_ranks_in_a_container_each_are_one_job(host):
    # Each container has a user namespace of its own, so UCX cannot open its peer's files through /proc.
    rank = [*apptainer("--env=UCX_POSIX_USE_PROC_LINK=n"), "./job"]
    host.run("nvtop-py", "run", "--record=r", "--", *MPIRUN, *rank)
    assert barriers(host) == 50
    host.run(*MPIRUN, "nvtop-py", "wrap", "--record=nodes", "--", *rank)
    assert barriers(host, "nodes") == 50
