"""What an ordinary user learns of a job in a real container, and what the monitor sees from inside one."""

import json
import subprocess

from tests.integration.containers.test_engines import MPIRUN, docker
from tests.support.container_host import ADA, PYTHON_FOLDERS
from tests.support.paths import VENV
from tests.support.processes import eventually
from tests.support.standin_driver import StandIn

JOB = [*MPIRUN, "./job", "go"]


def gpu_driver(host):
    driver = StandIn(host.work, "dgx-h100")
    driver.root.chmod(0o755)
    return driver


def keep_busy(driver, pids):
    with driver.changing() as machine:
        for gpu, pid in zip(machine.gpus[2:], pids, strict=False):
            gpu.work(pid, sm_active_pct=5)


def test_a_member_of_the_docker_group_gets_the_cause_of_idle_links_and_nobody_else_does(host):
    driver = gpu_driver(host)
    job = docker(
        host, "docker", "-e", "UCX_TLS=sm,self", "-e", "NCCL_API_KEY=canary7", "-e", "HF_TOKEN=canary7"
    )
    flags = ["--record=r", "--on-finding", "cat >> alerts"]
    with host.waiting_job("nvtop-py", "run", *flags, "--", *job, *JOB, variables=driver.variables):
        keep_busy(driver, host.pids_of("job"))
        alerts = host.work / "alerts"
        eventually(lambda: alerts.exists() and "nvlink-unused" in alerts.read_text())
        by_stranger = host.run(
            "nvtop-py", "status", "--json", user="nobody", variables=driver.variables
        ).stdout
        by_owner = host.run("nvtop-py", "status", "--json", variables=driver.variables).stdout
        assert "denied" in host.run("ls", f"/dev/shm/nvtop-py-{ADA}", user="nobody", status=2).stderr
    report = host.run("nvtop-py", "report", "--json", "r").stdout
    (finding,) = [each for each in json.loads(report)["findings"] if each["id"] == "nvlink-unused"]
    assert "UCX_TLS=sm,self" in finding["summary"]
    assert [job["program"] for job in json.loads(by_owner)["jobs"]] == ["job"]
    assert "sm,self" not in by_stranger
    assert "canary7" not in report + by_owner + alerts.read_text()


def test_at_a_hang_the_same_user_gets_the_ranks_and_why_their_stacks_are_closed(host):
    with host.waiting_job("nvtop-py", "run", "--", *docker(host), *JOB):
        printed = " ".join(host.run("nvtop-py", "stacks", status=1).stdout.split())
    assert "ranks 0-1" in printed.lower() and "another user's process cannot be looked into" in printed


def test_stacks_of_a_rootless_container_name_the_line(host):
    with host.waiting_job("nvtop-py", "run", "--", *docker(host, "podman"), *JOB):
        assert "fetch_input (waits_for_file.c:" in host.run("nvtop-py", "stacks").stdout


def test_inside_a_container_with_its_own_pids_the_ranks_are_tied_to_their_gpus_and_judged(host):
    driver = gpu_driver(host)
    subprocess.run(["cc", "-shared", "-x", "c", "-o", host.work / "libcuda.so.1", "-"], input=b"", check=True)
    mounts = [f"--volume={folder}:{folder}:ro" for folder in (*PYTHON_FOLDERS, driver.library.parent)]
    variables = [f"--env={name}={value}" for name, value in driver.variables.items()]
    job = [
        *MPIRUN,
        "-genv",
        "LD_PRELOAD",
        host.work / "libcuda.so.1",
        "-genv",
        "UCX_TLS",
        "sm,self",
        "./job",
        "go",
    ]
    monitor = [VENV / "bin/nvtop-py", "run", "--record=r", "--on-finding", "cat >> alerts", "--"]
    with host.waiting_job(*docker(host, "podman", *mounts, *variables), *monitor, *job, user="root"):
        keep_busy(driver, host.pids_of("job"))
        alerts = host.work / "alerts"
        eventually(lambda: alerts.exists() and "nvlink-unused" in alerts.read_text())
    ids = ("nvlink-unused", "gpu-underfilled")
    report = json.loads(host.run("nvtop-py", "report", "--json", "r", user="root").stdout)
    findings = {finding["id"]: finding for finding in report["findings"]}
    assert "UCX_TLS=sm,self" in findings["nvlink-unused"]["summary"]
    assert [(findings[name]["job"], findings[name]["gpus"]) for name in ids] == [
        (report["jobs"][0]["id"], [2, 3])
    ] * 2


def test_under_hidepid_that_is_named_as_the_cause(host):
    driver = gpu_driver(host)
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"]
    as_ada = [*hidden, "setpriv", "--reuid=ada", "--regid=ada", "--clear-groups", "nvtop-py"]
    with host.waiting_job(*docker(host), *JOB):
        keep_busy(driver, host.pids_of("job"))
        for command in ("status", "doctor"):
            done = subprocess.run(
                host.command(*as_ada, command, user="root", variables=driver.variables), capture_output=True
            )
            assert b"hidepid" in done.stdout and b"outside this container" not in done.stdout


def test_a_full_shared_memory_is_named_before_the_job_and_for_its_ranks(host):
    full = 'mount -t tmpfs -o size=64k none /dev/shm; cat /dev/zero > /dev/shm/filler 2>/dev/null; exec "$@"'
    as_root = {"user": "root", "variables": {"UCX_TLS": "sysv,self", "MPIR_CVAR_NOLOCAL": 1}}
    run = ["unshare", "--mount", "sh", "-c", full, "sh", "nvtop-py", "run"]
    assert "/dev/shm is full" in host.run(*run, "true", **as_root).stderr.splitlines()[0]
    with host.waiting_job(*run, "--", *JOB, **as_root):
        assert "/dev/shm is full" in " ".join(host.run("nvtop-py", "status", user="root").stdout.split())
