"""Explains an NCCL log: the transports that it chose, whether they bypass NVLink, and its warnings."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from nvtop_py.core.finding import Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import numbered, plural
from nvtop_py.model.nccl_log import LogLine, parse_connection, parse_line
from nvtop_py.model.ranks import Via
from nvtop_py.triage.explain.pasted import Paste
from nvtop_py.triage.explain.pasted_nodes import PastedNode, node_of

MAX_WARNINGS = 5  # quoted for each host

_TEST_FAILURE = re.compile(r"Test (?:NCCL|CUDA) failure .*")  # of nccl-tests
# NCCL logs these settings only when they take effect.
_P2P_OFF = re.compile(r"(NCCL_P2P_DISABLE|NCCL_P2P_LEVEL) set by environment to (1|LOC)\b")
_ADVICE_FOR_WARNINGS = {
    r"/dev/shm|shared memory segment|shm_open": (
        "NCCL could not get its shared memory. See whether /dev/shm is full or small ('df -h /dev/shm'); "
        "in Docker, give --shm-size=1g or --ipc=host."
    ),
    r"Duplicate GPU": "Two ranks use one GPU. Have each rank select its own before it starts NCCL.",
    r"ibv_reg_mr|ibv_create_(qp|cq)": "Check that 'ulimit -l' in the job says unlimited.",
    r"Got completion|Got async": "The network failed a transfer. Check both nodes' ports with ibstat.",
    r"(?i)socket|connection": (
        "A peer could not be reached, or had already ended. Look for an earlier error on the other ranks, "
        "and see that NCCL_SOCKET_IFNAME names an interface that all nodes share."
    ),
    r"": "The first warning is usually the cause. NCCL_DEBUG=INFO logs what led to it.",
}


class LoggedTransport(Struct, frozen=True):
    host: str | None
    rank: int
    peer: int
    gpu: int | None
    peer_gpu: int | None
    via: Via
    transport: str


def split_nccl_log(paste: Paste) -> tuple[list[LogLine], Paste]:
    """Parts NCCL's lines from the rest of the paste. They can start in the middle of a benchmark's row."""
    parsed = [parse_line(line) for line in paste.lines]
    hosts = {
        log.host
        for log, line in zip(parsed, paste.lines, strict=True)
        if log and log.host and line.startswith(log.host)
    }
    # A host that NCCL's lines agree on is a better name than a container's or a file's.
    paste = paste._replace(
        host=paste.host or (min(hosts) if paste.label and len(hosts) == 1 else paste.label)
    )
    logs, rest = [], []
    for log, line in zip(parsed, paste.lines, strict=True):
        if log and log.host and line.startswith(log.host):
            logs.append(log)
            line = ""
        elif log and log.host:
            # The row's last cell and the host's name may have run together, as in '-1node01'.
            tails = (log.host[start:] for start in range(len(log.host)))
            host = next((tail for tail in tails if tail in hosts), None)
            line = line.partition(f"{host}:{log.pid}:")[0] if host else ""
            logs.append(log._replace(host=host or log.host))
        elif log:
            logs.append(log._replace(host=paste.host))
        elif failure := _TEST_FAILURE.match(line):
            logs.append(LogLine(paste.host, None, "WARN", failure[0]))
        rest.append(line)
    return logs, paste._replace(lines=rest)


def explain_nccl_log(log: Sequence[LogLine], nodes: Sequence[PastedNode]) -> Iterator[object]:
    """Yields the connections, the findings, and notes on the questions that stay open."""
    connected = False
    for host, lines in grouped((line.host, line) for line in log).items():
        connections = filter(None, map(parse_connection, dict.fromkeys(lines)))
        own = list(dict.fromkeys(LoggedTransport(host, *connection[2:]) for connection in connections))
        node, connected = node_of(host, nodes), connected or bool(own)
        yield from (*own, *_warnings(host, lines), *_bypassed_links(own, lines, node), *_questions(own, node))
    if log and not connected:
        yield (
            "The NCCL log names no transport. Run with NCCL_DEBUG=INFO, and paste up to the first "
            "collective: the lines 'Channel 00 : 0[0] -> 1[1] via ...' say how the GPUs talk."
        )


def _links(transport: LoggedTransport, node: PastedNode) -> int | None:
    """Tells how many NVLinks join the two ends, if the pastes say."""
    if transport.gpu is None or transport.peer_gpu is None:
        # An older NCCL does not say which GPUs, but that does not matter if all pairs are alike.
        counts = {count for row in node.nvlinks.values() for count in row.values()}
        return counts.pop() if len(counts) == 1 else None
    if transport.gpu == transport.peer_gpu:
        return None
    return node.links_between(transport.gpu, transport.peer_gpu)


def _through_the_host(transports: list[LoggedTransport]) -> list[LoggedTransport]:
    """Returns the connections within this node that are not peer to peer."""
    if any(transport.via != "net" for transport in transports):
        return [transport for transport in transports if transport.via == "shm"]
    # A network connection is known to stay within the node if this host logged both of its ends.
    ends = {(t.rank, t.peer, t.gpu, t.peer_gpu) for t in transports}
    return [t for t in transports if (t.peer, t.rank, t.peer_gpu, t.gpu) in ends and t.gpu != t.peer_gpu]


def _ends(transports: Sequence[LoggedTransport]) -> str:
    """Returns 'GPUs 0 and 1' or 'GPUs 0-7', or names ranks if the log does not tell the GPUs apart."""
    noun, numbers = "rank", {rank for t in transports for rank in (t.rank, t.peer)}
    if all(t.gpu is not None and t.gpu != t.peer_gpu for t in transports):
        noun, numbers = "GPU", {gpu for t in transports for gpu in (t.gpu, t.peer_gpu) if gpu is not None}
    return f"{noun}s {min(numbers)} and {max(numbers)}" if len(numbers) == 2 else numbered(noun, numbers)


def _bypassed_links(
    transports: list[LoggedTransport], lines: list[LogLine], node: PastedNode
) -> Iterator[Finding]:
    detours = _through_the_host(transports)
    linked = [transport for transport in detours if _links(transport, node)]
    detours = linked or [transport for transport in detours if _links(transport, node) is None]
    if not detours:
        return
    first = detours[0]
    choice = f"NCCL chose {'shared memory' if first.via == 'shm' else 'the network'} for {_ends(detours)}"
    evidence = [f"Rank {first.rank} reaches rank {first.peer} via {first.transport}."]
    cause, advice = _cause(detours, lines)
    if linked:
        counts = sorted({_links(transport, node) or 0 for transport in linked})
        links = " or ".join(map(str, counts)) + (" NVLink joins" if counts == [1] else " NVLinks join")
        summary = f"{choice}, though {links} them."
        if first.host and not node.host:
            evidence.append(f"The topology names no host, and is taken to be that of {first.host}.")
    else:
        summary = f"{choice}, which bypasses any NVLink between them."
        evidence.append("The log does not say whether NVLinks join them.")
        advice = f"Give the output of 'nvidia-smi topo -m' too: without NVLink this is normal. {advice}"
    gpus = {gpu for t in detours if t.gpu != t.peer_gpu for gpu in (t.gpu, t.peer_gpu) if gpu is not None}
    yield Finding(
        "nvlink-unused",
        "warning" if linked else "info",
        summary,
        "\n".join([*evidence, cause]),
        advice,
        host=first.host,
        gpus=tuple(sorted(gpus)),
    )


def _cause(detours: list[LoggedTransport], lines: list[LogLine]) -> tuple[str, str]:
    """Returns what the log shows of why NCCL did not go peer to peer, and what to try."""
    if setting := next(filter(None, (_P2P_OFF.match(line.text) for line in lines)), None):
        return (
            f"{setting[1]}={setting[2]} turns peer-to-peer access off.",
            "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, also in /etc/nccl.conf and ~/.nccl.conf.",
        )
    if all(t.gpu is not None and t.gpu == t.peer_gpu for t in detours):
        return (
            f"Both ranks call their GPU number {detours[0].gpu}: each sees only its own, or they share one.",
            "Let every rank see all of the job's GPUs: in Slurm, --gpus-per-node and --gpu-bind=none.",
        )
    return (
        "The log does not say why.",
        "'nvidia-smi topo -p2p r' shows whether the driver allows peer-to-peer access, and "
        "'nvtop-py status --window 10' looks for the cause while the job runs.",
    )


def _warnings(host: str | None, lines: list[LogLine]) -> Iterator[Finding]:
    warnings = [line.text for line in lines if line.level == "WARN"]
    if not warnings:
        return
    kinds: dict[str, str] = {}  # every rank repeats a warning, with its own numbers and file names
    for text in warnings:
        kinds.setdefault(re.sub(r"\S*[\d/]\S*", "", text[:200]), text[:200])
    first = warnings[0][:200]
    yield Finding(
        "nccl-warning",
        "warning",
        f"NCCL logged {plural(len(warnings), 'warning')}, starting with '{first}'.",
        "\n".join(list(kinds.values())[:MAX_WARNINGS]),
        next(advice for pattern, advice in _ADVICE_FOR_WARNINGS.items() if re.search(pattern, first)),
        host=host,
    )


def _questions(transports: list[LoggedTransport], node: PastedNode) -> Iterator[str]:
    if any(t.via == "p2p" and _links(t, node) is None for t in transports):
        yield "NCCL's P2P may be NVLink or PCIe; give the output of 'nvidia-smi topo -m' too, to see which."
    if over_pcie := [
        t for t in transports if t.via != "net" and "indirect" not in t.transport and _links(t, node) == 0
    ]:
        yield f"NCCL uses PCIe between those of {_ends(over_pcie)} that no NVLink joins, as it must."
    if any(t.transport.startswith("NET/Socket") for t in transports):
        yield (
            "NCCL uses TCP sockets. If the nodes have InfiniBand or RoCE, that is much slower: "
            "see whether 'ibv_devinfo' works inside the job, and whether NCCL_IB_DISABLE is set."
        )
