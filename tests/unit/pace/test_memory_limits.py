"""The cgroup whose memory limit a process will meet first, and the processes that a kill has spared."""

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
    rows = (CgroupMemory(12, expected[0] * GIB, expected[1] * GIB),) if expected else ()
    assert host.cgroup_memory({12: membership.encode()}, node_bytes=32 * GIB) == rows


@pytest.mark.parametrize(
    ("line", "hierarchy", "file"),
    [("4:memory:/{}\n", "memory", "memory.oom_control"), ("0::/{}\n", "", "memory.events")],
)
def test_a_kill_spares_the_processes_whose_cgroup_did_not_count_it(
    tmp_path, monkeypatch, line, hierarchy, file
):
    def read(node, counts, cgroups):
        files = {str(tmp_path / "sys/fs/cgroup" / hierarchy / name / file): n for name, n in counts.items()}
        files["/proc/vmstat"] = node
        texts = {path: f"oom_kill_disable 0\noom_kill {n}\noom_group_kill 9" for path, n in files.items()}
        monkeypatch.setattr(host, "read_text", lambda path, limit: texts.get(str(path), ""))
        return counter.read(
            {pid: line.format(name).encode() if name else b"" for pid, name in cgroups.items()}
        )

    monkeypatch.setenv("NVTOP_PY_SYSTEM_ROOT", str(tmp_path))
    counter, first = host.KillCounter(), {1: "hit", 2: "calm", 3: "calm", 4: "calm", 5: "removed", 6: "hit"}
    assert read(7, {"hit": 1, "calm": 2, "removed": 0}, first) == (7, ())
    assert read(7, {"hit": 1, "calm": 2, "removed": 0}, first) == (7, ())
    # 1, 2 and 5 have ended, 3 and 6 have moved, 4 is ending, and 7 is new.
    assert read(8, {"hit": 2, "calm": 2, "new": 0}, {3: "hit", 4: "", 6: "calm", 7: "new"}) == (8, (2, 4, 7))
    assert read(9, {"hit": 2, "calm": 3, "new": 0}, {3: "hit", 6: "calm"}) == (9, (3, 7))
