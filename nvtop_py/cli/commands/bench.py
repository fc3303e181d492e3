"""`nvtop-py bench mpi|gpu`: control experiments."""

import argparse
import os
import re
import sys
from contextlib import closing
from functools import partial
from typing import Any

from msgspec import structs

from nvtop_py.cli.options import gpu_choice, seconds
from nvtop_py.cli.unattended import say
from nvtop_py.collectors.options import Options
from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import plural
from nvtop_py.reports.plain_text import finding_lines, paragraphs, print_json, print_sections
from nvtop_py.triage.bench.mpi_results import BENCHMARKS, mpi_lines, mpi_remarks
from nvtop_py.triage.explain.sweep import all_clear, sweep_findings

MAX_BYTES = 2**30  # counts are C ints
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="mpi|gpu")
    about = "time PingPong and collectives; start it with your launcher: mpiexec -n 4 nvtop-py bench mpi"
    mpi = kinds.add_parser("mpi", help=about, description=about)
    mpi.add_argument(
        "benchmarks",
        nargs="*",
        type=_benchmark,
        metavar="NAME",
        help=f"of {', '.join(BENCHMARKS)} (default: all)",
    )
    mpi.add_argument("--max-size", type=_size, default="4M", metavar="BYTES", help="(default: 4M)")
    about = "copy between host and GPUs, and see whether the link counters count it"
    gpu = kinds.add_parser("gpu", help=about, description=about)
    gpu.add_argument("--gpus", type=gpu_choice, metavar="LIST", help="only these GPUs, as 0,2-3 or UUIDs")
    gpu.add_argument(
        "--size",
        type=partial(_size, least="1M"),
        default="256M",
        metavar="BYTES",
        help="of one copy (default: 256M)",
    )
    gpu.add_argument("--force", action="store_true", help="also use GPUs that others are using")
    for kind, default_s, case in ((mpi, 0.1, "size"), (gpu, 0.2, "direction")):
        kind.add_argument(
            "--time",
            type=partial(seconds, least=0.001, most=60),
            default=default_s,
            metavar="SECONDS",
            help=f"about how long to measure each {case} (default: {default_s})",
        )
        kind.add_argument("--json", action="store_true", help="print JSON")


def _benchmark(text: str) -> str:
    for name in BENCHMARKS:
        if text.lower().replace("-", "_") == name.lower():
            return name
    raise argparse.ArgumentTypeError(f"no benchmark '{text}'; choose from {', '.join(BENCHMARKS)}")


def _bytes(text: str) -> int:
    parts = re.fullmatch(r"(\d{1,12}) ?([kmg]?)(?:i?b)?", text.strip().lower())
    return int(parts[1]) * _UNITS[parts[2]] if parts else 0


def _size(text: str, least: str = "4") -> int:
    if not _bytes(least) <= _bytes(text) <= MAX_BYTES:
        raise argparse.ArgumentTypeError(f"'{text}' is no number of bytes from {least} to 1G; try 4M")
    return _bytes(text)


def run(args: argparse.Namespace) -> int:
    return _mpi(args) if args.kind == "mpi" else _gpu(args)


def _gpu(args: argparse.Namespace) -> int:
    from nvtop_py.triage.bench.gpu_bench import bench_gpus
    from nvtop_py.triage.bench.gpu_results import conclusions, gpu_sections
    from nvtop_py.triage.doctor.gpu_watch import GpuWatch

    with closing(GpuWatch(Options(gpus=args.gpus))) as watch:
        results = bench_gpus(watch, args.size, args.time, args.force, _show_progress)
    if args.json:
        copies = [{**structs.asdict(copy), "verdict": copy.verdict} for copy in results.copies]
        print_json({**structs.asdict(results), "copies": copies, "conclusions": conclusions(results)})
    else:
        print_sections(gpu_sections(results))
    return int(results.failed)


def _world() -> Any:
    try:
        import mpi4py

        mpi4py.rc.threads = False  # its default, MPI_THREAD_MULTIPLE, makes libraries lock in every call
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if getattr(error, "name", None) == "mpi4py":
            raise UserError("bench mpi needs mpi4py; install it with: pip install mpi4py") from None
        raise UserError(
            f"mpi4py found no MPI library ({str(error).splitlines()[0]}); "
            "load your site's MPI module, or: pip install mpich"
        ) from None
    if MPI.COMM_WORLD.size > 1:
        return MPI.COMM_WORLD
    launched = [
        os.environ.get(name, "1") for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    ]
    if any(size != "1" for size in launched):
        raise UserError(
            f"several ranks were started, but each is alone in its job: mpi4py uses {MPI.get_vendor()[0]}, "
            "so start it with that MPI's launcher, or give srun the right --mpi"
        )
    raise UserError("bench mpi needs two ranks or more; start it as: mpiexec -n 4 nvtop-py bench mpi")


def _show_progress(benchmark: str, done: int, steps: int) -> None:
    # Dots, since a launcher's pipe is no terminal and a batch job's log should stay readable.
    start = "" if done else f"{benchmark}, {plural(steps, 'step')} "
    print(start, end=". done\n" if done == steps else "." if done else "", file=sys.stderr, flush=True)


def _mpi(args: argparse.Namespace) -> int:
    world = _world()
    from nvtop_py.triage.bench.mpi_bench import MpiBench

    try:
        results = MpiBench(args.max_size, args.time, _show_progress).run(args.benchmarks or BENCHMARKS)
    except (RuntimeError, MemoryError) as error:
        # The other ranks would wait for this one for ever.
        say(f"rank {world.rank} failed: {error!r}; try a smaller --max-size")
        world.Abort(1)
    if world.rank:
        return 0
    findings = sweep_findings(results.sweeps)
    if args.json:
        print_json({**structs.asdict(results), "findings": findings})
    else:
        verdict = finding_lines(findings) or all_clear(results.sweeps)
        print_sections([mpi_lines(results), verdict, paragraphs(mpi_remarks(results))])
    if results.wrong:
        name, size_bytes = results.wrong[0]
        raise UserError(
            f"wrong data arrived in {name} at {size_bytes} bytes ({len(results.wrong)} in all); "
            "do not trust this MPI library or network until you know why"
        )
    return 0
