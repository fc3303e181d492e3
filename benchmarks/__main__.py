"""Runs every benchmark, or those that are named. Each measures its peer in the same run."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME")
parser.add_argument("--nvtop", help="its command; `monitor` then watches this machine's real GPUs")
parser.add_argument("--nvitop", default="nvitop", help="its command")
parser.add_argument("--mpip", help="libmpiP.so, built against the system's Open MPI")
parser.add_argument("--against", help="a checkout of the last release")
args = parser.parse_args()

AGAINST = ["--against", args.against] if args.against else []
NEED_A_GPU = ("cuda_probe", "nccl_probe")
BENCHMARKS = {
    "monitor": [
        "--nvitop",
        args.nvitop,
        *AGAINST,
        *(["--real", "--nvtop", args.nvtop] if args.nvtop else []),
    ],
    "cuda_probe": [],
    "nccl_probe": [],
    "mpi_probe": ["--mpip", args.mpip] if args.mpip else [],
    "mpi_tables": [],
    "mpi_waiting": [],
    "sampling": [],
    "stacks": [],
    "causes": [],
    "wrap_start": [],
    "ping_pong": [".mpi/impi-rt"],
    "collector": [],
    "cluster": [],
    "scaling": AGAINST,
    "recording": [],
    "report": AGAINST,
    "day": [],
}
if unknown := [name for name in args.names if name not in BENCHMARKS]:
    parser.error(f"no benchmark '{unknown[0]}'; choose from {', '.join(BENCHMARKS)}")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program has its bytecode
failed = []
for name in args.names or BENCHMARKS:
    print(f"\n== {name}", flush=True)
    if name in NEED_A_GPU and not os.path.exists("/dev/nvidiactl"):
        print("skipped: needs an NVIDIA GPU")
    elif subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *BENCHMARKS[name]]):
        failed.append(name)
sys.exit(f"failed, or missed a target: {', '.join(failed)}" if failed else 0)
