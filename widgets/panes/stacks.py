"""The Stacks pane: where the ranks are, with equal stacks merged and the odd ones first."""

from collections.abc import Sequence
from itertools import groupby

from nvtop_py.core.errors import UserError
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import duration, percent, plural
from nvtop_py.model.stacks import ProcessStacks, Stack
from nvtop_py.processes.jobs import job_id_of
from nvtop_py.ranks.rows import job_rows
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.rows import (
    Group,
    ProcessRef,
    group_heading,
    group_lines,
    merge,
    stack_text,
)
from nvtop_py.widgets.base.page import UNWRAPPED, Page, unwrapped_text
from nvtop_py.widgets.base.pane import Copy, Key, Scene, Shell
from nvtop_py.widgets.base.text import Line, line_of, sentence, wrapped

MAX_PROCESSES = 64
MAX_PLACES = 8
PAUSE_WARNING = "That can make a system call fail with EINTR."


def _everyone(snapshot: Snapshot) -> list[ProcessRef]:
    """Returns a few ranks of each kind of every job, then the other processes that hold a GPU."""
    jobs = job_rows(snapshot)
    ranks = [
        job_stacks.ref_of(job, i) for job in jobs for i in job_stacks.representatives(job, MAX_PROCESSES)
    ]
    ranked = {job.id for job in jobs}
    others = [
        ProcessRef(node.name, process.pid, None, job_id_of(node.name, process))
        for node in snapshot.ordered
        if "processes" not in node.simulated
        for process in node.processes.layout.processes
        if process.resolved and process.job not in ranked
    ]
    return ranks + others[:MAX_PROCESSES]


class StacksPane(Page):
    name = "Stacks"
    hotkey = "s"

    def __init__(self, shell: Shell) -> None:
        super().__init__(shell)
        self._only: ProcessRef | None = None
        self._snapshot: Snapshot | None = None
        self._sampled: dict[ProcessRef, ProcessStacks] = {}
        self._age_s = 0.0
        self._request: int | None = None  # the one whose answer is awaited
        self._refusal = ""

    def open(self, snapshot: Snapshot, only: ProcessRef | None = None) -> None:
        """Shows one process or all, and asks for their stacks."""
        self._snapshot, self._only, self.view.top = snapshot, only, 0
        self._ask()

    def _ask(self, pause: bool = False) -> None:
        assert self._snapshot
        processes = [self._only] if self._only else _everyone(self._snapshot)
        self._request, self._refusal = None, "" if processes else "No rank or GPU process is running."
        try:
            self._request = self.shell.take_stacks(processes, pause) if processes else None
        except UserError as error:
            self._refusal = str(error)

    def update(self, scene: Scene) -> None:
        snapshot = self._snapshot = scene.snapshot
        if self._only:
            process = snapshot.nodes[self._only.host].stacks.latest.get(self._only.pid)
            self._sampled = {self._only: process} if process else {}
        else:
            self._sampled = {
                ProcessRef(node.name, pid, None, job_id_of(node.name, node.processes.by_pid[pid])): process
                for node in snapshot.ordered
                for pid, process in node.stacks.latest.items()
                if pid in node.processes.by_pid
            }
            for job in job_rows(snapshot):
                for index, process in job_stacks.latest_stacks(job, max_age_s=float("inf")).items():
                    ref = job_stacks.ref_of(job, index)
                    self._sampled.pop(ref._replace(rank=None), None)
                    self._sampled[ref] = process
        ages_s = ((snapshot.nodes[ref.host].wall_s or 0) - p.wall_s for ref, p in self._sampled.items())
        self._age_s = max(ages_s, default=0)
        if any(process.request >= (self._request or 0) for process in self._sampled.values()):
            self._request = None

    def title(self) -> str:
        if self._request is not None:
            return "sampling…"
        taken = f"taken {duration(max(round(self._age_s), 1))} ago"
        return f"{plural(len(self._sampled), 'process', 'processes')} · {taken}" if self._sampled else ""

    def lines(self, width: int) -> list[Line]:
        return ([*wrapped(self._refusal, width, "dim"), []] if self._refusal else []) + self._stacks(width)

    def copy(self) -> Copy:
        return Copy("the stacks", unwrapped_text(self._stacks(UNWRAPPED)))

    def _stacks(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for job, own in groupby(merge(self._sampled), key=lambda group: group.members[0].job):
            groups = list(own)
            lines += wrapped(f"{groups[-1].program or 'A job'} ({job})", width, "heading")
            for group in groups:
                lines += _group_lines(group, width, odd=len(group.members) < len(groups[-1].members))
            lines.append([])
        process = self._sampled.get(self._only) if self._only else None
        if process and not process.standing:
            lines += _places("Where its time goes", process.stacks)
        if process:
            lines += _places("Its DataLoader's worker", process.worker_stacks)
        return lines

    def keys(self) -> Sequence[Key]:
        def pause() -> None:
            self.shell.confirm(f"{PAUSE_WARNING} Pause where it is needed?", lambda: self._ask(pause=True))

        return [
            Key("r enter", "again", "take the stacks again; that pauses nothing", self._ask),
            Key(
                "D",
                "pause",
                f"complete native stacks by stopping each thread for a moment. {PAUSE_WARNING}",
                pause,
            ),
            *super().keys(),
        ]


def _group_lines(group: Group, width: int, odd: bool) -> list[Line]:
    lines = wrapped(group_heading(group), width, "warning" if odd else "strong", "  ")
    for depth, text, minor in group_lines(group):
        lines += wrapped(text, width, "dim" if minor else "plain", "  " * (depth + 1))
    return lines + [line for note in group.notes for line in wrapped(sentence(note), width, "dim", "      ")]


def _places(title: str, stacks: Sequence[Stack]) -> list[Line]:
    if not stacks:
        return []
    rows = (f"{percent(100 * stack.share):>5}  {stack_text(stack.frames)}" for stack in stacks[:MAX_PLACES])
    return [line_of(title, "heading"), *map(line_of, rows), []]
