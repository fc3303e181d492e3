"""This machine's collector, as a process of its own on a socket pair."""

import os
import sys
from collections.abc import Sequence
from functools import partial

import nvtop_py
from nvtop_py.collectors.host_name import this_host
from nvtop_py.collectors.options import Options
from nvtop_py.transport.channel import Channel, Route, Watch
from nvtop_py.transport.child import Child, ChildChannel
from nvtop_py.transport.forked import Forked, can_fork


def own_command() -> tuple[list[str], str | None]:
    """Returns the words that start nvtop-py again, and the folder to start it in.

    `python -m` looks in the working folder first, where a user's `select.py` would shadow Python's.
    """
    home = os.path.dirname(nvtop_py.__path__[0])
    if sys.path[0] == home:
        return [sys.executable, "-m", "nvtop_py"], home
    if sys.version_info >= (3, 11):
        return [sys.executable, "-P", "-m", "nvtop_py"], None
    return [sys.executable, "-m", "nvtop_py"], "/"


def collect_words(options: Options) -> list[str]:
    return ["collect", "--until-eof", *options.arguments()]


def _open(nodes: Sequence[str], options: Options, watch: Watch) -> Channel:
    command, folder = own_command()
    return ChildChannel(nodes[0], Child([*command, *collect_words(options)], watch, folder))


def _open_by_fork(nodes: Sequence[str], options: Options, watch: Watch) -> Channel:
    if not can_fork():
        return _open(nodes, options, watch)
    return ChildChannel(
        nodes[0], Child(partial(Forked, "nvtop-collector", partial(_collect, options)), watch)
    )


def _collect(options: Options) -> None:
    from nvtop_py.collectors.loop import run_collector, send_to_output
    from nvtop_py.collectors.sources import build_collector

    run_collector(build_collector(options), send_to_output, lifeline=0)


def local_route(name: str | None = None, fork: bool = False) -> Route:
    nodes = (name or this_host(),)
    return Route(nodes, _open_by_fork if fork else _open, local=nodes)
