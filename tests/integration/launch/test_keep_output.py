"""`run --keep-output`: the recording gets the job's last lines, and the output itself is unchanged."""

import subprocess

import psutil
import pytest

from nvtop_py.model.messages import Event
from nvtop_py.recording.recording import Recording
from tests.support.commands import NVTOP_PY, nvtop_py, report
from tests.support.processes import eventually
from tests.support.requirements import in_namespaces
from tests.support.terminal import Terminal


def run_words(tmp_path, lines, script, *flags):
    record = ["--record", str(tmp_path / "r"), "--keep-output", str(lines)]
    return [*NVTOP_PY, "run", *record, *flags, "--", "sh", "-c", script]


def kept(tmp_path):
    events = [a.message for a in Recording(tmp_path / "r").read() if isinstance(a.message, Event)]
    return [event.text for event in events if event.kind == "output"]


def test_a_file_is_whole_when_run_returns_and_both_streams_are_kept_in_order(tmp_path):
    script = r"seq 200000; printf '10%%\r\033[31m99%%\033[0m\n' >&2; printf 'end\377'; exit 3"
    with open(tmp_path / "out", "wb") as out:
        assert subprocess.run(run_words(tmp_path, 3, script), stdout=out, stderr=out).returncode == 3
    bare = subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    assert (tmp_path / "out").read_bytes().startswith(bare)
    assert kept(tmp_path) == ["200000\n99%\nend\ufffd"]


def test_every_form_of_the_report_shows_the_lines_as_text(tmp_path):
    subprocess.run(run_words(tmp_path, 2, r"printf 'one\n\074b>two\n\001'"), check=True)
    assert nvtop_py("report", tmp_path / "r").stdout.endswith("last lines:\n  <b>two\n  \\x01\n")
    assert report(tmp_path / "r")["output"] == ["<b>two", "\x01"]
    nvtop_py("report", tmp_path / "r", "--html", tmp_path / "page")
    assert "&lt;b&gt;two\n\\x01\n</pre>" in (tmp_path / "page").read_text()


def test_separate_streams_stay_separate_and_the_job_has_no_new_child_or_descriptor(tmp_path):
    script = "echo oops >&2; read children </proc/$$/task/$$/children; echo $children; exec ls /proc/self/fd"
    done = subprocess.run(run_words(tmp_path, 50, script), capture_output=True, text=True, input="")
    assert (done.stdout, done.stderr.splitlines()[0]) == ("\n0\n1\n2\n3\n", "oops")
    assert sorted(kept(tmp_path)[0].split()) == ["0", "1", "2", "3", "oops"]


def test_on_a_full_disk_the_job_sees_what_it_would_see_without_us(tmp_path):
    (tmp_path / "small").mkdir()
    job = "echo first; head -c 200000 /dev/zero; echo status $? >&2; head -c 9 /dev/zero; echo status $? >&2"
    script = 'mount -t tmpfs -o size=64k none small && exec "$@" > small/out'
    bare, ours = (
        subprocess.run(in_namespaces(script, *words), cwd=tmp_path, capture_output=True, text=True)
        for words in (["sh", "-c", job], run_words(tmp_path, 9, job))
    )
    assert (bare.returncode, bare.stderr.count("No space left")) == (0, 2)
    assert (ours.returncode, ours.stderr[: len(bare.stderr)]) == (0, bare.stderr)


def test_a_device_that_refuses_the_output_does_not_end_the_job(tmp_path):
    with open("/dev/full", "w") as full:
        assert subprocess.run(run_words(tmp_path, 1, "exec seq 500000"), stdout=full).returncode == 0
    assert kept(tmp_path) == ["500000"]


def test_the_job_and_its_output_outlive_our_tee(tmp_path):
    words = run_words(tmp_path, 1, "echo ready; read go; exec seq 100000")
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "ready\n"
        (tee,) = [p for p in psutil.process_iter(["name", "cmdline"]) if is_tee_of(p.info, tmp_path)]
        tee.kill()
        assert run.communicate("\n", 60)[0].split() == [str(n) for n in range(1, 100001)]
    assert run.returncode == 0


def is_tee_of(process, tmp_path):
    return process["name"] == "nvtop-tee" and str(tmp_path / "r") in (process["cmdline"] or ())


def test_a_secret_that_a_script_echoes_is_not_kept(tmp_path):
    subprocess.run(run_words(tmp_path, 1, "set -x; true --token abc"), check=True)
    assert kept(tmp_path) == ["+ true --token ***"]


def test_what_a_file_held_before_the_job_is_not_kept(tmp_path):
    (tmp_path / "out").write_text("yesterday\n")
    with open(tmp_path / "out", "a") as out:
        subprocess.run(run_words(tmp_path, 5, "echo today"), stdout=out, check=True)
    assert kept(tmp_path) == ["today"]


def test_a_job_whose_reader_has_gone_gets_its_sigpipe(tmp_path):
    with subprocess.Popen(run_words(tmp_path, 1, "exec yes"), stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"y\n"
        run.stdout.close()
        assert run.wait(60) == 141


def test_what_the_job_leaves_in_the_background_does_not_hold_up_run_and_can_still_print(tmp_path):
    script = "(until [ -e go ]; do sleep 0.1; done; echo late) & echo early"
    with open(tmp_path / "out", "w") as out:
        subprocess.run(run_words(tmp_path, 5, script), stdout=out, cwd=tmp_path, check=True, timeout=60)
    (tmp_path / "go").touch()
    eventually(lambda: (tmp_path / "out").read_text() == "early\nlate\n")
    assert kept(tmp_path) == ["early"]


@pytest.mark.parametrize("flags", [[], ["--no-ui"]], ids=["screen", "no screen"])
def test_on_a_terminal_the_job_still_has_one(tmp_path, flags):
    with Terminal(run_words(tmp_path, 2, "seq 5000; test -t 1 && stty size <&2", *flags)) as terminal:
        terminal._stream.feed = lambda data: None  # pyte is slow
        assert (terminal.wait_exit(), terminal.restored) == (0, True)
    assert b"\r\n4999\r\n5000\r\n40 120\r\n" in terminal.output
    assert kept(tmp_path) == ["5000\n40 120"]


@pytest.mark.parametrize(
    ("count", "cause"), [("5", "add --record"), ("1001", "from 0 to 1000"), ("x", "from 0")]
)
def test_a_count_that_cannot_be_kept_is_refused(count, cause):
    assert cause in nvtop_py("run", "--keep-output", count, "true", status=2).stderr
