"""`record`, `run --record` and `wrap --record`, as real processes, with what can go wrong around them."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from nvtop_py.core.errors import UserError
from nvtop_py.model.messages import Event, Hello, Sample
from nvtop_py.recording.recording import Recording
from tests.support.commands import NVTOP_PY, nvtop_py, report, status_json
from tests.support.mpi_installs import MPICH_5, OPEN_MPI_5
from tests.support.paths import PROGRAMS, VENV
from tests.support.processes import eventually
from tests.support.requirements import require_two_cores, require_user_namespaces
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine
from tests.support.terminal import Terminal

TIMED_JOB = PROGRAMS / "timed_job.py"


def messages_in(path, kind):
    try:
        return [arrival.message for arrival in Recording(path).read() if isinstance(arrival.message, kind)]
    except UserError:
        return []


def start(*words, **options):
    return subprocess.Popen([*NVTOP_PY, *map(str, words)], stderr=subprocess.PIPE, text=True, **options)


def recorder_of(folder, name="nvtop-recorder"):
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == name and str(folder) in (process.info["cmdline"] or ()):
            return process
    return None


def test_record_lasts_its_duration_and_replay_prints_the_status_of_each_tick(tmp_path):
    driver, path = StandIn(tmp_path, "a100x4"), tmp_path / "r.zst"
    with driver.changing() as changed:
        changed.gpus[1].work(os.getpid(), link_bytes_per_s=2e9)
    nvtop_py("record", path, "--duration", 2, "--interval", 0.5, env=driver.environment)
    replayed = nvtop_py("replay", path, "--json")
    ticks = [json.loads(line) for line in replayed.stdout.splitlines()]
    assert (len(ticks), replayed.stderr) == (len(messages_in(path, Sample)), "")
    assert 2 <= ticks[-1]["at_s"] < 6
    assert {"version", "nodes", "jobs", "findings"} <= set(ticks[-1])
    link = ticks[-1]["nodes"][0]["gpus"][1]["links"][0]
    assert (link["state"], link["tx_bytes_per_s"]) == ("active", pytest.approx(2e9, rel=0.02))


@pytest.mark.parametrize("command", [["record"], ["run", "--record"]], ids=" ".join)
def test_an_existing_file_stays_unless_overwriting_is_asked_for(tmp_path, command):
    path, mark = tmp_path / "precious", tmp_path / "job ran"
    path.write_text("results")
    rest = ["--duration", 0.2] if command == ["record"] else ["--", "touch", mark]
    assert "--overwrite" in nvtop_py(*command, path, *rest, status=1).stderr
    assert (path.read_text(), mark.exists()) == ("results", False)
    nvtop_py(*command, path, "--overwrite", *rest)
    assert messages_in(path, Sample)


def test_a_second_recorder_of_one_file_is_refused_and_the_first_is_not_disturbed(tmp_path):
    path, mark = tmp_path / "r", tmp_path / "job ran"
    (tmp_path / "link").symlink_to(path)
    with start("record", path, "--overwrite", "--interval", 0.2) as first:
        try:
            seen = eventually(lambda: messages_in(path, Sample))
            for second in (
                ["record", path, "--overwrite", "--duration", 0.2],
                ["run", "--record", tmp_path / "link", "--overwrite", "--", "touch", mark],
            ):
                assert "another recorder is writing" in nvtop_py(*second, status=1).stderr
        finally:
            first.terminate()
    Recording(path).verify()
    assert messages_in(path, Sample)[: len(seen)] == seen
    assert (Recording(path).warnings, mark.exists()) == ([], False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
def test_a_recorder_that_is_killed_keeps_its_samples_and_one_that_is_asked_closes_the_file(tmp_path, number):
    path = tmp_path / "r"
    with start("record", path, "--interval", 0.2) as recorder:
        seen = eventually(lambda: messages_in(path, Sample)[3:])
        recorder.send_signal(number)
    assert messages_in(path, Sample)[3 : 3 + len(seen)] == seen
    assert ("cut off" in nvtop_py("report", path).stderr) == (number == signal.SIGKILL)


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))


def test_a_full_disk_ends_record_with_its_reason_and_a_file_that_opens(tmp_path):
    path, driver = tmp_path / "r", StandIn(tmp_path, "h100x1")
    result = nvtop_py(
        "record", path, "--interval", 0.2, status=1, preexec_fn=limit_files, env=driver.environment
    )
    assert "stopped recording" in result.stderr
    assert report(path)["gpus"][0]["name"].startswith("NVIDIA H100")


def test_a_full_disk_costs_a_job_neither_its_output_nor_its_status_nor_its_summary():
    result = nvtop_py("run", "--record", "/dev/full", "--", "sh", "-c", "echo hello; exit 7", status=7)
    assert result.stdout == "hello\n"
    assert "exit status 7" in result.stderr
    assert "No space left on device" in result.stderr


def test_a_job_outlives_its_recorder(tmp_path):
    job = [sys.executable, "-c", "input(); print('done')"]
    with start("run", "--record", tmp_path / "r", "--", *job, stdin=-1, stdout=-1) as run:
        eventually(lambda: messages_in(tmp_path / "r", Event))
        (recorder,) = [
            child for child in psutil.Process(run.pid).children() if child.name() == "nvtop-recorder"
        ]
        recorder.kill()
        output, errors = run.communicate("\n", 60)
    assert (run.returncode, output, errors.count("\n"), "no summary" in errors) == (0, "done\n", 1, True)


def test_the_monitor_records_what_it_shows(tmp_path):
    with Terminal([*NVTOP_PY, "--record", str(tmp_path / "r")]) as terminal:
        terminal.wait_for(lambda _: len(messages_in(tmp_path / "r", Sample)) > 2)
        terminal.press("q")
        assert terminal.wait_exit() == 0
    assert Recording(tmp_path / "r").warnings == []


def test_the_recording_goes_on_while_the_monitor_is_paused_and_scrolled_back(tmp_path):
    path = tmp_path / "r"

    def samples():
        return len(messages_in(path, Sample))

    with Terminal([*NVTOP_PY, "--interval", "0.25", "--record", str(path)]) as terminal:
        terminal.wait_for(lambda text: "live" in text and samples() > 8)
        terminal.press("space")
        terminal.wait_for("paused")
        terminal.press("0")
        terminal.wait_for("00:00:00  ○ paused")
        before = samples()
        terminal.wait_for(lambda _: samples() > before + 8)
        assert "00:00:00  ○ paused" in terminal.text
        terminal.press("]", ",", "9")
        terminal.wait_for(lambda text: "paused" not in text and "live" in text)
        terminal.press("space", "0", "q")
        assert (terminal.wait_exit(), terminal.restored) == (0, True)
    times_s = [sample.mono_s for sample in messages_in(path, Sample)]
    assert times_s == sorted(set(times_s)), "what is played again must not be recorded again"
    assert (Recording(path).warnings, len(messages_in(path, Hello))) == ([], 1)


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
def test_wrap_starts_one_recorder_whose_file_is_whole_when_the_launcher_returns(mpi, tmp_path):
    mpi.require(mpi.python)
    folder = tmp_path / "new" / "nodes"
    mpi.run(2, mpi.python, TIMED_JOB, 1, tmp_path, probed=True)  # somebody else's job
    mpi.run(3, *NVTOP_PY, "wrap", "--record", folder, "--", mpi.python, TIMED_JOB, 20, tmp_path, probed=False)
    assert len(list(folder.iterdir())) == 1
    assert Recording(folder).warnings == []
    (job,) = report(folder)["jobs"]
    calls = {function["name"]: function["calls"] for function in job["functions"]}
    assert (calls["Allreduce"], calls["Finalize"], len(job["ranks"]), job["straggler"]) == (60, 3, 3, 2)
    eventually(lambda: not recorder_of(folder))


def test_the_recorder_stays_until_the_last_rank_and_a_later_step_gets_a_file_of_its_own(tmp_path):
    wrap = ["wrap", "--record", tmp_path, "--", "sh", "-c", "echo up; cat"]
    with start(*wrap, stdin=-1, stdout=-1) as first:
        first.stdout.readline()
        with start(*wrap, stdin=-1, stdout=-1) as last:
            last.stdout.readline()
            first.communicate("", 60)
            samples = len(messages_in(tmp_path, Sample))
            eventually(lambda: len(messages_in(tmp_path, Sample)) > samples + 1)
    eventually(lambda: not recorder_of(tmp_path))
    (path,) = tmp_path.iterdir()
    kept = path.read_bytes()
    nvtop_py(*wrap, input="")
    assert (len(list(tmp_path.iterdir())), path.read_bytes()) == (2, kept)
    assert Recording(tmp_path).warnings == []


def test_the_recorder_leaves_the_ranks_core_and_flushes_on_sigterm_while_the_rank_goes_on(tmp_path):
    require_two_cores()
    cores = os.sched_getaffinity(0)
    pinned = {"preexec_fn": lambda: os.sched_setaffinity(0, {min(cores)})}
    with start("wrap", "--record", tmp_path, "--", "cat", stdin=-1, stdout=-1, **pinned) as rank:
        eventually(lambda: messages_in(tmp_path, Sample))
        recorder = recorder_of(tmp_path)
        assert min(cores) not in recorder.cpu_affinity()
        assert (psutil.Process(rank.pid).children(), os.sched_getaffinity(rank.pid)) == ([], {min(cores)})
        recorder.terminate()
        eventually(lambda: not recorder_of(tmp_path))
        assert Recording(tmp_path).warnings == []
        assert rank.communicate("alive", 60) == ("alive", "")


@pytest.mark.parametrize("names", [["nvtop-recorder"], ["nvtop-recorder", "nvtop-stderr"]], ids=" ".join)
def test_a_stopped_recorder_does_not_hold_up_the_launcher(tmp_path, names):
    command = [VENV / "bin/mpiexec", "-n", "1", *NVTOP_PY, "wrap", "--record", tmp_path, "--", "head", "-1"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as launcher:
        eventually(lambda: messages_in(tmp_path, Sample))
        helpers = [recorder_of(tmp_path, name) for name in names]
        try:
            for helper in helpers:
                helper.suspend()
            assert launcher.communicate("done\n", 30) == ("done\n", "")
            assert helpers[0].status() == psutil.STATUS_STOPPED
        finally:
            helpers[0].resume()
    assert launcher.returncode == 0
    eventually(lambda: not recorder_of(tmp_path))
    assert Recording(tmp_path).warnings == []


def test_the_recorder_names_the_gpus_that_it_cannot_see(tmp_path):
    confined = machine("h100x1")
    confined.hidden = 3
    folder, environment = tmp_path / "nodes", StandIn(tmp_path, confined).environment
    errors = nvtop_py("wrap", "--record", folder, "--", "sleep", 3, env=environment).stderr
    assert "hides 3 GPUs from the recorder (0000:" in errors
    assert "3 GPUs" in report(folder)["warnings"][0]


def test_a_host_name_that_is_not_utf8_is_escaped_in_a_status_and_in_recordings(tmp_path):
    require_user_namespaces()
    rename = "import os, socket, sys; socket.sethostname(b'caf\\xe9'); os.execv(sys.argv[1], sys.argv[1:])"
    inside = ["unshare", "--map-root-user", "--uts", sys.executable, "-c", rename]
    assert status_json(inside=inside)["nodes"][0]["host"] == r"caf\xe9"
    for verb, path in (("run", tmp_path / "file"), ("wrap", tmp_path / "folder")):
        command = [*inside, *NVTOP_PY, verb, "--record", path, "--", "sleep", "1"]
        subprocess.run(command, check=True, capture_output=True)
        assert [hello.host for hello in messages_in(path, Hello)] == [r"caf\xe9"]


def test_a_folder_that_cannot_be_made_costs_the_rank_one_line(tmp_path):
    (tmp_path / "file").touch()
    result = nvtop_py("wrap", "--record", tmp_path / "file" / "nodes", "--", "echo", "ran")
    assert (result.stdout, "not recording" in result.stderr, result.stderr.count("\n")) == ("ran\n", True, 1)
