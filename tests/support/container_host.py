"""A machine with real container engines, made of namespaces of its own. It has no network.

Root has Podman. The user ada has rootless Podman and Apptainer, and Docker's client on root's engine, as a
member of the docker group would. Each has the image `debian`, which `make container-images` unpacks.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.mpi_installs import MPICH_4
from tests.support.paths import BUILD, ROOT, VENV
from tests.support.requirements import require_programs, require_root

SYSTEMS = BUILD / "systems"
IMAGE_FOLDER = SYSTEMS / "image"
ADA = 4100
PYTHON_FOLDERS = (ROOT, VENV, Path(sys.base_prefix))

# crun refuses a machine that has both versions of cgroups, and the default limits may be above our own.
_ENGINE_SETTINGS = """
[containers]
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
default_sysctls = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
_BOOT = f"""set -e
ip link set lo up
for folder in /run /dev/shm /var/lib /var/tmp; do mount -t tmpfs tmpfs $folder; done
mkdir etc etc.work && mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=etc.work overlay /etc
echo ada:x:{ADA}:{ADA}::$PWD/ada:/bin/sh >> /etc/passwd
echo ada:x:{ADA}: >> /etc/group
echo ada:200000:65536 | tee /etc/subuid > /etc/subgid
install -d -o ada -m 711 ada /run/user/{ADA}
cp containers.conf /etc/containers/
# A checkout or a Python in root's home is made reachable for ada, and nothing else of that home.
mkdir home && mount --rbind ~root home && mount -t tmpfs -o mode=755 tmpfs ~root
for folder; do
    case $folder in ~root/*) mkdir -p "$folder" && mount --rbind "home${{folder#~root}}" "$folder";; esac
done
podman import -q {SYSTEMS}/image.tar debian > /dev/null
podman system service --time=0 unix:///run/engine.sock &
until [ -S /run/engine.sock ]; do sleep 0.1; done
chgrp ada /run/engine.sock && chmod 660 /run/engine.sock
trap exit TERM
echo ready
wait
"""


class ContainerHost:
    """Use it in a `with`. Every process in it ends with that."""

    def __init__(self):
        require_root()
        require_programs("podman", "runc", "newuidmap", "mmdebstrap", "unshare", "nsenter", "setpriv", "ip")
        if not (SYSTEMS / "image.tar").exists() or not (SYSTEMS / "tools/bin/apptainer").exists():
            pytest.skip("needs container images: make container-images, with micromamba")
        self.folder = Path(tempfile.mkdtemp(prefix="nvtop-py-host-"))
        self.folder.chmod(0o755)
        (self.folder / "containers.conf").write_text(_ENGINE_SETTINGS)
        self.job = Path(shutil.copy(MPICH_4.compile("waits_for_file.c", "-g"), self.folder))
        namespaces = [
            "unshare",
            "--mount",
            "--net",
            "--ipc",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]
        self._boot = subprocess.Popen(
            [*namespaces, "bash", "-c", _BOOT, "bash", *PYTHON_FOLDERS],
            cwd=self.folder,
            env={"PATH": f"{os.defpath}:/usr/sbin:/sbin", "STORAGE_DRIVER": "overlay"},
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._boot.stdout.readline() == "ready\n"
        (self._init,) = psutil.Process(self._boot.pid).children()
        self.work = self.folder
        self.run("podman", "import", "-q", SYSTEMS / "image.tar", "debian")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._init.terminate()
        self._boot.communicate()
        shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def in_new_folder(self):
        """Commands run in `work`, which holds the program `job`. Afterwards their containers are removed."""
        self.work = Path(tempfile.mkdtemp(dir=self.folder))
        self.work.chmod(0o777)
        shutil.copy(self.job, self.work / "job")
        try:
            yield self
        finally:
            for user in ("root", "ada"):
                self.run("podman", "rm", "--all", "--force", "--time=0", user=user)

    def command(self, *words, user="ada", variables=()):
        """`nvtop-py` as the first word is this checkout's."""
        settings = {
            "PATH": f"{VENV}/bin:{os.defpath}:/usr/sbin:/sbin:{SYSTEMS}/tools/bin",
            "HOME": self.folder / "ada" if user == "ada" else self.folder,
            "DOCKER_HOST": "unix:///run/engine.sock",
            "STORAGE_DRIVER": "overlay",
            "LANG": "C.UTF-8",
            **({"XDG_RUNTIME_DIR": f"/run/user/{ADA}"} if user == "ada" else {}),
            **dict(variables),
        }
        enter = ["nsenter", f"--target={self._init.pid}", "--mount", "--net", "--ipc", "--pid"]
        log_in = [
            "setpriv",
            f"--reuid={user}",
            f"--regid={'nogroup' if user == 'nobody' else user}",
            "--clear-groups",
        ]
        environment = ["env", "-i", f"--chdir={self.work}", *(f"{k}={v}" for k, v in settings.items())]
        return [*enter, *log_in, *environment, *map(str, words)]

    def run(self, *words, status=0, **how):
        done = subprocess.run(
            self.command(*words, **how), capture_output=True, text=True, input="", timeout=120
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    @contextlib.contextmanager
    def waiting_job(self, *words, **how):
        """Runs a command that starts `job go`, from when that waits until the block ends."""
        with subprocess.Popen(self.command(*words, **how), stdin=-3, stdout=-1, text=True) as process:
            try:
                assert process.stdout.readline() == "waiting\n"
                yield process
            finally:
                (self.work / "go").touch()
        assert process.returncode == 0

    def pids_of(self, name):
        """The pids that this machine, and so its GPU driver, knows some processes by."""
        found = []
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    found.append(int(status.partition("NSpid:")[2].split()[1]))
        return sorted(found)
