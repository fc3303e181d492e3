"""Makes the pictures in this folder from the running app: `python -m screenshots`."""

import argparse
import sys
from pathlib import Path

from screenshots.picture import picture, save
from screenshots.shoot import shoot
from tests.support.commands import NVTOP_PY
from tests.support.gpu_jobs import kernels_program
from tests.support.mpi_installs import MPICH_4
from tests.support.terminal import Terminal

PROGRAMS = "tests/support/gpu_programs"
RESNET = "tests/unit/pace/recordings/gpu-resnet-loader.jsonl.zst"


def demos(folder):
    tour = {"demo": [], "demo_gpus": ["2"]}
    shoot(["demo"], (120, 40), 45, {folder / f"{name}.png": keys for name, keys in tour.items()})
    shoot(["demo", "hpl"], (80, 24), 14, {folder / "demo_hpl_why.png": ["f"]})
    shoot(["demo", "nccl"], (120, 44), 14, {folder / "demo_nccl.png": ["4"]})
    shoot(["demo", "h100"], (120, 36), 27, {folder / "demo_h100.png": []})
    light = ["demo", "failed-link", "--theme", "light"]
    shoot(light, (120, 36), 45, {folder / "demo_failed_link.png": ["1", "down", "right", "right"]})
    real_model(folder)


def real_model(folder):
    """Replays a ResNet on an H100, which waits for its DataLoader."""
    with Terminal([*NVTOP_PY, "replay", RESNET], (120, 26)) as terminal:
        terminal.wait_for("watched 00:00:16", timeout_s=60)
        terminal.press("space")
        for name, keys in (("h100_resnet", []), ("h100_resnet_job", ["J"])):
            terminal.press(*keys)
            terminal.pump(0.6)
            save(picture(terminal.screen), folder / f"{name}.png")


def real_cause(folder):
    """Rank 1 of 2 has more work. It needs two idle cores, or queueing for them is the larger cause."""
    program = MPICH_4.compile("planted_causes.c", "-g", "-O2")
    job = MPICH_4.command(2, program, "more-work")
    shoot(["run", "--", *map(str, job)], (120, 24), 28, {folder / "real_cause.png": ["4"]})


def on_gpu(folder):
    shoot(["run", "--", kernels_program(), "spin", "8"], (120, 30), 16, {folder / "h100_spin.png": []})
    shoot(
        ["run", "--", sys.executable, f"{PROGRAMS}/dgemm.py"],
        (120, 24),
        12,
        {folder / "h100_dgemm.png": ["3"]},
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="real jobs; needs nvcc and CuPy")
parser.add_argument("--mpi", action="store_true", help="a real MPI job with a late rank; needs MPICH")
parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
args = parser.parse_args()
if args.gpu:
    on_gpu(args.folder)
elif args.mpi:
    real_cause(args.folder)
else:
    demos(args.folder)
