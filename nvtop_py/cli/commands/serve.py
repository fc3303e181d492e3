"""`nvtop-py serve`: one collector, relayed to any number of viewers and to Prometheus."""

import argparse
import asyncio
import contextlib
import functools
import socket
import ssl

from nvtop_py.cli.options import (
    add_alert_argument,
    add_collector_arguments,
    add_finding_arguments,
    add_simulation_arguments,
    collector_options,
)
from nvtop_py.cli.unattended import NodeTally, ending_signals, say
from nvtop_py.core.errors import UserError
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.served import FindingSender
from nvtop_py.session.watch import LAST_SAMPLE_TIMEOUT_S, Watch, WatchSettings
from nvtop_py.transport.address import PROMETHEUS_PORT, STREAM_PORT, parse_address, read_token
from nvtop_py.transport.listener import accept_clients, check_guarded, listening, server_tls
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route
from nvtop_py.transport.public import PublicStream
from nvtop_py.transport.relay import Relay
from nvtop_py.transport.scrape import answer_scrape
from nvtop_py.transport.stream import Arrival

# The shares of the open-file limit that clients may fill. Scrapes still work when viewers have used theirs.
VIEWERS_SHARE = 0.75
SCRAPES_SHARE = 0.85


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        default=str(STREAM_PORT),
        metavar="ADDRESS",
        help=f"HOST:PORT or the path of a Unix socket (default: 127.0.0.1:{STREAM_PORT})",
    )
    parser.add_argument(
        "--prometheus",
        nargs="?",
        const=str(PROMETHEUS_PORT),
        metavar="ADDRESS",
        help=f"also answer scrapes of /metrics (default: 127.0.0.1:{PROMETHEUS_PORT})",
    )
    guard = parser.add_argument_group("needed beyond loopback")
    guard.add_argument(
        "--token-file", metavar="FILE", help="what clients must show (default: $NVTOP_PY_TOKEN)"
    )
    guard.add_argument("--tls-cert", metavar="FILE", help="this node's certificate, in PEM form")
    guard.add_argument("--tls-key", metavar="FILE", help="its key, unless that is in the same file")
    add_finding_arguments(parser)
    add_alert_argument(parser)
    add_collector_arguments(parser)
    add_simulation_arguments(parser)


def run(args: argparse.Namespace) -> int:
    token, tls = read_token(args.token_file), server_tls(args.tls_cert, args.tls_key)
    addresses = {"viewers": parse_address(args.listen)}
    if args.prometheus is not None:
        addresses["Prometheus"] = parse_address(args.prometheus, PROMETHEUS_PORT)
    for address in addresses.values():
        check_guarded(address, token, tls)
    # Settings and stacks tell more than `ps` does, so they stay off a port that any local user can read.
    guarded = token is not None or all(address.port is None for address in addresses.values())
    if args.all_users and token is None:
        raise UserError("--all-users would show everybody's stacks to any client: add --token-file", 2)
    with contextlib.ExitStack() as stack:
        bound = {whom: stack.enter_context(listening(address)) for whom, address in addresses.items()}
        stream = (LiveStream if guarded else PublicStream)([local_route()], collector_options(args))
        stack.callback(stream.close)
        for whom, (_, address) in bound.items():
            say(f"listening for {whom} on {address}")
        alerts = stack.enter_context(contextlib.closing(Alerts(say, args.on_finding)))
        watch = Watch(stream, WatchSettings(args.stall_s, stacks=guarded), alerts)
        asyncio.run(_serve(stream, watch, [listener for listener, _ in bound.values()], token, tls))
    return 0


async def _serve(
    stream: LiveStream,
    watch: Watch,
    listeners: list[socket.socket],
    token: bytes | None,
    tls: ssl.SSLContext | None,
) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    for number in ending_signals():
        loop.add_signal_handler(number, stopped.set)
    relay, session, tally = Relay(token), watch.session, NodeTally()
    acceptors = [loop.create_task(accept_clients(listeners[0], relay.serve_viewer, tls, VIEWERS_SHARE, say))]
    sender = FindingSender()
    if len(listeners) > 1:
        from nvtop_py.reports.prometheus import exposition

        answer = functools.partial(
            answer_scrape, lambda: exposition(session.snapshot, session.findings), token
        )
        acceptors.append(loop.create_task(accept_clients(listeners[1], answer, tls, SCRAPES_SHARE, say)))

    def pass_on(arrivals: list[Arrival]) -> None:
        relay.send([arrival.message for arrival in arrivals])
        tally.note(arrivals)

    watch.on_arrivals = pass_on
    loop.add_reader(stream.fileno(), watch.turn)
    while not stopped.is_set():
        watch.turn()
        relay.send(sender.events(session.findings, session.snapshot))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopped.wait(), 1)
    loop.remove_reader(stream.fileno())
    for acceptor in acceptors:
        acceptor.cancel()
    watch.finish(stream.finish(LAST_SAMPLE_TIMEOUT_S))
    relay.close()
