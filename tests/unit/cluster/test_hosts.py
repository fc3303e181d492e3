import socket

import pytest

from nvtop_py.core.errors import UserError
from nvtop_py.transport.hosts import chosen_hosts, expand, launcher_hosts, read_host_file
from nvtop_py.transport.nodes import NodeChoice, open_stream, with_nodes_of
from tests.support.stream_watch import parsed

HERE = socket.gethostname().split(".")[0]


@pytest.fixture(autouse=True)
def outside_any_allocation(monkeypatch):
    for name in (
        "SLURM_JOB_ID",
        "SLURM_JOB_NODELIST",
        "PBS_NODEFILE",
        "LSB_DJOB_HOSTFILE",
        "HYDRA_HOST_FILE",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node[08-10]", "node08 node09 node10"),
        ("b,a[1,3], c", "b a1 a3 c"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("a:4,b:4,a:4", "a b"),
        ("me@gpu-[1-2].lab", "me@gpu-1.lab me@gpu-2.lab"),
        ("10.0.0.[9-10]:2", "10.0.0.9 10.0.0.10"),
        ("fe80::1,pod/trainer-0", "fe80::1 pod/trainer-0"),
    ],
)
def test_a_host_list_is_expanded_in_the_order_given(text, hosts):
    assert expand(text) == hosts.split()


@pytest.mark.parametrize("text", ["node[01-", "node[8-1]", "-v", "a;b", "$(a)", "a[]", "nöde", "n[a-c]"])
def test_what_is_no_host_is_refused(text):
    with pytest.raises(UserError, match="is no host"):
        expand(text)


@pytest.mark.parametrize("text", ["n[1-99999999999]", "a[1-999]b[1-999]c[1-999]", "a[1-5000],b[1-5000]"])
def test_a_range_past_the_limit_is_refused_without_being_written_out(text):
    with pytest.raises(UserError, match="limit of 8,192 hosts"):
        expand(text)


@pytest.mark.parametrize(
    "text",
    [
        "a1\na2\n",
        "a1\na1\na2\na2",
        "# the rack\n\n  a1   slots=4 max_slots=8  # first\n\ta2\tslots = 4\n#a3 slots=4\n",
        "a1:4\na2:4 ifhn=a2-ib\n",
        "a1:4:ifhn=ib0\na2 : 4\n",
        "a1 4 all.q@a1 UNDEFINED\na2 4 all.q@a2 UNDEFINED\n",
        "rank 0=a1 slot=0\nrank 1=a2 slot=0:1-2\n",
        "a[1-2] slots=8\n",
        "a1, a2,\n",
        "a1 a2\n",
        "a1 4 a2 4\n",
        "a1,4\na2,4.0\n",
        "      4 a1\n     12 a2\n",
        "a1*4\na2*4\n",
        "a1/0\na1/1\na2/0*4\n",
        "a1:2:mlx5_0\na2:2:mlx5_0:1\n",
        "a1 binding=user:0,1\na2:mlx5_1\n",
        "a1\u00a0slots=2\ra2\r",
    ],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_host_files_read_alike_however_they_are_typed_and_saved(tmp_path, text, encoding, newline):
    (tmp_path / "hosts").write_bytes(text.replace("\n", newline).encode(encoding))
    assert chosen_hosts([str(tmp_path / "hosts")], []) == ["a1", "a2"]


@pytest.mark.parametrize("name", ["localhost slots=2", "127.0.0.1:2", "::1", "192.0.2.7", HERE])
def test_this_machine_in_a_host_file_has_its_own_name_however_it_is_written(tmp_path, monkeypatch, name):
    monkeypatch.setattr("nvtop_py.transport.hosts._own_addresses", lambda: {"192.0.2.7"})
    (tmp_path / "hosts").write_text(f"{name}\n192.0.2.8\n")
    assert read_host_file(str(tmp_path / "hosts")) == [HERE, "192.0.2.8"]


@pytest.mark.parametrize(
    "line",
    [
        "n1 ib bigmem",
        "n1 np=8 ib",
        "n1 slots=4 n2 slots=4",
        "n1 slots=4,n2 slots=4",
        "n1 4 n2",
        "n1:4:n2:4",
        "4",
        "NODELIST   NODES PARTITION STATE",
        "HOSTNAMES",
        "host,slots",
        "n1 1 batch* idle",
        "n1 1 batch idle",
        "127.0.0.1\tlocalhost",
        "10.0.0.1 n1.lab n1",
        "10.0.0.0/24",
        "Host n1",
    ],
)
def test_a_line_that_could_be_misread_is_refused_by_its_number(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a1\na1\n{line}\na2\n")
    with pytest.raises(UserError, match="hosts, line 3: "):
        read_host_file(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"# none\n", "names no host"), (b"a1\n\x7fELF\x02\n", "line 2"), (None, "No such file")],
)
def test_a_bad_host_file_is_named_with_its_fault(tmp_path, content, complaint):
    if content:
        (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(UserError, match=complaint):
        chosen_hosts([], [str(tmp_path / "hosts")])


@pytest.mark.parametrize(
    ("command", "hosts"),
    [
        ("mpirun -np 4 -H a:2,b:2 ./app", "a b"),
        ("time /opt/bin/mpiexec.hydra -genv A 1 -hosts a,b -ppn 2 ./app", "a b"),
        ("mpirun --mca btl self --map-by node --host=a ./app : -host b ./other", "a b"),
        ("mpirun -n 2 --hostfile FILE ./app", "f1 f2"),
        ("mpiexec -launcher-exec /bin/sh -hosts a,b ./app", "a b"),
        ("mpiexec -f FILE ./app", "f1 f2"),
        ("mpirun -n 2 ./app -f FILE --host db", ""),
        ("mpirun --oversubscribe sh --host db", ""),
        ("python serve.py --host db", ""),
        ("mpirun --hostfile missing ./app", ""),
    ],
)
def test_only_the_launchers_own_flags_name_hosts(tmp_path, command, hosts):
    (tmp_path / "FILE").write_text("f1\nf2\n")
    assert launcher_hosts(command.replace("FILE", str(tmp_path / "FILE")).split(), {}) == hosts.split()


@pytest.mark.parametrize(
    ("flags", "command", "allocation", "chosen"),
    [
        ([], "mpirun -H a,b app", None, NodeChoice(hosts=["a,b"])),
        ([], "mpirun -H localhost:2 app", None, NodeChoice()),
        (["-H", "c"], "mpirun -H a,b app", None, NodeChoice(hosts=["c"])),
        (["-H", "c"], "srun app", "a[1-2]", NodeChoice(hosts=["c"])),
        ([], "srun app", HERE, NodeChoice()),
    ],
)
def test_run_takes_the_nodes_of_its_launcher_or_allocation(monkeypatch, flags, command, allocation, chosen):
    if allocation:
        monkeypatch.setenv("SLURM_JOB_ID", "77")
        monkeypatch.setenv("SLURM_JOB_NODELIST", allocation)
    choice, _ = parsed(*flags)
    assert with_nodes_of(command.split(), choice) == chosen


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--via", "env {host}"], "name the hosts with -H"),
        (["-H", "a,b", "--via", "env"], "put {host} in it"),
        (["-H", "a", "--via", "env 'x"], "no closing quotation"),
        (["-H", ""], "names no host"),
        (["--job", "12;3"], "no Slurm job id"),
        (["--connect", "127.0.0.1:99999"], "is no address"),
    ],
)
def test_a_choice_that_cannot_work_is_refused_before_anything_starts(flags, complaint):
    with pytest.raises(UserError, match=complaint):
        open_stream(*parsed(*flags))


@pytest.mark.parametrize("row", ["Total,16", "TOTAL 16", "Grand Total,16", "Total: 16", "Sum,", "total,16,2"])
def test_the_row_that_sums_a_table_up_is_refused_by_its_number(tmp_path, row):
    (tmp_path / "hosts.csv").write_text(f"n1,8\nn2,8\n{row}\n")
    with pytest.raises(UserError, match=r"line 3: .* sums up a table"):
        read_host_file(str(tmp_path / "hosts.csv"))


@pytest.mark.parametrize("cell", ["NaN", "inf", "n/a"])
def test_a_cell_without_a_value_is_not_taken_for_a_host(tmp_path, cell):
    (tmp_path / "hosts.csv").write_text(f"n1,8\nn2,{cell}\n")
    with pytest.raises(UserError, match="line 2: cannot tell"):
        read_host_file(str(tmp_path / "hosts.csv"))
