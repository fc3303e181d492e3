"""Asks a live stream for stacks once, and waits for the answers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from nvtop_py.model.messages import Event, Layout, Sample
from nvtop_py.model.requests import TakeStacks
from nvtop_py.model.stacks import ProcessStacks, Scheduling
from nvtop_py.processes.scheduling import shares_between
from nvtop_py.stacks.rows import ProcessRef, a_few_of_each
from nvtop_py.transport.live import LiveStream

CONNECT_TIMEOUT_S = 12.0  # a little over ssh's own
ANSWER_TIMEOUT_S = 60.0
MAX_PROCESSES = 256
TAKES_NO_REQUESTS = "its collector takes no requests: it is behind 'serve', simulated, or an older version"


class Answers(NamedTuple):
    processes: dict[ProcessRef, ProcessStacks]
    left_out: int  # processes that were not asked, since there are too many
    problems: dict[str, str]  # by node


@dataclass
class _Node:
    layout: Layout = field(default_factory=Layout)
    samples: int = 0
    scheduling: list[tuple[float, dict[int, Scheduling]]] = field(default_factory=list)
    problem: str | None = None

    def members(self, host: str) -> dict[int, ProcessRef]:
        processes = self.layout.processes.processes if self.layout.processes else ()
        ranks = self.layout.ranks.ranks if self.layout.ranks else ()
        members = {p.pid: ProcessRef(host, p.pid, p.rank, p.job) for p in processes if p.resolved}
        # The probe knows a rank's number better than its environment does.
        return members | {r.pid: ProcessRef(host, r.pid, r.rank, r.job) for r in ranks if r.pid in members}

    def kind(self, member: ProcessRef) -> object:
        readings = [(mono_s, rows[member.pid]) for mono_s, rows in self.scheduling if member.pid in rows]
        if len(readings) < 2:
            return member.job, None
        (first_s, first), (last_s, last) = readings[0], readings[-1]
        shares = shares_between(first, last, last_s - first_s)
        return member.job, shares and shares.kind

    def answers(self) -> dict[int, ProcessStacks]:
        return (
            {process.pid: process for process in self.layout.stacks.processes} if self.layout.stacks else {}
        )


def ask_for_stacks(stream: LiveStream, pids: Collection[int], seconds: float, pause: bool) -> Answers:
    """Of the given pids or else of all ranks and GPU processes."""
    nodes = {name: _Node() for name in stream.expected}
    _wait(stream, nodes, CONNECT_TIMEOUT_S, lambda name: nodes[name].samples >= 2)
    found = [member for name, node in nodes.items() for member in _wanted(name, node, pids, len(nodes) == 1)]
    chosen = a_few_of_each(((member, nodes[member.host].kind(member)) for member in found), MAX_PROCESSES)
    asked: dict[str, list[int]] = {name: [] for name in nodes}
    for member in chosen:
        asked[member.host].append(member.pid)
    for name, node in nodes.items():
        if node.layout.stacks and node.layout.stacks.note:
            node.problem = node.layout.stacks.note
        elif asked[name] and not stream.request(
            name, TakeStacks(1, tuple(asked[name]), seconds, pause, True)
        ):
            node.problem = node.problem or TAKES_NO_REQUESTS
    _wait(stream, nodes, ANSWER_TIMEOUT_S, lambda name: nodes[name].answers().keys() >= set(asked[name]))
    answers = {name: node.answers() for name, node in nodes.items()}
    return Answers(
        {member: answers[member.host][member.pid] for member in chosen if member.pid in answers[member.host]},
        len(found) - len(chosen),
        {name: node.problem for name, node in nodes.items() if node.problem},
    )


def _wanted(host: str, node: _Node, pids: Collection[int], only_node: bool) -> list[ProcessRef]:
    """With several nodes, a pid counts only where it is a rank or holds a GPU."""
    members = node.members(host)
    if not pids:
        return list(members.values())
    return [members.get(pid, ProcessRef(host, pid)) for pid in pids if only_node or pid in members]


def _wait(stream: LiveStream, nodes: dict[str, _Node], timeout_s: float, done: Callable[[str], bool]) -> None:
    deadline_s = stream.now_s() + timeout_s
    while awaited := [name for name, node in nodes.items() if not (node.problem or done(name))]:
        if stream.now_s() > deadline_s:
            for name in awaited:
                nodes[name].problem = f"no answer in {timeout_s:g} s"
        for name, message, _ in stream.poll(0.2):
            node = nodes[name]
            if isinstance(message, Layout):
                node.layout = node.layout.updated(message)
            elif isinstance(message, Sample):
                node.samples += 1
                if message.stacks:
                    node.scheduling.append((message.mono_s, {r.pid: r for r in message.stacks.scheduling}))
            elif isinstance(message, Event) and message.kind in ("lost", "ended"):
                node.problem = message.text or "its collector has ended"
