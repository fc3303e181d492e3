"""Containers, Slurm's GPU binding, and what is masked in a command line."""

import pytest

from nvtop_py.collectors.processes.confinement import container_of, gpus_of_slurm_task
from nvtop_py.model.secrets import without_secrets


def test_options_that_only_sound_like_secrets_stay():
    command = (
        "serve",
        "--tokenizer",
        "gpt2",
        "--max-token",
        "9",
        "--tokens=4",
        "--use-token",
        "--key",
        "loss",
    )
    assert without_secrets(command) == command


@pytest.mark.parametrize(
    ("cgroup", "environment", "container"),
    [
        (f"/system.slice/docker-{'3f9c' * 16}.scope", {}, "docker:3f9c3f9c3f9c"),
        (f"/docker/{'3f9c' * 16}", {}, "docker:3f9c3f9c3f9c"),
        (f"/kubepods.slice/kubepods-pod1.slice/cri-containerd-{'ab' * 32}.scope", {}, "k8s:abababababab"),
        (f"/user.slice/libpod-{'01' * 32}.scope/container", {}, "podman:010101010101"),
        ("/user.slice", {"APPTAINER_CONTAINER": "/images/hpl.sif"}, "apptainer:hpl.sif"),
        ("/system.slice/docker.service", {}, None),
    ],
)
def test_containers_are_named_from_their_cgroup_or_their_runtimes_variables(cgroup, environment, container):
    assert container_of(cgroup, environment) == container


@pytest.mark.parametrize(
    ("environment", "allowed"),
    [
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0"}, 1),
        ({"SLURM_GPU_BIND": "single:1", "CUDA_VISIBLE_DEVICES": "0"}, 1),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none", "CUDA_VISIBLE_DEVICES": "0"}, None),
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "3"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0"}, None),
    ],
)
def test_a_gpu_bound_to_a_slurm_task_is_a_fence_but_a_visible_device_alone_is_not(environment, allowed):
    assert (
        gpus_of_slurm_task("/system.slice/slurmstepd.scope/job_7/step_0/user/task_2", environment) == allowed
    )
