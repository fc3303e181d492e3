"""A login node and two compute nodes made of namespaces, on a network that leads nowhere else.

Each has its own name, processes, monotonic clock, /run and /dev/shm. All see the lab's folder at /run/lab.
"""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.paths import PROGRAMS, VENV
from tests.support.processes import eventually
from tests.support.requirements import program, require_programs, require_root
from tests.support.ssh_server import client_settings, make_keys, server_settings, write_command

SHARED = "/run/lab"
ADDRESSES = {"login": "10.77.0.1", "node1": "10.77.0.11", "node2": "10.77.0.12"}
NODES = ("node1", "node2")
MPIEXEC = str(VENV / "bin/mpiexec")
LATE_LAST_RANK = [sys.executable, str(PROGRAMS / "late_last_rank.py")]
_BOOT = """
set -e
hostname {name}
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/lab /run/sshd /run/tmp
mount --bind {folder} /run/lab
mount --bind /tmp /run/tmp
mount --bind /run/lab/hosts /etc/hosts
mount --bind /run/lab/nsswitch.conf /etc/nsswitch.conf
ip link set lo up
echo up
cat
"""


class Lab:
    def __init__(self, folder):
        require_root()
        require_programs("ip", "nsenter", "unshare", "ssh", "sshd")
        self.folder = folder
        self._started = []
        self._hosts = {}
        self._inits = {}

    def __enter__(self):
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        try:
            for index, name in enumerate(ADDRESSES):
                self._boot(name, clock_ahead_s=600 * index)
            self._wire()
            self._start_ssh()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for host in self._hosts.values():
            host.stdin.close()  # its first process ends, and with it all the others
        for process in self._started:
            process.kill()
        for process in (*self._started, *self._hosts.values()):
            process.wait()

    def _boot(self, name, clock_ahead_s):
        clock = [f"--monotonic={clock_ahead_s}", "--time"] if os.path.exists("/proc/self/ns/time") else []
        spaces = ["--net", "--uts", "--mount", "--ipc", "--pid", "--fork", "--mount-proc", *clock]
        script = _BOOT.format(name=name, folder=self.folder)
        self._hosts[name] = host = subprocess.Popen(
            ["unshare", *spaces, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"},
        )  # fmt: skip
        with host.stdout:
            if host.stdout.readline() != b"up\n":
                pytest.skip("needs the right to make namespaces")
        self._inits[name] = psutil.Process(host.pid).children()[0].pid

    def _wire(self):
        self.ip("login", f"link add name hub type bridge; address add {ADDRESSES['login']}/24 dev hub")
        self.ip("login", "link set hub up")
        for name in NODES:
            # Outside the login node's PID namespace, where the other nodes' pids mean something.
            pair = f"link add name {name} type veth peer name eth0 netns {self._inits[name]}"
            self.ip("login", f"{pair}; link set {name} master hub up")
            self.ip(name, f"address add {ADDRESSES[name]}/24 dev eth0; link set eth0 up")

    def _start_ssh(self):
        make_keys(self.folder)
        (self.folder / "sshd_config").write_text(server_settings(SHARED))
        (self.folder / "ssh_config").write_text(client_settings(SHARED))
        write_command(self.folder / "inside/ssh", [program("ssh"), "-F", f"{SHARED}/ssh_config"])
        self.offer("ssh")
        for name in NODES:
            self.start(name, program("sshd"), "-D", "-e", "-f", f"{SHARED}/sshd_config")
            eventually(lambda name=name: self.run("login", "ssh", name, "true").returncode == 0)

    def ip(self, name, commands):
        enter = ["nsenter", f"--target={self._inits[name]}", "--net", program("ip"), "-batch", "-"]
        subprocess.run(enter, input=commands.replace("; ", "\n"), text=True, check=True)

    def on(self, name):
        """The words that run a command on a host. Each host keeps probe files in its own /dev/shm."""
        path = f"PATH={SHARED}/inside:{os.defpath}:/usr/sbin:/sbin"
        settings = ["env", "-u", "NVTOP_PY_PROBE_DIR", path, f"SLURM_CONF={SHARED}/slurm.conf"]
        return [program("nsenter"), f"--target={self._inits[name]}", "--all", *settings]

    def offer(self, *commands):
        """Put into `folder/bin` commands that run their namesakes on the login node."""
        for command in commands:
            write_command(self.folder / "bin" / command, [*self.on("login"), command])

    def reach_from_this_process(self, monkeypatch):
        monkeypatch.setenv("PATH", f"{self.folder}/bin:{os.environ['PATH']}")
        monkeypatch.delenv("NVTOP_PY_PROBE_DIR")  # as on the hosts, or the viewer would pass it on

    def run(self, name, *command, **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "capture_output": True,
            "text": True,
            "timeout": 120,
            **options,
        }
        return subprocess.run([*self.on(name), *command], **options)

    def start(self, name, *command):
        with open(self.folder / f"{name}.log", "a") as log:
            process = subprocess.Popen(
                [*self.on(name), *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._started.append(process)
        return process

    def processes(self, name, word):
        """The Python processes of a host that have a word in their command line."""
        space = os.readlink(f"/proc/{self._inits[name]}/ns/pid")
        found = []
        for process in psutil.process_iter():
            try:
                words = process.cmdline()
                if (
                    word in words
                    and "python" in words[0]
                    and os.readlink(f"/proc/{process.pid}/ns/pid") == space
                ):
                    found.append(process)
            except (psutil.Error, OSError):
                continue
        return found

    def start_slurm(self, cpus=2):
        """Two nodes with two stand-in GPUs each, where every job has a private /dev/shm."""
        require_programs("munged", "slurmctld", "slurmd", "srun")
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)
        (self.folder / "slurm.conf").write_text(_SLURM.replace("CPUs=2", f"CPUs={cpus}"))
        (self.folder / "gres.conf").write_text("Name=gpu Type=h100 File=/dev/zero,/dev/full\n")
        (self.folder / "job_container.conf").write_text("AutoBasePath=true\nBasePath=/run/containers\n")
        # A job's /tmp is private too, which would hide a checkout that lies there.
        write_command(self.folder / "task_prolog", ["mount", "--bind", "/run/tmp", "/tmp"])
        files = [f"--{kind}={SHARED}/munge.{kind}" for kind in ("socket", "pid-file", "seed-file")]
        self.start("login", "munged", "--foreground", "--force", f"--key-file={SHARED}/munge.key", *files)
        eventually((self.folder / "munge.socket").exists)
        self.start("login", "slurmctld", "-D", "-c")
        for name in NODES:
            self.start(name, "slurmd", "-D")
        eventually(lambda: self.run("login", "sinfo", "-h", "-o", "%T %D").stdout == "idle 2\n")
        self.offer("srun", "squeue", "scontrol")


_SLURM = f"""
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={SHARED}/munge.socket
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={SHARED}/task_prolog
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
JobContainerType=job_container/tmpfs
PrologFlags=Contain
GresTypes=gpu
MpiDefault=none
ReturnToService=2
NodeName=node[1-2] CPUs=2 RealMemory=1000 Gres=gpu:h100:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
