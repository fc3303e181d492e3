"""The manual's command for Slurm, with a real Slurm and a real image file of Apptainer."""

import os
import subprocess

from tests.support.commands import NVTOP_PY
from tests.support.container_host import IMAGE_FOLDER, SYSTEMS
from tests.support.namespace_lab import Lab


def test_srun_gets_the_probes_into_an_image_file_on_each_node(booted_host, tmp_path):
    apptainer, image = SYSTEMS / "tools/bin/apptainer", tmp_path / "debian.sif"
    build = [apptainer, "--quiet", "build", "--mksquashfs-args=-noD -noF", image, IMAGE_FOLDER]
    path = f"PATH={apptainer.parent}:{os.defpath}"
    subprocess.run(["env", path, *build], check=True)
    (tmp_path / "lab").mkdir()
    with Lab(tmp_path / "lab") as lab:
        lab.start_slurm()
        job = [
            apptainer,
            "exec",
            "--userns",
            "--nv",
            image,
            "grep",
            "-cm1",
            "libnvtop_py_mpi",
            "/proc/self/maps",
        ]
        done = lab.run("login", "env", path, "srun", "--nodes=2", *NVTOP_PY, "wrap", "--", *job)
    assert (done.stdout, "ld.so" in done.stderr) == ("1\n1\n", False), done.stderr
