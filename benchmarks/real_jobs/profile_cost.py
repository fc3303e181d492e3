"""What one routine profile costs a healthy job that fills the node, and in CPU time. Needs two idle cores.

Stretches with a profile and without one alternate, and the job's own output tells how far it got in each.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.real_jobs.cases import BY_NAME
from benchmarks.real_jobs.record import SETTINGS
from nvtop_py.collectors.processes import proc_files
from nvtop_py.model.requests import TakeStacks
from nvtop_py.pace.profiles import MAX_GAP_S
from nvtop_py.session.stack_requester import SAMPLING_S

STRETCH_S, START_UP_S = SAMPLING_S + 1.5, 6.0


def measure(name, pairs):
    with tempfile.TemporaryDirectory() as folder:
        program = BY_NAME[name].program(Path(folder), 2 * (START_UP_S + pairs * STRETCH_S))
        env, steps = os.environ | SETTINGS | dict(program.settings), []
        with subprocess.Popen(program.command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as job:
            lines = (line for line in job.stdout if re.search(program.step_line, line))
            threading.Thread(target=lambda: [steps.append(time.monotonic()) for _ in lines]).start()
            time.sleep(START_UP_S)
            ranks = tuple(pid for pid, task in proc_files.read_all_stats().items() if task.parent == job.pid)
            request = msgspec.json.encode(TakeStacks(0, ranks, SAMPLING_S))
            began_s, before_s = time.monotonic(), sum(os.times()[2:4])
            for pair in range(pairs):
                helper = (sys.executable, "-m", "nvtop_py.collectors.stacks.helper", request)
                subprocess.run(helper, stdout=subprocess.DEVNULL, check=True)
                time.sleep(began_s + 2 * (pair + 1) * STRETCH_S - time.monotonic())
            cpu_s = (sum(os.times()[2:4]) - before_s) / pairs
            job.wait()
    done = np.diff(np.interp(began_s + STRETCH_S * np.arange(2 * pairs + 1), steps, range(len(steps))))
    lost_s = STRETCH_S * (1 - done[::2] / done[1::2])
    error_s = lost_s.std(ddof=1) / pairs**0.5
    print(
        f"{name}: a profile of {len(ranks)} ranks costs the job {lost_s.mean():.2f} ± {error_s:.2f} s:"
        f" {lost_s.mean() / MAX_GAP_S:.3%} of its time. Target: under 0.1 %.\n"
        f"  It takes {cpu_s:.2f} s of CPU: {cpu_s / MAX_GAP_S:.3%} of a core. Target: under 0.3 %."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", default=["lammps", "meep"])
    parser.add_argument("--pairs", type=int, default=8)
    args = parser.parse_args()
    for name in args.names:
        measure(name, args.pairs)


if __name__ == "__main__":
    main()
