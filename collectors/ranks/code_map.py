"""Maps an address in a process to the owner of its code: MPI, the C library, or the program."""

import os
import re
from array import array
from bisect import bisect
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

from nvtop_py.collectors.processes.proc_files import Mapping
from nvtop_py.collectors.ranks.perf_events import ADDRESS_WORD, MACHINE, RETURN_WORD, SAMPLE_WORDS, STACK_WORD

_NO_CODE, _PROGRAM, _MPI, _SYSTEM = range(4)
_X86 = MACHINE == "x86_64"
_WRAPPER_BYTES = 32  # how far the C library's code runs on after a system call

# MPI itself and the transports under it. Not libmpir, which is arithmetic.
MPI_LIBRARY = re.compile(
    rb"libmpi([._-]|ch|cxx|fort)|libopen-(pal|rte)|(lib)?mca_|libpmix?[.2]|libu(cp|ct|cs|cm|cc)[._-]|libfabric"
    rb"|lib\w+-fi\.so|libpsm|libhcoll|libibverbs|libmlx5|libefa|libcxi|libxpmem|libevent"
)
# These work for whoever calls them: memcpy, sched_yield, locks.
_SYSTEM_LIBRARY = re.compile(rb"lib(c|pthread|rt|atomic)[.-]")


class SampleCounts(NamedTuple):
    samples: int
    in_mpi: int
    returning: int  # just back from a system call
    returning_to_mpi: int
    unmapped: int  # in code that was loaded after the map was read


class CodeMap:
    def __init__(self, mappings: Iterable[Mapping]) -> None:
        self._bounds: list[int] = []
        self._owners = [_NO_CODE]  # of the addresses below each bound, and of those above the last
        for mapping in (mapping for mapping in mappings if mapping.executable):
            name = os.fsencode(os.path.basename(mapping.path))
            owner = _MPI if MPI_LIBRARY.match(name) else _SYSTEM if _SYSTEM_LIBRARY.match(name) else _PROGRAM
            self._bounds += (mapping.start, mapping.end)
            self._owners += (owner, _NO_CODE)

    def classify(self, samples: "array[int]") -> SampleCounts:
        addresses = samples[ADDRESS_WORD::SAMPLE_WORDS]
        owners = [self._owners[index] for index in map(bisect, repeat(self._bounds), addresses)]
        in_mpi, returning, returning_to_mpi, found = owners.count(_MPI), 0, 0, -1
        for _ in range(owners.count(_SYSTEM)):
            found = owners.index(_SYSTEM, found + 1)
            first = found * SAMPLE_WORDS
            register = samples[first + RETURN_WORD]
            # Arm leaves no trace of a system call, so there any sample in the C library stands for one.
            returns = not _X86 or 0 <= addresses[found] - register < _WRAPPER_BYTES
            stack = samples[first + STACK_WORD : first + SAMPLE_WORDS - 1]
            for_mpi = self._called_by_mpi(
                [register, *stack[:2]] if not _X86 else stack if returns else stack[:2]
            )
            in_mpi += for_mpi
            returning += returns
            returning_to_mpi += returns and for_mpi
        return SampleCounts(len(owners), in_mpi, returning, returning_to_mpi, owners.count(_NO_CODE))

    def _called_by_mpi(self, stack: Iterable[int]) -> bool:
        """Libraries keep no frame pointers, so the first word that points into code counts as the caller.

        This works only for small stack frames: a large one still holds addresses from earlier calls.
        """
        for word in stack:
            owner = self._owners[bisect(self._bounds, word)]
            if owner in (_MPI, _PROGRAM):
                return owner == _MPI
        return False
