"""No secret reaches any output, and nobody learns of another user's settings or output through us."""

import os
import socket
import stat
import subprocess
import urllib.request

import pytest
import zstandard

from nvtop_py.model.encoding import encode
from nvtop_py.model.messages import FORMAT, Event, Hello, Layout, Sample
from tests.support.commands import NVTOP_PY, nvtop_py, report
from tests.support.mpi_installs import MPICH_5
from tests.support.processes import eventually
from tests.support.serving import TOKEN, serving

CANARY = "Canary7Qx9Zr2Lm4"
SECRET_WORDS = ["--token", CANARY, f"--wandb-key={CANARY}", f"curl -H 'Authorization: Bearer {CANARY}'"]
# Rank 1 never comes to the barrier, so there is a finding and an alert to look through.
HANGS = """
import os, time
from mpi4py import MPI
while MPI.COMM_WORLD.rank and not os.path.exists("alert"):
    time.sleep(0.1)
MPI.COMM_WORLD.Barrier()
"""


def hanging_job(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    launcher, *rest = map(str, MPICH_5.command(2, MPICH_5.python, "hangs.py", *SECRET_WORDS))
    return [launcher, "-genv", "HF_TOKEN", CANARY, *rest]


def stream_until(address, wanted, greeting=""):
    """The raw lines from a `serve`, up to the first that holds `wanted`."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, int(port)), 60) as connection, connection.makefile() as stream:
        connection.sendall(greeting.encode())
        lines = []
        eventually(lambda: lines.append(stream.readline()) or wanted in lines[-1], pause_s=0)
        return "".join(lines)


def test_no_output_of_a_run_holds_a_secret_and_its_files_are_private(tmp_path):
    hook = "(env; cat) > heard; mv heard alert"
    flags = ["--record", "r", "--stall", "2", "--on-finding", hook]
    done = nvtop_py("run", *flags, "--", *hanging_job(tmp_path), cwd=tmp_path, umask=0)
    nvtop_py("report", "r", "--html", "page", cwd=tmp_path, umask=0)
    with zstandard.open(tmp_path / "r", "rt") as recording:
        outputs = {"recording": recording.read(), "summary": done.stderr}
    outputs |= {name: (tmp_path / name).read_text() for name in ("page", "alert")}
    outputs |= {form: nvtop_py("report", tmp_path / "r", form).stdout for form in ("--json", "--full")}
    assert [name for name, text in outputs.items() if CANARY in text or "hangs.py" not in text] == []
    assert "-genv HF_TOKEN '***'" in report(tmp_path / "r")["command"]
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("r", "page")] == [0o600, 0o600]


def test_a_file_that_is_overwritten_becomes_private(tmp_path):
    (tmp_path / "r").write_text("old")
    (tmp_path / "r").chmod(0o644)
    nvtop_py("run", "--record", tmp_path / "r", "--overwrite", "--", "true")
    assert stat.S_IMODE((tmp_path / "r").stat().st_mode) == 0o600


def test_a_secret_that_an_older_recorder_kept_stays_out_of_the_report(tmp_path):
    start = Event("start", 1e9, f"app --token {CANARY} --lr 3", run="r")
    messages = [Hello(FORMAT, "0", "n", "boot"), Layout(), Sample(1, 1e9), start, Sample(2, 1e9 + 1)]
    (tmp_path / "r").write_bytes(b"".join(map(encode, messages)))
    assert report(tmp_path / "r")["command"] == "app --token *** --lr 3"


@pytest.mark.parametrize("with_token", [False, True])
def test_serve_gives_settings_and_libraries_only_with_a_token_and_secrets_never(
    tmp_path, monkeypatch, with_token
):
    if with_token:
        monkeypatch.setenv("NVTOP_PY_TOKEN", TOKEN)
    words = [*NVTOP_PY, "wrap", "--", *hanging_job(tmp_path)]
    with (
        subprocess.Popen(words, cwd=tmp_path, env=os.environ | {"NCCL_SOCKET_IFNAME": "lab7"}),
        serving("--listen=0", "--prometheus", "0", "--stall=2", scenario=None) as (_, viewers, scrapes),
    ):
        try:
            stream = stream_until(viewers, "rank-stalled", f"nvtop-py {TOKEN}\n")
            scrape = urllib.request.Request(
                f"http://{scrapes}/metrics", None, {"Authorization": f"Bearer {TOKEN}"}
            )
            metrics = (
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(scrape).read().decode()
            )
        finally:
            (tmp_path / "alert").touch()
    assert ('"--token","***"' in stream, "rank-stalled" in metrics) == (True, True)
    assert CANARY not in stream + metrics
    assert ("lab7" in stream, '"libraries"' in stream) == (with_token, with_token)


def test_another_users_report_of_a_run_has_neither_its_command_nor_its_output(tmp_path):
    nvtop_py("run", "--record", tmp_path / "r", "--keep-output", 5, "--", "echo", "private-words")
    own = report(tmp_path / "r", "--mine")
    assert (own["command"], own["output"]) == ("echo private-words", ["private-words"])
    assert "private-words" not in nvtop_py("report", tmp_path / "r", "--json", "--user", "nobody").stdout


def test_ones_own_report_has_every_short_job(tmp_path):
    job = MPICH_5.command(1, MPICH_5.python, "-c", "from mpi4py import MPI")
    script = 'for n in $(seq 20); do "$@"; done'
    nvtop_py("run", "--interval=3", "--record", tmp_path / "r", "--", "sh", "-c", script, "sh", *job)
    assert len(report(tmp_path / "r", "--mine")["jobs"]) == 20
    assert report(tmp_path / "r", "--user", "nobody")["jobs"] == []
