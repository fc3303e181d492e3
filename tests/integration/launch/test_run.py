"""`run` and `wrap` without a terminal: the job cannot tell that they are there."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nvtop_py.collectors.probes import probe_path
from tests.support.commands import NVTOP_PY, status_json
from tests.support.paths import PROGRAMS, ROOT, VENV
from tests.support.processes import eventually, terminate_tree

JOB = [sys.executable, str(PROGRAMS / "obliging_job.py")]
BOTH = pytest.mark.parametrize("verb", ["run", "wrap"])


def launch(verb, *command, flags=(), **options):
    options = {"capture_output": True, "input": b"", "timeout": 120, **options}
    return subprocess.run([*NVTOP_PY, verb, *flags, "--", *command], check=False, **options)


def environment_under(verb, given, flags=()):
    output = launch(verb, shutil.which("env"), "-0", flags=flags, env=given).stdout.decode()
    return dict(entry.split("=", 1) for entry in output.split("\0")[:-1])


@BOTH
def test_streams_descriptors_arguments_and_status_are_the_jobs_own(verb, tmp_path):
    with open(tmp_path / "extra", "w") as extra:
        script = f'cat; printf "<%s>" "$@"; echo oops >&2; echo more >/dev/fd/{extra.fileno()}; exit 42'
        words = ["sh", "-c", script, "sh", "--", "--no-ui", "", b"\xff $HOME"]
        done = launch(verb, *words, input=b"\0\r\n\xfe", pass_fds=[extra.fileno()])
    assert (done.returncode, done.stdout) == (42, b"\0\r\n\xfe<--><--no-ui><><\xff $HOME>")
    assert done.stderr.startswith(b"oops\n")
    assert (tmp_path / "extra").read_text() == "more\n"


def unusual_signals():
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD, signal.SIGRTMIN]
    )


@pytest.mark.parametrize("words", [["run"], ["wrap"], ["wrap", "--record", "."]], ids=" ".join)
def test_the_job_has_the_signal_settings_and_descriptors_that_it_would_have_had(words, tmp_path):
    for command in (["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        options = {"preexec_fn": unusual_signals, "input": b"", "cwd": tmp_path}
        done = launch(words[0], *command, flags=words[1:], **options)
        assert done.stdout == subprocess.check_output(command, **options)
        assert b"not recording" not in done.stderr


@BOTH
@pytest.mark.parametrize(("trap", "status"), [("", 141), ("trap '' PIPE XFSZ;", 1)])
def test_a_shell_that_ignores_sigpipe_passes_that_on(verb, trap, status):
    script = trap + '"$@" grep ^SigIgn /proc/self/status; "$@" yes | head -1; echo ${PIPESTATUS[0]}'
    bare, ours = (
        subprocess.check_output(["bash", "-c", script, "bash", *words], text=True)
        for words in ([], [*NVTOP_PY, verb, "--"])
    )
    assert (ours, ours.split()[-1]) == (bare, str(status))


@BOTH
def test_the_environment_gains_the_probes_and_nothing_else(verb):
    given = {"PATH": os.defpath, "NVTOP_PY_PROBE_DIR": os.environ["NVTOP_PY_PROBE_DIR"]}
    seen = environment_under(verb, given)
    assert {
        name: value
        for name, value in seen.items()
        if name not in ("NVTOP_PY_RUN", "NVTOP_PY_CUPTI", "NVTOP_PY_TRACER")
    } == {
        **given,
        "LD_PRELOAD": f"{probe_path('mpi')}:{probe_path('cuda')}",
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "NCCL_PROFILER_PLUGIN": str(probe_path("nccl")),
    }
    traced = environment_under(verb, given, ["--trace-kernels"])
    assert traced["CUDA_INJECTION64_PATH"] == str(probe_path("cuda"))


def test_the_job_is_told_which_process_may_read_its_stacks_unless_stacks_are_off():
    script = "pid=${NVTOP_PY_TRACER%:*}; cat /proc/$pid/comm;"
    script += '[ $NVTOP_PY_TRACER = $pid:$(cut -d" " -f22 /proc/$pid/stat) ]'
    done = launch("run", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (0, b"nvtop-recorder\n")
    assert "NVTOP_PY_TRACER" not in environment_under("run", dict(os.environ), ["--no-stacks"])


@BOTH
def test_another_tools_preload_and_injection_are_kept(verb):
    seen = environment_under(
        verb,
        {**os.environ, "LD_PRELOAD": "libm.so.6", "CUDA_INJECTION64_PATH": "/x/nsys.so"},
        ["--trace-kernels"],
    )
    assert (seen["LD_PRELOAD"], seen["CUDA_INJECTION64_PATH"]) == (
        f"libm.so.6:{probe_path('mpi')}:{probe_path('cuda')}",
        "/x/nsys.so",
    )


@pytest.mark.parametrize(
    ("flags", "left"),
    [([], {"mpi", "cuda"}), (["--no-mpi-probe"], {"cuda"}), (["--no-cuda-probe"], {"mpi"})],
)
def test_either_probe_can_be_switched_off_even_below_a_run_that_loaded_it(flags, left):
    seen = environment_under("wrap", environment_under("wrap", dict(os.environ)), flags)
    assert set(seen["LD_PRELOAD"].split(":")) == {str(probe_path(k)) for k in left}


def test_the_probe_loads_from_a_folder_with_a_space_in_its_name(tmp_path):
    shutil.copytree(ROOT / "nvtop_py", tmp_path / "my tools/nvtop_py")
    done = launch("wrap", "cat", "/proc/self/maps", cwd=tmp_path / "my tools")
    assert (b"my tools/nvtop_py/collectors/probes/libnvtop_py_mpi.so" in done.stdout, done.stderr) == (
        True,
        b"",
    )


def test_signals_reach_the_job_once_each_and_a_killed_job_gives_a_shells_status():
    with subprocess.Popen([*NVTOP_PY, "run", *JOB], stdin=-1, stdout=-1, stderr=-1, text=True) as run:
        pid = int(run.stdout.readline().split()[-1].rstrip("."))
        for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP):
            run.send_signal(number)
            assert run.stdout.readline() == f"got {number.name}\n"
        os.kill(pid, signal.SIGKILL)
        output, summary = run.communicate(timeout=60)
    assert (run.returncode, output) == (137, "")
    assert "obliging_job.py" in summary


def test_a_signal_to_the_whole_group_reaches_the_job_once():
    # The job takes each signal at once, so that two of one kind cannot merge.
    counter = (
        "import signal; wanted = {signal.SIGTERM, signal.SIGUSR1}\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, wanted); print('ready')\n"
        "while True: print(signal.sigwait(wanted).name)"
    )
    command = [*NVTOP_PY, "run", "--", sys.executable, "-uc", counter]
    with subprocess.Popen(command, stdout=-1, text=True, start_new_session=True) as run:
        try:
            assert run.stdout.readline() == "ready\n"
            eventually(lambda: "cat" in [child.name() for child in psutil.Process(run.pid).children()])
            for to_group, to_run in [(signal.SIGTERM, signal.SIGUSR1), (signal.SIGUSR1, signal.SIGTERM)] * 2:
                os.killpg(run.pid, to_group)
                assert run.stdout.readline() == f"{to_group.name}\n"
                eventually(lambda: is_waiting_for_signals(run.pid))
                run.send_signal(to_run)
                assert run.stdout.readline() == f"{to_run.name}\n"
        finally:
            os.killpg(run.pid, signal.SIGKILL)


def is_waiting_for_signals(pid):
    """While a process sleeps in `sigwait`, the signals that it waits for show as unblocked."""
    with open(f"/proc/{pid}/status") as file:
        masks = [line.split()[1] for line in file if line.startswith(("SigBlk", "ShdPnd"))]
    return not any(int(mask, 16) for mask in masks)


def test_the_status_survives_a_caller_that_ignores_its_children_and_closes_our_streams():
    def unusual():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.closerange(0, 3)

    script = "for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && exit 1; done; exit 7"
    assert launch("run", "sh", "-c", script, preexec_fn=unusual).returncode == 7


@pytest.mark.parametrize(
    ("command", "status", "hint"),
    [
        ([], 2, "no program to run"),
        (["no-such-program"], 127, "not on PATH"),
        (["plain.sh"], 127, "try ./plain.sh"),
        (["./data"], 126, "chmod +x"),
        (["/tmp"], 126, "folder"),
        (["echo hello"], 127, "sh -c"),
        (["A=1", "true"], 127, "'env'"),
        (["./windows.sh"], 126, "Windows line ending"),
        (["./plain.sh"], 5, ""),
    ],
)
def test_a_program_that_cannot_run_gets_one_line_and_a_shells_status(tmp_path, command, status, hint):
    (tmp_path / "data").write_text("x")
    for name, text in (("windows.sh", b"#!/bin/sh\r\ntrue\r\n"), ("plain.sh", b"exit 5\n")):
        (tmp_path / name).write_bytes(text)
        (tmp_path / name).chmod(0o755)
    done = launch("wrap", *command, cwd=tmp_path)
    assert (done.returncode, done.stderr.count(b"\n")) == (status, bool(hint))
    assert hint in done.stderr.decode()


def test_a_missing_program_leaves_no_recording_and_a_recording_that_exists_starts_no_job(tmp_path):
    assert launch("run", "no-such-program", flags=["--record", tmp_path / "a"]).returncode == 127
    (tmp_path / "b").write_text("kept")
    assert launch("run", "touch", tmp_path / "ran", flags=["--record", tmp_path / "b"]).returncode != 0
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("b", "kept")]


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        (["run", "--record"], ["--hostfile", "nosuch"], "cannot read the host file"),
        (["run", "--record"], ["-H", "a[1-"], "no host range"),
        (["run", "--record"], ["--job", "12;3"], "no Slurm job id"),
        (["run", "--record"], ["--token-file", "nosuch"], "cannot read the token file"),
        (["run", "--record"], ["--connect", "./s.sock", "--tls-ca", "nosuch"], "cannot read the certificate"),
        (["run", "--record"], ["--via", "no-such-kubectl exec"], "cannot run 'no-such-kubectl'"),
        (["run", "--record"], ["--", "./windows.sh"], "Windows line ending"),
        (["record"], ["--hostfile", "nosuch"], "cannot read the host file"),
        (["record"], ["--duration", "0.2", "--connect", "./s.sock"], "no node answered"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_starts_no_job_and_leaves_the_old_recording(tmp_path, command, flags, cause):
    (tmp_path / "old").write_text("last night")
    (tmp_path / "windows.sh").write_bytes(b"#!/bin/sh\r\ntouch ran\r\n")
    (tmp_path / "windows.sh").chmod(0o755)
    job = ["touch", "ran"] if command[0] == "run" else []
    words = [*NVTOP_PY, *command, "old", "--overwrite", *flags, *job]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert cause in done.stderr
    assert ((tmp_path / "old").read_text(), (tmp_path / "ran").exists()) == ("last night", False)


def test_a_node_that_never_answers_costs_neither_the_job_nor_the_old_recording(tmp_path):
    (tmp_path / "old").write_text("last night")
    flags = ["--record", "old", "--overwrite", "--via", "false"]
    done = launch("run", "echo", "ran", flags=flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, (tmp_path / "old").read_text()) == (0, b"ran\n", "last night")
    assert b"no node answered, so old was left as it was" in done.stderr


def test_a_bad_settings_file_does_not_keep_a_job_from_starting(tmp_path):
    (tmp_path / "nvtop-py").mkdir()
    (tmp_path / "nvtop-py/settings.conf").write_text("colours = none\n")
    done = launch(
        "run", "echo", "ran", flags=["--no-ui"], env={**os.environ, "XDG_CONFIG_HOME": str(tmp_path)}
    )
    assert (done.returncode, done.stdout) == (0, b"ran\n")
    assert b"ignoring the saved settings: " in done.stderr and b"settings.conf:1" in done.stderr


def test_a_probe_folder_that_cannot_be_made_is_named_and_the_job_runs():
    done = launch("run", "echo", "ran", env={**os.environ, "NVTOP_PY_PROBE_DIR": "/dev/null/probes"})
    assert (done.returncode, done.stdout) == (0, b"ran\n")
    assert done.stderr.startswith(b"nvtop-py: the probes cannot write to /dev/null/probes")


def test_a_stopped_recorder_delays_neither_the_job_nor_its_summary():
    with subprocess.Popen([*NVTOP_PY, "run", *JOB], stdin=-1, stdout=-1, stderr=-1, text=True) as run:
        run.stdout.readline()
        (recorder,) = [p for p in psutil.Process(run.pid).children() if p.name() == "nvtop-recorder"]
        recorder.suspend()
        _, summary = run.communicate("exit 5\n", timeout=60)
    assert (run.returncode, "exit status 5" in summary) == (5, True)


@pytest.mark.parametrize("record", [[], ["--record", "/dev/null/none"]])
def test_the_installed_commands_wrap_imports_nothing_heavy_and_still_words_its_errors(record):
    def start(*command):
        # Without site, which for an editable install imports some of these itself.
        python = [sys.executable, "-S", "-X", "importtime", "-c", "import nvtop_py.cli.start as s; s.main()"]
        words = [*python, "wrap", *record, "--", *command]
        return subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=False)

    done = start("printenv", "LD_PRELOAD")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.stdout, "nvtop_py.launch.program" in imported) == (
        f"{probe_path('mpi')}:{probe_path('cuda')}\n",
        True,
    )
    assert not imported & {"argparse", "re", "enum", "typing", "pathlib", "subprocess", "socket"}
    assert "not on PATH" in start("no-such-program").stderr


def test_a_second_terminal_sees_the_job_of_a_run():
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-c"]
    code = "from mpi4py import MPI; import os, time; MPI.COMM_WORLD.Barrier()\n"
    code += "os.write(1, b'%d\\n' % os.getpid())\n"
    with subprocess.Popen([*NVTOP_PY, "run", *command, code + "time.sleep(200)"], stdin=-1, stdout=-1) as run:
        try:
            pids = {int(run.stdout.readline()) for _ in range(2)}
            jobs = json.loads(subprocess.check_output([*NVTOP_PY, "status", "--json"]))["jobs"]
        finally:
            run.terminate()
    assert [job["source"] for job in jobs if {rank["pid"] for rank in job["ranks"]} == pids] == ["probe"]


def test_a_job_under_another_probe_folder_is_told_which(tmp_path):
    code = "from mpi4py import MPI; import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(200)"
    command = [VENV / "bin/mpiexec", "-n", "1", *NVTOP_PY, "wrap", "--", sys.executable, "-c", code]
    environment = {**os.environ, "NVTOP_PY_PROBE_DIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=-1, stdout=-1, env=environment) as job:
        try:
            pid = int(job.stdout.readline())
            jobs = status_json()["jobs"]
        finally:
            terminate_tree(job)
    (ours,) = [job for job in jobs if pid in {rank["pid"] for rank in job["ranks"]}]
    assert f"watch with NVTOP_PY_PROBE_DIR={tmp_path}" in json.dumps(ours)
