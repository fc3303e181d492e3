"""A process survives being attached to, wherever the attacher dies."""

import shutil
import subprocess
import sys

import psutil
import pytest

from nvtop_py.collectors.attach.inject import inject
from nvtop_py.collectors.probes import probe_path
from tests.support.paths import PROGRAMS
from tests.support.processes import eventually

UNHARMED = ("0 faults, 0 signals lost\n", 0)


@pytest.fixture
def target(tmp_path):
    program = tmp_path / "target"
    subprocess.run(["cc", "-O1", "-pthread", PROGRAMS / "attach_target.c", "-ldl", "-o", program], check=True)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        yield process
        process.kill()


def copies_of_the_probe(folder, count):
    """A library that is loaded already would leave `dlopen` nothing to do."""
    return [shutil.copy(probe_path("cuda"), f"{folder}/copy{index}.so") for index in range(count)]


def loaded(process):
    return sum("/copy" in mapping.path for mapping in psutil.Process(process.pid).memory_maps())


def result(process):
    return process.communicate(timeout=60)[0], process.returncode


def test_every_attach_loads_its_library_and_changes_nothing(target, tmp_path):
    for library in copies_of_the_probe(tmp_path, 30):
        inject(target.pid, library)
    eventually(lambda: loaded(target) == 30)
    assert result(target) == UNHARMED


def test_a_process_survives_300_attachers_of_which_most_are_killed(target, tmp_path):
    command = [
        sys.executable,
        PROGRAMS / "dying_attacher.py",
        str(target.pid),
        *copies_of_the_probe(tmp_path, 300),
    ]
    died = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert died > 100
    assert 300 - died < loaded(target) < 300  # some died after the point of no return, and some before
    assert result(target) == UNHARMED


def test_a_library_that_cannot_be_loaded_does_no_harm(target, tmp_path):
    inject(target.pid, str(tmp_path / "missing.so"))
    assert result(target) == UNHARMED
