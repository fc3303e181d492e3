"""Runs GROMACS under `nvtop-py run`, and keeps its report: `python -m screenshots.gromacs_report`.

Needs Debian's gromacs, openmpi-bin and chromium.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.mpi_installs import OPEN_MPI_4

NVTOP_PY = [sys.executable, "-m", "nvtop_py"]
TOPOLOGY = """#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
Water
[ molecules ]
"""
SETTINGS = """integrator = md
dt = 0.002
nsteps = {steps}
coulombtype = PME
tcoupl = v-rescale
tc-grps = System
tau-t = 0.1
ref-t = 300
gen-vel = yes
gen-seed = 1
ld-seed = 1
nstxout-compressed = 100
"""


def record_gromacs(folder, steps):
    """A box of 1,728 water molecules on two ranks."""

    def call(*command):
        done = subprocess.run(
            command, cwd=folder, env=OPEN_MPI_4.environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    (folder / "topol.top").write_text(TOPOLOGY)
    (folder / "grompp.mdp").write_text(SETTINGS.format(steps=steps))
    call(
        "gmx",
        "solvate",
        "-cs",
        "spc216.gro",
        "-box",
        "3.73",
        "3.73",
        "3.73",
        "-o",
        "conf.gro",
        "-p",
        "topol.top",
    )
    call("gmx", "grompp")
    job = OPEN_MPI_4.command(2, "gmx_mpi", "mdrun", "-ntomp", "1")
    call(*NVTOP_PY, "run", "--record", "gromacs.jsonl.zst", "--", *job)
    return folder / "gromacs.jsonl.zst"


def main():
    from playwright.sync_api import sync_playwright

    page_path = Path(__file__).with_suffix(".html")
    with tempfile.TemporaryDirectory() as folder:
        recording = record_gromacs(Path(folder), steps=5000)
        subprocess.run([*NVTOP_PY, "report", recording], check=True)
        subprocess.run([*NVTOP_PY, "report", recording, "--html", page_path, "--overwrite"], check=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)
        page.goto(page_path.as_uri())
        page.screenshot(path=page_path.with_suffix(".png"), full_page=True)


if __name__ == "__main__":
    main()
