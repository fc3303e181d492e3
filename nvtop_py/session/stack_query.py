"""Asks a live stream for stacks once, and waits for the answers."""

from collections.abc import Collection
from typing import NamedTuple

from nvtop_py.core.grouping import grouped
from nvtop_py.core.snapshot import Node
from nvtop_py.model.requests import TakeStacks
from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.ranks.time_split import thread_shares
from nvtop_py.session.watch import Watch, WatchSettings
from nvtop_py.stacks.rows import ProcessRef, a_few_of_each
from nvtop_py.transport.live import LiveStream

ANSWER_TIMEOUT_S = 60.0
MAX_PROCESSES = 256
TAKES_NO_REQUESTS = "its collector takes no requests: it is behind 'serve', simulated, or an older version"


class Answers(NamedTuple):
    processes: dict[ProcessRef, ProcessStacks]
    left_out: int  # processes that were not asked, since there are too many
    problems: dict[str, str]  # by node


def ask_for_stacks(stream: LiveStream, pids: Collection[int], seconds: float, pause: bool) -> Answers:
    """Takes the stacks of the given pids, or else of all ranks and GPU processes."""
    watch = Watch(stream, WatchSettings(stacks=False))
    watch.await_nodes(samples=2)
    nodes = watch.session.snapshot.nodes
    problems = {name: why for name, node in nodes.items() if (why := node.cause or node.stacks.note)}
    found = [member for node in nodes.values() for member in _wanted(node, pids, len(nodes) == 1)]
    chosen = a_few_of_each(((member, _kind(nodes[member.host], member)) for member in found), MAX_PROCESSES)
    asked = grouped((member.host, member.pid) for member in chosen)
    for name, own in asked.items():
        if name not in problems and not stream.request(name, TakeStacks(1, tuple(own), seconds, pause, True)):
            problems[name] = TAKES_NO_REQUESTS

    def unanswered() -> list[Node]:
        now = watch.session.snapshot.nodes
        return [
            now[name]
            for name, own in asked.items()
            if name not in problems and not now[name].stacks.latest.keys() >= set(own)
        ]

    watch.until(lambda: all(node.problem or node.state == "ended" for node in unanswered()), ANSWER_TIMEOUT_S)
    problems |= {node.name: node.cause or f"no answer in {ANSWER_TIMEOUT_S:g} s" for node in unanswered()}
    answers = {name: node.stacks.latest for name, node in watch.session.snapshot.nodes.items()}
    return Answers(
        {member: answers[member.host][member.pid] for member in chosen if member.pid in answers[member.host]},
        len(found) - len(chosen),
        problems,
    )


def _wanted(node: Node, pids: Collection[int], only_node: bool) -> list[ProcessRef]:
    """With several nodes, a pid counts only where it is a rank or holds a GPU."""
    host, ranks = node.name, node.layout.ranks.ranks if node.layout.ranks else ()
    members = {
        p.pid: ProcessRef(host, p.pid, p.rank, p.job) for p in node.processes.by_pid.values() if p.resolved
    }
    # The probe knows a rank's number better than its environment does.
    members |= {r.pid: ProcessRef(host, r.pid, r.rank, r.job) for r in ranks if r.pid in members}
    if not pids:
        return list(members.values())
    return [members.get(pid, ProcessRef(host, pid)) for pid in pids if only_node or pid in members]


def _kind(node: Node, member: ProcessRef) -> object:
    shares = thread_shares(node, member.pid, whole_run=False)
    return member.job, shares and shares.kind
