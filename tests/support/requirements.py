"""Skips a test that this machine cannot run, and says at the end what would let it run."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest

from tests.support.paths import CAPTURES

# The Debian package of each program whose package has another name.
PACKAGES = {
    "gmx": "gromacs",
    "gmx_mpi": "gromacs",
    "ip": "iproute2",
    "lmp": "lammps",
    "munged": "munge",
    "musl-gcc": "musl-tools",
    "newuidmap": "uidmap",
    "nsenter": "util-linux",
    "promtool": "prometheus",
    "qemu-system-aarch64": "qemu-system-arm",
    "qemu-system-x86_64": "qemu-system-x86",
    "setpriv": "util-linux",
    "srun": "slurm-client",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "sshd": "openssh-server",
    "unshare": "util-linux",
}
# A container of its own users, processes and shared memory, which needs no root.
UNSHARE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "--ipc"]


def require_programs(*names):
    """Skips with every package that is missing, so that one install is enough."""
    if missing := [name for name in names if not _find(name)]:
        packages = " ".join(PACKAGES.get(name, name) for name in missing)
        pytest.skip(f"needs {', '.join(missing)}: apt-get install {packages}")


def program(name):
    """The path of a system program; the test skips without it."""
    require_programs(name)
    return _find(name)


def _find(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def require_torch():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch: make test installs it")


def require_root():
    if os.geteuid():
        pytest.skip("needs root")


def require_two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")


def require_user_namespaces():
    require_programs("unshare")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")


def in_namespaces(script, *arguments):
    """The command that runs a shell script in mount and PID namespaces of its own."""
    require_programs("unshare")
    for as_root in ([], ["--map-root-user"]):
        unshare = ["unshare", *as_root, "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
            return [*unshare, "sh", "-c", script, "sh", *map(str, arguments)]
    pytest.skip("needs the right to make namespaces")


def capture(name):
    """The path of a file of real output; the test skips without it."""
    if not CAPTURES.is_dir():
        pytest.skip("needs the captures")
    return CAPTURES / name


def skip_summary(reasons):
    """One line, from the reason of each skipped test."""
    if not reasons:
        return "No test was skipped."
    counts, packages = Counter(), set()
    for reason in reasons:
        install = re.search(r"apt-get install (.+)", reason)
        packages.update(install[1].split() if install else ())
        counts["system packages" if install else reason.removeprefix("needs ").partition(":")[0]] += 1
    line = f"Skipped {len(reasons)} for lack of: " + ", ".join(f"{what} ({n})" for what, n in counts.items())
    if packages:
        line += f". To install the packages: sudo apt-get install {' '.join(sorted(packages))}"
    return line
