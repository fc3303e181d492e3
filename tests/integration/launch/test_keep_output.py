"""`run --keep-output`: the recording gets the job's last lines, and the output itself is unchanged."""

import subprocess

import pytest

from nvtop_py.model.messages import Event
from nvtop_py.recording.recording import Recording
from tests.support.commands import NVTOP_PY, nvtop_py, report
from tests.support.processes import eventually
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
