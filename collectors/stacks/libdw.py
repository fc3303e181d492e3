"""Unwinding and source lines by elfutils' libdw, the library behind `eu-stack`.

It is handed registers and a copy of the stack, so it never attaches to the process.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Iterable, Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

MISSING = "native functions need the libdw that comes with pystack: pip install pystack"

_Die = c_void_p * 4  # Dwarf_Die
_Attribute = c_void_p * 4  # Dwarf_Attribute
_TAG_INLINED, _TAG_FUNCTION = 0x1D, 0x2E
_CALL_FILE, _CALL_LINE = 0x58, 0x59
_WORD = struct.Struct("Q")
# On aarch64 a return address is signed in the bits that no address uses. libdw takes them as a register.
SIGNATURE_BITS = 0xFFFF << 48
_SIGNATURE_REGISTER = -2

_NextThread = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_GetThread = CFUNCTYPE(c_bool, c_void_p, c_int, c_void_p, c_void_p)
_ReadMemory = CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)
_SetRegisters = CFUNCTYPE(c_bool, c_void_p, c_void_p)
_VisitFrame = CFUNCTYPE(c_int, c_void_p, c_void_p)

# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dwfl_version": (c_char_p, c_void_p),
    "dwfl_begin": (c_void_p, c_void_p),
    "dwfl_report_module": (c_void_p, c_void_p, c_char_p, c_uint64, c_uint64),
    "dwfl_report_end": (c_int, c_void_p, c_void_p, c_void_p),
    "dwfl_attach_state": (c_bool, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "dwfl_getthread_frames": (c_int, c_void_p, c_int, _VisitFrame, c_void_p),
    "dwfl_thread_state_registers": (c_bool, c_void_p, c_int, c_int, c_void_p),
    "dwfl_thread_state_register_pc": (None, c_void_p, c_uint64),
    "dwfl_frame_pc": (c_bool, c_void_p, c_void_p, c_void_p),
    "dwfl_addrmodule": (c_void_p, c_void_p, c_uint64),
    "dwfl_module_getelf": (c_void_p, c_void_p, c_void_p),
    "dwfl_module_addrname": (c_char_p, c_void_p, c_uint64),
    "dwfl_module_addrdie": (c_void_p, c_void_p, c_uint64, c_void_p),
    "dwfl_module_getsrc": (c_void_p, c_void_p, c_uint64),
    "dwfl_lineinfo": (c_char_p, *[c_void_p] * 6),
    "dwarf_getscopes": (c_int, c_void_p, c_uint64, c_void_p),
    "dwarf_getscopes_die": (c_int, c_void_p, c_void_p),
    "dwarf_tag": (c_int, c_void_p),
    "dwarf_diename": (c_char_p, c_void_p),
    "dwarf_attr": (c_void_p, c_void_p, c_int, c_void_p),
    "dwarf_formudata": (c_int, c_void_p, c_void_p),
    "dwarf_getsrcfiles": (c_int, c_void_p, c_void_p, c_void_p),
    "dwarf_filesrc": (c_char_p, c_void_p, c_size_t, c_void_p, c_void_p),
}


@functools.cache
def load() -> ctypes.CDLL | None:
    """Through pystack, which is linked to it and whose wheel brings it along: many machines have none."""
    try:
        from pystack import _pystack
    except ImportError:
        return None
    library = ctypes.CDLL(_pystack.__file__)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class ThreadState(NamedTuple):
    address: int
    registers: Mapping[int, int]  # by DWARF's numbers
    stack_pointer: int
    stack: bytes  # from the stack pointer upwards


class SourceLine(NamedTuple):
    function: bytes | None
    file: bytes | None
    line: int | None


class AddressSpace:
    """The binaries of one process. libdw opens each only when it needs it, and nothing is ever freed."""

    def __init__(self, library: ctypes.CDLL, binaries: Iterable[tuple[bytes, int, int]]) -> None:
        """`binaries` are paths, with the addresses at which they start and end."""
        self._dw = library
        # An older libdw aborts on that register.
        signs = os.uname().machine == "aarch64" and library.dwfl_version(None) >= b"0.192"
        self._fixed_registers = {_SIGNATURE_REGISTER: SIGNATURE_BITS} if signs else {}
        self._state = ThreadState(0, {}, 0, b"")
        # libdw keeps pointers to all of these.
        self._functions = (
            _NextThread(lambda *_: 0),
            _GetThread(lambda *_: True),
            _ReadMemory(self._read_word),
            _SetRegisters(self._set_registers),
        )
        self._finders = _table(4, library.dwfl_linux_proc_find_elf, library.dwfl_standard_find_debuginfo)
        self._callbacks = _table(6, *self._functions)
        self._dwfl = library.dwfl_begin(self._finders)
        for path, start, end in binaries:
            library.dwfl_report_module(self._dwfl, path, start, end)
        library.dwfl_report_end(self._dwfl, None, None)
        library.dwfl_attach_state(self._dwfl, None, 1, self._callbacks, None)

    def _read_word(self, _dwfl: int, address: int, result: Any, _argument: int) -> bool:
        offset = address - self._state.stack_pointer
        if not 0 <= offset <= len(self._state.stack) - _WORD.size:
            return False
        (result[0],) = _WORD.unpack_from(self._state.stack, offset)
        return True

    def _set_registers(self, thread: int, _argument: int) -> bool:
        for number, value in {**self._state.registers, **self._fixed_registers}.items():
            self._dw.dwfl_thread_state_registers(thread, number, 1, byref(c_uint64(value)))
        self._dw.dwfl_thread_state_register_pc(thread, self._state.address)
        return True

    def unwind(self, state: ThreadState, max_depth: int) -> tuple[int, ...]:
        """The thread's address, then one inside each call that led there, as far as the copy reaches."""
        self._state = state
        found: list[int] = []
        address = c_uint64()

        def visit(frame: int, _argument: int) -> bool:
            self._dw.dwfl_frame_pc(frame, byref(address), None)
            found.append(address.value)
            return len(found) >= max_depth

        self._dw.dwfl_getthread_frames(self._dwfl, 1, _VisitFrame(visit), None)
        return (state.address, *(returns_to - 1 for returns_to in found[1:]))

    def symbol(self, address: int) -> bytes | None:
        name: bytes | None = self._dw.dwfl_module_addrname(
            self._dw.dwfl_addrmodule(self._dwfl, address), address
        )
        return name

    def address_in_file(self, address: int) -> int | None:
        """Gives the address as the binary's own tables have it, wherever it was loaded."""
        bias = c_uint64()
        found = self._dw.dwfl_module_getelf(self._dw.dwfl_addrmodule(self._dwfl, address), byref(bias))
        return address - bias.value if found else None

    def source_lines(self, address: int) -> list[SourceLine]:
        """Gives the function at an address, after those inlined into it. Empty without debug information."""
        dw, line, bias = self._dw, c_int(), c_uint64()
        module = dw.dwfl_addrmodule(self._dwfl, address)
        file = dw.dwfl_lineinfo(dw.dwfl_module_getsrc(module, address), None, byref(line), None, None, None)
        if not file:
            return []
        unit = dw.dwfl_module_addrdie(module, address, byref(bias))
        innermost, scopes, files = POINTER(_Die)(), POINTER(_Die)(), c_void_p()
        if dw.dwarf_getscopes(unit, address - bias.value, byref(innermost)) <= 0:
            return [SourceLine(None, file, line.value)]
        dw.dwarf_getsrcfiles(unit, byref(files), None)
        lines, number = [], line.value
        for depth in range(dw.dwarf_getscopes_die(innermost, byref(scopes))):
            scope = scopes[depth]
            if (tag := dw.dwarf_tag(scope)) in (_TAG_INLINED, _TAG_FUNCTION):
                lines.append(SourceLine(dw.dwarf_diename(scope), file, number or None))
                if tag == _TAG_FUNCTION:
                    break
                file = dw.dwarf_filesrc(files, self._number(scope, _CALL_FILE), None, None)
                number = self._number(scope, _CALL_LINE)
        return lines

    def _number(self, scope: Any, attribute: int) -> int:
        value, found = c_uint64(), _Attribute()
        self._dw.dwarf_formudata(self._dw.dwarf_attr(scope, attribute, found), byref(value))
        return value.value


def _table(length: int, *functions: Any) -> Any:
    """A struct of function pointers, of which the rest are null."""
    return (c_void_p * length)(*(ctypes.cast(function, c_void_p) for function in functions))
