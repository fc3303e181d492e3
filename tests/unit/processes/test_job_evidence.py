"""Job ids from environments in the shapes that the launchers leave."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvtop_py.collectors.processes.confinement import slurm_job_and_step
from nvtop_py.collectors.processes.job_evidence import JOB_VARIABLES, Evidence, job_evidence
from nvtop_py.model.programs import program_name

ALLOCATION = {"SLURM_JOB_ID": "4417", "SLURM_PROCID": "0"}
PROXY = ["hydra_pmi_proxy", "--control-port", "login1:40113", "--proxy-id"]


def step(number, rank, tasks):
    return {
        **ALLOCATION,
        "SLURM_STEP_ID": str(number),
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(tasks),
    }


def open_mpi(rank, namespace="prterun-login1-812@1", **more):
    return {
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": "16",
        "PMIX_NAMESPACE": namespace,
        **more,
    }


def hydra(rank, **more):
    return {"PMI_RANK": str(rank), "PMI_SIZE": "16", "MPI_LOCALNRANKS": "8", **more}


def mvapich(rank, **more):
    return {"MV2_COMM_WORLD_RANK": str(rank), "MV2_COMM_WORLD_SIZE": "16", "PMI_ID": str(rank), **more}


def torch(rank, address="node01", size=16, **more):
    return {
        "MASTER_ADDR": address,
        "MASTER_PORT": "29500",
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        **more,
    }


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (open_mpi(0, **ALLOCATION), open_mpi(9, **step(3, 0, 2))),
        (hydra(0, **ALLOCATION), hydra(9, **step(3, 1, 2))),
        (hydra(0, I_MPI_HYDRA_UUID="fa2d-66cd"), hydra(9, I_MPI_HYDRA_UUID="fa2d-66cd")),
        (torch(0, **step(3, 0, 2)), torch(9, **step(3, 1, 2))),
        ({**step(3, 0, 16), "PMI_RANK": "0"}, {**step(3, 9, 16), "PMI_RANK": "9"}),
        (mvapich(0, MPIRUN_ID="812", **ALLOCATION), mvapich(9, MPIRUN_ID="812")),
        (mvapich(0, **step(3, 0, 16)), mvapich(9, **step(3, 9, 16))),
    ],
)
def test_ranks_on_two_nodes_name_the_same_job(first, second):
    here, there = job_evidence(first, [*PROXY, "0"], "node01"), job_evidence(second, [*PROXY, "1"], "node02")
    assert here.job == there.job
    assert (here[1:], there[1:]) == ((0, 16, True), (9, 16, True))


def test_two_launches_in_one_allocation_and_one_run_are_two_jobs():
    around = {**ALLOCATION, "NVTOP_PY_RUN": "a1"}
    jobs = [
        job_evidence(open_mpi(0, **around), [], "n").job,
        job_evidence(open_mpi(0, "prterun-login1-907@1", **around), [], "n").job,
        job_evidence(hydra(0, **around), PROXY, "n").job,
        job_evidence(hydra(0, **around), ["--control-port", "login1:35007"], "n").job,
    ]
    assert len(set(jobs)) == 4


def test_open_mpi_4_jobs_with_one_number_differ_by_a_key_that_stays_private():
    keys = ["746bb7f5f3a0258c-257a324231eccd72", "0f6bb7f5f3a0258c-aa7a324231eccd72"]
    jobs = [
        job_evidence(open_mpi(0, "1093", OMPI_MCA_orte_precondition_transports=key), [], "n").job
        for key in keys
    ]
    assert jobs[0] != jobs[1]
    assert "257a" not in jobs[0]


def test_the_same_loopback_port_on_two_nodes_is_two_jobs():
    environment = torch(0, "127.0.0.1")
    assert job_evidence(environment, [], "node01").job != job_evidence(environment, [], "node02").job


def test_torchrun_below_mpirun_gives_the_ranks_but_a_script_that_copies_numbers_does_not():
    assert job_evidence(torch(11, TORCHELASTIC_RUN_ID="none", **open_mpi(1)), [], "n").rank == 11
    assert job_evidence(torch(1, **open_mpi(1)), [], "n") == job_evidence(open_mpi(1), [], "n")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"RANK": "3"}, None),
        (ALLOCATION, Evidence("slurm:4417")),
        (step(4294967290, 0, 4), Evidence("slurm:4417")),
        (step(2, 0, 1), Evidence("slurm:4417.2")),
        (step(2, 5, 8), Evidence("slurm:4417.2", 5, 8, certain=False)),
        ({**ALLOCATION, "NVTOP_PY_RUN": "a1"}, Evidence("run:a1")),
        ({"MASTER_ADDR": "node01", "MASTER_PORT": "1234"}, Evidence("torch:node01:1234")),
    ],
)
def test_sharing_a_step_or_a_run_is_no_proof_of_ranks(environment, expected):
    assert job_evidence(environment, [], "n") == expected


@pytest.mark.parametrize(("application", "job"), [("4417.2", "slurm:4417.2"), ("a7c1", "pals:a7c1")])
def test_the_variables_of_pals_name_a_slurm_step_if_slurm_set_them(application, job):
    environment = {**step(2, 5, 8), "PALS_APID": application, "PALS_RANKID": "5", "PMI_SIZE": "8"}
    assert job_evidence(environment, [], "n") == Evidence(job, 5, 8, certain=True)


SCOPE = "/system.slice/slurmstepd.scope"
BY_SLUID = f"{SCOPE}/sEKNKTV3WPV500/step_0/user/task_1"


@pytest.mark.parametrize(
    ("cgroup", "environment", "stepd_title", "expected"),
    [
        ("/slurm/uid_1000/job_7/step_3/task_0", {}, "", ("7", "3")),
        (f"{SCOPE}/job_7/step_batch/user/task_0", {"SLURM_JOB_ID": "8"}, "", ("7", None)),
        (BY_SLUID, {"SLURM_JOB_ID": "7"}, "", ("7", "0")),
        (BY_SLUID, {}, "slurmstepd: [7.0]", ("7", "0")),
        (BY_SLUID, {}, "", ("sEKNKTV3WPV500", "0")),
        (f"{SCOPE}/system", {}, "", (None, None)),
        ("/user.slice", {"SLURM_JOB_ID": "7"}, "", ("7", None)),
    ],
)
def test_a_slurm_job_and_step_are_found_in_each_layout_of_cgroups(cgroup, environment, stepd_title, expected):
    assert slurm_job_and_step(cgroup, environment, stepd_title) == expected


@given(
    st.dictionaries(st.sampled_from(JOB_VARIABLES), st.text() | st.integers().map(str)), st.lists(st.text())
)
def test_any_environment_gives_a_short_plain_id_and_numbers_that_fit_a_message(environment, launcher):
    if evidence := job_evidence(environment, launcher, "n"):
        assert evidence.job.isascii() and evidence.job.isprintable() and len(evidence.job) < 120
        assert all(number is None or 0 <= number < 2**63 for number in evidence[1:3])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/opt/hpl/xhpl HPL.dat", "xhpl"),
        ("/usr/bin/python3.12 -u -X dev src/train.py --lr 1", "train.py"),
        ("python -m mpi4py solver.py", "solver.py"),
        ("python -m vllm.entrypoints.api", "vllm.entrypoints.api"),
        ("python -c pass", "python"),
    ],
)
def test_a_program_is_named_by_its_script_rather_than_its_interpreter(command, name):
    assert program_name(command.split()) == name
