"""Host names from ranges, host files and launchers' command lines."""

import functools
import ipaddress
import os
import re
import shutil
import socket
from collections.abc import Iterable, Mapping, Sequence

from nvtop_py.collectors.host_name import this_host
from nvtop_py.core.errors import UserError
from nvtop_py.core.files import decoded

MAX_HOSTS = 8192
MAX_FILE_BYTES = 2**24

_NAME = re.compile(r"(\w[\w.-]*@)?(\w[\w./-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*(%\w+)?)", re.ASCII)
# Outside brackets, commas and blanks separate the hosts.
_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_ADAPTER = r"(?:mlx|mthca|qib|hfi)\w+"
_SLOTS = re.compile(
    rf"""(?<=[^:])(?:
        :(?:\d+|\*|[\w-]+=[^:]*)(?::[\w-]+=.*)?:? | :  # Hydra's n1:4 and n1:4:ifhn=ib0, Open MPI's n1:*
        | (?::\d+)?:{_ADAPTER}(?::\d+)?                 # MVAPICH's n1:2:mlx5_0:1
        | \*\d+                                         # Slurm's n1*4
    )$""",
    re.VERBOSE,
)
_PBS_SLOTS = re.compile(r"([A-Za-z][\w.-]*)/\d+(?:-\d+)?(?:\*\d+)?")  # n1/0, n1/0-3, n1/0*4
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_SETTING = re.compile(r"[\w-]+=[^,]*(?:,\d[^,]*)*,?")
# Words that head a column of sinfo, kubectl or a spreadsheet. "node" and "host" could be hosts.
_HEADING = re.compile(r"(?i:nodelist|nodes|hosts|(?:host|node)_?names?|slots)|N(?i:ame)|Host|HOST|Node|NODE")
# A spreadsheet ends with such a row.
_TOTAL = re.compile(r"(?:grand |sub-?)?totals?|sum|average|mean", re.IGNORECASE)
_NO_VALUE = re.compile(r"nan|inf|n/a|null|none", re.IGNORECASE)
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun", "oshrun", "horovodrun", "deepspeed")
_LIST_FLAGS = ("H", "host", "hosts", "hostlist")
_FILE_FLAGS = ("hostfile", "machinefile", "machine", "default-hostfile", "f")
_TWO_VALUE_FLAGS = ("mca", "gmca", "omca", "pmixmca", "prtemca", "env", "genv")
# Flags whose value may be, or be named like, a program: `--map-by node`, `-launcher-exec /usr/bin/ssh`.
_NAMES_A_PROGRAM = re.compile(
    "|".join([r".*-(exec|agent|by|to)|launcher|bootstrap|x", *_LIST_FLAGS, *_FILE_FLAGS, *_TWO_VALUE_FLAGS])
)


def is_this_host(name: str) -> bool:
    return name in (this_host(), socket.gethostname())


def chosen_hosts(lists: Iterable[str], files: Iterable[str]) -> list[str]:
    """Returns the hosts of -H and --hostfile, each once, in the order given. -H takes a file too."""
    hosts: list[str] = []
    for text in lists:
        is_file = text.startswith(("/", "./", "../", "~/")) or os.path.isfile(text)
        hosts += read_host_file(text) if is_file else expand(text)
        if not text.strip(", "):
            raise UserError("-H names no host; try -H 'node[01-08]'", 2)
    for path in files:
        hosts += read_host_file(path)
    return _distinct(hosts)


def expand(text: str) -> list[str]:
    """'a[1-2],b:4' becomes a1, a2, b."""
    hosts: dict[str, None] = {}
    for word in _WORD.findall(text):
        word = word if "::" in word or re.fullmatch(r"(\w{1,4}:){7}\w{1,4}", word) else _SLOTS.sub("", word)
        for host in _range(word) if "[" in word else [word]:
            if (len(host) > 255 or not _NAME.fullmatch(host)) and not is_this_host(host):
                raise UserError(f"'{host[:60]}' is no host name; write hosts as node1,node[02-08]", 2)
            hosts[host] = None
        _check_count(len(hosts))
    return list(hosts)


def expand_ranges(text: str) -> list[str]:
    """Only the commas and the ranges: 'a[1-2]:80' becomes a1:80, a2:80."""
    words: list[str] = []
    for word in _WORD.findall(text):
        host, colon, port = word.partition(":")
        words += [name + colon + port for name in _range(host)] if "]" in host else [word]
        _check_count(len(words))
    return words


def _range(word: str) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    # ClusterShell writes a range out in memory, so a slip of the finger must be caught before it does.
    spans = re.findall(r"(\d{1,18})-(\d{1,18})", "".join(re.findall(r"\[[^\]]*\]", word)))
    _check_count(sum(max(int(last) - int(first), 0) for first, last in spans) // 2)
    try:
        nodes = NodeSet(word, resolver=RESOLVER_NOGROUP)
    except (NodeSetException, ValueError):
        raise UserError(f"'{word[:60]}' is no host range; write it as node[01-08,12]", 2) from None
    _check_count(len(nodes))
    return list(nodes)


def _check_count(hosts: int) -> None:
    if hosts > MAX_HOSTS:
        raise UserError(f"that is more than the limit of {MAX_HOSTS:,} hosts; watch them in parts", 2)


def _distinct(hosts: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(hosts))
    _check_count(len(distinct))
    return distinct


def _with_this_host_by_name(hosts: Iterable[str]) -> list[str]:
    """A launcher starts ranks on 'localhost' or on this machine's own addresses without ssh."""
    return _distinct(this_host() if _is_local(host) else host for host in hosts)


def _is_local(host: str) -> bool:
    if host in ("localhost", "localhost.localdomain") or is_this_host(host):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.startswith(f"{this_host()}.") and host == socket.getfqdn()
    return address.is_loopback or str(address) in _own_addresses()


@functools.cache
def _own_addresses() -> set[str]:
    import psutil

    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}


def read_host_file(path: str) -> list[str]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the host file {path}: {error.strerror}", 2) from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB that a host file may be", 2)
    hosts: dict[str, None] = {}
    lines = decoded(data).splitlines()
    for line in dict.fromkeys(lines):  # PBS and LSF repeat a host for each of its cores
        try:
            hosts |= dict.fromkeys(_hosts_of_line(line))
            _check_count(len(hosts))
        except UserError as error:
            raise UserError(f"{path}, line {lines.index(line) + 1}: {error}", 2) from None
    if not hosts:
        raise UserError(f"{path} names no host; write one to a line", 2)
    return _with_this_host_by_name(hosts)


def _hosts_of_line(line: str) -> list[str]:
    """Without comments, settings such as 'slots = 4', and counts. A line that could be misread is refused."""
    line = re.split(r"#|(?:^|\s)//", line.replace("\ufeff", "").replace("\x1a", ""), maxsplit=1)[0]
    line = re.sub(r" ?= ?", "=", re.sub(r" ?: ?(?=\d)", ":", " ".join(line.split())))
    if rank := re.match(r"rank \d+=(\S+)", line):  # Open MPI's rank file
        return expand(rank[1])
    if queue := re.fullmatch(r"([\w-]+)(\S*) \d+ \S+@\1\b\S*( \S+)?", line):  # Grid Engine's PE_HOSTFILE
        return expand(queue[1] + queue[2])
    fields = line.split()
    while len(fields) > 1 and _SETTING.fullmatch(fields[-1]):
        fields.pop()
    words = _WORD.findall(" ".join(fields))
    if any(map(_HEADING.fullmatch, words)):
        raise UserError(f"'{line[:60]}' is a table's heading; list only hosts, as `sinfo -Nho %N` does")
    if _TOTAL.fullmatch(" ".join(word.partition(":")[0] for word in words if not _NUMBER.fullmatch(word))):
        raise UserError(f"'{line[:60]}' sums up a table and names no host; remove that line")
    names = [
        pbs[1] if (pbs := _PBS_SLOTS.fullmatch(word)) else word
        for word in words
        if not _NUMBER.fullmatch(word)
    ]
    hosts = expand(",".join(names))
    if not _are_all_hosts(words, hosts, by_commas=all(field.endswith(",") for field in fields[:-1])):
        raise UserError(f"cannot tell which words of '{line[:60]}' are hosts; write one host to a line")
    return hosts


def _are_all_hosts(words: Sequence[str], hosts: Sequence[str], by_commas: bool) -> bool:
    """A word after a host could also be its alias, partition or feature, as in 'n1 ib bigmem'."""
    if any(re.fullmatch(r"[\d.]+/\d+", word) for word in words):  # a network, such as 10.0.0.0/24
        return False
    if any(map(_NO_VALUE.fullmatch, words[1:])):  # a table's empty cell
        return False
    numbers = [bool(_NUMBER.fullmatch(word)) for word in words]
    if any(numbers):  # LSF's 'n1 4 n2 4', or '4 n1' from `uniq -c`
        return numbers in ([False, True] * (len(words) // 2), [True, False])
    return by_commas or len({re.sub(r"\d+", "0", host) for host in hosts}) <= 1


def launcher_hosts(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Returns the hosts that an mpirun or mpiexec in this command is told to use, if any."""
    starts = [index for index, word in enumerate(command) if os.path.basename(word).startswith(_LAUNCHERS)]
    if not starts:
        return []
    hosts: list[str] = []
    for flag, value in _launcher_flags(command[starts[0] + 1 :]):
        if flag in _LIST_FLAGS or flag in _FILE_FLAGS:
            # Reading a pipe, as in --hostfile <(...), would take the list from the launcher.
            hosts += read_host_file(value) if os.path.isfile(value) else []
            hosts += expand(value) if flag in _LIST_FLAGS and not os.path.isfile(value) else []
    for variable in ("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "PBS_NODEFILE", "LSB_DJOB_HOSTFILE"):
        if not hosts and os.path.isfile(environment.get(variable, "")):
            hosts = read_host_file(environment[variable])
    return _with_this_host_by_name(hosts)


def _launcher_flags(words: Sequence[str]) -> list[tuple[str, str]]:
    """Gives the flags before the program, or before each colon-separated program, each with its next word."""
    flags: list[tuple[str, str]] = []
    values_left = 0
    in_program = False
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == ":":
            in_program = False
        elif in_program:
            continue
        elif word.startswith("-"):
            flag, equals, value = word.lstrip("-").partition("=")
            flags.append((flag, value if equals else following))
            values_left = 0 if equals else 2 if flag in _TWO_VALUE_FLAGS else 1
        else:
            # A flag may take no value, and then the word after it is the program.
            is_value = values_left and (_NAMES_A_PROGRAM.fullmatch(flags[-1][0]) or not shutil.which(word))
            in_program, values_left = not is_value, max(values_left - 1, 0)
    return flags
