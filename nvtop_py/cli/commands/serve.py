"""`nvtop-py serve`: one collector, relayed to any number of viewers and to Prometheus."""

import argparse
import asyncio
import contextlib
import functools
import signal
import socket
import ssl
import sys

from nvtop_py.cli.options import (
    add_alert_argument,
    add_collector_arguments,
    add_simulation_arguments,
    add_stall_argument,
    collector_options,
)
from nvtop_py.core.wording import printable
from nvtop_py.model.messages import Event
from nvtop_py.session.alerts import Alerts
from nvtop_py.session.loop import Session
from nvtop_py.session.served import FindingSender
from nvtop_py.session.stack_requester import StackRequester
from nvtop_py.transport.address import PROMETHEUS_PORT, STREAM_PORT, parse_address, read_token
from nvtop_py.transport.listener import accept_clients, check_guarded, listening, server_tls
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route
from nvtop_py.transport.relay import Relay
from nvtop_py.transport.scrape import answer_scrape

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
    add_stall_argument(parser)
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
    with contextlib.ExitStack() as stack:
        bound = {whom: stack.enter_context(listening(address)) for whom, address in addresses.items()}
        stream = stack.enter_context(contextlib.closing(LiveStream([local_route()], collector_options(args))))
        for whom, (_, address) in bound.items():
            _say(f"listening for {whom} on {address}")
        alerts = stack.enter_context(contextlib.closing(Alerts(_say, args.on_finding)))
        listeners = [listener for listener, _ in bound.values()]
        # Stacks tell more than `ps` does, so they stay off a port that any local user can read.
        guarded = token is not None or all(address.port is None for address in addresses.values())
        session = Session(stall_s=args.stall_s, stacks=StackRequester(stream.request) if guarded else None)
        asyncio.run(_serve(stream, session, alerts, listeners, token, tls))
    return 0


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a server outlives the terminal that it was started in
        print(f"nvtop-py: {printable(text)}", file=sys.stderr, flush=True)


async def _serve(
    stream: LiveStream,
    session: Session,
    alerts: Alerts,
    listeners: list[socket.socket],
    token: bytes | None,
    tls: ssl.SSLContext | None,
) -> None:
    loop = asyncio.get_running_loop()
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            loop.add_signal_handler(number, stopped.set)
    relay = Relay(token)
    acceptors = [loop.create_task(accept_clients(listeners[0], relay.serve_viewer, tls, VIEWERS_SHARE, _say))]
    sender = FindingSender()
    if len(listeners) > 1:
        from nvtop_py.reports.prometheus import exposition

        answer = functools.partial(
            answer_scrape, lambda: exposition(session.snapshot, session.findings), token
        )
        acceptors.append(loop.create_task(accept_clients(listeners[1], answer, tls, SCRAPES_SHARE, _say)))

    def pass_on() -> None:
        arrivals = stream.poll(0)
        relay.send([arrival.message for arrival in arrivals])
        for arrival in arrivals:
            if isinstance(arrival.message, Event) and arrival.message.kind in ("lost", "fault"):
                _say(f"{arrival.node}: {arrival.message.text}")
        session.ingest(arrivals, stream.now_s())

    loop.add_reader(stream.fileno(), pass_on)
    while not stopped.is_set():
        pass_on()
        alerts.update(session.findings, session.now_s, session.snapshot.wall_s)
        relay.send(sender.events(session.findings, session.snapshot))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopped.wait(), 1)
    loop.remove_reader(stream.fileno())
    for acceptor in acceptors:
        acceptor.cancel()
    relay.close()
