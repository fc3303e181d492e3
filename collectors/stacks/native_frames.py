"""Turns the addresses of a native stack into frames, and tells from them what the thread is doing."""

import ctypes
import functools
import os
import re
from bisect import bisect
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.ranks.code_map import MPI_LIBRARY
from nvtop_py.collectors.ranks.perf_events import MACHINE
from nvtop_py.collectors.stacks import libdw
from nvtop_py.collectors.stacks.sleeping_frames import Read, find_frame_pointer, unwind_by_records
from nvtop_py.model.stacks import Activity, Frame

MAX_NAME_CHARACTERS = 120
UNNAMED = "?"
NEIGHBOUR_BYTES = 1024
FUNCTION_ALIGNMENT = 16
_RBP = 6  # as DWARF numbers it

Owner = Literal["system", "communication", "gpu", "threads", "python", "torch", "library", "program"]
# By the binary's file name; the first match counts.
_OWNERS: tuple[tuple[Owner, re.Pattern[bytes]], ...] = (
    (
        "system",
        re.compile(
            rb"lib(c|m|pthread|rt|dl|atomic|gcc_s|stdc\+\+|gfortran|mvec|quadmath|svml|imf)[.-]|ld-|\[vdso|libnvtop_py"
        ),
    ),
    ("communication", re.compile(MPI_LIBRARY.pattern + rb"|libnccl|libgloo")),
    ("gpu", re.compile(rb"libcuda(rt)?[.-]")),
    ("threads", re.compile(rb"lib[gi]?omp")),
    ("python", re.compile(rb"(lib)?python\d")),
    ("torch", re.compile(rb"libtorch|libc10")),
    ("library", re.compile(rb"lib(\w*blas|lapack|mkl|fftw|hdf5|netcdf|cu[a-z]+[._])")),
)
_COLLECTS_GARBAGE = re.compile(r"gc_collect|_PyGC_Collect|collect_with_callback")
_COPIES = re.compile(r"mem(cpy|move)|process_vm|writev|send")
_START_UP = ("_start", "__libc_start_main", "__libc_start_call_main")
_DECORATION = re.compile(
    r"^__\w+_MOD_|^(__GI_+|__libc_|__)|@.*|\.(cold|part|isra|constprop|_omp_fn)\b.*|\(.*"
)


class Binary(NamedTuple):
    path: bytes
    inode: int
    start: int
    end: int
    owner: Owner


def _binaries(pid: int) -> list[Binary]:
    """Returns those with code in them, by address."""
    found: list[Binary] = []
    with_code = set()
    for mapping in proc_files.read_mappings(pid):
        if not (path := os.fsencode(mapping.path)).startswith((b"/", b"[vdso]")):
            continue
        if found and found[-1].path == path:
            found[-1] = found[-1]._replace(end=mapping.end)
        else:
            found.append(Binary(path, mapping.inode, mapping.start, mapping.end, owner_of(path)))
        if mapping.executable:
            with_code.add(found[-1].start)
    return [binary for binary in found if binary.start in with_code]


def _runs_python(binaries: Sequence[Binary]) -> bool:
    """LAMMPS and NWChem link libpython and never start it. py-spy would search them at length, on a core."""
    names = [os.path.basename(binary.path) for binary in binaries]
    in_use = any(name.startswith(b"python") or b".cpython-" in name for name in names)
    return in_use and any(binary.owner == "python" for binary in binaries)


def owner_of(path: bytes) -> Owner:
    name = os.path.basename(path)
    return next((owner for owner, pattern in _OWNERS if pattern.match(name)), "program")


@functools.cache
def _vdso_file() -> bytes:
    """Our copy of the code for `clock_gettime` that the kernel maps into every process, from no file."""
    copy = os.memfd_create("vdso")
    for binary in _binaries(os.getpid()):
        if binary.path == b"[vdso]":
            os.write(copy, ctypes.string_at(binary.start, binary.end - binary.start))
    return b"/proc/self/fd/%d" % copy


@functools.cache
def _demangler() -> "ctypes._NamedFuncPointer | None":
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    demangle.restype = ctypes.c_char_p
    return demangle


def plain_name(symbol: bytes | None) -> str:
    """As the source has it: without C++'s mangling and arguments, or what compilers and linkers add."""
    if symbol and symbol.startswith(b"_Z") and (demangle := _demangler()):
        symbol = demangle(symbol.partition(b"@")[0], None, None, None) or symbol
    name = _DECORATION.sub("", proc_files.text_of(symbol or b"").replace("(anonymous namespace)::", ""))
    # Fortran's bindings are called pmpi_allreduce_ and the like.
    if call := re.fullmatch(r"p?o?mpi_(\w+?)(_f08|_f|_c)?_*", name, re.IGNORECASE):
        return f"MPI_{call[1].capitalize()}"
    return name[:MAX_NAME_CHARACTERS] or UNNAMED


class NativeCode:
    """The code of one process. Without libdw a stack is one frame deep, and names only its binary."""

    def __init__(self, pid: int, readers: dict[tuple[bytes, int], tuple[libdw.AddressSpace, int]]) -> None:
        """`readers` is shared among processes, so that each binary's debug information is read once."""
        self._binaries = _binaries(pid)
        self._starts = [binary.start for binary in self._binaries]
        self.is_python = _runs_python(self._binaries)
        self._has_gpu = any(binary.owner == "gpu" for binary in self._binaries)
        self._readers = readers
        self._frame_pointers: dict[object, int | None] = {}
        self._interpreter_names: list[str] = []
        self._space = None
        if library := libdw.load():
            root = b"/proc/%d/root" % pid
            paths = (_vdso_file() if b.path == b"[vdso]" else root + b.path for b in self._binaries)
            self._space = libdw.AddressSpace(
                library, [(path, b.start, b.end) for path, b in zip(paths, self._binaries, strict=True)]
            )

    @property
    def hides_garbage_collection(self) -> bool:
        """Its interpreter is stripped, judging by the stacks described so far."""
        return 5 * self._interpreter_names.count(UNNAMED) > len(self._interpreter_names)

    def unwind(self, state: libdw.ThreadState) -> tuple[int, ...]:
        # Under an interpreter, the frames further out are all the interpreter's.
        return self._space.unwind(state, 20 if self.is_python else 64) if self._space else (state.address,)

    def unwind_sleeping(self, state: libdw.ThreadState, read: Read) -> tuple[int, ...]:
        """`state` has no register but the stack pointer."""
        addresses = self.unwind(state)
        if MACHINE == "aarch64" and len(addresses) < 3:
            return max(addresses, unwind_by_records(state, self.is_code), key=len)
        if MACHINE != "x86_64" or self._space is None:
            return addresses
        key = state.stack_pointer, addresses
        if key not in self._frame_pointers:
            its_own = functools.partial(self._same_function, addresses[-1])
            self._frame_pointers[key] = find_frame_pointer(state, read, self.is_code, its_own)
        if (frame_pointer := self._frame_pointers[key]) is None:
            return addresses
        completed = state._replace(registers={**state.registers, _RBP: frame_pointer})
        return max(addresses, self.unwind(completed), key=len)

    def _same_function(self, address: int, start: int) -> bool:
        binary = self._binary(address)
        if binary is None or binary is not self._binary(start):
            return False
        name, other = (self._frames_at(where, binary)[0].function for where in (address, start))
        # The C library is stripped, and its functions often jump to a neighbour instead of calling it.
        may_be_near = name == UNNAMED or binary.owner == "system"
        return name == other != UNNAMED or (may_be_near and abs(address - start) < NEIGHBOUR_BYTES)

    def is_code(self, address: int) -> bool:
        return self._binary(address) is not None

    def _binary(self, address: int) -> Binary | None:
        index = bisect(self._starts, address) - 1
        return self._binaries[index] if index >= 0 and address < self._binaries[index].end else None

    def _frames_at(self, address: int, binary: Binary, with_lines: bool = False) -> tuple[Frame, ...]:
        if self._space is None:
            return (Frame(UNNAMED, proc_files.text_of(binary.path), None, binary.owner != "program"),)
        space, start = self._readers.setdefault((binary.path, binary.inode), (self._space, binary.start))
        return _frames(space, address - binary.start + start, binary.path, binary.owner, with_lines)

    def describe(self, addresses: Sequence[int], asleep: bool) -> tuple[tuple[Frame, ...], Activity | None]:
        """Returns the frames worth showing, and the activity if the code gives it away."""
        placed = [(address, binary) for address in addresses if (binary := self._binary(address))]
        if placed and not asleep and placed[0][1].owner == "program" and self._is_unnamed(*placed[0]):
            # Each instruction of a stripped loop would be a place of its own. Functions begin at such a step.
            placed[0] = placed[0][0] & -FUNCTION_ALIGNMENT, placed[0][1]
        frames: list[Frame] = []
        # Of a library, the function by which it was entered says enough.
        for (address, binary), (_, caller) in zip(placed, [*placed[1:], (0, None)], strict=False):
            if self.is_python and binary.owner not in ("system", "communication"):
                break
            if binary.owner == "program":
                frames += self._frames_at(address, binary, with_lines=True)
            elif caller is None or caller.owner != binary.owner:
                if binary.owner == "communication":
                    frames = [frame for frame in frames if not frame.library]
                elif frames and frames[-1].function.startswith("MPI_") and binary.owner == "system":
                    continue  # our own probe
                frames += self._frames_at(address, binary)
        return without_start_up(frames), self._activity(placed, asleep)

    def _is_unnamed(self, address: int, binary: Binary) -> bool:
        return self._frames_at(address, binary)[0].function == UNNAMED

    def _activity(self, placed: list[tuple[int, Binary]], asleep: bool) -> Activity | None:
        owners = [binary.owner for _, binary in placed]

        def names(owner: Owner, most: int) -> str:
            found = [(address, binary) for address, binary in placed if binary.owner == owner]
            return " ".join(self._frames_at(*where)[0].function for where in found[:most])

        if "communication" in owners:
            # The C library's variants of memcpy have no names unless its debug information is installed.
            leaf = names("system", 1) if owners[0] == "system" and placed[0][1].path != b"[vdso]" else ""
            copies = leaf == UNNAMED or _COPIES.search(leaf)
            return "transfer" if copies and self._space and not asleep else "communication"
        if "gpu" in owners:
            return "gpu"
        if not asleep:
            interpreter = names("python", 6)
            self._interpreter_names += interpreter.split()
            return "garbage-collection" if _COLLECTS_GARBAGE.search(interpreter) else None
        torch = names("torch", 4)
        if re.search(r"c10d::|gloo::", torch):
            return "communication"
        if "autograd::" in torch:  # another thread runs the backward pass
            return "gpu" if self._has_gpu else "work"
        return "work" if "threads" in owners else None


@functools.cache
def _frames(
    space: libdw.AddressSpace, address: int, path: bytes, owner: Owner, with_lines: bool
) -> tuple[Frame, ...]:
    lines = space.source_lines(address) if with_lines else []
    frames = []
    for function, file, line in lines or [libdw.SourceLine(None, None, None)]:
        source = proc_files.text_of(file or path)
        library = owner != "program" or "/include/c++/" in source
        name = plain_name(function or space.symbol(address))
        offset = space.address_in_file(address) if name == UNNAMED and with_lines else None
        frames.append(Frame(name, source, line, library, offset))
    return tuple(frames)


def without_start_up(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Down to `main`: below it is only the code that every program starts with."""
    names = [frame.function for frame in frames]
    frames = list(frames[: names.index("main") + 1] if names.count("main") == 1 else frames)
    while len(frames) > 1 and (frames[-1].function in _START_UP or frames[-1].library):
        if not any(not frame.library for frame in frames[:-1]):
            break
        frames.pop()
    return tuple(frames)
