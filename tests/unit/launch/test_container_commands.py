"""How the command line of a container runtime is rewritten."""

import os
import shlex

import pytest

from nvtop_py.launch.container_advice import script_advice
from nvtop_py.launch.containers import into_container
from nvtop_py.launch.environment import probe_environment


@pytest.mark.parametrize("switch", ["--replace", "--rmi", "--no-hosts", "--env-host"])
def test_the_image_is_found_behind_a_switch_that_only_podman_has(tmp_path, switch):
    podman = tmp_path / "podman"
    podman.write_text(
        """#!/bin/sh\n[ "$3" = some/image ] && echo '[{"Config":{"Env":["LD_PRELOAD=libm.so.6"]}}]'\n"""
    )
    podman.chmod(0o755)
    words = into_container(
        [str(podman), "run", switch, "some/image", "cat", "/proc/self/maps"], {}, probe_environment, False
    ).command
    assert any(word.startswith("LD_PRELOAD=libm.so.6:") for word in words)


def test_srun_gets_flags_that_keep_the_users_own_mounts():
    command = ["srun", "--container-image=hpl.sqsh", "--container-mounts", "/data:/data", "xhpl"]
    unchanged, advice, _ = into_container(command, {}, probe_environment, other_nodes=True)
    folder = os.path.dirname(probe_environment({})["LD_PRELOAD"].split(":")[0])
    assert unchanged == command
    assert f"--container-mounts=/data:/data,{folder}:{folder}:ro" in advice
    assert "--container-env=LD_PRELOAD," in advice
    followed = ["srun", *shlex.split(advice.partition("give srun: ")[2]), command[1], "xhpl"]
    assert into_container(followed, {}, probe_environment, other_nodes=True) == (followed, None, None)


@pytest.mark.parametrize(
    "line",
    [
        "echo docker run image",
        "docker compose run web",
        "docker logs run",
        "python docker.py run",
        "docker",
    ],
)
def test_commands_that_start_no_container_stay_as_they_are(line):
    assert into_container(line.split(), {}, probe_environment, other_nodes=False) == (
        line.split(),
        None,
        None,
    )


@pytest.mark.parametrize(
    "start", ["sudo -E docker run", "mpirun -n 2 singularity -q exec", "time podman container run"]
)
def test_a_runtime_is_recognised_behind_a_launcher_or_prefix(start):
    words = into_container([*start.split(), "image"], {}, probe_environment, other_nodes=False).command
    assert words[len(start.split())] in ("--volume", "--bind")
    assert words[-1] == "image"


@pytest.mark.parametrize(
    ("script", "cure"),
    [
        ("cd /data\nsudo docker  run image", "before 'docker  run' in line 2 of the script"),
        ("mpirun -n 2 /opt/bin/apptainer exec a.sif app", "before 'apptainer exec' in line 1 of the script"),
        ("nvtop-py wrap -- docker run image", None),
        ("true # docker run image", None),
        ("echo 'try docker run'; my-docker run", None),
    ],
)
def test_a_container_in_a_script_is_found_unless_it_is_wrapped_or_only_mentioned(script, cure):
    assert script_advice(["bash", "-ec", script]) == (cure and f"put 'nvtop-py wrap --' {cure}")
