"""Processes in real namespaces and of other users, seen from outside and from inside."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.paths import ROOT
from tests.support.process_watch import ProcessWatch
from tests.support.processes import eventually
from tests.support.requirements import UNSHARE, require_root, require_user_namespaces

REPORT = "\nimport msgspec; print(msgspec.json.encode(watch.look()).decode())"


@pytest.fixture(autouse=True)
def namespaces():
    require_user_namespaces()


def contained_rank(watch, rank, *flags, devices=""):
    variables = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29511", "RANK": str(rank), "WORLD_SIZE": "2"}
    script = f"mount -t tmpfs none /dev; mkdir /dev/shm; cd /dev; >nvidiactl {devices} true; exec sleep 300"
    return watch.start([*UNSHARE, *flags, "sh", "-c", script], variables)


def asleep(count):
    return lambda seen: [process.command[0] for process in seen] == ["sleep"] * count


def test_one_container_per_rank_is_one_job_whose_ranks_share_no_memory():
    with ProcessWatch() as watch:
        contained_rank(watch, 0, devices=">nvidia0")
        contained_rank(watch, 1, devices=">nvidia1 >nvidia2")
        first, second = sorted(watch.until(asleep(2)), key=lambda process: process.rank)
    assert (first.job, first.job_certain) == (second.job, True)
    assert [(p.rank, p.inner_pid, p.gpus_allowed) for p in (first, second)] == [(0, 1, 1), (1, 1, 2)]
    for fact in ("ipc_namespace", "pid_namespace", "shm_device", "container"):
        assert len({getattr(first, fact), getattr(second, fact), None}) == 3


def test_a_container_with_a_host_name_of_its_own_says_so(tmp_path):
    with ProcessWatch() as watch:
        for rank, name in enumerate(["box7", socket.gethostname()]):
            (tmp_path / name).write_text(f"{name}\n")
            contained_rank(watch, rank, "--uts", devices=f"mount --bind {tmp_path / name} /etc/hostname;")
        ranks = sorted(watch.until(asleep(2)), key=lambda process: process.rank)
    assert [process.host_name for process in ranks] == ["box7", None]


def test_containers_with_networks_of_their_own_do_not_meet_at_a_loopback_port():
    with ProcessWatch() as watch:
        contained_rank(watch, 0, "--net")
        contained_rank(watch, 0, "--net")
        assert len({process.job for process in watch.until(asleep(2))}) == 2


@pytest.mark.alone  # in a pid namespace, the driver's pids are not believed
def test_processes_that_only_share_a_container_are_one_uncertain_job():
    with ProcessWatch() as watch:
        top = psutil.Process(watch.start([*UNSHARE, "sh", "-c", "sleep 300 & sleep 300 & wait"]).pid)

        def sleepers():
            return [child for child in top.children(recursive=True) if child.name() == "sleep"]

        eventually(lambda: len(sleepers()) == 2)
        first, second = watch.on_gpus(*sleepers())
    assert (first.job, first.job_certain) == (second.job, False)


def test_inside_a_container_the_hosts_pids_are_not_taken_for_local_ones(tmp_path):
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-x", "c", "-o", library, "-"], input=b"int f(void){return 0;}", check=True
    )
    code = f"""
from tests.support.process_watch import *
watch = ProcessWatch()
bystander = watch.start(["sleep", "300"])
user = watch.start(["sh", "-c", "echo; read x"], {{"LD_PRELOAD": {str(library)!r}}}, stdin=-1, stdout=-1)
user.stdout.readline()
watch.gpus = gpus_held_by(bystander.pid, 91234)
"""
    output = subprocess.check_output([*UNSHARE, sys.executable, "-c", code + REPORT], cwd=ROOT)
    user, collides, missing = json.loads(output)
    assert (user["command"][0], user.get("resolved", True)) == ("sh", True)
    assert (collides["pid"], collides["resolved"], collides.get("command")) == (user["pid"] - 1, False, None)
    assert (missing["pid"], missing["resolved"]) == (91234, False)


@pytest.mark.alone  # in a pid namespace, the driver's pids are not believed
def test_another_users_ranks_are_unreadable_but_still_one_job_by_their_launcher(tmp_path):
    require_root()
    (tmp_path / "mpirun").symlink_to("/bin/sh")
    with ProcessWatch() as watch:
        script = "sleep 300 & a=$!; sleep 300 & echo $a, $!; wait"
        launcher = watch.start([tmp_path / "mpirun", "-c", script], {"NCCL_P2P_DISABLE": "1"}, stdout=-1)
        code = f"""
from tests.support.process_watch import *
watch = ProcessWatch()
watch.gpus = gpus_held_by({launcher.stdout.readline().decode()})
os.setuid(65534)
"""
        first, second = json.loads(subprocess.check_output([sys.executable, "-c", code + REPORT], cwd=ROOT))
    assert (first["job"], first["job_certain"], first["user"]) == (second["job"], True, "root")
    assert not {"tuning", "libraries", "mpi_probe", "ipc_namespace"} & first.keys()
