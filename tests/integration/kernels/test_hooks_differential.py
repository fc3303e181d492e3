"""Whatever runs bare runs the same under the CUDA probe's hooks, and each launch counts once."""

import functools
import os
import subprocess
from typing import NamedTuple

import pytest

from nvtop_py.kernels.rows import kernel_rows
from nvtop_py.launch.environment import probe_environment
from tests.support.cuda_jobs import SOURCES

SHARED = "-shared -fPIC"
LINKED = "-DLINKED -l:libcuda.so.1"
BUILDS = {
    "plain": "",
    "asan": f"-fsanitize=address,undefined {LINKED}",
    "tsan": f"-fsanitize=thread {LINKED}",
    "lazy": f"{LINKED} -Wl,-z,lazy",
    "hardened": f"{LINKED} -DTAKES_ADDRESS -fno-plt -Wl,-z,now,-z,relro",
    "fixed": f"{LINKED} -fno-pie -no-pie",
    "fixed_address": f"{LINKED} -DTAKES_ADDRESS -fno-pie -no-pie",
    "gprof": "-pg",
    "plugin": f"{SHARED} -DPLUGIN -l:libcuda.so.1 -Wl,-z,lazy",
    "interposer": f"{SHARED} -DINTERPOSER",
    "dlsym_interposer": f"{SHARED} -DINTERPOSER -DOWN_DLSYM",
}
LAUNCHED = "launched: 0\n"
INTERPOSED = f"interposed\n{LAUNCHED}"
NOT_FOUND = "found 0, errno 77, undefined symbol: cuLaunchKernel\nweak 0, next 0\nlibc 1, error 0\n"
ASKED = f"asked for cuInit\n{LAUNCHED}"
FROM_PLUGIN = f"default 1, next 1\ndefault 1\n{LAUNCHED}"


class Case(NamedTuple):
    words: str  # a command, in which {name} stands for one of BUILDS
    prints: str
    launches: int  # that the probe sees
    before: str = ""  # preloaded before the probe
    after: str = ""
    variable: str = "UNUSED"


CASES = {
    "no CUDA": Case("{plain} absent", NOT_FOUND, 0),
    "dlsym": Case("{plain} handle handle", 2 * LAUNCHED, 2),
    "the runtime": Case("{plain} runtime per-thread later-runtime", 3 * LAUNCHED, 3),
    "RTLD_DEFAULT": Case("{lazy} default", LAUNCHED, 1),
    "RTLD_DEFAULT without the driver": Case("{plain} handle default", f"{LAUNCHED}launched: -1\n", 1),
    "linked lazily": Case("{lazy} linked linked", 2 * LAUNCHED, 2),
    "a read-only table": Case("{hardened} linked", 2 * LAUNCHED, 2),
    "a fixed address": Case("{fixed} linked", LAUNCHED, 1),
    "a fixed address that is taken, unseen": Case("{fixed_address} linked", 2 * LAUNCHED, 0),
    "plugins": Case("{plain} lazy {plugin} now {plugin}", 2 * FROM_PLUGIN, 2),
    "AddressSanitizer": Case("{asan} linked runtime now {plugin}", 2 * LAUNCHED + FROM_PLUGIN, 3),
    "ThreadSanitizer": Case("{tsan} linked runtime", 2 * LAUNCHED, 2),
    "gprof": Case("{gprof} runtime", LAUNCHED, 1),
    "a fork before CUDA": Case("{plain} fork runtime", LAUNCHED, 1),
    "a fork after CUDA": Case("{plain} runtime fork runtime", 2 * LAUNCHED, 1),
    "an interposer before us": Case("{lazy} linked", INTERPOSED, 1, before="{interposer}"),
    "an interposer after us": Case("{lazy} linked", INTERPOSED, 1, after="{interposer}"),
    "an interposer with a handle": Case("{lazy} linked", INTERPOSED, 1, "{interposer}", variable="BY_HANDLE"),
    "another dlsym after us": Case("{plain} handle", ASKED, 1, after="{dlsym_interposer}"),
    "another dlsym that skips ours": Case("{plain} handle", ASKED, 0, "{dlsym_interposer}"),
}  # fmt: skip


@functools.cache
def built(libraries, name):
    command = ["cc", "-O1", SOURCES / "callers.c", f"-L{libraries}", *BUILDS[name].split(), "-ldl"]
    subprocess.run([*command, "-o", libraries / name], check=True)
    return libraries / name


@pytest.mark.parametrize("mpi", [False, True], ids=["alone", "beside the MPI probe"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_program_does_the_same_bare_and_probed(case, mpi, libraries, watcher, tmp_path):
    files = {name: built(libraries, name) for name in BUILDS if f"{{{name}}}" in repr(case)}
    words, before, after = (text.format_map(files) for text in (case.words, case.before, case.after))
    bare = os.environ | {"LD_LIBRARY_PATH": str(libraries), "LD_PRELOAD": before, case.variable: "1"}
    bare |= {"ASAN_OPTIONS": "detect_leaks=0"}  # the stand-in driver frees nothing
    for environment in (bare, probe_environment(bare, mpi=mpi)):
        preloads = {"LD_PRELOAD": f"{environment['LD_PRELOAD']}:{after}"}
        done = subprocess.run(
            words.split(),
            env=environment | preloads,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, done.stdout, done.stderr) == (0, case.prints, "")
    watcher.tick()
    rows = kernel_rows(watcher.history, seconds=None)
    assert sum(row.calls for row in rows) == case.launches
    assert {(row.name, row.grid, row.block, row.dynamic_shared_bytes) for row in rows} <= {
        ("kernel", (1, 2, 3), (4, 5, 6), 7)
    }
