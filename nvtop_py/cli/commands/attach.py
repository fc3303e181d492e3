"""`nvtop-py attach`: load the CUDA probe into running processes, and watch them."""

import argparse
import sys
import textwrap
from contextlib import closing
from typing import NamedTuple

from nvtop_py.cli.commands.monitor import show_or_look
from nvtop_py.cli.options import (
    add_node_arguments,
    add_record_arguments,
    add_screen_arguments,
    open_chosen_stream,
    screen_settings,
)
from nvtop_py.collectors.kernels.source import LINGER_S
from nvtop_py.core.errors import UserError
from nvtop_py.core.wording import printable
from nvtop_py.model.kernels import AttachReply
from nvtop_py.session.attacher import QUESTIONS, Attacher
from nvtop_py.session.watch import CONNECT_TIMEOUT_S, POLL_S, Watch, WatchSettings
from nvtop_py.transport.live import LiveStream
from nvtop_py.tui.screen import why_no_screen


class Target(NamedTuple):
    node: str
    pid: int


def _target(text: str) -> Target:
    node, _, pid = text.rpartition(":")
    if not (pid.isascii() and pid.isdecimal() and len(pid) < 10):
        raise argparse.ArgumentTypeError(f"'{text}' is neither a pid nor NODE:PID")
    return Target(node, int(pid))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets", nargs="+", type=_target, metavar="[NODE:]PID", help="attached one at a time"
    )
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument(
        "--force",
        action="store_true",
        help="also with NCCL, NVSHMEM, several GPUs or a long kernel; may hang the job",
    )
    add_node_arguments(parser)
    add_screen_arguments(parser)
    add_record_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if screen_settings(args).readonly:
        raise UserError("attaching changes a process, so it cannot go with --readonly; leave that out")
    if args.connect:
        raise UserError("'serve' takes no requests; reach the node with -H or --job, or attach on the node")
    if not args.yes and not (sys.stdin and sys.stdin.isatty()):
        raise UserError("there is no terminal to ask on; add --yes to attach without the question")
    if args.record and (reason := why_no_screen()):
        raise UserError(f"{reason}; attach first, then use 'nvtop-py record FILE'")
    if not (args.hosts or args.hostfiles or args.job or args.via):
        args.hosts = [target.node for target in args.targets if target.node]
        if args.hosts and len(args.hosts) < len(args.targets):
            raise UserError("give every process as NODE:PID, or none")
    with closing(open_chosen_stream(args)) as stream:
        _attach_all(stream, [_with_node(target, stream) for target in dict.fromkeys(args.targets)], args)
        if not why_no_screen():
            stream.restart(stream.options)  # the screen needs each stream from its hello on
            return show_or_look(stream, args)
    print(f"The probe pauses when nobody has watched for {LINGER_S} s; 'status' and 'record' count.")
    return 0


def _with_node(target: Target, stream: LiveStream) -> Target:
    if not target.node and len(stream.expected) == 1:
        return target._replace(node=stream.expected[0])
    if target.node not in stream.expected:
        raise UserError(
            f"say which of the watched nodes has pid {target.pid}, as in {stream.expected[0]}:{target.pid}"
        )
    return target


def _attach_all(stream: LiveStream, targets: list[Target], args: argparse.Namespace) -> None:
    """Nothing is touched until every process has passed its checks."""
    watch, attacher = Watch(stream, WatchSettings(args.stall_s, stacks=False)), Attacher(stream.request)
    session = watch.session

    def outcome(target: Target, force: bool = False, confirmed: bool = False) -> AttachReply:
        status = session.statuses[target.node]
        watch.turn()
        watch.until(lambda: status.samples or status.problem, CONNECT_TIMEOUT_S)
        attacher.request(session.snapshot.nodes[target.node], target.pid, session.findings, force, confirmed)
        told = ""
        while (reply := attacher.reply(session.snapshot)).state in ("working", "waiting"):
            if reply.text != told:
                print(printable(told := reply.text), flush=True)
            watch.turn(POLL_S)
        return reply

    checked = {target: outcome(target) for target in targets}
    for reply in checked.values():
        for paragraph in reply.text.split("\n\n"):
            print(textwrap.fill(printable(paragraph), 100), end="\n\n")
    risky = any(reply.state == "needs-force" for reply in checked.values())
    if risky and not args.force:
        raise UserError("not attached, since the job could hang; add --force to take that risk")
    wanted = [target for target, reply in checked.items() if reply.state != "attached"]
    if wanted and not args.yes and not _agrees(QUESTIONS["needs-force" if risky else "ready"]):
        raise UserError("not attached")
    for target in wanted:
        # Whoever is asked must have been told of the risk.
        reply = outcome(target, force=args.force and (risky or args.yes), confirmed=True)
        if reply.state != "attached":
            raise UserError(
                f"pid {target.pid} has changed since it was checked, and could now hang; try again"
            )
        print(printable(reply.text), flush=True)


def _agrees(question: str) -> bool:
    try:
        return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
