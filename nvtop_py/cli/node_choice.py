"""The flags that choose which nodes to watch, shared by every command that watches."""

import argparse
import os
from collections.abc import Sequence

from nvtop_py.collectors.options import Options, add_collector_arguments
from nvtop_py.transport.channel import Route
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route

_VALUE_FLAGS = {"job": "--job", "via": "--via", "remote_command": "--remote-command",
                "token_file": "--token-file", "tls_ca": "--tls-ca"}  # fmt: skip
_LIST_FLAGS = {"hosts": "--hosts", "hostfiles": "--hostfile", "connect": "--connect"}


def add_node_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("which nodes (default: this one)")
    group.add_argument(
        "-H",
        "--hosts",
        "--host",
        action="append",
        metavar="HOSTS",
        help="through ssh: node[01-08], a,b or a host file",
    )
    group.add_argument(
        "--hostfile", dest="hostfiles", action="append", metavar="FILE", help="plain, Open MPI or Hydra style"
    )
    group.add_argument("--job", metavar="SLURM_ID", help="join a running Slurm job")
    group.add_argument(
        "--connect", action="append", metavar="ADDRESS", help="an 'nvtop-py serve': HOST:PORT or a socket"
    )
    group.add_argument("--via", metavar="'CMD {host}'", help="in place of ssh, as 'docker exec -i {host}'")
    group.add_argument(
        "--remote-command", metavar="CMD", help="nvtop-py on the nodes (default: the same path as here)"
    )
    group.add_argument(
        "--token-file", metavar="FILE", help="for --connect: the server's token (default: $NVTOP_PY_TOKEN)"
    )
    group.add_argument("--tls-ca", metavar="FILE", help="for --connect: the certificate to trust")
    add_collector_arguments(parser)


def nodes_chosen(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) is not None for name in ("hosts", "hostfiles", "job", "connect", "via"))


def node_flags(args: argparse.Namespace) -> list[str]:
    """The same choice of nodes and measurements, for another nvtop-py in the same working folder."""
    flags = [f"{flag}={value}" for name, flag in _LIST_FLAGS.items() for value in getattr(args, name) or ()]
    flags += [f"{flag}={getattr(args, name)}" for name, flag in _VALUE_FLAGS.items() if getattr(args, name)]
    return flags + Options.parsed(args).arguments()


def choose_nodes_of(command: Sequence[str], args: argparse.Namespace) -> None:
    """Unless nodes were chosen, choose those of a launcher's host list, or of the Slurm job around us."""
    if any(getattr(args, name) is not None for name in ("hosts", "hostfiles", "job", "connect")):
        return
    from nvtop_py.transport.hosts import is_this_host, launcher_hosts

    job, allocated = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    if not (job and allocated) or args.via:
        hosts = launcher_hosts(command, os.environ)
        args.hosts = None if all(map(is_this_host, hosts)) else [",".join(hosts)]
    # As one of many tasks of a step, each would start collectors on every node.
    elif not is_this_host(allocated) and os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        from nvtop_py.transport.slurm import job_routes

        job_routes(job, _remote_command(args))  # raises now, while this node alone can still be watched
        args.job = job


def open_stream(args: argparse.Namespace, fork: bool = False) -> LiveStream:
    """Starts the collectors at once, so call it before importing anything heavy."""
    options = Options.parsed(args)
    if not nodes_chosen(args):
        return LiveStream([local_route(fork=fork)], options)
    routes = [*_job_routes(args), *_host_routes(args), *_server_routes(args)]
    named: set[str] = set()
    for place, route in enumerate(routes):
        routes[place] = route._replace(nodes=tuple(node for node in route.nodes if node not in named))
        named.update(route.nodes)
    return LiveStream(routes, options)


def _remote_command(args: argparse.Namespace) -> str | None:
    return args.remote_command or os.environ.get("NVTOP_PY_REMOTE_COMMAND") or None


def _job_routes(args: argparse.Namespace) -> list[Route]:
    if args.job is None:
        return []
    from nvtop_py.transport.slurm import job_routes

    return job_routes(args.job, _remote_command(args))


def _host_routes(args: argparse.Namespace) -> list[Route]:
    if args.hosts is None and args.hostfiles is None and args.via is None:
        return []
    from nvtop_py.transport.hosts import chosen_hosts, is_this_host
    from nvtop_py.transport.ssh import ssh_route, via_routes

    hosts = chosen_hosts(args.hosts or (), args.hostfiles or ())
    if args.via is not None:
        return via_routes(args.via, hosts, _remote_command(args))
    return [
        local_route(host) if is_this_host(host) else ssh_route(host, _remote_command(args)) for host in hosts
    ]


def _server_routes(args: argparse.Namespace) -> list[Route]:
    if args.connect is None:
        return []
    from nvtop_py.transport.connect import server_routes

    return server_routes(args.connect, args.token_file, args.tls_ca)
