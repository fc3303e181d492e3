"""Finds the processes that work together, by what they share and whatever started them."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.processes.connections import Socket, socket_inodes, tcp_sockets
from nvtop_py.collectors.processes.live_process import LiveProcess

# The memory through which a communicator's ranks talk. Ray's store, MPS and a DataLoader's tensors are not.
_COMMUNICATOR_MEMORY = re.compile(r"/dev/shm/(nccl-|mpich_|sm_segment|vader_segment|Intel_MPI|ucx_shm)")
_RAY_STORE = re.compile(r"/plasma\w{6}( \(deleted\))?$")
_GROUP_THREAD = re.compile(r"gloo_tcp_loop|pt_gloo_|pt_nccl_")
_STORE_THREAD = "pt_tcpstore"
_FIRST_USER_PORT = 1024


class Team(NamedTuple):
    """Processes of this node that are known to work together."""

    members: list[LiveProcess]  # the oldest first
    store_port: int | None  # of PyTorch's store, if one of them serves it
    whole: bool  # none of them is connected to another node


class _Peer(NamedTuple):
    """What one process shows of its ties to others."""

    process: LiveProcess
    network: str | None
    sockets: list[Socket]
    memory: set[tuple[str, int]]
    communicates: bool  # it runs a process group, or holds a GPU and has loaded NCCL
    store_port: int | None
    under_ray: bool


def find_teams(processes: Iterable[LiveProcess], on_gpu: Container[int]) -> list[Team]:
    peers = _peers(sorted(processes, key=lambda process: (process.stat.start_ticks, process.pid)), on_gpu)
    teams = [{index} for index in range(len(peers))]
    for first, second in _ties(peers):
        if teams[first] is not teams[second]:
            teams[first] |= teams[second]
            for index in teams[second]:
                teams[index] = teams[first]
    distinct = ([peers[index] for index in sorted(team)] for n, team in enumerate(teams) if n == min(team))
    return [team for team in map(_team, distinct) if len(team.members) > 1]


def _peers(oldest_first: Sequence[LiveProcess], on_gpu: Container[int]) -> list[_Peer]:
    """A socket that several processes hold was inherited, and counts only for the oldest."""
    owners = {inode: process for process in oldest_first[::-1] for inode in socket_inodes(process.pid)}
    networks = {process: proc_files.read_namespace(process.pid, "net") for process in oldest_first}
    sockets: dict[LiveProcess, list[Socket]] = {process: [] for process in oldest_first}
    for process in {networks[process]: process for process in owners.values()}.values():
        for inode, socket in tcp_sockets(process.pid, owners).items():
            sockets[owners[inode]].append(socket)
    return [_peer(process, networks[process], sockets[process], on_gpu) for process in oldest_first]


def _peer(process: LiveProcess, network: str | None, sockets: list[Socket], on_gpu: Container[int]) -> _Peer:
    threads = " ".join(stat.name for stat in proc_files.read_thread_stats(process.pid).values())
    mappings = proc_files.read_mappings(process.pid)
    process.measure()
    has_nccl = process.pid in on_gpu and not {"nccl", "torch"}.isdisjoint(process.libraries or ())
    # The process that serves the store is also its first client, which tells that port from its others.
    served = {socket.local.port for socket in sockets if socket.remote is None}
    own = [socket.remote.port for socket in sockets if socket.remote and socket.remote.port in served]
    return _Peer(
        process,
        network,
        sockets,
        {(each.path, each.inode) for each in mappings if _COMMUNICATOR_MEMORY.match(each.path)},
        communicates=has_nccl or bool(_GROUP_THREAD.search(threads)),
        store_port=min(own, default=None) if _STORE_THREAD in threads else None,
        under_ray=any(_RAY_STORE.search(each.path) for each in mappings),
    )


def _ties(peers: Sequence[_Peer]) -> Iterator[tuple[int, int]]:
    sharers: dict[tuple[str, int], int] = {}
    ends: Mapping[tuple[str | None, Socket], int] = {
        (peer.network, socket): index for index, peer in enumerate(peers) for socket in peer.sockets
    }
    for index, peer in enumerate(peers):
        yield from ((sharers.setdefault(memory, index), index) for memory in peer.memory)
        for local, remote in peer.sockets:
            other = ends.get((peer.network, Socket(remote, local))) if remote else None
            if other is not None and (local.port == peer.store_port or _are_neighbours(peer, peers[other])):
                yield index, other


def _are_neighbours(one: _Peer, other: _Peer) -> bool:
    """A connection is a communicator's only between kin: others may be client and server.

    All of Ray's workers are kin and call each other, so there only the store counts.
    """
    family = ({each.process.pid, each.process.stat.parent} for each in (one, other))
    return all(each.communicates and not each.under_ray for each in (one, other)) and bool(
        set.intersection(*family)
    )


def _team(peers: Sequence[_Peer]) -> Team:
    """A parent that only serves the store for its children is their launcher."""
    parents = {peer.process.stat.parent for peer in peers}
    members = [peer for peer in peers if peer.communicates or peer.memory or peer.process.pid not in parents]
    remote = (
        socket.remote.host != socket.local.host and socket.remote.port >= _FIRST_USER_PORT
        for peer in members
        for socket in peer.sockets
        if socket.remote
    )
    port = next((peer.store_port for peer in peers if peer.store_port), None)
    return Team([peer.process for peer in members], port, not any(remote))
