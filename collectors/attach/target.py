"""What /proc shows of the process to attach to: its threads, its mappings, and the code of its C library."""

import os
import re
from typing import BinaryIO

from nvtop_py.collectors.attach import RESTART, Refusal
from nvtop_py.collectors.processes.proc_files import Mapping, read

# `mov $15, %rax; syscall`, with which the C library ends every signal handler.
_SIGRETURN_CODE = bytes.fromhex("48c7c00f000000 0f05")
_C_LIBRARY = re.compile(r"/(libc|libdl)[.-][^/]*so[^/]*$")  # dlopen moved into libc with glibc 2.34


def read_threads(pid: int) -> dict[int, dict[str, str]]:
    """Returns the fields of each thread's status file, by thread id."""
    threads = {}
    for tid in os.listdir(f"/proc/{pid}/task"):
        if status := read(pid, f"task/{tid}/status"):
            fields = (line.partition(":") for line in status.decode(errors="replace").splitlines())
            threads[int(tid)] = {name: value.strip() for name, _, value in fields}
    return threads


def find_sigreturn(memory: BinaryIO, mappings: list[Mapping]) -> int:
    for mapping in _library_code(mappings):
        code = os.pread(memory.fileno(), mapping.end - mapping.start, mapping.start)
        if _SIGRETURN_CODE in code:
            return mapping.start + code.index(_SIGRETURN_CODE)
    raise Refusal(f"does not use glibc, which attach needs; {RESTART}")


def find_dlopen(pid: int, mappings: list[Mapping]) -> int:
    from elftools.elf.elffile import ELFFile
    from elftools.elf.hash import GNUHashSection

    for mapping in _library_code(mappings):
        if mapping.path.endswith(" (deleted)"):
            raise Refusal(f"runs on a C library that has since been replaced; {RESTART}")
        with open(f"/proc/{pid}/root{mapping.path}", "rb") as file:
            library = ELFFile(file)
            table = library.get_section_by_name(".gnu.hash")
            symbol = table.get_symbol("dlopen") if isinstance(table, GNUHashSection) else None
            for offset in library.address_offsets(symbol["st_value"]) if symbol else ():
                if 0 <= offset - mapping.offset < mapping.end - mapping.start:
                    return int(mapping.start + offset - mapping.offset)
    raise Refusal(f"has no dlopen, which attach needs; {RESTART}")


def _library_code(mappings: list[Mapping]) -> list[Mapping]:
    """Highest first: a second copy, such as dlmopen makes, was mapped later and so lies lower."""
    return [it for it in reversed(mappings) if it.executable and _C_LIBRARY.search(it.path)]
