"""Kernel names cut down to what tells them apart."""

import re
from functools import lru_cache

_LONGEST_ARGUMENTS = 24
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\[abi:\w+\]")
_SCOPE = re.compile(r"\w+::")
_WORD = re.compile(r"[A-Za-z_]\w*(?![\w:])")
_MANGLED_PART = re.compile(r"[NLK]*(\d{1,4})")
# Template arguments that say nothing about what a generic kernel computes.
_GENERIC = re.compile(
    r"(bool|char|short|int|long|unsigned|signed|float|double|half|__half|Half|BFloat16|void|const|true|false"
    r"|lambda|operator|array|Array|tuple|\w*(Iterator|OffsetCalculator|WithoutCast|WithCast)\w*|func_wrapper_t"
    r"|gpu_kernel_impl\w*|ReduceOp|[AB]?(Unary|Binary)Functor|\w*ListMetadata|policy_hub)"
)


def is_nccl(name: str) -> bool:
    """NCCL's kernels spin while they wait, on few blocks by design."""
    return "ncclDevKernel" in name or "ncclKernel" in name or "ncclSym" in name


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """`reduce_rows<float>` stays; `void ns::each<4, ns::Add<float>, …>(int)` becomes `each<Add>`."""
    base, arguments = _parts(name)
    if not arguments:
        return base
    plain = _SCOPE.sub("", arguments)
    if len(plain) <= _LONGEST_ARGUMENTS:
        return f"{base}<{plain}>"
    telling = (
        word for word in _WORD.findall(re.sub(r"\b\d\w*", "", arguments)) if not _GENERIC.fullmatch(word)
    )
    return f"{base}<{next(telling, '…')}>"


def function_name(name: str) -> str:
    """Strips the scope, template arguments and parameters, as Nsight Compute does before it matches."""
    return _parts(name)[0]


def _parts(name: str) -> tuple[str, str]:
    if name.startswith("_Z"):
        return _mangled_function(name) or name, ""
    name = _NOISE.sub("", name)
    base, arguments, depth = "", "", 0
    for character in name:
        if character == "(" and not depth:
            break
        depth -= character == ">" and depth > 0
        if depth:
            arguments += character
        elif character == "<":
            arguments = ""
        elif character != ">":
            base += character
        depth += character == "<"
    return base.rpartition("::")[2].strip() or name, arguments.strip()


def _mangled_function(name: str) -> str:
    """Returns the last part of the leading name. GCC's demangler refuses names past 1,024 characters."""
    last, position = "", 2
    while found := _MANGLED_PART.match(name, position):
        position = found.end() + int(found[1])
        last = name[found.end() : position]
        if not name.startswith("_ZN"):
            break
    return last
