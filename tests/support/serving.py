"""A real `nvtop-py serve` of a simulated node, the secrets that guard one, and its metrics."""

import contextlib
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from nvtop_py.reports.prometheus import exposition
from tests.support.commands import NVTOP_PY
from tests.support.requirements import program

TOKEN = "a-token-made-for-this-test"


@contextlib.contextmanager
def serving(*flags, scenario="healthy", inside=()):
    """The server's process, then the addresses that it says it listens on."""
    simulate = [f"--simulate={scenario}"] if scenario else []
    command = [*inside, *NVTOP_PY, "serve", "--interval=0.2", *simulate, *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = [server.stderr.readline() for _ in range(2 if "--prometheus" in flags else 1)]
            assert all("listening for" in line for line in lines), lines
            yield server, *(line.split()[-1] for line in lines)
        finally:
            server.terminate()


def make_secrets(folder, subject="IP:127.0.0.1"):
    """Writes `token`, `cert` and `key`, and returns the server's flags."""
    (folder / "token").write_text(TOKEN + "\n")
    (folder / "token").chmod(0o600)
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=nvtop-py"
    files = ["-keyout", folder / "key", "-out", folder / "cert", "-addext", f"subjectAltName={subject}"]
    subprocess.run([program("openssl"), *request.split(), *files], check=True, capture_output=True)
    return ["--token-file", folder / "token", "--tls-cert", folder / "cert", "--tls-key", folder / "key"]


def scraped(session):
    return exposition(session.snapshot, session.findings)


def series(text, name):
    families = text_string_to_metric_families(text.decode())
    return [sample for family in families for sample in family.samples if sample.name == f"nvtop_py_{name}"]
