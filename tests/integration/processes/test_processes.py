"""The process source against real processes."""

import os
import pwd
import subprocess
import sys
import time

import pytest

from nvtop_py.collectors.processes.live_process import LiveProcess
from nvtop_py.collectors.processes.proc_files import has_exited, read_libraries, read_stat
from nvtop_py.collectors.processes.scan import ProcessScan
from nvtop_py.launch.environment import probe_environment
from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import USAGE
from tests.support.process_watch import ProcessWatch, gpus_held_by

SLEEP = ["sleep", "300"]
RANK = {"MASTER_ADDR": "node01", "MASTER_PORT": "29500", "RANK": "1", "WORLD_SIZE": "2"}

pytestmark = pytest.mark.alone  # in a pid namespace, the driver's pids are not believed


@pytest.fixture
def watch():
    with ProcessWatch() as watch:
        yield watch


def python(watch, code, variables=None):
    """Started, and past its first line of output."""
    child = watch.start(
        [sys.executable, "-c", code], variables, stdout=subprocess.PIPE, stdin=subprocess.PIPE
    )
    child.stdout.readline()
    return child


def test_only_ranks_and_gpu_holders_are_listed(watch):
    watch.start(SLEEP)
    rank, holder = watch.start(SLEEP, RANK), watch.start(SLEEP)
    listed = {process.pid: process for process in watch.on_gpus(holder)}
    assert listed.keys() == {rank.pid, holder.pid}
    assert (listed[rank.pid].rank, listed[rank.pid].size, listed[rank.pid].job_certain) == (1, 2, True)
    assert (listed[holder.pid].rank, listed[holder.pid].job_certain) == (None, False)
    assert listed[holder.pid].user == pwd.getpwuid(os.getuid()).pw_name
    assert listed[holder.pid].ancestors[0][0] == os.getpid()
    assert listed[holder.pid].started_wall_s == pytest.approx(time.time(), abs=20)


def test_data_loaders_are_not_ranks_not_even_once_their_rank_has_ended(watch):
    rank = python(
        watch, "import os, time\nif os.fork() and os.fork(): print(flush=True)\ntime.sleep(300)", RANK
    )
    assert [(process.pid, process.rank) for process in watch.on_gpus(rank)] == [(rank.pid, 1)]
    rank.kill()
    rank.wait()
    assert watch.look() == []


def test_a_wrapper_is_not_the_rank_and_the_program_that_it_execs_is_seen_at_the_next_tick(watch):
    script = "echo; read line; exec sleep 300"
    shell = watch.start(["sh", "-c", script], RANK, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    shell.stdout.readline()
    assert [watch.look() for _ in range(5)] == [[]] * 5
    shell.stdin.close()
    seen = watch.until(bool)
    assert [(process.pid, process.command) for process in seen] == [(shell.pid, ("sleep", "300"))]


def test_a_process_that_is_read_during_an_exec_is_read_again_and_is_no_rank_until_then(watch):
    script = 'exec sh -c "$0" "$0"'
    pid = watch.start(["sh", "-c", script, script], RANK).pid
    readings = [LiveProcess(pid, stat, "node") for _ in range(3000) if (stat := read_stat(pid))]
    assert {process.command for process in readings if process.evidence} == {("sh", "-c", script, script)}
    assert not any(process.refresh_cpu_time() for process in readings if not process.evidence)


def test_a_launcher_that_is_itself_a_slurm_task_is_no_rank(watch):
    task = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    code = f"import os, subprocess as s\np = s.Popen({SLEEP}, env=os.environ | {RANK})"
    python(watch, code + "\nprint(flush=True)\np.wait()", task)
    assert [(p.command[0], p.rank, p.slurm_job) for p in watch.look()] == [("sleep", 1, "7")]


def test_the_main_process_of_a_run_is_listed_without_ranks_or_a_gpu(watch):
    watch.start(["sh", "-c", "sleep 300; true"], {"NVTOP_PY_RUN": "r1"})
    assert [(p.command[0], p.job, p.run, p.rank) for p in watch.until(bool)] == [
        ("sleep", "run:r1", "r1", None)
    ]


def test_usage_matches_what_a_process_is_made_to_use(watch, tmp_path):
    code = f"""
import os, threading, time
peak = b"x" * (200 * 2**20)
del peak
held = b"x" * (60 * 2**20)
with open({str(tmp_path / "out")!r}, "wb") as file: file.write(bytes(7_000_000))
for _ in range(3): threading.Thread(target=time.sleep, args=(300,)).start()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
while time.process_time() < 0.6: pass
print(flush=True)
print(time.process_time(), flush=True)
"""
    child = python(watch, code, {"PYTHONDONTWRITEBYTECODE": "1"})
    cpu_ms = 1000 * float(
        child.stdout.readline()
    )  # on a virtual machine, the memory alone can cost over 0.6 s
    [process] = watch.on_gpus(child)
    place = watch.reading.layout.processes.index(process)
    usage = dict(zip(USAGE, watch.reading.sample.usage[place * len(USAGE) :], strict=False))
    assert process.cores == (min(os.sched_getaffinity(0)),)
    assert usage["threads"] == 4
    assert 60 < usage["resident_bytes"] / 2**20 < 90
    assert 200 < usage["peak_resident_bytes"] / 2**20 < 230
    assert usage["written_bytes"] == pytest.approx(7_000_000, abs=100)
    assert watch.reading.sample.cpu_ms[place] == pytest.approx(cpu_ms, abs=50)


def test_only_tuning_variables_leave_a_process_and_no_secret_does(watch):
    variables = {
        "NCCL_P2P_DISABLE": "1", "UCX_TLS": "^cuda_ipc", "HPL_P2P_AS_BCAST": "3", "CUDA_VISIBLE_DEVICES": "2",
        "NCCL_PLUGIN_URL": "https://me:hunter2@store/x", "NCCL_TOKEN": "hunter2", "UCX_SECRET": "hunter2",
        "HF_TOKEN": "hunter2", "OMPI_MCA_orte_precondition_transports": "hunter2", "EDITOR": "hunter2",
    }  # fmt: skip
    child = watch.start(
        ["sh", "-c", "sleep 300; true", "--api-key", "hunter2", "--hf_token=hunter2"], variables
    )
    [process] = watch.on_gpus(child)
    assert b"hunter2" not in encode(Layout(processes=watch.reading.layout))
    assert dict(list(variables.items())[:4]).items() <= process.tuning.items()


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_nccl_files_are_read_as_the_job_sees_them(watch, tmp_path, start):
    text = b"NCCL_P2P_LEVEL=LOC\r\n#NCCL_DEBUG=INFO\r\n\r\nNCCL_P2P_LEVEL=NVL\r\nPASSWORD=x\r\n"
    (tmp_path / "site.conf").write_bytes(start + text)
    (tmp_path / ".nccl.conf").write_text("NCCL_P2P_DISABLE=1\n")
    named = watch.start(SLEEP, {"NCCL_CONF_FILE": "site.conf", "HOME": str(tmp_path)}, cwd=tmp_path)
    at_home = watch.start(SLEEP, {"HOME": str(tmp_path)})
    assert [process.nccl_files for process in watch.on_gpus(named, at_home)] == [
        {"site.conf": {"NCCL_P2P_LEVEL": "LOC"}},
        {f"{tmp_path}/.nccl.conf": {"NCCL_P2P_DISABLE": "1"}},
    ]


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_ucx_files_are_read_in_ucxs_order_once_it_is_loaded(watch, tmp_path, start):
    files = {
        "home/ucx.conf": b"UCX_TLS=all\r\n# old\r\n  UCX_TLS = tcp,self ; why\r\nnonsense\r\n=1\r\n",
        "chosen/ucx.conf": b"[Other]\nCPU model=Other\nUCX_TLS=rc\n[Every]\nUCX_LOG_LEVEL=info\n",
        "ucx/etc/ucx/ucx.conf": b"UCX_TLS=sm\nPASSWORD=x\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(start + text)
    (tmp_path / "ucx/lib").mkdir()
    libraries = [str(tmp_path / f"ucx/lib/{name}.so.0") for name in ("libucp", "libucs")]
    for library in libraries:
        subprocess.run(
            ["cc", "-shared", "-x", "c", "-o", library, "-"], input=b"int f(){return 0;}", check=True
        )
    variables = {"HOME": str(tmp_path / "home"), "UCX_CONFIG_DIR": str(tmp_path / "chosen")}
    child = python(
        watch, f"import ctypes\ninput('\\n')\n[*map(ctypes.CDLL, {libraries})]\ninput('\\n')", variables
    )
    assert watch.on_gpus(child)[0].ucx_files == {}
    os.write(child.stdin.fileno(), b"\n")
    child.stdout.readline()
    assert list(watch.look()[0].ucx_files.items())[:3] == [
        (f"{tmp_path}/chosen/ucx.conf", {"UCX_LOG_LEVEL": "info"}),
        (f"{tmp_path}/home/ucx.conf", {"UCX_TLS": "tcp,self"}),
        (f"{tmp_path}/ucx/etc/ucx/ucx.conf", {"UCX_TLS": "sm"}),
    ]


def test_a_pipe_or_device_named_as_nccl_file_is_not_read(watch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    children = [
        watch.start(SLEEP, {"NCCL_CONF_FILE": path}) for path in (str(tmp_path / "pipe"), "/dev/zero")
    ]
    assert [process.nccl_files for process in watch.on_gpus(*children)] == [{}, {}]


def test_a_library_that_is_loaded_later_is_noticed(watch, tmp_path):
    library = tmp_path / "libnccl.so.2"
    subprocess.run(
        ["cc", "-shared", "-x", "c", "-o", library, "-"], input=b"int f(void){return 0;}", check=True
    )
    child = python(watch, f"import ctypes\ninput('\\n')\nctypes.CDLL({str(library)!r})\ninput('\\n')")
    assert watch.on_gpus(child)[0].libraries == ()
    os.write(child.stdin.fileno(), b"\n")
    child.stdout.readline()
    assert watch.look()[0].libraries == ("nccl",)


def test_our_probes_are_told_from_another_tools_and_from_a_path_that_is_not_there(watch):
    ours = probe_environment({})
    moved = {name: "/nowhere" + path.replace(":/", ":/nowhere/") for name, path in ours.items()}
    theirs = {"LD_PRELOAD": "libm.so.6", "CUDA_INJECTION64_PATH": "/opt/nsys/libToolsInjection64.so"}
    children = [watch.start(SLEEP, variables) for variables in (ours, moved, theirs, {})]
    assert [(p.mpi_probe, p.cuda_probe, p.cuda_tool) for p in watch.on_gpus(*children)] == [
        ("ours", "ours", None),
        ("missing", "missing", None),
        ("other", "other", "libToolsInjection64.so"),
        ("absent", "absent", None),
    ]


def test_names_and_command_lines_of_any_bytes_reach_the_viewer(watch, tmp_path):
    program = os.fsencode(tmp_path) + b"/a) R 1 (\xff\n"
    os.symlink("/bin/sh", program)
    words = [program, "-c", "sleep 300; true", "[/data]", "\x1b[2J", "訓練", b"\xff\xfe", "x" * 100_000]
    [process] = watch.on_gpus(watch.start(words, {"NCCL_DEBUG": b"\xff"}))
    assert process.command[3:7] == ("[/data]", "\x1b[2J", "訓練", "\\xff\\xfe")
    assert len(process.command[7]) < 4096
    assert (process.ancestors[0][0], process.tuning["NCCL_DEBUG"]) == (os.getpid(), "\\xff")


def test_a_pid_that_proc_does_not_have_is_unresolved_and_unknown(watch):
    watch.gpus = gpus_held_by(2**22 + 5)
    [process] = watch.look()
    assert (process.resolved, process.tuning, process.start_ticks) == (False, None, 0)
    assert watch.reading.sample.cpu_ms[-1] == -1


def test_a_process_that_has_ended_leaves_though_the_driver_still_names_it(watch):
    child = watch.start(SLEEP)
    assert len(watch.on_gpus(child)) == 1
    child.kill()
    assert watch.until(lambda seen: not seen) == []  # a zombie
    child.wait()
    assert watch.look() == []


def test_a_dead_process_that_the_driver_keeps_listing_has_exited_and_holds_memory(watch):
    child = watch.start(SLEEP)
    watch.on_gpus(child)
    child.kill()
    child.wait()
    assert watch.look() == []
    [process] = watch.look(later_s=11)
    assert (process.resolved, process.exited, process.gpus_held) == (False, True, ("GPU-0",))


def test_a_process_that_was_defunct_before_we_started_has_exited(watch):
    child = watch.start(["true"])
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert [process.exited for process in watch.on_gpus(child)] == [True]
    child.wait()
    assert [has_exited(child.pid, in_container) for in_container in (False, True)] == [True, False]
    assert not has_exited(os.getpid(), in_container=False)


def test_a_process_that_is_slow_to_exit_is_not_listed_again_as_a_stranger(watch):
    # Freeing a GPU takes seconds. Until then /proc has the process, but no command or environment for it.
    code = "import ctypes, threading, time\nthreading.Thread(target=time.sleep, args=(300,)).start()\n"
    child = python(watch, code + "input('\\n')\nctypes.CDLL(None).pthread_exit(None)", RANK)
    assert watch.on_gpus(child)[0].rank == 1
    os.write(child.stdin.fileno(), b"\n")
    assert watch.until(lambda seen: not seen or seen[0].rank is None) == []


def test_a_rank_comes_and_goes_between_tables_and_its_threads_are_no_processes(watch):
    scan = ProcessScan()
    scan.candidates(thorough=True)
    watch.look()
    code = (
        "import threading, time\nthreading.Thread(target=time.sleep, args=(300,)).start()\nprint(flush=True)"
    )
    rank = python(watch, code, RANK)
    assert [process.pid for process in watch.look(tables=False)] == [rank.pid]
    assert set(scan.candidates(False)) & set(map(int, os.listdir(f"/proc/{rank.pid}/task"))) == {rank.pid}
    rank.kill()
    rank.wait()
    assert watch.look(tables=False) == []


def test_a_process_that_only_reads_a_library_has_not_loaded_it(watch, tmp_path):
    library = tmp_path / "libnccl.so.2"
    subprocess.run(["cc", "-shared", "-x", "c", "-o", library, os.devnull], check=True)
    mapping = (
        f"import mmap\nfile = open({str(library)!r})\nheld = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)"
    )
    reader = python(watch, f"{mapping}\ninput('\\n')")
    user = python(watch, f"import ctypes\nctypes.CDLL({str(library)!r})\ninput('\\n')")
    assert (read_libraries(reader.pid), read_libraries(user.pid)) == ((), ("nccl",))
