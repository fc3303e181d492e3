"""The situations that a simulated node can show."""

import math

from msgspec import Struct

FIRST_PID = 41_000  # the process of a node's n-th rank has pid FIRST_PID + n
JOB = "slurm:4417.0"
HPL_TUNING = {"UCX_TLS": "sm,self,cuda_copy"}  # it lacks cuda_ipc, the transport that uses NVLink
SLOW_PACE = 0.8  # of a job that has slowed


class Scenario(Struct, frozen=True):
    summary: str
    program: tuple[str, ...] = ("python", "train.py")
    gpus: int = 8
    links: int = 18  # 18 makes the GPUs H100s; 12 makes them A100s, which have no GPM
    ranks: int = 8  # on each node; the n-th uses GPU n modulo `gpus`
    nodes: int = 1
    node: int = 0  # which of the nodes this is
    links_idle: bool = False
    failed_link: tuple[int, int] | None = None  # GPU, link
    underfilled_gpu: int | None = None
    slow_rank: int | None = None
    absent_rank: int | None = None  # it stops arriving at collectives, so the job hangs
    nccl: bool = False  # the ranks call NCCL, and no MPI
    tuning: dict[str, str] = {}
    container: str | None = None
    stacks: bool = False  # they show why the slow rank is late, and where the absent one is
    hpl_gpus: int = 0  # so many GPUs after the ranks' run HPL as a second job, whose links are idle
    slows_after_s: float = math.inf  # from then on, each step of every rank has more to do on the host

    @property
    def steps_per_s(self) -> int:
        return 4 if self.nccl else 12

    def pace_at(self, age_s: float) -> float:
        return SLOW_PACE if age_s > self.slows_after_s else 1.0

    def worked_s(self, age_s: float) -> float:
        """Returns how long the job would have taken at full speed to get as far as it is at this age."""
        return age_s - (1 - SLOW_PACE) * max(age_s - self.slows_after_s, 0)

    @property
    def processes(self) -> int:
        """Returns the ranks, and then those of the second job."""
        return self.ranks + self.hpl_gpus

    def gpu_uuid(self, index: int) -> str:
        return f"GPU-simulated-{self.node:04}-{index:02}"


SCENARIOS = {
    "tour": Scenario(
        "idle links, an underfilled GPU and a late rank of a real MPI job, each with its cause",
        ranks=6,
        hpl_gpus=2,
        underfilled_gpu=2,
        slow_rank=3,
        stacks=True,
    ),
    "underfilled": Scenario("one underfilled GPU, and one slow rank", underfilled_gpu=2, slow_rank=3),
    "healthy": Scenario("a training job with nothing wrong"),
    "hpl": Scenario(
        "HPL in a container on a DGX A100, with every link idle",
        program=("xhpl",),
        links=12,
        links_idle=True,
        tuning=HPL_TUNING,
        container="docker:3f9c1a7be2d0",
    ),
    "failed-link": Scenario("one NVLink is down", failed_link=(1, 3)),
    "straggler": Scenario("seven ranks wait for the eighth", slow_rank=5),
    # It slows just after a profile, which must be wholly of the good times.
    "slowdown": Scenario(
        "after 21 s a job slows by a fifth; 16 s later a finding says why", slows_after_s=21, stacks=True
    ),
    "hang": Scenario("one rank never reaches an Allreduce", absent_rank=6, stacks=True),
    "nccl": Scenario("tensor- and data-parallel NCCL groups with one slow rank", slow_rank=5, nccl=True),
    "nccl-hang": Scenario("one rank never enters an NCCL AllReduce", absent_rank=6, nccl=True),
}
