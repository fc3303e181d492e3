"""A small node written message by message, for tests of what the viewer makes of links."""

from msgspec import structs

from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuSample, GpuUser, LinkInfo
from nvtop_py.model.messages import Hello, Layout, Sample
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival

GB = 10**9
GAUGES = ("busy_pct", "pcie_width", "pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s")
SWITCHED = ("ssss",) * 4


def _link(number, peer):
    if peer == "-":
        return LinkInfo(number)
    kind, pci = ("switch", None) if peer == "s" else ("gpu", f"pci-{peer}")
    return LinkInfo(number, kind, pci, "3.0", 25e9)


class Story:
    """`wiring` has for each GPU where each link leads: "s" to a switch, a digit to that GPU, "-" nowhere."""

    def __init__(self, wiring=SWITCHED, host="node", session=None, **gpu_fields):
        fields = {"name": "NVIDIA A100-SXM4-80GB", "link_counter": "payload", **gpu_fields}
        self.gpus = [
            GpuInfo(n, f"GPU-{n}", pci=f"pci-{n}", links=tuple(map(_link, range(99), peers)), **fields)
            for n, peers in enumerate(wiring)
        ]
        self.links = [(gpu.index, link.id) for gpu in self.gpus for link in gpu.links]
        self.states = {(g, n): "n" if wiring[g][n] == "-" else "u" for g, n in self.links}
        self.counters = {link: [7 * GB, 9 * GB] for link in self.links}
        self.errors = {link: [0, 0, 0, 0] for link in self.links}
        self.pcie_widths = [None] * len(self.gpus)
        self.pcie_rates = [(None, None)] * len(self.gpus)  # sent and received
        self.unseen = ()  # the GPUs that are busy though the driver lists no process
        self.processes = []
        self.session, self.host = session or Session(), host
        self.now_s = 500.0
        self.boot("first")

    @property
    def node(self):
        return self.session.snapshot.nodes[self.host]

    def boot(self, name):
        self.session.ingest([Arrival(self.host, Hello(1, "0", self.host, name), self.now_s)])

    def start(self, gpus=(0, 1), job="job", each=lambda rank: {}, **fields):
        """One rank on each of the GPUs."""
        for rank, gpu in enumerate(gpus):
            pid = 100 + len(self.processes)
            usual = {
                "job": job,
                "job_certain": True,
                "rank": rank,
                "tuning": {},
                "libraries": ("mpi", "nccl", "ucx"),
            }
            self.processes.append(ProcessInfo(pid, command=("xhpl",), **{**usual, **fields, **each(rank)}))
            self.gpus[gpu] = structs.replace(self.gpus[gpu], users=(GpuUser(pid),))
        return self

    def over_pcie(self, *rates):
        """What each GPU sends and receives over PCIe, in GB/s. A single pair holds for all of them."""
        pairs = rates * len(self.gpus) if len(rates) == 1 else rates
        self.pcie_rates = [(sent * GB, received * GB) for sent, received in pairs]
        return self

    def stop(self):
        self.processes = []
        self.gpus = [structs.replace(gpu, users=()) for gpu in self.gpus]
        return self

    def watch(self, seconds, rate=0, busy_pct=99, received=None):
        """`rate` is sent on each link, or is a function of the GPU and link. So is `received`, else half."""
        layout = Layout(GpuLayout(tuple(self.gpus), GAUGES), ProcessLayout(tuple(self.processes)))
        self.session.ingest([Arrival(self.host, layout, self.now_s)])
        for _ in range(seconds + (not self.node.samples)):
            self.now_s += 1
            for link, counter in self.counters.items():
                moved = int(rate(*link) if callable(rate) else rate) * (self.states[link] == "u")
                back = int(received(*link)) if received else moved // 2
                counter[:] = counter[0] + moved, counter[1] + back
            self.session.ingest(
                [Arrival(self.host, Sample(self.now_s, self.now_s, self._sample(busy_pct)), self.now_s)]
            )
        assert self.node.problem is None
        return self

    def _sample(self, busy_pct):
        per_link = [gpu.link_counter in ("payload", "raw") for gpu in self.gpus]
        return GpuSample(
            mono_s=(self.now_s,) * len(self.gpus),
            gauges=tuple(
                value
                for gpu in self.gpus
                for value in (
                    busy_pct if gpu.users or gpu.index in self.unseen else 0,
                    self.pcie_widths[gpu.index],
                    *self.pcie_rates[gpu.index],
                )
            ),
            link_states="".join(self.states.values()),
            link_bytes=tuple(
                n if per_link[g] else -1 for (g, _), pair in self.counters.items() for n in pair
            ),
            link_total_bytes=tuple(
                sum(self.counters[gpu.index, link.id][side] for link in gpu.links)
                for gpu in self.gpus
                for side in (0, 1)
                if gpu.link_counter == "total"
            ),
            link_raw_bytes=tuple(n * 3 // 2 for pair in self.counters.values() for n in pair),
            link_errors=tuple(n for counts in self.errors.values() for n in counts),
        )

    @property
    def findings(self):
        return {f.id: f for f in self.session.findings if f.id.startswith(("nvlink-", "fabric-"))}
