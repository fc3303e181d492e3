"""The collector finds the cgroup whose memory limit a process will meet first."""

import pytest

from nvtop_py.collectors import host
from nvtop_py.model.host import CgroupMemory

GIB = 2**30
VERSIONS = {
    "1": ("4:memory:/job/step\n0::/\n", "memory", "memory.limit_in_bytes", str(2**63 - 4096),
          "rss 1\ntotal_cache 99\ntotal_rss {}\ntotal_rss_huge 7\ntotal_shmem {}\n"),
    "2": ("0::/job/step\n", "", "memory.max", "max", "anon {}\nfile 99\nshmem {}\nanon_thp 7\n"),
}  # fmt: skip


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("job_gib", "step_gib", "expected"),
    [(8, None, (6, 8)), (8, 7, (6, 8)), (8, 3, (2, 3)), (None, None, None), (64, None, None)],
)
def test_the_limit_with_the_least_room_counts(tmp_path, monkeypatch, version, job_gib, step_gib, expected):
    membership, hierarchy, limit_file, unlimited, stat = VERSIONS[version]
    for name, held_gib, limit_gib in (("job", 6, job_gib), ("job/step", 2, step_gib)):
        folder = tmp_path / "sys/fs/cgroup" / hierarchy / name
        folder.mkdir(parents=True)
        (folder / limit_file).write_text(str(limit_gib * GIB) if limit_gib else unlimited)
        (folder / "memory.stat").write_text(stat.format((held_gib - 1) * GIB, GIB))
    monkeypatch.setenv("NVTOP_PY_SYSTEM_ROOT", str(tmp_path))
    monkeypatch.setattr(host.proc_files, "read", lambda pid, name: membership.encode())
    rows = (CgroupMemory(12, expected[0] * GIB, expected[1] * GIB),) if expected else ()
    assert host.cgroup_memory([12], node_bytes=32 * GIB) == rows
