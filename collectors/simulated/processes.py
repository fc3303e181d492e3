"""The ranks of a simulated node as processes."""

from msgspec import structs

from nvtop_py.collectors.simulated.scenarios import FIRST_PID, HPL_TUNING, JOB, Scenario
from nvtop_py.collectors.simulated.source import SimulatedSource
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.processes import ProcessInfo, ProcessLayout, ProcessSample

_AGE_S = 2530  # how long the job has run when the simulation begins
_CORES_PER_RANK = 4
_GIB = 2**30
_MPI_LIBRARIES = ("mpi", "uct_cuda", "cuda")


class SimulatedProcesses(SimulatedSource):
    def __init__(self, scenario: Scenario, as_ranks: bool = True) -> None:
        """`as_ranks` is False when real ranks are shown too, so that these are not counted as ranks."""
        super().__init__(scenario)
        self._as_ranks = as_ranks
        self._layout: ProcessLayout | None = None

    def read(self, tick: Moment) -> Reading:
        indices = range(self._scenario.processes)
        first = self._layout is None
        if self._layout is None:
            self._layout = ProcessLayout(
                tuple(self._process(n, round(tick.wall_s) - _AGE_S) for n in indices)
            )
        self._advance(tick)
        age_s = _AGE_S + self._age_s
        # Waiting ranks spin, so every rank keeps a core busy in every scenario.
        cpu_ms = tuple(int(age_s * (1000 + 7 * (n % 5))) for n in indices)
        usage = tuple(value for n in indices for value in _usage(n, age_s)) if tick.tables or first else None
        return Reading(self._layout, ProcessSample(cpu_ms, usage, "R" * len(indices) if usage else ""))

    def _process(self, index: int, started_wall_s: float) -> ProcessInfo:
        scenario = self._scenario
        python = scenario.program[0].startswith("python")
        process = ProcessInfo(
            pid=FIRST_PID + index,
            start_ticks=100_000 + index,
            user="demo",
            command=scenario.program,
            started_wall_s=started_wall_s,
            ancestors=((FIRST_PID - 1, "slurmstepd"),),
            job=JOB,
            job_certain=True,
            rank=scenario.node * scenario.ranks + index if self._as_ranks else None,
            size=scenario.nodes * scenario.ranks,
            cores=tuple(range(index * _CORES_PER_RANK, (index + 1) * _CORES_PER_RANK)),
            tuning=scenario.tuning,
            libraries=("mpi", "nccl", "cuda") if python else _MPI_LIBRARIES,
            mpi_probe="ours",
            cuda_probe="ours",
            gpus_held=(scenario.gpu_uuid(index % scenario.gpus),) if scenario.gpus else (),
            cgroup="/slurm/job_4417/step_0",
            gpus_allowed=scenario.gpus,
            ipc_namespace="4026531839",
            shm_device="0:26",
            container=scenario.container,
            slurm_job="4417",
        )
        if index < scenario.ranks:
            return process
        return structs.replace(
            process,
            command=("xhpl",),
            job="slurm:4421.0",
            rank=None,
            size=scenario.hpl_gpus,
            tuning=HPL_TUNING,
            libraries=_MPI_LIBRARIES,
            cgroup="/slurm/job_4421/step_0",
            slurm_job="4421",
        )


def _usage(index: int, age_s: float) -> tuple[int, ...]:
    resident, virtual = 6 * _GIB + index % 8 * 2**26, 96 * _GIB
    written = 0 if index else int(age_s) * 2_000_000
    return 12, resident, resident + 2**28, virtual, virtual, int(age_s) * 40_000_000, written
