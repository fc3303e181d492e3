"""A job written tick by tick, for tests of what the viewer makes of ranks."""

from nvtop_py.model import UNKNOWN
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.model.ranks import NO_CALL, NO_GROUP, NO_PEER, RankGroup, RankInfo, RankLayout, RankSample
from nvtop_py.ranks.rows import job_rows
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival

FUNCTIONS = ("Allreduce", "Barrier", "Recv", "Send", "Sendrecv", "Irecv", "Isend", "Waitall", "Test", "Init")
COLLECTIVES = FUNCTIONS[:2]


class JobStory:
    """Set what each rank does, by its number, and then `watch`."""

    def __init__(self, per_node, nodes=1, source="probe", size=None, job="job", programs=None, session=None):
        ranks = range(per_node * nodes)
        self.session = session or Session()
        self.now_s = self.session.now_s
        self.hosts = {f"{job}-node{n}": ranks[n * per_node : (n + 1) * per_node] for n in range(nodes)}
        self.silent = set()
        self.mpi, self.wait = [0.05 for _ in ranks], [0.01 for _ in ranks]
        self.states = ["r" for _ in ranks]
        self.habits = [{"Allreduce": 100} for _ in ranks]  # calls a second
        self._source = source
        self._stuck = {}
        self._times = [[0, 0, 0] for _ in ranks]
        self._calls = [dict.fromkeys(FUNCTIONS, 0) for _ in ranks]
        for host, own in self.hosts.items():
            infos = (
                RankInfo(job, r, size or len(ranks), 100 + r, 0, programs[r] if programs else "app", source)
                for r in own
            )
            layout = RankLayout(tuple(infos), FUNCTIONS, (RankGroup(job, 1, (0, size or len(ranks), 1)),))
            self.session.ingest([Arrival(host, Layout(ranks=layout), self.now_s)])
        self._send()

    def waits(self, ranks, mpi, wait):
        for rank in ranks:
            self.mpi[rank], self.wait[rank] = mpi, wait
        return self

    def stand(self, ranks, function, peer=lambda rank: NO_PEER):
        for rank in ranks:
            self._stuck[rank] = (function, self.now_s, peer(rank))
            self.habits[rank] = {}
        return self.waits(ranks, 1, 1)

    def go_on(self):
        for rank in self._stuck:
            self.habits[rank] = {"Allreduce": 100}
        stuck, self._stuck = self._stuck, {}
        return self.waits(stuck, 0.05, 0.01)

    def watch(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            for rank, times in enumerate(self._times):
                for column, share in enumerate((1, self.mpi[rank], self.wait[rank])):
                    times[column] += round(share * 1e6) * (self.states[rank] == "r")
                for name, calls in self.habits[rank].items():
                    self._calls[rank][name] += calls
            self._send()
        return self

    def _call(self, rank):
        if rank not in self._stuck:
            return NO_CALL, 0, NO_PEER, NO_GROUP, 0, 0
        name, since_s, peer = self._stuck[rank]
        team = (0, 9) if name in COLLECTIVES else (NO_GROUP, 0)
        return FUNCTIONS.index(name), int((self.now_s - since_s) * 1e6), peer, *team, 0

    def _sample(self, own):
        states = "".join(self.states[rank] for rank in own)
        if self._source != "probe":
            return RankSample(states, tuple(v for rank in own for v in (*self._times[rank][:2], UNKNOWN)))
        return RankSample(
            states,
            tuple(value for rank in own for value in self._times[rank]),
            tuple(value for rank in own for value in self._call(rank)),
            functions=tuple(value for row in self._function_rows(own) for value in row),
        )

    def _function_rows(self, own):
        for place, rank in enumerate(own):
            made = {name: calls for name, calls in self._calls[rank].items() if calls}
            for name, calls in made.items():
                yield place, FUNCTIONS.index(name), calls, self._times[rank][1] // len(made), 0

    def _send(self):
        for host, own in self.hosts.items():
            if host not in self.silent:
                self.session.ingest(
                    [Arrival(host, Sample(self.now_s, self.now_s, ranks=self._sample(own)), self.now_s)]
                )
                assert self.session.troubles == []
        self.session.ingest((), self.now_s)

    @property
    def row(self):
        (row,) = job_rows(self.session.snapshot)
        return row

    @property
    def findings(self):
        return {f.id: f for f in self.session.findings if f.id.startswith(("rank", "mpi"))}
