"""`nvtop-py attach`, with real ptrace and the real probe, on jobs that run on the stand-in driver."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from nvtop_py.collectors.attach import Refusal, checks
from nvtop_py.collectors.probes import probe_path
from nvtop_py.kernels.rows import kernel_rows
from nvtop_py.model.requests import Attach
from tests.support.commands import NVTOP_PY, status_json
from tests.support.cuda_jobs import JOB, Job, KernelWatch, build_libraries
from tests.support.processes import eventually
from tests.support.requirements import program, require_root
from tests.support.standin_driver import StandIn
from tests.support.terminal import Terminal

WORK = "for _step in steps(60): launch('relax', 5e-3)"
NCCL_THREAD = """
import threading
threading.Thread(target=lambda: (ctypes.CDLL(None).prctl(15, b"pt_nccl_watchdg"), time.sleep(60))).start()"""
NOBODY = 65534


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return build_libraries(tmp_path_factory.mktemp("cuda"), "13.5")


@pytest.fixture
def driver(tmp_path):
    return StandIn(tmp_path, "dgx-a100")


@pytest.fixture
def start(libraries, driver):
    """Starts a job without the probe, which the driver lists on the GPUs given."""
    jobs = []

    def started(before="", gpus=(0,), busy_pct=60, memory_busy_pct=40, libraries=libraries, **options):
        jobs.append(job := Job(libraries, before, **{"probed": False, **options}))
        with driver.changing() as machine:
            for gpu in (machine.gpus[index] for index in gpus):
                gpu.work(job.pid)
                gpu.busy_pct, gpu.memory_busy_pct = busy_pct, memory_busy_pct
        return job

    yield started
    for job in jobs:
        job.process.kill()
        job.process.wait()


def command(*words):
    return [*NVTOP_PY, "attach", "--interval=0.2", *map(str, words)]


def attach(driver, *words):
    """The exit status, and all that it printed, on one line."""
    done = subprocess.run(
        command(*words), env=driver.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def has_probe(job):
    return any("libnvtop_py" in mapping.path for mapping in psutil.Process(job.pid).memory_maps())


def ask(watcher, pid, **fields):
    """The outcome of a request to a collector in this process, which has no driver to rule out hazards."""
    request = Attach(len(watcher.messages), pid, **{"force": True, "confirmed": True, **fields})
    watcher.tick(requests=[request])
    return watcher.until(lambda: (it := watcher.reply(request)).state != "working" and it)


def test_a_running_job_shows_its_kernels_and_their_bound_on_sms(start, driver):
    job = start()
    job.start(WORK)
    status, said = attach(driver, "--yes", job.pid)
    assert (status, "experimental" in said, f"attached to job.py (pid {job.pid})" in said) == (0, True, True)
    gpu = status_json(env=driver.environment)["nodes"][0]["gpus"][0]
    assert [(it["name"], it["mean_s"]) for it in gpu["kernels"]] == [("relax", pytest.approx(5e-3, rel=0.1))]
    assert gpu["sm_active_source"] == "bound"
    assert "has the probe already" in attach(driver, "--yes", job.pid)[1]


def test_on_a_terminal_it_asks_and_then_opens_the_screen(start, driver):
    job = start()
    job.start(WORK)
    with Terminal(command(job.pid), env=driver.variables) as terminal:
        terminal.wait_for("Attach? [y/N]")
        terminal.press("enter")
        assert (terminal.wait_exit(), has_probe(job)) == (1, False)
    with Terminal(command(job.pid), env=driver.variables) as terminal:
        terminal.wait_for("Attach? [y/N]")
        terminal.press("y", "enter")
        terminal.wait_for("relax")


def test_the_empty_kernels_pane_names_the_key_and_the_key_attaches(start, driver):
    job = start(NCCL_THREAD)
    job.start(WORK)
    with Terminal([*NVTOP_PY, "--interval=0.2"], size=(200, 50), env=driver.variables) as terminal:
        terminal.wait_for("job.py")
        terminal.press("3")
        terminal.wait_for("press p, then a")
        terminal.press("p", "a")
        terminal.wait_for("[y/N]")
        assert "NCCL" in terminal.text
        terminal.press("n", "a")
        terminal.wait_for("[y/N]")
        assert not has_probe(job)
        terminal.press("y")
        terminal.wait_for("attached to job.py")
        terminal.press("3")
        terminal.wait_for("relax")


def test_a_replay_does_not_offer_to_attach(start, driver, tmp_path):
    start().start(WORK)
    file, size = tmp_path / "run.zst", (300, 50)
    with Terminal([*NVTOP_PY, "--interval=0.2", "--record", file], size, env=driver.variables) as live:
        live.wait_for("job.py")
        live.press("3")
        live.wait_for("press p, then a")
        live.press("q")
        live.wait_exit()
    with Terminal([*NVTOP_PY, "replay", file], size) as replay:
        replay.wait_for("replay")
        replay.press("9")
        replay.wait_for("job.py")
        replay.press("3")
        replay.wait_for("esc back")
        assert "nvtop-py run" in replay.text
        assert "press p, then a" not in replay.text


def test_the_key_is_refused_under_readonly(start, driver):
    start()
    with Terminal([*NVTOP_PY, "--readonly"], env=driver.variables) as terminal:
        terminal.wait_for("job.py")
        terminal.press("p", "a")
        terminal.wait_for("started with --readonly")


def test_a_process_on_another_node_is_reached_through_its_collector(start, driver):
    job = start()
    status, said = attach(driver, "--yes", "--via", "env NODE={host}", "-H", "far", f"far:{job.pid}")
    assert (status, has_probe(job)) == (0, True), said


@pytest.mark.parametrize(
    ("hazard", "options"),
    [
        ("an NCCL communicator", {"before": NCCL_THREAD}),
        ("uses 2 GPUs", {"gpus": (0, 3)}),
        ("inside one long kernel (its GPU was not idle", {"busy_pct": 100}),
        ("inside one long kernel (the driver does not say", {"gpus": ()}),
    ],
    ids=["nccl", "several gpus", "always busy", "unknown"],
)
def test_a_job_that_could_hang_needs_force(start, driver, hazard, options):
    job = start(**options)
    status, said = attach(driver, "--yes", job.pid)
    assert (status, hazard in said, "add --force" in said, has_probe(job)) == (1, True, True, False), said


@pytest.mark.parametrize(
    ("library", "counts"), [("libnvshmem_host.so.3", False), ("nvshmem_bootstrap_uid.so.3", True)]
)
def test_nvshmem_counts_once_it_has_started(start, tmp_path, library, counts):
    job = start(f"ctypes.CDLL('{shutil.copy(probe_path('mpi'), tmp_path / library)}')")
    assert ("uses NVSHMEM" in ask(KernelWatch(), job.pid, force=False).text) == counts


def test_a_stalled_job_is_refused_even_with_force(start, driver):
    job = start(NCCL_THREAD, busy_pct=100, memory_busy_pct=0)
    status, said = attach(driver, "--yes", "--force", job.pid)
    assert (status, "looks stalled" in said, has_probe(job)) == (1, True, False)


def test_ranks_are_attached_one_at_a_time_and_a_wait_is_reported(start, driver):
    first, second = start(NCCL_THREAD), start(NCCL_THREAD, gpus=(1,))
    first.do("launch('long', 600)")
    words = command("--yes", "--force", first.pid, second.pid)
    with subprocess.Popen(words, env=driver.environment, stdout=subprocess.PIPE, text=True) as attacher:
        assert any("still waiting" in line for line in attacher.stdout)
        attacher.kill()
    assert (has_probe(first), has_probe(second)) == (True, False)
    assert f"the attach to pid {first.pid} is not over" in ask(KernelWatch(), second.pid).text


@pytest.mark.parametrize("cupti", ["13.0", "13.5"])
def test_the_probe_pauses_when_nobody_watches_and_attaching_again_wakes_it(start, tmp_path, cupti):
    job, watcher = start(libraries=build_libraries(tmp_path, cupti)), KernelWatch(lease_s=2)
    assert ask(watcher, job.pid).state == "attached"
    traced = (
        "_ = counter('traced_launches'); launch('a', 1e-3); synchronize(); _ = counter('traced_launches') - _"
    )
    due_s = time.monotonic() + 2.5
    watcher.until(lambda: time.monotonic() > due_s)
    assert job.do(traced) == 1
    eventually(lambda: job.do(traced) == 0)
    watcher.until(lambda: "attach again" in (watcher.history.layout.note or ""))
    assert (watcher.history.states, job.do(traced)) == ("p", 0)
    assert ask(watcher, job.pid, force=False).state == "attached"
    job.do("launch('woken', 1e-3); synchronize()")
    assert watcher.after(job)["woken"].calls == 1


def test_a_job_that_was_suspended_and_resumed_can_be_attached(start):
    job, watcher = start(), KernelWatch()
    job.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    assert "is stopped" in ask(watcher, job.pid).text
    job.process.send_signal(signal.SIGCONT)
    assert (ask(watcher, job.pid).state, job.end()) == ("attached", 0)


def test_without_cupti_it_says_so_and_works_once_there_is_one(start, libraries, tmp_path, monkeypatch):
    (tmp_path / "libcupti.so").touch()  # this, and a driver so old, hide the machine's own CUPTI
    job, watcher = (
        start(libraries=build_libraries(tmp_path, cupti=None), STANDIN_CUDA_VERSION="11000"),
        KernelWatch(),
    )
    assert "found no CUPTI" in ask(watcher, job.pid).text
    monkeypatch.setenv(
        "NVTOP_PY_CUPTI", shutil.copy(libraries / "libcupti.so.13", f"{tmp_path}/my-libcupti.so.11")
    )
    assert ask(watcher, job.pid).state == "attached"


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("no thread of the CUDA driver asleep", {"STANDIN_DRIVER_NEVER_POLLS": "1"}),
        ("already has a profiler (libother.so)", {"CUDA_INJECTION64_PATH": "/opt/libother.so"}),
        ("set NVTOP_PY_PROBE_DIR=/tmp/elsewhere", {"NVTOP_PY_PROBE_DIR": "/tmp/elsewhere"}),
    ],
    ids=["no sleeping thread", "profiler", "other folder"],
)
def test_a_process_that_does_not_suit_is_left_alone(start, cause, options):
    job = start(**options)
    reply = ask(KernelWatch(), job.pid)
    assert (reply.state, cause in reply.text, has_probe(job)) == ("refused", True, False), reply


def test_a_profiler_inside_the_process_keeps_its_trace(start):
    job = start("cupti().standin_start_tool(True)")
    assert "another tool" in ask(KernelWatch(), job.pid).text
    job.do("launch('a', 1e-4); synchronize(); cupti().cuptiActivityFlushAll(0)")
    assert job.do("_ = counter('tool_records')") == 1


def test_a_process_under_a_debugger_is_refused(start):
    job = start()
    seize = f"import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, {job.pid}, 0, 0), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", seize], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as tracer:
        assert tracer.stdout.readline() == b"0\n"
        assert f"(pid {tracer.pid}); detach that first" in ask(KernelWatch(), job.pid).text
        tracer.kill()


def test_wrong_pids_are_refused(start):
    job, watcher = start(), KernelWatch()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as plain:
        assert "has no CUDA in it" in ask(watcher, plain.pid).text
    assert "is no running process" in ask(watcher, plain.pid).text
    assert "is no running process" in ask(watcher, job.pid, start_ticks=1).text
    assert "is a thread" in ask(watcher, psutil.Process(job.pid).threads()[-1].id).text


def test_another_users_process_is_refused_even_to_root():
    require_root()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=NOBODY) as other:
        assert "belongs to nobody; attach as that user" in ask(KernelWatch(), other.pid).text


def test_a_container_that_cannot_see_the_probe_is_refused(start):
    require_root()
    hide = f'mount -t tmpfs tmpfs {probe_path("cuda").parent} && exec "$@"'
    job = start(command=[program("unshare"), "--mount", "sh", "-c", hide, "sh", *JOB])
    assert "cannot see the probe" in ask(KernelWatch(), job.pid).text


@pytest.mark.parametrize(
    ("scope", "cause"), [("1", "Yama .* `sysctl"), ("3", "Yama .* reboot"), ("0", "not dumpable")]
)
def test_a_kernel_that_forbids_tracing_is_explained(start, tmp_path, monkeypatch, scope, cause):
    def forbidden(*arguments):
        raise PermissionError

    (tmp_path / "scope").write_text(f"{scope}\n")
    monkeypatch.setattr(checks, "YAMA_SCOPE", tmp_path / "scope")
    monkeypatch.setattr(checks, "open", forbidden, raising=False)
    with pytest.raises(Refusal, match=cause):
        checks.check_process(start().pid)


def test_an_untested_architecture_is_refused(start, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert "tested on x86-64 only" in ask(KernelWatch(), start().pid).text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "add --yes"),
        (["--yes", "--readonly"], "--readonly"),
        (["--yes", "--connect", "./socket"], "'serve' takes no requests"),
        (["--yes", "python"], "neither a pid nor NODE:PID"),
    ],
)
def test_flags_that_rule_it_out_are_refused(start, driver, flags, cause):
    job = start()
    status, said = attach(driver, *flags, job.pid)
    assert (status > 0, cause in said, has_probe(job)) == (True, True, False), said


def test_attaching_to_a_prepared_job_times_its_graphs_kernels_until_nobody_watches(start):
    job, watcher = start(probed=True), KernelWatch(lease_s=1)
    job.do("graph = instantiated(captured(lambda: launch('node', 1e-3))); replay(graph); synchronize()")
    assert "starts CUPTI" in ask(watcher, job.pid, confirmed=False).text
    assert ask(watcher, job.pid).state == "attached"
    job.do("replay(graph); replay(graph); synchronize()")
    watcher.until(lambda: any(row.mean_s for row in kernel_rows(watcher.history) if row.name == "node"))
    traced = "_ = counter('traced_launches'); launch('a', 0); _ = counter('traced_launches') - _"
    eventually(lambda: job.do(traced) == 0)
    watcher.until(lambda: watcher.history.states in "sb")
    job.do("replay(graph); synchronize()")
    watcher.after(job)
    rows = [row for row in kernel_rows(watcher.history, seconds=None) if row.name == "node"]
    assert [(row.calls, row.mean_s) for row in rows] == [(2, pytest.approx(1e-3)), (2, None)]
