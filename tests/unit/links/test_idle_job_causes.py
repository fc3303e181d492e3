"""A cause of idle links is given only where a loaded library would act on it."""

import pytest

from nvtop_py.links.idle_causes import isolation_causes, mpi_build_causes, setting_causes
from nvtop_py.model.processes import ProcessInfo


def rank(libraries, tuning=None, program="app", **fields):
    return ProcessInfo(
        7, command=(program,), libraries=tuple(libraries.split()), tuning=tuning or {}, **fields
    )


@pytest.mark.parametrize(
    ("setting", "read_by", "not_read_by"),
    [
        ("NCCL_P2P_DISABLE=1", "nccl", "mpi uct_cuda"),
        ("NCCL_P2P_LEVEL=LOC", "torch", "mpi nvshmem"),
        ("UCX_TLS=tcp", "mpi ucx", "mpi nccl"),
        ("NVSHMEM_DISABLE_P2P=true", "nvshmem", "nccl"),
        ("MPICH_GPU_IPC_ENABLED=0", "mpi cray_mpi cray_gtl", "mpi openmpi"),
        ("MPICH_GPU_SUPPORT_ENABLED=0", "mpi", "nccl"),
        ("MV2_USE_CUDA=0", "mpi mvapich", "mpi cray_mpi"),
        ("MV2_CUDA_IPC=0", "mpi", "mpi openmpi"),
        ("MPIR_CVAR_ENABLE_GPU=0", "mpi", "mpi openmpi"),
        ("I_MPI_OFFLOAD=0", "mpi", "mpi mvapich"),
        ("OMPI_MCA_opal_cuda_support=false", "mpi openmpi", "mpi cray_mpi"),
        ("OMPI_MCA_btl_smcuda_use_cuda_ipc=0", "mpi smcuda", "mpi uct_cuda"),
    ],
)
def test_a_setting_is_a_cause_only_with_the_library_that_reads_it(setting, read_by, not_read_by):
    tuning = dict([setting.split("=")])
    assert [cause.brief for cause in setting_causes([rank(read_by, tuning)] * 2)] == [setting]
    assert list(setting_causes([rank(not_read_by, tuning)])) == []


def test_hpls_setting_is_no_cause_in_another_program():
    tuning = {"HPL_P2P_AS_BCAST": "3"}
    assert [len(list(setting_causes([rank("mpi", tuning, name)]))) for name in ("xhpl", "gmx")] == [1, 0]


@pytest.mark.parametrize(
    ("name", "causes", "harmless"),
    [
        ("NCCL_P2P_DISABLE", ["01", "+1", "1x"], ["2", "-1", "10", "true"]),
        ("NCCL_P2P_LEVEL", ["00", "0x0"], ["loc", "LOC # why", "+0", "1", ""]),
        ("UCX_TLS", ["rc,CUDA", "^\\cuda_ipc"], ["sm,\\cuda_ipc", "^CUDA", ""]),
        ("NVSHMEM_DISABLE_P2P", ["1", ""], ["0", "false", "No"]),
        ("MPICH_GPU_IPC_ENABLED", ["0"], ["1"]),
    ],
)
def test_a_value_is_read_as_its_library_reads_it(name, causes, harmless):
    blamed = [v for v in causes + harmless if list(setting_causes([rank("mpi nccl ucx nvshmem", {name: v})]))]
    assert blamed == causes


def test_ucx_conf_counts_unless_the_environment_or_an_earlier_file_overrides_it():
    site = {"/etc/ucx/ucx.conf": {"UCX_TLS": "rc,sm"}}
    [cause] = setting_causes([rank("ucx", ucx_files=site)])
    assert cause.seen == "UCX_TLS=rc,sm is set in /etc/ucx/ucx.conf."
    assert list(setting_causes([rank("ucx", {"UCX_TLS": "all"}, ucx_files=site)])) == []
    assert list(setting_causes([rank("ucx", ucx_files={"./ucx.conf": {"UCX_TLS": "cuda"}} | site)])) == []


@pytest.mark.parametrize(
    ("libraries", "differing", "quoted"),
    [
        ("nccl", "shm_device", "2 different /dev/shm mounts"),
        ("nccl", "host_name", "2 different host names"),
        ("nccl", "ipc_namespace", None),
        ("nccl", "pid_namespace", None),
        ("mpi ucx", "pid_namespace", "2 different PID namespaces"),
        ("mpi ucx", "host_name", None),
    ],
)
def test_containers_part_the_ranks_only_by_what_their_library_compares(libraries, differing, quoted):
    causes = isolation_causes([rank(libraries, **{differing: value}) for value in "ab"])
    assert [quoted in cause.seen for cause in causes] == ([True] if quoted else [])


def test_nccl_hostid_takes_the_place_of_the_host_name():
    same = [rank("nccl", {"NCCL_HOSTID": "node"}, host_name=name) for name in "ab"]
    assert list(isolation_causes(same)) == []
    [cause] = isolation_causes([rank("nccl", {"NCCL_HOSTID": name}) for name in "ab"])
    assert cause.brief == "the ranks differ in NCCL_HOSTID"


def test_an_mpi_with_gpu_support_of_its_own_is_not_said_to_lack_it():
    ranks = [rank("mpi"), rank("mpi cray_mpi cray_gtl"), rank("mpi", {"MV2_USE_CUDA": "1"})]
    assert [len(list(mpi_build_causes([one]))) for one in ranks] == [1, 0, 0]
