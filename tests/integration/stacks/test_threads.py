"""Which threads and workers of real processes the stacks show."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from nvtop_py.collectors.stacks import native_sampler, other_ends
from nvtop_py.collectors.stacks.helper import take_stacks
from nvtop_py.model.requests import TakeStacks
from nvtop_py.stacks.causes import why_gpu_idles
from nvtop_py.stacks.rows import ProcessRef, group_state, merge
from nvtop_py.stacks.stalls import state_of
from tests.support.commands import nvtop_py
from tests.support.processes import terminate_tree
from tests.support.requirements import program, require_torch

POOLS = """
import concurrent.futures, os, queue, threading, time
def prefetch(): os.read(os.pipe()[0], 1)
def keep_alive(): time.sleep(600)
def next_batch(): queue.Queue().get()
pool, together = concurrent.futures.ThreadPoolExecutor(500), threading.Barrier(500)
list(pool.map(threading.Barrier.wait, [together] * 500))
for target in [prefetch, *[keep_alive] * 499]: threading.Thread(target=target).start()
print(flush=True)
next_batch()
"""
OPENMP = """
#include <omp.h>
#include <unistd.h>
volatile long sink;
void chemistry(void) { for (;;) sink++; }
int main(void) {
    write(1, "\\n", 1);
#pragma omp parallel num_threads(3)
    if (omp_get_thread_num()) chemistry();
}
"""
LOADER = """
import torch
class Images(torch.utils.data.Dataset):
    def __len__(self): return 10**6
    def __getitem__(self, index): return sum(range(10**7))
if __name__ == "__main__":
    for batch in torch.utils.data.DataLoader(Images(), num_workers=1, multiprocessing_context="forkserver"):
        print(flush=True)
"""


@contextmanager
def running(*command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    try:
        process.stdout.readline()
        yield process.pid
    finally:
        terminate_tree(process)


def compiled(source, folder, *flags):
    (folder / "app.c").write_text(source)
    subprocess.run(["cc", "-g", "-fopenmp", *flags, "app.c", "-o", "app"], cwd=folder, check=True)
    return folder / "app"


def test_of_a_thousand_threads_equal_ones_are_merged_and_the_idle_pool_is_folded_away(tmp_path):
    (tmp_path / "pools.py").write_text(POOLS)
    with running(sys.executable, tmp_path / "pools.py") as pid:
        (group,) = json.loads(nvtop_py("stacks", "--json", "--window=2", pid).stdout)["groups"]
    assert "next_batch" in [frame["function"] for frame in group["frames"]]
    shown = [(thread["frames"][0]["function"], thread["count"]) for thread in group["threads"]]
    assert (shown, group["idle_threads"]) == ([("prefetch", 1), ("keep_alive", 499)], 500)


def test_a_comprehension_is_named_as_the_function_that_holds_it(tmp_path):
    source = "def tally(): print(flush=True); [sum(n for n in range(10**12)) for _ in 'a']\ntally()"
    (tmp_path / "tally.py").write_text(source)
    with running(sys.executable, tmp_path / "tally.py") as pid:
        (process,) = take_stacks(TakeStacks(1, (pid,), 1))
    assert {frame.function for stack in process.python for frame in stack.frames} == {"tally", "<module>"}


def test_openmps_workers_are_shown_and_their_process_is_not_stuck(tmp_path):
    with running(compiled(OPENMP, tmp_path)) as pid:
        (process,) = take_stacks(TakeStacks(1, (pid,), 2))
    assert [(t.stacks[0].frames[0].function, t.count) for t in process.threads] == [("chemistry", 2)]
    assert state_of(process) == "moving"


@pytest.mark.parametrize("flag", ["-pie", "-no-pie"])
def test_a_stripped_program_gives_offsets_that_addr2line_takes(flag, tmp_path):
    source = '#include <unistd.h>\nvoid nap(void) { pause(); }\nint main(void) { write(1, "\\n", 1); nap(); }'
    app = compiled(source, tmp_path, flag, "-fomit-frame-pointer")
    subprocess.run(["strip", app, "-o", tmp_path / "bare"], check=True)
    with running(tmp_path / "bare") as pid:
        offsets = re.findall(r"bare\+(0x\w+)", nvtop_py("stacks", "--window=0.3", pid).stdout)
    names = subprocess.check_output([program("addr2line"), "-fe", app, *offsets], text=True).split()[::2]
    assert names[:2] == ["nap", "main"]


def test_the_worker_of_a_fork_server_is_followed(tmp_path):
    require_torch()
    (tmp_path / "loader.py").write_text(LOADER)
    with running(sys.executable, tmp_path / "loader.py") as pid:
        (process,) = take_stacks(TakeStacks(1, (pid,), 1))
    assert (process.workers, why_gpu_idles(process).where.function) == (1, "Images.__getitem__")


def test_where_we_may_not_debug_a_process_its_wait_on_a_pipe_is_still_told(monkeypatch):
    def refuse(tid):
        raise PermissionError

    monkeypatch.setattr(native_sampler, "sleeping_call", refuse)
    monkeypatch.setattr(other_ends, "sleeping_call", refuse)
    with running("sh", "-c", "echo; x=$(exec sleep 600)") as pid:
        (process,) = take_stacks(TakeStacks(1, (pid,), 0.5))
    (group,) = merge({ProcessRef("node", pid): process})
    assert re.fullmatch(r"blocked on a pipe; sleep \(pid \d+\) has the other end", group_state(group))
