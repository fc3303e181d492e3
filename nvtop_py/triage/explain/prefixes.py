"""Takes off what launchers, logs and mail put before each line, and tells the lines' sources apart by it."""

import posixpath
import re
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from nvtop_py.triage.explain.pasted import Paste

_HOST = r"[A-Za-z][\w.-]{0,80}|\d{1,3}(?:\.\d{1,3}){3}"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]|(?:[A-Z][a-z]{2} ){1,2} ?\d\d? "
_PREFIXES = (
    r"[\s>]+",  # indentation and quoting
    rf"\[?(?:{_DATE})?{_CLOCK}(?:Z|[+-]\d\d:?\d\d| \d{{4}}(?=\]))?\]?",
    r"\[\d+,(?P<tagged>\d+)\](?:\[[^\]]*\])?<std(?:out|err)>:",  # mpirun --tag-output
    r"\[(?P<bracketed>\d{1,9})\](?: |$)",  # mpiexec -prepend-rank
    r"(?P<numbered>\d{1,9}):(?: |$)",  # srun --label
    r"\d{1,9}:",  # grep -n
    r"\[rank(?P<rank>\d{1,9})\]:",  # PyTorch
    r"\[[a-z_]{1,30}(?P<local>\d{1,9})\]:",  # torchrun --tee
    r"\[pod/(?P<pod>[\w.-]+)/[\w.-]+\]",  # kubectl logs --prefix
    # The look-aheads from here on only save time, on the many lines that start with a word.
    # Docker Compose. A service with no number must not be the first cell of a Markdown table.
    r"(?=\S+ +\|)(?P<service>[A-Za-z][\w.-]{0,80}?(?:[-_]\d+|(?= +\|[^|]*$))) +\|(?= |\t|$)",
    rf"(?=\S+ kernel: )(?P<syslog>{_HOST}) (?=kernel: )",
    # grep with several files. A name needs a folder or a known ending, unless the kernel's time follows it.
    r"(?=[\w+@-]*(?:[./]|:\[))"
    r"(?P<file>[\w.+@-]{0,200}(?:(?:/[\w.+@-]{1,200}){1,20}|\.(?:txt|log|out|err)|\w(?=:\[ *\d+\.\d+\]))):",
)
_PREFIX = re.compile(f"(?:{'|'.join(_PREFIXES)}){{0,20}}")
# pdsh and clush put the host before each line. The driver's own labels look the same.
_HOST_LABEL = re.compile(rf"(?!NVML:|NVRM:|kernel:|nvidia-nvswitch|Device:)({_HOST}):(?:\s|$)")
# 'dshbak -c' and 'clush -b' put the hosts above their output, between two such rules.
_HOST_RULES = ("-" * 15, "-" * 16)
_HOST_HEADING = re.compile(r"([\w.,\[\]-]+)(?: \(\d+\))?")


class _Source(NamedTuple):
    """What a line's prefixes say of where it comes from."""

    host: str | None = None
    container: str | None = None
    file: str | None = None
    task: str | None = None  # a launcher's number for a process
    rank: str | None = None


def split_by_source(paste: Paste) -> list[Paste]:
    """Returns one paste for each source that the prefixes name, and one for the lines that name none."""
    sources, lines = map(list, zip(*map(_without_prefix, paste.lines), strict=True))
    _take_hosts(sources, lines)
    if _are_line_numbers(sources, lines):
        sources = [source._replace(task=None) for source in sources]
    parts: dict[_Source, tuple[list[str], list[int]]] = defaultdict(lambda: ([], []))
    for number, (source, line) in enumerate(zip(sources, lines, strict=True), 1):
        own, numbers = parts[source]
        own.append(_without_markup(line))
        numbers.append(number)
    names = _node_names(list(parts))
    return [
        Paste(paste.name, own, source.host, numbers, int(source.rank) if source.rank else None, names[source])
        for source, (own, numbers) in parts.items()
    ]


def _without_prefix(line: str, known: _Source = _Source()) -> tuple[_Source, str]:  # noqa: B008  immutable
    prefix = _PREFIX.match(line)
    assert prefix, "the pattern matches an empty text too"
    return _with_groups(known, prefix.groups()) if prefix.lastindex else known, line[prefix.end() :]


@lru_cache(4096)  # a long log has few sources
def _with_groups(known: _Source, groups: tuple[str | None, ...]) -> _Source:
    tagged, bracketed, numbered, rank, local, pod, service, syslog, file = groups
    return _Source(
        known.host or syslog,
        known.container or pod or service,
        known.file or file,
        known.task or tagged or bracketed or numbered or local,
        known.rank or rank,
    )


def _take_hosts(sources: list[_Source], lines: list[str]) -> None:
    """Moves the host names of parallel shells from the lines to their sources."""
    labels = [_HOST_LABEL.match(line) for line in lines]
    counts = Counter(label[1] for label in labels if label)
    # A plain word that starts only one line, such as 'Before:', is prose. So is one that is always alone.
    followed = {label[1] for label in labels if label and label.end() < len(label.string)}
    hosts = {name for name in followed if counts[name] > 1 or not name.isalpha()}
    heading = None
    for index, label in enumerate(labels):
        if lines[index] in _HOST_RULES and lines[index + 2 : index + 3] == [lines[index]]:
            names = _HOST_HEADING.fullmatch(lines[index + 1])
            heading = names[1] if names else heading
        if label and label[1] in hosts:
            source = _Source(label[1], *sources[index][1:])
            sources[index], lines[index] = _without_prefix(lines[index][label.end() :], source)
        elif heading:
            sources[index] = sources[index]._replace(host=heading)


def _are_line_numbers(sources: list[_Source], lines: list[str]) -> bool:
    """Tells whether the tasks' numbers only ever rise in each file, and not because each printed one Xid."""
    tasks = ((own.file, int(own.task)) for own in sources if own.task)
    rising = all(first[0] != second[0] or first[1] < second[1] for first, second in pairwise(tasks))
    return rising and not all("NVRM" in line for own, line in zip(sources, lines, strict=True) if own.task)


def _node_names(sources: list[_Source]) -> dict[_Source, str | None]:
    """Returns a stand-in for each source's host. A file or a number serves only where there are several."""
    files = {source.file for source in sources if source.file}
    by_folder = len(set(map(posixpath.dirname, files))) > 1
    several_tasks = len({source.task for source in sources} - {None}) > 1

    def name(source: _Source) -> str | None:
        task = f"task {source.task}" if source.task and several_tasks else None
        file = source.file if len(files) > 1 else None
        file = (by_folder and file and posixpath.dirname(file)) or file
        return ", ".join(filter(None, [source.container, file, task])) or None

    return {source: name(source) for source in sources}


def _without_markup(line: str) -> str:
    if line.startswith("|"):  # a Markdown table, nsys's boxed one, or an old mailer's quoting
        line = line.replace("|", " ").strip()
    return line.replace("**", "").strip("`") if line.startswith(("**", "`")) else line
