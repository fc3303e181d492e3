"""Which nodes to watch, and the live stream from them."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.collectors.options import Options
from nvtop_py.transport.channel import Route
from nvtop_py.transport.live import LiveStream, check_descriptor_limit
from nvtop_py.transport.local import local_route


class NodeChoice(NamedTuple):
    """Each field is a flag of the command line. With none set, the choice is this node."""

    hosts: Sequence[str] = ()  # each a name, a range, a list of them or a host file
    hostfiles: Sequence[str] = ()
    job: str | None = None
    connect: Sequence[str] = ()
    via: str | None = None
    remote_command: str | None = None
    token_file: str | None = None
    tls_ca: str | None = None

    @property
    def names_nodes(self) -> bool:
        return bool(self.hosts or self.hostfiles or self.connect) or self.job is not None

    @property
    def is_default(self) -> bool:
        return not self.names_nodes and self.via is None


def open_stream(choice: NodeChoice, options: Options) -> LiveStream:
    """Starts the collectors at once, so call it before importing anything heavy."""
    return LiveStream(routes_to(choice), options)


def routes_to(choice: NodeChoice, fork: bool = False) -> list[Route]:
    """Reads and checks all that the choice refers to, but starts no collector. Each node gets one route."""
    servers = _server_routes(choice)
    if choice.is_default:
        return [local_route(fork=fork)]
    routes = []
    named: set[str] = set()
    for route in (*_started_routes(choice), *servers):
        routes.append(route._replace(nodes=tuple(node for node in route.nodes if node not in named)))
        named.update(route.nodes)
    check_descriptor_limit(len(routes))
    return routes


def with_nodes_of(command: Sequence[str], choice: NodeChoice) -> NodeChoice:
    """Unless nodes were named, choose those of a launcher's host list, or of the Slurm job around us."""
    if choice.names_nodes:
        return choice
    from nvtop_py.transport.hosts import is_this_host, launcher_hosts

    job, allocated = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not (job and allocated) or choice.via:
        hosts = launcher_hosts(command, os.environ)
        return choice if all(map(is_this_host, hosts)) else choice._replace(hosts=[",".join(hosts)])
    # As one of many tasks of a step, each would start collectors on every node.
    if is_this_host(allocated) or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return choice
    return choice._replace(job=job)


def _started_routes(choice: NodeChoice) -> Iterator[Route]:
    """Yields the routes on which we start the collectors. Only the ways that are used get imported."""
    command = choice.remote_command or os.environ.get("NVTOP_PY_REMOTE_COMMAND") or None
    if choice.job is not None:
        from nvtop_py.transport.slurm import job_routes

        yield from job_routes(choice.job, command)
    if choice.hosts or choice.hostfiles or choice.via is not None:
        from nvtop_py.transport.hosts import chosen_hosts, is_this_host
        from nvtop_py.transport.ssh import ssh_route, via_routes

        hosts = chosen_hosts(choice.hosts, choice.hostfiles)
        if choice.via is not None:
            yield from via_routes(choice.via, hosts, command)
        else:
            yield from (local_route(h) if is_this_host(h) else ssh_route(h, command) for h in hosts)


def _server_routes(choice: NodeChoice) -> list[Route]:
    """The credentials are read also without --connect, where a missing file would go unnoticed."""
    if not choice.connect and choice.token_file is None and choice.tls_ca is None:
        return []
    from nvtop_py.transport.connect import server_routes

    return server_routes(choice.connect, choice.token_file, choice.tls_ca)
