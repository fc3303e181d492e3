"""Leaves other users' processes, jobs, kernels, stacks, marks and output out of a recording as it is read."""

from collections.abc import Collection, Iterable, Iterator
from itertools import compress

from msgspec import structs

from nvtop_py.model.kernels import KernelLayout, KernelSample
from nvtop_py.model.messages import Event, Hello, Layout, Message, Sample
from nvtop_py.model.processes import USAGE, ProcessLayout, ProcessSample
from nvtop_py.model.ranks import HIDDEN_JOB, RankLayout, base_job
from nvtop_py.transport.stream import Arrival


def of_users(arrivals: Iterable[Arrival], users: Collection[str]) -> Iterator[Arrival]:
    filters: dict[str, _NodeFilter] = {}
    runs: set[str | None] = set()  # those that the chosen users are known to have started
    unclaimed: dict[str | None, Arrival] = {}  # the starts of runs that name no user, as older ones do
    for arrival in arrivals:
        node, message, viewer_s = arrival
        if node not in filters:
            filters[node] = _NodeFilter(users, runs)
        if kept := filters[node].apply(message):
            for run in runs & unclaimed.keys() if unclaimed else ():
                yield unclaimed.pop(run)._replace(viewer_s=viewer_s)
            yield Arrival(node, kept, viewer_s)
        elif isinstance(message, Event) and message.kind == "start" and not message.user:
            unclaimed[message.run] = arrival


class _NodeFilter:
    """What names no user stays hidden until a process of a chosen user shows that it is theirs."""

    def __init__(self, users: Collection[str], runs: set[str | None]) -> None:
        self._users = users
        self._runs = runs
        self._whole = Layout()
        self._pids: set[int] = set()
        self._jobs: set[str | None] = set()
        self._kept_processes: list[bool] = []
        self._entry_indices: dict[int, int] = {}  # from the whole kernel layout to ours

    def apply(self, message: Message) -> Message | None:
        if isinstance(message, Hello):
            return structs.replace(message, users=tuple(self._users))
        if isinstance(message, Layout):
            return self._layout(message)
        if isinstance(message, Sample):
            return structs.replace(
                message,
                processes=message.processes and self._process_sample(message.processes),
                kernels=message.kernels and self._kernel_sample(message.kernels),
            )
        return None if self._is_anothers(message) else message

    def _is_anothers(self, event: Event) -> bool:
        if event.user:
            return event.user not in self._users
        if event.kind in ("start", "signal", "exit", "output"):
            return event.run not in self._runs
        return event.kind == "findings" or (event.kind == "mark" and event.code not in self._pids)

    def _layout(self, layout: Layout) -> Layout:
        self._whole = self._whole.updated(layout)
        if layout.processes:
            processes = layout.processes.processes
            self._kept_processes = [process.user in self._users for process in processes]
            own = tuple(compress(processes, self._kept_processes))
            self._pids = self._pids - {process.pid for process in processes} | {
                process.pid for process in own
            }
            self._jobs.update(process.job for process in own)
            self._runs.update(process.run for process in own if process.run)
            layout = structs.replace(
                self._whole, processes=ProcessLayout(own), gpus=layout.gpus, host=layout.host
            )
        stacks = layout.stacks and structs.replace(
            layout.stacks, processes=tuple(each for each in layout.stacks.processes if each.pid in self._pids)
        )
        return structs.replace(
            layout,
            ranks=layout.ranks and self._rank_layout(layout.ranks),
            kernels=layout.kernels and self._kernel_layout(layout.kernels),
            stacks=stacks,
        )

    def _rank_layout(self, layout: RankLayout) -> RankLayout:
        """Many tables go by a rank's index, so the ranks stay, under a job's name that the store hides."""
        # A short job can end between two listings of the processes.
        self._jobs.update(base_job(info.job) for info in layout.ranks if info.user in self._users)

        def name(job: str) -> str:
            return job if base_job(job) in self._jobs else HIDDEN_JOB + job

        return structs.replace(
            layout,
            ranks=tuple(structs.replace(info, job=name(info.job)) for info in layout.ranks),
            teams=tuple(structs.replace(group, job=name(group.job)) for group in layout.teams),
            nccl_notes=tuple(note for note in layout.nccl_notes if base_job(note[0]) in self._jobs),
            nccl_logs=tuple(log for log in layout.nccl_logs if log.job in self._jobs),
        )

    def _kernel_layout(self, layout: KernelLayout) -> KernelLayout:
        """The traces stay, since a GPU's bound on its SM activity needs all of them."""
        own = {
            index
            for index, trace in enumerate(layout.traces)
            if (trace.user in self._users if trace.user else trace.pid in self._pids)
        }
        kept = [index for index, entry in enumerate(layout.entries) if entry.trace in own]
        self._entry_indices = {old: new for new, old in enumerate(kept)}
        return structs.replace(layout, entries=tuple(layout.entries[index] for index in kept))

    def _process_sample(self, sample: ProcessSample) -> ProcessSample:
        in_usage = (kept for kept in self._kept_processes for _ in USAGE)
        return ProcessSample(
            tuple(compress(sample.cpu_ms, self._kept_processes)),
            sample.usage and tuple(compress(sample.usage, in_usage)),
            "".join(compress(sample.states, self._kept_processes)),
        )

    def _kernel_sample(self, sample: KernelSample) -> KernelSample:
        return structs.replace(
            sample, counts=self._own_rows(sample.counts, 4), running=self._own_rows(sample.running, 2)
        )

    def _own_rows(self, table: tuple[int, ...], width: int) -> tuple[int, ...]:
        """Each row begins with the index of its entry."""
        rows = (table[start : start + width] for start in range(0, len(table), width))
        return tuple(
            value
            for entry, *rest in rows
            if entry in self._entry_indices
            for value in (self._entry_indices[entry], *rest)
        )
